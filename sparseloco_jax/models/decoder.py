"""The network of every family. Axes: B batch, T positions, D width, V vocabulary."""

from typing import NamedTuple

import chex
import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.sharding import PartitionSpec as P

from sparseloco_jax.models.blocks import attention, experts, feed_forward, norms
from sparseloco_jax.models.blocks.attention import Cache, Place
from sparseloco_jax.models.blocks.norms import RMSNorm, norm_if_any
from sparseloco_jax.models.blocks.rotary import rotation
from sparseloco_jax.models.blocks.weights import Weight
from sparseloco_jax.models.config import ModelConfig, Params
from sparseloco_jax.models.interface import Label
from sparseloco_jax.models.sharding import embed, fsdp_size, project, shard_batch, split


def weights(config: ModelConfig) -> Params:
    """The parameter tree, as descriptions. Each leaf of `blocks` is stacked over the layers."""
    norm, spread = norms.weight(config, config.width), config.width**-0.5
    block = {"attention_norm": norm, "ffn_norm": norm, **attention.weights(config)}
    block |= experts.weights(config) if config.experts else feed_forward.weights(config)
    if config.traits.output_norms:
        block |= {"attention_output_norm": norm, "ffn_output_norm": norm}
    tree = {
        "embedding": Weight((config.vocab_size, config.width), Label(), spread),
        "blocks": {name: weight.stacked(config.layers) for name, weight in block.items()},
        "final_norm": norm,
    }
    if not config.tie_embeddings:
        tree["head"] = Weight((config.width, config.vocab_size), Label(), spread)
    return tree


def param_shapes(config: ModelConfig) -> Params:
    return jax.tree.map(lambda w: jax.ShapeDtypeStruct(w.shape, "float32"), weights(config))


def init_params(config: ModelConfig, key: jax.Array) -> Params:
    """Fresh float32 parameters."""
    leaves, tree = jax.tree.flatten(weights(config))
    keys = jax.random.split(key, len(leaves))
    return jax.tree.unflatten(tree, [weight.draw(keys[i]) for i, weight in enumerate(leaves)])


def param_specs(config: ModelConfig, fsdp: int) -> Params:
    """A `PartitionSpec` for each parameter. Every device holds a part of every layer."""
    tree = weights(config)
    blocks = {name: P(None, *split(w.shape[1:], fsdp)) for name, w in tree.pop("blocks").items()}
    return {"blocks": blocks} | {name: split(w.shape, fsdp) for name, w in tree.items()}


class Block(nnx.Module):
    """Attention and a feed-forward layer, each added to the residual stream."""

    def __init__(self, config: ModelConfig, params: Params) -> None:
        self.attention_norm = RMSNorm(config, params["attention_norm"])
        self.attention = attention.Attention(config, params)
        self.attention_output_norm = norm_if_any(config, params.get("attention_output_norm"))
        self.ffn_norm = RMSNorm(config, params["ffn_norm"])
        self.ffn = (experts.Experts if config.experts else feed_forward.FeedForward)(config, params)
        self.ffn_output_norm = norm_if_any(config, params.get("ffn_output_norm"))

    def __call__(
        self, x_BxTxD: jax.Array, place: Place, cache: Cache | None, counted_BxT: jax.Array | None
    ) -> tuple[jax.Array, Cache | None, experts.Load | None]:
        h, cache = self.attention(self.attention_norm(x_BxTxD), place, cache)
        x_BxTxD += self.attention_output_norm(h)
        h, load = self.ffn_norm(x_BxTxD), None
        if isinstance(self.ffn, experts.Experts):
            h, load = self.ffn(h, counted_BxT)
        else:
            h = self.ffn(h)
        return shard_batch(x_BxTxD + self.ffn_output_norm(h)), cache, load


def _in_a_row(config: ModelConfig) -> bool:
    """Whether to unroll the layers."""
    if fsdp_size() > 1:
        # Between hosts, XLA's CPU runtime mixes up a loop's collectives with those beside the loop.
        return jax.process_count() > 1 and jax.default_backend() == "cpu"
    # A few compile as fast so, and run faster. But XLA would keep what is to be computed again.
    return config.layers <= 4 and not config.remat


class Features(NamedTuple):
    last_BxTxD: jax.Array
    cache: Cache | None
    load: experts.Load | None
    """Of each layer's experts, from the positions that count."""


class Decoder(nnx.Module):
    """A language model, around the `params` of `load_pretrained` or new ones from `rngs`.

    `blocks` is one `Block` whose variables have a leading axis of layers, as `nnx.vmap` makes
    them. A module that takes the place of a part of it needs that axis too.
    """

    def __init__(
        self, config: ModelConfig, params: Params | None = None, *, rngs: nnx.Rngs | None = None
    ) -> None:
        if params is None:
            if rngs is None:
                raise TypeError("A Decoder needs params, or rngs=nnx.Rngs(seed) to draw them.")
            params = init_params(config, rngs.params())
        chex.assert_trees_all_equal_shapes(params, param_shapes(config))
        params = jax.tree.map(jnp.asarray, params)
        self.config = config
        self.embedding = nnx.Param(params["embedding"])
        self.blocks = Block(config, params["blocks"])
        self.final_norm = RMSNorm(config, params["final_norm"])
        if not config.tie_embeddings:
            self.head = nnx.Param(params["head"])

    @property
    def params(self) -> Params:
        """The weights as the constructor and `save_pretrained` take them."""
        params: Params = {"blocks": {}}
        for path, param in nnx.to_flat_state(nnx.state(self, nnx.Param)):
            *_, name = (str(key) for key in path if key not in ("kernel", "scale", "bias"))
            name = f"{name}_bias" if path[-1] == "bias" else name
            (params["blocks"] if path[0] == "blocks" else params)[name] = param[...]
        if jax.tree.map(jnp.shape, params) != jax.tree.map(jnp.shape, param_shapes(self.config)):
            raise ValueError("This model's layers have been changed. Use nnx.state(model).")
        return params

    def __call__(self, tokens_BxT: jax.Array, documents_BxT: jax.Array | None = None) -> jax.Array:
        """Float32 logits [B, T, V] for the token after each position."""
        return self.logits(self.features(tokens_BxT, documents_BxT).last_BxTxD)

    def features(
        self,
        tokens_BxT: jax.Array,
        documents_BxT: jax.Array | None = None,
        counted_BxT: jax.Array | None = None,
        *,
        cache: Cache | None = None,
        start: jax.Array | int = 0,
    ) -> Features:
        """The last hidden states, and the cache with these tokens written from `start` on."""
        chex.assert_rank(tokens_BxT, 2)
        config, positions = self.config, start + np.arange(tokens_BxT.shape[1])
        turns = {slides: rotation(config, positions, slides) for slides in set(config.slides)}

        def layer(x: jax.Array, own: tuple) -> tuple[jax.Array, tuple]:
            state, own_cache, slides = own
            if slides is None:
                slides, turn = config.slides[0], turns[config.slides[0]]
            else:
                turn = jax.tree.map(lambda a, b: jnp.where(slides, a, b), turns[True], turns[False])
            place = Place(start, turn, documents_BxT, slides)
            block = nnx.merge(graph, state, copy=True)
            x, *rest = block(x, place, own_cache, counted_BxT)
            return x, (*rest, nnx.state(block, nnx.Not(nnx.Param)))

        x_BxTxD = embed(self.embedding[...], tokens_BxT, config.dtype)
        if config.traits.scales_embedding:
            x_BxTxD *= config.width**0.5
        graph, stacked = nnx.split(self.blocks)
        x_BxTxD, (cache, load, changed) = jax.lax.scan(
            jax.checkpoint(layer, prevent_cse=False) if config.remat else layer,
            x_BxTxD,
            (stacked, cache, np.array(config.slides) if len(turns) > 1 else None),
            unroll=_in_a_row(config),
        )
        nnx.update(self.blocks, changed)  # Such as the counter of an added dropout.
        return Features(self.final_norm(x_BxTxD), cache, load)

    def logits(self, x_BxTxD: jax.Array) -> jax.Array:
        """Float32 logits [B, T, V] from the last hidden states."""
        tied = self.config.tie_embeddings
        weight = self.embedding if tied else self.head
        return project(x_BxTxD, weight[...], transposed=tied, out_dtype=jnp.float32)
