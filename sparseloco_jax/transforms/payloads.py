"""Functions of a whole tree of payloads."""

import math
from typing import Any

import jax
import jax.numpy as jnp

from sparseloco_jax.compress import aggregate, encode
from sparseloco_jax.compress import decode as leaves
from sparseloco_jax.compress.payload import Deferred, is_compressed


def decode(payloads: Any) -> Any:
    """The dense float32 tree that payloads stand for. Dense leaves pass through."""

    def dense(leaf: Any) -> Any:
        if isinstance(leaf, Deferred):
            leaf = encode.encode(leaf.source, leaf.format, True, leaf.seed)
        return leaves.decode(leaf) if is_compressed(leaf) else leaf

    return jax.tree.map(dense, payloads, is_leaf=is_compressed)


def payload_bytes(payloads: Any) -> int:
    """The bytes that one replica puts into the gather. Takes `jax.eval_shape` results too.

    >>> compressor = optax.chain(sl.chunked_top_k(), sl.quantize())
    >>> leaf = jnp.ones((64, 64))
    >>> sl.payload_bytes(jax.eval_shape(compressor.update, leaf, compressor.init(leaf))[0])
    148
    """
    return sum(
        4 * aggregate.word_count(leaf.format)
        if is_compressed(leaf)
        else math.prod(jnp.shape(leaf)) * jnp.result_type(leaf).itemsize
        for leaf in jax.tree.leaves(payloads, is_leaf=is_compressed)
    )


def selected(payloads: Any) -> int:
    """How many coordinates a replica chooses for itself; 0 if it does not choose."""
    formats = [
        x.format for x in jax.tree.leaves(payloads, is_leaf=is_compressed) if is_compressed(x)
    ]
    chosen = [f for f in formats if (f.indices, f.basis) == ("explicit", "plain")]
    return sum(region.chunks * region.keep for f in chosen for region in f.regions)


def overlap(moved: float, selected: int, senders: int) -> float | None:
    """0 if no two senders chose the same coordinate, and 1 if all chose the same ones."""
    if not selected or senders < 2:
        return None
    return min(1.0, (senders - moved / selected) / (senders - 1))
