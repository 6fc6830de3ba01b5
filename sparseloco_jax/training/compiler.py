"""The compiler's options for each platform. Those that the user has set are left alone."""

import os
import re
from typing import Any

_CPU: dict[str, Any] = {
    # The default order syncs all leaves at once, and so holds a dense copy of each.
    "xla_cpu_scheduler_type": "CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED",
    # CPU devices are threads that share cores, so one may reach a collective long after another.
    "xla_cpu_collective_call_terminate_timeout_seconds": 86_400,
    "xla_cpu_collective_call_warn_stuck_seconds": 3_600,
    "xla_cpu_collective_timeout_seconds": 86_400,
}
# Not all of O1, nor larger collectives: docs/scaling.md says what those do to a compiled step.
_GPU = {"xla_gpu_enable_latency_hiding_scheduler": True}


def options(platform: str) -> dict[str, Any]:
    ours = {"cpu": _CPU, "gpu": _GPU, "cuda": _GPU}.get(platform, {})
    theirs = re.findall(r"--(xla_\w+)", os.environ.get("XLA_FLAGS", ""))
    return {name: value for name, value in ours.items() if name not in theirs}
