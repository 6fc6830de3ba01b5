"""A peer's work in the background: saving its payload on all hosts, and talking to the store."""

import contextlib
import queue
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from sparseloco_jax.errors import UserError
from sparseloco_jax.swarm.anchor.anchor import Anchor
from sparseloco_jax.swarm.journal import Journal
from sparseloco_jax.swarm.peer import Peer
from sparseloco_jax.swarm.protocol import records
from sparseloco_jax.swarm.protocol.keys import Key
from sparseloco_jax.swarm.protocol.round import Round
from sparseloco_jax.swarm.protocol.verdicts import Pending
from sparseloco_jax.swarm.store import reports
from sparseloco_jax.swarm.store.calls import AllHosts
from sparseloco_jax.swarm.store.clock import Stopped, parallel
from sparseloco_jax.swarm.store.parts import Parts

Event = dict[str, Any]
"""For the training threads of all hosts. Its "kind" is "decided", "score", "failed" or "beat"."""


class Saver:
    """One host's share of a peer's own payload, which is saved before any of it is sent."""

    def __init__(self, anchor: Anchor, journal: Journal, parts: Parts) -> None:
        self.anchor, self.journal, self.parts = anchor, journal, parts
        self._staged: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._private: Sequence[np.ndarray] | None = None
        self.idle = threading.Event()
        self.idle.set()

    def stage(self, payloads: Any, private: Sequence[np.ndarray] | None) -> None:
        """From the training thread. With no `private`, only the send is recorded."""
        self.idle.clear()
        self._private = private
        self._staged.put(payloads)

    def check(self, parts: Sequence[bytes]) -> None:
        parallel(lambda n: self.anchor.measure(n, parts[n]), self.anchor.payload_duties.held)

    def encode(self) -> dict[int, tuple[str, int]]:
        """The hash and size of each of this host's parts."""
        self.check(parts := self.anchor.dumps(self._staged.get()))
        self.parts.own, held = parts, self.anchor.payload_duties.held
        return {n: (records.sha256(parts[n]), len(parts[n])) for n in held}

    def prepare(self, pending: Pending) -> None:
        private, self._private = self._private, None
        self.journal.prepare(pending, self.parts.own, private)

    def finish(self, saved: bool) -> None:
        if saved:
            self.journal.commit()
        self._private = None
        self.idle.set()

    def save(self, hosts: AllHosts, pending: Pending) -> Pending:
        """On the first host, for all. No host lets go of its older journal until all have this."""
        saved = False
        try:
            parts = {n: part for answer in hosts.call(self.encode) for n, part in answer.items()}
            hashes, sizes = zip(*(parts[n] for n in range(len(parts))), strict=True)
            hosts.call(self.prepare, pending := pending._replace(hashes=hashes, size=sum(sizes)))
            saved = True
        finally:
            hosts.call(self.finish, saved)
        return pending


class Worker(threading.Thread):
    """On the first host. It takes a `Round` through the rounds, so that training need not wait."""

    def __init__(
        self, saver: Saver, hosts: AllHosts, key: Key, where: str, **abilities: Any
    ) -> None:
        """The `abilities` are `Round`'s keywords."""
        self._store, self._clock = saver.parts.store, saver.parts.store.clock
        self._peer = Peer(saver.parts, key.public, hosts, self._loss)
        super().__init__(name="swarm", daemon=True)
        self.round = Round(self._store.log, key, **abilities)
        self._saver, self._hosts, self._key, self._where = saver, hosts, key, where
        self.resumed: Pending | None = None
        self.losses: queue.SimpleQueue[float | None] = queue.SimpleQueue()
        self._jobs: queue.SimpleQueue[Pending | None] = queue.SimpleQueue()
        self._events: queue.SimpleQueue[Event | BaseException] = queue.SimpleQueue()
        self._hurried, self._reporting = False, threading.Lock()
        self._seconds = self._submitted = 0.0
        self._received = 0
        self._wait_until_saved: Callable[[], None] = lambda: None

    def run(self) -> None:
        try:
            self._rounds()
        except Stopped:
            pass
        except BaseException as error:
            self._events.put(error)

    def _rounds(self) -> None:
        round, run, pending = self.round, self._peer.run, self.resumed
        run(round.join(self._where))
        started = self._clock.now()
        while True:
            outcome = round.outcome(pending, run(round.exchange(pending)) if pending else None)
            if outcome.finished:
                run(round.begin())
                self._peer.publisher.wait()
            self._seconds, self._hurried = self._clock.now() - started, False
            self._received, self._peer.received = self._peer.received, 0
            figures = {"exchange_seconds": self._seconds, "overlap": self._saver.anchor.overlap}
            figures["bytes_received"] = self._received
            self._events.put({"kind": "decided", "outcome": outcome, "figures": figures})
            if outcome.finished:
                return
            run(round.begin())
            pending, started = self._watch(), self._submitted

    def _watch(self) -> Pending:
        while True:
            try:
                job = self._jobs.get(timeout=self.round.watch_interval(self._clock.now()))
            except queue.Empty:
                self._hurried = self._hurried or self._peer.run(self.round.hurried())
            else:
                if job is None:
                    raise Stopped
                return job

    def _loss(self, *data: Any) -> float:
        """Computed by the training thread: all of a peer's hosts must take part, in step."""
        self._events.put({"kind": "score", "data": data})
        if (loss := self.losses.get()) is None:
            raise Stopped
        return loss

    def next_event(self, timeout: float) -> Event:
        with contextlib.suppress(queue.Empty):
            if isinstance(event := self._events.get(timeout=timeout), dict):
                return event
            self._events.put(event)  # The thread has ended, so later calls fail alike.
            if isinstance(event, UserError | OSError):
                return {"kind": "failed", "message": str(event)}
            raise event
        return {"kind": "beat", "hurried": self._hurried}

    def submit(self, pending: Pending) -> None:
        """The payload that the hosts have staged."""
        self._submitted = self._clock.now()
        pending = pending._replace(exchange_ms=int(1000 * self._seconds), received=self._received)

        def save() -> None:
            try:
                self._jobs.put(self._saver.save(self._hosts, pending))
            except records.Invalid as error:
                # Saving it would make every restart send it again, and a quorum wait for ever.
                self._events.put(UserError(f"This peer has diverged: its payload is {error}."))
            except Exception as error:
                self._events.put(error)

        # In a thread of its own, as this one may be waiting for a store that is down.
        self._wait_until_saved = self._clock.background(save)

    def report(self, round: int, figures: Mapping[str, float]) -> None:
        """In the background. Figures that a store which is down has not taken are given up."""

        def post() -> None:
            try:
                reports.post(self._store, self._key, round, figures)
            except (UserError, Stopped):  # The rounds will meet the same, and say so.
                pass
            finally:
                self._reporting.release()

        if self._reporting.acquire(blocking=False):
            self._clock.background(post)

    def stop(self) -> None:
        """Lets a payload reach the journal, but does not wait long for a request in flight."""
        if self._clock.stopped():
            return
        self._wait_until_saved()
        self._reporting.acquire(timeout=5)
        self._clock.stop.set()
        self._jobs.put(None)
        self.losses.put(None)
        self._hosts.dismiss()
        self.join(5)
