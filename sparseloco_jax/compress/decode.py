"""A payload to its dense leaf."""

from collections.abc import Callable

import jax
import jax.numpy as jnp

from sparseloco_jax.compress import selection, tiling
from sparseloco_jax.compress.bands import chunks_in, scan_bands
from sparseloco_jax.compress.payload import Chunks, Format, Payload
from sparseloco_jax.compress.rows import scatter_add
from sparseloco_jax.compress.tiling import Region
from sparseloco_jax.compress.varying import varying_like


def entries(
    kept: Chunks,
    format: Format,
    region: Region,
    table: jax.Array | None,
    seed: jax.Array | None,
    first_chunk: jax.Array | int = 0,
) -> tuple[jax.Array | None, jax.Array]:
    """The indices (None when dense) and float32 values that chunks stand for."""
    indices = kept.indices if seed is None else selection.seeded(seed, region, first_chunk)
    return indices, format.coder.decode(kept.values, kept.levels if table is None else table)


def assemble(
    format: Format,
    chunks_of: Callable[[int, Region, jax.Array], jax.Array],
    like: object,
    begun: jax.Array | None = None,
) -> jax.Array:
    """A dense leaf from `chunks_of(region_number, band, first_chunk)`, in the format's basis.

    `begun` is a matrix whose first region is filled already.
    """
    zeros = varying_like(jnp.zeros(tiling.matrix_shape(format.shape), jnp.float32), like)
    matrix = zeros if begun is None else begun
    for number, region in list(enumerate(format.regions))[begun is not None :]:

        def step(
            matrix: jax.Array, band: Region, row: jax.Array, first: jax.Array, number: int = number
        ) -> tuple[jax.Array, None]:
            chunks = chunks_of(number, band, first)
            if format.basis == "dct":
                chunks = tiling.dct(chunks, band, inverse=True)
            return tiling.write(matrix, chunks, band, row), None

        matrix, _ = scan_bands(step, matrix, region)
    return matrix.reshape(format.shape)


@jax.jit
def decode(payload: Payload) -> jax.Array:
    """The float32 leaf that a payload stands for."""
    payload.check()

    def chunks_of(number: int, band: Region, first: jax.Array) -> jax.Array:
        kept = chunks_in(payload.regions[number], band, first)
        indices, values = entries(kept, payload.format, band, payload.table, payload.seed, first)
        return scatter_add(jnp.zeros((band.chunks, band.size), jnp.float32), indices, values)

    return assemble(payload.format, chunks_of, payload)
