"""What the protocol needs from the state that peers share. It never looks inside."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

from sparseloco_jax.swarm.protocol.rules import Rules

ONE = 2**16
"""The weight of a full round, and the clip factor that changes nothing."""
Read = Callable[[int], bytes]
"""Gives a part, by its number."""
SKETCH = 1024


class Measure(NamedTuple):
    """A payload, or a part of one, in numbers. All machines agree on them, but for the sketch."""

    squares: int
    """The sum of squares, in a fixed unit."""
    peaks: tuple[float, ...]
    """The largest magnitude in each strip."""
    fourths: int = 0
    """The sum of fourth powers, in the square of that unit."""
    sketch: tuple[int, ...] = ()
    """A sample of its indices: the `SKETCH` smallest of their hashes, in order."""

    @classmethod
    def joined(cls, parts: Sequence["Measure"]) -> "Measure":
        return cls(
            sum(part.squares for part in parts),
            tuple(peak for part in parts for peak in part.peaks),
            sum(part.fourths for part in parts),
            tuple(sorted(index for part in parts for index in part.sketch)[:SKETCH]),
        )


class Share(NamedTuple):
    """A payload as it enters the average."""

    read: Read
    weight: int
    clip: int


class SharedState(Protocol):
    """The anchor and the outer optimizer's state."""

    model: str
    """Equal for peers that can train together."""
    payload_limits: list[int]
    """The most bytes in each part of a payload."""
    snapshot_limits: list[int]

    def enter(self, rules: Rules) -> None:
        """Is told of the round that `payload_limits`, `measure`, `gains` and `apply` are for."""

    def hashes(self) -> Sequence[str]:
        """Of each part of a snapshot of the state. Their root names the state."""

    def freeze(self) -> Read:
        """The parts of a snapshot, which later rounds do not change."""

    def restore(self, read: Read) -> None:
        """Takes on a snapshot. If `read` raises, nothing has changed."""

    def measure(self, part: int, data: bytes) -> Measure:
        """Validates a part of a payload in full, or raises `Invalid`."""

    def apply(self, shares: Sequence[Share], exponents: Sequence[int]) -> None: ...

    def gains(self, shares: Sequence[Share]) -> Sequence[float]:
        """How much each payload, on its own, lowers the held-out loss."""
