"""The thread that talks to the store, so that training need not."""

import queue
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from sparseloco_jax.errors import UserError
from sparseloco_jax.swarm.peer.rounds import Peer
from sparseloco_jax.swarm.peer.steward import Steward
from sparseloco_jax.swarm.protocol import dealing, records
from sparseloco_jax.swarm.protocol.keys import Key
from sparseloco_jax.swarm.protocol.shared_state import ONE
from sparseloco_jax.swarm.protocol.verdicts import Pending
from sparseloco_jax.swarm.store import reports
from sparseloco_jax.swarm.store.charter import Charter
from sparseloco_jax.swarm.store.clock import Stopped
from sparseloco_jax.swarm.store.crew import Crew
from sparseloco_jax.swarm.store.depots import Depots

Event = dict[str, Any]
"""Something for the training threads of all hosts to do. "kind" is "decided" or "score"."""


class Worker(threading.Thread):
    def __init__(
        self, charter: Charter, key: Key, steward: Steward, crew: Crew, where: str, scores: bool
    ) -> None:
        depots = Depots(steward.depot, crew)
        depots.loss = self._loss if scores else None
        self._peer = Peer(charter, key, depots)
        super().__init__(name="swarm", daemon=True)
        self._charter, self._public, self._steward, self._crew = charter, key.public, steward, crew
        self._clock, self._where = charter.store.clock, where
        self.resumed: Pending | None = None
        self.jobs: queue.SimpleQueue[Pending | None] = queue.SimpleQueue()
        self.losses: queue.SimpleQueue[float | None] = queue.SimpleQueue()
        self.events: queue.SimpleQueue[Event | BaseException] = queue.SimpleQueue()
        self.hurried, self._key, self._reporting = False, key, threading.Lock()
        self._seconds = self._submitted = 0.0
        self._wait_until_saved: Callable[[], None] = lambda: None

    @property
    def torn(self) -> bool:
        """Whether the anchor is partly of one round and partly of another."""
        return self._peer.ledger.depots.torn

    def submit(self, tokens: int, training_ms: int, read: Sequence[int], own_rows: int) -> None:
        """The payload that the hosts have staged."""
        self._submitted, round = self._clock.now(), self._peer.ledger.agreement.round
        facts = Pending(round, tokens, (), training_ms, int(1000 * self._seconds))
        facts = facts._replace(read=read, own_rows=own_rows)
        # In a thread of its own, as this one may be waiting for a store that is down.
        self._wait_until_saved = self._clock.background(lambda: self._save(facts))

    def _save(self, facts: Pending) -> None:
        try:
            self.jobs.put(self._steward.save(self._crew, facts))
        except records.Invalid as error:
            # Saving it would make every restart send it again, and a quorum might wait for ever.
            self.events.put(UserError(f"This peer has diverged: its payload is {error}."))
        except Exception as error:
            self.events.put(error)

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
        if self._clock.stopped():
            return
        self._wait_until_saved()
        self._reporting.acquire(timeout=5)
        self._clock.stop.set()
        self.jobs.put(None)
        self.losses.put(None)
        self._crew.dismiss()
        self.join(5)

    def run(self) -> None:
        try:
            self._rounds()
        except Stopped:
            pass
        except BaseException as error:
            self.events.put(error)

    def _rounds(self) -> None:
        peer, pending = self._peer, self.resumed
        peer.join(self._where)
        started = self._clock.now()
        while True:
            applied = peer.exchange(pending) if pending else None
            if peer.ledger.finished:
                peer.begin()
                peer.ledger.wait_for_snapshot()
            self._seconds, self.hurried = self._clock.now() - started, False
            self.events.put(self._decided(pending, applied, self._seconds))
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

    def _decided(self, pending: Pending | None, applied: int | None, seconds: float) -> Event:
        ledger, refund = self._peer.ledger, None
        agreement, rules = ledger.agreement, ledger.rules
        turns = agreement.turns.values()
        rolled_back = bool(pending and rules.rolled_back > pending.round)
        if pending and applied != ONE and not rolled_back:
            then = ledger.rules_of(pending.round)
            refund = then.config, then.fragment, 1 - (applied or 0) / ONE
        slot, deals = (
            self._charter.members.table[self._public].slot,
            dealing.deals(rules, agreement),
        )
        waits = applied is None and not rolled_back and deals and dealing.reserved(deals[0], slot)
        return {
            "kind": "decided",
            "round": ledger.agreement.round,
            "sent_in": pending and pending.round,
            "rolled_back": rolled_back,
            "fragment": rules.fragment,
            "steps": rules.steps,
            "config": rules.config,
            "finished": ledger.finished,
            "tokens": ledger.agreement.tokens,
            "slot": slot,
            "slots": rules.settings.slots,
            "rows": [
                dealing.rows_of(deal, portion, slot, rules.settings.slots)
                for deal, portion in zip(deals, rules.portions, strict=True)
            ],
            "read": pending.read if pending and waits else [0] * len(deals),
            "own_rows": pending.own_rows if pending else 0,
            "swarm_read": list(map(dealing.rows_read, deals)),
            "checksum": ledger.agreement.state,
            "contributors": sum(t.used and t.round == ledger.agreement.round - 1 for t in turns),
            "used": bool(applied),
            "refund": refund,
            "bytes_sent": pending.bytes_sent if pending else 0,
            "seconds": seconds,
            "overlap": self._steward.anchor.overlap,
        }

    def _loss(self) -> float:
        """Computed by the training thread: all of a peer's hosts must take part, in step."""
        self.events.put({"kind": "score"})
        if (loss := self.losses.get()) is None:
            raise Stopped
        return loss
