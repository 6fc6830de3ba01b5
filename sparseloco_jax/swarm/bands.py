"""A model cut into bands of rows, and the bands gathered into parts.

A band of a payload is a payload itself, so each part is a message of the wire that can be
validated and summed alone. Working memory then depends on neither the model nor the peers.
"""

import dataclasses
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from sparseloco_jax.compress import tiling
from sparseloco_jax.compress.payload import Payload, is_compressed, template
from sparseloco_jax.errors import UserError

BAND_ENTRIES = 2**21
PART_ENTRIES = 2**24
PART_VALUES = 2**21


class Band(NamedTuple):
    leaf: int
    rows: slice
    """Of the leaf as a matrix."""
    like: Any

    @property
    def shape(self) -> tuple[int, int]:
        return self.like.format.shape if is_compressed(self.like) else self.like.shape


def _bands(number: int, leaf: Any) -> list[Band]:
    format = leaf.format if is_compressed(leaf) else None
    if format and (format.indices == "seeded" or format.basis != "plain"):
        raise UserError(
            "A swarm cannot use random-k or the cosine basis: its peers must reach the same bits "
            "from payloads alone. Use TOP-k or dense payloads."
        )
    rows, cols = tiling.matrix_shape(tuple(format.shape if format else leaf.shape))
    unit = tiling.tile_shape(format.chunk_size)[0] if format else 1
    height = max(1, BAND_ENTRIES // max(cols * unit, 1)) * unit

    def band(start: int) -> Band:
        shape = min(height, rows - start), cols
        like: Any = (
            template(dataclasses.replace(format, shape=shape))
            if format
            else jax.ShapeDtypeStruct(shape, leaf.dtype)
        )
        return Band(number, slice(start, start + shape[0]), like)

    return [band(start) for start in range(0, rows if cols else 0, height)]


def parts(leaves: Sequence[Any]) -> list[list[Band]]:
    """The layout for payloads, or dense arrays, of these shapes."""
    layout: list[list[Band]] = [[]]
    entries = values = 0
    for band in (band for n, leaf in enumerate(leaves) for band in _bands(n, leaf)):
        size = sent = band.shape[0] * band.shape[1]
        if is_compressed(band.like):
            sent = sum(region.chunks * region.keep for region in band.like.format.regions)
        if layout[-1] and (entries + size > PART_ENTRIES or values + sent > PART_VALUES):
            layout.append([])
            entries = values = 0
        layout[-1].append(band)
        entries, values = entries + size, values + sent
    return layout


def as_matrix(leaf: np.ndarray) -> np.ndarray:
    return leaf.reshape(tiling.matrix_shape(leaf.shape))


def cut(leaves: Sequence[Any], band: Band) -> Any:
    """A band of payloads, or of dense leaves, that are held in NumPy arrays."""
    leaf = leaves[band.leaf]
    if not is_compressed(leaf):
        return as_matrix(leaf)[band.rows]
    kept = []
    for region, chunks in zip(leaf.format.regions, leaf.regions, strict=True):
        first, last = (
            min(max(row - region.row, 0) // region.tile_rows, region.grid_rows) * region.grid_cols
            for row in (band.rows.start, band.rows.stop)
        )
        if first < last:
            kept.append(jax.tree.map(operator.itemgetter(slice(first, last)), chunks))
    return Payload(band.like.format, tuple(kept), leaf.table)


def _values(kept: Any, payload: Payload) -> np.ndarray:
    fitted = kept.levels if payload.table is None else payload.table
    return payload.format.coder.decode_on_host(kept.values, fitted)


def entries(band: Any) -> tuple[np.ndarray | slice, np.ndarray]:
    """Where in the flattened band its values go, each place once, and the float32 values."""
    if not is_compressed(band):
        return slice(None), band.astype(np.float32).ravel()
    width = band.format.shape[1]
    places, values = [], []
    for region, kept in zip(band.format.regions, band.regions, strict=True):
        down, across = np.divmod(np.arange(region.chunks), region.grid_cols)
        corner = (region.row + down * region.tile_rows) * width
        corner += region.col + across * region.tile_cols
        row, col = np.divmod(np.arange(region.size + 1), region.tile_cols)
        indices = np.arange(region.size)[None] if kept.indices is None else kept.indices
        place, value = corner[:, None] + (row * width + col)[indices], _values(kept, band)
        if not (used := indices < region.size).all():
            place, value = place[used], value[used]
        places.append(place.ravel())
        values.append(value.ravel())
    return np.concatenate(places), np.concatenate(values)
