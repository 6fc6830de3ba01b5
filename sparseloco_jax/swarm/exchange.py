"""The one peer, as a training loop sees it on each of its hosts. The trainer's is such a loop."""

import contextlib
import functools
import json
import logging
import math
import threading
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from sparseloco_jax import hosts
from sparseloco_jax.errors import UserError
from sparseloco_jax.swarm import journal, key_files, opening
from sparseloco_jax.swarm.anchor import measuring, programs, weights
from sparseloco_jax.swarm.anchor.anchor import Anchor, Chain, method_of
from sparseloco_jax.swarm.anchor.cells import Spread
from sparseloco_jax.swarm.opening import Location
from sparseloco_jax.swarm.protocol import dealing, keys
from sparseloco_jax.swarm.protocol.records import Span
from sparseloco_jax.swarm.protocol.round import Outcome
from sparseloco_jax.swarm.protocol.rules import NEVER, outer_setting
from sparseloco_jax.swarm.protocol.verdicts import Pending
from sparseloco_jax.swarm.store.calls import AllHosts
from sparseloco_jax.swarm.store.outbox import attach
from sparseloco_jax.swarm.store.parts import Parts
from sparseloco_jax.swarm.worker import Saver, Worker
from sparseloco_jax.transforms import arguments

_SAVING = 600
"""Seconds for which a host that is closing waits for the first to have its payload saved."""
_BEAT = 0.25
"""Seconds between the first host's signs of life, which keep collectives from timing out."""
_log = logging.getLogger(__name__)


class SwarmFailed(UserError):
    """What the first host met in the store, raised on all of the peer's hosts at once."""


def _is_key(x: Any) -> bool:
    return isinstance(x, jax.Array) and jnp.issubdtype(x.dtype, jax.dtypes.prng_key)


def _savable(tree: Any) -> Any:
    """As arrays. Typed random keys have no bytes of their own, so they go as their data."""
    return jax.tree.map(lambda x: jax.random.key_data(x) if _is_key(x) else jnp.asarray(x), tree)


def _restored(like: Any, saved: jax.Array) -> jax.Array:
    if not _is_key(like):
        return saved
    return jax.random.wrap_key_data(saved, impl=jax.random.key_impl(like))


def _layout(tree: Any) -> list[Any]:
    return [(x.shape, x.dtype) for x in jax.tree.leaves(tree)]


def _on_a_part(
    loss: Callable[[Any, int], float], params: Any, rows: list[list[Span]], _: int
) -> float:
    return loss(params, rows[0][0][0])


def _expect(condition: object, fix: str) -> None:
    if not condition:
        raise RuntimeError(fix)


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
      store: s3://BUCKET/PATH, gs://…, az://… or a directory; with an outbox, also https://….
      params: gives the shapes, dtypes and shardings of the parameters.
      directory: where this peer keeps what it needs after a restart.
      key: this peer's key file; ~/.config/sparseloco/key.pem by default. Made if it is missing.
      compressor: from a pseudo-gradient to payloads; SparseLoCo's by default.
      outer: from the average, at the length of the swarm's stride if it has one, to the anchor's
        update; by default `optax.sgd(1.0)`, which a stride warms up. Either chain may be given as a
        function of `config`, and then follows amendments.
      loss: from float32 parameters to the loss on held-out data. A peer that seals then scores.
      part_loss: from those and a value of `part` to the loss on that part's data. A peer that
        seals then also checks who has trained on theirs.
      rows_loss: in its place, where a round has many rows. It is given the spans of a peer's rows
        in each corpus, and a seed with which to pick some.
      outbox: a bucket of this peer's own. It then writes only there, and only reads the store.
      outbox_public: the address at which anyone can read that, if it is not the usual one.
      founder: the public key that must have signed the run.
      step_ahead: the share of its error buffer by which this peer starts ahead of the anchor.
        With the default compressor, the default is the founder's, which a stride brings; else 0.
      save_every: save the error buffer and `keep` only at every so many sends. A restart after
        one of the others then begins with an empty buffer. No update is ever applied twice.
      stop: is asked while `join` and `receive` wait. If it says so, they raise InterruptedError.
      say: is given this peer's messages, which are otherwise logged as warnings.
      jit: compiles this peer's programs.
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
        part_loss: Callable[[Any, int], float] | None = None,
        rows_loss: Callable[[Any, list[list[Span]], int], float] | None = None,
        outbox: Location | None = None,
        outbox_public: str | None = None,
        founder: str | None = None,
        step_ahead: float | None = None,
        save_every: int = 1,
        stop: Callable[[], bool] = bool,
        say: Callable[[str], None] = _log.warning,
        jit: Callable[..., Any] = jax.jit,
    ) -> None:
        arguments.check_share("step_ahead", step_ahead or 0)
        arguments.check_integer("save_every", save_every, 1)
        if outbox_public and not outbox:
            raise UserError("--outbox-public is where others read --outbox. Give that too.")
        if (part_loss or rows_loss) and not loss:
            raise UserError("Work is checked against held-out data. Pass `loss` too.")
        self._rows_loss = rows_loss or (part_loss and functools.partial(_on_a_part, part_loss))
        self._url, directory = str(store), Path(directory).expanduser()
        self._loss, self._stop, self._save_every = loss, stop, save_every
        self._like, self._key, first = weights.shapes(params), None, hosts.is_first()
        # Only the first host decides and writes, so a peer's hosts cannot come to two verdicts.
        with hosts.together():
            founder = founder and keys.parse_public(founder)
            self._store = opening.open_store(
                store, founder, writes=first and not outbox, patience=math.inf, say=say
            )
            opening.require_upgraded(self._store, self._url)
            self.terms = terms = self._store.log.terms
            rules = self._store.log.history.period(NEVER).settings
            if first:
                key_files.check_pin(directory, self._store.log, self._url, founder)
                if rules.score and loss is None and not outbox:
                    raise UserError("This swarm scores payloads. Pass `loss`, over held-out data.")
                self._key = key_files.load(key, make=True)
        public, salt = hosts.from_first([self._key and self._key.public, measuring.SALT])
        if step_ahead is None:
            step_ahead = 0.0 if compressor else outer_setting(terms.config, "step_ahead")
        fixed = {"over": terms.over, "fragments": terms.fragments, "step_ahead": step_ahead}
        methods, self._hosts = method_of(compressor, outer, **fixed), AllHosts.of_the_job()
        if host := jax.process_index():  # Hosts may share a disk.
            directory = directory / f"host-{host}"
        with hosts.together():
            self._outbox = outbox and attach(
                self._store, str(outbox), outbox_public, public, probe=first
            )
            spread = Spread.of(self._like, sends=first)
            anchor = Anchor(params, methods, terms.config, spread, terms.cells, directory, salt)
            self._weights = weights.Weights(anchor, self._like)
            self._compiled = functools.lru_cache(2)(
                lambda config: programs.Programs(methods(json.loads(config)), self._like, jit)
            )
            self._programs = self._compiled(json.dumps(terms.config))
            self._journal = journal.Journal(directory, terms.id, public)
            if self._key:
                key_files.pin(directory, self._store.log, self._url, founder)
            parts = Parts(self._store, anchor, self._journal.spool, 2 * rules.snapshot_every)
            self._saver = Saver(anchor, self._journal, parts)
        self._worker: Worker | None = None
        self._server: threading.Thread | None = None
        self._outcome: Outcome | None = None
        self._decided: dict[str, Any] | None = None
        self._kept: list[Any] | None = None
        self._began, self._sends, self._sent = time.monotonic(), 0, None
        self._in_flight = self._hurried = self._closed = self._spoilt = self._pins = False
        self._tokens = np.zeros(terms.fragments, np.int64)
        """Since each fragment's last sync; -1 once a step was not finite."""
        self.state: Any = None
        """The compressor's, which holds the error buffer."""
        self.read = self._offered = np.zeros(len(terms.portions), np.int64)
        """For each corpus, how many of `outcome.rows` have been read."""
        self.own_rows = 0

    def compile(self, params: Any, *, overlap: bool = True) -> None:
        """Before `join`, so that the other peers do not wait for it in the first round."""
        for number in range(self.fragments):
            anchor, state = self._weights.zeros(number), self._programs.fresh()
            self._programs.length(number, anchor, params, state)
            _, state, _ = self._programs.propose(number, anchor, params, state, True)
            sent = self._programs.copy(number, params) if overlap else None
            self._programs.restart(number, anchor, state, params, sent)

    def _private(self, state: Any, keep: Any, params: Any) -> list[Any]:
        """What goes into the journal. With fragments a round starts from the weights too."""
        return [state, keep, *([params, self._tokens.view(np.int32)] if self.fragments > 1 else [])]

    def join(self, keep: Any = None) -> tuple[Any, Any]:
        """Waits for admission and catches up. Returns the parameters to train from, and `keep`.

        After a restart, that is the `keep` of the last `send`, which must have the same shapes.
        """
        _expect(self._kept is None, "Call join only once.")
        self._kept, kept, resumed = _layout(savable := _savable(keep)), keep, None
        like = weights.shapes(self._private(self._programs.fresh(), savable, self._like))
        self._journal.recover(hosts.from_all)
        opening.upgrade_journal(self._journal, self._store.log, self._saver.anchor, like)
        saved = self._journal.restore(like)
        if saved and saved.private:
            kept = jax.tree.map(_restored, keep, saved.private[1])
            if not saved.outdated:  # Or some of what the buffer holds has been sent since.
                self.state, _, *more = saved.private
                if more:
                    resumed, self._tokens = more[0], np.array(more[1]).view(np.int64)
        self._saver.parts.own, pending = (saved.parts, saved.pending) if saved else ((), None)
        del saved
        if self.state is None:
            self.state = self._programs.fresh()
        with hosts.together():
            self._start(pending)
        self._in_flight = True
        params = self.receive(resumed)
        self.own_rows = self.outcome.own_rows
        return params, keep if self.rolled_back else kept

    def _start(self, pending: Pending | None) -> None:
        if self._key:
            has = {"scores": bool(self._loss), "checks": bool(self._rows_loss)}
            worker = Worker(
                self._saver, self._hosts, self._key, self._url, outbox=self._outbox, **has
            )
            worker.resumed, self._worker = pending, worker
            worker.start()
        else:
            served = self._saver, self._saver.parts
            self._server = threading.Thread(target=self._hosts.serve, args=served, daemon=True)
            self._server.start()

    def send(
        self,
        params: Any,
        tokens: int,
        keep: Any = None,
        *,
        overlap: bool = True,
        healthy: bool = True,
        rows: int = 1,
    ) -> bool:
        """Offers this round's progress, weighted by the `tokens` since the last `send`.

        The upload is in the background. `keep`, such as the inner optimizer's state, is saved with
        the error buffer beforehand. Without `overlap`, `params` must not change until `receive`,
        which saves a copy of them. `rows` is how many values of `part` were trained on.

        Unless `healthy`, or if `params` are not finite, the payload is empty, and this gives False.
        """
        arguments.check_integer("tokens", tokens, 0, 2**52)
        _expect(not self.finished, "The swarm has finished its last round.")
        _expect(not self._in_flight, "Call receive before the next send.")
        keep, number = _savable(keep), self.outcome.fragment
        _expect(_layout(keep) == self._kept, "`keep` must be shaped like the one given to join.")
        self._tokens = np.where((self._tokens >= 0) & healthy, self._tokens + int(tokens), -1)
        tokens, self._tokens[number] = int(self._tokens[number]), 0
        self.read = self._offered = self.read + rows
        if self._pins:
            self._anchor.pin()
        self._weights.trim()
        given = number, self._anchor.of(number), params, self.state
        length = self._programs.length(*given)
        payloads, self.state, finite = self._programs.propose(*given, tokens >= 0)
        del given
        healthy = bool(finite)  # Waits, so that the copy does not come on top of the temporaries.
        self._spoilt = tokens >= 0 and not healthy  # Then the weights themselves are not finite.
        if self._spoilt:
            self._store.say(f"Round {self.round}: the weights are not finite, so nothing is sent.")
        self._weights.trim()
        self._sent = self._programs.copy(number, params) if overlap else None
        saves, self._sends = self._sends % self._save_every == 0, self._sends + 1
        private = journal.on_host(self._private(self.state, keep, params)) if saves else None
        self._saver.stage(self._saver.anchor.collect(payloads), private)
        began, self._began = self._began, time.monotonic()
        self._in_flight, self._hurried = True, False
        if self._worker:
            # With no tokens a payload has no weight, even one that a sender's momentum has filled.
            pending = Pending(self.round, tokens * healthy, read=self.read.tolist(), length=length)
            spent = int(1000 * (self._began - began))
            self._worker.submit(pending._replace(training_ms=spent, own_rows=self.own_rows))
        return healthy

    def _poll(self, timeout: float = 0) -> bool:
        """Whether the round is decided. It also computes the scores that are asked for."""
        while self._decided is None:
            event = hosts.from_first(self._worker and self._worker.next_event(timeout))
            if event["kind"] == "failed":
                raise SwarmFailed(event["message"])
            if event["kind"] == "beat":
                self._hurried = event["hurried"] and not self._in_flight
                return False
            if event["kind"] == "decided":
                self._decided = event | {"anchor": self._weights.anchor()}
            elif self._loss:
                of: Any = self._rows_loss if event["data"] else self._loss
                loss, timeout = float(of(self._weights.trial(), *event["data"])), _BEAT
                if self._worker:
                    self._worker.losses.put(loss)
        return True

    def ready(self) -> bool:
        """Whether `receive` would return at once."""
        return self._poll()

    def hurried(self) -> bool:
        """Whether the others are waiting. If so, stop the inner steps early, and `send`."""
        self._poll()
        return self._hurried

    def receive(self, params: Any) -> Any:
        """Waits for the round's end. Returns the new start plus any progress since `send`."""
        _expect(self._in_flight, "Call send before receive.")
        started = time.monotonic()
        while not self._poll(_BEAT):
            if self._stop():
                raise InterruptedError
        event, self._decided, self._in_flight = self._decided or {}, None, False
        self._began += time.monotonic() - started
        self._outcome = outcome = Outcome(*event["outcome"])
        self._anchor: weights.AnchorView = event["anchor"]
        self._figures, sent, self._sent = event["figures"], self._sent, None
        self._programs = run = self._compiled(json.dumps(outcome.config))
        ahead = (self.read - self._offered) * (not outcome.rolled_back)
        self.read = ahead + np.array(outcome.read, np.int64)
        if outcome.rolled_back:  # Or what led to the rollback would return.
            self.state, params, self._sends = run.fresh(), None, 0
        elif outcome.refund is not None:  # First, since the start follows from the buffer.
            config, number, share = outcome.refund
            parts = self._saver.parts
            kept = (parts.recalled.__getitem__, share) if outcome.thinned else None
            refund = self._weights.decoded(parts.own, config, number, kept)
            self.state, parts.recalled = (
                run.refund(number, self.state, refund, 1 if kept else share),
                {},
            )
        if params is None or outcome.sent_in is None or self._spoilt:
            self._tokens[:] = 0
            del sent
            start = self._anchor.of(0) if self.fragments == 1 else self._anchor.whole
            return run.start(start, self.state)

        # Its own fragment keeps what was learnt meanwhile. Those of missed rounds start anew.
        for round in range(outcome.sent_in, outcome.round)[: self.fragments] or [outcome.sent_in]:
            number, own = round % self.fragments, round == outcome.sent_in
            start = self._anchor.of(number)
            params = run.restart(number, start, self.state, params, sent if own else None)
            self._tokens[number] *= own
        return params

    def metrics(self) -> dict[str, Any]:
        """The figures of the last exchange, under the names that `train` gives them."""
        outcome, figures = self.outcome, self._figures | programs.error_norm(self.state)
        return {name: value for name, value in figures.items() if value is not None} | {
            "bytes_sent": outcome.bytes_sent,
            "contributors": outcome.contributors,
            "payload_used": outcome.used,
            "checksum": outcome.checksum,
        }

    def report(self, **figures: float) -> None:
        """Tells those who watch the swarm this peer's figures, such as `train_loss` and `val_loss`.

        Call it after `receive`, once in a round. The names are those of the trainer's metrics.
        """
        if self._worker:
            self._worker.report(self.round, figures)

    @property
    def outcome(self) -> Outcome:
        """Where the last `join` or `receive` left this peer. What follows is read from it."""
        _expect(self._outcome, "Call join first.")
        assert self._outcome
        return self._outcome

    def keep_anchor(self) -> None:
        """From now on, `anchor` is that of `round` even during an exchange. That costs a copy."""
        self._pins = True

    @property
    def anchor(self) -> Any:
        """The float32 weights that all peers share: what to evaluate and export.

        They are updated in place until they are first read. If that read comes between `send` and
        `receive`, it waits for the round's end, and gives the new ones. If the exchange has failed
        or is closed, it gives the last that it reached.
        """
        _expect(self._outcome, "Call join first.")
        self.keep_anchor()
        if self._anchor.pinned or not self._in_flight:
            return self._anchor.whole
        with contextlib.suppress(SwarmFailed):  # It is left for `receive`, as the outcome is.
            while not (self._closed or self._poll(_BEAT)):
                pass
        if self._decided:
            return self._decided["anchor"].whole
        if hosts.from_first(self._worker and self._worker.round.torn):
            raise SwarmFailed("This peer stopped halfway through a change of its anchor.")
        return self._weights.anchor().whole

    @property
    def round(self) -> int:
        """The round to train for. It jumps when this peer has missed some."""
        return self.outcome.round

    @property
    def fragments(self) -> int:
        """Into how many the founder has cut the model. Each `send` offers the next of them."""
        return self.terms.fragments

    @property
    def config(self) -> dict[str, Any]:
        """What the founder gave to `create`, as amended up to this round."""
        return self.outcome.config

    @property
    def rolled_back(self) -> bool:
        """Whether the last `receive` or `join` met a rollback. If so, renew the inner optimizer."""
        return self.outcome.rolled_back

    @property
    def part(self) -> int:
        """The part of the data to train on until the next `send`, which is one round's worth.

        The swarm hands out 0, 1, 2 and so on, each once, to whichever peers it has. So with N
        parts, read `part % N`: all are then read before any is repeated.
        """
        rows: Sequence[Sequence[int]] = self.outcome.rows[0]
        return dealing.cut(rows, int(self.read[0]), 1)[0][0]

    @property
    def slot(self) -> int:
        """This peer's number, from 0 to `slots` − 1. No other peer has it."""
        return self.outcome.slot

    @property
    def slots(self) -> int:
        return self.outcome.slots

    @property
    def checksum(self) -> str:
        """Names the anchor and the outer state. It is equal on all peers in the same round."""
        return self.outcome.checksum

    @property
    def finished(self) -> bool:
        return self.outcome.finished

    def close(self) -> None:
        """Leaves the swarm. A payload in flight is settled at the next `join`."""
        self._closed = True
        if self._worker:
            self._worker.stop()
        elif self._server:
            self._saver.idle.wait(_SAVING)
            self._store.clock.stop.set()
            self._hosts.dismiss()
            self._server.join(5)
        self._journal.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
