"""What the loop needs from a way of exchanging payloads."""

import abc
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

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


class Transport(abc.ABC):
    """Holds a run's state, and takes it through rounds. All hosts call it alike."""

    config: Config
    """The settings in force. Only a swarm's change on the way."""
    position: Position
    """Where the last round ended; at first, where the run was resumed or joined."""

    @property
    @abc.abstractmethod
    def anchor(self) -> Any:
        """The agreed weights at `position`, in the engine's shardings."""

    @property
    def finished(self) -> bool:
        return self.position.step >= self.config.steps

    @abc.abstractmethod
    def round(self) -> dict[str, Any] | None:
        """Trains and exchanges once. None if it gave up because a stop was requested.

        Gives the round's metrics: `bytes_sent`, and after any steps `train_loss`, which is NaN if
        none was finite.
        """

    def log(self, record: Mapping[str, Any]) -> None:  # noqa: B027
        """Is shown each round's whole record."""

    def save(self) -> None:  # noqa: B027
        """Starts to store what a restart needs."""

    def close(self) -> None:  # noqa: B027
        """Finishes storing."""


Connect = Callable[[Run], Transport]
