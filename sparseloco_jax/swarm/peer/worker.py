"""The thread that talks to the store, so that training need not."""

import queue
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from sparseloco_jax.errors import UserError
from sparseloco_jax.swarm.peer.rounds import Peer
from sparseloco_jax.swarm.protocol import records
from sparseloco_jax.swarm.protocol.keys import Key
from sparseloco_jax.swarm.protocol.verdicts import Pending
from sparseloco_jax.swarm.state import placement
from sparseloco_jax.swarm.state.anchor import Anchor
from sparseloco_jax.swarm.state.journal import Journal
from sparseloco_jax.swarm.store import reports
from sparseloco_jax.swarm.store.charter import Charter
from sparseloco_jax.swarm.store.clock import Stopped


class Job(NamedTuple):
    payloads: Any
    private: Sequence[np.ndarray]
    tokens: int
    training_ms: int


class Event(NamedTuple):
    """Something for the training thread to do."""

    facts: dict[str, Any]
    """For all of the peer's hosts. "kind" is "decided" or "score"."""
    params: Any
    refund: Any = None


class Worker(threading.Thread):
    def __init__(
        self,
        charter: Charter,
        key: Key,
        anchor: Anchor,
        journal: Journal,
        resumed: Pending | None,
        where: str,
    ) -> None:
        self._peer = Peer(charter, key, anchor, journal.spool)
        super().__init__(name="swarm", daemon=True)
        self._charter, self._public, self._anchor = charter, key.public, anchor
        self._journal, self._resumed, self._where = journal, resumed, where
        self._clock = charter.store.clock
        anchor.loss = self._loss
        self.jobs: queue.SimpleQueue[Pending | None] = queue.SimpleQueue()
        self.losses: queue.SimpleQueue[float | None] = queue.SimpleQueue()
        self.events: queue.SimpleQueue[Event | BaseException] = queue.SimpleQueue()
        self.hurried, self._key, self._reporting = False, key, threading.Lock()
        self._seconds = self._submitted = 0.0
        self._wait_until_saved: Callable[[], None] = lambda: None

    def submit(self, job: Job) -> None:
        self._submitted = self._clock.now()
        # In a thread of its own, as this one may be waiting for a store that is down.
        self._wait_until_saved = self._clock.background(lambda: self._save(job))

    def _save(self, job: Job) -> None:
        try:
            parts, round = self._anchor.dumps(job.payloads), self._peer.ledger.agreement.round
            self._check(parts)
            pending = Pending(round, job.tokens, parts, job.training_ms, int(1000 * self._seconds))
            self._journal.write(pending, job.private)
        except records.Invalid as error:
            # Saving it would make every restart send it again, and a quorum might wait for ever.
            self.events.put(UserError(f"This peer has diverged: its payload is {error}."))
        except Exception as error:
            self.events.put(error)
        else:
            self.jobs.put(pending)

    def _check(self, parts: Sequence[bytes]) -> None:
        self._clock.parallel(lambda n: self._anchor.measure(n, parts[n]), range(len(parts)))

    def report(self, round: int, figures: Mapping[str, float]) -> None:
        """In the background. Figures that a store which is down has not taken are given up."""
        if not self._reporting.acquire(blocking=False):
            return

        def post() -> None:
            try:
                reports.post(self._charter, self._key, round, figures)
            except (UserError, Stopped):  # The rounds will meet the same, and say so.
                pass
            finally:
                self._reporting.release()

        self._clock.background(post)

    def stop(self) -> None:
        """Lets a payload reach the journal, but does not wait long for a request in flight."""
        self._wait_until_saved()
        self._reporting.acquire(timeout=5)
        self._clock.stop.set()
        self.jobs.put(None)
        self.losses.put(None)
        self.join(5)

    def run(self) -> None:
        try:
            self._rounds()
        except Stopped:
            pass
        except BaseException as error:
            self.events.put(error)

    def _rounds(self) -> None:
        peer, pending = self._peer, self._resumed
        peer.join(self._where)
        started = self._clock.now()
        while True:
            used = pending is not None and peer.exchange(pending)
            if peer.ledger.finished:
                peer.begin()
                peer.ledger.wait_for_snapshot()
            self._seconds, self.hurried = self._clock.now() - started, False
            self.events.put(self._decided(pending, used, self._seconds))
            if peer.ledger.finished:
                return
            peer.begin()
            pending = self._watch()
            started = self._submitted

    def _watch(self) -> Pending:
        while True:
            try:
                job = self.jobs.get(timeout=self._peer.watch_interval)
            except queue.Empty:
                self.hurried = self.hurried or self._peer.hurried()
            else:
                if job is None:
                    raise Stopped
                return job

    def _decided(self, pending: Pending | None, used: bool, seconds: float) -> Event:
        ledger, params = self._peer.ledger, self._anchor.params
        turns = ledger.agreement.turns.values()
        refund = None
        rules, rolled_back = (
            ledger.rules,
            bool(pending and ledger.rules.rolled_back > pending.round),
        )
        if pending and not (used or rolled_back):
            refund = self._anchor.decode(pending.parts.__getitem__, ledger.rules_of(pending.round))
        facts = {
            "round": ledger.agreement.round,
            "sent_in": pending and pending.round,
            "rolled_back": rolled_back,
            "fragment": rules.fragment,
            "steps": rules.steps,
            "config": rules.config,
            "finished": ledger.finished,
            "tokens": ledger.agreement.tokens,
            "slot": self._charter.members.table[self._public].slot,
            "slots": rules.settings.slots,
            "checksum": records.root(self._anchor.hashes()),
            "device_checksum": placement.checksum(params),
            "contributors": sum(t.used and t.round == ledger.agreement.round - 1 for t in turns),
            "used": used,
            "refunded": refund is not None,
            "bytes_sent": sum(map(len, pending.parts)) if pending else 0,
            "seconds": seconds,
            "overlap": self._anchor.overlap,
        }
        return Event({"kind": "decided", **facts}, params, refund)

    def _loss(self, params: Any) -> float:
        """Computed by the training thread: all of a peer's hosts must take part, in step."""
        self.events.put(Event({"kind": "score"}, params))
        if (loss := self.losses.get()) is None:
            raise Stopped
        return loss
