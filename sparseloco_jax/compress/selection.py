"""Which entries of each chunk are kept, without a sort."""

import jax
import jax.numpy as jnp
from jax import lax

from sparseloco_jax.compress import bits
from sparseloco_jax.compress.tiling import Region

_SMALLEST_NORMAL = 0x0080_0000
_INFINITY = 0x7F80_0000


def magnitudes(x: jax.Array) -> jax.Array:
    """The bit patterns of |x|, which order as |x| does on every backend.

    Denormals count as zero, since some hardware flushes them. So do NaN and infinity.
    """
    pattern = lax.bitcast_convert_type(x, jnp.int32) & 0x7FFF_FFFF
    return jnp.where((pattern >= _SMALLEST_NORMAL) & (pattern < _INFINITY), pattern, 0)


def top_k(x_NxS: jax.Array, keep: int, send: jax.Array) -> jax.Array:
    """Ascending indices of the `keep` largest non-zero magnitudes; ties go to the lower index.

    Unused slots hold the chunk's size. All are unused where `send` is false.
    """
    size = x_NxS.shape[-1]
    magnitude = jnp.where(send, magnitudes(x_NxS), 0)

    def refine(step: jax.Array, threshold: jax.Array) -> jax.Array:
        higher = threshold | (jnp.int32(1 << 30) >> step.astype(jnp.int32))
        reaching = jnp.sum(magnitude >= higher, axis=-1, keepdims=True, dtype=jnp.int32)
        return jnp.where(reaching >= keep, higher, threshold)

    kth = lax.fori_loop(0, 31, refine, jnp.zeros_like(magnitude[:, :1]))
    above = magnitude > kth
    tied = (magnitude == kth) & (kth > 0)
    room = keep - jnp.sum(above, axis=-1, keepdims=True, dtype=jnp.int32)
    ties, _ = bits.find_bits(bits.to_words(tied), keep)
    last_tie = jnp.max(jnp.where(bits.iota(keep, ties) == room - 1, ties, -1), -1, keepdims=True)
    kept = above | (tied & (bits.iota(size, tied) <= last_tie))
    indices, exists = bits.find_bits(bits.to_words(kept), keep)
    return jnp.where(exists, indices, size)


def seeded(seed: jax.Array, region: Region, first_chunk: jax.Array | int = 0) -> jax.Array:
    """Ascending random indices: one from each of `keep` equal stretches of every chunk.

    The stretches are turned by a random offset, so that every entry is equally likely.
    """
    key = jax.random.wrap_key_data(seed, impl="threefry2x32")
    key = jax.random.fold_in(key, 2 * (region.row > 0) + (region.col > 0))
    edges = jnp.array(
        [slot * region.size // region.keep for slot in range(region.keep + 1)], jnp.int32
    )

    def draw(chunk: jax.Array) -> jax.Array:
        within, offset = jax.random.split(jax.random.fold_in(key, chunk))
        picks = jax.random.randint(within, (region.keep,), edges[:-1], edges[1:], jnp.int32)
        picks += jax.random.randint(offset, (), 0, region.size, jnp.int32)
        return jnp.roll(picks % region.size, jnp.sum(picks >= region.size))

    return jax.vmap(draw)(first_chunk + jnp.arange(region.chunks, dtype=jnp.int32))
