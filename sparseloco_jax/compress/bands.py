"""A region, one band of tile rows at a time, so that temporaries stay small and in cache."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from sparseloco_jax.compress.tiling import Region

BAND_ENTRIES = 2**18

Step = Callable[[Any, Region, jax.Array, jax.Array], tuple[Any, Any]]


def scan_bands(step: Step, carry: Any, region: Region) -> tuple[Any, Any]:
    """Runs `step(carry, band, first_row, first_chunk) -> (carry, outputs)` down the region.

    The outputs have one row per chunk, and are joined in order.
    """
    height = max(1, BAND_ENTRIES // (region.grid_cols * region.size))
    # A height that divides the region saves compiling a second, shorter band.
    height = next((h for h in range(height, height // 2, -1) if region.grid_rows % h == 0), height)
    whole, rest = divmod(region.grid_rows, height)

    def run(carry: Any, first: jax.Array, rows: int) -> tuple[Any, Any]:
        band = region._replace(grid_rows=rows)
        return step(carry, band, region.row + first * region.tile_rows, first * region.grid_cols)

    if region.grid_rows <= height:
        return run(carry, jnp.asarray(0), region.grid_rows)
    carry, outputs = lax.scan(
        lambda carry, first: run(carry, first, height), carry, height * jnp.arange(whole)
    )
    outputs = jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:]), outputs)
    if rest:
        carry, last = run(carry, jnp.asarray(whole * height), rest)
        outputs = jax.tree.map(lambda *parts: jnp.concatenate(parts), outputs, last)
    return carry, outputs
