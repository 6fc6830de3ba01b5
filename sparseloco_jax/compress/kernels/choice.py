"""Whether a leaf goes through the Pallas kernels or through XLA."""

import functools
import logging
import os
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
from jax import lax
from jax.sharding import PartitionSpec as P

from sparseloco_jax.compress import target
from sparseloco_jax.compress.payload import Format
from sparseloco_jax.compress.varying import varying_axes, varying_like
from sparseloco_jax.errors import UserError

VARIABLE = "SPARSELOCO_KERNELS"
MODES = ("auto", "xla", "pallas", "interpret")
LARGEST_K = 256
# The TPU kernel holds every replica's words for a block in vector memory.
MOST_REPLICAS = 256


class Kernels(NamedTuple):
    platform: str
    interpret: bool = False


@functools.cache
def _say_once(obstacle: str) -> None:
    logging.getLogger(__name__).warning(
        "Compression runs through XLA, not the fused kernels, which need %s. "
        "Set %s=xla to silence this.",
        obstacle,
        VARIABLE,
    )


def _obstacle(format: Format, replicas: int, mode: str) -> str | None:
    """What the kernels need and do not have."""
    kind = format.indices, format.basis, format.code, format.chunk_size
    if kind != ("explicit", "plain", "lloyd", 4096) or format.k > LARGEST_K or format.bits > 3:
        return f'top-k of at most {LARGEST_K} in chunks of 4096, and 1 to 3 bits of "lloyd"'
    if replicas > MOST_REPLICAS:
        return f"at most {MOST_REPLICAS} replicas"
    if jax.enable_x64.value:
        return "jax_enable_x64 to be off"
    # The compiler cannot partition a kernel. Without a mesh, nothing says that it need not.
    mesh = jax.sharding.get_abstract_mesh()
    if mesh.explicit_axes or any(mesh.shape[axis] > 1 for axis in _open_axes()):
        return "each device's own shard: pass param_specs, or use shard_map over every mesh axis"
    if mesh.empty and mode == "auto" and jax.device_count() > 1:
        return f"shard_map, or {VARIABLE}=pallas if this computation stays on one device"
    checked = (varying_axes(lax.axis_index(axis)) for axis in mesh.manual_axes)
    if mode == "interpret" and not _open_axes() and any(checked):
        return "check_vma=False to be interpreted"
    if mode != "interpret" and target.platform() not in ("tpu", "gpu"):
        return "a TPU or a GPU"
    return None


def _open_axes() -> set[Any]:
    mesh = jax.sharding.get_abstract_mesh()
    return set(mesh.axis_names) - set(mesh.manual_axes)


def choose(format: Format, replicas: int = 1) -> Kernels | None:
    """The kernels for a leaf, or None for XLA. Callers make the answer a static argument."""
    mode = os.environ.get(VARIABLE) or "auto"
    if mode not in MODES:
        raise UserError(f"{VARIABLE} is {mode!r}. Set it to one of {', '.join(MODES)}.")
    platform = target.platform()
    if mode == "xla" or (mode == "auto" and platform == "cpu"):
        return None
    if not format.regions or format.regions[0].size < format.chunk_size:
        return None  # Without a full tile there is nothing to gain.
    if obstacle := _obstacle(format, replicas, mode):
        _say_once(obstacle)
        return None
    kernels = Kernels("gpu" if platform == "gpu" else "tpu", interpret=mode == "interpret")
    if mode == "auto" and platform == jax.default_backend():
        from sparseloco_jax.compress.kernels import trial  # It imports this module's callers.

        if failure := trial.failure(kernels, format.k, format.bits):
            _say_once(f"to pass a trial on this device ({failure})")
            return None
    return kernels


def run(path: Callable[..., Any], kernels: Kernels | None, *args: Any) -> Any:
    """`path(kernels, *args)`, or `path(None, *args)` if the program lands on another platform."""
    if kernels is None:
        return path(None, *args)
    fused, plain = functools.partial(path, kernels), functools.partial(path, None)
    mesh = jax.sharding.get_abstract_mesh()
    if mesh.manual_axes and (axes := _open_axes()):
        # Axes of size one, but a TPU kernel wants them manual all the same.
        mapped = jax.shard_map(fused, in_specs=P(), out_specs=P(), axis_names=axes, check_vma=False)
        return varying_like(mapped(*args), args)
    if kernels.interpret or mesh.abstract_device:
        return fused(*args)
    if kernels.platform == "tpu":
        return lax.platform_dependent(*args, tpu=fused, default=plain)
    return lax.platform_dependent(*args, cuda=fused, rocm=fused, default=plain)
