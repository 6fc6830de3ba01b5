"""What a chunk offers, and which of its entries are kept. XLA and the kernels share this."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from sparseloco_jax.compress import bits, target
from sparseloco_jax.compress.rows import sums, take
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


def _by_bisection(magnitude_NxS: jax.Array, keep: int) -> jax.Array:
    """`largest`, as words of bits."""

    def count(mask: jax.Array) -> jax.Array:
        return sums(mask)[0]

    size, found = magnitude_NxS.shape[1], bisection(magnitude_NxS, keep, count)
    kept = largest(magnitude_NxS, bits.iota(size, magnitude_NxS), size, keep, count, *found)
    return bits.to_words(kept)


def _by_digits(magnitude_NxS: jax.Array, keep: int) -> jax.Array:
    """The same in eight passes, of four bits each. A GPU waits for its host at an early end."""

    def refine(step: jax.Array, bar: jax.Array) -> jax.Array:
        shift = jnp.maximum(27 - 4 * step, 0)
        digits = (magnitude_NxS - bar) >> shift
        reaching = sums(*(digits >= digit for digit in range(1, 16)))
        return bar + (sum((count >= keep).astype(jnp.int32) for count in reaching) << shift)

    start = magnitude_NxS[:, :1] & 0
    kth = jnp.maximum(lax.fori_loop(jnp.int32(0), jnp.int32(8), refine, start), 1)
    masks = magnitude_NxS > kth, magnitude_NxS == kth
    above, tied = (bits.to_words(mask).astype(jnp.int32) for mask in masks)
    ties = lax.population_count(tied)
    earlier = jnp.cumsum(ties, axis=1, dtype=jnp.int32) - ties
    room = keep - sums(lax.population_count(above))[0] - earlier
    first_ties = tied & ((1 << bits.nth_bit(tied, jnp.maximum(room, 0))) - 1)
    return above | jnp.where(room >= ties, tied, first_ties)


def top_k(x_NxS: jax.Array, keep: int, send: jax.Array) -> jax.Array:
    """Ascending indices of the `keep` largest non-zero magnitudes; ties go to the lower index.

    Unused slots hold the chunk's size. All are unused where `send` is false.
    """
    on_gpu = target.platform() == "gpu"

    def search(magnitude: jax.Array) -> jax.Array:
        words = (_by_digits if on_gpu else _by_bisection)(magnitude, keep)
        indices, exists = bits.find_bits(words, keep)
        return jnp.where(exists, indices, magnitude.shape[1])

    (chunks, size), magnitude = x_NxS.shape, jnp.where(send, magnitudes(x_NxS), 0)
    run = next((n for n in (8, 4) if size % n == 0 and 4 * n * keep <= size), None)
    if not (on_gpu and run):
        return search(magnitude)
    # The largest entries lie in the `keep` runs with the largest maxima, so search only those.
    runs = magnitude.reshape(chunks, size // run, run)
    chosen = search(runs.max(-1))
    inside = jnp.take_along_axis(runs, chosen[..., None], 1, mode="fill", fill_value=0)
    found = search(inside.reshape(chunks, keep * run))
    return jnp.where(found < keep * run, run * take(chosen, found // run) + found % run, size)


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
