"""Keeps a CPU's compiler from reordering and fusing, since it drops `optimization_barrier`.

Other compilers need none of this, and for them these functions do nothing.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from sparseloco_jax.compress import target
from sparseloco_jax.compress.varying import zeros_for


def after(array: jax.Array | None) -> jax.Array | None:
    """True, in a way that cannot be known before an array of 32-bit numbers is computed."""
    if array is None or not array.size or target.platform() != "cpu":
        return None
    return lax.population_count(array[(0,) * array.ndim].view(jnp.int32)) <= 32


def when(ready: jax.Array | None, function: Callable[[], Any]) -> Any:
    """`function()`, fused with nothing outside it, and begun only once `ready` is known."""
    if ready is None:
        return function()
    shapes = jax.eval_shape(function)
    return lax.cond(ready, function, lambda: jax.tree.map(zeros_for, shapes))
