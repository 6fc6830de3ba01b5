"""What the loop needs from a way of exchanging payloads."""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

from sparseloco_jax.data import Corpus
from sparseloco_jax.training.config import Config
from sparseloco_jax.training.engine import Engine
from sparseloco_jax.training.state import Position


class Run(NamedTuple):
    """What a transport is given. `config.out` is locked for this run."""

    config: Config
    corpus: Corpus
    engine: Engine
    stop_requested: Callable[[], int]
    """The signal that this process has had, SIGTERM or Ctrl-C, or 0."""


class Transport(Protocol):
    """Holds a run's state, and takes it through rounds. All hosts call it alike."""

    @property
    def position(self) -> Position:
        """Where the last round ended; at first, where the run was resumed or joined."""

    @property
    def anchor(self) -> Any:
        """The agreed weights at `position`, in the engine's shardings."""

    def round(self) -> dict[str, Any] | None:
        """Trains and exchanges once. None if it gave up because a stop was requested.

        Gives the round's metrics: at least `train_loss`, NaN if no step was finite, and
        `bytes_sent`.
        """

    def save(self) -> None:
        """Starts to store what a restart needs."""

    def close(self) -> None:
        """Finishes storing."""


Connect = Callable[[Run], Transport]
