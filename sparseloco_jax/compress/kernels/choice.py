"""Whether a leaf goes through the Pallas kernels or through XLA."""

import functools
import os
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
from jax import lax
from jax.sharding import PartitionSpec as P

from sparseloco_jax.compress import target
from sparseloco_jax.compress.kernels import notice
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


Choice = Kernels | str | None
"""The kernels; or XLA, either for want of what the text names or because nothing else was meant."""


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


def choose(format: Format, replicas: int = 1) -> Choice:
    """The path for a leaf. Callers make it a static argument, since `jit` cannot see a variable."""
    mode = os.environ.get(VARIABLE) or "auto"
    if mode not in MODES:
        raise UserError(f"{VARIABLE} is {mode!r}. Set it to one of {', '.join(MODES)}.")
    platform = target.platform()
    if mode == "xla" or (mode == "auto" and platform == "cpu"):
        return None
    if not format.regions or format.regions[0].size < format.chunk_size:
        return None  # Without a full tile there is nothing to gain.
    if obstacle := _obstacle(format, replicas, mode):
        return obstacle
    kernels = Kernels("gpu" if platform == "gpu" else "tpu", interpret=mode == "interpret")
    if mode == "auto" and platform == jax.default_backend():
        from sparseloco_jax.compress.kernels import trial  # It imports this module's callers.

        if failure := trial.failure(kernels, format.k, format.bits):
            if jax.process_count() > 1:  # Falling back alone would give hosts different programs.
                raise RuntimeError(
                    f"The fused kernels failed their trial on this host ({failure}). Set "
                    f"{VARIABLE}=xla on all hosts."
                )
            return f"to pass a trial on this device ({failure})"
    return kernels


def run(path: Callable[..., Any], kernels: Choice, *args: Any) -> Any:
    """`path(kernels, *args)`, or `path(None, *args)` if the program lands on another platform."""
    if kernels is None:
        return path(None, *args)
    if isinstance(kernels, str):
        return path(None, notice.when_compiled(args[0], kernels), *args[1:])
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
