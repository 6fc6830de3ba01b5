"""Compiled programs that outlive a run. A small run takes about as long to compile as to train."""

import copy
import functools
from typing import Any

from jax.sharding import Mesh, NamedSharding

from sparseloco_jax import settings
from sparseloco_jax.training.config import Config
from sparseloco_jax.training.engine import SHARED, Engine
from sparseloco_jax.training.methods import Rates, build_method


def any_rates(config: Config) -> Config:
    """The same config for all that differ only in their rates and their seed."""
    alike: dict[str, Any] = {"out": "any", "inner": {"learning_rate": 1}, "compress": {"decay": 1}}
    alike["outer"] = {"learning_rate": 1, "step_ahead": 1}
    if config.compress.selection != "random_k":  # Whose seed is a constant of the program.
        alike["seed"] = 0
    return settings.updated(config, alike)


class _AnyRates(Engine):
    """Its `round` takes the rates as a first argument."""

    def __init__(self, config: Config, mesh: Mesh) -> None:
        super().__init__(config, mesh)
        out_shardings = self.shardings, NamedSharding(mesh, SHARED)
        self.round = self.jit(self._round_at, donate_argnums=1, out_shardings=out_shardings)

    def _round_at(self, rates: Rates, *args: Any) -> Any:
        tuned = copy.copy(self)
        tuned.method = build_method(self.config, rates)
        return tuned._round(*args)


_compiled = functools.lru_cache(maxsize=1)(_AnyRates)


class SweepEngine(Engine):
    """Takes the programs of the run before, if the two differ only in rates and seed."""

    def __init__(self, config: Config, mesh: Mesh) -> None:
        super().__init__(config, mesh)
        programs = _compiled(any_rates(config), mesh)
        self.round = functools.partial(programs.round, Rates.of(config))
        self.random_state, self.evaluate = programs.random_state, programs.evaluate
