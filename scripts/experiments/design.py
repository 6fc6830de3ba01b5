"""An experiment's file: its rows, and how each is tuned."""

import itertools
import math
import tomllib
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from sparseloco_jax.errors import UserError
from sparseloco_jax.training import settings
from sparseloco_jax.training.config import Config
from sparseloco_jax.training.methods import with_defaults

FOLDER = Path(__file__).parents[2] / "configs" / "experiments"
TRIALS = 6
"""Every tuned row gets this many runs, no more and no fewer."""
TUNING_SEED = 100
"""Apart from the reported seeds, so that a lucky trial is not reported as a result."""

Result = dict[str, Any]
Measure = Callable[[Config, bool], Result | None]
"""The result of a config, with cosines or without; None if there is none yet."""


class Row(NamedTuple):
    name: str
    set: dict[str, Any]
    """Settings that differ from the scale's."""
    inner: list[float]
    """Inner rates to try, as multiples of the scale's."""
    outer: list[float]
    """Outer rates to try, if the method has one."""
    like: str | None = None
    """An earlier row whose tuned rates this one takes instead."""
    cosines: bool = False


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
        rows = [Row(**{"set": {}, "inner": [], "outer": [], **row}) for row in values.pop("row")]
        experiment = Experiment(path.stem, rows=rows, **values)
    except (ValueError, KeyError, TypeError) as error:
        raise UserError(f"{path} is not an experiment: {error}") from error
    for number, row in enumerate(rows):
        if row.like is None and len(row.inner) * max(len(row.outer), 1) != TRIALS:
            raise UserError(f"{path}: {row.name!r} must try exactly {TRIALS} pairs of rates.")
        if row.like is not None and row.like not in [other.name for other in rows[:number]]:
            raise UserError(f"{path}: {row.name!r} is like {row.like!r}, which is no earlier row.")
    return experiment


def _with_rates(config: Config, inner: float, outer: float | None) -> Config:
    rates = {"inner": {"learning_rate": inner}, "outer": {"learning_rate": outer}}
    return with_defaults(settings.updated(config, rates))


def row_config(row: Row, scale: Config) -> Config:
    """The row's settings. Another number of replicas shares the same tokens in each step."""
    config = settings.updated(scale, row.set)
    batch, rest = divmod(scale.data.batch_size * scale.replicas, config.replicas)
    if rest:
        raise UserError(f"{row.name!r}: its replicas do not divide the scale's sequences per step.")
    return settings.updated(config, {"data": {"batch_size": batch}})


def loss(result: Result) -> float:
    return math.inf if result["val_loss"] is None else result["val_loss"]


def outcomes(experiment: Experiment, scale: Config, measure: Measure) -> list[Outcome]:
    """Tunes each row on one seed, and measures its best rates on the experiment's seeds."""
    done: dict[str, Outcome] = {}
    for row in experiment.rows:
        config, best = row_config(row, scale), None
        if row.like is None:
            trials = [
                _with_rates(config, float(f"{inner * scale.inner.learning_rate:.6g}"), outer)
                for inner, outer in itertools.product(row.inner, row.outer or [None])
            ]
            tried = [measure(settings.updated(t, {"seed": TUNING_SEED}), False) for t in trials]
            if None not in tried:
                losses = [loss(result) for result in tried if result]
                best = trials[losses.index(min(losses))]
        elif (model := done[row.like].config) is not None:
            best = _with_rates(config, model.inner.learning_rate, model.outer.learning_rate)
        seeded = [settings.updated(best, {"seed": s}) for s in experiment.seeds] if best else []
        results = [measure(config, row.cosines) for config in seeded]
        done[row.name] = Outcome(row, best, [result for result in results if result])
    return list(done.values())
