"""The few operations that the GPU kernels need and Pallas lacks, each beside its meaning in JAX.

A block of 128 threads shares an array: thread t holds entries t, t + 128 and so on, and 32 threads
make a warp. Mosaic's interpreter cannot run inlined operations, so there the meaning stands in.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith, llvm, math

from sparseloco_jax.compress import bits

THREADS, WARP = 128, 32


def _layout(shape: tuple[int, ...]) -> Any:
    return plgpu.Layout.WG_STRIDED(shape, vec_size=1)


def _inline(operation: Callable[..., Any], dtype: Any, ref: Any, *arrays: jax.Array) -> Any:
    """Inlines `operation(*entries)` for each entry. With no `dtype`, it writes to the ref.

    With a ref, the first array holds offsets, and the operation gets addresses instead. In a matrix
    they are the offsets of a thread's first entry: the rest follow at constant distances, which
    saves computing 32 addresses and holding them in registers.
    """
    shape, refs = arrays[0].shape, [] if ref is None else [ref]
    access: Any = {"write": not dtype} if hasattr(plgpu.RefType, "write") else {}  # Not in 0.10.
    types = [plgpu.RefType(**access)] * len(refs) + [_layout(shape)] * len(arrays)
    result = plgpu.ShapeDtypeStruct(shape, dtype, layout=_layout(shape)) if dtype else None

    @plgpu.inline_mgpu(arg_types=types, return_type=result)
    def inlined(_: Any, *args: Any) -> Any:
        zero, spread = mgpu.c(0, ir.IntegerType.get_signless(32)), args[len(refs) :]
        columns = [[llvm.extractelement(x, zero) for x in array.registers.flat] for array in spread]
        if refs:
            columns[0] = _addresses(args[0], columns[0])
        entries = zip(*columns, strict=True)
        if dtype:
            signed, nothing = (
                mgpu.utils.is_signed(dtype),
                mgpu.c(0, mgpu.utils.dtype_to_ir_type(dtype)),
            )
            like = mgpu.FragmentedArray.splat(nothing, shape, spread[0].layout, is_signed=signed)
            return like.foreach(
                lambda *_: operation(*next(entries)), create_array=True, is_signed=signed
            )
        # Like Pallas's own stores, this waits for all earlier reads, and later ones wait for it.
        mgpu.warpgroup_barrier()
        for entry in entries:
            operation(*entry)
        mgpu.warpgroup_barrier()
        return None

    return inlined(*refs, *(plgpu.layout_cast(x, _layout(shape)) for x in arrays))


def _addresses(ref: Any, indices: list[Any]) -> list[Any]:
    start, type = mgpu.utils.memref_ptr(ref), ir.MemRefType(ref.type)

    def past(address: Any, entries: Any) -> Any:
        return mgpu.utils.getelementptr(address, [entries], type.element_type)

    if type.rank == 1:
        return [past(start, index) for index in indices]
    (stride, _), _ = type.get_strides_and_offset()
    step = THREADS // type.shape[1] * stride
    return [past(past(start, indices[0]), n * step) for n in range(len(indices))]


class Threads(NamedTuple):
    interpret: bool

    def spread(self, x: jax.Array) -> jax.Array:
        """`x`, which was just read or made, dealt out to the threads."""
        return x if self.interpret else plgpu.layout_cast(x, _layout(x.shape))

    def iota(self, count: int) -> jax.Array:
        return self.spread(lax.broadcasted_iota(jnp.int32, (count,), 0))

    def ones(self, words: jax.Array) -> jax.Array:
        """How many bits are set in each int32 word."""
        if self.interpret:
            return lax.population_count(words)
        return _inline(math.ctpop, jnp.int32, None, words)

    def ballot(self, mask: jax.Array) -> jax.Array:
        """For each entry, the int32 word that its warp's 32 entries make."""
        if self.interpret:
            return jnp.repeat(bits.to_words(mask).astype(jnp.int32), WARP)
        return _inline(_ptx("vote.sync.ballot.b32 $0, $1, -1;", "=r,b"), jnp.int32, None, mask)

    def running_sums(self, x: jax.Array) -> jax.Array:
        """The cumulative sums of integers within each warp."""
        if self.interpret:
            return jnp.cumsum(x.reshape(-1, WARP), axis=1).ravel()
        lane = self.iota(len(x)) & (WARP - 1)
        for step in (1, 2, 4, 8, 16):
            shuffle = _ptx(f"shfl.sync.up.b32 $0, $1, {step}, 0, -1;", "=r,r")
            x += jnp.where(lane >= step, _inline(shuffle, jnp.int32, None, x), 0)
        return x

    def warp_sums(self, x: jax.Array) -> jax.Array:
        """For each thread, the sum of all the integers that its warp holds."""
        if self.interpret:
            return jnp.repeat(x.reshape(-1, THREADS // WARP, WARP).sum((0, 2)), WARP)
        result = plgpu.ShapeDtypeStruct((THREADS,), jnp.int32, layout=_layout((THREADS,)))

        @plgpu.inline_mgpu(arg_types=[_layout(x.shape)], return_type=result)
        def own_sum(_: Any, x: Any) -> Any:
            register = functools.reduce(arith.addi, x.registers.flat)
            registers, layout = np.array([register], object), result.layout.to_mgpu()
            return mgpu.FragmentedArray(_registers=registers, _layout=layout, _is_signed=True)

        return _inline(_ptx("redux.sync.add.s32 $0, $1, -1;", "=r,r"), jnp.int32, None, own_sum(x))

    def take(self, ref: Any, indices: jax.Array) -> jax.Array:
        if self.interpret:
            return ref[...].at[indices].get(mode="fill", wrap_negative_indices=False)
        return _inline(_load(ref.dtype), ref.dtype, ref, indices)

    def put(self, ref: Any, indices: jax.Array, values: jax.Array) -> None:
        """Where an index repeats, any of its values may win."""
        if self.interpret:
            ref[...] = ref[...].at[indices].set(values)
        else:
            _inline(_store, None, ref, indices, values)

    def tally(self, ref: Any, indices: jax.Array) -> None:
        """Adds one at each index of an int32 vector, as often as it occurs."""

        def increment(address: Any) -> None:
            one, order = mgpu.c(1, ir.IntegerType.get_signless(32)), llvm.AtomicOrdering.monotonic
            llvm.atomicrmw(llvm.AtomicBinOp.add, address, one, order, syncscope="block")

        if self.interpret:
            ref[...] += jax.jit(jnp.bincount, static_argnames="length")(indices, length=ref.size)
        else:
            _inline(increment, None, ref, indices)

    def _offsets(self, tile: Any, width: int) -> jax.Array:
        index, side = self.iota(tile.size), tile.shape[1]
        return width * lax.div(index, jnp.int32(side)) + lax.rem(index, jnp.int32(side))

    def read(self, matrix: Any, tile: tuple[Any, ...]) -> jax.Array:
        """A tile of a matrix in device memory, as a vector. It need not be aligned."""
        if self.interpret:
            return matrix[tile].ravel()
        offsets = self._offsets(matrix.at[tile], matrix.shape[-1])
        return _inline(_load(matrix.dtype), matrix.dtype, matrix.at[tile], offsets)

    def write(self, matrix: Any, tile: tuple[Any, ...], values: jax.Array) -> None:
        if self.interpret:
            matrix[tile] = values.reshape(matrix.at[tile].shape)
        else:
            offsets = self._offsets(matrix.at[tile], matrix.shape[-1])
            _inline(_store, None, matrix.at[tile], offsets, values)


def _ptx(text: str, constraints: str) -> Callable[[Any], Any]:
    """An instruction that all of a warp's threads run together."""
    return lambda x: llvm.inline_asm(
        ir.IntegerType.get_signless(32), [x], text, constraints, has_side_effects=True
    )


def _load(dtype: Any) -> Callable[[Any], Any]:
    return lambda address: llvm.load(mgpu.utils.dtype_to_ir_type(dtype), address)


def _store(address: Any, value: Any) -> None:
    llvm.store(value, address)
