"""A round's payloads: uploaded, downloaded and validated in parts, and kept on disk."""

from collections.abc import Callable, Iterable, Sequence

from sparseloco_jax.swarm.protocol import judging, records
from sparseloco_jax.swarm.protocol.keys import Key
from sparseloco_jax.swarm.protocol.records import Agreement, Header, Invalid, Offer, Unreadable
from sparseloco_jax.swarm.protocol.shared_state import Measure, SharedState
from sparseloco_jax.swarm.protocol.verdicts import Delivery, Rejection
from sparseloco_jax.swarm.store.charter import Charter
from sparseloco_jax.swarm.store.holdings import Holdings

ANOTHER_STATE = "made for another state"
_READS = 3
"""A download that is damaged this many times in a row is taken to be damaged in the store."""


class Pruned(Exception):
    """The swarm has left this round behind, and its payloads may be gone."""

    def __init__(self, keys: Sequence[str]) -> None:
        self.keys = keys


class Inbox:
    """Verdicts on the payloads of one round."""

    def __init__(
        self,
        charter: Charter,
        agreement: Agreement,
        shared: SharedState,
        holdings: Holdings,
        left_behind: Callable[[], bool],
    ) -> None:
        self._charter, self._store, self._shared = charter, charter.store, shared
        self._round, self._parent = agreement.round, agreement.hash
        self._holdings, self._left_behind = holdings, left_behind
        self.verdicts: dict[str, Delivery | Rejection] = {}

    def upload(self, offer: Offer, parts: Sequence[bytes], key: Key) -> None:
        """The header goes last, so a payload that can be seen is complete."""
        hashes = tuple(map(records.sha256, parts))
        header = Header(records.FORMAT, offer, offer.sign(key), hashes)

        def put(name: str, data: bytes) -> bool:
            self._holdings.keep(offer.round, name, data)
            return self._store.put_back(name, data)

        def put_part(n: int) -> bool:
            return put(records.part_key(offer.round, offer.peer, hashes[n]), parts[n])

        if all(self._store.clock.parallel(put_part, range(1, len(parts)))):
            put(offer.key, header.encode() + b"\n" + parts[0])

    def forget_unreadable(self) -> list[str]:
        """Drops the verdicts that a repair would change, and gives the objects concerned."""
        keys: list[str] = []
        for key, verdict in list(self.verdicts.items()):
            if isinstance(verdict, Rejection) and verdict.unreadable:
                keys += verdict.unreadable
                del self.verdicts[key]
        return keys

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

    def _verdict(self, header: Header, parts: list[Measure | Rejection]) -> Delivery | Rejection:
        measures = [part for part in parts if isinstance(part, Measure)]
        if faults := [part for part in parts if isinstance(part, Rejection)]:
            unreadable = tuple(key for fault in faults for key in fault.unreadable)
            final = (fault for fault in faults if not fault.unreadable)
            return next(final, faults[0]._replace(unreadable=unreadable))
        return Delivery(header, Measure.joined(measures), lambda n: self._part(header, n))

    def _download(self, key: str, limit: int, check: Callable[[bytes], object]) -> bytes:
        """An object that passes `check`. A copy on disk is checked too."""
        reason = Invalid()
        for tries in range(_READS + 1):
            data = self._store.get(key, limit) if tries else self._holdings.get(key)
            if data is None and not tries:
                continue
            if data is None and tries == _READS and self._left_behind():
                raise Pruned([key])
            try:
                if not data:
                    raise Invalid("missing, empty or oversized")
                check(data)
            except Invalid as error:
                reason = error
                continue
            if tries:
                self._holdings.keep(self._round, key, data)
            return data
        raise Unreadable(str(reason), [key])

    def _first(self, key: str) -> tuple[Header, bytes]:
        opened = []

        def check(data: bytes) -> None:
            opened.append(judging.open_payload(self._charter.terms, self._round, key, data))

        limits = self._shared.payload_limits
        self._download(key, 4096 + 70 * len(limits) + limits[0], check)
        return opened[0]

    def _header(self, key: str) -> Header | Rejection:
        try:
            header, _ = self._first(key)
        except Invalid as error:
            return Rejection(str(error), owned=False, unreadable=(key,))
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
            part = (self._holdings.get(header.offer.key) or b"").partition(b"\n")[2]
            intact = records.sha256(part) == header.parts[0]
            return part if intact else self._first(header.offer.key)[1]
        key = records.part_key(self._round, header.offer.peer, header.parts[n])
        return self._download(key, self._shared.payload_limits[n], check)

    def _measure(self, header: Header, n: int) -> Measure | Rejection:
        try:
            return self._shared.measure(n, self._part(header, n))
        except Invalid as error:
            keys = error.keys if isinstance(error, Unreadable) else ()
            return Rejection(str(error), owned=True, unreadable=tuple(keys))
