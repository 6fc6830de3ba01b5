"""A round's payloads: uploaded, downloaded and validated in parts, and kept on disk."""

from collections.abc import Callable, Iterable, Sequence
from typing import Protocol

from sparseloco_jax.swarm.protocol import records
from sparseloco_jax.swarm.protocol.keys import Key
from sparseloco_jax.swarm.protocol.records import Agreement, Header, Invalid, Offer
from sparseloco_jax.swarm.protocol.shared_state import Measure, SharedState
from sparseloco_jax.swarm.protocol.verdicts import Delivery, Rejection
from sparseloco_jax.swarm.store.charter import Charter

ANOTHER_STATE = "made for another state"
_READS = 3
"""A download that is damaged this many times in a row is taken to be damaged in the store."""


class Pruned(Exception):
    """The swarm has left this round behind, and its payloads may be gone."""


class Spool(Protocol):
    """Where parts wait to be applied."""

    def get(self, key: str, /) -> bytes | None: ...
    def __setitem__(self, key: str, data: bytes, /) -> None: ...
    def clear(self) -> None: ...


class Inbox:
    """Verdicts on the payloads of one round. Objects never change, so nor do the verdicts."""

    def __init__(
        self,
        charter: Charter,
        agreement: Agreement,
        shared: SharedState,
        spool: Spool,
        left_behind: Callable[[], bool],
    ) -> None:
        self._charter, self._store, self._shared = charter, charter.store, shared
        self._round, self._parent = agreement.round, agreement.hash
        self._spool, self._left_behind = spool, left_behind
        self.verdicts: dict[str, Delivery | Rejection] = {}
        spool.clear()

    def upload(self, offer: Offer, parts: Sequence[bytes], key: Key) -> None:
        """The header goes last, so a payload that can be seen is complete."""
        hashes = tuple(map(records.sha256, parts))
        header = Header(records.FORMAT, offer, offer.sign(key), hashes)

        def put(name: str, data: bytes) -> bool:
            if stored := self._store.create(name, data) == data:
                self._spool[name] = data
            else:
                self._store.say(f"Round {offer.round}: the store holds other bytes as {name}.")
            return stored

        def put_part(n: int) -> bool:
            return put(records.part_key(offer.round, offer.peer, hashes[n]), parts[n])

        if all(self._store.clock.parallel(put_part, range(1, len(parts)))):
            put(offer.key, header.encode() + b"\n" + parts[0])

    def fetch(self, keys: Iterable[str]) -> None:
        """Reaches a verdict on each of these objects."""
        parallel = self._store.clock.parallel
        keys = [key for key in keys if key not in self.verdicts]
        headers = {}
        for key, found in zip(keys, parallel(self._header, keys), strict=True):
            if isinstance(found, Rejection):
                self.verdicts[key] = found
            else:
                headers[key] = found
        numbers = range(len(self._shared.payload_limits))
        jobs = [(header, n) for header in headers.values() for n in numbers]
        results = iter(parallel(lambda job: self._measure(*job), jobs))
        for key, header in headers.items():
            self.verdicts[key] = self._verdict(header, [next(results) for _ in numbers])

    def _verdict(self, header: Header, parts: list[Measure | str]) -> Delivery | Rejection:
        measures = [part for part in parts if isinstance(part, Measure)]
        if len(measures) < len(parts):
            return Rejection(next(part for part in parts if isinstance(part, str)), owned=True)
        peaks = tuple(peak for measure in measures for peak in measure.peaks)
        whole = Measure(sum(measure.squares for measure in measures), peaks)
        return Delivery(header, whole, lambda n: self._part(header, n))

    def _download(self, key: str, limit: int, check: Callable[[bytes], object]) -> bytes:
        """An object that passes `check`. A copy on disk is checked too."""
        reason = Invalid()
        for tries in range(_READS + 1):
            data = self._store.get(key, limit) if tries else self._spool.get(key)
            if data is None and not tries:
                continue
            if data is None:
                if not self._charter.writes or self._left_behind():
                    raise Pruned
                data = self._store.settle(key, limit)
            try:
                if not data:
                    raise Invalid("missing, empty or oversized")
                check(data)
            except Invalid as error:
                reason = error
                continue
            if tries:
                self._spool[key] = data
            return data
        raise reason

    def _first(self, key: str) -> tuple[Header, bytes]:
        opened = []

        def check(data: bytes) -> None:
            line, _, part = data.partition(b"\n")
            if records.format_of(line) not in (None, records.FORMAT):
                raise Invalid("another version of the protocol")
            header = records.parse(line, Header)
            if (header.offer.run, header.offer.round) != (self._charter.terms.id, self._round):
                raise Invalid("replayed from another round or run")
            if header.offer.key != key or not header.offer.signed_with(header.signature):
                raise Invalid("bad signature")
            if not header.parts or records.root(header.parts) != header.offer.content:
                raise Invalid("not the content that was signed")
            if records.sha256(part) != header.parts[0]:
                raise Invalid("truncated or altered")
            opened.append((header, part))

        limits = self._shared.payload_limits
        self._download(key, 4096 + 70 * len(limits) + limits[0], check)
        return opened[0]

    def _header(self, key: str) -> Header | Rejection:
        try:
            header, _ = self._first(key)
        except Invalid as error:
            return Rejection(str(error), owned=False)
        if header.offer.parent != self._parent:
            return Rejection(ANOTHER_STATE, owned=True)
        if len(header.parts) != len(self._shared.payload_limits):
            return Rejection("made for another model", owned=True)
        return header

    def _part(self, header: Header, n: int) -> bytes:
        def check(data: bytes) -> None:
            if records.sha256(data) != header.parts[n]:
                raise Invalid("truncated or altered")

        if n == 0:
            part = (self._spool.get(header.offer.key) or b"").partition(b"\n")[2]
            intact = records.sha256(part) == header.parts[0]
            return part if intact else self._first(header.offer.key)[1]
        key = records.part_key(self._round, header.offer.peer, header.parts[n])
        return self._download(key, self._shared.payload_limits[n], check)

    def _measure(self, header: Header, n: int) -> Measure | str:
        try:
            return self._shared.measure(n, self._part(header, n))
        except Invalid as error:
            return str(error)
