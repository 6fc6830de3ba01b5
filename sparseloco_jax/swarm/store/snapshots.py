"""Snapshots of the shared state, and the pruning of what they make unnecessary."""

import contextlib
import re
from collections.abc import Callable, Iterable, Iterator, Sequence

from sparseloco_jax.swarm.protocol import judging, records
from sparseloco_jax.swarm.protocol.records import Agreement, Invalid, Snapshot, Unreadable
from sparseloco_jax.swarm.protocol.rules import NEVER
from sparseloco_jax.swarm.store import evidence, leases
from sparseloco_jax.swarm.store.charter import Charter
from sparseloco_jax.swarm.store.depot import Upload, snapshot_part
from sparseloco_jax.swarm.store.depots import Depots
from sparseloco_jax.swarm.store.retries import Store

_STALLED = 10
"""Seconds without a new part, after which a milestone is taken over if no later round will."""
_PRUNED = re.compile(
    r"rounds/\d+/((present|wanted)/H|tickets/(\d+|H-H))|(rounds/\d+/payloads|parts/\d+)/H-H".replace(
        "H", "[0-9a-f]{64}"
    )
)


def index_key(round: int) -> str:
    return f"snapshots/{round}/index"


def is_index(key: str) -> bool:
    return bool(re.fullmatch(r"snapshots/\d+/index", key))


def write(
    store: Store, agreement: Agreement, attempt: int, parts: list[str], upload: Upload
) -> bool:
    """The index goes last, so a snapshot that can be seen is complete."""
    index = Snapshot(records.FORMAT, agreement, attempt, tuple(parts)).encode()
    return (
        upload(agreement.round, parts) and store.create(index_key(agreement.round), index) == index
    )


def by_round(store: Store) -> dict[int, list[str]]:
    """Only names that a swarm writes: the folder may hold someone else's files too."""
    found: dict[int, list[str]] = {}
    for key in store.keys("snapshots"):
        if match := re.fullmatch(r"snapshots/(0|[1-9][0-9]{0,8})/(index|[0-9a-f]{64})", key):
            found.setdefault(int(match[1]), []).append(key)
    return found


def trusted(
    charter: Charter, after: int = -1, damaged: list[str] | None = None, until: int = NEVER
) -> Iterator[Snapshot]:
    """Snapshots, newest first, of agreements that a quorum has signed; the first is the founder's.

    So whoever uploads one need not be trusted. What is in the way of others is added to `damaged`.
    """
    before, given = None, set[int]()
    # Until two listings agree: all that one shows may be pruned before it is read.
    while (rounds := {n for n in by_round(charter.store) if after < n <= until}) != before:
        before = rounds
        for round in sorted(rounds - given, reverse=True):
            for last_try in False, True:  # The first download may be damaged.
                try:
                    snapshot = vouched_for(charter, round)
                except Unreadable as error:
                    if last_try and damaged is not None:
                        damaged += error.keys
                else:
                    yield snapshot
                    given.add(round)
                    break


def vouched_for(charter: Charter, round: int) -> Snapshot:
    """The index of a snapshot, or else `Unreadable`."""
    try:
        data = charter.store.get(index_key(round), records.LARGEST)
        snapshot = records.parse(data or b"", Snapshot)
        agreement, signed = snapshot.position, charter.genesis.hash
        if round:
            key = records.manifest_key(round, snapshot.attempt)
            data = charter.store.get(key, records.LARGEST)
            if data is not None and not charter.is_amendment(data, round, snapshot.attempt):
                signed = charter.attested(data, round, snapshot.attempt).parent
            elif later := evidence.attempts(charter, round).manifests:
                signed = later[0].parent
            elif evidence.quorum_stands_at(charter, agreement):
                signed = agreement.hash
            else:  # The manifest is lost, or the index names the wrong one.
                raise Unreadable("missing", [key, index_key(round)])
        found = snapshot.format, agreement.hash, agreement.round, records.root(snapshot.parts)
        if found != (records.FORMAT, signed, round, agreement.state):
            raise Invalid("not what a quorum signed")
    except Unreadable:
        raise
    except Invalid as error:
        raise Unreadable(str(error), [index_key(round)]) from None
    return snapshot


def starts(
    charter: Charter, until: int, damaged: list[str]
) -> Iterator[tuple[Agreement, Snapshot]]:
    """Where a replay up to round `until` can begin, newest first, and the state to load there."""
    rollback = charter.history.rollback(until)
    after = rollback.start - 1 if rollback else -1
    yield from ((s.position, s) for s in trusted(charter, after, damaged, until))
    if rollback and rollback.rollback:
        key = index_key(rollback.rollback.round)
        for _ in range(2):
            with contextlib.suppress(Invalid):
                snapshot = records.parse(charter.store.get(key, records.LARGEST) or b"", Snapshot)
                found = snapshot.position.round, records.root(snapshot.parts)
                if found == (rollback.rollback.round, rollback.rollback.state):
                    yield judging.after_rollback(rollback), snapshot
                    return
        damaged.append(key)


def milestones(charter: Charter) -> list[int]:
    """The rounds of the snapshots that are kept for good."""
    history, found = charter.history, by_round(charter.store)
    return [n for n in sorted(found) if history.is_milestone(n) and index_key(n) in found[n]]


def in_words(rounds: Sequence[int]) -> str:
    shown = rounds if len(rounds) <= 12 else [*rounds[:3], "...", *rounds[-8:]]
    return ", ".join(map(str, shown))


def check(store: Store, snapshot: Snapshot) -> None:
    """Raises `Unreadable` unless every part is whole."""
    numbers = range(len(snapshot.parts))
    store.clock.parallel(
        lambda n: len(snapshot_part(store, snapshot, n, records.LARGEST_PART)), numbers
    )


def load(snapshot: Snapshot, depots: Depots) -> None:
    """Raises `Unreadable` if a part is damaged or has been pruned."""
    try:
        if len(snapshot.parts) != len(depots.own.shared.snapshot_limits):
            raise Invalid("made for another model")
        depots.load(snapshot)
    except Unreadable:
        raise
    except Invalid as error:
        raise Unreadable(str(error), [index_key(snapshot.position.round)]) from None


_Frozen = tuple[Agreement, int, list[str], Upload]


class Publisher:
    """Writes the snapshots that fall to one peer, in the background."""

    def __init__(self, charter: Charter, depots: Depots) -> None:
        self._charter, self._store, self._depots = charter, charter.store, depots
        self._wait: Callable[[], None] = lambda: None
        self._wanted = False
        self._owed: dict[int, _Frozen] = {}
        """The milestones that this peer has passed, and that were not whole in the store."""
        self._seen: dict[int, int] = {}
        """How many objects each of them had there at the last look."""

    def wait(self) -> None:
        self._wait()

    def passing(self, agreement: Agreement, attempt: int, *, sealed: bool) -> None:
        """Is told of the state before a round, which the round's manifest vouches for."""
        round, history = agreement.round, self._charter.history
        if not (round and self._charter.writes):
            return
        milestone, stuck = history.is_milestone(round), self._look()
        due = self._wanted or round % history.period(round).settings.snapshot_every == 0
        self._wanted = False
        if sealed and (due or milestone):
            self._publish(self._freeze(agreement, attempt))
        elif sealed and stuck:
            self._publish()
        elif milestone and not self._is_stored(round):
            self._owed[round] = self._freeze(agreement, attempt)
        if history.rules(round + 1).finished and self._owed:
            self._publish(patient=True)

    def _is_stored(self, round: int) -> bool:
        return self._store.get(index_key(round), 0) is not None

    def _look(self) -> bool:
        """Forgets the milestones that have arrived. Says whether the upload of one has stalled."""
        stuck = False
        for round in list(self._owed):
            keys = self._store.keys(f"snapshots/{round}")
            if index_key(round) in keys:
                del self._owed[round]
            else:
                stuck |= len(keys) <= self._seen.get(round, 0)
                self._seen[round] = len(keys)
        return stuck

    def stalled(self, agreement: Agreement, attempt: int) -> None:
        """The round may be waiting for the very peer that needs a snapshot, or was writing one."""
        if self._wanted and evidence.quorum_stands_at(self._charter, agreement):
            self._publish(self._freeze(agreement, attempt))
            self._wanted = False
        elif self._owed:
            self._publish(patient=True)

    def _freeze(self, agreement: Agreement, attempt: int) -> _Frozen:
        return agreement, attempt, self._depots.hashes(), self._depots.freeze()

    def _publish(self, frozen: _Frozen | None = None, *, patient: bool = False) -> None:
        """Writes the milestones that are owed, and only then a later snapshot.

        So while one is missing, every joiner replays through it, and nothing before it is pruned.
        """
        owed, self._owed = self._owed, {}

        def publish() -> None:
            for round, milestone in sorted(owed.items()):
                if patient:
                    self._await_upload(round)
                if not self._is_stored(round):
                    write(self._store, *milestone)
            if frozen and write(self._store, *frozen) and self._store.may_delete:
                prune(self._charter, frozen[0].round, self._store.discard)

        self.wait()
        self._wait = self._store.clock.background(publish)

    def _await_upload(self, round: int) -> None:
        """For as long as another peer gets on with it, so that not all upload the same."""
        clock, count = self._store.clock, -1
        while index_key(round) not in (keys := self._store.keys(f"snapshots/{round}")):
            if len(keys) > count:
                count, since = len(keys), clock.now()
            if (idle := clock.now() - since) >= _STALLED:
                return
            clock.sleep(max(idle / 4, 0.1))

    def make_up_for(self, lost: Iterable[str], agreement: Agreement) -> None:
        """Objects that nobody can put back are not needed once a snapshot comes after them."""
        found = (re.match(r"(?:rounds|parts|snapshots)/([0-9]{1,9})/", key) for key in lost)
        rounds = [int(match[1]) for match in found if match]
        if self._depots.torn:
            return
        if rounds and agreement.round == 0:  # The state is still that of the founder's snapshot.
            hashes = self._depots.hashes()
            index = Snapshot(records.FORMAT, agreement, 0, tuple(hashes)).encode()
            write(self._store, agreement, 0, hashes, self._depots.freeze())
            self._store.put_back(index_key(0), index)
        elif rounds and max(by_round(self._store), default=0) <= max(rounds) < agreement.round:
            self._wanted = True


def prune(charter: Charter, newest: int, delete: Callable[[str], None]) -> int:
    """Keeps the snapshot before `newest`, those under a lease, and the payloads since then.

    It also keeps the milestones, and what a rollback spares. Gives the number of objects deleted.
    """
    store = charter.store
    floor = next((s.position.round for s in trusted(charter) if s.position.round < newest), 0)
    oldest_lease = newest - leases.LEASE * charter.rules(newest).settings.snapshot_every
    doomed = []
    for key in store.keys("leases"):
        if lease := leases.parse(key):
            round, peer, seen = lease
            # One that is renewed for the far future would hold for ever.
            if oldest_lease <= seen <= 2 * newest - oldest_lease and charter.members.admits(peer):
                floor = min(floor, round)
            else:
                doomed.append(key)
    charter.amendments.refresh()
    history = charter.history
    old = {n: keys for n, keys in by_round(store).items() if n < floor}
    old = {n: keys for n, keys in old.items() if not history.is_milestone(n)}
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
