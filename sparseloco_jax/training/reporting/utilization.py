"""Model-FLOPs utilization: the model's operations in a second, as a share of the devices' peak."""

import functools
import re
import timeit
from typing import Any

import jax
import jax.numpy as jnp

from sparseloco_jax.training.engine import Engine

# The makers' TFLOP/s in dense bfloat16. The first name that a device's kind holds is taken.
_PEAKS = {
    **{"H100 PCIe": 756, "H100 NVL": 835, "H100": 989, "H200 NVL": 835, "H200": 989, "GH200": 989},
    **{"A100": 312, "GB200": 2500, "B200": 2250, "L40S": 362, "TPU v4": 275},
    **{"TPU v5 lite": 197, "TPU v5e": 197, "TPU v5p": 459, "TPU v5": 459},
    **{"TPU v6 lite": 918, "TPU v6e": 918},
}


def stated_tflops(kind: str) -> float | None:
    """For a whole card of this name. An RTX A1000 is no A100, and nor is a slice of one."""
    named = (peak for name, peak in _PEAKS.items() if re.search(rf"\b{name}\b", kind))
    return None if "MIG" in kind else next(named, None)


@functools.cache
def _measured(device: Any, dtype: str) -> float:
    """The speed of a large matrix product."""
    side = 768 if device.platform == "cpu" else 8192
    x, square = jnp.ones((side, side), dtype, device=device), jax.jit(lambda x: x @ x)
    seconds = min(timeit.repeat(lambda: square(x).block_until_ready(), number=1, repeat=6))
    return 2 * side**3 / seconds


def peak_flops(engine: Engine) -> float:
    """Of all of the run's devices."""
    config, device = engine.config, jax.local_devices()[0]
    if tflops := config.log.peak_tflops or stated_tflops(device.device_kind):
        return 1e12 * tflops * engine.mesh.size
    if device.platform == "cpu":  # The CPU devices of a host share its cores.
        return _measured(device, "float32") * jax.process_count()
    return _measured(device, config.model.dtype) * engine.mesh.size


def utilization(engine: Engine, steps: int, seconds: float) -> float:
    config = engine.config
    tokens = steps * config.replicas * config.data.batch_size * config.data.sequence_length
    flops = tokens * engine.model.flops_per_token(config.data.sequence_length)
    return flops / max(seconds, 1e-9) / peak_flops(engine)
