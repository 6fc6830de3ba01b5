"""A mixture of experts that drops no token, and multiplies each by its own experts only.

Axes: N tokens, D width, E experts, K experts of one token, G groups, R rows of a group.

Each expert's tokens fill whole groups of rows, and a group is multiplied by its expert's matrices.
Shapes are then the same however the tokens are routed. `jax.lax.ragged_dot` would need no padding,
but on CPUs and GPUs XLA expands it into a product with every expert.
"""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax.sharding import PartitionSpec as P

from sparseloco_jax.models.blocks import feed_forward
from sparseloco_jax.models.blocks.weights import Weight
from sparseloco_jax.models.config import ModelConfig, Params
from sparseloco_jax.models.interface import Label
from sparseloco_jax.models.sharding import AXIS, fsdp_size, project, shard_batch, split

# More groups waste fewer rows, at most a quarter with four, and copy the matrices more often.
GROUPS_PER_EXPERT = 4


class Load(NamedTuple):
    """What the router gave each expert, as means over the tokens that count."""

    chosen_E: jax.Array
    chance_E: jax.Array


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
        self.gate, self.up, self.down = (nnx.Param(params[n]) for n in ("gate", "up", "down"))

    def __call__(
        self, x_BxTxD: jax.Array, counted_BxT: jax.Array | None = None
    ) -> tuple[jax.Array, Load]:
        chances = jax.nn.softmax(project(x_BxTxD, self.router[...], out_dtype=jnp.float32))
        matrices = {"gate": self.gate[...], "up": self.up[...], "down": self.down[...]}
        if (devices := fsdp_size()) == 1:
            out, chosen = _routed(self.config, {}, matrices, x_BxTxD, chances)
        else:
            # Each device routes its own tokens. The compiler would route all on every device.
            specs = {name: split(matrix.shape, devices) for name, matrix in matrices.items()}
            own = P() if len(x_BxTxD) % devices else P(AXIS)
            out, chosen = jax.shard_map(
                partial(_routed, self.config, specs),
                in_specs=(specs, own, own),
                out_specs=own,
                axis_names={AXIS},
                check_vma=False,
            )(matrices, x_BxTxD, chances)
        counted = jnp.ones(x_BxTxD.shape[:2], bool) if counted_BxT is None else counted_BxT
        sums = (jnp.sum(x, axis=(0, 1), where=counted[..., None]) for x in (chosen, chances))
        return shard_batch(out), Load(*(x / counted.sum().clip(1) for x in sums))


def _routed(
    config: ModelConfig, specs: dict[str, P], matrices: Params, x: jax.Array, chances: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """The output, and for each token and expert whether the one chose the other."""
    x_NxD = x.reshape(-1, config.width)
    shares_NxK, chosen_NxK = jax.lax.top_k(chances.reshape(len(x_NxD), -1), config.active_experts)
    if config.normalize_routing:
        shares_NxK /= shares_NxK.sum(axis=-1, keepdims=True)
    row_NxK, token_GxR, expert_G = _arrange(chosen_NxK, config.experts)

    def product(name: str, rows_GxRxI: jax.Array) -> jax.Array:
        # The backward pass gathers again. Otherwise every layer's copies would be kept for it.
        grouped = jax.checkpoint(partial(_grouped_product, specs.get(name, P())), prevent_cse=False)
        return grouped(rows_GxRxI, matrices[name], expert_G)

    rows = x_NxD.at[token_GxR].get(mode="fill", fill_value=0)
    rows = product("down", config.traits.activation(product("gate", rows)) * product("up", rows))
    out_NxKxD = rows.reshape(-1, config.width).at[row_NxK].get(unique_indices=True)
    out = (out_NxKxD * shares_NxK[..., None]).sum(axis=1).astype(x.dtype)
    chosen_NxE = jax.nn.one_hot(chosen_NxK, config.experts).sum(axis=1)
    return out.reshape(x.shape), chosen_NxE.reshape(chances.shape)


def _arrange(chosen_NxK: jax.Array, experts: int) -> tuple[jax.Array, jax.Array, jax.Array]:
    """The row of each choice, the token of each row (N if it is empty), and each group's expert."""
    (tokens, active), choices = chosen_NxK.shape, chosen_NxK.size
    size = max(1, choices // (GROUPS_PER_EXPERT * experts))
    size -= size % 16 if size > 16 else 0  # Matrix units work on whole tiles.
    groups = (choices + experts * (size - 1)) // size

    so_far_NxE = jnp.cumsum(jax.nn.one_hot(chosen_NxK, experts, dtype=jnp.int32).sum(axis=1), 0)
    needed_E = -(-so_far_NxE[-1] // size)
    ends_E = jnp.cumsum(needed_E)
    rank_NxK = jnp.take_along_axis(so_far_NxE, chosen_NxK, axis=1) - 1
    row_NxK = (ends_E - needed_E)[chosen_NxK] * size + rank_NxK
    token = jnp.full(groups * size, tokens)
    token = token.at[row_NxK.ravel()].set(jnp.arange(choices) // active, unique_indices=True)
    expert_G = jnp.sum(jnp.arange(groups)[:, None] >= ends_E[None, :-1], axis=1)
    return row_NxK, token.reshape(groups, size), expert_G


def _grouped_product(
    spec: P, rows_GxRxI: jax.Array, shard: jax.Array, expert_G: jax.Array
) -> jax.Array:
    matrices = shard
    if AXIS in spec:
        travelling = shard.astype(rows_GxRxI.dtype)
        matrices = jax.lax.all_gather(travelling, AXIS, axis=tuple(spec).index(AXIS), tiled=True)
    # Through float32, in which the gradients of an expert's groups then add up. The indices are
    # sorted, but told so, XLA adds whole matrices in a GPU's registers, and never ends compiling.
    of_groups = matrices.astype(jnp.float32)[expert_G]
    return rows_GxRxI @ of_groups.astype(rows_GxRxI.dtype)
