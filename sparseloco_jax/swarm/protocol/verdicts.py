"""A payload as the protocol sees it: in hashes and numbers."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from sparseloco_jax.swarm.protocol import records
from sparseloco_jax.swarm.protocol.records import Header

SKETCH = 1024
ENTRY = np.dtype([("hash", "<u8"), ("value", "<f8")])
SCORE_STEP = 0.25
"""The share of a payload that is applied to score it. A whole one overshoots, honest or not."""
UNIT = 163
"""Sums of squares count in units of 2**(-2·UNIT), which makes even the smallest an integer."""


def norm_of(squares: int) -> float:
    """Rounded alike on every machine."""
    return math.sqrt(squares / 4**UNIT)


class Pending(NamedTuple):
    """This peer's payload, which has left the error buffer and is saved with it."""

    round: int
    tokens: int
    hashes: Sequence[str] = ()
    """Of its parts."""
    size: int = 0
    training_ms: int = 0
    exchange_ms: int = 0
    read: Sequence[int] = ()
    """For each corpus of the swarm's, the rows that this peer has read since its last turn."""
    own_rows: int = 0
    """All that it has ever read of data of its own."""
    length: float | None = None
    received: int = 0

    @property
    def content(self) -> str:
        return records.root(self.hashes)


def sampled(entries: np.ndarray) -> bytes:
    if len(entries) > SKETCH:
        entries = entries[np.argpartition(entries["hash"], SKETCH)[:SKETCH]]
    return entries[np.argsort(entries["hash"])].tobytes()


class Measure(NamedTuple):
    """A payload, or a part of one, in numbers. All machines agree on them, but for the sketch."""

    squares: int
    """The sum of squares."""
    peaks: tuple[float, ...]
    """The largest magnitude in each cell."""
    fourths: int = 0
    """The sum of fourth powers, in the square of that unit."""
    sketch: bytes = b""
    """A sample of its entries: those whose indices have the `SKETCH` smallest hashes, in order."""

    @property
    def entries(self) -> np.ndarray:
        return np.frombuffer(self.sketch, ENTRY)

    @classmethod
    def joined(cls, parts: Sequence["Measure"]) -> "Measure":
        return cls(
            sum(part.squares for part in parts),
            tuple(peak for part in parts for peak in part.peaks),
            sum(part.fourths for part in parts),
            sampled(np.frombuffer(b"".join(part.sketch for part in parts), ENTRY)),
        )


class Fault(NamedTuple):
    """Of one part of a payload."""

    reason: str
    unreadable: list[str]
    absent: bool


class Delivery(NamedTuple):
    """A payload that passed every check."""

    header: Header
    measure: Measure


class Rejection(NamedTuple):
    reason: str
    owned: bool
    """Whether its peer signed it for this round. If not, anyone may have put it there."""
    unreadable: tuple[str, ...] = ()
    """Its objects that are missing, or not as signed. If there are none, the verdict is final."""
