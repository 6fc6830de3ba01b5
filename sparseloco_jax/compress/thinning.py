"""An average with only a few entries in each chunk, whose size does not grow with its senders."""

import dataclasses
import functools

import jax
import jax.numpy as jnp

from sparseloco_jax.compress import encode, tiling
from sparseloco_jax.compress.decode import decode
from sparseloco_jax.compress.payload import Format, Payload
from sparseloco_jax.compress.rows import take

BITS = 4


def format_of(sent: Format, keep: int) -> Format:
    """That of the thinned average of payloads in the format `sent`."""
    if (sent.indices, sent.basis) != ("explicit", "plain") or sent.coder.table:
        raise ValueError(
            "keep needs plain top-k payloads whose chunks stand alone, which rules out random-k, "
            'the "dct" basis, dense leaves and the "published" scheme.'
        )
    if keep > sent.chunk_size:
        raise ValueError(f"keep ({keep}) must be at most the chunk size ({sent.chunk_size}).")
    return Format(sent.shape, keep, sent.chunk_size, code="lloyd", bits=BITS)


@functools.partial(jax.jit, static_argnames="format")
def thin(total: jax.Array, average: jax.Array, format: Format) -> Payload:
    """The average's entries at the largest magnitudes of each chunk of the sum."""
    largest = encode.encode(total, dataclasses.replace(format, code="float32", bits=32))
    matrix = average.reshape(tiling.matrix_shape(format.shape))
    regions = tuple(
        kept._replace(values=take(tiling.read(matrix, region), kept.indices))
        for kept, region in zip(largest.regions, format.regions, strict=True)
        if kept.indices is not None
    )
    return encode.quantize(Payload(largest.format, regions), format)


def dropped(own: Payload, thinned: jax.Array) -> jax.Array:
    """What a sender gets back: its entries for which the decoded average has no place."""
    return jnp.where(thinned == 0, decode(own), 0)
