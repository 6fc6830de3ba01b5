"""The compiler's options for each platform. Those that the user has set are left alone."""

import os
import re
from typing import Any

import jax

_CPU = {
    # The default order syncs all leaves at once, and so holds a dense copy of each.
    "xla_cpu_scheduler_type": "CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED",
    # CPU devices are threads that share cores, so one may reach a collective long after another.
    "xla_cpu_collective_call_terminate_timeout_seconds": 86_400,
    "xla_cpu_collective_call_warn_stuck_seconds": 3_600,
    "xla_cpu_collective_timeout_seconds": 86_400,
}
_SHARDED_GPU = {
    # XLA's number for O1: it schedules to hide collectives, and starts a layer's in the one before.
    "optimization_level": 19,
    "xla_gpu_enable_latency_hiding_scheduler": True,
    # That schedule holds more, and XLA would then repeat products that `model.recompute` keeps.
    "xla_disable_hlo_passes": "rematerialization",
}
_PARTS_OF_O1 = re.compile("latency_hiding_scheduler|pipeline|double_buffering|loop_unrolling")


def options(platform: str, sharded: bool) -> dict[str, Any]:
    """For the programs of replicas that are each on several devices, or not."""
    ours = _CPU if platform == "cpu" else _SHARDED_GPU if sharded and platform != "tpu" else {}
    theirs = set(re.findall(r"--(?:no)?(xla_\w+)", os.environ.get("XLA_FLAGS", "")))
    if jax.config.values["jax_optimization_level"] != "UNKNOWN":
        theirs |= {"optimization_level", "xla_gpu_enable_latency_hiding_scheduler"}
    if any(map(_PARTS_OF_O1.search, theirs)):
        theirs.add("optimization_level")
    return {name: value for name, value in ours.items() if name not in theirs}
