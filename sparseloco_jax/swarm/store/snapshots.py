"""Writing snapshots, keeping them for a joiner, and pruning what they make unnecessary."""

import contextlib
import itertools
import re
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import msgspec

from sparseloco_jax.errors import UserError
from sparseloco_jax.swarm.protocol import evidence, outboxes, records
from sparseloco_jax.swarm.protocol.records import Agreement, Snapshot
from sparseloco_jax.swarm.store.calls import AllHosts
from sparseloco_jax.swarm.store.parts import Parts
from sparseloco_jax.swarm.store.store import Store

LEASE = 8
"""Snapshots for which a lease holds. Counted so, since there is no shared clock."""
_STALLED = 10
"""Seconds without a new part, after which a milestone is taken over if no later round will."""
_WINDOW = 4
"""Rounds over which a peer that is behind compares its pace with the swarm's."""
_PRUNED = re.compile(
    r"rounds/\d+/((present|wanted)/H|tickets/(\d+|H-H(-listed)?)|hint)"
    r"|(rounds/\d+/(payloads|proposals)|parts/\d+)/H-H"
    r"|parts/\d+/average\.\d+-H".replace("H", "[0-9a-f]{64}")
)
_LEASE = re.compile(records.LEASE)


def merged(answers: list[list[str]]) -> list[str]:
    """The hash of each part of the state, from those that each host has."""
    by_part = [set(hashes) - {""} for hashes in zip(*answers, strict=True)]
    if any(len(hashes) != 1 for hashes in by_part):
        raise UserError("This peer's hosts differ on a part of the anchor. Check the hardware.")
    return [hashes.pop() for hashes in by_part]


class Frozen(NamedTuple):
    """A state that later rounds do not change, to be written at most once."""

    snapshot: Snapshot
    upload: Callable[[], bool]

    def write(self, store: Store) -> bool:
        """The index goes last, so a snapshot that can be seen is complete."""
        key, data = records.snapshot_key(self.snapshot.position.round), self.snapshot.data
        if written := self.upload() and store.create(key, data) == data:
            store.hint("snapshots", [k for k in store.keys("snapshots") if k.endswith("/index")])
        return written


class Publisher:
    """Writes the snapshots that fall to one peer, in the background."""

    def __init__(self, parts: Parts, hosts: AllHosts) -> None:
        self._store, self._parts, self._call = parts.store, parts, hosts.call
        self.wait: Callable[[], None] = lambda: None
        self._wanted = False
        self._owed: dict[int, Frozen] = {}
        """The milestones that this peer has passed, and that were not whole in the store."""
        self._seen: dict[int, int] = {}
        """How many objects each of them had there at the last look."""
        self._numbers, self._forgotten = itertools.count(), list[int]()

    def hashes(self) -> list[str]:
        return merged(self._call(self._parts.hashes))

    def freeze(self, agreement: Agreement, attempt: int = 0) -> Frozen:
        number, forgotten, hashes = next(self._numbers), self._forgotten[:], self.hashes()
        del self._forgotten[: len(forgotten)]
        self._call(self._parts.freeze, number, forgotten)

        def upload() -> bool:
            return all(self._call(self._parts.publish, number, agreement.round, hashes))

        weakref.finalize(upload, self._forgotten.append, number)
        return Frozen(Snapshot(msgspec.Raw(agreement.data), attempt, tuple(hashes)), upload)

    def preserve(self, agreement: Agreement, attempt: int, sealed: bool) -> None:
        """Is told of the state before a round, which the round's manifest vouches for."""
        round, log = agreement.round, self._store.log
        if round == log.terms.start.round or not log.writes:
            return
        milestone, stuck = log.history.is_milestone(round), self._look()
        due = self._wanted or round % log.history.period(round).settings.snapshot_every == 0
        self._wanted = False
        if sealed and (due or milestone):
            self._publish(self.freeze(agreement, attempt))
        elif sealed and stuck:
            self._publish()
        elif milestone and not self._is_stored(round):
            self._owed[round] = self.freeze(agreement, attempt)
        if log.rules(round + 1).finished and self._owed:
            self._publish(patient=True)

    def _is_stored(self, round: int) -> bool:
        return self._store.get(records.snapshot_key(round), 0) is not None

    def _look(self) -> bool:
        """Forgets the milestones that have arrived. Says whether the upload of one has stalled."""
        stuck = False
        for round in list(self._owed):
            keys = self._store.keys(f"snapshots/{round}")
            if records.snapshot_key(round) in keys:
                del self._owed[round]
            else:
                stuck |= len(keys) <= self._seen.get(round, 0)
                self._seen[round] = len(keys)
        return stuck

    def stall(self, agreement: Agreement, attempt: int) -> None:
        """The round may be waiting for the very peer that needs a snapshot, or was writing one."""
        if self._wanted and self._store.run(evidence.quorum_stands_at(self._store.log, agreement)):
            self._publish(self.freeze(agreement, attempt))
            self._wanted = False
        elif self._owed:
            self._publish(patient=True)

    def _publish(self, frozen: Frozen | None = None, *, patient: bool = False) -> None:
        """Writes the milestones that are owed, and only then a later snapshot.

        So while one is missing, every joiner replays through it, and nothing before it is pruned.
        """
        store, owed, self._owed = self._store, self._owed, {}

        def publish() -> None:
            for round, milestone in sorted(owed.items()):
                if patient:
                    self._await_upload(round)
                if not self._is_stored(round):
                    milestone.write(store)
            if frozen and frozen.write(store) and store.may_delete:
                prune(store, frozen.snapshot.position.round, store.discard)

        self.wait()
        self.wait = store.clock.background(publish)

    def _await_upload(self, round: int) -> None:
        """For as long as another peer gets on with it, so that not all upload the same."""
        clock, count = self._store.clock, -1
        while records.snapshot_key(round) not in (keys := self._store.keys(f"snapshots/{round}")):
            if len(keys) > count:
                count, since = len(keys), clock.now()
            if (idle := clock.now() - since) >= _STALLED:
                return
            clock.sleep(max(idle / 4, 0.1))

    def make_up_for(self, lost: Iterable[str], agreement: Agreement) -> None:
        """Objects that nobody can put back are not needed once a snapshot comes after them."""
        found = (re.match(r"(?:rounds|parts|snapshots)/([0-9]{1,9})/", key) for key in lost)
        rounds, store = [int(match[1]) for match in found if match], self._store
        if rounds and agreement.round == store.log.terms.start.round:
            (first := self.freeze(agreement)).upload()
            store.put_back(records.snapshot_key(agreement.round), first.snapshot.data)
        elif rounds and _newest(store) <= max(rounds) < agreement.round:
            self._wanted = True


def _newest(store: Store) -> int:
    return max(store.run(evidence.stored_snapshots()), default=0)


class Lease:
    """Keeps what a peer needs to replay from being pruned, while it lives and gains ground."""

    def __init__(self, store: Store, me: str) -> None:
        self._store, self._me = store, me
        self._round = self._frontier = 0
        self._hopeless = False
        self.reset()

    def reset(self) -> None:
        """The peer has reached the open round, or starts from a snapshot."""
        self._sizes: list[int] = []
        self._mark: tuple[float, int] | None = None

    def _take(self, key: str) -> None:
        if self._store.outbox:  # A sealer does.
            self._store.post(outboxes.LEASE, key.encode())
        else:
            self._store.create(key, b"")

    @contextlib.contextmanager
    def held(self, round: int) -> Iterator[None]:
        store, began = self._store, self._store.clock.now()
        keys, seen = [f"leases/{round}-{self._me}"], [round]
        self._round, self._hopeless = round, False
        self.reset()

        def renew() -> float:
            with contextlib.suppress(UserError):  # The download meets the same, and says so.
                if (now := _newest(store)) > seen[-1] and not self._hopeless:
                    seen.append(now)
                    keys.append(f"leases/{self._round}-{self._me}-{now}")
                    self._take(keys[-1])
                    store.discard(keys.pop(0))
            return min((store.clock.now() - began) / len(seen) / 2, 60)

        self._take(keys[0])
        try:
            with store.clock.meanwhile(renew):
                yield
        except Exception:
            if not store.clock.stopped():
                store.clock.parallel(store.discard, keys)
            raise
        store.clock.parallel(store.discard, keys)
        if store.outbox:
            store.post(outboxes.LEASE, b"")

    def applied(self, round: int, size: int) -> None:
        """Is told of each round, with the bytes that were downloaded for it."""
        self._round = round + 1
        self._sizes.append(size)
        if len(self._sizes) < (_WINDOW if self._mark else 2):
            return
        self._frontier = max(self._frontier, self._round)
        while self._store.keys(records.round_folder(self._frontier + 1)):
            self._frontier += 1
        mark, self._mark = self._mark, (self._store.clock.now(), self._frontier)
        sizes, self._sizes = self._sizes, []
        if mark is None:
            return
        seconds, decided = self._mark[0] - mark[0], self._frontier - mark[1]
        self._hopeless = decided >= len(sizes) and self._frontier > self._round + 1
        if self._hopeless:
            reached = 8e-6 * sum(sizes) / seconds
            self._store.say(
                f"This peer is {self._frontier - self._round} rounds behind, and cannot catch up: "
                f"it downloads and applies payloads at {reached:.3g} Mbit/s, and needs more than "
                f"{reached * decided / len(sizes):.3g}. Use a faster link or machine."
            )


def prune(store: Store, newest: int, delete: Callable[[str], None]) -> int:
    """Keeps the snapshot before `newest`, those under a lease, and the payloads since then.

    It also keeps the milestones, and what a rollback spares. Gives the number of objects deleted.
    """
    log, doomed = store.log, []
    earlier = store.run(evidence.snapshots(log, until=newest - 1))
    floor = earlier[0].position.round if earlier else 0
    oldest_lease = newest - LEASE * log.rules(newest).settings.snapshot_every
    for lease in filter(None, map(_LEASE.fullmatch, store.keys("leases"))):
        # One that is renewed for the far future would hold for ever.
        fresh = oldest_lease <= int(lease[3] or lease[1]) <= 2 * newest - oldest_lease
        if fresh and log.members.admits(lease[2]):
            floor = min(floor, int(lease[1]))
        else:
            doomed.append(lease[0])
    store.run(log.refresh(copies=True))
    history, stored = log.history, store.run(evidence.stored_snapshots())
    old = {n: keys for n, keys in stored.items() if n < floor and not history.is_milestone(n)}
    # The oldest go first and snapshots last, so that the next pruner finds what this one leaves.
    for round in (n for n in range(floor - 1, -1, -1) if not history.spares(n)):
        keys = store.keys(records.round_folder(round)) + store.keys(f"parts/{round}")
        doomed += (found := list(filter(_PRUNED.fullmatch, keys)))
        if not found and round < min(old, default=floor):
            break
    parts = [key for keys in old.values() for key in keys]
    store.clock.parallel(delete, doomed[::-1])
    store.clock.parallel(delete, parts)
    return len(doomed) + len(parts)
