"""How the kernels of `products` get at their tiles: all that differs between a TPU and Triton."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from sparseloco_jax.compress.kernels.slots import SIDE
from sparseloco_jax.compress.tiling import Region


class Blocks:
    """A region cut into blocks of `down` × `across` tiles, one for each step of a kernel."""

    down = across = 1
    fewest_slots = 32

    def __init__(self, region: Region) -> None:
        self.region = region

    @property
    def grid(self) -> tuple[int, int]:
        return -(-self.region.grid_rows // self.down), -(-self.region.grid_cols // self.across)

    @property
    def slots(self) -> int:
        return max(self.fewest_slots, pl.next_power_of_2(self.region.keep))

    @property
    def matrix_spec(self) -> pl.BlockSpec:
        return pl.BlockSpec((SIDE * self.down, SIDE * self.across), lambda i, j: (i, j))

    @property
    def slots_spec(self) -> pl.BlockSpec:
        """For [tile rows, tile columns, 1, slots]. Leading axes can be cut and merged for free."""
        return pl.BlockSpec((self.down, self.across, 1, self.slots), lambda i, j: (i, j, 0, 0))


class TritonBlocks(Blocks):
    """One tile for each Triton program, held in registers."""

    stack: tuple[int, ...] = ()

    def compiler_params(self) -> Any:
        from jax.experimental.pallas import triton

        return triton.CompilerParams(num_warps=4 if self.slots <= 128 else 8, num_stages=1)

    def load(self, ref: Any) -> jax.Array:
        return ref[...].astype(jnp.float32)

    def store(self, ref: Any, tile: jax.Array) -> None:
        ref[...] = tile

    def store_slots(self, ref: Any, slots: jax.Array) -> None:
        ref[0, 0, 0, :] = slots

    def scalar(self, ref: Any, number: int) -> jax.Array:
        return ref[number, 0]

    def arrange(self, words_RxW: jax.Array) -> tuple[jax.Array, pl.BlockSpec]:
        """The region's words in a shape that can be cut into blocks, and the cut."""
        words = words_RxW.reshape(len(words_RxW), self.region.grid_rows, self.region.grid_cols, -1)
        return words, pl.BlockSpec((len(words), 1, 1, words.shape[3]), lambda i, j: (0, i, j, 0))

    def words(self, ref: Any, replica: jax.Array) -> Any:
        return functools.cache(lambda i: ref[replica, 0, 0, i])

    def inside(self) -> jax.Array | bool:
        return True


class TpuBlocks(Blocks):
    """Two tiles fill a TPU's 128 lanes. A stack of them hides the latency of each one's search."""

    across = 2
    fewest_slots = 128

    def __init__(self, region: Region) -> None:
        super().__init__(region)
        self.down = min(8, 2048 // self.slots, region.grid_rows)  # To fit in vector memory.
        self.stack = (self.across * self.down,)

    def compiler_params(self) -> Any:
        from jax.experimental.pallas import tpu

        return tpu.CompilerParams(dimension_semantics=("parallel", "parallel"))

    def load(self, ref: Any) -> jax.Array:
        """The block's left tiles, and then its right ones."""
        pairs = ref[...].astype(jnp.float32).reshape(self.down, SIDE, 2 * SIDE)
        return jnp.concatenate([pairs[..., :SIDE], pairs[..., SIDE:]])

    def store(self, ref: Any, tiles: jax.Array) -> None:
        pairs = jnp.concatenate([tiles[: self.down], tiles[self.down :]], -1)
        ref[...] = pairs.reshape(ref.shape)

    def store_slots(self, ref: Any, slots: jax.Array) -> None:
        ref[:, 0] = slots[: self.down, None, :]
        ref[:, 1] = slots[self.down :, None, :]

    def scalar(self, ref: Any, number: int) -> jax.Array:
        return ref[number : number + 1, :][None]

    def arrange(self, words_RxW: jax.Array) -> tuple[jax.Array, pl.BlockSpec]:
        """A block's words side by side, since one chunk's alone would be padded to 128."""
        (rows, cols), replicas, region = self.grid, len(words_RxW), self.region
        width = words_RxW.shape[1] // region.chunks
        length = self.down * region.grid_cols * width
        words_RxW = jnp.pad(words_RxW, ((0, 0), (0, rows * length - words_RxW.shape[1])))

        def row_of_blocks(number: jax.Array) -> jax.Array:
            row = lax.dynamic_slice_in_dim(words_RxW, number * length, length, axis=1)
            row = row.reshape(replicas, self.down, -1)
            row = jnp.pad(row, ((0, 0), (0, 0), (0, region.grid_cols % self.across * width)))
            row = row.reshape(replicas, self.down, cols, -1).transpose(2, 0, 1, 3)
            return row.reshape(cols, replicas, -1)

        # In a loop, since the time to compile an unaligned reshape grows with its size.
        words = lax.map(row_of_blocks, jnp.arange(rows))
        return words, pl.BlockSpec((None, None, *words.shape[2:]), lambda i, j: (i, j, 0, 0))

    def words(self, ref: Any, replica: jax.Array) -> Any:
        chunks = jnp.split(ref[pl.ds(replica, 1), :], self.down * self.across, axis=1)
        words_TxW = jnp.concatenate(chunks[::2] + chunks[1::2])
        shape = (*self.stack, self.slots)
        return functools.cache(lambda i: jnp.broadcast_to(words_TxW[:, i : i + 1], shape))

    def inside(self) -> jax.Array | bool:
        """Which tiles belong to the region: the last blocks reach past it."""
        tile = lax.broadcasted_iota(jnp.int32, (*self.stack, SIDE, SIDE), 0)
        right = (tile >= self.down).astype(jnp.int32)
        row = self.down * (pl.program_id(0) - right) + tile
        column = self.across * pl.program_id(1) + right
        return (row < self.region.grid_rows) & (column < self.region.grid_cols)


def blocks_for(backend: str, region: Region) -> TritonBlocks | TpuBlocks:
    return TritonBlocks(region) if backend == "triton" else TpuBlocks(region)
