"""The defaults of the outer step. docs/results.md has the measurements behind them."""

import math
from typing import Any, NamedTuple

import jax.numpy as jnp
import optax

STRIDE = 1.8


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
    forgetting = 0.18 * (sync_every / 15) ** 0.15 * min(32 * density, 1) ** 0.5
    return Feedback(round(1 / (1 + forgetting), 2), 0.3)


def warmup_rounds(sync_every: int, rounds: int | None = None) -> int:
    """Until a stride has its full length, in a run of so many `rounds` if that is known."""
    usual = math.ceil(30 * math.sqrt(15 / sync_every))
    return usual if rounds is None else min(usual, rounds // 3)


def warmup(rounds: Any, rate: Any = 1.0) -> optax.Schedule:
    """From a quarter of `rate` to all of it. Long first steps do harm that a run never makes up."""
    return lambda count: rate * jnp.minimum(0.25 + 0.75 * count.astype(jnp.float32) / rounds, 1)
