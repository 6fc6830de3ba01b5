"""Many replicas' packed payloads to their dense average."""

import functools
from typing import Any, Literal

import jax
import jax.numpy as jnp
from jax import lax

from sparseloco_jax.compress import fences, packing
from sparseloco_jax.compress.bands import chunks_in, scan_bands
from sparseloco_jax.compress.decode import assemble, entries
from sparseloco_jax.compress.kernels import dispatch
from sparseloco_jax.compress.kernels.dispatch import Choice, Kernels
from sparseloco_jax.compress.payload import Chunks, Format, Payload
from sparseloco_jax.compress.rows import scatter_add
from sparseloco_jax.compress.tiling import Region
from sparseloco_jax.compress.varying import varying_like

Over = Literal["senders", "replicas"]


def _field_words(format: Format) -> list[int]:
    """The length of each region's words, and last of the table's."""
    regions = [r.chunks * packing.layout(format, r).words for r in format.regions]
    return [*regions, format.coder.table]


def word_count(format: Format) -> int:
    return sum(_field_words(format))


def _pack(kept: Chunks, format: Format, region: Region) -> jax.Array:
    width = packing.layout(format, region).words

    def step(words: jax.Array, band: Region, _: jax.Array, first: jax.Array) -> tuple[Any, None]:
        packed = packing.pack(chunks_in(kept, band, first), format, band).ravel()
        return lax.dynamic_update_slice_in_dim(words, packed, first * width, 0), None

    empty = varying_like(jnp.zeros(region.chunks * width, jnp.uint32), kept)
    return scan_bands(step, empty, region)[0]


@jax.jit
def to_words(payload: Payload) -> jax.Array:
    """uint32[word_count]. The seed is left out: every replica knows it."""
    format = payload.format
    fields = [
        _pack(kept, format, region)
        for kept, region in zip(payload.regions, format.regions, strict=True)
    ]
    if payload.table is not None:
        fields.append(lax.bitcast_convert_type(payload.table, jnp.uint32))
    return jnp.concatenate([jnp.zeros(0, jnp.uint32), *fields])


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def average_with(kernels: Choice, format: Format, over: Over, *args: Any) -> jax.Array:
    """The sum of the payloads, divided by each entry's senders or by the replicas.

    The arguments are every replica's words, the number of replicas, and the seed. Payloads are
    added one after another, so every replica arrives at the same bits, and only a band of them is
    ever unpacked. Every replica counts as a sender of a dense payload.
    """
    return dispatch.run(functools.partial(_average, format, over), kernels, *args)


def _average(
    format: Format,
    over: Over,
    kernels: Kernels | None,
    words_RxW: jax.Array,
    replicas: jax.Array,
    seed: jax.Array | None,
) -> jax.Array:
    *fields, table_words = lax.split(words_RxW, _field_words(format), axis=1)
    tables = lax.bitcast_convert_type(table_words, jnp.float32) if format.coder.table else None
    count_senders = over == "senders" and format.indices != "dense"

    def chunks_of(number: int, band: Region, first: jax.Array) -> jax.Array:
        width = packing.layout(format, band).words
        words = lax.dynamic_slice_in_dim(fields[number], first * width, band.chunks * width, 1)

        def unpack(words: jax.Array, table: jax.Array | None) -> tuple[jax.Array | None, jax.Array]:
            kept = packing.unpack(words.reshape(band.chunks, width), format, band)
            return entries(kept, format, band, table, seed, first)

        # Sparse payloads are small enough to unpack ahead, in one pass that a CPU vectorizes.
        ahead = format.indices == "explicit"

        def add(sums: jax.Array, one: tuple[Any, Any]) -> tuple[jax.Array, None]:
            indices, values = one if ahead else unpack(*one)
            if count_senders:  # One scatter keeps both the total and the count.
                values = lax.complex(values, (values != 0).astype(jnp.float32))
            return scatter_add(sums, indices, values), None

        zeros = jnp.zeros((band.chunks, band.size), jnp.complex64 if count_senders else jnp.float32)
        payloads = words, tables
        if ahead:  # Fused with the slicing above, that pass would take seven times as long.
            payloads = fences.when(fences.after(first), lambda: jax.vmap(unpack)(words, tables))
        sums, _ = lax.scan(add, varying_like(zeros, words, seed), payloads)
        return sums.real / jnp.maximum(sums.imag if count_senders else replicas, 1)

    begun = None
    if kernels:
        begun = kernels.module.average(kernels, format, count_senders, fields[0], replicas)
    return assemble(format, chunks_of, (words_RxW, replicas, seed), begun)
