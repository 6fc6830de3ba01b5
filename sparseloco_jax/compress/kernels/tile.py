"""What the kernels of `products` compute for a 64×64 tile, or for a stack of them.

They have no sort, scatter or prefix sum, so entries move between a tile and
its slots by products with triangular and one-hot matrices. Every factor is exact in bfloat16 and
every sum in float32, so the results do not depend on the hardware.

Axes: R rows and C columns of a tile, K slots. Slots past `keep` are unused.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax

from sparseloco_jax.compress import bits, packing, selection
from sparseloco_jax.compress.codes import lloyd
from sparseloco_jax.compress.kernels.slots import SIDE, SIZE, levels_in
from sparseloco_jax.compress.payload import Format


def _iota(shape: tuple[int, ...], axis: int) -> jax.Array:
    return lax.broadcasted_iota(jnp.int32, shape, len(shape) + axis)


def _product(left: jax.Array, right: jax.Array, *, transposed: bool = False) -> jax.Array:
    """left @ right, or left @ rightᵀ."""
    last, stack = left.ndim - 1, tuple(range(left.ndim - 2))
    return lax.dot_general(
        left.astype(jnp.float32).astype(jnp.bfloat16),
        right.astype(jnp.float32).astype(jnp.bfloat16),
        (((last,), (last if transposed else last - 1,)), (stack, stack)),
        precision=lax.Precision.DEFAULT,
        preferred_element_type=jnp.float32,
    )


def _sum(x: jax.Array, axis: int, keepdims: bool = False) -> jax.Array:
    return jnp.sum(x.astype(jnp.int32), axis, dtype=jnp.int32, keepdims=keepdims)


def _one_hot(number_K: jax.Array) -> jax.Array:
    """[64, K], and empty in a slot whose number is 64."""
    *stack, slots = number_K.shape
    return _iota((*stack, SIDE, slots), -2) == number_K[..., None, :]


def _select(magnitude_RxC: jax.Array, keep: int) -> jax.Array:
    def count(mask: jax.Array) -> jax.Array:
        return _sum(_sum(mask, -2, keepdims=True), -1, keepdims=True)

    def largest(magnitude: jax.Array, index: jax.Array) -> jax.Array:
        found = selection.bisection(magnitude, keep, count)
        return selection.largest(magnitude, index, SIZE, keep, count, *found)

    if magnitude_RxC.ndim == 2:
        return largest(magnitude_RxC, SIDE * _iota((SIDE, SIDE), -2) + _iota((SIDE, SIDE), -1))
    # A TPU has 128 lanes, so the search sees each tile with its lower half beside its upper.
    folded = jnp.concatenate([magnitude_RxC[:, : SIDE // 2], magnitude_RxC[:, SIDE // 2 :]], -1)
    lane = _iota(folded.shape, -1)
    index = SIDE * _iota(folded.shape, -2) + jnp.where(lane < SIDE, lane, lane - SIDE + SIZE // 2)
    kept = largest(folded, index).astype(jnp.float32)
    return jnp.concatenate([kept[..., :SIDE], kept[..., SIDE:]], -2)


def _locate(kept_RxC: jax.Array, slots: int) -> tuple[jax.Array, jax.Array]:
    """The row and column of each kept entry in turn; both are 64 in unused slots."""
    wide = (*kept_RxC.shape[:-1], slots)
    triangle = _iota(kept_RxC.shape, -2) >= _iota(kept_RxC.shape, -1)
    through_RxK = _product(_product(triangle, kept_RxC), jnp.ones(wide, jnp.float32))
    slot = _iota(wide, -1).astype(jnp.float32)
    passed = through_RxK <= slot
    row_K = _sum(passed, -2)
    rank_in_row = slot - jnp.max(jnp.where(passed, through_RxK, 0), -2, keepdims=True)
    through_CxK = _product(_product(triangle, kept_RxC, transposed=True), _one_hot(row_K))
    return row_K, _sum(through_CxK <= rank_in_row, -2)


def _gather(x_RxC: jax.Array, row_K: jax.Array, column_K: jax.Array) -> jax.Array:
    """Moves float32 entries to their slots, a byte at a time."""
    pattern, columns = lax.bitcast_convert_type(x_RxC, jnp.int32), _one_hot(column_K)
    found_RxK = jnp.zeros(columns.shape, jnp.int32)
    for shift in (0, 8, 16, 24):
        found_RxK |= _product((pattern >> shift) & 255, columns).astype(jnp.int32) << shift
    return lax.bitcast_convert_type(_sum(jnp.where(_one_hot(row_K), found_RxK, 0), -2), jnp.float32)


def _scatter(values_K: jax.Array, row_K: jax.Array, column_K: jax.Array) -> jax.Array:
    """A tile with the given levels in it. A level has five significant bits."""
    by_row = jnp.where(_one_hot(row_K), values_K[..., None, :], 0)
    return _product(by_row, _one_hot(column_K), transposed=True)


def compress(
    total_RxC: jax.Array, send: jax.Array, format: Format, slots: int
) -> tuple[jax.Array, jax.Array, list[jax.Array], jax.Array]:
    """The indices, codes and levels of an accumulated tile, and what they leave of it."""
    kept = _select(jnp.where(send, selection.magnitudes(total_RxC), 0), format.k)
    row, column = _locate(kept, slots)
    codes, levels = lloyd.fit(
        _gather(total_RxC, row, column),
        format.bits,
        format.k,
        sums=lambda *xs: [_sum(x, -1, keepdims=True) for x in xs],
        maxima=lambda *xs: [jnp.max(x, -1, keepdims=True) for x in xs],
    )
    sent = _scatter(lloyd.fitted_values(codes, levels, format.bits), row, column)
    return jnp.minimum(SIDE * row + column, SIZE), codes, levels, total_RxC - sent


def decode(word: Callable[[int], jax.Array], format: Format, shape: tuple[int, ...]) -> jax.Array:
    """The tile that a chunk's packed words stand for.

    `word(i)` is its i-th int32 word, and broadcasts against `shape`, that of the slots.
    """
    low_bits, code_bits, (slot_words, _, high_words, _) = packing.layout(format, format.regions[0])
    slot = _iota(shape, -1)

    number = jnp.zeros_like(slot)
    for plane in range(low_bits + code_bits):
        first = plane * format.k
        position, holder = first + slot, jnp.zeros_like(slot)
        for i in range(first // 32, bits.words_for(first + format.k)):
            holder = jnp.where(position >> 5 == i, word(i), holder)
        number |= ((holder >> (position & 31)) & 1) << plane

    position, exists = bits.find_in_columns([word(slot_words + i) for i in range(high_words)], slot)
    index = ((position - slot) << low_bits) | (number & (2**low_bits - 1))
    index = jnp.where(exists, index, SIZE)
    levels = levels_in(word, format)
    values = lloyd.fitted_values(number >> low_bits, levels, format.bits)
    return _scatter(values, index >> 6, index & (SIDE - 1))
