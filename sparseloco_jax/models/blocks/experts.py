"""A mixture of experts that drops no token, and multiplies each by its own experts only.

Axes: B batch, T positions, N tokens, D width, E experts, K experts of one token.
"""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax.ad_checkpoint import checkpoint_name
from jax.sharding import PartitionSpec as P

from sparseloco_jax.models import sharding
from sparseloco_jax.models.blocks import feed_forward, groups
from sparseloco_jax.models.blocks.weights import Weight
from sparseloco_jax.models.config import ModelConfig, Params
from sparseloco_jax.models.interface import Label
from sparseloco_jax.models.recompute import HIDDEN, PRODUCT
from sparseloco_jax.models.sharding import COLUMNS, DATA, EXPERT, GATHERED, ROWS, TENSOR

_CUTS = {"gate": COLUMNS, "up": COLUMNS, "down": ROWS}


class Load(NamedTuple):
    """What the router gave each expert, as means over the tokens that count."""

    chosen_E: jax.Array
    chance_E: jax.Array

    def of_all_data(self, tokens: jax.Array) -> "Load":
        """Where the trainer shows each place on the axis "data" only its own `tokens`."""
        if DATA not in sharding.traced_axes().keys() & jax.sharding.get_abstract_mesh().manual_axes:
            return self
        *sums, count = jax.lax.psum([*(x * tokens for x in self), tokens], DATA)
        return Load(*(x / count.clip(1) for x in sums))


def weights(config: ModelConfig) -> dict[str, Weight]:
    router = Weight((config.width, config.experts), Label(), config.width**-0.5)
    return {"router": router, **feed_forward.weights(config, config.experts)}


def imbalance(layers: Load) -> jax.Array:
    """Switch Transformer's loss, pooled over the layers as `transformers` pools it.

    It equals the number of active experts when the load is even, and grows as the load does not.
    """
    chosen_E, chance_E = (x.mean(axis=0) for x in layers)
    return len(chosen_E) * jnp.sum(chosen_E * chance_E)


class Experts(nnx.Module):
    """Feed-forward layers, and a router that picks some for each token."""

    def __init__(self, config: ModelConfig, params: Params) -> None:
        self.config, self.router = config, nnx.Param(params["router"])
        self.gate, self.up, self.down = (nnx.Param(params[n]) for n in _CUTS)

    def __call__(
        self, x_BxTxD: jax.Array, counted_BxT: jax.Array | None = None
    ) -> tuple[jax.Array, Load]:
        scores = sharding.project(x_BxTxD, self.router[...], out_dtype=jnp.float32)
        chances = jax.nn.softmax(checkpoint_name(scores, PRODUCT))
        matrices = {name: getattr(self, name)[...] for name in _CUTS}
        if not sharding.is_sharded():
            out, chosen = _routed(self.config, {}, matrices, x_BxTxD, chances)
        else:
            # Each device routes its own tokens. The compiler would route all on every device.
            specs = {n: sharding.resting_spec(matrices[n].shape, _CUTS[n], True) for n in _CUTS}
            uneven = len(x_BxTxD) % sharding.batch_shards()
            own = P() if uneven else sharding.spec_of(sharding.SEQUENCES)
            out, chosen = jax.shard_map(
                partial(_routed, self.config, specs),
                in_specs=(specs, own, own),
                out_specs=own,
                axis_names=set(sharding.automatic(*sharding.Ways._fields)),
                check_vma=False,
            )(matrices, x_BxTxD, chances)
        counted = jnp.ones(x_BxTxD.shape[:2], bool) if counted_BxT is None else counted_BxT
        sums = (jnp.sum(x, axis=(0, 1), where=counted[..., None]) for x in (chosen, chances))
        return sharding.shard_batch(out), Load(*(x / counted.sum().clip(1) for x in sums))


def _routed(
    config: ModelConfig, specs: dict[str, P], matrices: Params, x: jax.Array, chances: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """The output, and for each token and expert whether the one chose the other."""
    x_NxD, activation = x.reshape(-1, config.width), config.traits.activation
    shares_NxK, chosen_NxK = jax.lax.top_k(chances.reshape(len(x_NxD), -1), config.active_experts)
    if config.normalize_routing:
        shares_NxK /= shares_NxK.sum(axis=-1, keepdims=True)
    if specs:
        matrices = {name: _own(matrices[name].astype(x.dtype), specs[name]) for name in specs}
    staying = {name for entry in specs.get("up", ()) for name in sharding.names_in(entry)}
    if EXPERT in staying:
        # Every token visits all devices along the axis: no route is needed, and none is dropped.
        all_NxD, shares, chosen = (
            checkpoint_name(_gathered(x, (EXPERT,)), HIDDEN)
            for x in (x_NxD, shares_NxK, chosen_NxK)
        )
        chosen -= jax.lax.axis_index(EXPERT) * len(matrices["up"])
        out = groups.through_own(activation, matrices, all_NxD, shares, chosen, config.experts)
        out = _shared_out(out)
    else:
        out = groups.through_all(activation, matrices, x_NxD, shares_NxK, chosen_NxK)
    out = jax.lax.psum(out, TENSOR) if TENSOR in staying else out
    chosen_NxE = jax.nn.one_hot(chosen_NxK, config.experts).sum(axis=1)
    return out.reshape(x.shape), chosen_NxE.reshape(chances.shape)


def _own(shard: jax.Array, spec: P) -> jax.Array:
    """This device's experts, whole but for the cut of "tensor"."""
    for axis, entry in enumerate(spec):
        if names := tuple(n for n in sharding.names_in(entry) if n not in (EXPERT, TENSOR)):
            shard = checkpoint_name(_gathered(shard, names, axis), GATHERED)
    return shard


def _gathered(x: jax.Array, names: tuple[str, ...], axis: int = 0) -> jax.Array:
    if not sharding.between_cpu_hosts():
        return jax.lax.all_gather(x, names, axis=axis, tiled=True)
    # There, the reduce-scatter that is a gather's gradient gives wrong sums.
    whole = jnp.concatenate([jnp.zeros_like(x)] * jax.lax.axis_size(names), axis)
    start = jax.lax.axis_index(names) * x.shape[axis]
    return jax.lax.psum(jax.lax.dynamic_update_slice_in_dim(whole, x, start, axis), names)


def _shared_out(x: jax.Array) -> jax.Array:
    """This device's rows of the sum along "expert"."""
    if not sharding.between_cpu_hosts():
        return jax.lax.psum_scatter(x, EXPERT, tiled=True)
    sums = jax.lax.psum(x, EXPERT).reshape(jax.lax.axis_size(EXPERT), -1, x.shape[-1])
    return sums[jax.lax.axis_index(EXPERT)]
