"""Local steps, and a sync after every so many of them."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import lax

from sparseloco_jax.compress.varying import varying_like
from sparseloco_jax.transforms import arguments, rounds


class LocalStepsState(NamedTuple):
    anchor: Any
    """The weights of the last sync, in float32: the same on every replica."""
    inner: optax.OptState
    outer: optax.OptState
    steps_since_sync: jax.Array
    healthy: jax.Array
    """False from a non-finite step until the next sync."""
    missed_rounds: jax.Array
    """The rounds in which this replica sent nothing because it was not healthy."""


@jax.custom_batching.custom_vmap
def _same_everywhere(flag: jax.Array) -> jax.Array:
    """Under `vmap`, a batched flag would turn `cond` into `select`, and sync at every step."""
    return flag


@_same_everywhere.def_vmap
def _first(size: int, batched: list[bool], flag: jax.Array) -> tuple[jax.Array, bool]:
    return _same_everywhere(flag[0] if batched[0] else flag), False


def local_steps(
    inner: optax.GradientTransformation, outer: optax.GradientTransformation, sync_every: int
) -> optax.GradientTransformationExtraArgs:
    """Steps with `inner`, and after every `sync_every` steps moves the anchor with `outer`.

        anchor ← anchor + outer(anchor − params)
        params ← anchor

    A step whose update or inner state would not be finite is skipped. The replica then sends
    nothing in that round, and returns to the anchor with the others.

    Updates are float32, so that bfloat16 parameters land exactly on the rounded anchor. Put
    `optax.MultiSteps` and `optax.apply_if_finite` around `inner`, not around this: replicas must
    agree on when to sync.

    >>> tx = sl.local_steps(optax.sgd(1.0), optax.sgd(0.5), sync_every=2)
    >>> params = jnp.array(0.0)
    >>> state = tx.init(params)
    >>> for _ in range(2):
    ...     updates, state = tx.update(jnp.array(-1.0), state, params)
    ...     params = optax.apply_updates(params, updates)
    >>> float(params)
    1.0
    """
    arguments.check_transformation("inner", inner, "optax.adamw(1e-3)")
    arguments.check_transformation("outer", outer, "optax.sgd(1.0)")
    arguments.check_integer("sync_every", sync_every, 1)

    def init(params: Any) -> LocalStepsState:
        arguments.check_dense(params, "sl.local_steps", "Pass the parameters.")
        anchor = jax.tree.map(rounds.widened, params)
        private = inner.init(params), outer.init(anchor), jnp.array(True), jnp.zeros((), jnp.int32)
        inner_state, outer_state, healthy, missed = varying_like(private, params)
        step = jnp.zeros((), jnp.int32)
        return LocalStepsState(anchor, inner_state, outer_state, step, healthy, missed)

    def update(updates: Any, state: Any, params: Any = None, **extra_args: Any) -> tuple[Any, Any]:
        if params is None:
            raise ValueError(
                "sl.local_steps needs the parameters: tx.update(grads, state, params)."
            )
        params = jax.tree.map(jnp.asarray, params)
        updates, inner_state, finite = rounds.inner_step(
            inner, updates, state.inner, params, **extra_args
        )
        updates = jax.tree.map(rounds.widened, updates)
        healthy = state.healthy & finite

        def sync(updates: Any, anchor: Any, outer_state: Any) -> Any:
            arrived = jax.tree.map(
                lambda p, u: rounds.held(p.astype(u.dtype) + u, p.dtype).astype(p.dtype),
                params,
                updates,
            )
            delta = rounds.pseudo_gradient(anchor, arrived)
            step, outer_state = rounds.propose(
                outer, delta, outer_state, anchor, healthy, **{**extra_args, arguments.LOCAL: True}
            )
            anchor = rounds.commit(anchor, step)
            return carry_on(rounds.pseudo_gradient(anchor, params), anchor, outer_state)

        def carry_on(*unchanged: Any) -> Any:
            return varying_like(unchanged, params, healthy)

        steps = state.steps_since_sync + 1
        due = _same_everywhere(steps >= sync_every)
        if isinstance(due, jax.core.Tracer):
            updates, anchor, outer_state = lax.cond(
                due, sync, carry_on, updates, state.anchor, state.outer
            )
        else:  # Outside `jit`, `cond` would compile the sync anew at every step.
            branch = sync if due else carry_on
            updates, anchor, outer_state = branch(updates, state.anchor, state.outer)
        missed = state.missed_rounds + (due & ~healthy).astype(jnp.int32)
        return updates, LocalStepsState(
            anchor, inner_state, outer_state, jnp.where(due, 0, steps), healthy | due, missed
        )

    return optax.GradientTransformationExtraArgs(init, update)


def synced_params(state: optax.OptState, params: Any = None) -> Any:
    """The anchor in the state of `local_steps`, or of a chain or wrapper around it.

    These are the weights to evaluate, hash and export: the parameters differ between replicas
    during a round, and by rounding even after a sync.

    Under `optax.partition` the groups' anchors are joined. Leaves that are in none of them, such as
    frozen ones, are taken from `params`.
    """

    def is_ours(node: Any) -> bool:
        return isinstance(node, LocalStepsState)

    def is_masked(node: Any) -> bool:
        return isinstance(node, optax.MaskedNode)

    def first(*candidates: Any) -> Any:
        for candidate in candidates:
            if not is_masked(candidate):
                return candidate
        raise ValueError("Some leaves have no anchor. Call sl.synced_params(state, params).")

    anchors = [node.anchor for node in jax.tree.leaves(state, is_leaf=is_ours) if is_ours(node)]
    if not anchors:
        raise ValueError(
            "This holds no state of sl.local_steps, sl.sparseloco or sl.diloco. Pass the "
            "optimizer's state."
        )
    return jax.tree.map(first, *anchors, *([] if params is None else [params]), is_leaf=is_masked)
