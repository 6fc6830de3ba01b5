"""A round's objects as a peer sees them: its own payload, the listing, and the verdicts."""

import dataclasses
import itertools
import re
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from sparseloco_jax.errors import UserError
from sparseloco_jax.swarm.protocol import records
from sparseloco_jax.swarm.protocol.records import Header
from sparseloco_jax.swarm.protocol.shared_state import Measure, Read

_ADVICE = (
    "No whole snapshot comes after the damage. If a peer is still training, `sparseloco swarm "
    "verify STORE --repair` asks it to mend the store. If none is, restore from a backup."
)


class Damaged(UserError):
    """Objects that the swarm's history needs have rotted, or are gone."""

    def __init__(self, keys: Iterable[str], advice: str = _ADVICE) -> None:
        self.keys = list(dict.fromkeys(keys))
        self.final = False
        """Whether running peers have been asked for them, in vain."""
        names = ", ".join(self.keys[:5]) + " and more" * (len(self.keys) > 5)
        super().__init__(f"In the swarm's store, damaged or missing: {names}. {advice}")


class Pending(NamedTuple):
    """A payload that has left the error buffer. Save it with the buffer before `exchange`."""

    round: int
    tokens: int
    parts: Sequence[bytes]
    training_ms: int = 0
    exchange_ms: int = 0
    hashes: tuple[str, ...] = ()
    """Of all parts, where `parts` has only those of one host. `size` is then their bytes."""
    size: int = 0
    read: Sequence[int] = ()
    """For each corpus of the swarm's, the rows that this peer has read since its last turn."""
    own_rows: int = 0
    """All that it has ever read of data of its own."""

    @property
    def part_hashes(self) -> tuple[str, ...]:
        return self.hashes or tuple(map(records.sha256, self.parts))

    @property
    def content(self) -> str:
        return records.root(self.part_hashes)

    @property
    def bytes_sent(self) -> int:
        return self.size or sum(map(len, self.parts))


@dataclasses.dataclass(frozen=True)
class Delivery:
    """A payload that passed every check."""

    header: Header
    measure: Measure
    read: Read


class Rejection(NamedTuple):
    reason: str
    owned: bool
    """Whether its peer signed it for this round. If not, anyone may have put it there."""
    unreadable: tuple[str, ...] = ()
    """Its objects that are missing, or not as signed. If there are none, the verdict is final."""


class Listing(NamedTuple):
    """A round's folder."""

    present: frozenset[str]
    payloads: dict[str, list[str]]
    attempts: frozenset[int]
    wanted: frozenset[str]

    @property
    def free_attempt(self) -> int:
        return next(n for n in itertools.count() if n not in self.attempts)

    @classmethod
    def of(cls, keys: Iterable[str]) -> "Listing":
        present, attempts, wanted = set(), set(), set()
        payloads: dict[str, list[str]] = {}
        for key in keys:
            if match := re.fullmatch(r"rounds/\d+/present/([0-9a-f]{64})", key):
                present.add(match[1])
            elif match := re.fullmatch(r"rounds/\d+/payloads/([0-9a-f]{64})-[0-9a-f]{64}", key):
                payloads.setdefault(match[1], []).append(key)
            elif match := re.fullmatch(r"rounds/\d+/manifest\.(0|[1-9][0-9]{0,8})", key):
                attempts.add(int(match[1]))
            elif re.fullmatch(r"rounds/\d+/wanted/[0-9a-f]{64}", key):
                wanted.add(key)
        return cls(frozenset(present), payloads, frozenset(attempts), frozenset(wanted))
