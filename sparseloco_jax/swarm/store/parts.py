"""The bulk of a swarm's traffic: each host moves, checks and applies the parts that it holds."""

import functools
import itertools
import re
import zlib
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, Protocol, TypeVar

from sparseloco_jax.swarm.protocol import outboxes, records
from sparseloco_jax.swarm.protocol.actions import Outbox, Sum, Thinned
from sparseloco_jax.swarm.protocol.records import ONE, Absent, Header, Invalid, Snapshot, Unreadable
from sparseloco_jax.swarm.protocol.rules import Rules
from sparseloco_jax.swarm.protocol.verdicts import Fault, Measure
from sparseloco_jax.swarm.store.clock import TRANSFERS
from sparseloco_jax.swarm.store.store import Store

T = TypeVar("T")
Read = Callable[[int], bytes]
"""Gives a part, by its number."""
_READS = 3
"""A download that is damaged this many times in a row is taken to be damaged in the store."""
_SMALLEST_BUDGET = 2**28
_SLOWEST_OUTBOX = 10**5
"""Bytes a second, at a first try."""


class Summand(NamedTuple):
    """A payload as it enters the average."""

    read: Read
    weight: int
    clip: int


Summands = Sequence[Summand]
Finding = tuple[int, int, Measure | None, Fault | None]
"""The number of a payload and of a part, and what became of that."""


class Duties(NamedTuple):
    """The numbers of the parts that fall to one of a peer's hosts, in order."""

    held: Sequence[int]
    sent: Sequence[int]
    """Those of `held` that no other host uploads."""


class SharedState(Protocol):
    """What is asked of one host's share of the anchor. `Anchor` explains each."""

    model: str
    payload_limits: list[int]
    payload_duties: Duties
    snapshot_limits: list[int]
    snapshot_duties: Duties

    def enter(self, rules: Rules) -> None: ...
    def hashes(self) -> Sequence[str]: ...
    def freeze(self) -> Read: ...
    def restore(self, read: Read) -> None: ...
    def plain(self, part: int, data: bytes) -> bytes: ...
    def measure(self, part: int, data: bytes) -> Measure: ...
    def thin(self, summands: Summands, exponents: Sequence[int]) -> Iterator[tuple[int, bytes]]: ...
    def thinned_limits(self, rules: Rules) -> dict[int, int]: ...
    def measure_thinned(self, part: int, data: bytes) -> Measure: ...
    def squares(self, summands: Summands, exponents: Sequence[int]) -> dict[int, int]: ...
    def apply(self, summands: Summands, exponents: Sequence[int], rate: float | None) -> None: ...
    def try_out(self, summand: Summand | None) -> None: ...


class Spool(Protocol):
    """Where the bytes of downloads lie."""

    def get(self, key: str, /) -> bytes | None: ...
    def __setitem__(self, key: str, data: bytes, /) -> None: ...
    def __delitem__(self, key: str, /) -> None: ...
    def clear(self) -> None: ...


def snapshot_part(store: Store, snapshot: Snapshot, n: int, limit: int) -> bytes:
    key = records.snapshot_key(snapshot.position.round, snapshot.parts[n])
    for _ in range(2):
        data = store.get(key, limit)
        if data is not None and records.sha256(data) == snapshot.parts[n]:
            return data
    raise Unreadable("missing or altered", [key])


def _as_signed(hash: str, data: bytes) -> bytes:
    if records.sha256(data) != hash:
        raise Invalid("truncated or altered")
    return data


class Parts:
    """One host's. It keeps what it has checked for up to `rounds` rounds, to mend the store."""

    def __init__(self, store: Store, anchor: SharedState, spool: Spool, rounds: int = 0) -> None:
        self.store, self.anchor, self._spool, self._rounds = store, anchor, spool, rounds
        self.own: Sequence[bytes] = ()
        """This peer's last payload."""
        self.recalled: dict[int, bytes] = {}
        """The thinned average in which that counted, until the rest is refunded."""
        self._received: list[int] = []
        self._kept: dict[str, tuple[int, int, int]] = {}
        """The round, the size and the checksum of each object in the spool."""
        self._frozen: dict[int, Read] = {}
        self._round = 0
        spool.clear()

    def keep(self, round: int, key: str, data: bytes) -> None:
        self._spool[key] = data
        self._kept[key] = round, len(data), zlib.crc32(data)

    def _held(self, key: str) -> bytes | None:
        """None too if this peer's own disk has damaged it."""
        data = self._spool.get(key) if key in self._kept else None
        return data if data is not None and zlib.crc32(data) == self._kept[key][2] else None

    def enter(self, rules: Rules) -> int:
        """Also drops old downloads, which may take as much room as a snapshot."""
        self._round, self._rules = rules.round, rules
        self.anchor.enter(rules)
        limits, held = self.anchor.snapshot_limits, self.anchor.snapshot_duties.held
        room = max(sum(limits[n] for n in held), _SMALLEST_BUDGET)
        for key, (round, size, _) in sorted([*self._kept.items()], key=lambda item: -item[1][0]):
            if (room := room - size) < 0 or round < rules.round - self._rounds:
                del self._kept[key]
                del self._spool[key]
        return len(self.anchor.payload_limits)

    def upload(self, header: Header) -> bool:
        """`own`, but for its first part, which goes with the header."""
        offer, (held, sent) = header.offer, self.anchor.payload_duties

        def put(n: int) -> bool:
            key = records.part_key(offer.round, offer.peer, header.parts[n])
            self.keep(offer.round, key, self.own[n])
            if self.store.outbox and n in sent:
                self.store.post(outboxes.part(n), self.own[n])
                return True
            return n not in sent or self.store.put_back(key, self.own[n])

        return all(self.store.clock.parallel(put, (n for n in held if 0 < n < len(header.parts))))

    def collected(self, source: Outbox, header: Header, n: int) -> bytes:
        """A part from an outbox. Nobody goes on downloading for a round that is over."""
        limits = self.anchor.payload_limits
        if header.offer.round != self._round or self.store.clock.stopped():
            raise Invalid("too slow")
        source = source._replace(seconds=source.seconds + limits[n] / _SLOWEST_OUTBOX)
        data = self.store.collect(source, outboxes.part(n), limits[n]) if limits[n] else b""
        if data is None or (limits[n] and not data):
            raise Invalid("a part is missing, empty or oversized")
        self._received.append(len(data))
        if records.sha256(data) != header.parts[n]:
            raise Invalid("a part is truncated or altered")
        return data

    def relay(self, source: Outbox, header: Header, whole: bool) -> bool:
        """All but the first part. One at a time, as many outboxes are at it."""
        offer, (held, sent) = header.offer, self.anchor.payload_duties
        for n in (n for n in (sent if whole else held) if 0 < n < len(header.parts)):
            key = records.part_key(offer.round, offer.peer, header.parts[n])
            data = self._held(key) or self.collected(source, header, n)
            self.keep(offer.round, key, data)
            if whole and not self.store.put_back(key, data):
                return False
        return True

    def put_back(self, key: str) -> bool:
        if match := re.fullmatch(r"(rounds/\d+/manifest\.)\d+", key):
            # Whoever asks cannot know which attempt was applied.
            key = next((kept for kept in [*self._kept] if kept.startswith(match[1])), key)
        return (data := self._held(key)) is not None and self.store.mend(key, data)

    def _download(
        self, round: int, key: str, limit: int, check: Callable[[bytes], T]
    ) -> tuple[bytes, T]:
        for _ in range(_READS):
            try:
                if not (data := self.store.get(key, limit)):
                    raise Invalid("missing, empty or oversized")
                self._received.append(len(data))
                checked = check(data)
            except Invalid as error:
                reason = str(error)
            else:
                self.keep(round, key, data)
                return data, checked
        raise (Absent if data is None else Unreadable)(reason, [key])

    def received(self) -> int:
        """The bytes of payloads and averages that were downloaded since the last call."""
        return sum(self._received.pop() for _ in range(len(self._received)))

    def first(self, round: int, key: str, check: Callable[[bytes], T]) -> T:
        """What `check` makes of a payload's first object, which has its header."""
        if held := self._held(key):
            return check(held)
        limits = self.anchor.payload_limits
        return self._download(round, key, 8192 + 70 * len(limits) + limits[0], check)[1]

    def read(self, header: Header, n: int) -> bytes:
        """A part in the form that the anchor reads fastest. It is decoded only once."""
        offer, limit = header.offer, self.anchor.payload_limits[n]
        key = records.part_key(offer.round, offer.peer, header.parts[n])
        whole = functools.partial(_as_signed, header.parts[n])
        if n == 0:
            return self.first(offer.round, offer.key, lambda data: whole(data.partition(b"\n")[2]))
        if plain := self._held(f"{key}.plain"):
            return plain
        data = self._held(key) or self._download(offer.round, key, limit, whole)[0]
        if (plain := self.anchor.plain(n, data)) is not data:
            self.keep(offer.round, f"{key}.plain", plain)
        return plain

    def _findings(self, count: int, measure: Callable[[int, int], Measure]) -> list[Finding]:
        """One part is measured while later ones download."""

        def one(job: tuple[int, int]) -> Finding:
            try:
                return *job, measure(*job), None
            except Invalid as error:
                keys = error.keys if isinstance(error, Unreadable) else []
                return *job, None, Fault(str(error), keys, isinstance(error, Absent))

        held, sent = self.anchor.payload_duties
        parts = [n for n in held if n or n in sent]
        return self.store.clock.parallel(one, itertools.product(range(count), parts))

    def check(self, headers: list[Header]) -> list[Finding]:
        return self._findings(
            len(headers), lambda number, n: self.anchor.measure(n, self.read(headers[number], n))
        )

    def _thinned(self, thinned: Thinned, limits: dict[int, int], n: int) -> bytes:
        if not limits[n]:
            return b""
        key = records.average_key(thinned.round, thinned.attempt, thinned.parts[n])
        whole = functools.partial(_as_signed, thinned.parts[n])
        return self._held(key) or self._download(thinned.round, key, limits[n], whole)[0]

    def check_thinned(self, thinned: Thinned) -> list[Finding]:
        if len(thinned.parts) != len(self.anchor.payload_limits):
            raise Invalid("names an average of another model")
        read = functools.partial(self._thinned, thinned, self.anchor.thinned_limits(self._rules))
        return self._findings(1, lambda _, n: self.anchor.measure_thinned(n, read(n)))

    def recall(self, rules: Rules, thinned: Thinned) -> bool:
        limits, self.recalled = self.anchor.thinned_limits(rules), {}
        try:
            found = self.store.clock.parallel(lambda n: self._thinned(thinned, limits, n), limits)
        except Unreadable:
            return False
        self.recalled = dict(zip(limits, found, strict=True))
        return True

    def _summands(self, sum: Sum) -> list[Summand]:
        if sum.thinned:
            limits = self.anchor.thinned_limits(self._rules)
            return [Summand(functools.partial(self._thinned, sum.thinned, limits), ONE, ONE)]
        return [Summand(functools.partial(self.read, header), *x) for header, *x in sum.counted]

    def thin(self, sum: Sum, attempt: int) -> dict[int, str]:
        """Gives the hashes of this host's parts. One is uploaded while the next is computed."""

        def upload(key: str, data: bytes) -> None:
            # Another sealer may have been first.
            if self.store.get(key, len(data)) != data and not self.store.put_back(key, data):
                raise Invalid(f"{key} holds something else")

        hashes, uploads = {}, []
        for n, data in self.anchor.thin(self._summands(sum), sum.exponents):
            hashes[n] = records.sha256(data)
            if data:
                self.keep(
                    self._round, key := records.average_key(self._round, attempt, hashes[n]), data
                )
            if data and n in self.anchor.payload_duties.sent:
                uploads.append(self.store.clock.background(functools.partial(upload, key, data)))
            if len(uploads) == TRANSFERS:
                uploads.pop(0)()
        for wait in uploads:
            wait()
        return hashes

    def squares(self, sum: Sum) -> dict[int, int]:
        return self.anchor.squares(self._summands(sum), sum.exponents)

    def apply(self, sum: Sum, rate: float | None) -> list[str]:
        self.anchor.apply(self._summands(sum), sum.exponents, rate)
        return self.hashes()

    def try_out(self, header: Header | None, clip: int) -> None:
        self.anchor.try_out(
            Summand(functools.partial(self.read, header), 0, clip) if header else None
        )

    def hashes(self) -> list[str]:
        return list(self.anchor.hashes())

    def load(self, snapshot: Snapshot) -> None:
        if len(snapshot.parts) != len(limits := self.anchor.snapshot_limits):
            raise Invalid("made for another model")
        self.anchor.restore(lambda n: snapshot_part(self.store, snapshot, n, limits[n]))

    def freeze(self, number: int, forgotten: list[int]) -> None:
        for old in forgotten:
            self._frozen.pop(old, None)
        self._frozen[number] = self.anchor.freeze()

    def publish(self, number: int, round: int, hashes: list[str]) -> bool:
        read = self._frozen.pop(number)

        def put(n: int) -> bool:
            return self.store.put_back(records.snapshot_key(round, hashes[n]), read(n))

        return all(self.store.clock.parallel(put, self.anchor.snapshot_duties.sent))
