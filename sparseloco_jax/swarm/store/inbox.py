"""The verdicts on a round's payloads."""

from collections.abc import Callable, Iterable, Sequence

from sparseloco_jax.swarm.protocol import judging, records
from sparseloco_jax.swarm.protocol.keys import Key
from sparseloco_jax.swarm.protocol.records import Absent, Agreement, Header, Invalid, Offer
from sparseloco_jax.swarm.protocol.shared_state import Measure
from sparseloco_jax.swarm.protocol.verdicts import Delivery, Pending, Rejection
from sparseloco_jax.swarm.store.charter import Charter
from sparseloco_jax.swarm.store.depot import Fault, Source
from sparseloco_jax.swarm.store.depots import Depots

ANOTHER_STATE = "made for another state"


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
        depots: Depots,
        left_behind: Callable[[], bool],
    ) -> None:
        self._charter, self._depots, self._left_behind = charter, depots, left_behind
        self._round, self._parent = agreement.round, agreement.hash
        self.verdicts: dict[str, Delivery | Rejection] = {}

    def upload(self, offer: Offer, pending: Pending, key: Key) -> None:
        header = Header(records.FORMAT, offer, offer.sign(key), pending.part_hashes)
        self._depots.upload(header, pending.parts)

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
        keys = [key for key in keys if key not in self.verdicts]
        headers, opened = {}, self._charter.store.clock.parallel(self._header, keys)
        for key, found in zip(keys, opened, strict=True):
            if isinstance(found, Rejection):
                self.verdicts[key] = found
            else:
                headers[key] = found
        checked = self._depots.check(list(headers.values()))
        for (key, header), parts in zip(headers.items(), checked, strict=True):
            self.verdicts[key] = self._verdict(header, parts)

    def _verdict(self, header: Header, parts: list[Measure | Fault]) -> Delivery | Rejection:
        faults = [part for part in parts if isinstance(part, Fault)]
        unreadable = tuple(key for fault in faults for key in fault.unreadable)
        if any(fault.absent for fault in faults) and self._left_behind():
            raise Pruned(unreadable)
        if final := [fault for fault in faults if not fault.unreadable]:
            return Rejection(final[0].reason, owned=True)
        if faults:
            return Rejection(faults[0].reason, owned=True, unreadable=unreadable)
        measure = Measure.joined([part for part in parts if isinstance(part, Measure)])
        return Delivery(header, measure, Source(header, self._depots.own))

    def _header(self, key: str) -> Header | Rejection:
        def opened(data: bytes) -> Header:
            return judging.open_payload(self._charter.terms, self._round, key, data)[0]

        depot = self._depots.own
        try:
            header = opened(depot.download(self._round, key, depot.header_limit, opened))
        except Invalid as error:
            if isinstance(error, Absent) and self._left_behind():
                raise Pruned([key]) from None
            return Rejection(str(error), owned=False, unreadable=(key,))
        if header.offer.parent != self._parent:
            return Rejection(ANOTHER_STATE, owned=True)
        if len(header.parts) != len(depot.shared.payload_limits):
            return Rejection("made for another model", owned=True)
        return header
