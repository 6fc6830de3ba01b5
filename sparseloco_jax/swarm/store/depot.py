"""The bulk of a swarm's traffic: each host moves, checks and applies the parts that it holds."""

import dataclasses
import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple

from sparseloco_jax.swarm.protocol import records
from sparseloco_jax.swarm.protocol.records import Absent, Header, Invalid, Snapshot, Unreadable
from sparseloco_jax.swarm.protocol.rules import Rules
from sparseloco_jax.swarm.protocol.shared_state import Measure, Read, Share, SharedState
from sparseloco_jax.swarm.store.holdings import Holdings, Spool
from sparseloco_jax.swarm.store.retries import Store

_READS = 3
"""A download that is damaged this many times in a row is taken to be damaged in the store."""
_SMALLEST_BUDGET = 2**28
Upload = Callable[[int, list[str]], bool]
"""Writes a snapshot's parts, given its round and their hashes."""


class Fault(NamedTuple):
    """Of one part of a payload."""

    reason: str
    unreadable: list[str]
    absent: bool


@dataclasses.dataclass(frozen=True)
class Source:
    """A payload that has been checked. As a `Read`, it gives this host's parts."""

    header: Header
    depot: "Depot"

    def __call__(self, part: int) -> bytes:
        return self.depot.plain(self.header, part)


def snapshot_part(store: Store, snapshot: Snapshot, n: int, limit: int) -> bytes:
    key = records.snapshot_key(snapshot.position.round, snapshot.parts[n])
    for _ in range(2):
        data = store.get(key, limit)
        if data is not None and records.sha256(data) == snapshot.parts[n]:
            return data
    raise Unreadable("missing or altered", [key])


class Depot:
    """One host's. It keeps what it has checked for up to `rounds` rounds, to mend the store."""

    def __init__(self, store: Store, shared: SharedState, spool: Spool, rounds: int = 0) -> None:
        self._store, self.shared = store, shared
        size = sum(shared.snapshot_limits[n] for n in shared.snapshot_duties.held)
        self.holdings = Holdings(spool, rounds, max(size, _SMALLEST_BUDGET))
        self.own: Sequence[bytes] = ()
        """This peer's last payload."""
        self._frozen: dict[int, Read] = {}

    def enter(self, rules: Rules) -> None:
        self.shared.enter(rules)
        self.holdings.trim(rules.round)

    def put(self, round: int, key: str, data: bytes) -> bool:
        self.holdings.keep(round, key, data)
        return self._store.put_back(key, data)

    def upload(self, header: Header) -> bool:
        """`own`, but for its first part, which goes with the header."""
        round, peer = header.offer.round, header.offer.peer

        def put(n: int) -> bool:
            key = records.part_key(round, peer, header.parts[n])
            if n in self.shared.payload_duties.sent:
                return self.put(round, key, self.own[n])
            self.holdings.keep(round, key, self.own[n])
            return True

        held = (n for n in self.shared.payload_duties.held if 0 < n < len(header.parts))
        return all(self._store.clock.parallel(put, held))

    def mend(self, key: str) -> bool:
        data = self.holdings.get(key)
        return data is not None and self._store.mend(key, data)

    def download(self, round: int, key: str, limit: int, check: Callable[[bytes], object]) -> bytes:
        """An object that has passed `check`, from this host's disk if it is whole there."""
        if held := self.holdings.get(key):
            return held
        for _ in range(_READS):
            try:
                if not (data := self._store.get(key, limit)):
                    raise Invalid("missing, empty or oversized")
                check(data)
            except Invalid as error:
                reason = str(error)
            else:
                self.holdings.keep(round, key, data)
                return data
        raise (Absent if data is None else Unreadable)(reason, [key])

    @property
    def header_limit(self) -> int:
        limits = self.shared.payload_limits
        return 4096 + 70 * len(limits) + limits[0]

    def plain(self, header: Header, n: int) -> bytes:
        """A part in the form that the state reads fastest. It is decoded only once."""
        offer, limit = header.offer, self.shared.payload_limits[n]
        key = records.part_key(offer.round, offer.peer, header.parts[n])

        def check(data: bytes) -> None:
            if records.sha256(data) != header.parts[n]:
                raise Invalid("truncated or altered")

        def check_first(data: bytes) -> None:
            line, _, part = data.partition(b"\n")
            check(part if records.parse(line, Header) == header else line)

        if n == 0:
            first = self.download(offer.round, offer.key, self.header_limit, check_first)
            return first.partition(b"\n")[2]
        if decoded := self.holdings.get(f"{key}.plain"):
            return decoded
        data = self.download(offer.round, key, limit, check)
        if (decoded := self.shared.plain(n, data)) is not data:
            self.holdings.keep(offer.round, f"{key}.plain", decoded)
        return decoded

    def check(self, headers: list[Header]) -> list[tuple[int, int, Measure | None, Fault | None]]:
        """For each payload's number and each part. One is measured while later ones download."""

        def one(job: tuple[int, int]) -> tuple[int, int, Measure | None, Fault | None]:
            number, n = job
            try:
                return *job, self.shared.measure(n, self.plain(headers[number], n)), None
            except Invalid as error:
                keys = error.keys if isinstance(error, Unreadable) else []
                return *job, None, Fault(str(error), keys, isinstance(error, Absent))

        held, sent = self.shared.payload_duties
        parts = [n for n in held if n or n in sent]
        return self._store.clock.parallel(one, itertools.product(range(len(headers)), parts))

    def apply(self, shares: list[tuple[Header, int, int]], exponents: list[int]) -> list[str]:
        self.shared.apply([Share(Source(h, self), w, c) for h, w, c in shares], exponents)
        return self.hashes()

    def try_out(self, header: Header | None, clip: int) -> None:
        self.shared.try_out(Share(Source(header, self), 0, clip) if header else None)

    def hashes(self) -> list[str]:
        return list(self.shared.hashes())

    def load(self, snapshot: Snapshot) -> None:
        limits = self.shared.snapshot_limits
        self.shared.restore(lambda n: snapshot_part(self._store, snapshot, n, limits[n]))

    def freeze(self, number: int, forgotten: list[int]) -> None:
        for old in forgotten:
            self._frozen.pop(old, None)
        self._frozen[number] = self.shared.freeze()

    def publish(self, number: int, round: int, hashes: list[str]) -> bool:
        read = self._frozen.pop(number)

        def put(n: int) -> bool:
            return self._store.put_back(records.snapshot_key(round, hashes[n]), read(n))

        return all(self._store.clock.parallel(put, self.shared.snapshot_duties.sent))
