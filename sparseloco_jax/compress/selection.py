"""What a chunk offers, and which of its entries are kept. XLA and the kernels share this."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from sparseloco_jax.compress import bits
from sparseloco_jax.compress.rows import sums
from sparseloco_jax.compress.tiling import Region

_SMALLEST_NORMAL = 0x0080_0000
_INFINITY = 0x7F80_0000

Count = Callable[[jax.Array], jax.Array]


def accumulate(delta: jax.Array, error: jax.Array, decay: jax.Array, send: jax.Array) -> jax.Array:
    """β·e + Δ; the old buffer for a replica that sends nothing, and wherever that overflows."""
    total = decay * error + delta.astype(jnp.float32)
    return jnp.where(send & (jnp.abs(total) < jnp.inf), total, error)


def magnitudes(x: jax.Array) -> jax.Array:
    """The bit patterns of |x|, which order as |x| does on every backend.

    Denormals count as zero, since some hardware flushes them. So do NaN and infinity.
    """
    pattern = lax.bitcast_convert_type(x, jnp.int32) & 0x7FFF_FFFF
    return jnp.where((pattern >= _SMALLEST_NORMAL) & (pattern < _INFINITY), pattern, 0)


def _bisect(
    count: Callable[[jax.Array], jax.Array], width: int, reached: jax.Array, keep: int
) -> tuple[jax.Array, jax.Array]:
    """Raises a bar of `width` bits while `keep` entries still reach it; also how many then do.

    `reached` is the count for a bar of zero. The search ends once every chunk is exact.
    """

    def refine(state: Any) -> Any:
        bit, bar, reached = state
        reaching = count(bar | bit)
        enough = reaching >= keep
        return bit >> 1, lax.select(enough, bar | bit, bar), lax.select(enough, reaching, reached)

    def inexact(state: Any) -> jax.Array:
        return (state[0] > 0) & ((jnp.max(state[2]) if state[2].ndim else state[2]) > keep)

    return lax.while_loop(inexact, refine, (jnp.int32(1 << (width - 1)), reached & 0, reached))[1:]


def bisection(magnitude: jax.Array, keep: int, count: Count) -> tuple[jax.Array, jax.Array]:
    """A bar that `keep` magnitudes of each chunk reach, and how many do: more only if it is tied.

    `count` sums a mask over each chunk.
    """
    return _bisect(lambda bar: count(magnitude >= bar), 31, count(magnitude > 0), keep)


def largest(
    magnitude: jax.Array,
    index: jax.Array,
    size: int,
    keep: int,
    count: Count,
    kth: jax.Array,
    reached: jax.Array,
) -> jax.Array:
    """Marks the `keep` largest non-zero magnitudes of each chunk; ties go to the lower index.

    `kth` and `reached` are as `bisection` gives them. Only if the k-th magnitude is tied does a
    second search find the index of the last tie to keep.
    """

    def kept(dropped: jax.Array) -> jax.Array:
        late = (index >= size - dropped).astype(jnp.int32)
        return magnitude - late >= jnp.maximum(kth, 1)

    return kept(_bisect(lambda bar: count(kept(bar)), size.bit_length(), reached, keep)[0])


def top_k(x_NxS: jax.Array, keep: int, send: jax.Array) -> jax.Array:
    """Ascending indices of the `keep` largest non-zero magnitudes; ties go to the lower index.

    Unused slots hold the chunk's size. All are unused where `send` is false.
    """
    size = x_NxS.shape[1]
    magnitude = jnp.where(send, magnitudes(x_NxS), 0)

    def count(mask: jax.Array) -> jax.Array:
        return sums(mask)[0]

    found = bisection(magnitude, keep, count)
    kept = largest(magnitude, bits.iota(size, magnitude), size, keep, count, *found)
    indices, exists = bits.find_bits(bits.to_words(kept), keep)
    return jnp.where(exists, indices, size)


def top_k_by_sorting(x_NxS: jax.Array, keep: int, send: jax.Array) -> jax.Array:
    """The same as `top_k`. On a CPU it compiles in a fraction of the time, and runs slower."""
    magnitude = lax.bitcast_convert_type(jnp.where(send, magnitudes(x_NxS), 0), jnp.float32)
    found, indices = lax.top_k(magnitude, keep)
    return lax.sort(jnp.where(found > 0, indices, x_NxS.shape[1]), is_stable=False)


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
