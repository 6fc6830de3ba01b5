"""Payloads as parts of bytes: one for each group of cells.

A part is `MAGIC` and then its cells' packed words, or else the wire's message of those cells.
Part 0, which travels with the header, is empty.
"""

import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from sparseloco_jax import wire
from sparseloco_jax.compress import packing, tiling
from sparseloco_jax.compress.aggregate import to_words, word_count
from sparseloco_jax.compress.decode import decode
from sparseloco_jax.compress.payload import Chunks, Format, Payload, is_compressed, template
from sparseloco_jax.swarm.anchor import cells
from sparseloco_jax.swarm.anchor.cells import Cut, Group, Spread, host_device
from sparseloco_jax.swarm.anchor.measuring import Measurer
from sparseloco_jax.swarm.protocol.records import Invalid
from sparseloco_jax.swarm.protocol.verdicts import Measure
from sparseloco_jax.wire import message

MAGIC = b"SLP\x01"
PART_BYTES = 2**25
_SAMPLED_CHUNKS = 512


def by_cell(format: Format, cut: Cut, arrays: Any) -> Any:
    """A leaf's regions and table, or its dense values, with a leading axis of cells."""
    shape, (axis, count) = format.shape, cut

    def dealt(x: jax.Array, outer: int) -> jax.Array:
        return x.reshape(outer if count > 1 else 1, count, -1).swapaxes(0, 1)

    if not isinstance(arrays, tuple):
        dense = dealt(arrays, math.prod(shape[:axis])).astype(format.value_dtype)
        return dense.reshape(count, *tiling.matrix_shape(cut.of(shape)))

    def region_by_cell(kept: Chunks, region: tiling.Region) -> Chunks:
        outer = region.grid_rows if axis == len(shape) - 1 else math.prod(shape[:axis])
        return jax.tree.map(lambda x: dealt(x, outer).reshape(count, -1, x.shape[-1]), kept)

    regions, table = arrays
    tables = None if table is None else jnp.broadcast_to(table, (count, len(table)))
    return tuple(map(region_by_cell, regions, format.regions)), tables


@functools.partial(jax.jit, static_argnums=0)
def pack(format: Format, shard: Any) -> jax.Array:
    """The words of each cell in a shard of what `by_cell` gives."""

    def one(cell: Any) -> jax.Array:
        if not isinstance(cell, tuple):
            cell = tuple(Chunks(None, tiling.read(cell, r), None) for r in format.regions), None
        return to_words(Payload(format, *cell))

    return lax.map(one, shard)


@functools.partial(jax.jit, static_argnums=0)
def _unpack(format: Format, words: jax.Array) -> Payload:
    sizes = [r.chunks * packing.layout(format, r).words for r in format.regions]
    *fields, table = lax.split(words, [*sizes, format.coder.table])
    pairs = zip(fields, format.regions, strict=True)
    regions = tuple(packing.unpack(x.reshape(r.chunks, -1), format, r) for x, r in pairs)
    return Payload(format, regions, table.view(jnp.float32) if len(table) else None)


@functools.partial(jax.jit, static_argnums=0)
def dense(format: Format, words: jax.Array) -> jax.Array:
    """The cell that these words stand for."""
    return decode(_unpack(format, words))


@functools.cache
def _cutter(sharding: Any) -> Any:
    return jax.jit(by_cell, static_argnums=(0, 1), out_shardings=sharding)


class Packed:
    """The layout of payloads of these shapes, in leaves that are cut so."""

    def __init__(self, payloads: Any, cuts: Sequence[Cut], beside: Any = ()) -> None:
        """The parts hold the same cells as those of payloads with the shapes `beside`."""
        self.payloads = jax.tree.leaves(payloads, is_leaf=is_compressed)
        self.whole = list(map(cells.format_of, self.payloads))
        self._cuts = cuts
        self.formats = list(map(cells.cell_format, self.whole, cuts))
        """Of a cell of each leaf."""
        self._words = [word_count(f) if math.prod(f.shape) else 0 for f in self.formats]
        larger, others = list(self._words), jax.tree.leaves(beside, is_leaf=is_compressed)
        for n, other in enumerate(others):
            larger[n] = max(larger[n], word_count(cells.cell_format(other.format, cuts[n])))
        self.parts = [Group(1, 0, ()), *cells.groups(cuts, larger, PART_BYTES // 4)]
        sizes = (sum(self._words[leaf] for leaf in part.leaves) for part in self.parts)
        self.limits = [size and len(MAGIC) + 4 * size for size in sizes]
        self.firsts = [0, *itertools.accumulate(len(part.leaves) for part in self.parts)]
        """Where each part's cells start among the manifest's exponents."""
        chunks = sum(region.chunks for format in self.whole for region in format.regions)
        self._stride = max(chunks // _SAMPLED_CHUNKS, 1)
        self._measurer = functools.cache(lambda leaves: Measurer([self.formats[n] for n in leaves]))

    def describe(self) -> str:
        return message.describe(self.payloads) + repr([tuple(part) for part in self.parts])

    def collect(self, leaves: Sequence[Any], spread: Spread) -> list[Any]:
        """Moves each cell of these payloads to its devices."""

        def dealt(leaf: Any, format: Format, cut: Cut) -> Any:
            arrays = (leaf.regions, leaf.table) if is_compressed(leaf) else leaf
            cutter, arrays = (
                _cutter(spread.sharding(cut._replace(axis=0))),
                jax.tree.map(spread.admitted, arrays),
            )
            return cutter(format, cut, arrays) if math.prod(format.shape) else ()

        return list(map(dealt, leaves, self.whole, self._cuts))

    def pack(self, leaf: int, collected: Any, spread: Spread, device: Any) -> np.ndarray:
        """The words of each of a leaf's cells that lie on this device."""
        shard = jax.tree.map(lambda x: spread.shards(x)[device], collected)
        return np.asarray(pack(self.formats[leaf], shard))

    def dumps(self, part: int, words: Sequence[np.ndarray], *, coded: bool) -> bytes:
        """With `coded`, as the wire's message if that is shorter."""
        data = b"".join([MAGIC, *(x.astype("<u4", copy=False).data for x in words)])
        if not coded:
            return data
        formats = (self.formats[leaf] for leaf in self.parts[part].leaves)
        with jax.default_device(host_device()):
            return min(data, wire.dumps(list(map(_unpack, formats, words))), key=len)

    def plain(self, part: int, data: bytes) -> bytes:
        """The part in its packed form."""
        if data.startswith(MAGIC) or not self.parts[part].leaves:
            return data
        try:
            payloads = wire.loads(
                data, [template(self.formats[n]) for n in self.parts[part].leaves]
            )
        except wire.WireError as error:
            raise Invalid(f"invalid: {str(error)[0].lower()}{str(error)[1:-1]}") from None
        with jax.default_device(host_device()):
            return self.dumps(part, [np.asarray(to_words(p)) for p in payloads], coded=False)

    def _all_words(self, part: int, data: bytes) -> np.ndarray:
        if len(data := self.plain(part, data)) != self.limits[part]:
            raise Invalid("invalid: a part has the wrong length")
        return np.frombuffer(memoryview(data)[len(MAGIC) :], "<u4")

    def words(self, part: int, data: bytes) -> list[np.ndarray]:
        """Of each of the part's cells."""
        ends = np.cumsum([self._words[leaf] for leaf in self.parts[part].leaves])
        return np.split(self._all_words(part, data), ends[:-1])

    def measure(self, part: int, data: bytes, salt: int) -> Measure:
        measurer = self._measurer(self.parts[part].leaves)
        return measurer.measure(self._all_words(part, data), part, salt, self._stride)
