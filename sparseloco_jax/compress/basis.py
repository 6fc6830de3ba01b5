"""The orthonormal two-dimensional DCT-II of each tile."""

import jax
import jax.numpy as jnp
import numpy as np

from sparseloco_jax.compress.tiling import Region


def _cosines(n: int) -> np.ndarray:
    frequency, position = np.arange(n)[:, None], np.arange(n)[None, :]
    matrix = np.cos(np.pi * frequency * (position + 0.5) / n) * np.sqrt(2 / n)
    matrix[0] /= np.sqrt(2)
    return matrix.astype(np.float32)


def dct(chunks_NxS: jax.Array, region: Region, *, inverse: bool = False) -> jax.Array:
    down, across = _cosines(region.tile_rows), _cosines(region.tile_cols)
    if inverse:
        down, across = down.T, across.T
    tiles = chunks_NxS.reshape(-1, region.tile_rows, region.tile_cols)
    tiles = jnp.einsum("ur,nrc,vc->nuv", down, tiles, across, precision="highest")
    return tiles.reshape(chunks_NxS.shape)
