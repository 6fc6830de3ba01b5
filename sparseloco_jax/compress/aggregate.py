"""Many replicas' packed payloads to their dense average."""

import functools
from typing import Literal

import jax
import jax.numpy as jnp
from jax import lax

from sparseloco_jax.compress import packing
from sparseloco_jax.compress.decode import assemble, entries, scatter_add
from sparseloco_jax.compress.payload import Format, Payload
from sparseloco_jax.compress.tiling import Region
from sparseloco_jax.compress.varying import varying_like

Over = Literal["senders", "replicas"]


def _field_words(format: Format) -> list[int]:
    """The length of each region's words, and last of the table's."""
    regions = [r.chunks * packing.layout(format, r).words for r in format.regions]
    return [*regions, 2**format.bits if format.code == "published" else 0]


def word_count(format: Format) -> int:
    return sum(_field_words(format))


@jax.jit
def to_words(payload: Payload) -> jax.Array:
    """uint32[word_count]. The seed is left out: every replica knows it."""
    payload.check()
    format = payload.format
    fields = [
        packing.pack(kept, format, region).ravel()
        for kept, region in zip(payload.regions, format.regions, strict=True)
    ]
    if payload.table is not None:
        fields.append(lax.bitcast_convert_type(payload.table, jnp.uint32))
    return jnp.concatenate([jnp.zeros(0, jnp.uint32), *fields])


@functools.partial(jax.jit, static_argnames=("format", "over"))
def average(
    words_RxW: jax.Array,
    format: Format,
    over: Over,
    replicas: jax.Array | float,
    seed: jax.Array | None = None,
) -> jax.Array:
    """The sum of the payloads, divided by each entry's senders or by `replicas`.

    Payloads are added one after another, so every replica arrives at the same bits, and only a
    band of them is ever unpacked. Every replica counts as a sender of a dense payload.
    """
    *fields, table_words = lax.split(words_RxW, _field_words(format), axis=1)
    tables = None
    if format.code == "published":
        tables = lax.bitcast_convert_type(table_words, jnp.float32)
    count_senders = over == "senders" and format.indices != "dense"

    def chunks_of(number: int, band: Region, first: jax.Array) -> jax.Array:
        width = packing.layout(format, band).words
        words = lax.dynamic_slice_in_dim(fields[number], first * width, band.chunks * width, 1)

        def add(
            sums: tuple[jax.Array, jax.Array], one: tuple[jax.Array, jax.Array | None]
        ) -> tuple[tuple[jax.Array, jax.Array], None]:
            (total, senders), (words, table) = sums, one
            kept = packing.unpack(words.reshape(band.chunks, width), format, band)
            indices, values = entries(kept, format, band, table, seed, first)
            if count_senders:
                senders = scatter_add(senders, indices, (values != 0).astype(jnp.float32))
            return (scatter_add(total, indices, values), senders), None

        zeros = varying_like(jnp.zeros((band.chunks, band.size), jnp.float32), words, seed)
        (total, senders), _ = lax.scan(add, (zeros, zeros), (words, tables))
        return total / jnp.maximum(senders if count_senders else replicas, 1)

    return assemble(format, chunks_of, words_RxW, replicas, seed)
