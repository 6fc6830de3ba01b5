"""A dense leaf to its payload."""

import dataclasses
import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from sparseloco_jax.compress import fences, selection, target, tiling
from sparseloco_jax.compress.bands import scan_bands
from sparseloco_jax.compress.decode import decode, entries
from sparseloco_jax.compress.kernels import dispatch
from sparseloco_jax.compress.kernels.dispatch import Choice, Kernels
from sparseloco_jax.compress.payload import Chunks, Format, Payload
from sparseloco_jax.compress.rows import scatter_add, take
from sparseloco_jax.compress.selection import accumulate
from sparseloco_jax.compress.tiling import Region
from sparseloco_jax.compress.varying import varying_like

# On a CPU, a leaf this small would take hundreds of rounds to repay compiling the bisection.
SMALL_LEAF = 2**17


def _unquantized(format: Format) -> Format:
    return dataclasses.replace(format, code="float32", bits=32)


def _code(kept: Chunks, format: Format) -> Chunks:
    """Applies a code that needs nothing from other chunks."""
    return Chunks(kept.indices, *format.coder.fit(kept.values))


def _select(
    x_NxS: jax.Array,
    format: Format,
    band: Region,
    send: jax.Array,
    seed: jax.Array | None,
    first_chunk: jax.Array,
) -> Chunks:
    if format.basis == "dct":
        x_NxS = tiling.dct(x_NxS, band)
    if format.indices == "dense":
        indices, values = None, x_NxS
    else:
        small = math.prod(format.shape) <= SMALL_LEAF
        if seed is not None:
            indices = selection.seeded(seed, band, first_chunk)
        # The compiler cannot partition a sort's top-k, and would gather the dense leaf for it.
        elif small and target.platform() == "cpu" and not target.open_mesh(x_NxS):
            indices = selection.top_k_by_sorting(x_NxS, band.keep, send)
        else:
            indices = selection.top_k(x_NxS, band.keep, send)
        values = take(x_NxS, indices)
    values = jnp.where(send & (selection.magnitudes(values) > 0), values, 0)
    return Chunks(indices if format.indices == "explicit" else None, values, None)


@functools.partial(jax.jit, static_argnames="format")
def quantize(payload: Payload, format: Format) -> Payload:
    """Codes the values of an unquantized payload."""
    if not format.coder.table:
        regions = tuple(_code(kept, format) for kept in payload.regions)
        return Payload(format, regions, None, payload.seed)
    values = [kept.values.ravel() for kept in payload.regions]
    codes, table = format.coder.fit(jnp.concatenate([jnp.zeros(0, jnp.float32), *values]))
    pieces = lax.split(codes, [len(v) for v in values]) if values else []
    regions = tuple(
        kept._replace(values=piece.reshape(kept.values.shape))
        for kept, piece in zip(payload.regions, pieces, strict=True)
    )
    return Payload(format, regions, table, payload.seed)


@functools.partial(jax.jit, static_argnames="format")
def encode(
    leaf: jax.Array, format: Format, send: jax.Array | bool = True, seed: jax.Array | None = None
) -> Payload:
    """The leaf's payload, which is empty where `send` is false."""
    matrix = leaf.astype(jnp.float32).reshape(tiling.matrix_shape(format.shape))

    def step(_: None, band: Region, row: jax.Array, first: jax.Array) -> tuple[None, Chunks]:
        x_NxS = tiling.read(matrix, band, row)
        return None, _select(x_NxS, format, band, jnp.asarray(send), seed, first)

    regions = tuple(scan_bands(step, None, region)[1] for region in format.regions)
    return quantize(Payload(_unquantized(format), regions, None, seed), format)


@functools.partial(jax.jit, static_argnums=(0, 1))
def encode_with(kernels: Choice, format: Format, *args: Any) -> tuple[Payload, jax.Array]:
    """Accumulates, selects, quantizes and subtracts: the payload, and the new error.

    The arguments are the pseudo-gradient, the error, its decay, whether to send, and the seed.
    """
    return dispatch.run(functools.partial(_with_feedback, format), kernels, *args)


def _with_feedback(
    format: Format,
    kernels: Kernels | None,
    delta: jax.Array,
    error: jax.Array,
    decay: jax.Array,
    send: jax.Array,
    seed: jax.Array | None,
) -> tuple[Payload, jax.Array]:
    # Each sum is computed once, behind a barrier: two multiply-adds need not round alike.
    if format.coder.table:  # It depends on the whole leaf.
        error = lax.optimization_barrier(accumulate(delta, error, decay, send))
        payload = encode(error, format, send, seed)
        return payload, error - decode(payload)

    shape = tiling.matrix_shape(format.shape)
    delta, error = delta.reshape(shape), varying_like(error.reshape(shape), delta, send)
    regions = []
    if kernels:
        loadable = delta if delta.dtype == jnp.bfloat16 else delta.astype(jnp.float32)
        kept, error = kernels.module.compress(kernels, format, loadable, error, decay, send)
        regions.append(kept)

    def step(
        error: jax.Array, band: Region, row: jax.Array, first: jax.Array
    ) -> tuple[jax.Array, Chunks]:
        # Band by band, so that the buffer is overwritten in place even where it is reshaped.
        parts = tiling.read(delta, band, row), tiling.read(error, band, row)
        total = lax.optimization_barrier(accumulate(*parts, decay, send))
        kept = fences.when(
            fences.after(first),
            lambda: _code(_select(total, format, band, send, seed, first), format),
        )
        indices, values = entries(kept, format, band, None, seed, first)
        if format.basis == "dct":
            sent = scatter_add(jnp.zeros_like(total), indices, values)
            total -= tiling.dct(sent, band, inverse=True)
        else:
            total = scatter_add(total, indices, -values)
        return tiling.write(error, total, band, row), kept

    for region in format.regions[len(regions) :]:
        error, kept = scan_bands(step, error, region)
        regions.append(kept)
    return Payload(format, tuple(regions), None, seed), error.reshape(format.shape)
