"""The rules of a swarm, which its founder sets once."""

import dataclasses
from typing import Any

from sparseloco_jax.errors import UserError


@dataclasses.dataclass(frozen=True)
class Settings:
    """The rules of a swarm. They are fixed when it is created."""

    quorum: int = 2
    """Valid payloads that a round needs. Set it above the number of peers that may be dishonest."""
    grace: float = 10.0
    """Seconds to wait for the others once a quorum has delivered. In a swarm with long rounds,
    peers wait a quarter of a round instead."""
    cap: int = 20
    """Most contributors to one round. Peers take turns."""
    clip: float = 2.0
    """A payload's norm is cut to this multiple of the round's median."""
    score: bool = False
    """Leave out payloads that do much worse than the others on held-out data."""
    snapshot_every: int = 10
    """Rounds between the snapshots from which peers join."""
    slots: int = 32
    """Most peers admitted at one time. The data is cut into this many disjoint parts."""

    def __post_init__(self) -> None:
        def check(name: str, low: float, high: float, kind: Any = int) -> None:
            value = getattr(self, name)
            if type(value) not in (kind, int) or not low <= value <= high:
                what = "an integer" if kind is int else "a number"
                raise UserError(f"{name} must be {what} from {low} to {high}, not {value!r}.")

        if type(self.score) is not bool:
            raise UserError(f"score must be True or False, not {self.score!r}.")
        check("slots", 1, 4096)
        check("cap", 1, 1024)
        check("quorum", 1, 1024)
        check("grace", 0.01, 86400, float)
        check("clip", 1, 1000, float)
        check("snapshot_every", 1, 10**6)
        if self.quorum > min(self.cap, self.slots):
            raise UserError(
                f"A quorum of {self.quorum} could never be met: it must not exceed cap "
                f"({self.cap}) or slots ({self.slots})."
            )
