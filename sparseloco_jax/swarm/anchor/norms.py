"""Norms from sums of integers, which no sharding and no kind of device changes."""

from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp

from sparseloco_jax.compress import rows
from sparseloco_jax.compress.selection import magnitudes
from sparseloco_jax.swarm.protocol.verdicts import UNIT

_BITS = 15
"""Of an entry, below the array's largest. Its square then fits an int32."""


def _digits(x: jax.Array, power: Any) -> Iterator[tuple[Any, jax.Array]]:
    """The sum of x · 2**power, as pairs of a power and a count. An axis at a time is summed, in
    as many digits as keep it from overflowing."""
    if not x.ndim:
        yield power, x
        return
    width = 31 - x.shape[-1].bit_length()
    shifts = range(0, 31, width)
    sums = rows.sums(*(x >> shift & 2**width - 1 for shift in shifts))
    for shift, summed in zip(shifts, sums, strict=True):
        yield from _digits(summed.squeeze(-1), power + shift)


@jax.jit
def squares(x: jax.Array) -> jax.Array:
    """For `total`. Entries that are not finite count as 0."""
    if not x.size:
        return jnp.zeros((0, 2), jnp.int32)
    size = magnitudes(jnp.atleast_1d(x).astype(jnp.float32))
    top = rows.maxima(size)[0].max() >> 23
    shift = jnp.minimum(top - (size >> 23) + 23 - _BITS, 24)
    rounded = jnp.where(size > 0, ((size & 0x7F_FFFF | 0x80_0000) >> shift) + 1 >> 1, 0)
    pairs = _digits(rounded * rounded, 2 * (top - 126 - _BITS + UNIT))
    return jnp.stack([jnp.stack(pair) for pair in pairs])


def total(found: Any) -> int:
    """Of a tree of what `squares` gives, in the unit of a `Measure`."""
    pairs = (pair for x in jax.device_get(jax.tree.leaves(found)) for pair in x.tolist())
    return sum(count << power for power, count in pairs)
