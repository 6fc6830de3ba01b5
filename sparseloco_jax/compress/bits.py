"""Vectors of bits, held 32 to a word, lowest bit first. The last axis is the vector."""

import jax
import jax.numpy as jnp
from jax import lax

# Up to here, comparing everything with everything beats a gather or a scatter, which
# accelerators do one element at a time.
_SMALL = 32


def words_for(bits: int) -> int:
    return -(-bits // 32)


def iota(count: int, like: jax.Array, dtype: jnp.dtype | type = jnp.int32) -> jax.Array:
    """0, 1, ... along the last axis, with the rank of `like`."""
    return lax.broadcasted_iota(dtype, (1,) * (like.ndim - 1) + (count,), like.ndim - 1)


def to_words(bits: jax.Array) -> jax.Array:
    *lead, count = bits.shape
    padded = jnp.pad(bits.astype(jnp.uint32), [(0, 0)] * len(lead) + [(0, -count % 32)])
    grouped = padded.reshape(*lead, words_for(count), 32)
    return jnp.sum(grouped << iota(32, grouped, jnp.uint32), axis=-1, dtype=jnp.uint32)


def from_words(words: jax.Array, count: int) -> jax.Array:
    spread = words[..., None]
    bits = (spread >> iota(32, spread, jnp.uint32)) & 1
    return bits.reshape(*words.shape[:-1], 32 * words.shape[-1])[..., :count]


def lookup(table: jax.Array, indices: jax.Array) -> jax.Array:
    """`table[..., indices]` row by row, and 0 for an index past the end."""
    if table.shape[-1] > _SMALL:
        return jnp.take_along_axis(table, indices, axis=-1, mode="fill", fill_value=0)
    found = jnp.zeros(indices.shape, table.dtype)
    for i in range(table.shape[-1]):
        found = jnp.where(indices == i, table[..., i : i + 1], found)
    return found


def set_bits(positions_NxK: jax.Array, words: int) -> jax.Array:
    """Words with the given distinct bits set. Positions past the end set nothing."""
    word, bit = positions_NxK >> 5, jnp.uint32(1) << (positions_NxK & 31).astype(jnp.uint32)
    if words > _SMALL:
        empty = jnp.zeros(words, jnp.uint32)
        return jax.vmap(lambda w, b: empty.at[w].add(b, mode="drop", indices_are_sorted=True))(
            word, bit
        )
    here = word[:, None, :] == jnp.arange(words, dtype=jnp.int32)[None, :, None]
    return jnp.sum(jnp.where(here, bit[:, None, :], 0), axis=-1, dtype=jnp.uint32)


def find_bits(words_NxW: jax.Array, count: int) -> tuple[jax.Array, jax.Array]:
    """The positions of the first `count` set bits, and which of those exist."""
    ones = lax.population_count(words_NxW).astype(jnp.int32)
    through = jnp.cumsum(ones, axis=-1, dtype=jnp.int32)
    rank = jnp.broadcast_to(iota(count, ones), (ones.shape[0], count))
    exists = rank < through[:, -1:]

    word_index = jnp.zeros_like(rank)
    if ones.shape[-1] > _SMALL:
        for step in reversed(range(ones.shape[-1].bit_length())):
            ahead = word_index + (1 << step)
            passed = jnp.take_along_axis(through, ahead - 1, axis=-1, mode="clip") <= rank
            word_index = jnp.where(passed, ahead, word_index)
    else:
        for i in range(ones.shape[-1]):
            word_index += through[:, i : i + 1] <= rank

    word = lookup(words_NxW, word_index)
    rank -= lookup(through - ones, word_index)
    position = 32 * word_index
    for half in (16, 8, 4, 2, 1):
        below = lax.population_count(word & jnp.uint32(2**half - 1)).astype(jnp.int32)
        above = rank >= below
        word = jnp.where(above, word >> half, word)
        rank = jnp.where(above, rank - below, rank)
        position = jnp.where(above, position + half, position)
    return position, exists
