"""Inside `shard_map`, loops and branches must agree on the mesh axes that a value varies over."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax


def varying_axes(tree: Any) -> frozenset[Any]:
    """The axes that any leaf varies over: none under `vmap` or `check_vma=False`."""
    types = map(jax.typeof, jax.tree.leaves(tree))
    return frozenset().union(*(type.manual_axis_type.varying for type in types))


def varying_like(tree: Any, *others: Any) -> Any:
    """`tree`, marked as varying over every axis that any leaf of `others` varies over."""
    axes = varying_axes(others)

    def mark(x: Any) -> Any:
        missing = tuple(sorted(axes - varying_axes(x)))
        return lax.pcast(x, missing, to="varying") if missing else x

    return jax.tree.map(mark, tree)


def zeros_for(shape: jax.ShapeDtypeStruct) -> jax.Array:
    """For a result of `eval_shape`, which `jax.typeof` refuses inside `shard_map`."""
    zeros, kind = jnp.zeros(shape.shape, shape.dtype), shape.manual_axis_type
    axes = tuple(sorted(kind.varying - varying_axes(zeros))) if kind else ()
    return lax.pcast(zeros, axes, to="varying") if axes else zeros
