"""Kept values to codes and back.

"lloyd" codes hold the sign in their lowest bit and a level's number above it. A level is stored
as the top of its float32 pattern: 8 bits of exponent and 4 of mantissa. Levels are fitted in
integers, whose sums have no order, so every backend and kernel arrives at the same codes.
"""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import lax

from sparseloco_jax.compress import reductions
from sparseloco_jax.compress.reductions import Reduction
from sparseloco_jax.compress.selection import magnitudes

LEVEL_BITS = 12
LEVEL_SHIFT = 31 - LEVEL_BITS
SMALLEST_LEVEL = 0x010
LARGEST_LEVEL = 0xFEF
LLOYD_STEPS = 6


def _means(
    fixed: jax.Array, groups: list[jax.Array], otherwise: list[jax.Array], sums: Reduction
) -> list[jax.Array]:
    results = sums(*groups, *(jnp.where(members, fixed, 0) for members in groups))
    counts, totals = results[: len(groups)], results[len(groups) :]
    return [
        lax.select(count > 0, lax.div(total, jnp.maximum(count, 1)), old)
        for count, total, old in zip(counts, totals, otherwise, strict=True)
    ]


def _on_grid(pattern: jax.Array, rounding: int) -> jax.Array:
    level = jnp.minimum((pattern + rounding) >> LEVEL_SHIFT, LARGEST_LEVEL)
    return jnp.where(level >= SMALLEST_LEVEL, level, 0)


def _spacing(low: jax.Array, high: jax.Array, count: int) -> jax.Array:
    """The step between `count` bit patterns that run evenly from one level to another."""
    return lax.div((high - low) << LEVEL_SHIFT, jnp.int32(count - 1))


def lloyd(values_NxK: jax.Array, width: int) -> tuple[jax.Array, jax.Array]:
    """Codes of `width` bits, and each chunk's levels. Zeros take no part in the fit."""
    keep = values_NxK.shape[-1]
    codes, levels = fit(values_NxK, width, keep, reductions.sums, reductions.maxima)
    return codes.astype(jnp.uint8), jnp.concatenate(levels, axis=-1).astype(jnp.uint16)


def fit(
    values: jax.Array, width: int, keep: int, sums: Reduction, maxima: Reduction
) -> tuple[jax.Array, list[jax.Array]]:
    """`lloyd` in int32, with a column for each level. The kernels bring their own reductions."""
    count = 2 ** (width - 1)
    magnitude = magnitudes(values)
    used = magnitude > 0
    (largest,) = maxima(magnitude)

    # Fixed point, relative to the chunk's largest exponent, with room for a sum of all values.
    precision = min(23, 30 - keep.bit_length())
    shift = (largest >> 23) - (magnitude >> 23) + 24 - precision
    fixed = jnp.where(used, ((magnitude & 0x7F_FFFF) | 0x80_0000) >> jnp.minimum(shift, 24), 0)

    def to_pattern(fixed: jax.Array) -> jax.Array:
        pattern = lax.bitcast_convert_type(fixed.astype(jnp.float32), jnp.int32)
        scaled = pattern + (((largest >> 23) - 126 - precision) << 23)
        return jnp.where(fixed > 0, jnp.maximum(scaled, 0), 0)

    (mean,) = _means(fixed, [used], [jnp.zeros_like(largest)], sums)
    if width <= 3:
        number, centres = _iterate(fixed, used, mean, count, sums)
        levels = [_on_grid(to_pattern(c), rounding=1 << (LEVEL_SHIFT - 1)) for c in centres]
    else:
        # Storing every level would cost more than the codes, so these are spaced evenly in their
        # bit patterns, which is nearly logarithmic. The floor keeps one tiny value from
        # stretching the range.
        smallest = largest - maxima(jnp.where(used, largest - magnitude, 0))[0]
        low = _on_grid(jnp.maximum(smallest, to_pattern(mean >> (width - 3))), rounding=0)
        high = _on_grid(largest, rounding=(1 << LEVEL_SHIFT) - 1)
        step = jnp.maximum(_spacing(low, high, count), 1)
        number = lax.div(jnp.maximum(magnitude - (low << LEVEL_SHIFT), 0) + (step >> 1), step)
        number = jnp.minimum(number, count - 1)
        levels = [low, high]

    negative = lax.bitcast_convert_type(values, jnp.int32) < 0
    return jnp.where(used, 2 * number + negative.astype(jnp.int32), 0), levels


def _iterate(
    fixed: jax.Array, used: jax.Array, mean: jax.Array, count: int, sums: Reduction
) -> tuple[jax.Array, list[jax.Array]]:
    """Lloyd's algorithm in one dimension: each value's level number, and the levels."""

    def assign(centres: Sequence[jax.Array]) -> jax.Array:
        number = jnp.zeros_like(fixed)
        for lower, upper in zip(centres[:-1], centres[1:], strict=True):  # noqa: RUF007
            number += (2 * fixed > lower + upper).astype(jnp.int32)
        return number

    def step(_: jax.Array, centres: list[jax.Array]) -> list[jax.Array]:
        number = assign(centres)
        return _means(fixed, [used & (number == i) for i in range(len(centres))], centres, sums)

    # Start by halving each bin at its mean. The first halving is a step from two equal centres.
    if count == 1:
        centres = [mean]
    elif count == 2:
        centres = lax.fori_loop(0, 1 + LLOYD_STEPS, step, [mean, mean])
    else:
        low, high = step(mean, [mean, mean])
        upper = assign([low, high]) > 0
        above = fixed > jnp.where(upper, high, low)
        quarters = [used & half & side for half in (~upper, upper) for side in (~above, above)]
        centres = _means(fixed, quarters, [low, low, high, high], sums)
        centres = lax.fori_loop(0, LLOYD_STEPS, step, centres)
    return assign(centres), centres


def lloyd_values(codes_NxK: jax.Array, levels_NxL: jax.Array, width: int) -> jax.Array:
    """The float32 values that codes stand for."""
    levels = jnp.split(levels_NxL.astype(jnp.int32), levels_NxL.shape[-1], axis=-1)
    return fitted_values(codes_NxK.astype(jnp.int32), levels, width)


def fitted_values(codes: jax.Array, levels: Sequence[jax.Array], width: int) -> jax.Array:
    """`lloyd_values` for the results of `fit`."""
    number = codes >> 1
    pattern = levels[0] << LEVEL_SHIFT
    if width <= 3:
        for i, level in enumerate(levels[1:], 1):
            pattern = jnp.where(number == i, level << LEVEL_SHIFT, pattern)
    else:
        pattern += number * _spacing(levels[0], levels[1], 2 ** (width - 1))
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
