"""Snapshots of the shared state, and the pruning of what they make unnecessary."""

import contextlib
import re
from collections.abc import Iterator, Sequence

from sparseloco_jax.swarm.protocol import records
from sparseloco_jax.swarm.protocol.records import Agreement, Invalid, Snapshot
from sparseloco_jax.swarm.protocol.shared_state import Read, SharedState
from sparseloco_jax.swarm.protocol.verdicts import Listing
from sparseloco_jax.swarm.store.charter import Charter
from sparseloco_jax.swarm.store.retries import Store

LEASE = 8
"""Snapshots for which a joiner's lease holds. Counted so, since there is no shared clock."""


def write(
    store: Store, agreement: Agreement, attempt: int, parts: Sequence[str], read: Read
) -> bool:
    """The index goes last, so a snapshot that can be seen is complete."""

    def put(name: str, data: bytes) -> bool:
        return store.create(f"snapshots/{agreement.round}/{name}", data) == data

    index = Snapshot(records.FORMAT, agreement, attempt, tuple(parts))
    written = store.clock.parallel(lambda n: put(parts[n], read(n)), range(len(parts)))
    return all(written) and put("index", index.encode())


def _by_round(store: Store) -> dict[int, list[str]]:
    found: dict[int, list[str]] = {}
    for key in store.keys("snapshots"):
        if match := re.match(r"snapshots/(0|[1-9][0-9]{0,8})/", key):
            found.setdefault(int(match[1]), []).append(key)
    return found


def trusted(charter: Charter, after: int = -1) -> Iterator[Snapshot]:
    """Snapshots, newest first, of agreements that a quorum has signed; the first is the founder's.

    So whoever uploads one need not be trusted.
    """
    before, given = None, set[int]()
    # Until two listings agree: all that one shows may be pruned before it is read.
    while (rounds := {n for n in _by_round(charter.store) if n > after}) != before:
        before = rounds
        for round in sorted(rounds - given, reverse=True):
            for _ in range(2):  # The first download may be damaged.
                with contextlib.suppress(Invalid):
                    yield _vouched_for(charter, round)
                    given.add(round)
                    break


def _vouched_for(charter: Charter, round: int) -> Snapshot:
    data = charter.store.get(f"snapshots/{round}/index", records.LARGEST)
    snapshot = records.parse(data or b"", Snapshot)
    agreement, signed = snapshot.position, charter.genesis.hash
    if round:
        data = charter.store.get(records.manifest_key(round, snapshot.attempt), records.LARGEST)
        signed = charter.attested(data or b"", round, snapshot.attempt).parent
    found = snapshot.format, agreement.hash, agreement.round, records.root(snapshot.parts)
    if found != (records.FORMAT, signed, round, agreement.state):
        raise Invalid
    return snapshot


def load(store: Store, snapshot: Snapshot, shared: SharedState) -> bool:
    """False, with nothing changed, if a part is damaged or has been pruned."""

    def read(n: int) -> bytes:
        key = f"snapshots/{snapshot.position.round}/{snapshot.parts[n]}"
        for _ in range(2):
            data = store.get(key, shared.snapshot_limits[n])
            if data is not None and records.sha256(data) == snapshot.parts[n]:
                return data
        raise Invalid

    try:
        if len(snapshot.parts) != len(shared.snapshot_limits):
            raise Invalid
        shared.restore(read)
    except Invalid:
        return False
    return True


def lease_key(round: int, peer: str) -> str:
    """While this object exists, the snapshot of `round` and all that follows it are kept."""
    return f"leases/{round}-{peer}"


def prune(charter: Charter, newest: int) -> None:
    """Keeps the snapshot before `newest`, those under a lease, and the payloads since then."""
    store = charter.store
    floor = next((s.position.round for s in trusted(charter) if s.position.round < newest), 0)
    oldest_lease = newest - LEASE * charter.terms.settings.snapshot_every
    doomed = []
    for key in store.keys("leases"):
        match = re.fullmatch(r"leases/([0-9]{1,9})-([0-9a-f]{64})", key)
        if match and int(match[1]) >= oldest_lease and charter.members.admits(match[2]):
            floor = min(floor, int(match[1]))
        else:
            doomed.append(key)
    old = {round: keys for round, keys in _by_round(store).items() if round < floor}
    for round in range(min(old, default=floor), floor):
        keys = store.keys(records.round_folder(round))
        manifests = {records.manifest_key(round, n) for n in Listing.of(keys).attempts}
        doomed += [key for key in keys if key not in manifests] + store.keys(f"parts/{round}")
    store.clock.parallel(store.delete, doomed)
    # These go last: they tell the next pruner where to start, should this one die.
    store.clock.parallel(store.delete, [key for keys in old.values() for key in keys])
