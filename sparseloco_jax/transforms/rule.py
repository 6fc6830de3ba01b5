"""The defaults of the outer step. docs/results.md has the measurements behind them."""

from typing import NamedTuple

STRIDE = 1.4


class Feedback(NamedTuple):
    """How a replica uses its error buffer."""

    decay: float
    step_ahead: float


PUBLISHED = Feedback(0.95, 0.0)


def feedback(sync_every: int, density: float = 1 / 32) -> Feedback:
    """β and γ to go with a stride, for payloads that hold this share of the entries.

    The buffer should forget sooner where rounds are long, and later where an entry waits long for
    its turn.
    """
    forgetting = 0.18 * (sync_every / 15) ** 0.4 * (32 * density) ** 0.5
    return Feedback(round(1 / (1 + forgetting), 2), 0.3)
