"""The network of every family. Axes: B batch, T positions, D width, V vocabulary."""

from functools import partial
from typing import Any, NamedTuple

import chex
import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.sharding import PartitionSpec as P

from sparseloco_jax.models import sharding
from sparseloco_jax.models.blocks import attention, experts, feed_forward, linear_attention, norms
from sparseloco_jax.models.blocks.attention import Cache, Place
from sparseloco_jax.models.blocks.linear_attention import LinearAttention, Recurrence
from sparseloco_jax.models.blocks.norms import RMSNorm, norm_if_any
from sparseloco_jax.models.blocks.rotary import rotation
from sparseloco_jax.models.blocks.weights import Weight
from sparseloco_jax.models.config import BLOCKS, LINEAR_BLOCKS, ModelConfig, Params
from sparseloco_jax.models.interface import Label
from sparseloco_jax.models.recompute import keeps_everything, recomputed
from sparseloco_jax.models.sharding import COLUMNS, ROWS, embed, project, shard_batch
from sparseloco_jax.models.stacks import Layer, scan_layers

Caches = dict[str, Any]
"""For each stack, what its layers keep of the positions so far."""


def weights(config: ModelConfig) -> Params:
    """The parameter tree, as descriptions. The leaves of a stack have a first axis of layers."""
    norm, spread = norms.weight(config, config.width), config.width**-0.5
    common = experts.weights(config) if config.experts else feed_forward.weights(config)
    if config.traits.input_norms:
        common |= {"attention_norm": norm, "ffn_norm": norm}
    if config.traits.output_norms:
        common |= {"attention_output_norm": norm, "ffn_output_norm": norm}
    cut = ROWS if config.tie_embeddings else COLUMNS  # An output matrix is cut by its tokens.
    tree: Params = {
        "embedding": Weight((config.vocab_size, config.width), Label(), spread, cut=cut),
        "final_norm": norm,
    }
    for stack, layers in config.stacks.items():
        own = attention.weights(config) if stack == BLOCKS else linear_attention.weights(config)
        tree[stack] = {name: weight.stacked(len(layers)) for name, weight in (own | common).items()}
    if not config.tie_embeddings:
        tree["head"] = Weight((config.width, config.vocab_size), Label(), spread, cut=COLUMNS)
    return tree


def param_shapes(config: ModelConfig) -> Params:
    return jax.tree.map(lambda w: jax.ShapeDtypeStruct(w.shape, "float32"), weights(config))


def init_params(config: ModelConfig, key: jax.Array) -> Params:
    """Fresh float32 parameters."""
    leaves, tree = jax.tree.flatten(weights(config))
    keys = jax.random.split(key, len(leaves))
    return jax.tree.unflatten(tree, [weight.draw(keys[i]) for i, weight in enumerate(leaves)])


def param_specs(config: ModelConfig, fsdp: int, expert: int = 1, tensor: int = 1) -> Params:
    """A `PartitionSpec` for each parameter. Every device holds a part of every layer."""

    def spec(weight: Weight, stacked: int = 0) -> P:
        how = {"cut": weight.cut, "of_experts": weight.of_experts}
        own = sharding.split(weight.shape[stacked:], fsdp, expert, tensor, **how)  # type: ignore[arg-type]
        return P(*[None] * stacked, *own)

    return {
        name: jax.tree.map(partial(spec, stacked=int(name in config.stacks)), part)
        for name, part in weights(config).items()
    }


def empty_caches(config: ModelConfig, batch: int, capacity: int) -> Caches:
    """For `Decoder.features`, with room for `capacity` positions."""
    caches: Caches = {BLOCKS: Cache.empty(config, batch, capacity)}
    if layers := config.stacks.get(LINEAR_BLOCKS):
        caches[LINEAR_BLOCKS] = Recurrence.empty(config, len(layers), batch)
    return caches


class Block(nnx.Module):
    """Attention of either kind and a feed-forward layer, each added to the residual stream."""

    def __init__(self, config: ModelConfig, params: Params) -> None:
        kind = attention.Attention if "query" in params else LinearAttention
        self.attention_norm = norm_if_any(config, params.get("attention_norm"))
        self.attention = kind(config, params)
        self.attention_output_norm = norm_if_any(config, params.get("attention_output_norm"))
        self.ffn_norm = norm_if_any(config, params.get("ffn_norm"))
        self.ffn = (experts.Experts if config.experts else feed_forward.FeedForward)(config, params)
        self.ffn_output_norm = norm_if_any(config, params.get("ffn_output_norm"))

    def __call__(
        self, x_BxTxD: jax.Array, place: Place, cache: Any, counted_BxT: jax.Array | None
    ) -> tuple[jax.Array, Any, experts.Load | None]:
        with jax.named_scope("attention"):
            h, cache = self.attention(self.attention_norm(x_BxTxD), place, cache)
            x_BxTxD += self.attention_output_norm(h)
        with jax.named_scope("ffn"):
            h, load = self.ffn_norm(x_BxTxD), None
            if isinstance(self.ffn, experts.Experts):
                h, load = self.ffn(h, counted_BxT)
            else:
                h = self.ffn(h)
        return shard_batch(x_BxTxD + self.ffn_output_norm(h)), cache, load


def _in_a_row(config: ModelConfig) -> bool:
    """Whether to unroll the layers."""
    if sharding.is_sharded():
        # Between hosts, XLA's CPU runtime mixes up a loop's collectives with those beside the loop.
        return sharding.between_cpu_hosts()
    # A few compile as fast so, and run faster. But XLA would keep what is to be computed again.
    return config.layers <= 4 and keeps_everything(config)


class Features(NamedTuple):
    last_BxTxD: jax.Array
    cache: Caches | None
    load: experts.Load | None
    """Of each layer's experts, from the positions that count."""


class Decoder(nnx.Module):
    """A language model, around the `params` of `load_pretrained` or new ones from `rngs`.

    `blocks` is one `Block` whose variables have a leading axis of layers, as `nnx.vmap` makes
    them. A module that takes the place of a part of it needs that axis too. The layers with
    Gated DeltaNet, if there are any, are another such stack: `linear_blocks`.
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
        self.blocks = Block(config, params[BLOCKS])
        if LINEAR_BLOCKS in params:
            self.linear_blocks = Block(config, params[LINEAR_BLOCKS])
        self.final_norm = RMSNorm(config, params["final_norm"])
        if not config.tie_embeddings:
            self.head = nnx.Param(params["head"])

    @property
    def params(self) -> Params:
        """The weights as the constructor and `save_pretrained` take them."""
        params: Params = {stack: {} for stack in self.config.stacks}
        for path, param in nnx.to_flat_state(nnx.state(self, nnx.Param)):
            *_, name = (str(key) for key in path if key not in ("kernel", "scale", "bias"))
            name = f"{name}_bias" if path[-1] == "bias" else name
            (params[str(path[0])] if path[0] in self.config.stacks else params)[name] = param[...]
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
        cache: Caches | None = None,
        start: jax.Array | int = 0,
    ) -> Features:
        """The last hidden states, and the cache with these tokens written from `start` on."""
        chex.assert_rank(tokens_BxT, 2)
        config, positions = self.config, start + np.arange(tokens_BxT.shape[1])
        turns = {slides: rotation(config, positions, slides) for slides in set(config.slides)}

        def layer_of(graph: nnx.GraphDef) -> Layer:
            def layer(x: jax.Array, own: tuple) -> tuple[jax.Array, tuple]:
                state, own_cache, slides = own
                if slides is None:
                    slides, turn = config.slides[0], turns[config.slides[0]]
                else:
                    turn = jax.tree.map(partial(jnp.where, slides), turns[True], turns[False])
                place = Place(start, turn, documents_BxT, slides)
                block = nnx.merge(graph, state, copy=True)
                x, *rest = block(x, place, own_cache, counted_BxT)
                return x, (*rest, nnx.state(block, nnx.Not(nnx.Param)))

            return recomputed(config, layer)

        with jax.named_scope("embedding"):
            x_BxTxD = embed(self.embedding[...], tokens_BxT, config.dtype)
        if config.traits.scales_embedding:
            x_BxTxD *= config.width**0.5
        layers, inputs = {}, {}
        for stack in config.stacks:
            graph, stacked = nnx.split(getattr(self, stack))
            slides = np.array(config.slides) if len(turns) > 1 else None
            layers[stack], inputs[stack] = (
                layer_of(graph),
                (stacked, cache and cache[stack], slides),
            )
        with jax.named_scope("layers"):
            x_BxTxD, outputs = scan_layers(config, layers, x_BxTxD, inputs, _in_a_row(config))
        for stack, (_, _, changed) in outputs.items():
            nnx.update(getattr(self, stack), changed)  # Such as the counter of an added dropout.
        cache = cache and {stack: own[0] for stack, own in outputs.items()}
        return Features(self.final_norm(x_BxTxD), cache, outputs[BLOCKS][1])

    @property
    def output_matrix(self) -> jax.Array:
        """[D, V], or the embedding [V, D] if the two are tied."""
        return (self.embedding if self.config.tie_embeddings else self.head)[...]

    def logits(self, x_BxTxD: jax.Array) -> jax.Array:
        """Float32 logits [B, T, V] from the last hidden states."""
        tied = self.config.tie_embeddings
        cut = ROWS if tied else COLUMNS
        return project(x_BxTxD, self.output_matrix, cut, transposed=tied, out_dtype=jnp.float32)
