"""A peer's connection to its swarm, as its training loop sees it on every one of its hosts."""

import contextlib
import dataclasses
import queue
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np

from sparseloco_jax import hosts
from sparseloco_jax.errors import UserError
from sparseloco_jax.swarm.peer import key_files
from sparseloco_jax.swarm.peer.worker import Event, Job, Worker
from sparseloco_jax.swarm.state import placement
from sparseloco_jax.swarm.state.anchor import Anchor, MethodOf
from sparseloco_jax.swarm.state.journal import Journal
from sparseloco_jax.swarm.store.bucket import Bucket
from sparseloco_jax.swarm.store.charter import Charter
from sparseloco_jax.swarm.store.retries import Store
from sparseloco_jax.transforms.method import Method

_NO_LOSS = "This swarm scores payloads. Pass `loss`, over held-out data."
_BEAT = 0.25
"""Seconds between the first host's signs of life, which keep collectives from timing out."""


class SwarmFailed(UserError):
    """What the first host met in the store, raised on all of the peer's hosts at once."""


@dataclasses.dataclass(frozen=True)
class Outcome:
    """Where the swarm stands after a peer has joined, or its payload's round is decided."""

    anchor: Any
    refund: Any
    """The dense float32 tree of a payload that was not used, or None."""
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
    checksum: str
    contributors: int
    used: bool
    bytes_sent: int
    seconds: float
    overlap: float | None


class Connection:
    """Only the first host reads the store, so a peer's hosts cannot come to different verdicts."""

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
        self.in_flight = False

        with hosts.together():
            charter = Charter(Store(Bucket(url), say=say), founder) if hosts.is_first() else None
        terms = charter and charter.terms
        self.config, self._fixed = hosts.from_first(
            terms and (terms.config, {"over": terms.over, "fragments": terms.fragments or 1})
        )
        self._method_of, self._opened = method_of, None
        with hosts.together():
            if charter:
                anchor = Anchor(params, self.method_of, self.config)
                if charter.terms.settings.score and loss is None:
                    raise UserError(_NO_LOSS)
                own = key_files.load(key, make=True)
                self._opened = (
                    charter,
                    own,
                    anchor,
                    Journal(directory, charter.terms.id, own.public),
                )

    def method_of(self, config: dict[str, Any]) -> Method:
        return self._method_of(config)._replace(**self._fixed)

    def join(self, private: Any) -> Any:
        """Starts to follow the swarm; `wait` gives the outcome.

        Returns the private state, laid out as `private`, that went with the last payload, if any.
        """
        like, self._began = placement.shapes(private), time.monotonic()

        def start() -> Any:
            assert self._opened
            charter, key, anchor, journal = self._opened
            pending, saved = journal.read(jax.tree.leaves(like)) or (None, None)
            self._worker = Worker(charter, key, anchor, journal, pending, self._url)
            self._worker.start()
            return saved

        with hosts.together():
            saved = start() if hosts.is_first() else None
        self.in_flight = True
        resumed = hosts.from_first(saved is not None)
        return placement.place(saved, like) if resumed else None

    def send(self, payloads: Any, private: Any, tokens: int) -> None:
        """Saves the two together, and delivers the payloads, in the background."""
        payloads, private = placement.fetch(payloads), placement.fetch(private)
        began, self._began = self._began, time.monotonic()
        self.in_flight, self.hurried = True, False
        if self._worker:
            training_ms = int(1000 * (self._began - began))
            self._worker.submit(Job(payloads, jax.tree.leaves(private), tokens, training_ms))

    def report(self, round: int, figures: Mapping[str, float]) -> None:
        if self._worker:
            self._worker.report(round, figures)

    def poll(self, timeout: float = 0) -> bool:
        """Whether `wait` would return at once.

        It also brings `hurried` up to date, and computes the scores that are asked for.
        """
        while self._outcome is None:
            event = self._next_event(timeout)
            facts = hosts.from_first(event.facts)
            kind = facts.pop("kind")
            if kind == "mistake":
                raise SwarmFailed(facts["message"])
            if kind == "decided":
                self._outcome = self._arrive(event, facts)
            elif kind == "score":
                if self._loss is None:  # An amendment has turned scoring on.
                    raise UserError(_NO_LOSS)
                loss, timeout = float(self._loss(placement.place(event.params, self._like))), _BEAT
                if self._worker:
                    self._worker.losses.put(loss)
            else:
                self.hurried = facts["hurried"] and not self.in_flight
                return False
        return True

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
            return Event({}, None)
        with contextlib.suppress(queue.Empty):
            event = self._worker.events.get(timeout=timeout)
            if isinstance(event, Event):
                return event
            self._worker.events.put(event)  # The thread has ended, so later calls fail alike.
            if isinstance(event, UserError | OSError):
                return Event({"kind": "mistake", "message": str(event)}, None)
            raise event
        return Event({"kind": "beat", "hurried": self._worker.hurried}, None)

    def _arrive(self, event: Event, facts: dict[str, Any]) -> Outcome:
        expected = facts.pop("device_checksum")
        refund = placement.place(event.refund, self._like) if facts.pop("refunded") else None
        for _ in range(2):
            anchor = placement.place(event.params, self._like)
            if placement.checksum(anchor) == expected:
                return Outcome(anchor, refund, **facts)
        raise UserError("The anchor changes on its way to this peer's devices. Check the hardware.")

    def close(self) -> None:
        if self._worker:
            self._worker.stop()
        if self._opened:
            self._opened[-1].close()
