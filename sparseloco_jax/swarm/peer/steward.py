"""One host's share of a peer's own payload: encoding it, and saving it before any of it is sent."""

import queue
import threading
from collections.abc import Sequence
from typing import Any

import numpy as np

from sparseloco_jax.swarm.protocol import records
from sparseloco_jax.swarm.protocol.verdicts import Pending
from sparseloco_jax.swarm.state.anchor import Anchor
from sparseloco_jax.swarm.state.journal import Journal
from sparseloco_jax.swarm.state.sharded import ShardedAnchor
from sparseloco_jax.swarm.store.clock import Clock
from sparseloco_jax.swarm.store.crew import Crew
from sparseloco_jax.swarm.store.depot import Depot


class Steward:
    def __init__(self, anchor: Anchor | ShardedAnchor, journal: Journal, depot: Depot) -> None:
        self.anchor, self.journal, self.depot = anchor, journal, depot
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
        held = self.anchor.payload_duties.held
        Clock().parallel(lambda n: self.anchor.measure(n, parts[n]), held)

    def encode(self) -> dict[int, tuple[str, int]]:
        """The hash and size of each of this host's parts."""
        self.check(parts := self.anchor.dumps(self._staged.get()))
        self.depot.own = parts
        return {
            n: (records.sha256(parts[n]), len(parts[n])) for n in self.anchor.payload_duties.held
        }

    def prepare(self, facts: Pending) -> None:
        private, self._private = self._private, None
        self.journal.prepare(facts._replace(parts=self.depot.own), private)

    def finish(self, saved: bool) -> None:
        if saved:
            self.journal.commit()
        self._private = None
        self.idle.set()

    def save(self, crew: Crew, facts: Pending) -> Pending:
        """On the first host, for all. No host lets go of its older journal until all have this."""
        saved = False
        try:
            parts = {n: part for answer in crew.call(self.encode) for n, part in answer.items()}
            hashes, sizes = zip(*(parts[n] for n in range(len(parts))), strict=True)
            if self.anchor.in_place:
                facts = facts._replace(hashes=hashes, size=sum(sizes))
            crew.call(self.prepare, facts)
            saved = True
        finally:
            crew.call(self.finish, saved)
        return facts._replace(parts=self.depot.own)
