"""What the protocol needs from the state that peers share. It never looks inside."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

import numpy as np

from sparseloco_jax.swarm.protocol.rules import Rules

ONE = 2**16
"""The weight of a full round, and the clip factor that changes nothing."""
Read = Callable[[int], bytes]
"""Gives a part, by its number."""
SKETCH = 1024
ENTRY = np.dtype([("hash", "<u8"), ("value", "<f8")])
SCORE_STEP = 0.25
"""The share of a payload that is applied to score it. A whole one overshoots, honest or not."""


def sampled(entries: np.ndarray) -> bytes:
    if len(entries) > SKETCH:
        entries = entries[np.argpartition(entries["hash"], SKETCH)[:SKETCH]]
    return entries[np.argsort(entries["hash"])].tobytes()


class Measure(NamedTuple):
    """A payload, or a part of one, in numbers. All machines agree on them, but for the sketch."""

    squares: int
    """The sum of squares, in a fixed unit."""
    peaks: tuple[float, ...]
    """The largest magnitude in each strip."""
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


class Share(NamedTuple):
    """A payload as it enters the average."""

    read: Read
    weight: int
    clip: int


class Duties(NamedTuple):
    """The numbers of the parts that fall to one of a peer's hosts, in order."""

    held: Sequence[int]
    sent: Sequence[int]
    """Those of `held` that no other host uploads."""


class SharedState(Protocol):
    """The anchor and the outer optimizer's state, or one host's share of them."""

    model: str
    """Equal for peers that can train together."""
    payload_limits: list[int]
    """The most bytes in each part of a payload."""
    snapshot_limits: list[int]
    in_place: bool
    """Whether a `restore` or an `apply` that fails leaves the state torn."""

    @property
    def payload_duties(self) -> Duties: ...

    @property
    def snapshot_duties(self) -> Duties: ...

    def enter(self, rules: Rules) -> None:
        """Is told of the round that payloads, and all that concerns them, are for."""

    def hashes(self) -> Sequence[str]:
        """Of each part of a snapshot; empty if another host has it. Their root names the state."""

    def freeze(self) -> Read:
        """The parts of a snapshot, which later rounds do not change."""

    def restore(self, read: Read) -> None: ...

    def plain(self, part: int, data: bytes) -> bytes:
        """A part of a payload, in the form that `measure` and `apply` read fastest."""

    def measure(self, part: int, data: bytes) -> Measure:
        """Validates a part of a payload in full, or raises `Invalid`."""

    def apply(self, shares: Sequence[Share], exponents: Sequence[int]) -> None: ...

    def try_out(self, share: Share | None) -> None:
        """Says which payload the next held-out loss is to include."""


class OnOneHost:
    """What a `SharedState` that one host holds whole has no need to say."""

    payload_limits: list[int]
    snapshot_limits: list[int]
    in_place = False

    @property
    def payload_duties(self) -> Duties:
        return Duties(*[range(len(self.payload_limits))] * 2)

    @property
    def snapshot_duties(self) -> Duties:
        return Duties(*[range(len(self.snapshot_limits))] * 2)

    def plain(self, part: int, data: bytes) -> bytes:
        return data
