"""Reductions along the last axis that compile to one loop each.

XLA's CPU backend cuts an ordinary reduction of more than 32 numbers into stages, and writes its
operand to memory first. It leaves a reduction with several results alone, and fuses the operand
into it: several times faster, and a third of the code to compile.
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
