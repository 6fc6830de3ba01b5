"""The two kernels for a TPU, and through Triton for the GPUs that Mosaic does not serve."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from sparseloco_jax.compress import tiling
from sparseloco_jax.compress.kernels import slots, tile
from sparseloco_jax.compress.kernels.blocks import blocks_for
from sparseloco_jax.compress.kernels.dispatch import Kernels
from sparseloco_jax.compress.payload import Chunks, Format
from sparseloco_jax.compress.selection import accumulate
from sparseloco_jax.compress.varying import varying_like

_SCALARS = pl.BlockSpec((2, slots.SIDE), lambda i, j: (0, 0))


def _scalars(first: Any, second: Any) -> jax.Array:
    """Two numbers, as rows: unlike a TPU's scalar memory, those need no care under `vmap`."""
    return jnp.stack([jnp.full(slots.SIDE, x, jnp.float32) for x in (first, second)])


def _result(shape: tuple[int, ...], dtype: Any, like: jax.Array) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(shape, dtype, manual_axis_type=jax.typeof(like).manual_axis_type)


def compress(
    kernels: Kernels,
    format: Format,
    delta: jax.Array,
    error: jax.Array,
    decay: jax.Array,
    send: jax.Array,
) -> tuple[Chunks, jax.Array]:
    """Reads each tile of two matrices once, and overwrites `error` with what was not sent."""
    region = format.regions[0]
    blocks = blocks_for(kernels.backend, region)

    def kernel(
        scalars_ref: Any, delta_ref: Any, error_ref: Any, slots_ref: Any, new_ref: Any
    ) -> None:
        old = blocks.load(error_ref)
        decay, send = (jnp.broadcast_to(blocks.scalar(scalars_ref, i), old.shape) for i in (0, 1))
        send = (send > 0) & blocks.inside()
        total = accumulate(blocks.load(delta_ref), old, decay, send)
        indices, codes, levels, left = tile.compress(total, send, format, blocks.slots)
        slot = lax.broadcasted_iota(jnp.int32, indices.shape, indices.ndim - 1)
        blocks.store_slots(slots_ref, slots.join(slot, indices, codes, levels))
        blocks.store(new_ref, left)

    operands = _scalars(decay, send), delta, error
    operands = varying_like(operands, operands)
    kept, error = pl.pallas_call(
        kernel,
        grid=blocks.grid,
        in_specs=[_SCALARS, blocks.matrix_spec, blocks.matrix_spec],
        out_specs=[blocks.slots_spec, blocks.matrix_spec],
        out_shape=[
            _result((region.grid_rows, region.grid_cols, 1, blocks.slots), jnp.int32, operands[0]),
            _result(error.shape, jnp.float32, operands[0]),
        ],
        input_output_aliases={2: 1},
        compiler_params=blocks.compiler_params(),
        interpret=kernels.interpret,
        name="sparseloco_compress",
    )(*operands)
    return slots.split(kept, format), error


def average(
    kernels: Kernels, format: Format, by_senders: bool, words_RxW: jax.Array, replicas: Any
) -> jax.Array:
    """Unpacks and adds the payloads of each tile in turn, and writes the tile once."""
    blocks = blocks_for(kernels.backend, format.regions[0])
    words, words_spec = blocks.arrange(lax.bitcast_convert_type(words_RxW, jnp.int32))

    def kernel(scalars_ref: Any, words_ref: Any, average_ref: Any) -> None:
        def add(replica: jax.Array, sums: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
            word = blocks.words(words_ref, replica)
            sent = tile.decode(word, format, (*blocks.stack, blocks.slots))
            return sums[0] + sent, sums[1] + (sent != 0).astype(jnp.float32)

        zeros = jnp.zeros((*blocks.stack, slots.SIDE, slots.SIDE), jnp.float32)
        total, senders = lax.fori_loop(0, len(words_RxW), add, (zeros, zeros))
        divisor = senders if by_senders else blocks.scalar(scalars_ref, 0)
        blocks.store(average_ref, total / jnp.maximum(divisor, 1))

    operands = _scalars(replicas, 0), words
    operands = varying_like(operands, operands)
    return pl.pallas_call(
        kernel,
        grid=blocks.grid,
        in_specs=[_SCALARS, words_spec],
        out_specs=blocks.matrix_spec,
        out_shape=_result(tiling.matrix_shape(format.shape), jnp.float32, operands[0]),
        compiler_params=blocks.compiler_params(),
        interpret=kernels.interpret,
        name="sparseloco_average",
    )(*operands)
