"""Compiled programs that outlive a run. A small run takes about as long to compile as to train."""

import copy
import functools
from collections.abc import Callable
from typing import Any

from jax.sharding import Mesh

from sparseloco_jax import settings
from sparseloco_jax.training.config import Config
from sparseloco_jax.training.engine import Engine
from sparseloco_jax.training.methods import Rates, build_method


def any_rates(config: Config) -> Config:
    """The same config for all that differ only in their rates and their seed."""
    alike: dict[str, Any] = {"out": "any", "inner": {"learning_rate": 1}, "compress": {"decay": 1}}
    alike["outer"] = {"learning_rate": 1, "step_ahead": 1}
    alike["outer"] |= {n: int(bool(getattr(config.outer, n))) for n in ("stride", "warmup_rounds")}
    if config.compress.selection != "random_k":  # Whose seed is a constant of the program.
        alike["seed"] = 0
    return settings.updated(config, alike)


_PROGRAMS = "stretch", "exchange", "synced_round"


class _AnyRates(Engine):
    """The programs of its rounds take the rates as a last argument."""

    def jit(self, function: Callable[..., Any], **options: Any) -> Any:
        def at_rates(*args: Any) -> Any:
            tuned = copy.copy(self)
            tuned.method = build_method(self.config, args[-1])
            return getattr(tuned, function.__name__)(*args[:-1])

        has_rates = function.__name__.lstrip("_") in _PROGRAMS
        return super().jit(at_rates if has_rates else function, **options)


def _at(program: Callable[..., Any], rates: Rates, *args: Any) -> Any:
    return program(*args, rates)


_compiled = functools.lru_cache(maxsize=1)(_AnyRates)


class SweepEngine(Engine):
    """Takes the programs of the run before, if the two differ only in rates and seed."""

    def __init__(self, config: Config, mesh: Mesh, frozen: Any = None) -> None:
        super().__init__(config, mesh, frozen=frozen)
        programs = _compiled(any_rates(config), mesh)
        for name in _PROGRAMS:
            setattr(self, name, functools.partial(_at, getattr(programs, name), Rates.of(config)))
        self.first_tally = programs.first_tally
        self.random_state, self.weighted_loss = programs.random_state, programs.weighted_loss
