"""Kept values to codes and back.

"lloyd" codes hold the sign in their lowest bit and a level's number above it. A level is stored
as the top of its float32 pattern: 8 bits of exponent and 4 of mantissa. Levels are fitted in
integers, whose sums have no order, so every backend and kernel arrives at the same codes.
"""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import lax

from sparseloco_jax.compress import bits
from sparseloco_jax.compress.selection import magnitudes

LEVEL_BITS = 12
LEVEL_SHIFT = 31 - LEVEL_BITS
SMALLEST_LEVEL = 0x010
LARGEST_LEVEL = 0xFEF
LLOYD_STEPS = 6


def _sum(x: jax.Array) -> jax.Array:
    return jnp.sum(x, axis=-1, keepdims=True, dtype=jnp.int32)


def _mean(fixed: jax.Array, members: jax.Array, otherwise: jax.Array) -> jax.Array:
    count = _sum(members)
    mean = lax.div(_sum(jnp.where(members, fixed, 0)), jnp.maximum(count, 1))
    return jnp.where(count > 0, mean, otherwise)


def _on_grid(pattern: jax.Array, rounding: int) -> jax.Array:
    level = jnp.minimum((pattern + rounding) >> LEVEL_SHIFT, LARGEST_LEVEL)
    return jnp.where(level >= SMALLEST_LEVEL, level, 0)


def _spacing(low: jax.Array, high: jax.Array, count: int) -> jax.Array:
    """The step between `count` bit patterns that run evenly from one level to another."""
    return lax.div((high - low) << LEVEL_SHIFT, jnp.int32(count - 1))


def lloyd(values_NxK: jax.Array, width: int) -> tuple[jax.Array, jax.Array]:
    """Codes of `width` bits, and each chunk's levels. Zeros take no part in the fit."""
    count = 2 ** (width - 1)
    magnitude = magnitudes(values_NxK)
    used = magnitude > 0
    largest = jnp.max(magnitude, axis=-1, keepdims=True)

    # Fixed point, relative to the chunk's largest exponent, with room for a sum of all values.
    precision = min(23, 30 - values_NxK.shape[-1].bit_length())
    shift = (largest >> 23) - (magnitude >> 23) + 24 - precision
    fixed = jnp.where(used, ((magnitude & 0x7F_FFFF) | 0x80_0000) >> jnp.minimum(shift, 24), 0)

    def to_pattern(fixed: jax.Array) -> jax.Array:
        pattern = lax.bitcast_convert_type(fixed.astype(jnp.float32), jnp.int32)
        scaled = pattern + (((largest >> 23) - 126 - precision) << 23)
        return jnp.where(fixed > 0, jnp.maximum(scaled, 0), 0)

    mean = _mean(fixed, used, jnp.zeros_like(largest))
    if width <= 3:
        number, centres = _fit(fixed, used, mean, count)
        levels = _on_grid(to_pattern(centres), rounding=1 << (LEVEL_SHIFT - 1))
    else:
        # Storing every level would cost more than the codes, so these are spaced evenly in their
        # bit patterns, which is nearly logarithmic. The floor keeps one tiny value from
        # stretching the range.
        smallest = jnp.min(jnp.where(used, magnitude, largest), axis=-1, keepdims=True)
        low = _on_grid(jnp.maximum(smallest, to_pattern(mean >> (width - 3))), rounding=0)
        high = _on_grid(largest, rounding=(1 << LEVEL_SHIFT) - 1)
        step = jnp.maximum(_spacing(low, high, count), 1)
        number = lax.div(jnp.maximum(magnitude - (low << LEVEL_SHIFT), 0) + (step >> 1), step)
        number = jnp.minimum(number, count - 1)
        levels = jnp.concatenate([low, high], axis=-1)

    negative = lax.bitcast_convert_type(values_NxK, jnp.int32) < 0
    codes = jnp.where(used, 2 * number + negative.astype(jnp.int32), 0)
    return codes.astype(jnp.uint8), levels.astype(jnp.uint16)


def _fit(
    fixed: jax.Array, used: jax.Array, mean: jax.Array, count: int
) -> tuple[jax.Array, jax.Array]:
    """Lloyd's algorithm in one dimension: each value's level number, and the levels."""

    def assign(centres: Sequence[jax.Array]) -> jax.Array:
        number = jnp.zeros_like(fixed)
        for lower, upper in zip(centres[:-1], centres[1:], strict=True):  # noqa: RUF007
            number += (2 * fixed > lower + upper).astype(jnp.int32)
        return number

    def step(_: jax.Array, centres: list[jax.Array]) -> list[jax.Array]:
        number = assign(centres)
        return [_mean(fixed, used & (number == i), old) for i, old in enumerate(centres)]

    # Start by halving each bin at its mean.
    centres = [mean]
    while len(centres) < count:
        number = assign(centres)
        centres = [
            _mean(fixed, used & (number == i) & side, centre)
            for i, centre in enumerate(centres)
            for side in (fixed <= centre, fixed > centre)
        ]
    if count > 1:
        centres = lax.fori_loop(0, LLOYD_STEPS, step, centres)
    return assign(centres), jnp.concatenate(centres, axis=-1)


def lloyd_values(codes_NxK: jax.Array, levels_NxL: jax.Array, width: int) -> jax.Array:
    """The float32 values that codes stand for."""
    codes, levels = codes_NxK.astype(jnp.int32), levels_NxL.astype(jnp.int32)
    if width <= 3:
        pattern = bits.lookup(levels, codes >> 1) << LEVEL_SHIFT
    else:
        low, high = levels[..., :1], levels[..., 1:]
        pattern = (low << LEVEL_SHIFT) + (codes >> 1) * _spacing(low, high, 2 ** (width - 1))
    return lax.bitcast_convert_type(pattern | (codes << 31), jnp.float32)


def published(values: Sequence[jax.Array], width: int) -> tuple[list[jax.Array], jax.Array]:
    """The authors' quantizer over a leaf's regions: the codes, and the value of each code.

    Its bins are even, span six standard deviations around the mean, and decode to their means.
    """
    count = 2**width
    flat = jnp.concatenate([jnp.zeros(0, jnp.float32), *(v.ravel() for v in values)])
    used = magnitudes(flat) > 0
    # An exact power of two that keeps the squares below from overflowing or vanishing.
    exponent = jnp.clip(jnp.max(magnitudes(flat), initial=0) >> 23, 1, 253)
    unit = lax.bitcast_convert_type(exponent << 23, jnp.float32)
    per_unit = lax.bitcast_convert_type((254 - exponent) << 23, jnp.float32)
    scaled = jnp.where(used, flat * per_unit, 0)

    total = jnp.sum(used.astype(jnp.float32))
    mean = jnp.sum(scaled) / jnp.maximum(total, 1)
    variance = jnp.sum(jnp.where(used, scaled - mean, 0) ** 2) / jnp.maximum(total - 1, 1)
    bin_width = jnp.where(variance > 0, 6 * jnp.sqrt(variance) / count, 1)
    codes = jnp.clip(jnp.round((scaled - mean) / bin_width + count // 2), 0, count - 1)
    codes = jnp.where(used, codes, 0).astype(jnp.uint8)

    def bin_mean(code: jax.Array) -> jax.Array:
        members = used & (codes == code)
        size = jnp.sum(members.astype(jnp.float32))
        return jnp.sum(jnp.where(members, scaled, 0)) / jnp.maximum(size, 1) * unit

    table = lax.map(bin_mean, jnp.arange(count).astype(jnp.uint8))
    pieces = jax.lax.split(codes, [v.size for v in values]) if values else []
    return [piece.reshape(v.shape) for piece, v in zip(pieces, values, strict=True)], table
