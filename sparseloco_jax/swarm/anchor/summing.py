"""The weighted average of a cell's payloads, on its device, in 32-bit integers.

With the cell's exponent E from the manifest, a payload's weight w and clip factor c in units of
2**-16, and a precision p that leaves room for the sum:

    t       = v · float32(w · c · 2**(p − E − 32)), rounded to float32, then to an integer
    mean    = 2**16 · Σt / Σw, rounded to the nearest integer, ties away from zero
    average = mean · 2**(E − p)

The first two roundings take ties to even. Sums of integers have no order.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from sparseloco_jax.compress import fences, packing, rows, thinning, tiling
from sparseloco_jax.compress.bands import scan_bands
from sparseloco_jax.compress.decode import assemble, entries
from sparseloco_jax.compress.payload import Format
from sparseloco_jax.compress.selection import magnitudes
from sparseloco_jax.compress.tiling import Region
from sparseloco_jax.swarm.anchor import exact
from sparseloco_jax.swarm.anchor.exact import Term
from sparseloco_jax.swarm.protocol.records import ONE


class Addends(NamedTuple):
    """Rows after the first `used` are padding, so that few shapes need a program."""

    words_RxW: Any
    scales_R: Any
    weights_R: Any
    used: Any
    unit: Any

    @classmethod
    def of(
        cls,
        words: Sequence[np.ndarray],
        weights: Sequence[int],
        clips: Sequence[int],
        exponent: int,
        cap: int,
    ) -> "Addends":
        used = len(words)
        precision = min(23, 30 - used.bit_length())
        rows = max(used, min(cap, 4 ** -(-(used - 1).bit_length() // 2) * 2))
        words_RxW = np.empty((rows, len(words[0])), np.uint32)
        np.stack(words, out=words_RxW[:used])
        weights_R, clips_R = np.zeros((2, rows), np.int64)
        weights_R[:used], clips_R[:used] = weights, clips
        scales_R = np.float32(weights_R * clips_R * 2.0 ** (precision - exponent - 32))
        unit = np.float32(2.0 ** (exponent - precision))
        return cls(words_RxW, scales_R, np.int32(weights_R), np.int32(used), unit)


def _nearest(x: jax.Array) -> jax.Array:
    """For |x| < 2**22. A CPU takes an ordinary cast to integers one number at a time."""
    offset = np.float32(1.5 * 2**23)
    return lax.bitcast_convert_type(x + offset, jnp.int32) - offset.view(np.int32)


def _mean(totals: jax.Array, weights: jax.Array) -> jax.Array:
    """Exact, though a device's division may be off in its last bits: the remainder corrects it."""
    size, weights = jnp.abs(totals), jnp.maximum(weights, 1)
    inverse = 1 / weights.astype(jnp.float32)
    mean = 4 * _nearest(size.astype(jnp.float32) * inverse * (ONE / 4))
    rest = size * ONE - mean * weights  # Both products overflow, and their difference does not.
    more = _nearest(rest.astype(jnp.float32) * inverse)
    twice = 2 * (rest - more * weights)
    mean += more + (twice >= weights).astype(jnp.int32) - (twice < -weights).astype(jnp.int32)
    return jnp.where(totals < 0, -mean, mean)


def _summer(format: Format, over: str, addends: Addends) -> Callable[..., list[jax.Array]]:
    """From a region's number, a band and its first chunk to those chunks' sum and average."""
    words_RxW, scales_R, weights_R, used, unit = addends
    sizes = [r.chunks * packing.layout(format, r).words for r in format.regions]
    starts, table = np.cumsum([0, *sizes]).tolist(), format.coder.table
    # Every peer counts as a sender of a dense payload.
    by_sender = over == "senders" and format.indices != "dense"

    def chunks_of(number: int, band: Region, first: jax.Array) -> list[jax.Array]:
        width = packing.layout(format, band).words
        start = starts[number] + first * width

        def add(n: jax.Array, sums: list[jax.Array]) -> list[jax.Array]:
            words = lax.dynamic_slice(words_RxW, (n, start), (1, band.chunks * width))

            def unpack() -> list[Any]:
                kept = packing.unpack(words.reshape(band.chunks, width), format, band)
                last = lax.dynamic_slice(words_RxW, (n, np.int32(starts[-1])), (1, table))[0]
                fitted = lax.bitcast_convert_type(last, jnp.float32) if table else None
                indices, values = entries(kept, format, band, fitted, None)
                sent = magnitudes(values) > 0
                terms = jnp.rint(jnp.where(sent, values, 0) * scales_R[n]).astype(jnp.int32)
                return [indices, terms, jnp.where(sent, weights_R[n], 0)]

            indices, *added = fences.when(fences.after(words), unpack)
            return [rows.scatter_add(x, indices, y) for x, y in zip(sums, added, strict=False)]

        zeros = [jnp.zeros((band.chunks, band.size), jnp.int32)] * (1 + by_sender)
        totals, *senders = lax.fori_loop(np.int32(0), used, add, zeros)
        weights = senders[0] if by_sender else weights_R.sum(dtype=jnp.int32)
        # Fused with the writing of the tiles, a CPU would take this one entry at a time.
        mean = fences.when(
            fences.after(totals),
            lambda: exact.cleaned(_mean(totals, weights).astype(jnp.float32) * unit),
        )
        return [totals, mean]

    return chunks_of


def average(format: Format, over: str, addends: Addends) -> jax.Array:
    chunks_of = _summer(format, over, addends)
    return assemble(format, lambda *band: chunks_of(*band)[1], addends.words_RxW)


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def thin_cell(format: Format, over: str, thinned: Format, addends: Addends) -> jax.Array:
    """The packed words of the thinned average. Only a band of it is ever dense."""
    chunks_of = _summer(format, over, addends)

    def words(number: int, _: None, band: Region, row: Any, first: jax.Array) -> tuple[None, Any]:
        totals, mean = chunks_of(number, band, first)
        height, width = tiling.tile_shape(band.size)
        shape, keep = (band.chunks * height, width), thinned.regions[number].keep
        column = dataclasses.replace(thinned, shape=shape, k=keep, chunk_size=band.size)
        # An entry whose average rounds to 0 must take no place, or it would not be refunded.
        totals = jnp.where(mean != 0, totals, 0).astype(jnp.float32)
        [kept] = thinning.thin(totals.reshape(shape), mean.reshape(shape), column).regions
        return None, packing.pack(kept, column, column.regions[0])

    regions = enumerate(format.regions)
    found = (scan_bands(functools.partial(words, n), None, region)[1] for n, region in regions)
    return jnp.concatenate([x.ravel() for x in found])


def _cell(shard: jax.Array, shape: tuple[int, ...], axis: int, place: jax.Array) -> jax.Array:
    if shard.shape == shape:
        return shard
    return lax.dynamic_slice_in_dim(shard, place * shape[axis], shape[axis], axis)


def _with_cell(shard: jax.Array, cell: jax.Array, axis: int, place: jax.Array) -> jax.Array:
    if shard.shape == cell.shape:
        return cell
    return lax.dynamic_update_slice_in_dim(shard, cell, place * cell.shape[axis], axis)


average_cell = jax.jit(average, static_argnums=(0, 1))
read_cell = jax.jit(_cell, static_argnums=(1, 2))
write_cell = jax.jit(_with_cell, static_argnums=2, donate_argnums=0)


@functools.partial(jax.jit, static_argnums=(0, 1, 2), donate_argnums=3)
def step_cell(
    format: Format,
    over: str,
    axis: int,
    shards: list[jax.Array],
    place: jax.Array,
    terms: list[Term],
    zero: jax.Array,
    addends: Addends | jax.Array,
) -> tuple[list[jax.Array], jax.Array]:
    """A leaf's shards with the outer step taken in one cell, and how many entries it moved.

    It is given the cell's addends, or their average.
    """
    mean = average(format, over, addends) if isinstance(addends, Addends) else addends

    def stepped() -> list[jax.Array]:
        cells = [_cell(shard, format.shape, axis, place) for shard in shards]
        update, *state = (exact.evaluate(term, [mean, *cells], zero) for term in terms)
        new = cells[0] + update
        return [exact.cleaned(jnp.where(jnp.isfinite(new), new, cells[0])), *state]

    # Without the fence, a CPU's compiler copies each shard that another one's step reads.
    cells = fences.when(fences.after(mean), stepped) if shards[1:] else stepped()
    shards = [_with_cell(x, cell, axis, place) for x, cell in zip(shards, cells, strict=True)]
    return shards, rows.sums(jnp.atleast_1d(mean) != 0)[0].sum()
