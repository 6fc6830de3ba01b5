"""The device that the function being traced is meant for."""

import jax


def platform() -> str:
    """ "cpu", "gpu" or "tpu". A mesh knows, also when a CPU process compiles for a TPU.

    Without a mesh this is a guess, since committed arguments can still move the computation. So
    whatever depends on it must stay correct on any platform.
    """
    device = jax.sharding.get_abstract_mesh().abstract_device or jax.default_device.value
    name = getattr(device, "platform", device) or jax.default_backend()
    return "gpu" if name in ("cuda", "rocm") else str(name)
