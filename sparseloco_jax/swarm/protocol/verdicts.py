"""A round's objects as a peer sees them: its own payload, the listing, and the verdicts."""

import dataclasses
import re
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from sparseloco_jax.swarm.protocol import records
from sparseloco_jax.swarm.protocol.records import Header
from sparseloco_jax.swarm.protocol.shared_state import Measure, Read


class Pending(NamedTuple):
    """A payload that has left the error buffer. Save it with the buffer before `exchange`."""

    round: int
    tokens: int
    parts: Sequence[bytes]
    training_ms: int = 0
    exchange_ms: int = 0

    @property
    def content(self) -> str:
        return records.root(map(records.sha256, self.parts))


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


class Listing(NamedTuple):
    """A round's folder."""

    present: frozenset[str]
    payloads: dict[str, list[str]]
    attempts: frozenset[int]

    @classmethod
    def of(cls, keys: Iterable[str]) -> "Listing":
        present, attempts = set(), set()
        payloads: dict[str, list[str]] = {}
        for key in keys:
            if match := re.fullmatch(r"rounds/\d+/present/([0-9a-f]{64})", key):
                present.add(match[1])
            elif match := re.fullmatch(r"rounds/\d+/payloads/([0-9a-f]{64})-[0-9a-f]{64}", key):
                payloads.setdefault(match[1], []).append(key)
            elif match := re.fullmatch(r"rounds/\d+/manifest\.(0|[1-9][0-9]{0,8})", key):
                attempts.add(int(match[1]))
        return cls(frozenset(present), payloads, frozenset(attempts))
