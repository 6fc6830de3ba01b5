"""The trainer's transport: a user of `Exchange`. A peer is one replica on all its devices."""

import contextlib
import dataclasses
import functools
import logging
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import NamedSharding

from sparseloco_jax.errors import RunFailed, UserError
from sparseloco_jax.hosts import from_all
from sparseloco_jax.models import Batch
from sparseloco_jax.models.trainable import on_mesh
from sparseloco_jax.settings import check, setting
from sparseloco_jax.swarm.exchange import Exchange, SwarmFailed
from sparseloco_jax.swarm.trainer.batches import DealtBatches, RowsLoss
from sparseloco_jax.swarm.trainer.offload import Places
from sparseloco_jax.training.batches import Batches, HeldOut
from sparseloco_jax.training.config import Config
from sparseloco_jax.training.engine import PRIVATE, SHARED, Engine
from sparseloco_jax.training.methods import build_method
from sparseloco_jax.training.state import Position, TrainState, new_state, per_replica, resized
from sparseloco_jax.training.step import Tally
from sparseloco_jax.training.storage.checkpoints import Checkpoints
from sparseloco_jax.training.storage.place import directory, saved_rounds
from sparseloco_jax.training.transport import Run, Transport
from sparseloco_jax.transforms.fragments import last_step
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
    outbox: str | None = None
    """A bucket of your own, as s3://BUCKET/PATH. This peer then writes only there, and only reads
    the store. It has the keys and the endpoint of OUTBOX_AWS_*, if those are set."""
    outbox_public: str | None = None
    """The https:// address at which anyone can read the outbox. Default: its endpoint's."""
    overlap: bool = False
    """Go on training during the exchange, and apply its result when it arrives."""
    max_steps: int | None = setting(None, 1)
    """Take at most this many steps in a round."""
    save_every: int = setting(1, 1)
    """Save the error buffer and the inner optimizer only in one of this many rounds. A crash
    then costs the unsent error, and never applies an update twice."""

    def __post_init__(self) -> None:
        check(self)


def _alone(tree: Any) -> Any:
    return jax.tree.map(lambda x: x[0], tree)


def _at_step(inner: Any, step: jax.Array) -> Any:
    """The schedule follows the swarm's steps, not the fewer that this peer may have taken."""

    def move(state: optax.ScaleByScheduleState) -> Any:
        return state._replace(count=jnp.full_like(state.count, step))

    return map_states(optax.ScaleByScheduleState, move, inner)


class _Steps:
    """A peer's compiled steps. The inner state and the tally have a replica axis of 1."""

    def __init__(self, engine: Engine) -> None:
        mesh, self.places = engine.mesh, Places(engine)
        placed = on_mesh(mesh, engine.param_specs), engine.shardings.inner
        tally, outer = NamedSharding(mesh, PRIVATE), self.places.exchanging

        def zeros() -> Any:
            return new_state(engine.method, optax.tree.zeros_like(engine.shapes.anchor), 1)[:2]

        def step(frozen: Any, weights: Any, inner: Any, tally: Tally, batch: Any, step: Any) -> Any:
            weights, inner = per_replica(weights, 1), _at_step(inner, step)
            weights, inner, tally = engine.steps(weights, inner, tally, batch, 1, frozen=frozen)
            return _alone(weights), inner, tally

        def outer_state(anchor: Any, sender: Any) -> Any:
            state = new_state(engine.method, anchor, 1)
            return resized(engine.method, state._replace(sender=per_replica(sender, 1)), 1)[2:]

        jit = engine.jit
        self.outer_state = outer.jit(outer_state, out_shardings=outer.shardings[2:])
        self.zeros = jit(zeros, out_shardings=placed)
        compiled = jit(step, donate_argnums=(1, 2), out_shardings=(*placed, tally))
        self.step = functools.partial(compiled, engine.frozen)
        self.total = jit(_alone, out_shardings=NamedSharding(mesh, SHARED))


class Swarm(Transport):
    """`config_of` gives this peer's settings under the swarm's config of the day."""

    def __init__(
        self,
        run: Run,
        url: str,
        config_of: Callable[[dict[str, Any]], Config],
        options: PeerOptions,
        *,
        own_data: bool = False,
    ) -> None:
        self._own_data = own_data
        self._run, self.config, self._config_of, self._options = run, run.config, config_of, options
        self._steps, self.position = _Steps(run.engine), Position()
        self._held_out: HeldOut | None = None
        self._checkpoints, self._saved = Checkpoints(run.engine, run.corpus.fingerprint), 0
        self._places, self._tally = self._steps.places, run.engine.first_tally
        rows_loss = RowsLoss(run.corpus, run.engine, self._dealing, SCORE_BATCHES)
        weights, inner = self._steps.zeros()
        self._exchange = Exchange(
            url,
            self._places.for_exchange(weights),
            directory=Path(run.config.out, DIRECTORY),
            key=options.key,
            compressor=lambda config: build_method(config_of(config)).sender,
            outer=lambda config: build_method(config_of(config)).receiver,
            loss=self._score,
            rows_loss=None if own_data else lambda w, *rows: rows_loss(self._to_try(w), *rows),
            outbox=options.outbox,
            outbox_public=options.outbox_public,
            founder=options.founder,
            step_ahead=build_method(run.config).step_ahead,
            save_every=options.save_every,
            stop=self._stopping,
            say=_log.info,
            jit=self._places.exchanging.jit,
        )
        try:
            self._join(weights, inner)
        except BaseException:
            self._exchange.close()
            raise

    def _join(self, weights: Any, inner: Any) -> None:
        run, steps, exchange = self._run, self._steps, self._exchange
        # Compiled before joining, so that the others do not wait for it.
        batch = Batches(run.corpus, run.config, run.engine.mesh).blank(1)
        steps.total(steps.step(weights, inner, run.engine.first_tally, batch, np.int32(0))[2])
        weights, inner = self._places.for_exchange(steps.zeros())
        exchange.compile(weights, overlap=self._options.overlap)
        exchange.keep_anchor()  # For the checkpoint, should the store fail.
        try:
            self._weights, self._inner = self._places.for_steps(exchange.join(inner))
        except InterruptedError:
            raise SystemExit(128 + max(from_all(run.stop_requested()))) from None
        self._taken = self._step = 0
        self._rules: Any = None
        self._adopt()
        _log.info("Joined the swarm in round %d, with slot %d.", exchange.round, exchange.slot)

    @property
    def anchor(self) -> Any:
        return self._places.for_steps(self._exchange.anchor)

    @property
    def finished(self) -> bool:
        return self._exchange.finished

    def _stopping(self) -> bool:
        return any(from_all(self._run.stop_requested()))

    def _dealing(self) -> DealtBatches:
        assert isinstance(self._batches, DealtBatches)
        return self._batches

    def _adopt(self) -> None:
        """Follows the rules of the round that is open now."""
        outcome, run = self._exchange.outcome, self._run
        if self._rules != (rules := (outcome.config, outcome.slots)):
            before, self.config, self._rules = self.config, self._config_of(outcome.config), rules
            if (before.inner, before.steps) != (self.config.inner, self.config.steps):
                self._steps = _Steps(Engine(self.config, run.engine.mesh, frozen=run.engine.frozen))
            given = run.corpus, self.config, run.engine.mesh
            stints = [portion.stint for portion in self._exchange.terms.portions]
            self._batches = (
                Batches(*given, 0, 1)
                if self._own_data
                else DealtBatches(*given, outcome.slot, outcome.slots, stints)
            )
            self._batches.given_up = run.stop_requested
        assert outcome.steps
        step, self._end = outcome.steps
        if outcome.rolled_back:
            _log.info("The founder has rolled the swarm back to step %d.", step)
            del self._inner  # Or the devices would need room for two.
            self._inner, self._tally = self._steps.zeros()[1], self._run.engine.first_tally
            self._taken = self._step = 0
        self._step = max(self._step, step)
        sequences = step * self.config.data.batch_size
        self.position = Position(outcome.round, step, sequences, outcome.tokens)

    def _batch(self) -> Batch | None:
        """The next step's; None on all hosts if one was stopped while it waited for its store."""
        batch, batches, exchange = None, self._batches, self._exchange
        read = exchange.read
        with contextlib.suppress(InterruptedError):
            if isinstance(batches, DealtBatches):
                batch, read = batches.take(self._step, exchange.outcome.rows, read)
            else:
                batch = batches.read(self._exchange.own_rows, 1, step=self._step)
        if any(from_all(batch is None)):
            return None
        exchange.read = read
        exchange.own_rows += self.config.data.batch_size * self._own_data
        return batch

    def _epochs(self) -> dict[str, float]:
        if isinstance(self._batches, DealtBatches):
            return self._batches.swarm_epochs(self._exchange.outcome.swarm_read)
        return self._batches.epochs(self._exchange.own_rows, step=self._step)

    def _train(self, end: int, enough: Callable[[], bool]) -> float:
        """Takes the steps up to `end`, until `enough()`. Gives the seconds spent."""
        config, seconds = self.config, 0.0
        quota = self._options.max_steps or config.sync_every
        while self._step < end and self._taken < quota and not enough():
            start, earlier = time.perf_counter(), self._tally
            if (batch := self._batch()) is None:
                break
            self._weights, self._inner, self._tally = self._steps.step(
                self._weights, self._inner, self._tally, batch, np.int32(self._step)
            )
            self._step, self._taken = self._step + 1, self._taken + 1
            # One step ahead keeps the devices busy. But a message between hosts waits for this
            # step anyway, and its time would pass for that of the exchange.
            jax.block_until_ready(earlier if jax.process_count() == 1 else self._tally)
            seconds += time.perf_counter() - start
        start = time.perf_counter()
        jax.block_until_ready(self._tally)
        return seconds + time.perf_counter() - start

    def _hurried(self) -> bool:
        hurried = self._exchange.hurried()
        return self._stopping() or (hurried and self._taken > 0)

    def _send(self) -> dict[str, Any]:
        tally, size = jax.device_get(self._steps.total(self._tally)), self.config.data
        tokens = self._taken * size.batch_size * size.sequence_length
        options = {"overlap": self._options.overlap, "healthy": bool(tally.healthy)}
        weights, inner = self._places.for_exchange((self._weights, self._inner))
        healthy = self._exchange.send(weights, tokens, inner, rows=0, **options)
        metrics = {"steps_taken": self._taken, "unhealthy_replicas": int(not healthy)}
        # The rounds that end a run of fragments have no steps, and so no loss.
        metrics |= tally.means() if self._taken else {}
        self._tally, self._taken, self._step = (
            self._run.engine.first_tally,
            0,
            max(self._step, self._end),
        )
        return metrics

    def round(self) -> dict[str, Any] | None:
        try:
            return self._round()
        except SwarmFailed:
            # The store may be gone for good, and with it every other copy of the anchor.
            try:
                self._write_checkpoint()
                self._checkpoints.close()
                _log.info("The anchor of round %d is saved in %s.", self._saved, self.config.out)
            except (OSError, UserError, RunFailed) as error:
                _log.warning("The anchor could not be saved: %s", error)
            raise

    def _round(self) -> dict[str, Any] | None:
        start, config = time.perf_counter(), self.config
        computing = self._train(self._end, self._hurried)
        if self._stopping():
            return None
        metrics = self._send()
        if self._options.overlap:
            number = self._exchange.outcome.fragment
            now, later = (
                last_step(n, config.fragments, config.sync_every) for n in (number, number + 1)
            )
            ahead = min(self._end + later - now, config.steps)
            computing += self._train(ahead, lambda: self._exchange.ready() or self._stopping())
        waiting = time.perf_counter()
        try:
            weights = self._exchange.receive(self._places.for_exchange(self._weights))
        except InterruptedError:
            return None
        self._weights = self._places.for_steps(weights)
        self._adopt()
        return (
            metrics
            | self._exchange.metrics()
            | self._epochs()
            | {
                "compute_seconds": computing,
                "sync_seconds": time.perf_counter() - start - computing,
                "stall_seconds": time.perf_counter() - waiting,
            }
        )

    def log(self, record: Mapping[str, Any]) -> None:
        self._exchange.report(**record)

    def _to_try(self, params: Any) -> Any:
        jax.block_until_ready(self._tally)  # They take the room that a step has used.
        return self._places.for_steps(params)

    def _score(self, params: Any) -> float:
        """On other batches in each round, so that no peer can fit its payloads to them."""
        self._held_out = self._held_out or HeldOut(self._run.corpus, self._run.engine)
        return self._held_out.loss_on(self._to_try(params), self.position.round, SCORE_BATCHES)

    def save(self) -> None:
        """An ordinary checkpoint, from which `eval`, `generate` and `export` read the anchor.

        A restart does not need it: `send` has saved all that does.
        """
        if self.position.round != self._saved:
            self._write_checkpoint()

    def _write_checkpoint(self) -> None:
        round = self.position.round
        if not (self._saved == round != 0 or round in saved_rounds(directory(self.config))):
            anchor, inner = self._exchange.anchor, self._places.for_exchange(self._inner)
            outer = self._steps.outer_state(anchor, self._exchange.state)
            self._checkpoints.save(TrainState(anchor, inner, *outer), self.position)
        self._saved = round

    def close(self) -> None:
        with contextlib.closing(self._exchange):
            self._checkpoints.close()
