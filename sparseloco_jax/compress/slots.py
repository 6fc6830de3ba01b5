"""Between whole chunks and their slots: a gather and a scatter, row by row.

Indices ascend within a row. An unused slot holds the row's length or more. Both functions work
on the flattened rows and keep the indices sorted, or a TPU would sort them first.
"""

import jax
import jax.numpy as jnp
from jax import lax


def _flat(indices_NxK: jax.Array, size: int) -> jax.Array:
    first = size * lax.broadcasted_iota(jnp.int32, indices_NxK.shape, 0)
    return (first + jnp.minimum(indices_NxK, size - 1)).reshape(-1, 1)


def take(x_NxS: jax.Array, indices_NxK: jax.Array) -> jax.Array:
    """Each chunk's entries at its indices, and 0 in unused slots."""
    size = x_NxS.shape[1]
    found = lax.gather(
        x_NxS.ravel(),
        _flat(indices_NxK, size),
        lax.GatherDimensionNumbers((), (0,), (0,)),
        slice_sizes=(1,),
        indices_are_sorted=True,
        mode="promise_in_bounds",
    )
    return jnp.where(indices_NxK < size, found.reshape(indices_NxK.shape), 0)


def scatter_add(x_NxS: jax.Array, indices_NxK: jax.Array | None, values: jax.Array) -> jax.Array:
    """Adds each chunk's values at its indices (None for all). Unused slots add nothing."""
    if indices_NxK is None:
        return x_NxS + values
    size = x_NxS.shape[1]
    return lax.scatter_add(
        x_NxS.ravel(),
        _flat(indices_NxK, size),
        jnp.where(indices_NxK < size, values, 0).ravel(),
        lax.ScatterDimensionNumbers((), (0,), (0,)),
        indices_are_sorted=True,
        mode="promise_in_bounds",
    ).reshape(x_NxS.shape)
