"""The two kernels in Mosaic GPU. A block of 128 threads takes one full tile.

The tile lies in shared memory, where any thread can reach any entry. So apart from reading it,
selecting in it and writing it, the work is in proportion to k.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax._src import config
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from sparseloco_jax.compress import bits, packing, selection, tiling
from sparseloco_jax.compress.codes import lloyd
from sparseloco_jax.compress.kernels import slots
from sparseloco_jax.compress.kernels.dispatch import Kernels
from sparseloco_jax.compress.kernels.slots import SIDE, SIZE
from sparseloco_jax.compress.kernels.threads import THREADS, WARP, Threads
from sparseloco_jax.compress.payload import Chunks, Format
from sparseloco_jax.compress.varying import varying_like

# A vector in shared memory has spare entries after its last, for whatever does not count.
_FLOAT_TILE, _INTEGER_TILE = (plgpu.SMEM((SIZE + THREADS,), t) for t in (jnp.float32, jnp.int32))
_WORDS = plgpu.SMEM((2 * THREADS,), jnp.int32)
_LANES = plgpu.LoweringSemantics.Lane
_DIGIT = 7
"""Bits of a magnitude that one histogram settles: it has a bin for each thread."""


def block_sums(threads: Threads, ref: Any, *operands: jax.Array) -> list[Any]:
    """The sum of each operand. All go through shared memory at once, to wait for it only once."""
    thread = threads.iota(THREADS)
    partial = 0 * thread
    for number, x in enumerate(operands):
        own = threads.warp_sums(x.astype(jnp.int32))
        partial = jnp.where(thread & (WARP - 1) == number, own, partial)
    threads.put(ref, thread, partial)
    warps = range(0, THREADS, WARP)
    return [sum(ref[first + number] for first in warps) for number in range(len(operands))]


def _sum_before(threads: Threads, ref: Any, counts: jax.Array, length: int = THREADS) -> jax.Array:
    """The sum of the counts before each of the first `length`."""
    thread, through = threads.iota(THREADS), threads.running_sums(counts)
    if length > WARP:
        threads.put(ref, thread, through)
        through += sum(jnp.where(thread >= n, ref[n - 1], 0) for n in range(WARP, length, WARP))
    return through - counts


def radix(threads: Threads, ref: Any, magnitude: jax.Array, keep: int) -> tuple[Any, Any]:
    """`selection.bisection`, a digit at a time. Bins count down from the largest magnitudes."""
    thread = threads.iota(THREADS)

    def refine(state: Any) -> Any:
        # The k-th magnitude is among the 2**width patterns up to `top`, and `above` exceed those.
        width, top, above, _ = state
        shift = jnp.maximum(width - _DIGIT, 0)
        digits = (top - magnitude) >> shift
        threads.put(ref, thread, 0 * thread)
        threads.tally(ref, jnp.where((digits >= 0) & (digits < THREADS), digits, THREADS))
        counts = threads.take(ref, thread)
        before = _sum_before(threads, ref, counts)
        here = (above + before < keep) & (above + before + counts >= keep)
        digit, skipped, size = block_sums(
            threads, ref, *(jnp.where(here, x, 0) for x in (thread, before, counts))
        )
        return shift, top - (digit << shift), above + skipped, above + skipped + size

    start = tuple(map(jnp.int32, (31, 2**31 - 1, 0, SIZE)))
    width, top, _, reached = lax.while_loop(lambda s: (s[0] > 0) & (s[3] > keep), refine, start)
    bar = (top >> width) << width
    # Zeros are never kept, so a bar of zero has no ties to break.
    return bar, jnp.where(bar > 0, reached, 0)


def _find_bits(
    threads: Threads, words_ref: Any, before_ref: Any, length: int, rank: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """`bits.find_bits` for the first `length` words. Those after them must be zero."""
    length = pl.next_power_of_2(length)
    thread = threads.iota(THREADS)
    counts = threads.ones(threads.take(words_ref, thread))
    threads.put(before_ref, thread, _sum_before(threads, before_ref, counts, length))
    number = 0 * rank
    for step in (length >> n for n in range(1, length.bit_length())):
        number += jnp.where(threads.take(before_ref, number + step) <= rank, step, 0)
    word, rank = threads.take(words_ref, number), rank - threads.take(before_ref, number)
    return 32 * number + bits.nth_bit(word, rank, threads.ones), rank < threads.ones(word)


def _slot_count(format: Format) -> int:
    return -(-format.k // THREADS) * THREADS


def _place(format: Format) -> tuple[Any, Any, tuple[Any, ...]]:
    """This block's item of the batch, its chunk's number, and the index of its tile."""
    across = jnp.int32(format.regions[0].grid_cols)
    item, chunk = lax.axis_index("item"), lax.axis_index("chunk")
    row, column = lax.div(chunk, across), lax.rem(chunk, across)
    return item, chunk, (item, pl.ds(SIDE * row, SIDE), pl.ds(SIDE * column, SIDE))


def _launch(
    kernel: Callable[..., None],
    interpret: bool,
    format: Format,
    inputs: list[jax.Array],
    outputs: list[jax.Array],
    shared: list[Any],
) -> list[jax.Array]:
    """Runs a block for each full tile of each item of a batch. `outputs` are overwritten."""
    name, params = f"sparseloco_{kernel.__name__}", plgpu.CompilerParams(lowering_semantics=_LANES)
    grid = len(outputs[0]), format.regions[0].chunks  # Only the last axis may exceed 65,535.
    mesh = plgpu.Mesh(grid=grid, grid_names=("item", "chunk"), kernel_name=name)

    def scoped(*refs: Any) -> None:
        pl.run_scoped(functools.partial(kernel, *refs), *shared)

    def compiled(refs: list[Any]) -> None:
        pl.kernel(scoped, mesh=mesh, compiler_params=params, name=name)(*inputs, *refs)

    def interpreted(refs: list[Any]) -> None:  # JAX 0.10 cannot interpret `pl.kernel` on refs.
        from jax._src.pallas.mosaic_gpu.interpret.params import InterpretGPUParams

        interpreter: Any = InterpretGPUParams()
        pl.core_map(mesh, interpret=interpreter, name=name)(lambda: scoped(*refs))

    if interpret:
        return pl.run_state(interpreted)([*inputs, *outputs])[len(inputs) :]
    return pl.run_state(compiled)(outputs)


def _as_batch(function: Callable[..., Any], *operands: jax.Array) -> Any:
    """Calls a function of arrays with a leading batch axis, which `vmap` only lengthens."""
    batched = jax.custom_batching.custom_vmap(function)

    @batched.def_vmap
    def merged(size: int, mapped: list[bool], *args: jax.Array) -> Any:
        whole = (x if m else lax.broadcast(x, [size]) for x, m in zip(args, mapped, strict=True))
        results = batched(*(lax.collapse(x, 0, 2) for x in whole))
        results = jax.tree.map(lambda x: x.reshape(size, -1, *x.shape[1:]), results)
        return results, jax.tree.map(lambda _: True, results)

    # A ref cannot be marked as varying over mesh axes, so `shard_map` must look away.
    with config._check_vma(False):
        results = batched(*(x[None] for x in operands))
    return varying_like(jax.tree.map(lambda x: x[0], results), operands)


def compress(
    kernels: Kernels, format: Format, delta: jax.Array, error: jax.Array, decay: Any, send: Any
) -> tuple[Chunks, jax.Array]:
    """Reads each tile of two matrices once, and overwrites `error` with what was not sent."""
    threads, count = Threads(kernels.interpret), _slot_count(format)

    def compress(
        scalars_ref: Any, delta_ref: Any, error_ref: Any, slots_ref: Any, *shared: Any
    ) -> None:
        tile_ref, words_ref, counts_ref = shared
        item, chunk, tile = _place(format)
        decay, send = scalars_ref[item, 0], scalars_ref[item, 1] > 0
        sums = functools.partial(block_sums, threads, counts_ref)
        index, slot = threads.iota(SIZE), threads.iota(count)
        delta, old = threads.read(delta_ref, tile), threads.read(error_ref, tile)
        total = selection.accumulate(delta, old, decay, send)
        threads.put(tile_ref, index, total)

        magnitude = selection.magnitudes(total) * send.astype(jnp.int32)
        found = radix(threads, counts_ref, magnitude, format.k)
        kept = selection.largest(
            magnitude, index, SIZE, format.k, lambda mask: sums(mask)[0], *found
        )
        threads.put(words_ref, index >> 5, threads.ballot(kept))
        indices, used = _find_bits(threads, words_ref, counts_ref, THREADS, slot)
        indices = jnp.where(used, indices, SIZE)

        values = jnp.where(used, threads.take(tile_ref, indices), 0)
        codes, levels = lloyd.fit(
            values,
            format.bits,
            format.k,
            sums=sums,
            maxima=lambda *xs: list(map(jnp.max, xs)),
        )
        slots_ref[item, chunk] = slots.join(slot, indices, codes, levels)
        threads.put(tile_ref, indices, values - lloyd.fitted_values(codes, levels, format.bits))
        threads.write(error_ref, tile, threads.take(tile_ref, index))

    def call(scalars: jax.Array, delta: jax.Array, error: jax.Array) -> Any:
        outputs = [error, lax.empty((len(error), format.regions[0].chunks, count), jnp.int32)]
        shared = [_FLOAT_TILE, _WORDS, _WORDS]
        return _launch(compress, kernels.interpret, format, [scalars, delta], outputs, shared)

    error, kept = _as_batch(call, jnp.array([decay, send], jnp.float32), delta, error)
    return slots.split(kept, format), error


def average(
    kernels: Kernels, format: Format, by_senders: bool, words_RxW: jax.Array, replicas: Any
) -> jax.Array:
    """Unpacks and adds the payloads of each tile in turn, and writes the tile once."""
    threads, layout = Threads(kernels.interpret), packing.layout(format, format.regions[0])
    low_bits, code_bits, (slot_words, _, high_words, _) = layout

    def average(replicas_ref: Any, words_ref: Any, average_ref: Any, *shared: Any) -> None:
        total_ref, senders_ref, high_ref, counts_ref = shared
        item, chunk, tile = _place(format)
        thread, slot = threads.iota(THREADS), threads.iota(_slot_count(format))
        senders_ref[...] = zeros = threads.spread(jnp.zeros(SIZE + THREADS, jnp.int32))
        total_ref[...] = zeros.astype(jnp.float32)

        def add(replica: jax.Array, _: None) -> None:
            packed = words_ref.at[item, replica, pl.ds(chunk * layout.words, layout.words)]
            number = 0 * slot
            for plane in range(low_bits + code_bits):
                place = plane * format.k + jnp.minimum(slot, format.k - 1)
                number |= ((threads.take(packed, place >> 5) >> (place & 31)) & 1) << plane
            levels = slots.levels_in(functools.cache(lambda i: packed[i]), format)
            values = lloyd.fitted_values(number >> low_bits, levels, format.bits)

            high = threads.take(packed, slot_words + jnp.minimum(thread, high_words - 1))
            threads.put(high_ref, thread, jnp.where(thread < high_words, high, 0))
            position, used = _find_bits(threads, high_ref, counts_ref, high_words, slot)
            indices = ((position - slot) << low_bits) | (number & (2**low_bits - 1))
            indices = jnp.where(used, indices & (SIZE - 1), SIZE)
            threads.put(total_ref, indices, threads.take(total_ref, indices) + values)
            if by_senders:
                threads.tally(senders_ref, jnp.where(values != 0, indices, SIZE))

        lax.fori_loop(0, len(words_RxW), add, None)
        index = threads.iota(SIZE)
        divisor = threads.take(senders_ref, index) if by_senders else replicas_ref[item]
        mean = threads.take(total_ref, index) / jnp.maximum(divisor, 1).astype(jnp.float32)
        threads.write(average_ref, tile, mean)

    def call(replicas: jax.Array, words: jax.Array) -> jax.Array:
        out = lax.empty((len(words), *tiling.matrix_shape(format.shape)), jnp.float32)
        shared = [_FLOAT_TILE, _INTEGER_TILE, _WORDS, _WORDS]
        return _launch(average, kernels.interpret, format, [replicas, words], [out], shared)[0]

    return _as_batch(call, jnp.float32(replicas), lax.bitcast_convert_type(words_RxW, jnp.int32))
