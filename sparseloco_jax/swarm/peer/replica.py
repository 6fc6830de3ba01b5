"""A peer's side of the round, for `Exchange` and for the trainer alike."""

import functools
import json
import operator
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from sparseloco_jax.swarm.peer import shards
from sparseloco_jax.swarm.peer.connection import Connection, Outcome
from sparseloco_jax.swarm.peer.homes import alike
from sparseloco_jax.swarm.state import memory, placement
from sparseloco_jax.transforms.finite import stayed_finite
from sparseloco_jax.transforms.fragments import WHOLE, Fragment, Fragments
from sparseloco_jax.transforms.method import Method, errors
from sparseloco_jax.transforms.per_shard import state_specs

Jit = Callable[..., Any]


class _Programs:
    """A method's steps for weights laid out as `like`; shard by shard, if they are on a mesh."""

    def __init__(self, method: Method, like: Any, jit: Jit, in_pieces: bool) -> None:
        """With `in_pieces`, they are given only their fragment of the anchor."""
        fragments, weights, state = Fragments(like, method.fragments), None, None
        shardings = [leaf.sharding for leaf in jax.tree.leaves(like)]
        mesh = jax.sharding.get_abstract_mesh()

        def fresh() -> Any:
            return method.sender.init(jax.tree.map(lambda x: jnp.zeros(x.shape, jnp.float32), like))

        if shardings and isinstance(shardings[0], jax.sharding.SingleDeviceSharding):
            state = shardings[0]
        elif all(isinstance(sharding, jax.NamedSharding) for sharding in shardings):
            weights, specs = (jax.tree.map(f, like) for f in (_sharding, _spec))
            kept = state_specs(jax.eval_shape(fresh), like, specs)
            state = jax.tree.map(lambda spec: jax.NamedSharding(shardings[0].mesh, spec), kept)
            mesh, method = shardings[0].mesh.abstract_mesh, shards.on_shards(method, specs)

        def piece(fragment: Fragment, anchor: Any, now: Any) -> Any:
            return alike(anchor, now) if in_pieces else fragment.take(anchor)

        def start(anchor: Any, state: Any) -> Any:
            return jax.tree.map(
                lambda s, w: jnp.array(s, w.dtype), method.start(anchor, state), like
            )

        def propose(fragment: Fragment, anchor: Any, now: Any, state: Any, healthy: Any) -> Any:
            anchor = piece(fragment, anchor, now := fragment.take(now))
            healthy &= stayed_finite(now, anchor)
            payloads, part = method.propose(anchor, now, fragment.take(state), healthy)
            return payloads, fragment.put(state, part), healthy

        def copy(fragment: Fragment, now: Any) -> Any:
            return jax.tree.map(jnp.copy, fragment.take(now))

        def restart(fragment: Fragment, anchor: Any, state: Any, now: Any, sent: Any) -> Any:
            part = fragment.take(now)
            sent = None if sent is None else alike(sent, part)
            part = method.restart(
                piece(fragment, anchor, part), fragment.take(state), part, WHOLE, sent
            )
            return jax.tree.map(jnp.copy, fragment.put(now, part))

        def refund(fragment: Fragment, state: Any, dense: Any, share: Any) -> Any:
            dense = optax.tree.scale(share, dense)
            if in_pieces:
                return method.refund(state, dense, fragment, lambda e, x: e + alike(x, e))
            return method.refund(state, dense)

        def compiled(function: Callable[..., Any], **options: Any) -> Any:
            def under_mesh(*args: Any) -> Any:
                with jax.sharding.use_abstract_mesh(mesh):
                    return function(*args)

            return jit(under_mesh, **options)

        def by_number(function: Callable[..., Any], **options: Any) -> Callable[..., Any]:
            """Takes a fragment's number. Those of equal shapes share a program."""
            program = compiled(
                lambda like, number, *args: function(Fragment(fragments, like, number), *args),
                static_argnums=0,
                **options,
            )
            return lambda number, *args: program(fragments[number].like, np.int32(number), *args)

        self.fresh = compiled(fresh, out_shardings=state)
        self.start = compiled(start, out_shardings=weights)
        self.propose = by_number(propose, donate_argnums=4, out_shardings=(None, state, None))
        self.copy = by_number(copy)
        spent = 5 if method.fragments == 1 else ()
        self.restart = by_number(restart, donate_argnums=spent, out_shardings=weights)
        self._refund = by_number(refund, donate_argnums=2, out_shardings=state)
        self._method, self._in_pieces = method, in_pieces

    def refund(self, number: int, state: Any, payloads: Any, share: float) -> Any:
        """In pieces, `payloads` are functions. Only a leaf or a fragment is ever dense."""
        if self._in_pieces and self._method.fragments == 1:
            return self._method.refund(state, payloads, add=lambda e, x: _added(e, x(), share))
        dense = jax.tree.map(operator.call, payloads) if self._in_pieces else payloads
        return self._refund(number, state, dense, np.float32(share))


@functools.cache
def _add(sharding: Any) -> Any:
    return jax.jit(lambda e, x, share: e + share * x, donate_argnums=0, out_shardings=sharding)


def _added(error: jax.Array, dense: jax.Array, share: float) -> jax.Array:
    add = _add(error.sharding if error.committed else None)
    return add(error, dense, np.float32(share)).block_until_ready()


@jax.jit
def _error_norm(state: Any) -> jax.Array:
    return optax.tree.norm(errors(state))


def _sharding(x: Any) -> Any:
    return x.sharding


def _spec(x: Any) -> Any:
    return x.sharding.spec


class Replica:
    """Keeps the error buffer. Its caller keeps the weights, and takes the steps."""

    outcome: Outcome

    def __init__(
        self, connection: Connection, like: Any, jit: Jit = jax.jit, save_every: int = 1
    ) -> None:
        """`like` gives the shapes, dtypes and shardings of the weights."""
        self._connection, self._like, in_pieces = connection, like, connection.home.in_pieces
        self._save_every, self._sends = save_every, 0
        self._compiled = functools.lru_cache(2)(
            lambda config: _Programs(connection.method_of(json.loads(config)), like, jit, in_pieces)
        )
        self._programs = self._compiled(json.dumps(connection.config))
        self.fragments = connection.method_of(connection.config).fragments
        self.state = self._programs.fresh()
        self._tokens = np.zeros(self.fragments, np.int64)
        """Since each fragment's last sync; -1 once a step was not finite."""
        self.read = np.zeros(len(connection.stints), np.int64)
        """For each corpus, how many of `outcome.rows` have been read. The caller counts them."""
        self.own_rows, self._offered = 0, self.read.copy()
        self._sent: Any = None
        self._keep_first = self._spoilt = False

    def compile(self, weights: Any, overlap: bool) -> None:
        """Before joining, so that the others do not wait for it."""
        programs = self._programs
        for number in range(self.fragments):
            anchor = self._connection.home.blank(weights, number)
            _, state, _ = programs.propose(number, anchor, weights, programs.fresh(), True)
            sent = programs.copy(number, weights) if overlap else None
            programs.restart(number, anchor, state, weights, sent)

    def _private(self, keep: Any, weights: Any) -> list[Any]:
        """What goes into the journal. With fragments a round starts from the weights too."""
        both = [keep, self.state] if self._keep_first else [self.state, keep]
        return [*both, weights, self._tokens.view(np.int32)] if self.fragments > 1 else both

    def join(
        self, keep: Any, stop: Callable[[], bool] = bool, *, keep_first: bool = False
    ) -> tuple[Any, Any] | None:
        """The weights to train from, and `keep` as it was at the last `send`, if that still holds.

        `keep_first` is the order of the trainer's journals.
        """
        self._keep_first, kept, resumed = keep_first, keep, None
        like, self.state = placement.shapes(self._private(keep, self._like)), None
        saved, outdated = self._connection.join(like)
        if saved:
            kept, self.state = saved[:2] if keep_first else saved[1::-1]
            if self.fragments > 1 and not outdated:
                resumed, self._tokens = saved[2], np.array(saved[3]).view(np.int64)
        if outdated or not saved:  # Some of what an outdated buffer holds has been sent since.
            self.state = saved = None
            self.state = self._programs.fresh()
        if (weights := self.receive(resumed, stop)) is None:
            return None
        self.own_rows = self.outcome.own_rows
        return weights, keep if self.outcome.rolled_back else kept

    def trained(self, tokens: int, healthy: bool = True) -> None:
        self._tokens = np.where((self._tokens >= 0) & healthy, self._tokens + tokens, -1)

    def send(self, weights: Any, keep: Any, overlap: bool) -> bool:
        """Offers the open round's fragment, and says whether it was healthy."""
        number, programs = self.outcome.fragment, self._programs
        tokens, self._tokens[number] = int(self._tokens[number]), 0
        self._trim()
        payloads, self.state, healthy = programs.propose(
            number, self.outcome.anchor.of(number), weights, self.state, tokens >= 0
        )
        healthy = bool(healthy)  # Waits, so that the copy does not come on top of the temporaries.
        self._trim()
        self._sent = programs.copy(number, weights) if overlap else None
        private = None if self._sends % self._save_every else self._private(keep, weights)
        self._sends += 1
        # With no tokens a payload has no weight, even one that a sender's momentum has filled.
        self._offered, read = self.read.copy(), (self.read.tolist(), self.own_rows)
        self._connection.send(payloads, private, tokens if healthy else 0, *read)
        self._spoilt = tokens >= 0 and not healthy  # Then the weights themselves are not finite.
        return healthy

    def _trim(self) -> None:
        if self._connection.home.in_pieces:
            memory.trim()

    def metrics(self) -> dict[str, float]:
        """Those of `train` that are about the payloads."""
        metrics, outcome = {}, self.outcome
        if errors(self.state):
            metrics["error_norm"] = float(_error_norm(self.state))
        if outcome.overlap is not None:
            metrics["overlap"] = outcome.overlap
        return metrics

    def receive(self, weights: Any, stop: Callable[[], bool] = bool) -> Any:
        """The weights once the round is decided; None if `stop()` turned true first."""
        if (outcome := self._connection.wait(stop)) is None:
            return None
        self.outcome, anchor = outcome, outcome.anchor
        self._programs = programs = self._compiled(json.dumps(outcome.config))
        sent, self._sent = self._sent, None
        ahead = (self.read - self._offered) * (not outcome.rolled_back)
        self.read = ahead + np.array(outcome.read, np.int64)
        if outcome.rolled_back:  # Or what led to the rollback would return.
            self.state, weights, self._sends = programs.fresh(), None, 0
        elif outcome.refund is not None:  # First, since the start follows from the buffer.
            config, number, share = outcome.refund
            refund = self._connection.refund(config, number)
            self.state = programs.refund(number, self.state, refund, share)
        if weights is None or outcome.sent_in is None or self._spoilt:
            self._tokens[:] = 0
            del sent
            return programs.start(anchor.of(0) if self.fragments == 1 else anchor.whole, self.state)

        # Its own fragment keeps what was learnt meanwhile. Those of missed rounds start anew.
        for round in range(outcome.sent_in, outcome.round)[: self.fragments] or [outcome.sent_in]:
            number, own = round % self.fragments, round == outcome.sent_in
            piece = anchor.of(number)
            weights = programs.restart(number, piece, self.state, weights, sent if own else None)
            self._tokens[number] *= own
        return weights
