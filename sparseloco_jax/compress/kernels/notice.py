"""Says once that XLA stands in for the kernels, and only of a program that is really compiled.

Tracing alone says nothing: `jax.eval_shape` outside the mesh is how payloads are sized.
"""

import functools
import logging
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Primitive
from jax.interpreters import mlir


@functools.cache
def say_once(obstacle: str) -> None:
    logging.getLogger(__name__).warning(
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


def when_compiled(x: jax.Array, obstacle: str) -> jax.Array:
    """`x`, by way of an operation that speaks when it is lowered, and that XLA then removes."""
    return jnp.where(_notice.bind(obstacle=obstacle), x, x)
