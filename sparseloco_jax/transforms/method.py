"""The round, for the library, the trainer and the swarm alike.

    θ_r ← θ − γ·e_r                  start
    θ_r ← inner(θ_r)                 step, H times
    p_r = sender(start − θ_r)        propose: accumulates into e_r, and takes the payload out of it
    θ   ← θ + receiver(average)      commit
    e_r ← e_r + decode(p_r)          refund, if the payload was not used

Transports differ only in how payloads become the average.
"""

import numbers
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import lax

from sparseloco_jax.compress import target
from sparseloco_jax.compress.aggregate import Over
from sparseloco_jax.compress.payload import MISPLACED, is_compressed, naming_the_fix
from sparseloco_jax.transforms.context import telling
from sparseloco_jax.transforms.error_feedback import ErrorFeedbackState
from sparseloco_jax.transforms.finite import choose, stayed_finite
from sparseloco_jax.transforms.fragments import WHOLE, Fragment, Fragments
from sparseloco_jax.transforms.payloads import decode


def widened(x: jax.Array) -> jax.Array:
    """A copy in float32, or in its own dtype if that is wider."""
    return jnp.array(x, None if jnp.result_type(x).itemsize > 4 else jnp.float32)


def rounded(x: jax.Array, dtype: jnp.dtype) -> jax.Array:
    """`x` as parameters of `dtype` hold it. XLA may drop a cast there and back."""
    info = jnp.finfo(dtype)
    return x if dtype == x.dtype else lax.reduce_precision(x, info.nexp, info.nmant)


def difference(start: Any, weights: Any) -> Any:
    """start − weights, as their dtype holds `start`. Infinite entries, as of masks, never move."""

    def one(s: jax.Array, w: jax.Array) -> jax.Array:
        s = rounded(s, w.dtype)
        return jnp.where(jnp.isfinite(s), s - w.astype(s.dtype), 0)

    return jax.tree.map(one, start, weights)


def states_of(kind: type, state: Any) -> list[Any]:
    """The states of one type in a chain's state, however it is wrapped."""
    nodes = jax.tree.leaves(state, is_leaf=lambda node: isinstance(node, kind))
    return [node for node in nodes if isinstance(node, kind)]


def map_states(kind: type, change: Callable[[Any], Any], state: Any) -> Any:
    """A chain's state, with `change` applied to the states of one type."""
    return jax.tree.map(
        lambda node: change(node) if isinstance(node, kind) else node,
        state,
        is_leaf=lambda node: isinstance(node, kind),
    )


def errors(sender_state: Any) -> list[Any]:
    """The error buffers. Under `optax.masked` or `partition` each covers some of the leaves."""
    return [node.error for node in states_of(ErrorFeedbackState, sender_state)]


def is_masked(node: Any) -> bool:
    return isinstance(node, optax.MaskedNode)


class Method(NamedTuple):
    """Three chains, and the steps that run them. A step touches only its `fragment`."""

    inner: optax.GradientTransformation
    """Private to a replica; sees whole leaves."""
    sender: optax.GradientTransformation
    """Private to a replica; sees shards. Turns a pseudo-gradient into what is sent."""
    receiver: optax.GradientTransformation = optax.identity()
    """The same on all replicas. Turns the average into the anchor's update."""
    over: Over = "senders"
    step_ahead: Any = 0.0
    fragments: int = 1
    every_step: bool = False
    """Exchange the output of `inner` at every step, rather than apply it."""
    stride: Any = None
    """The transport scales the average to this many times the typical pseudo-gradient's length."""
    keep: int | None = None
    """The transport thins the average to this many entries of a chunk, and refunds the others."""

    @property
    def steps_ahead(self) -> bool:
        return not isinstance(self.step_ahead, numbers.Real) or self.step_ahead != 0

    def check(self, params: Any) -> None:
        """Raises if the chains cannot do what `step_ahead` and `fragments` ask of them."""
        if self.steps_ahead and not errors(jax.eval_shape(self.sender.init, params)):
            raise ValueError("step_ahead needs an error buffer: add sl.error_feedback.")
        if self.fragments > 1:
            take, init = Fragments(params, self.fragments)[0].take, self._init_outer
            cut, fresh = jax.eval_shape(lambda p: (take(init(p)), init(take(p))), params)
            if [x.shape for x in jax.tree.leaves(cut)] != [x.shape for x in jax.tree.leaves(fresh)]:
                raise ValueError(
                    "With fragments, the outer chain's state must be counts and copies of the "
                    "parameters, as momentum is. Use another chain, or fragments=1."
                )

    def _init_outer(self, params: Any) -> tuple[Any, Any]:
        return self.sender.init(params), self.receiver.init(params)

    def start(self, anchor: Any, sender_state: Any) -> Any:
        """Where a replica starts: about where the anchor is heading.

        The idea is that of "SA-PEF: Step-Ahead Partial Error Feedback for Efficient Federated
        Learning" (Redie, Arablouei and Werner, 2026).
        """

        def ahead(e: Any, a: Any) -> Any:
            if is_masked(e):
                return a
            # The start is computed twice, and must come out the same. Dropping a bit of the
            # product keeps a compiler from fusing it with the subtraction in only one place.
            return a - lax.reduce_precision(self.step_ahead * e, 8, 22).astype(a.dtype)

        for error in errors(sender_state) if self.steps_ahead else ():
            anchor = jax.tree.map(ahead, error, anchor, is_leaf=is_masked)
        return anchor

    def step(
        self, grads: Any, state: Any, weights: Any, known: Any = None, /, **extra: Any
    ) -> tuple[Any, Any, Any]:
        """Updates, state, and whether they were finite, unless that is `known` already.

        If they were not, zeros and the old state.
        """
        inner = optax.with_extra_args_support(self.inner)
        updates, new = inner.update(grads, state, weights, **extra)
        if (finite := known) is None:
            moved = optax.apply_updates(weights, updates)
            finite = stayed_finite(moved, weights) & stayed_finite(new, state)
        updates = jax.tree.map(
            lambda u, w: jnp.where(finite & jnp.isfinite(w), u, 0), updates, weights
        )
        return updates, choose(finite, new, state), finite

    @naming_the_fix()
    def send(self, delta: Any, state: Any, anchor: Any, healthy: Any, **extra: Any) -> Any:
        """The sender's output and state. A replica that is not `healthy` sends nothing."""
        delta = jax.tree.map(lambda d: jnp.where(healthy, d, 0), delta)
        sender = optax.with_extra_args_support(self.sender)
        return sender.update(delta, state, anchor, **telling(extra, healthy=healthy))

    def propose(
        self,
        anchor: Any,
        weights: Any,
        state: Any,
        healthy: Any,
        fragment: Fragment = WHOLE,
        **extra: Any,
    ) -> tuple[Any, Any]:
        """`send` for the pseudo-gradient."""
        anchor, weights, part = map(fragment.take, (anchor, weights, state))
        delta = difference(self.start(anchor, part), weights)
        sent, part = self.send(delta, part, anchor, healthy, **extra)
        return sent, fragment.put(state, part)

    def commit(
        self, anchor: Any, average: Any, state: Any, fragment: Fragment = WHOLE
    ) -> tuple[Any, Any]:
        """The next anchor and receiver's state. No entry leaves the finite range."""
        if any(map(is_compressed, jax.tree.leaves(average, is_leaf=is_compressed))):
            raise TypeError(MISPLACED)

        def move(old: jax.Array, update: jax.Array) -> jax.Array:
            new = old + update.astype(old.dtype)
            return jnp.where(jnp.isfinite(new), new, old)

        old = fragment.take(anchor)
        updates, part = self.receiver.update(average, fragment.take(state), old)
        return fragment.put(anchor, jax.tree.map(move, old, updates)), fragment.put(state, part)

    def restart(
        self, anchor: Any, state: Any, weights: Any, fragment: Fragment = WHOLE, sent: Any = None
    ) -> Any:
        """The weights for the next round: the start, and what was learnt since they were `sent`."""

        def landed(start: jax.Array, now: jax.Array, then: Any = None) -> jax.Array:
            if then is not None:
                progress = widened(now) - widened(then)
                start += jnp.where(jnp.isfinite(progress), progress, 0)
            return start.astype(now.dtype)

        start = self.start(fragment.take(anchor), fragment.take(state))
        trees = [start, fragment.take(weights), *([] if sent is None else [sent])]
        return fragment.put(weights, jax.tree.map(landed, *trees))

    def refund(
        self,
        state: Any,
        payloads: Any,
        fragment: Fragment = WHOLE,
        add: Callable[[Any, Any], Any] = lambda error, payload: error + decode(payload),
    ) -> Any:
        """Puts payloads that were not used back into the error buffers."""

        def restore(node: ErrorFeedbackState) -> ErrorFeedbackState:
            def one(e: Any, payload: Any) -> Any:
                return e if is_masked(e) else add(e, payload)

            return node._replace(error=jax.tree.map(one, node.error, payloads, is_leaf=is_masked))

        return fragment.put(state, map_states(ErrorFeedbackState, restore, fragment.take(state)))

    def payloads(self, params: Any, fragment: Fragment = WHOLE) -> Any:
        """The shapes of what one replica sends in one exchange."""

        def sent(params: Any) -> Any:
            params = jax.tree.map(widened, fragment.take(params))
            return self.sender.update(params, self.sender.init(params), params)[0]

        shapes = jax.tree.map(lambda p: jax.ShapeDtypeStruct(p.shape, p.dtype), params)
        with target.on_no_device():
            return jax.eval_shape(sent, shapes)
