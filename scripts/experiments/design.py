"""An experiment's file: its rows, and the runs that each needs."""

import math
import tomllib
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from scripts.experiments.tuning import tuned
from sparseloco_jax.errors import UserError
from sparseloco_jax.training import settings
from sparseloco_jax.training.config import Config
from sparseloco_jax.training.methods import Rates, with_defaults

FOLDER = Path(__file__).parents[2] / "configs" / "experiments"
TUNING_SEED = 100
"""Apart from the reported seeds, so that a lucky trial is not reported as a result."""

Result = dict[str, Any]
Measure = Callable[[Config, bool], Result | None]
"""The result of a config, with cosines or without; None if there is none yet."""


class Row(NamedTuple):
    name: str
    set: dict[str, Any]
    """Settings that differ from the scale's. Its rates are where tuning starts."""
    like: str | None = None
    """A tuned row whose rates this one takes instead."""
    cosines: bool = False
    """Record the accumulators' cosines, on the first seed."""


class Experiment(NamedTuple):
    name: str
    question: str
    seeds: list[int]
    rows: list[Row]


class Outcome(NamedTuple):
    row: Row
    config: Config | None
    """With the tuned rates; None while trials are missing."""
    results: list[Result]


def names() -> list[str]:
    return sorted(path.stem for path in FOLDER.glob("*.toml") if path.stem != "scale")


def load(name: str) -> Experiment:
    path = FOLDER / f"{name}.toml" if name in names() else Path(name)
    if not path.is_file():
        raise UserError(f"{name} is no file and no experiment. Known: {', '.join(names())}.")
    try:
        values = tomllib.loads(path.read_text("utf-8-sig"))
        rows = [Row(**{"set": {}, **row}) for row in values.pop("row")]
        experiment = Experiment(path.stem, rows=rows, **values)
    except (ValueError, KeyError, TypeError) as error:
        raise UserError(f"{path} is not an experiment: {error}") from error
    for row in rows:
        if row.like not in [None, *(other.name for other in rows if other.like is None)]:
            raise UserError(f"{path}: {row.name!r} is like {row.like!r}, which is no tuned row.")
    if TUNING_SEED in experiment.seeds:
        raise UserError(f"{path}: seed {TUNING_SEED} is kept for tuning.")
    return experiment


def row_config(row: Row, scale: Config) -> Config:
    """The row's settings. Another number of replicas shares the same tokens in each step."""
    config = settings.updated(scale, row.set)
    batch, rest = divmod(scale.data.batch_size * scale.replicas, config.replicas)
    if rest:
        raise UserError(f"{row.name!r}: its replicas do not divide the scale's sequences per step.")
    return with_defaults(settings.updated(config, {"data": {"batch_size": batch}}))


def loss(result: Result) -> float:
    return math.inf if result["val_loss"] is None else result["val_loss"]


def _at(config: Config, rates: Rates, seed: int) -> Config:
    changes = {"inner": {"learning_rate": rates.inner}, "outer": {"learning_rate": rates.outer}}
    return settings.updated(config, {**changes, "seed": seed})


def outcome(experiment: Experiment, row: Row, scale: Config, measure: Measure) -> Outcome:
    """Tunes the row on one seed, and measures its best rates on the experiment's seeds."""
    model = next(other for other in experiment.rows if other.name == (row.like or row.name))
    start, config = row_config(model, scale), row_config(row, scale)

    def trial(rates: Rates) -> float | None:
        result = measure(_at(start, rates, TUNING_SEED), False)
        return None if result is None else loss(result)

    if (rates := tuned(Rates.of(start), trial)) is None:
        return Outcome(row, None, [])
    results = [
        measure(_at(config, rates, seed), row.cosines and seed == experiment.seeds[0])
        for seed in experiment.seeds
    ]
    return Outcome(row, _at(config, rates, config.seed), [result for result in results if result])
