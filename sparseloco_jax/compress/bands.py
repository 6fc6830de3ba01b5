"""A region, one band of tile rows at a time, so that temporaries stay small and in cache."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from sparseloco_jax.compress import target
from sparseloco_jax.compress.tiling import Region

BAND_ENTRIES = 2**18
# A GPU pays for every step of a loop, and needs more work to fill it.
GPU_BAND_ENTRIES = 2**24

Step = Callable[[Any, Region, jax.Array, jax.Array], tuple[Any, Any]]


def chunks_in(tree: Any, band: Region, first_chunk: jax.Array) -> Any:
    """A band's part of arrays that have a row for each of the region's chunks."""
    return jax.tree.map(lambda x: lax.dynamic_slice_in_dim(x, first_chunk, band.chunks), tree)


def scan_bands(step: Step, carry: Any, region: Region) -> tuple[Any, Any]:
    """Runs `step(carry, band, first_row, first_chunk) -> (carry, outputs)` down the region.

    The outputs have one row per chunk, and are joined in order.
    """
    entries = GPU_BAND_ENTRIES if target.platform() == "gpu" else BAND_ENTRIES
    height = max(1, entries // (region.grid_cols * region.size))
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
