"""An experiment's file: its rows, and the runs that each needs."""

import math
import tomllib
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from scripts.experiments.tuning import tuned
from sparseloco_jax import settings
from sparseloco_jax.errors import UserError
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
    """An earlier, tuned row whose rates this one takes instead."""
    against: str | None = None
    """The row from which its difference is shown. Default: the first."""
    cosines: bool = False
    """Record the accumulators' cosines, on the first seed."""


class Experiment(NamedTuple):
    name: str
    question: str
    seeds: list[int]
    rows: list[Row]
    plot_bytes: bool = False
    """Plot the loss against the bytes sent, rather than row by row."""


class Outcome(NamedTuple):
    row: Row
    config: Config | None
    """With the tuned rates; None while trials are missing."""
    results: list[Result]
    tried: tuple[Rates, ...] = ()
    """In tuning this row, if it has been tuned."""

    @property
    def losses(self) -> list[float]:
        return [loss(result) for result in self.results]

    @property
    def finite(self) -> bool:
        return bool(self.results) and math.inf not in self.losses

    @property
    def cosines(self) -> dict[str, list[float]]:
        return self.results[0]["cosines"] if self.results else {}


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
    for number, row in enumerate(rows):
        if row.like not in [None, *(other.name for other in rows[:number] if other.like is None)]:
            raise UserError(f"{path}: {row.like!r} is no tuned row above {row.name!r}.")
        if row.against not in [None, *(other.name for other in rows)]:
            raise UserError(f"{path}: {row.name!r} is against {row.against!r}, which is no row.")
    if not rows or not experiment.seeds:
        raise UserError(f"{path} needs at least one row and one seed.")
    if TUNING_SEED in experiment.seeds:
        raise UserError(f"{path}: seed {TUNING_SEED} is kept for tuning.")
    return experiment


def fitting(experiment: Experiment, scale: Config) -> Experiment:
    """Without the rows whose replicas cannot share the scale's sequences evenly."""
    rows, sequences = [], scale.data.batch_size * scale.replicas
    for row in experiment.rows:
        config = settings.updated(scale, row.set)
        if config.data != scale.data or config.steps != scale.steps:
            raise UserError(f"{row.name!r}: all rows take their data and steps from the scale.")
        if sequences % config.replicas or row.like not in [None, *(kept.name for kept in rows)]:
            print(f"Leaving out {row.name!r}: the scale has {sequences} sequences in a step.")
        else:
            rows.append(row)
    return experiment._replace(rows=rows)


def row_config(row: Row, scale: Config) -> Config:
    """The row's settings. Another number of replicas shares the same tokens in each step."""
    config = settings.updated(scale, row.set)
    batch = scale.data.batch_size * scale.replicas // config.replicas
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

    tried: list[Rates] = []

    def trial(rates: Rates) -> float | None:
        tried.append(rates)
        result = measure(_at(start, rates, TUNING_SEED), False)
        return None if result is None else loss(result)

    if (rates := tuned(Rates.of(start), trial)) is None:
        return Outcome(row, None, [])
    results = [
        measure(_at(config, rates, seed), row.cosines and seed == experiment.seeds[0])
        for seed in experiment.seeds
    ]
    found = [result for result in results if result]
    return Outcome(row, _at(config, rates, config.seed), found, () if row.like else tuple(tried))
