"""The device that the function being traced is meant for."""

from contextlib import AbstractContextManager
from typing import Any

import jax
from jax.sharding import AbstractMesh

# A mesh being traced names its card and no more, which must do when the card is on another machine.
_CAPABILITIES = {"A100": 8.0, "H100": 9.0, "H200": 9.0, "GH200": 9.0, "B200": 10.0, "GB200": 10.0}


def platform() -> str:
    """ "cpu", "gpu" or "tpu". A mesh knows, also when a CPU process compiles for a TPU.

    Without a mesh this is a guess, since committed arguments can still move the computation. So
    whatever depends on it must stay correct on any platform.
    """
    device = jax.sharding.get_abstract_mesh().abstract_device or jax.default_device.value
    name = getattr(device, "platform", device) or jax.default_backend()
    return "gpu" if name in ("cuda", "rocm") else str(name)


def open_mesh(*trees: Any) -> AbstractMesh | None:
    """The mesh over which it is left to the compiler to spread these arrays, if there is one."""
    meshes = (jax.typeof(x).sharding.mesh for x in jax.tree.leaves(trees))
    return next((m for m in meshes if any(m.shape[axis] > 1 for axis in m.auto_axes)), None)


def on_no_device() -> AbstractContextManager[Any]:
    """For tracing only to learn shapes, which then starts no backend and tries no kernel."""
    return jax.default_device("cpu")


def capability(kind: str) -> float:
    """The compute capability of the cards of this name. 0 for any that is not NVIDIA's."""
    for device in jax.local_devices():
        if device.device_kind == kind:
            stated = str(getattr(device, "compute_capability", ""))
            return float(stated) if stated[:1].isdigit() else 0
    return max(_CAPABILITIES.get(word, 0) for word in kind.replace("-", " ").split(" "))
