"""Vectors of bits, held 32 to a word, lowest bit first. The last axis is the vector."""

from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax import lax

from sparseloco_jax.compress.rows import scatter_add, sums, take

# Up to this many words, comparing everything with everything beats a search or a scatter, which
# go one element at a time.
_SMALL = 128
# Up to this many, one pass with a choice for each word beats that in turn.
_FEW = 16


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


def set_bits(positions_NxK: jax.Array, words: int) -> jax.Array:
    """Words with the given distinct bits set. Positions past the end set nothing."""
    word, bit = positions_NxK >> 5, jnp.uint32(1) << (positions_NxK & 31).astype(jnp.uint32)
    if words > _SMALL:
        return scatter_add(jnp.zeros((len(word), words), jnp.uint32), word, bit)
    here = word[:, None, :] == jnp.arange(words, dtype=jnp.int32)[None, :, None]
    return sums(jnp.where(here, bit[:, None, :], 0))[0][..., 0].astype(jnp.uint32)


def find_bits(words_NxW: jax.Array, count: int) -> tuple[jax.Array, jax.Array]:
    """The positions of the first `count` set bits, and which of those exist."""
    words = words_NxW.astype(jnp.int32)
    ones = lax.population_count(words)
    rank = iota(count, ones)
    if words.shape[1] <= _FEW:
        columns = jnp.split(words, words.shape[1], axis=1)
        return find_in_columns(columns, jnp.broadcast_to(rank, (len(words), count)))
    if words.shape[1] <= _SMALL:
        # Counts up to 32 are exact at any precision of the product.
        triangle = jnp.tri(words.shape[1], dtype=jnp.float32).T
        through = (ones.astype(jnp.float32) @ triangle).astype(jnp.int32)
        passed = through[:, None] <= rank[..., None]
        # Each word passed is exchanged for the next, which leaves the one that holds the bit.
        change = jnp.pad(words[:, 1:], ((0, 0), (0, 1))) - words
        both, word = sums(*(jnp.where(passed, x[:, None], 0) for x in (ones << 8 | 1, change)))
        number, before, word = both[..., 0] & 255, both[..., 0] >> 8, word[..., 0] + words[:, :1]
    else:
        through = jnp.cumsum(ones, axis=1, dtype=jnp.int32)
        number = jax.vmap(lambda row: jnp.searchsorted(row, rank[0], side="right"))(through)
        word, before = take(words, number), take(through - ones, number)
    return 32 * number + nth_bit(word, rank - before), number < words.shape[1]


def find_in_columns(columns: Sequence[jax.Array], rank: jax.Array) -> tuple[jax.Array, jax.Array]:
    """`find_bits` for a few int32 words, each a column that broadcasts against `rank`."""
    word = start = before = jnp.zeros_like(rank)
    through = jnp.zeros_like(columns[0])
    for number, column in enumerate(columns):
        here = rank >= through
        word, before = jnp.where(here, column, word), jnp.where(here, through, before)
        start = jnp.where(here, 32 * number, start)
        through += lax.population_count(column)
    return start + nth_bit(word, rank - before), rank < through


def nth_bit(
    word: jax.Array, rank: jax.Array, ones: Callable[[jax.Array], jax.Array] = lax.population_count
) -> jax.Array:
    """The position in an int32 word of the set bit that has `rank` set bits below it."""
    position = jnp.zeros_like(rank)
    for half in (16, 8, 4, 2, 1):
        ahead = position + half
        below = ones(word << (32 - ahead))
        position = lax.select(below <= rank, ahead, position)
    return position
