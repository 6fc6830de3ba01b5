"""The attention layer. Axes: B batch, T positions, D width."""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx

from sparseloco_jax.models.blocks import norms
from sparseloco_jax.models.blocks.attention_kernels import attend, choose_kernel
from sparseloco_jax.models.blocks.projection import Projection
from sparseloco_jax.models.blocks.rotary import Rotation, rotate
from sparseloco_jax.models.blocks.weights import Weight
from sparseloco_jax.models.config import BLOCKS, ModelConfig, Params
from sparseloco_jax.models.sharding import COLUMNS, ROWS


class Cache(NamedTuple):
    """Keys and values of the positions so far: [layers, B, capacity, key heads, head size]."""

    keys: jax.Array
    values: jax.Array

    @classmethod
    def empty(cls, config: ModelConfig, batch: int, capacity: int) -> "Cache":
        shape = (len(config.stacks[BLOCKS]), batch, capacity, config.num_kv_heads, config.head_size)
        return cls(jnp.zeros(shape, config.dtype), jnp.zeros(shape, config.dtype))


class Place(NamedTuple):
    """Where a layer's inputs stand, and how far they see."""

    start: jax.Array | int
    turn: Rotation
    documents: jax.Array | None
    slides: jax.Array | bool
    """Whether the layer has the sliding window: an array only where the layers differ."""


def weights(config: ModelConfig) -> dict[str, Weight]:
    queries, keys = config.heads * config.head_size, config.num_kv_heads * config.head_size
    sizes = {
        "query": queries * (2 if config.traits.gates_attention else 1),
        "key": keys,
        "value": keys,
    }
    found = {name: Weight.matrix(config.width, size) for name, size in sizes.items()}
    found["output"] = Weight.matrix(queries, config.width, additions=2 * config.layers)
    if config.traits.attention_biases:
        found |= {f"{name}_bias": Weight.vector(size) for name, size in sizes.items()}
    if config.traits.head_norms:
        found |= dict.fromkeys(("query_norm", "key_norm"), norms.weight(config, config.head_size))
    if config.traits.joint_head_norms:
        found |= {f"{name}_norm": norms.weight(config, sizes[name]) for name in ("query", "key")}
    return found


class Attention(nnx.Module):
    """Causal grouped-query attention with rotary positions."""

    def __init__(self, config: ModelConfig, params: Params) -> None:
        self.config = config
        self.query, self.key, self.value = (
            Projection(params[name], params.get(f"{name}_bias"), COLUMNS)
            for name in ("query", "key", "value")
        )
        self.output = Projection(params["output"], cut=ROWS)
        self.query_norm = norms.norm_if_any(config, params.get("query_norm"))
        self.key_norm = norms.norm_if_any(config, params.get("key_norm"))

    def __call__(
        self, x_BxTxD: jax.Array, place: Place, cache: Cache | None = None
    ) -> tuple[jax.Array, Cache | None]:
        """The output, and this layer's cache with the new positions written into it."""
        config, (batch, length, _) = self.config, x_BxTxD.shape
        q, k, v, gate = self.query(x_BxTxD), self.key(x_BxTxD), self.value(x_BxTxD), None
        if config.traits.joint_head_norms:
            q, k = self.query_norm(q), self.key_norm(k)
        q = q.reshape(batch, length, config.heads, -1)
        k, v = (x.reshape(batch, length, -1, config.head_size) for x in (k, v))
        if config.traits.gates_attention:
            q, gate = jnp.split(q, 2, axis=-1)
        if config.traits.head_norms:
            q, k = self.query_norm(q), self.key_norm(k)
        q, k = rotate(q, place.turn), rotate(k, place.turn)
        if cache is None:
            kernel = choose_kernel(config.attention, q, place.documents is not None)
        else:
            k = jax.lax.dynamic_update_slice_in_dim(cache.keys, k, place.start, axis=1)
            v = jax.lax.dynamic_update_slice_in_dim(cache.values, v, place.start, axis=1)
            kernel, cache = partial(attend, start=place.start), Cache(k, v)

        def within(window: int | None) -> jax.Array:
            scale = (config.query_scalar or config.head_size) ** -0.5
            return kernel(q, k, v, place.documents, scale=scale, window=window)

        window = config.sliding_window
        if window is None or window >= k.shape[1] or place.slides is False:
            out = within(None)
        elif place.slides is True:
            out = within(window)
        else:  # A kernel is compiled for one window.
            out = jax.lax.cond(place.slides, lambda: within(window), lambda: within(None))
        if gate is not None:
            out *= jax.nn.sigmoid(gate)
        return self.output(out.reshape(batch, length, -1)), cache
