"""A model cut into strips of rows, and the strips gathered into parts.

A strip of a payload is a payload itself, so each part is a message of the wire that can be
validated and summed alone. Working memory then depends on neither the model nor the peers.
"""

import dataclasses
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from sparseloco_jax.compress import tiling
from sparseloco_jax.compress.payload import Format, Payload, is_compressed, template
from sparseloco_jax.errors import UserError

STRIP_ENTRIES = 2**21
PART_ENTRIES = 2**24
PART_VALUES = 2**21


class Strip(NamedTuple):
    leaf: int
    rows: slice
    """Of the leaf as a matrix."""
    like: Any

    @property
    def shape(self) -> tuple[int, int]:
        return self.like.format.shape if is_compressed(self.like) else self.like.shape


def check(format: Format) -> None:
    if format.indices == "seeded" or format.basis != "plain":
        raise UserError(
            "A swarm cannot use random-k or the cosine basis: its peers must reach the same bits "
            "from payloads alone. Use TOP-k or dense payloads."
        )


def _strips(number: int, leaf: Any) -> list[Strip]:
    if format := leaf.format if is_compressed(leaf) else None:
        check(format)
    rows, cols = tiling.matrix_shape(tuple(format.shape if format else leaf.shape))
    unit = tiling.tile_shape(format.chunk_size)[0] if format else 1
    height = max(1, STRIP_ENTRIES // max(cols * unit, 1)) * unit

    def strip(start: int) -> Strip:
        shape = min(height, rows - start), cols
        like: Any = (
            template(dataclasses.replace(format, shape=shape))
            if format
            else jax.ShapeDtypeStruct(shape, leaf.dtype)
        )
        return Strip(number, slice(start, start + shape[0]), like)

    return [strip(start) for start in range(0, rows if cols else 0, height)]


def parts(leaves: Sequence[Any]) -> list[list[Strip]]:
    """The layout for payloads, or dense arrays, of these shapes."""
    layout: list[list[Strip]] = [[]]
    entries = values = 0
    for strip in (strip for n, leaf in enumerate(leaves) for strip in _strips(n, leaf)):
        size = sent = strip.shape[0] * strip.shape[1]
        if is_compressed(strip.like):
            sent = sum(region.chunks * region.keep for region in strip.like.format.regions)
        if layout[-1] and (entries + size > PART_ENTRIES or values + sent > PART_VALUES):
            layout.append([])
            entries = values = 0
        layout[-1].append(strip)
        entries, values = entries + size, values + sent
    return layout


def as_matrix(leaf: np.ndarray) -> np.ndarray:
    return leaf.reshape(tiling.matrix_shape(leaf.shape))


def cut(leaves: Sequence[Any], strip: Strip) -> Any:
    """A strip of payloads, or of dense leaves, that are held in NumPy arrays."""
    leaf = leaves[strip.leaf]
    if not is_compressed(leaf):
        return as_matrix(leaf)[strip.rows]
    kept = []
    for region, chunks in zip(leaf.format.regions, leaf.regions, strict=True):
        first, last = (
            min(max(row - region.row, 0) // region.tile_rows, region.grid_rows) * region.grid_cols
            for row in (strip.rows.start, strip.rows.stop)
        )
        if first < last:
            kept.append(jax.tree.map(operator.itemgetter(slice(first, last)), chunks))
    return Payload(strip.like.format, tuple(kept), leaf.table)


def _values(kept: Any, payload: Payload) -> np.ndarray:
    fitted = kept.levels if payload.table is None else payload.table
    return payload.format.coder.decode_on_host(kept.values, fitted)


def entries(strip: Any) -> tuple[np.ndarray | slice, np.ndarray]:
    """Where in the flattened strip its values go, each place once, and the float32 values."""
    if not is_compressed(strip):
        return slice(None), strip.astype(np.float32).ravel()
    width = strip.format.shape[1]
    places, values = [], []
    for region, kept in zip(strip.format.regions, strip.regions, strict=True):
        down, across = np.divmod(np.arange(region.chunks), region.grid_cols)
        corner = (region.row + down * region.tile_rows) * width
        corner += region.col + across * region.tile_cols
        row, col = np.divmod(np.arange(region.size + 1), region.tile_cols)
        indices = np.arange(region.size)[None] if kept.indices is None else kept.indices
        place, value = corner[:, None] + (row * width + col)[indices], _values(kept, strip)
        if not (used := indices < region.size).all():
            place, value = place[used], value[used]
        places.append(place.ravel())
        values.append(value.ravel())
    return np.concatenate(places), np.concatenate(values)
