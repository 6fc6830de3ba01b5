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
