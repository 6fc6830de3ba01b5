"""Runs a leaf through the path that was chosen for it, and says once if XLA stands in."""

import functools
import importlib
import logging
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import Primitive
from jax.interpreters import mlir
from jax.sharding import PartitionSpec as P

from sparseloco_jax.compress.varying import varying_like


class Kernels(NamedTuple):
    backend: str
    """ "tpu", "mosaic_gpu" or "triton"."""
    interpret: bool = False

    @property
    def module(self) -> Any:
        """With `compress` and `average`. It loads on first use, since Pallas is slow to import."""
        name = "gpu" if self.backend == "mosaic_gpu" else "products"
        return importlib.import_module(f"{__package__}.{name}")


Choice = Kernels | str | None
"""The kernels; or XLA, either for want of what the text names or because nothing else was meant."""


@functools.cache
def say_once(obstacle: str) -> None:
    logging.getLogger("sparseloco_jax.compress.kernels.notice").warning(
        "Compression runs through XLA, not the fused kernels, which need %s. "
        "Set SPARSELOCO_KERNELS=xla to silence this.",
        obstacle,
    )


def _true(*, obstacle: str) -> Any:
    say_once(obstacle)
    return jnp.asarray(True)


_notice = Primitive("sparseloco_notice")
_notice.def_impl(_true)
_notice.def_abstract_eval(lambda *, obstacle: jax.typeof(np.True_))
mlir.register_lowering(_notice, mlir.lower_fun(_true, multiple_results=False))


def open_axes() -> set[Any]:
    mesh = jax.sharding.get_abstract_mesh()
    return set(mesh.axis_names) - set(mesh.manual_axes)


def run(path: Callable[..., Any], kernels: Choice, *args: Any) -> Any:
    """`path(kernels, *args)`, or `path(None, *args)` if the program lands on another platform."""
    if kernels is None:
        return path(None, *args)
    if isinstance(kernels, str):
        # This speaks when it is lowered, and XLA then removes it. Tracing alone says nothing,
        # since `jax.eval_shape` outside the mesh is how payloads are sized.
        return path(None, jnp.where(_notice.bind(obstacle=kernels), args[0], args[0]), *args[1:])
    fused, plain = functools.partial(path, kernels), functools.partial(path, None)
    mesh = jax.sharding.get_abstract_mesh()
    if mesh.manual_axes and (axes := open_axes()):
        # Axes of size one, but a TPU kernel wants them manual all the same.
        mapped = jax.shard_map(fused, in_specs=P(), out_specs=P(), axis_names=axes, check_vma=False)
        return varying_like(mapped(*args), args)
    if kernels.interpret or mesh.abstract_device:
        return fused(*args)
    if kernels.backend == "tpu":
        return lax.platform_dependent(*args, tpu=fused, default=plain)
    return lax.platform_dependent(*args, cuda=fused, rocm=fused, default=plain)
