"""Checks and measures a part of a payload from its packed words, a block of chunks at a time."""

import dataclasses
import functools
import secrets
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from sparseloco_jax.compress import aggregate, bits, fences, packing, rows
from sparseloco_jax.compress.payload import Format
from sparseloco_jax.compress.tiling import Region
from sparseloco_jax.swarm.anchor.cells import host_device
from sparseloco_jax.swarm.protocol.records import Invalid
from sparseloco_jax.swarm.protocol.verdicts import ENTRY, UNIT, Measure, sampled

_GROUP = 2**14
"""Entries that are summed in one int32. With more, their squares would have too few bits."""
LARGEST_VALUE = 2.0**32
SALT = secrets.randbits(63)
"""So that no peer knows which of its indices this process will sample."""
_BLOCK_VALUES = 2**17


def sketch(indices: np.ndarray, values: np.ndarray, first: int, salt: int) -> bytes:
    hashes = (indices.astype(np.uint64) + np.uint64(first)) ^ np.uint64(salt)
    for _ in range(2):
        hashes *= np.uint64(0x9E3779B97F4A7C15)
        hashes ^= hashes >> np.uint64(32)
    entries = np.empty(len(hashes), ENTRY)
    entries["hash"], entries["value"] = hashes, values
    return sampled(entries)


def _precision(region: Region) -> int:
    """Bits of a value, below its chunk's largest, whose squares can be summed in an int32."""
    return (30 - min(region.keep, _GROUP).bit_length()) // 2


class _Measured(NamedTuple):
    peaks: Any
    """Bit patterns."""
    squares: Any
    fourths: Any
    misplaced: Any
    levels: Any
    marks: Any
    """The indices; of a dense chunk, those of its large values. Otherwise the chunk's size."""
    values: Any


@functools.partial(jax.jit, static_argnums=(0, 1))
def _block(format: Format, region: Region, words_NxW: jax.Array, tables: Any) -> _Measured:
    def decoded() -> tuple[jax.Array, jax.Array]:
        decode = format.coder.decode
        values = decode(codes, levels) if tables is None else jax.vmap(decode)(codes, tables)
        size = lax.bitcast_convert_type(values, jnp.int32) & 0x7FFF_FFFF
        size = jnp.where(size >> 23 > 0, size, 0)
        return values, size if indices is None else jnp.where(indices < region.size, size, 0)

    ready = fences.after(words_NxW)
    indices, codes, levels = fences.when(ready, lambda: packing.unpack(words_NxW, format, region))
    values, size = fences.when(ready, decoded)
    (peak,), precision = rows.maxima(size), _precision(region)
    shift = jnp.minimum((peak >> 23) - (size >> 23) + 24 - precision, 24)
    squares = jnp.square(jnp.where(size > 0, ((size & 0x7F_FFFF) | 0x80_0000) >> shift, 0))
    misplaced = jnp.zeros(size.shape, bool)
    if indices is not None:
        before = jnp.pad(indices[:, :-1], ((0, 0), (1, 0)), constant_values=-1)
        misplaced = (indices > region.size) | ((indices <= before) & (indices != region.size))
    terms, groups = (
        [squares, jnp.square(squares >> precision), misplaced],
        -(-region.keep // _GROUP),
    )
    if groups > 1:
        terms = [
            jnp.pad(x, ((0, 0), (0, -region.keep % _GROUP))).reshape(-1, _GROUP) for x in terms
        ]
    total, fourths, faults = (x.reshape(-1, groups) for x in rows.sums(*terms))
    if indices is None:
        large = squares > 4 * (total // region.keep).sum(1, keepdims=True)
        indices = jnp.where(large, bits.iota(region.keep, size), region.size)
    return _Measured(peak[:, 0], total, fourths, faults, levels, indices, values)


class _Span(NamedTuple):
    """A region of a cell, in a part's words."""

    cell: int
    start: int
    chunks: int
    table: int


class Measurer:
    """For parts with cells of these formats. Chunks that are alike are measured together."""

    def __init__(self, formats: Sequence[Format]) -> None:
        self._cells, start = len(formats), 0
        self._kinds: dict[tuple[Format, Region], list[_Span]] = {}
        for cell, format in enumerate(formats):
            end = start + aggregate.word_count(format)
            for region in format.regions:
                alike = Region(0, 0, 1, 1, 1, region.size, region.keep)
                spans = self._kinds.setdefault((dataclasses.replace(format, shape=()), alike), [])
                spans.append(_Span(cell, start, region.chunks, end - format.coder.table))
                start += region.chunks * packing.layout(format, region).words
            start = end

    def measure(self, words: np.ndarray, part: int, salt: int, stride: int) -> Measure:
        """One chunk in `stride` is sampled for the sketch. `salt` says which."""
        peaks, squares, fourths, marks, values = np.zeros(self._cells, np.int32), 0, 0, [], []
        for kind, ((format, region), spans) in enumerate(self._kinds.items()):
            first = hash((salt, part, kind)) % stride
            found, chosen = _chunks(format, region, spans, words, first, stride)
            if found.misplaced.any():
                raise Invalid("invalid: a chunk's indices are repeated or out of order")
            if format.levels and (fault := format.coder.fault(found.levels)):
                raise Invalid(f"invalid: {fault[0].lower()}{fault[1:-1]}")
            starts = np.cumsum([0, *(span.chunks for span in spans[:-1])])
            cells = [span.cell for span in spans]
            np.maximum.at(peaks, cells, np.maximum.reduceat(found.peaks, starts))
            exponents, precision = found.peaks >> 23, _precision(region)
            # Sums of integers below 2**53, so exact.
            by_exponent = (
                np.bincount(exponents, x.sum(1, np.int64)) for x in (found.squares, found.fourths)
            )
            for exponent, (two, four) in enumerate(
                zip(*map(np.ndarray.tolist, by_exponent), strict=True)
            ):
                if two:
                    shift = exponent - 126 - precision + UNIT
                    squares += int(two) << 2 * shift
                    fourths += int(four) << 4 * shift + 2 * precision
            places = chosen[:, None] * region.size + found.marks + (kind << 40)
            marks.append(places[sent := (found.marks < region.size) & (found.values != 0)])
            values.append(found.values[sent])
        largest = peaks.view(np.float32)
        if not np.isfinite(largest).all():
            raise Invalid("invalid: a value is not finite")
        if (largest > LARGEST_VALUE).any():
            raise Invalid("invalid: a value is above 2**32")
        sample = (
            sketch(np.concatenate(marks), np.concatenate(values), part << 48, salt)
            if marks
            else b""
        )
        return Measure(squares, tuple(largest.tolist()), fourths, sample)


def _chunks(
    format: Format, region: Region, spans: list[_Span], words: np.ndarray, first: int, stride: int
) -> tuple[_Measured, np.ndarray]:
    """Of all these spans, with the entries of only the sampled chunks; and their numbers."""
    width, table = packing.layout(format, region).words, format.coder.table
    count = sum(span.chunks for span in spans)
    turns = -(-count * region.keep // _BLOCK_VALUES)
    height = 1 << (count - 1).bit_length() if turns == 1 else -(-count // turns)
    flat = [words[span.start : span.start + span.chunks * width] for span in spans]
    padding = np.zeros(-count % height * width, np.uint32)
    words_NxW, tables = np.concatenate([*flat, padding]).reshape(-1, width), None
    if table:
        each = np.stack([words[span.table : span.table + table] for span in spans])
        if not np.isfinite(each := each.view(np.float32)).all():
            raise Invalid("invalid: a value is not finite")
        tables = np.repeat(each, [span.chunks for span in spans], axis=0)
        tables = np.pad(tables, ((0, -count % height), (0, 0)))
    blocks = []
    with jax.default_device(host_device()):
        for start in range(0, count, height):
            block = slice(start, start + height)
            found = _block(
                format, region, words_NxW[block], None if tables is None else tables[block]
            )
            found = _Measured(*(x if x is None else np.asarray(x)[: count - start] for x in found))
            sample = slice((first - start) % stride, None, stride)
            marks, values = found.marks[sample].copy(), found.values[sample].copy()
            blocks.append(found._replace(marks=marks, values=values))
    fields = (x[0] if x[0] is None else np.concatenate(x) for x in zip(*blocks, strict=True))
    return _Measured(*fields), np.arange(first, count, stride)
