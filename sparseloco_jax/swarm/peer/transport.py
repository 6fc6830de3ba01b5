"""The swarm as a transport of the one training loop. A peer is one replica on all its devices."""

import contextlib
import dataclasses
import logging
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import NamedSharding

from sparseloco_jax.errors import RunFailed, UserError
from sparseloco_jax.hosts import from_all
from sparseloco_jax.settings import check, setting
from sparseloco_jax.swarm.peer import shards
from sparseloco_jax.swarm.peer.connection import Connection, Outcome
from sparseloco_jax.training.batches import Batches, HeldOut
from sparseloco_jax.training.engine import PRIVATE, SHARED, Engine, Tally
from sparseloco_jax.training.state import Position, new_state, per_replica
from sparseloco_jax.training.storage.checkpoints import Checkpoints
from sparseloco_jax.training.storage.place import directory
from sparseloco_jax.training.transport import Run
from sparseloco_jax.transforms.method import map_states

DIRECTORY = "peer"
"""Inside --out."""
SCORE_BATCHES = 4
_log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class PeerOptions:
    """What each peer chooses for itself."""

    key: Path | None = None
    """This peer's key file; made if it is missing. Default: ~/.config/sparseloco/key.pem."""
    founder: str | None = None
    """Join only if this public key has signed the run."""
    overlap: bool = False
    """Go on training during the exchange, and apply its result when it arrives."""
    max_steps: int | None = setting(None, 1)
    """Take at most this many steps in a round."""

    def __post_init__(self) -> None:
        check(self)


def _alone(tree: Any) -> Any:
    return jax.tree.map(lambda x: x[0], tree)


def _at_step(inner: Any, step: jax.Array) -> Any:
    """The schedule follows the swarm's steps, not the fewer that this peer may have taken."""

    def move(state: optax.ScaleByScheduleState) -> Any:
        return state._replace(count=jnp.full_like(state.count, step))

    return map_states(optax.ScaleByScheduleState, move, inner)


class _Programs:
    """A peer's compiled steps. All private state has the engine's leading replica axis, of 1."""

    def __init__(self, engine: Engine) -> None:
        mesh, placed, specs = engine.mesh, engine.shardings, engine.param_specs
        weights = jax.tree.map(lambda s: NamedSharding(mesh, jax.P("replica", *s)), specs)
        tally = NamedSharding(mesh, PRIVATE)
        method = shards.on_shards(engine.method, specs)

        def zeros() -> Any:
            anchor = optax.tree.zeros_like(engine.shapes.anchor)
            return new_state(engine.method, anchor, 1), per_replica(anchor, 1)

        def step(weights: Any, inner: Any, tally: Tally, batch: Any, step: jax.Array) -> Any:
            return engine.steps(weights, _at_step(inner, step), tally, batch, jnp.int32(1))

        def propose(anchor: Any, weights: Any, sender: Any, tally: Tally) -> Any:
            payloads, sender = method.propose(anchor, *_alone((weights, sender, tally.healthy)))
            return payloads, per_replica(sender, 1)

        jit = engine.jit
        self.zeros = jit(zeros, out_shardings=(placed, weights))
        self.no_steps = jit(engine.no_steps, out_shardings=tally)
        self.step = jit(step, donate_argnums=(0, 1), out_shardings=(weights, placed.inner, tally))
        self.propose = jit(propose, donate_argnums=2, out_shardings=(None, placed.sender))
        self.refund = jit(
            lambda sender, dense: per_replica(method.refund(_alone(sender), dense), 1),
            out_shardings=placed.sender,
        )
        self.start = jit(
            lambda anchor, sender: per_replica(method.start(anchor, _alone(sender)), 1),
            out_shardings=weights,
        )
        self.restart = jit(
            lambda anchor, sender, now, sent: per_replica(
                method.restart(anchor, _alone(sender), _alone(now), sent=_alone(sent)), 1
            ),
            out_shardings=weights,
        )
        self.copy = jit(lambda tree: jax.tree.map(jnp.copy, tree), out_shardings=weights)
        self.total = jit(_alone, out_shardings=NamedSharding(mesh, SHARED))


class Swarm:
    """Implements `training.transport.Transport`."""

    def __init__(self, run: Run, url: str, slots: int, options: PeerOptions) -> None:
        self._run, self._config, self._options = run, run.config, options
        engine = run.engine
        payloads = engine.method.payloads(engine.shapes.anchor)
        self._programs = programs = _Programs(engine)
        self._held_out: HeldOut | None = None
        state, _ = programs.zeros()
        self._connection = Connection(
            url,
            options.key,
            Path(run.config.out, DIRECTORY),
            params=state.anchor,
            payloads=payloads,
            outer=engine.method.receiver,
            loss=self._score,
            founder=options.founder,
            say=_log.info,
        )
        self.position = Position()
        self._checkpoints = Checkpoints(engine, run.corpus.fingerprint)
        self._saved = 0
        try:
            del state
            self._join(slots)
        except BaseException:
            self._connection.close()
            raise

    def _compile(self) -> None:
        """Before joining, so that the others do not wait for it."""
        programs, run = self._programs, self._run
        batch = Batches(run.corpus, run.config, run.engine.mesh).read(0, 1)
        (anchor, inner, sender, *_), weights = programs.zeros()
        weights, _, tally = programs.step(weights, inner, programs.no_steps(), batch, np.int32(0))
        programs.total(tally)
        _, sender = programs.propose(anchor, weights, sender, tally)
        if self._options.overlap:
            programs.restart(anchor, sender, weights, programs.copy(weights))

    def _join(self, slots: int) -> None:
        self._compile()
        private = self._programs.zeros()[0][1:3]
        self._inner, self._sender = self._connection.join(private)
        outcome = self._connection.wait(self._stopping)
        if outcome is None:
            raise SystemExit(128 + max(from_all(self._run.stop_requested())))
        run = self._run
        self._batches = Batches(run.corpus, run.config, run.engine.mesh, outcome.slot, slots)
        self._sent: Any = None
        self._begin(0)
        self._adopt(outcome)
        _log.info("Joined the swarm in round %d, with slot %d.", outcome.round, outcome.slot)

    def _stopping(self) -> bool:
        return any(from_all(self._run.stop_requested()))

    def _begin(self, round: int) -> None:
        self._tally, self._taken = self._programs.no_steps(), 0
        self._step = round * self._config.sync_every

    def _adopt(self, outcome: Outcome) -> None:
        config, programs, self.anchor = self._config, self._programs, outcome.anchor
        if outcome.refund is not None:
            self._sender = programs.refund(self._sender, outcome.refund)
        if self._sent is None:
            self._weights = programs.start(self.anchor, self._sender)
        else:
            self._weights = programs.restart(self.anchor, self._sender, self._weights, self._sent)
        step = min(outcome.round * config.sync_every, config.steps)
        self._step, self._sent = max(self._step, step), None
        self.position = Position(outcome.round, step, step * config.data.batch_size, outcome.tokens)

    def _train(self, round: int, enough: Callable[[], bool]) -> float:
        """Takes the steps that are left of a round, until `enough()`. Gives the seconds spent."""
        config, seconds = self._config, 0.0
        end = min((round + 1) * config.sync_every, config.steps)
        quota = self._options.max_steps or config.sync_every
        while self._step < end and self._taken < quota and not enough():
            start, earlier = time.perf_counter(), self._tally
            batch = self._batches.read(self._step * config.data.batch_size, 1)
            self._weights, self._inner, self._tally = self._programs.step(
                self._weights, self._inner, self._tally, batch, np.int32(self._step)
            )
            self._step, self._taken = self._step + 1, self._taken + 1
            jax.block_until_ready(earlier)  # One step ahead keeps the devices busy.
            seconds += time.perf_counter() - start
        start = time.perf_counter()
        jax.block_until_ready(self._tally)
        return seconds + time.perf_counter() - start

    def _hurried(self) -> bool:
        self._connection.poll()
        return self._stopping() or (self._connection.hurried and self._taken > 0)

    def _send(self) -> dict[str, Any]:
        programs, data = self._programs, self._config.data
        payloads, self._sender = programs.propose(
            self.anchor, self._weights, self._sender, self._tally
        )
        tally = jax.device_get(programs.total(self._tally))
        # With no tokens a payload has no weight, even one that a sender's momentum has filled.
        tokens = self._taken * data.batch_size * data.sequence_length if tally.healthy else 0
        self._connection.send(payloads, (self._inner, self._sender), tokens)
        metrics = {"steps_taken": self._taken, "unhealthy_replicas": int(not tally.healthy)}
        metrics |= tally.means()
        self._begin(self.position.round + 1)
        return metrics

    def round(self) -> dict[str, Any] | None:
        try:
            return self._round()
        except UserError:
            # The store may be gone for good, and with it every other copy of the anchor.
            try:
                self._write_checkpoint()
                self._checkpoints.close()
                _log.info("The anchor of round %d is saved in %s.", self._saved, self._config.out)
            except (OSError, UserError, RunFailed) as error:
                _log.warning("The anchor could not be saved: %s", error)
            raise

    def _round(self) -> dict[str, Any] | None:
        start, round = time.perf_counter(), self.position.round
        computing = self._train(round, self._hurried)
        if self._stopping():
            return None
        metrics = self._send()
        if self._options.overlap:
            self._sent = self._programs.copy(self._weights)
            computing += self._train(round + 1, lambda: self._connection.poll() or self._stopping())
        outcome = self._connection.wait(self._stopping)
        if outcome is None:
            return None
        self._adopt(outcome)
        return metrics | {
            "bytes_sent": outcome.bytes_sent,
            "compute_seconds": computing,
            "sync_seconds": time.perf_counter() - start - computing,
            "exchange_seconds": outcome.seconds,
            "contributors": outcome.contributors,
            "payload_used": outcome.used,
            "checksum": outcome.checksum,
        }

    def _score(self, params: Any) -> float:
        """On other batches in each round, so that no peer can fit its payloads to them."""
        self._held_out = self._held_out or HeldOut(self._run.corpus, self._run.engine)
        return self._held_out.loss_on(params, self.position.round, SCORE_BATCHES)

    def save(self) -> None:
        """An ordinary checkpoint, from which `eval`, `generate` and `export` read the anchor.

        A restart does not need it: `send` has saved all that does.
        """
        if self.position.round != self._saved:
            self._write_checkpoint()

    def _write_checkpoint(self) -> None:
        round, engine = self.position.round, self._run.engine
        found = self._saved == round != 0 or (directory(self._config) / str(round)).exists()
        if not any(from_all(found)):
            held = {"anchor": self.anchor, "inner": self._inner, "sender": self._sender}
            shapes, shardings = (
                tree._replace(**dict.fromkeys(held)) for tree in (engine.shapes, engine.shardings)
            )
            rest = jax.tree.map(
                lambda x, s: jnp.zeros(x.shape, x.dtype, device=s), shapes, shardings
            )
            self._checkpoints.save(rest._replace(**held), self.position)
        self._saved = round

    def close(self) -> None:
        with contextlib.closing(self._connection):
            self._checkpoints.close()
