"""The objects that a peer has checked, kept so that it can apply them and put them back."""

import zlib
from typing import NamedTuple, Protocol


class Spool(Protocol):
    """Where their bytes lie."""

    def get(self, key: str, /) -> bytes | None: ...
    def __setitem__(self, key: str, data: bytes, /) -> None: ...
    def __delitem__(self, key: str, /) -> None: ...
    def clear(self) -> None: ...


class _Entry(NamedTuple):
    round: int
    size: int
    checksum: int


class Holdings:
    """Those of the open round, and of up to `rounds` before it while they fit in `budget` bytes."""

    def __init__(self, spool: Spool, rounds: int, budget: int) -> None:
        self._spool, self._rounds, self._budget = spool, rounds, budget
        self._entries: dict[str, _Entry] = {}
        spool.clear()

    def keep(self, round: int, key: str, data: bytes) -> None:
        self._spool[key] = data
        self._entries[key] = _Entry(round, len(data), zlib.crc32(data))

    def get(self, key: str) -> bytes | None:
        """None too if this peer's own disk has damaged it."""
        data = self._spool.get(key) if key in self._entries else None
        return (
            data if data is not None and zlib.crc32(data) == self._entries[key].checksum else None
        )

    def starting_with(self, prefix: str) -> list[str]:
        return [key for key in self._entries if key.startswith(prefix)]

    def trim(self, open_round: int) -> None:
        size = 0
        for key, entry in sorted(self._entries.items(), key=lambda item: -item[1].round):
            size += entry.size
            if entry.round < open_round - self._rounds or size > self._budget:
                del self._entries[key]
                del self._spool[key]
