"""A sign, and one of a few magnitudes fitted to each chunk by Lloyd's algorithm.

The codes hold the sign in their lowest bit and a level's number above it. A level is stored
as the top of its float32 pattern: 8 bits of exponent and 4 of mantissa. Levels are fitted in
integers, whose sums have no order, so every backend and kernel arrives at the same codes.
"""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from sparseloco_jax.compress import rows
from sparseloco_jax.compress.codes.interface import LEVEL_BITS, Code
from sparseloco_jax.compress.rows import Reduction
from sparseloco_jax.compress.selection import magnitudes

LEVEL_SHIFT = 31 - LEVEL_BITS
SMALLEST_LEVEL = 0x010
LARGEST_LEVEL = 0xFEF
LLOYD_STEPS = 6


class Lloyd(Code):
    @property
    def levels(self) -> int:
        """From 4 bits on, only the two ends are stored."""
        return 2 ** (self.bits - 1) if self.bits <= 3 else 2

    def fit(self, values: jax.Array) -> tuple[jax.Array, jax.Array]:
        codes, levels = fit(values, self.bits, values.shape[-1], rows.sums, rows.maxima)
        return codes.astype(jnp.uint8), jnp.concatenate(levels, axis=-1).astype(jnp.uint16)

    def decode(self, codes: jax.Array, fitted: jax.Array) -> jax.Array:
        levels = jnp.split(fitted.astype(jnp.int32), self.levels, axis=-1)
        return fitted_values(codes.astype(jnp.int32), levels, self.bits)

    def decode_on_host(self, codes: np.ndarray, fitted: np.ndarray) -> np.ndarray:
        patterns = fitted.astype(np.uint32) << LEVEL_SHIFT
        count = 2 ** (self.bits - 1)
        if self.bits > 3:
            low, high = patterns[:, :1], patterns[:, 1:]
            patterns = low + np.arange(count, dtype=np.uint32) * ((high - low) // (count - 1))
        signed = np.stack([patterns, patterns | np.uint32(2**31)], axis=-1).ravel()
        return signed[codes + 2 * count * np.arange(len(patterns))[:, None]].view(np.float32)

    def fault(self, levels_NxL: np.ndarray) -> str | None:
        if levels_NxL.max() > LARGEST_LEVEL:
            return "A level is not finite."
        if ((levels_NxL != 0) & (levels_NxL < SMALLEST_LEVEL)).any():
            return "A level is negative or denormal."
        if self.bits > 3 and (levels_NxL[:, 0] > levels_NxL[:, 1]).any():
            return "A chunk's lowest level is above its highest."
        return None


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


def fit(
    values: jax.Array, width: int, keep: int, sums: Reduction, maxima: Reduction
) -> tuple[jax.Array, list[jax.Array]]:
    """`Lloyd.fit` in int32, with a column for each level. Kernels bring their own reductions."""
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


def fitted_values(codes: jax.Array, levels: Sequence[jax.Array], width: int) -> jax.Array:
    """`Lloyd.decode` for the results of `fit`."""
    number = codes >> 1
    pattern = levels[0] << LEVEL_SHIFT
    if width <= 3:
        for i, level in enumerate(levels[1:], 1):
            pattern = jnp.where(number == i, level << LEVEL_SHIFT, pattern)
    else:
        pattern += number * _spacing(levels[0], levels[1], 2 ** (width - 1))
    return lax.bitcast_convert_type(pattern | (codes << 31), jnp.float32)
