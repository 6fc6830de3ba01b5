"""The defaults of the outer step. docs/results.md has the measurements behind them."""

from typing import NamedTuple

STRIDE = 1.5


class Feedback(NamedTuple):
    """How a replica uses its error buffer."""

    decay: float
    step_ahead: float


PUBLISHED = Feedback(0.95, 0.0)


def feedback(sync_every: int) -> Feedback:
    """β and γ to go with a stride."""
    return Feedback(round(1 - 0.1 * (sync_every / 15) ** 0.45, 2) if sync_every < 500 else 0.5, 0.4)
