"""A peer's connection to its swarm, as its training loop sees it on every one of its hosts."""

import contextlib
import dataclasses
import queue
import threading
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np

from sparseloco_jax import hosts
from sparseloco_jax.errors import UserError
from sparseloco_jax.swarm.peer import key_files, pins
from sparseloco_jax.swarm.peer.homes import InCells, OnFirstHost, Pieces, Placed
from sparseloco_jax.swarm.peer.steward import Steward
from sparseloco_jax.swarm.peer.worker import Event, Worker
from sparseloco_jax.swarm.protocol.records import Span
from sparseloco_jax.swarm.protocol.rules import NEVER
from sparseloco_jax.swarm.state import aggregate, placement
from sparseloco_jax.swarm.state.anchor import Anchor, MethodOf
from sparseloco_jax.swarm.state.journal import Journal
from sparseloco_jax.swarm.state.sharded import ShardedAnchor
from sparseloco_jax.swarm.state.spread import Spread
from sparseloco_jax.swarm.store.bucket import Bucket
from sparseloco_jax.swarm.store.charter import Charter
from sparseloco_jax.swarm.store.crew import Crew
from sparseloco_jax.swarm.store.depot import Depot
from sparseloco_jax.swarm.store.retries import Store
from sparseloco_jax.transforms.method import Method

_NO_LOSS = "This swarm scores payloads. Pass `loss`, over held-out data."
_SAVING = 600
"""Seconds for which a host that is closing waits for the first to have its payload saved."""
_BEAT = 0.25
"""Seconds between the first host's signs of life, which keep collectives from timing out."""


class SwarmFailed(UserError):
    """What the first host met in the store, raised on all of the peer's hosts at once."""


@dataclasses.dataclass(frozen=True)
class Outcome:
    """Where the swarm stands after a peer has joined, or its payload's round is decided."""

    anchor: Placed | Pieces
    refund: tuple[dict[str, Any], int, float] | None
    """If the payload was not applied in full: its round's config and fragment, and what is left."""
    round: int
    """The open one. `fragment`, `steps` and `config` are its rules."""
    fragment: int
    steps: list[int] | None
    config: dict[str, Any]
    sent_in: int | None
    """The round of this peer's last payload."""
    rolled_back: bool
    """Whether a rollback has come since that payload."""
    finished: bool
    tokens: int
    slot: int
    slots: int
    rows: list[list[Span]]
    """For each corpus, those that this peer is to read."""
    read: list[int]
    """How many of them it had read when it sent its last payload."""
    own_rows: int
    swarm_read: list[int]
    """For each corpus, how many all peers together have read."""
    checksum: str
    contributors: int
    used: bool
    bytes_sent: int
    seconds: float
    overlap: float | None


class Connection:
    """Only the first host decides, so a peer's hosts cannot come to different verdicts."""

    def __init__(
        self,
        url: str,
        key: Path | str | None,
        directory: Path,
        *,
        params: Any,
        method_of: MethodOf,
        loss: Callable[[Any], float] | None,
        founder: str | None = None,
        say: Callable[[str], None],
    ) -> None:
        """`params` gives shapes and shardings. The swarm sets a method's `over` and `fragments`."""
        self._like = jax.tree.map(lambda p: p.update(dtype=np.float32), placement.shapes(params))
        self._loss, self._url = loss, url
        self._outcome: Outcome | None = None
        self._worker: Worker | None = None
        self._began = time.monotonic()
        self.hurried = False
        self.in_flight = self._closed = False

        self._steward: Steward | None = None
        self._server: threading.Thread | None = None

        with hosts.together():
            store = Store(Bucket(url), say=say) if hosts.is_first() else None
            self._charter = charter = store and Charter(store, founder)
            if charter:
                pins.check(directory, charter, url, founder)
            if charter and charter.history.period(NEVER).settings.score and loss is None:
                raise UserError(_NO_LOSS)
            self._key = charter and key_files.load(key, make=True)
        facts = None
        if charter and self._key:
            terms, every = charter.terms, charter.history.period(NEVER).settings.snapshot_every
            fixed = {"over": terms.over, "fragments": terms.fragments or 1}
            owner = terms.id, self._key.public
            stints = [portion.stint for portion in terms.portions or ()]
            facts = terms.config, fixed, stints, bool(terms.layout), owner, every, aggregate.SALT
        self.config, self._fixed, self.stints, sharded, owner, every, salt = hosts.from_first(facts)
        self._method_of = method_of
        self._crew = Crew(hosts.Channel() if sharded and jax.process_count() > 1 else None)
        if host := jax.process_index():  # Hosts may share a disk.
            directory = directory / f"host-{host}"
        self.home: InCells | OnFirstHost
        with hosts.together():
            anchor: Any = None
            if sharded:
                spread = Spread.of(self._like, sends=hosts.is_first())
                anchor = ShardedAnchor(params, self.method_of, self.config, spread, directory, salt)
            elif charter:
                anchor = Anchor(params, self.method_of, self.config)
            self.home = (InCells if sharded else OnFirstHost)(anchor, self._like)
            if anchor:
                self._store = store or Store(Bucket(url), say=say)
                journal = Journal(directory, *owner)
                if charter:
                    pins.hold(directory, charter, url)
                depot = Depot(self._store, anchor, journal.spool, 2 * every)
                self._steward = Steward(anchor, journal, depot)

    def method_of(self, config: dict[str, Any]) -> Method:
        return self._method_of(config)._replace(**self._fixed)

    def join(self, like: Any) -> tuple[Any, bool]:
        """Starts to follow the swarm; `wait` gives the outcome.

        Returns the private state, laid out as `like`, that was last saved, if any; and whether a
        payload has been sent since.
        """
        steward, saved, self._began = self._steward, None, time.monotonic()
        if steward:
            steward.journal.recover(hosts.from_all if self.home.in_pieces else lambda x: [x])
        with hosts.together():
            saved = steward.journal.read(self.home.stored(like)) if steward else None
        found = saved and [saved.pending.content, saved.private is not None, saved.outdated]
        everywhere = hosts.from_all(found)
        if self.home.in_pieces and any(other != found for other in everywhere):
            raise UserError(
                "The journals of this peer's hosts are not of one round. Give each host its own "
                "directory back, or delete all their journal.npz and sent.npz to go on with an "
                "empty error buffer and a fresh inner optimizer."
            )
        _, resumed, outdated = everywhere[0] or (None, False, False)
        private = self.home.place(saved.private if saved else None, like) if resumed else None
        if steward and saved:
            steward.depot.own = saved.pending.parts
        with hosts.together():
            self._start(saved and saved.pending)
        self.in_flight = True
        return private, outdated

    def _start(self, resumed: Any) -> None:
        if (steward := self._steward) and self._charter and self._key:
            scores = self._loss is not None
            worker = Worker(self._charter, self._key, steward, self._crew, self._url, scores)
            worker.resumed, self._worker = resumed, worker
            worker.start()
        elif steward:
            served = steward, steward.depot
            self._server = threading.Thread(target=self._crew.serve, args=served, daemon=True)
            self._server.start()

    def send(
        self, payloads: Any, private: Any, tokens: int, read: list[int], own_rows: int
    ) -> None:
        """Saves the two together, and delivers the payloads, in the background.

        If `private` is None, only the payloads are saved.
        """
        payloads = self.home.collect(payloads)
        arrays = None if private is None else self.home.fetch(private)
        began, self._began = self._began, time.monotonic()
        self.in_flight, self.hurried = True, False
        if self._steward:
            self._steward.stage(payloads, arrays)
        if self._worker:
            self._worker.submit(tokens, int(1000 * (self._began - began)), read, own_rows)

    def refund(self, config: dict[str, Any], fragment: int) -> Any:
        """This peer's last payload, as its home gives it back."""
        return self.home.refund(self._steward.depot.own if self._steward else (), config, fragment)

    def report(self, round: int, figures: Mapping[str, float]) -> None:
        if self._worker:
            self._worker.report(round, figures)

    def poll(self, timeout: float = 0) -> bool:
        """Whether `wait` would return at once.

        It also brings `hurried` up to date, and computes the scores that are asked for.
        """
        while self._outcome is None:
            facts = hosts.from_first(self._next_event(timeout))
            kind = facts.pop("kind")
            if kind == "mistake":
                raise SwarmFailed(facts["message"])
            if kind == "decided":
                self._outcome = Outcome(self.home.anchor(), **facts)
            elif kind == "score":
                assert self._loss
                loss, timeout = float(self._loss(self.home.trial())), _BEAT
                if self._worker:
                    self._worker.losses.put(loss)
            else:
                self.hurried = facts["hurried"] and not self.in_flight
                return False
        return True

    def settled_anchor(self) -> Placed | Pieces:
        """Once the open round writes no more to it: decided, given up or failed.

        An outcome is left for `wait`, and so is a failure.
        """
        with contextlib.suppress(SwarmFailed):
            while not (self._closed or self.poll(_BEAT)):
                pass
        if self._outcome:
            return self._outcome.anchor
        (anchor := self.home.anchor()).pin()
        if hosts.from_first(self._worker and self._worker.torn):
            raise SwarmFailed("This peer stopped halfway through a change of its anchor.")
        return anchor

    def wait(self, stop: Callable[[], bool] = bool) -> Outcome | None:
        """The outcome of `join` or `send`; None if `stop()` turned true first, on all hosts."""
        started = time.monotonic()
        while not self.poll(_BEAT):
            if stop():
                return None
        outcome, self._outcome, self.in_flight = self._outcome, None, False
        self._began += time.monotonic() - started
        return outcome

    def _next_event(self, timeout: float) -> Event:
        if self._worker is None:
            return {}
        with contextlib.suppress(queue.Empty):
            event = self._worker.events.get(timeout=timeout)
            if isinstance(event, dict):
                return event
            self._worker.events.put(event)  # The thread has ended, so later calls fail alike.
            if isinstance(event, UserError | OSError):
                return {"kind": "mistake", "message": str(event)}
            raise event
        return {"kind": "beat", "hurried": self._worker.hurried}

    def close(self) -> None:
        self._closed = True
        if self._worker:
            self._worker.stop()
        elif self._server and self._steward:
            self._steward.idle.wait(_SAVING)
            self._store.clock.stop.set()
            self._crew.dismiss()
            self._server.join(5)
        if self._steward:
            self._steward.journal.close()
