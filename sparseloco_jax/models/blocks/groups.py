"""Tokens sorted into groups of equal size, each of which passes through one expert.

Axes: N tokens, D width, E experts, K experts of one token, G groups, R rows of a group.

Each expert's tokens fill whole groups of rows, and a group is multiplied by its expert's matrices.
Shapes are then the same however the tokens are routed. `jax.lax.ragged_dot` would need no padding,
but on CPUs and GPUs XLA expands it into a product with every expert.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name

from sparseloco_jax.models.config import Params
from sparseloco_jax.models.recompute import HIDDEN

# More groups waste fewer rows, at most a quarter with four, and copy the matrices more often.
GROUPS_PER_EXPERT = 4
GROUPS_PER_OWN_EXPERT = 8
"""Where a device has only some experts, and so more tokens for each."""
Activation = Callable[[jax.Array], jax.Array]


class Groups(NamedTuple):
    row_NxK: jax.Array
    """Past the last row for an expert that is not here."""
    token_GxR: jax.Array
    """N for an empty row."""
    expert_G: jax.Array
    filled: jax.Array
    """How many of the first groups have any token."""

    def shares(self, shares_NxK: jax.Array) -> jax.Array:
        """[G, R]: how much of each row's output its token takes."""
        empty = jnp.zeros(self.token_GxR.size, shares_NxK.dtype)
        return empty.at[self.row_NxK].add(shares_NxK, mode="drop").reshape(self.token_GxR.shape)


def rows_of_a_group(choices: int, groups: int) -> int:
    size = max(1, choices // groups)
    return size - size % 16 if size > 16 else size  # Matrix units work on whole tiles.


def _arrange(chosen_NxK: jax.Array, experts: int, size: int, multiple: int = 1) -> Groups:
    """For the experts from 0 up to `experts`, with room for any routing."""
    tokens, active = chosen_NxK.shape
    groups = (tokens * min(active, experts) + experts * (size - 1)) // size
    groups += -groups % multiple

    so_far_NxE = jnp.cumsum(jax.nn.one_hot(chosen_NxK, experts, dtype=jnp.int32).sum(axis=1), 0)
    needed_E = -(-so_far_NxE[-1] // size)
    ends_E, near_NxK = jnp.cumsum(needed_E), chosen_NxK.clip(0, experts - 1)
    rank_NxK = jnp.take_along_axis(so_far_NxE, near_NxK, axis=1) - 1
    row_NxK = (ends_E - needed_E)[near_NxK] * size + rank_NxK
    row_NxK = jnp.where(chosen_NxK == near_NxK, row_NxK, groups * size)
    token = jnp.full(groups * size, tokens)
    token = token.at[row_NxK.ravel()].min(jnp.arange(chosen_NxK.size) // active, mode="drop")
    expert_G = jnp.sum(jnp.arange(groups)[:, None] >= ends_E[None, :-1], axis=1)
    return Groups(row_NxK, token.reshape(groups, size), expert_G, ends_E[-1])


def _rows(x_NxD: jax.Array, token_GxR: jax.Array) -> jax.Array:
    return x_NxD.at[token_GxR].get(mode="fill", fill_value=0)


def _through(
    activation: Activation, product: Callable[..., jax.Array], rows: jax.Array, share_GxR: jax.Array
) -> jax.Array:
    # The shares come before the last product, which the backward pass then has no need of.
    gate, up = (checkpoint_name(product(name, rows), HIDDEN) for name in ("gate", "up"))
    return product("down", (activation(gate) * up * share_GxR[..., None]).astype(rows.dtype))


def _grouped_product(rows_GxRxI: jax.Array, matrices: jax.Array, expert_G: jax.Array) -> jax.Array:
    # Through float32, in which the gradients of an expert's groups then add up. The indices are
    # sorted, but told so, XLA adds whole matrices in a GPU's registers, and never ends compiling.
    return rows_GxRxI @ matrices.astype(jnp.float32)[expert_G].astype(rows_GxRxI.dtype)


def through_all(
    activation: Activation,
    matrices: Params,
    x_NxD: jax.Array,
    shares_NxK: jax.Array,
    chosen_NxK: jax.Array,
) -> jax.Array:
    """The sum of each token's experts, all of which are among the `matrices`."""
    experts = len(matrices["up"])
    size = rows_of_a_group(chosen_NxK.size, GROUPS_PER_EXPERT * experts)
    groups = _arrange(chosen_NxK, experts, size)

    def product(name: str, rows: jax.Array) -> jax.Array:
        # Or the copies of every layer's matrices would be kept for the backward pass.
        grouped = jax.checkpoint(_grouped_product, prevent_cse=False)
        return grouped(rows, matrices[name], groups.expert_G)

    rows = _through(activation, product, _rows(x_NxD, groups.token_GxR), groups.shares(shares_NxK))
    out_NxKxD = rows.reshape(-1, rows.shape[-1]).at[groups.row_NxK].get(unique_indices=True)
    return out_NxKxD.sum(axis=1)


def through_own(
    activation: Activation,
    matrices: Params,
    x_NxD: jax.Array,
    shares_NxK: jax.Array,
    chosen_NxK: jax.Array,
    experts: int,
) -> jax.Array:
    """The same where only some of the `experts` are here, which `chosen` counts from 0.

    How many tokens they get is known only from the routing. So a loop takes as many passes as it
    needs, each with one group for each of them on average.
    """
    own = len(matrices["up"])
    size = rows_of_a_group(chosen_NxK.size, GROUPS_PER_OWN_EXPERT * experts)
    groups = _arrange(chosen_NxK, own, size, multiple=own)
    each = groups.shares(shares_NxK), groups.token_GxR, groups.expert_G
    in_passes = (x.reshape(-1, own, *x.shape[1:]) for x in each)
    return _in_passes(activation, matrices, x_NxD, *in_passes, -(-groups.filled // own))


def _one_pass(activation: Activation, of_groups: Params, rows: Any, share_GxR: Any) -> jax.Array:
    return _through(activation, lambda name, x: x @ of_groups[name], rows, share_GxR)


def _repeated(passes: jax.Array, add: Callable[..., Any], like: Any) -> Any:
    """The sums are kept in float32."""
    with jax.named_scope("passes"):
        zeros = jax.tree.map(lambda x: jnp.zeros(x.shape, jnp.float32), like)
        sums = jax.lax.fori_loop(0, passes, add, zeros)
    return jax.tree.map(lambda total, x: total.astype(x.dtype), sums, like)


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def _in_passes(
    activation: Activation,
    matrices: Params,
    x_NxD: jax.Array,
    shares: jax.Array,
    tokens: jax.Array,
    experts: jax.Array,
    passes: jax.Array,
) -> jax.Array:
    def add(n: jax.Array, out_NxD: jax.Array) -> jax.Array:
        of_groups = jax.tree.map(lambda x: x[experts[n]], matrices)
        rows = _one_pass(activation, of_groups, _rows(x_NxD, tokens[n]), shares[n])
        return out_NxD.at[tokens[n]].add(rows.astype(jnp.float32), mode="drop")

    return _repeated(passes, add, x_NxD)


def _backward(activation: Activation, inputs: tuple, grad_NxD: jax.Array) -> tuple:
    """A loop of unknown length can keep nothing, so each pass computes its first products again."""
    matrices, x_NxD, shares, tokens, experts, passes = inputs

    def add(n: jax.Array, sums: tuple) -> tuple:
        of_groups = jax.tree.map(lambda x: x[experts[n]], matrices)
        own = of_groups, _rows(x_NxD, tokens[n]), shares[n]
        grads = jax.vjp(partial(_one_pass, activation), *own)[1](_rows(grad_NxD, tokens[n]))
        of_matrices, of_rows, of_shares = jax.tree.map(jnp.float32, grads)
        return (
            jax.tree.map(lambda total, x: total.at[experts[n]].add(x), sums[0], of_matrices),
            sums[1].at[tokens[n]].add(of_rows, mode="drop"),
            sums[2].at[n].set(of_shares),
        )

    return *_repeated(passes, add, (matrices, x_NxD, shares)), None, None, None


_in_passes.defvjp(lambda f, *inputs: (_in_passes(f, *inputs), inputs), _backward)
