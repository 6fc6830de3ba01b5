"""Leaves cut into equal cells of whole tiles. A cell is what one device holds and one host moves.

The cuts follow from the shapes alone, never from a peer's devices. Stored swarms depend on them.
"""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from sparseloco_jax.compress import tiling
from sparseloco_jax.compress.payload import Format, is_compressed

FEWEST, MOST = 8, 64
"""Cells of a leaf that can be cut freely."""
CELL_ENTRIES = 2**26
"""Of all leaves together, between those bounds."""
SMALL = 2**16
"""A leaf with fewer entries is one cell."""
_DENSE_CHUNK = 4096


class Cut(NamedTuple):
    axis: int
    cells: int

    def of(self, shape: tuple[int, ...], pieces: int | None = None) -> tuple[int, ...]:
        """The shape of a cell, or of one of fewer `pieces`."""
        return tuple(
            n // (pieces or self.cells) if i == self.axis else n for i, n in enumerate(shape)
        )


class Group(NamedTuple):
    """Cell `number` of some leaves that have `cells` cells each. These lie on the same devices."""

    cells: int
    number: int
    leaves: tuple[int, ...]


def format_of(leaf: Any) -> Format:
    """A dense leaf travels as a payload that keeps every entry."""
    if is_compressed(leaf):
        return leaf.format
    code, bits = ("bfloat16", 16) if np.dtype(leaf.dtype).name == "bfloat16" else ("float32", 32)
    return Format(tuple(leaf.shape), _DENSE_CHUNK, _DENSE_CHUNK, "dense", code=code, bits=bits)


def cell_format(format: Format, cut: Cut) -> Format:
    return dataclasses.replace(format, shape=cut.of(format.shape))


def most_cells(weights: int) -> int:
    return min(max(1 << (max(weights - 1, 0) // CELL_ENTRIES).bit_length(), FEWEST), MOST)


def cut_of(format: Format, most: int) -> Cut:
    """Into as many cells as a power of two allows, along the first axis that gives them."""
    shape, cells = format.shape, most
    while cells > 1 and math.prod(shape) >= SMALL:
        for axis in range(len(shape)):
            if tiling.cuts_on_tiles(shape, axis, cells, format.chunk_size):
                return Cut(axis, cells)
        cells //= 2
    return Cut(0, 1)


def groups(cuts: Sequence[Cut], sizes: Sequence[int], largest: int) -> list[Group]:
    """Every cell once. `sizes` are those of a cell of each leaf, and bound a group's leaves."""
    found = []
    for cells in sorted({cut.cells for cut in cuts}):
        bundles: list[list[int]] = []
        total = largest
        for leaf in (n for n, cut in enumerate(cuts) if cut.cells == cells and sizes[n]):
            if (total := total + sizes[leaf]) > largest:
                bundles.append([])
                total = sizes[leaf]
            bundles[-1].append(leaf)
        found += [Group(cells, n, tuple(bundle)) for bundle in bundles for n in range(cells)]
    return found
