"""The swarm for a training loop of your own."""

import logging
from collections.abc import Callable
from pathlib import Path
from typing import Any, Self, TypeAlias

import jax
import jax.numpy as jnp
import optax

from sparseloco_jax.swarm.peer import shards
from sparseloco_jax.swarm.peer.connection import Connection, Outcome
from sparseloco_jax.swarm.protocol import keys
from sparseloco_jax.swarm.state import placement
from sparseloco_jax.transforms import arguments
from sparseloco_jax.transforms.compressors import chunked_top_k, quantize
from sparseloco_jax.transforms.error_feedback import error_feedback
from sparseloco_jax.transforms.finite import stayed_finite
from sparseloco_jax.transforms.method import Method, widened

Location = Path | str
Transformation: TypeAlias = optax.GradientTransformation
_log = logging.getLogger(__name__)


def _method(
    compressor: Transformation | None, outer: Transformation | None, step_ahead: float = 0.0
) -> Method:
    """The user's chains, with SparseLoCo's as defaults. The inner optimizer stays with the user."""
    arguments.check_share("step_ahead", step_ahead)
    sender = compressor or error_feedback(optax.chain(chunked_top_k(), quantize()))
    return Method(optax.identity(), sender, outer or optax.sgd(1.0), step_ahead=step_ahead)


def _is_key(x: Any) -> bool:
    return isinstance(x, jax.Array) and jnp.issubdtype(x.dtype, jax.dtypes.prng_key)


def _savable(tree: Any) -> Any:
    """As arrays. Typed random keys have no bytes of their own, so they go as their data."""
    return jax.tree.map(lambda x: jax.random.key_data(x) if _is_key(x) else jnp.asarray(x), tree)


def _layout(tree: Any) -> list[Any]:
    return [(x.shape, x.dtype) for x in jax.tree.leaves(tree)]


def _restored(like: Any, saved: jax.Array) -> jax.Array:
    return (
        jax.random.wrap_key_data(saved, impl=jax.random.key_impl(like)) if _is_key(like) else saved
    )


def _propose(method: Method, like: Any) -> Callable[..., Any]:
    """From (anchor, params, state) to (payloads, state, healthy); by shards, if there is a mesh."""
    shardings = [leaf.sharding for leaf in jax.tree.leaves(like)]
    mesh = jax.sharding.get_abstract_mesh()
    if all(isinstance(sharding, jax.NamedSharding) for sharding in shardings):
        mesh = shardings[0].mesh.abstract_mesh
        method = shards.on_shards(method, jax.tree.map(lambda x: x.sharding.spec, like))

    def propose(anchor: Any, params: Any, state: Any) -> tuple[Any, Any, jax.Array]:
        with jax.sharding.use_abstract_mesh(mesh):
            healthy = stayed_finite(params, anchor)
            return *method.propose(anchor, params, state, healthy), healthy

    return jax.jit(propose)


class Exchange:
    """One peer of a swarm. It keeps the error buffer, and you keep the loop:

        with Exchange(store, params, directory="runs/alice") as exchange:
            params, opt_state = exchange.join(opt_state)
            while not exchange.finished:
                params, opt_state = ...  # Inner steps on part `exchange.slot` of the data.
                exchange.send(params, tokens, keep=opt_state)
                params = exchange.receive(params)

    To overlap, go on training between `send` and `receive`, until `ready()`. On several hosts,
    every host makes the same calls.

    Args:
      store: s3://BUCKET/PATH, gs://…, az://… or a directory.
      params: gives the shapes, dtypes and shardings of the parameters.
      directory: where this peer keeps what it needs after a restart.
      key: this peer's key file; ~/.config/sparseloco/key.pem by default. Made if it is missing.
      compressor: from a pseudo-gradient to payloads; SparseLoCo's by default.
      outer: from the average to the anchor's update; `optax.sgd(1.0)` by default.
      loss: from float32 parameters to the loss on held-out data, for a swarm that scores.
      founder: the public key that must have signed the run.
      step_ahead: the share of its error buffer by which this peer starts ahead of the anchor.
    """

    def __init__(
        self,
        store: Location,
        params: Any,
        *,
        directory: Location,
        key: Location | None = None,
        compressor: Transformation | None = None,
        outer: Transformation | None = None,
        loss: Callable[[Any], float] | None = None,
        founder: str | None = None,
        step_ahead: float = 0.0,
    ) -> None:
        self._method = method = _method(compressor, outer, step_ahead)
        method.check(params)
        self._like, self._state = (
            placement.shapes(params),
            method.sender.init(jax.tree.map(widened, params)),
        )
        self._propose = _propose(method, self._like)
        self._restart = jax.jit(lambda *state, sent: method.restart(*state, sent=sent))
        self._sent: Any = None
        self._outcome: Outcome | None = None
        self._connection = Connection(
            str(store),
            key,
            Path(directory).expanduser(),
            params=params,
            payloads=method.payloads(params),
            outer=method.receiver,
            loss=loss,
            founder=founder and keys.parse_public(founder),
            say=_log.warning,
        )

    def join(self, keep: Any = None) -> tuple[Any, Any]:
        """Waits for admission and catches up. Returns the parameters to train from, and `keep`.

        After a restart, that is the `keep` of the last `send`, which must have the same shapes.
        """
        self._expect(
            self._outcome is None and not self._connection.in_flight, "Call join only once."
        )
        self._state, kept = self._connection.join((self._state, _savable(keep)))
        self._kept = _layout(kept)
        self._wait()
        start = self._method.start(self.anchor, self._state)
        params = jax.tree.map(lambda s, p: jnp.array(s, p.dtype), start, self._like)
        return params, jax.tree.map(_restored, keep, kept)

    def send(self, params: Any, tokens: int, keep: Any = None) -> None:
        """Offers this round's progress, weighted by `tokens`. The upload is in the background.

        `keep`, such as the inner optimizer's state, is saved with the error buffer beforehand.
        """
        arguments.check_integer("tokens", tokens, 0, 2**52)
        self._expect(not self.finished, "The swarm has finished its last round.")
        self._expect(not self._connection.in_flight, "Call receive before the next send.")
        keep = _savable(keep)
        self._expect(
            _layout(keep) == self._kept, "`keep` must be shaped like the one given to join."
        )
        payloads, self._state, healthy = self._propose(self.anchor, params, self._state)
        if not healthy:
            _log.warning("Round %d: the parameters are not finite, so nothing is sent.", self.round)
            tokens = 0
        self._sent = jax.tree.map(jnp.copy, params)
        self._connection.send(payloads, (self._state, keep), int(tokens))

    def ready(self) -> bool:
        """Whether `receive` would return at once."""
        return self._connection.poll()

    def hurried(self) -> bool:
        """Whether the others are waiting. If so, stop the inner steps early, and `send`."""
        self._connection.poll()
        return self._connection.hurried

    def receive(self, params: Any) -> Any:
        """Waits for the round's end. Returns the new anchor plus any progress since `send`."""
        self._expect(self._sent is not None, "Call send before receive.")
        self._wait()
        sent, self._sent = self._sent, None
        return self._restart(self.anchor, self._state, params, sent=sent)

    def _wait(self) -> None:
        self._outcome = self._connection.wait()
        if self._latest.refund is not None:
            self._state = self._method.refund(self._state, self._latest.refund)

    def _expect(self, condition: bool, fix: str) -> None:
        if not condition:
            raise RuntimeError(fix)

    @property
    def _latest(self) -> Outcome:
        self._expect(self._outcome is not None, "Call join first.")
        assert self._outcome
        return self._outcome

    @property
    def anchor(self) -> Any:
        """The float32 weights that all peers share: what to evaluate and export."""
        return self._latest.anchor

    @property
    def round(self) -> int:
        """The round to train for. It jumps when this peer has missed some."""
        return self._latest.round

    @property
    def slot(self) -> int:
        """This peer's part of the data, from 0 to `slots` − 1. No other peer has it."""
        return self._latest.slot

    @property
    def slots(self) -> int:
        return self._latest.slots

    @property
    def checksum(self) -> str:
        """Names the anchor and the outer state. It is equal on all peers in the same round."""
        return self._latest.checksum

    @property
    def finished(self) -> bool:
        return self._latest.finished

    def close(self) -> None:
        """Leaves the swarm. A payload in flight is settled at the next `join`."""
        self._connection.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
