"""A log that the founder signs. Each entry names the one before, and is stored twice."""

import re
from collections.abc import Callable
from typing import Generic, TypeVar

from sparseloco_jax.errors import UserError
from sparseloco_jax.swarm.protocol import records
from sparseloco_jax.swarm.protocol.records import Amendment, Handover, Invalid, Record
from sparseloco_jax.swarm.protocol.verdicts import Damaged
from sparseloco_jax.swarm.store.retries import Store

COPIES = "copies/"
"""The founder's records lie here too. Nothing else would show that the newest was lost."""
UPGRADE = "The swarm has rules that this release does not know. Upgrade."
E = TypeVar("E", Amendment, Handover)
R = TypeVar("R", bound=Record)


def numbers(store: Store, folder: str) -> set[int]:
    """Those that have an object in a folder, valid or not."""
    found = (re.fullmatch(folder + r"/([1-9][0-9]{0,8})", key) for key in store.keys(folder))
    return {int(match[1]) for match in found if match}


def founders_record(data: bytes, kind: type[R], founder: str) -> R | None:
    """None unless the founder signed it. To pass over one that is not understood would misread."""
    try:
        record, signer = records.open_signed(data, kind)
    except Invalid:
        if records.signer_of(data, kind) == founder and records.format_of(data) == records.FORMAT:
            raise UserError(UPGRADE) from None
        return None
    if isinstance(record, Amendment) and signer == founder and not record.understood:
        raise UserError(UPGRADE)
    return record if signer == founder else None


class Log(Generic[E]):
    """Its numbers may have gaps, where someone else had written junk."""

    def __init__(
        self,
        store: Store,
        folder: str,
        kind: type[E],
        run: str,
        signers_of: Callable[[int], list[str]],
        *,
        writes: bool,
    ) -> None:
        self._store, self.folder, self._run, self._writes = store, folder, run, writes
        self._kind: type[E] = kind
        self._signers_of = signers_of
        self.entries: list[E] = []
        self.held: dict[str, bytes] = {}
        """The good bytes of each entry, by its name."""
        self.extended: Callable[[], None] = lambda: None

    @property
    def last(self) -> int:
        return self.entries[-1].number if self.entries else 0

    @property
    def head(self) -> str:
        return self.entries[-1].hash if self.entries else self._run

    def free_number(self) -> int:
        taken, number = numbers(self._store, self.folder), self.last + 1
        while number in taken:
            number += 1
        return number

    def refresh(self, *, copies: bool = True) -> None:
        """Reads the new entries. Without `copies`, one request is enough if there are none."""
        copied = numbers(self._store, COPIES + self.folder) if copies else set()
        for number in sorted(numbers(self._store, self.folder) | copied):
            if number > self.last:
                self._read(number, copied=number in copied)

    def _read(self, number: int, *, copied: bool) -> None:
        key, signers, remains = f"{self.folder}/{number}", self._signers_of(number), False
        for name in key, COPIES + key, key:  # The first download may be damaged.
            data = self._store.get(name, records.LARGEST) or b""
            for signer in signers:
                entry = founders_record(data, self._kind, signer)
                if entry and entry.number == number and self.extend(entry, data):
                    return
                remains |= bool(data) and records.remains_of(data, self._kind, signer)
        if remains and copied:
            raise Damaged([key], "The founder wrote it. Restore it or its copy from a backup.")

    def extend(self, entry: E, data: bytes) -> bool:
        """Takes an entry that the founder signed, if it comes next, and sees that it is stored."""
        if entry.run != self._run or entry.number <= self.last:
            return False
        if entry.previous != self.head:
            if entry.previous in (self._run, *(earlier.hash for earlier in self.entries)):
                return False
            raise Damaged([f"{self.folder}/{self.last + 1}"])
        key = f"{self.folder}/{entry.number}"
        for name in (key, COPIES + key) if self._writes else ():
            if self._store.get(name, records.LARGEST) != data:
                self._store.mend(name, data)
        if entry.number > self.last:  # Or another thread has been quicker.
            self.held[key] = data
            self.entries.append(entry)
            self.extended()
        return True
