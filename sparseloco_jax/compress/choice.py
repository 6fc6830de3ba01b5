"""Whether a leaf goes through the Pallas kernels or through XLA."""

import os

import jax
from jax import lax

from sparseloco_jax.compress import target, trial
from sparseloco_jax.compress.kernels.dispatch import Choice, Kernels, open_axes
from sparseloco_jax.compress.payload import Format
from sparseloco_jax.compress.varying import varying_axes
from sparseloco_jax.errors import UserError

VARIABLE = "SPARSELOCO_KERNELS"
MODES = ("auto", "xla", "pallas", "interpret")
LARGEST_K = {"tpu": 1024, "mosaic_gpu": 1024, "triton": 256}
# The TPU kernel holds every replica's words for a block in vector memory.
MOST_REPLICAS = 256


def _backend() -> str:
    """Mosaic GPU needs compute capability 9.0. For an older card it would end the process."""
    if target.platform() != "gpu":
        return "tpu"
    device = jax.sharding.get_abstract_mesh().abstract_device or jax.local_devices()[0]
    return "mosaic_gpu" if target.capability(device.device_kind) >= 9 else "triton"


def _obstacle(format: Format, replicas: int, mode: str) -> str | None:
    """What the kernels need and do not have."""
    kind, most = (
        (format.indices, format.basis, format.code, format.chunk_size),
        LARGEST_K[_backend()],
    )
    if kind != ("explicit", "plain", "lloyd", 4096) or format.k > most or format.bits > 3:
        return f'top-k of at most {most} in chunks of 4096, and 1 to 3 bits of "lloyd"'
    if replicas > MOST_REPLICAS:
        return f"at most {MOST_REPLICAS} replicas"
    if jax.enable_x64.value:
        return "jax_enable_x64 to be off"
    # The compiler cannot partition a kernel. Without a mesh, nothing says that it need not.
    mesh = jax.sharding.get_abstract_mesh()
    if mesh.explicit_axes or any(mesh.shape[axis] > 1 for axis in open_axes()):
        return "each device's own shard: pass param_specs, or use shard_map over every mesh axis"
    if mesh.empty and mode == "auto" and jax.device_count() > 1:
        return f"shard_map, or {VARIABLE}=pallas if this computation stays on one device"
    checked = (varying_axes(lax.axis_index(axis)) for axis in mesh.manual_axes)
    if mode == "interpret" and not open_axes() and any(checked):
        return "check_vma=False to be interpreted"
    if mode != "interpret" and target.platform() not in ("tpu", "gpu"):
        return "a TPU or a GPU"
    return None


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
    kernels = Kernels(_backend(), interpret=mode == "interpret")
    tried = mode == "auto" and platform == jax.default_backend()
    if tried and (failure := trial.failure(kernels, format.k, format.bits)):
        return f"to pass their trial ({failure})"
    return kernels


def on_this_device() -> Kernels:
    """The kernels for the default device. A CPU gets a TPU's, interpreted."""
    return Kernels(_backend(), interpret=target.platform() == "cpu")
