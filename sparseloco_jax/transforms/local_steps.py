"""Local steps, and a sync after every so many of them."""

import warnings
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax

from sparseloco_jax.compress.varying import varying_like
from sparseloco_jax.transforms import arguments
from sparseloco_jax.transforms.context import telling
from sparseloco_jax.transforms.fragments import Fragment, Fragments
from sparseloco_jax.transforms.method import (
    Method,
    difference,
    is_masked,
    map_states,
    rounded,
    states_of,
    widened,
)
from sparseloco_jax.transforms.placing import beside_params
from sparseloco_jax.transforms.replicas import StackedState, unstacked


class LocalStepsState(NamedTuple):
    anchor: Any
    """The weights of the last sync, in float32: the same on every replica."""
    inner: optax.OptState
    outer: optax.OptState
    steps_since_sync: jax.Array
    """With fragments, since the last one's."""
    healthy: jax.Array
    """False from a non-finite step until the next sync. With fragments, one for each."""
    missed_rounds: jax.Array
    """The rounds in which this replica sent nothing because it was not healthy."""


@jax.custom_batching.custom_vmap
def _same_everywhere(count: jax.Array) -> jax.Array:
    """Under `vmap`, a batched count would turn `cond` into `select`, and sync at every step."""
    return count


@_same_everywhere.def_vmap
def _first(size: int, batched: list[bool], count: jax.Array) -> tuple[jax.Array, bool]:
    if batched[0] and any(jax.typeof(count).sharding.spec):
        raise ValueError(
            "JAX cannot exchange payloads under a vmap over an explicit mesh axis. Leave out the "
            "vmap around update, and use sl.stacked(tx, mesh, axis_name)."
        )
    return _same_everywhere(count[0] if batched[0] else count), False


def local_steps(
    inner: optax.GradientTransformation,
    outer: optax.GradientTransformation,
    sync_every: int,
    *,
    step_ahead: float = 0.0,
    fragments: int = 1,
) -> optax.GradientTransformationExtraArgs:
    """Steps with `inner`, and after every `sync_every` steps moves the anchor with `outer`.

        anchor ← anchor + outer(start − params)
        params ← start = anchor − step_ahead·error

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

    Args:
      inner: the optimizer of each step.
      outer: from a replica's pseudo-gradient to the anchor's update.
      sync_every: the steps in a round.
      step_ahead: the share of its error buffer by which a replica starts ahead of the anchor.
      fragments: sync this many slices of the model in turn, each once in `sync_every` steps.
    """
    arguments.check_transformation("inner", inner, "optax.adamw(1e-3)")
    arguments.check_transformation("outer", outer, "optax.sgd(1.0)")
    arguments.check_integer("sync_every", sync_every, 1)
    arguments.check_integer("fragments (at most one for each step)", fragments, 1, sync_every)
    arguments.check_share("step_ahead", step_ahead)
    method = Method(inner, outer, step_ahead=step_ahead, fragments=fragments)

    def init(params: Any) -> LocalStepsState:
        arguments.check_dense(params, "sl.local_steps", "Pass the parameters.")
        anchor = jax.tree.map(widened, params)
        method.check(anchor)
        healthy = jnp.ones(fragments if fragments > 1 else (), bool)
        private = inner.init(params), outer.init(anchor), healthy, jnp.zeros((), jnp.int32)
        private = beside_params(private, params)
        inner_state, outer_state, healthy, missed = varying_like(private, params)
        step = jnp.zeros((), jnp.int32)
        return LocalStepsState(anchor, inner_state, outer_state, step, healthy, missed)

    def update(updates: Any, state: Any, params: Any = None, **extra_args: Any) -> tuple[Any, Any]:
        if params is None:
            raise ValueError(
                "sl.local_steps needs the parameters: tx.update(grads, state, params)."
            )
        params = jax.tree.map(jnp.asarray, params)
        steps = _same_everywhere(jnp.minimum(state.steps_since_sync + 1, sync_every))
        updates, inner_state, finite = method.step(updates, state.inner, params, **extra_args)
        updates = jax.tree.map(widened, updates)
        synced = steps * fragments // sync_every
        due, number = synced > (steps - 1) * fragments // sync_every, jnp.maximum(synced - 1, 0)
        health = state.healthy & finite
        turn = (jnp.arange(fragments) == number).reshape(health.shape)
        healthy = jnp.all(health | ~turn)

        def sync(fragment: Fragment, updates: Any, anchor: Any, outer_state: Any) -> Any:
            arrived = jax.tree.map(
                lambda p, u: rounded(p.astype(u.dtype) + u, p.dtype).astype(p.dtype),
                params,
                updates,
            )
            told = telling(extra_args, after_local_steps=True)
            step, outer_state = method.propose(
                anchor, arrived, outer_state, healthy, fragment, **told
            )
            anchor, _ = method.commit(anchor, step, (), fragment)
            start = method.start(fragment.take(anchor), fragment.take(outer_state))
            back = difference(start, fragment.take(params))
            return carry_on(fragment.put(updates, back), anchor, outer_state)

        def sync_in_turn(*operands: Any) -> Any:
            return Fragments(params, fragments).switch(number, sync, *operands)

        def carry_on(*unchanged: Any) -> Any:
            return varying_like(unchanged, params, healthy)

        operands = updates, state.anchor, state.outer
        if isinstance(due, jax.core.Tracer):
            updates, anchor, outer_state = lax.cond(due, sync_in_turn, carry_on, *operands)
        else:  # Outside `jit`, `cond` would compile the sync anew at every step.
            updates, anchor, outer_state = (sync_in_turn if due else carry_on)(*operands)
        missed = state.missed_rounds + (due & ~healthy).astype(jnp.int32)
        _warn_of(missed - state.missed_rounds)
        return updates, LocalStepsState(
            anchor, inner_state, outer_state, steps % sync_every, health | (due & turn), missed
        )

    return optax.GradientTransformationExtraArgs(init, update)


def _warn_of(missed: Any) -> None:
    """Only of counts at hand: a callback would keep every user's step out of JAX's cache."""
    if isinstance(missed, jax.Array) and not isinstance(missed, jax.core.Tracer):
        missed = np.array([shard.data for shard in missed.addressable_shards])
    if isinstance(missed, np.ndarray | np.generic) and missed.any():
        warnings.warn(
            f"A replica sent nothing in {missed.max()} of its rounds, because a step was not "
            "finite. Check the gradients, or lower the inner learning rate.",
            RuntimeWarning,
            stacklevel=3,
        )


def _one_anchor(state: StackedState) -> Any:
    ((axis_name, inside),) = state.by_axis.items()

    def change(ours: LocalStepsState) -> LocalStepsState:
        return ours._replace(anchor=jax.tree.map(partial(unstacked, axis_name), ours.anchor))

    return map_states(LocalStepsState, change, inside)


def synced_params(state: optax.OptState, params: Any = None) -> Any:
    """The anchor in the state of `local_steps`, or of a chain or wrapper around it.

    These are the weights to evaluate, hash and export: the parameters differ between replicas
    during a round, and even after a sync, by the step ahead and by rounding.

    Under `optax.partition` the groups' anchors are joined. Leaves that are in none of them, such as
    frozen ones, are taken from `params`. Outside `jit`, it warns if a replica has missed rounds.
    """

    def first(*candidates: Any) -> Any:
        for candidate in candidates:
            if not is_masked(candidate):
                return candidate
        raise ValueError("Some leaves have no anchor. Call sl.synced_params(state, params).")

    anchors = []
    for ours in states_of(LocalStepsState, map_states(StackedState, _one_anchor, state)):
        anchors.append(ours.anchor)
        _warn_of(ours.missed_rounds)
    if not anchors:
        raise ValueError(
            "This holds no state of sl.local_steps, sl.sparseloco or sl.diloco. Pass the "
            "optimizer's state."
        )
    return jax.tree.map(first, *anchors, *([] if params is None else [params]), is_leaf=is_masked)
