"""The network. Axes: B batch, T positions, D width, V vocabulary, L layers."""

from typing import NamedTuple

import chex
import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from sparseloco_jax.models.attention import attend, causal_attention
from sparseloco_jax.models.config import ModelConfig, Params, param_shapes
from sparseloco_jax.models.rotary import Rotation, rotate, rotation
from sparseloco_jax.models.sharding import embed, fsdp_size, gather, project, shard_batch


class Cache(NamedTuple):
    """Keys and values of the positions so far, each [L, B, capacity, key heads, head size]."""

    keys: jax.Array
    values: jax.Array

    @classmethod
    def empty(cls, config: ModelConfig, batch: int, capacity: int) -> "Cache":
        shape = (config.layers, batch, capacity, config.num_kv_heads, config.head_size)
        return cls(jnp.zeros(shape, config.dtype), jnp.zeros(shape, config.dtype))


def init_params(config: ModelConfig, key: jax.Array) -> Params:
    """Fresh float32 parameters. The names of the normalization scales end in `_norm`."""
    leaves, tree = jax.tree.flatten_with_path(param_shapes(config))

    def init(name: str, shape: tuple[int, ...], key: jax.Array) -> jax.Array:
        if name.endswith("_norm"):
            return jnp.ones(shape, jnp.float32)
        fan_in = config.width if name == "embedding" else shape[-2]
        # What is added to the residual stream starts small, so depth does not change its scale.
        additions = 2 * config.layers if name in ("output", "down") else 1
        return jax.random.normal(key, shape, jnp.float32) * (fan_in * additions) ** -0.5

    keys = jax.random.split(key, len(leaves))
    return jax.tree.unflatten(
        tree, [init(path[-1].key, leaf.shape, keys[i]) for i, (path, leaf) in enumerate(leaves)]
    )


def _rms_norm(x_BxTxD: jax.Array, scale_D: jax.Array, eps: float) -> jax.Array:
    x = x_BxTxD.astype(jnp.float32)
    x = x * jax.lax.rsqrt(jnp.mean(x * x, axis=-1, keepdims=True) + eps)
    return (x * gather(scale_D, jnp.float32)[None, None]).astype(x_BxTxD.dtype)


class Block(nnx.Module):
    """Attention, then a feed-forward layer. `Llama` holds one whose weights are stacked."""

    def __init__(self, config: ModelConfig, params: Params) -> None:
        self.config = config
        self.attention_norm = nnx.Param(params["attention_norm"])
        self.query = nnx.Param(params["query"])
        self.key = nnx.Param(params["key"])
        self.value = nnx.Param(params["value"])
        self.output = nnx.Param(params["output"])
        self.ffn_norm = nnx.Param(params["ffn_norm"])
        self.gate = nnx.Param(params["gate"])
        self.up = nnx.Param(params["up"])
        self.down = nnx.Param(params["down"])

    def __call__(
        self, x_BxTxD: jax.Array, turn: Rotation, cache: Cache | None, start: jax.Array | int
    ) -> tuple[jax.Array, Cache | None]:
        config, (batch, length, _) = self.config, x_BxTxD.shape
        h = _rms_norm(x_BxTxD, self.attention_norm[...], config.norm_eps)
        q, k, v = (
            project(h, weight[...]).reshape(batch, length, -1, config.head_size)
            for weight in (self.query, self.key, self.value)
        )
        q, k = rotate(q, turn), rotate(k, turn)
        if cache is None:
            h = causal_attention(q, k, v, config.attention)
        else:
            cache = Cache(
                jax.lax.dynamic_update_slice_in_dim(cache.keys, k, start, axis=1),
                jax.lax.dynamic_update_slice_in_dim(cache.values, v, start, axis=1),
            )
            h = attend(q, cache.keys, cache.values, start)
        x_BxTxD += project(h.reshape(batch, length, -1), self.output[...])

        h = _rms_norm(x_BxTxD, self.ffn_norm[...], config.norm_eps)
        h = jax.nn.silu(project(h, self.gate[...])) * project(h, self.up[...])
        return shard_batch(x_BxTxD + project(h, self.down[...])), cache


class Llama(nnx.Module):
    """A Llama around `params`, from `init_params` or `load_pretrained`.

    `nnx.to_pure_dict(nnx.state(model))` gives the same tree back.
    """

    def __init__(self, config: ModelConfig, params: Params) -> None:
        chex.assert_trees_all_equal_shapes(params, param_shapes(config))
        params = jax.tree.map(jnp.asarray, params)
        self.config = config
        self.embedding = nnx.Param(params["embedding"])
        self.blocks = Block(config, params["blocks"])
        self.final_norm = nnx.Param(params["final_norm"])
        if not config.tie_embeddings:
            self.head = nnx.Param(params["head"])

    def __call__(self, tokens_BxT: jax.Array) -> jax.Array:
        """Float32 logits [B, T, V] for the token after each position."""
        return self.logits(self.features(tokens_BxT)[0])

    def features(
        self, tokens_BxT: jax.Array, cache: Cache | None = None, start: jax.Array | int = 0
    ) -> tuple[jax.Array, Cache | None]:
        """The last hidden states, and the cache with these tokens written from `start` on."""
        chex.assert_rank(tokens_BxT, 2)
        config = self.config
        turn = rotation(config, start + np.arange(tokens_BxT.shape[1]))
        block, stacked = nnx.split(self.blocks)

        def layer(x: jax.Array, own: tuple) -> tuple[jax.Array, Cache | None]:
            weights, own_cache = own
            return nnx.merge(block, weights)(x, turn, own_cache, start)

        x_BxTxD, cache = jax.lax.scan(
            jax.checkpoint(layer, prevent_cse=False) if config.remat else layer,
            embed(self.embedding[...], tokens_BxT, config.dtype),
            (stacked, cache),
            # A few layers compile as fast in a row, and run faster. But in a row, XLA would keep
            # what rematerialization and sharding mean to compute again.
            unroll=config.layers <= 4 and not config.remat and fsdp_size() == 1,
        )
        return _rms_norm(x_BxTxD, self.final_norm[...], config.norm_eps), cache

    def logits(self, x_BxTxD: jax.Array) -> jax.Array:
        """Float32 logits [B, T, V] from `features`."""
        tied = self.config.tie_embeddings
        weight = self.embedding if tied else self.head
        return project(x_BxTxD, weight[...], transposed=tied, out_dtype=jnp.float32)
