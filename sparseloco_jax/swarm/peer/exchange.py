"""The swarm for a training loop of your own."""

import logging
from collections.abc import Callable
from pathlib import Path
from typing import Any, Self

import jax
import jax.numpy as jnp

from sparseloco_jax.swarm.peer.chains import Chain, method_of
from sparseloco_jax.swarm.peer.connection import Connection, Outcome
from sparseloco_jax.swarm.peer.replica import Replica
from sparseloco_jax.swarm.protocol import dealing, keys
from sparseloco_jax.swarm.state import placement
from sparseloco_jax.transforms import arguments

Location = Path | str
_log = logging.getLogger(__name__)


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


class Exchange:
    """One peer of a swarm. It keeps the error buffer, and you keep the loop:

        with Exchange(store, params, directory="runs/alice") as exchange:
            params, opt_state = exchange.join(opt_state)
            while not exchange.finished:
                params, opt_state = ...  # Inner steps on the data of `exchange.part`.
                exchange.send(params, tokens, keep=opt_state)
                params = exchange.receive(params)

    To overlap, go on training between `send` and `receive`, until `ready()`. On several hosts,
    every host makes the same calls. In a swarm of P fragments, send after every H/P steps.

    Args:
      store: s3://BUCKET/PATH, gs://…, az://… or a directory.
      params: gives the shapes, dtypes and shardings of the parameters.
      directory: where this peer keeps what it needs after a restart.
      key: this peer's key file; ~/.config/sparseloco/key.pem by default. Made if it is missing.
      compressor: from a pseudo-gradient to payloads; SparseLoCo's by default.
      outer: from the average to the anchor's update; `optax.sgd(1.0)` by default. Either chain
        may be given as a function of `config`, and then follows amendments.
      loss: from float32 parameters to the loss on held-out data. A peer that seals then scores.
      founder: the public key that must have signed the run.
      step_ahead: the share of its error buffer by which this peer starts ahead of the anchor.
      save_every: save the error buffer and `keep` only at every so many sends. A restart after
        one of the others then begins with an empty buffer. No update is ever applied twice.
    """

    def __init__(
        self,
        store: Location,
        params: Any,
        *,
        directory: Location,
        key: Location | None = None,
        compressor: Chain | None = None,
        outer: Chain | None = None,
        loss: Callable[[Any], float] | None = None,
        founder: str | None = None,
        step_ahead: float = 0.0,
        save_every: int = 1,
    ) -> None:
        arguments.check_share("step_ahead", step_ahead)
        arguments.check_integer("save_every", save_every, 1)
        self._kept: list[Any] | None = None
        self._reads_anchor = self._written_over = False
        self._connection = Connection(
            str(store),
            key,
            Path(directory).expanduser(),
            params=params,
            method_of=method_of(compressor, outer, step_ahead=step_ahead),
            loss=loss,
            founder=founder and keys.parse_public(founder),
            say=_log.warning,
        )
        try:
            like = placement.shapes(params)
            self._replica = Replica(self._connection, like, save_every=save_every)
        except BaseException:
            self._connection.close()
            raise

    def join(self, keep: Any = None) -> tuple[Any, Any]:
        """Waits for admission and catches up. Returns the parameters to train from, and `keep`.

        After a restart, that is the `keep` of the last `send`, which must have the same shapes.
        """
        self._expect(self._kept is None, "Call join only once.")
        savable = _savable(keep)
        self._kept = _layout(savable)
        joined = self._replica.join(savable)
        assert joined
        return joined[0], jax.tree.map(_restored, keep, joined[1])

    def send(self, params: Any, tokens: int, keep: Any = None) -> None:
        """Offers this round's progress, weighted by the `tokens` since the last `send`.

        The upload is in the background. `keep`, such as the inner optimizer's state, is saved with
        the error buffer beforehand.
        """
        arguments.check_integer("tokens", tokens, 0, 2**52)
        self._expect(not self.finished, "The swarm has finished its last round.")
        self._expect(not self._connection.in_flight, "Call receive before the next send.")
        keep = _savable(keep)
        self._expect(
            _layout(keep) == self._kept, "`keep` must be shaped like the one given to join."
        )
        self._replica.trained(int(tokens))
        self._replica.read += 1
        self._written_over = self._connection.home.in_pieces and not self._reads_anchor
        if self._reads_anchor:
            self._latest.anchor.pin()
        if not self._replica.send(params, keep, overlap=True):
            _log.warning("Round %d: the parameters are not finite, so nothing is sent.", self.round)

    def ready(self) -> bool:
        """Whether `receive` would return at once."""
        return self._connection.poll()

    def hurried(self) -> bool:
        """Whether the others are waiting. If so, stop the inner steps early, and `send`."""
        self._connection.poll()
        return self._connection.hurried

    def receive(self, params: Any) -> Any:
        """Waits for the round's end. Returns the new start plus any progress since `send`."""
        self._expect(self._connection.in_flight, "Call send before receive.")
        return self._replica.receive(params)

    def report(self, **figures: float) -> None:
        """Tells those who watch the swarm this peer's figures, such as `train_loss` and `val_loss`.

        Call it after `receive`, once in a round. The names are those of the trainer's metrics.
        """
        self._connection.report(self.round, figures)

    def _expect(self, condition: bool, fix: str) -> None:
        if not condition:
            raise RuntimeError(fix)

    @property
    def _latest(self) -> Outcome:
        self._expect(hasattr(self._replica, "outcome"), "Call join first.")
        return self._replica.outcome

    @property
    def anchor(self) -> Any:
        """The float32 weights that all peers share: what to evaluate and export.

        A sharded swarm updates them in place until they are first read. If that read comes
        between `send` and `receive`, it waits for the round's end, and gives the new ones. If
        the exchange has failed or is closed, it gives the last that it reached.
        """
        self._reads_anchor = True
        late = self._written_over and self._connection.in_flight
        return (self._connection.settled_anchor() if late else self._latest.anchor).whole

    @property
    def round(self) -> int:
        """The round to train for. It jumps when this peer has missed some."""
        return self._latest.round

    @property
    def fragments(self) -> int:
        """Into how many the founder has cut the model. Each `send` offers the next of them."""
        return self._replica.fragments

    @property
    def config(self) -> dict[str, Any]:
        """What the founder gave to `create`, as amended up to this round."""
        return self._latest.config

    @property
    def rolled_back(self) -> bool:
        """Whether the last `receive` or `join` met a rollback. If so, renew the inner optimizer."""
        return self._latest.rolled_back

    @property
    def part(self) -> int:
        """The part of the data to train on until the next `send`, which is one round's worth.

        The swarm hands out 0, 1, 2 and so on, each once, to whichever peers it has. So with N
        parts, read `part % N`: all are then read before any is repeated.
        """
        if not (rows := self._latest.rows):
            return (self.round + self._connection.in_flight) * self.slots + self.slot
        return dealing.cut(rows[0], int(self._replica.read[0]), 1)[0][0]

    @property
    def slot(self) -> int:
        """This peer's number, from 0 to `slots` − 1. No other peer has it."""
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
