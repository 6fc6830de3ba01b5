"""How a leaf is cut into chunks, and the basis that a chunk is viewed in.

A leaf is viewed as a matrix, leading axes merged; a vector or scalar is one row. The matrix falls
into at most four regions, each a grid of equal tiles: the full tiles, the right edge, the bottom
edge and the corner. So nothing is padded, and a partial tile costs only its share.
"""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np


class Region(NamedTuple):
    """A grid of equal tiles. Chunks are numbered, and entries within a chunk, row by row."""

    row: int
    col: int
    grid_rows: int
    grid_cols: int
    tile_rows: int
    tile_cols: int
    keep: int

    @property
    def chunks(self) -> int:
        return self.grid_rows * self.grid_cols

    @property
    def size(self) -> int:
        """Entries in one chunk."""
        return self.tile_rows * self.tile_cols

    @property
    def shape(self) -> tuple[int, int]:
        """The rows and columns of the matrix that the region covers."""
        return self.grid_rows * self.tile_rows, self.grid_cols * self.tile_cols


def tile_shape(chunk_size: int) -> tuple[int, int]:
    """The squarest rectangle of `chunk_size` entries, no taller than wide."""
    rows = next(n for n in range(math.isqrt(chunk_size), 0, -1) if chunk_size % n == 0)
    return rows, chunk_size // rows


def matrix_shape(shape: tuple[int, ...]) -> tuple[int, int]:
    return (math.prod(shape[:-1]), shape[-1]) if shape else (1, 1)


def regions(shape: tuple[int, ...], k: int, chunk_size: int) -> tuple[Region, ...]:
    """The regions of a leaf that keeps `k` of every `chunk_size` entries."""

    def spans(length: int, tile: int) -> list[tuple[int, int, int]]:
        whole, rest = divmod(length, tile)
        both = [(0, whole, tile), (whole * tile, 1, rest)]
        return [(start, count, side) for start, count, side in both if count and side]

    (rows, cols), (tile_rows, tile_cols) = matrix_shape(shape), tile_shape(chunk_size)
    return tuple(
        Region(row, col, down, across, h, w, keep=max(1, round(k * h * w / chunk_size)))
        for row, down, h in spans(rows, tile_rows)
        for col, across, w in spans(cols, tile_cols)
    )


def read(matrix: jax.Array, region: Region, row: jax.Array | None = None) -> jax.Array:
    """The region's chunks, as [chunks, size]. `row` moves the region down the matrix."""
    start = (region.row if row is None else row, region.col)
    block = jax.lax.dynamic_slice(matrix, start, region.shape)
    tiles = block.reshape(region.grid_rows, region.tile_rows, region.grid_cols, region.tile_cols)
    return tiles.swapaxes(1, 2).reshape(region.chunks, region.size)


def write(
    matrix: jax.Array, chunks_NxS: jax.Array, region: Region, row: jax.Array | None = None
) -> jax.Array:
    """The inverse of `read`."""
    start = (region.row if row is None else row, region.col)
    tiles = chunks_NxS.reshape(region[2:6])
    return jax.lax.dynamic_update_slice(matrix, tiles.swapaxes(1, 2).reshape(region.shape), start)


def cuts_on_tiles(shape: tuple[int, ...], axis: int, shards: int, chunk_size: int) -> bool:
    """Whether cutting `axis` into equal shards leaves every tile whole."""
    tile_rows, tile_cols = tile_shape(chunk_size)
    if shards == 1:
        return True
    if shape[axis] % shards:
        return False
    if axis == len(shape) - 1:
        return shape[axis] // shards % tile_cols == 0
    return shape[axis] // shards * math.prod(shape[axis + 1 : -1]) % tile_rows == 0


def _cosines(n: int) -> np.ndarray:
    frequency, position = np.arange(n)[:, None], np.arange(n)[None, :]
    matrix = np.cos(np.pi * frequency * (position + 0.5) / n) * np.sqrt(2 / n)
    matrix[0] /= np.sqrt(2)
    return matrix.astype(np.float32)


def dct(chunks_NxS: jax.Array, region: Region, *, inverse: bool = False) -> jax.Array:
    """The orthonormal two-dimensional DCT-II of each tile."""
    down, across = _cosines(region.tile_rows), _cosines(region.tile_cols)
    if inverse:
        down, across = down.T, across.T
    tiles = chunks_NxS.reshape(-1, region.tile_rows, region.tile_cols)
    tiles = jnp.einsum("ur,nrc,vc->nuv", down, tiles, across, precision="highest")
    return tiles.reshape(chunks_NxS.shape)
