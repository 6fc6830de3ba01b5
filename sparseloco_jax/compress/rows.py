"""Reductions, gathers and scatters along the last axis, in the forms that compile well.

XLA's CPU backend cuts an ordinary reduction of more than 32 numbers into stages, and writes its
operand to memory first. It leaves a reduction with several results alone, and fuses the operand
into it: several times faster, and a third of the code to compile.

Indices ascend within a row, and an unused slot holds the row's length or more. The gather and the
scatter work on the flattened rows and keep the indices sorted, or a TPU would sort them first.
"""

from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

Reduction = Callable[..., list[jax.Array]]


def _together(combine: Callable[..., jax.Array], operands: Sequence[jax.Array]) -> list[jax.Array]:
    integers = [x.astype(jnp.int32) for x in operands]
    # A lone operand gets a partner that changes nothing.
    partner = [jnp.zeros_like(integers[0])] if len(operands) == 1 else []
    results = lax.reduce(
        integers + partner,
        [np.int32(0)] * len(integers + partner),
        lambda left, right: list(map(combine, left, right)),
        [integers[0].ndim - 1],
    )
    return [lax.expand_dims(x, [x.ndim]) for x in ([combine(*results)] if partner else results)]


def sums(*operands: jax.Array) -> list[jax.Array]:
    """The int32 sum of each operand. The last axis stays, with length one."""
    return _together(lax.add, operands)


def maxima(*operands: jax.Array) -> list[jax.Array]:
    """Like `sums`, for the largest of numbers that are not negative."""
    return _together(lax.max, operands)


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
