"""An experiment's file: its rows, and the runs that each needs."""

import dataclasses
import math
import tomllib
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from scripts.experiments.store import Job, Result, Store
from scripts.experiments.tuning import LADDERS, Point, tuned
from sparseloco_jax import settings
from sparseloco_jax.errors import UserError
from sparseloco_jax.training.config import Config
from sparseloco_jax.training.methods import with_defaults
from sparseloco_jax.training.presets import load_config

FOLDER = Path(__file__).parents[2] / "configs" / "experiments"
SCALES = FOLDER / "scales"
TUNING_SEED = 100
"""Apart from the reported seeds, so that a lucky trial is not reported as a result."""

Measure = Callable[[Job], Result | None]
"""The result of a run; None if there is none yet."""


@dataclasses.dataclass(frozen=True)
class Row:
    name: str
    set: dict = dataclasses.field(default_factory=dict)
    """Settings that differ from the scale's. A search starts from them."""
    hold: tuple[str, ...] = ()
    """Settings that the search leaves as they are."""
    like: str | None = None
    """An earlier, tuned row whose tuned values this one takes instead."""
    against: tuple[str, ...] = ()
    """The row from which its difference is shown, or the best of several. Default: the first."""
    measure: bool = True
    """False: the row is only tuned."""
    late: int = 0
    """The steps after which each sync's result arrives."""
    cosines: bool = False
    """Record the accumulators' cosines, on the first seed."""

    def __post_init__(self) -> None:
        settings.check(self, "row.")


@dataclasses.dataclass(frozen=True)
class Experiment:
    name: str
    question: str
    rows: tuple[Row, ...]
    seeds: tuple[int, ...] = (0, 1, 2)
    scale: str = "bed"
    set: dict = dataclasses.field(default_factory=dict)
    """Settings of all rows that differ from the scale's."""
    native: bool = False
    """Take the inner steps in C, unless another scale is asked for."""
    tune: bool = True
    """False: the rows hold the values for the experiment's own scale. Others are still tuned."""
    plot_bytes: bool = False
    """Plot the loss against the bytes sent, rather than row by row."""

    def __post_init__(self) -> None:
        settings.check(self)


class Outcome(NamedTuple):
    row: Row
    config: Config | None
    """With the tuned values; None while trials are missing."""
    by_seed: dict[int, Result]
    trials: list[tuple[Point, Result]]
    """Of this row's own search, so far."""

    @property
    def results(self) -> list[Result]:
        return list(self.by_seed.values())

    @property
    def runs(self) -> list[Result]:
        """All that it rests on."""
        return [*(result for _, result in self.trials), *self.results]

    @property
    def losses(self) -> list[float]:
        return [loss(result) for result in self.results]

    @property
    def finite(self) -> bool:
        return bool(self.results) and math.inf not in self.losses

    @property
    def cosines(self) -> dict[str, list[float]]:
        return self.results[0].get("cosines", {}) if self.results else {}


def names() -> list[str]:
    return sorted(path.stem for path in FOLDER.glob("*.toml"))


def load_scale(name: str) -> Config:
    """One of `SCALES`, a preset or a file."""
    own = SCALES / f"{name}.toml"
    return load_config(str(own) if own.is_file() else name)


def load(name: str) -> Experiment:
    path = FOLDER / f"{name}.toml" if name in names() else Path(name)
    if not path.is_file():
        raise UserError(f"{name} is no file and no experiment. Known: {', '.join(names())}.")
    try:
        values = tomllib.loads(path.read_text("utf-8-sig"))
        rows = tuple(settings.updated(Row(row["name"]), row) for row in values.pop("row"))
        experiment = settings.updated(Experiment(path.stem, values["question"], rows), values)
    except KeyError as error:
        raise UserError(f"{path} is not an experiment: it lacks a {error}.") from error
    except (ValueError, TypeError, UserError) as error:
        raise UserError(f"{path} is not an experiment: {error}") from error
    known, seeds = {row.name for row in rows}, experiment.seeds
    if not rows or not seeds or len(known) < len(rows) or len(set(seeds)) < len(seeds):
        raise UserError(f"{path} needs at least one row and one seed, and none of them twice.")
    if TUNING_SEED in seeds:
        raise UserError(f"{path}: seed {TUNING_SEED} is kept for tuning.")
    for number, row in enumerate(rows):
        if row.like not in [None, *(other.name for other in rows[:number] if other.like is None)]:
            raise UserError(f"{path}: {row.like!r} is no tuned row above {row.name!r}.")
        for rival in set(row.against) - known:
            raise UserError(f"{path}: {row.name!r} is against {rival!r}, which is no row.")
        for held in set(row.hold) - set(LADDERS):
            raise UserError(f"{path}: a row can hold {', '.join(LADDERS)}, but not {held!r}.")
    return experiment


def fitting(experiment: Experiment, scale: Config) -> Experiment:
    """Without the rows whose replicas cannot share the scale's sequences evenly."""
    rows, sequences = list[Row](), scale.data.batch_size * scale.replicas
    for row in experiment.rows:
        config = settings.updated(scale, row.set)
        if config.data != scale.data or config.steps != scale.steps:
            raise UserError(f"{row.name!r}: all rows take their data and steps from the scale.")
        if row.late and (row.cosines or config.method not in ("sparseloco", "diloco")):
            raise UserError(f"{row.name!r}: late needs sparseloco or diloco, and no cosines.")
        if row.cosines and experiment.native:
            raise UserError(f"{row.name!r}: cosines need the trainer. Pass --no-native.")
        if not 0 <= row.late <= config.sync_every:
            raise UserError(f"{row.name!r}: late must be from 0 to sync_every.")
        if sequences % config.replicas or row.like not in [None, *(kept.name for kept in rows)]:
            print(f"Leaving out {row.name!r}: the scale has {sequences} sequences in a step.")
        else:
            rows.append(row)
    return dataclasses.replace(experiment, rows=tuple(rows))


def _with(config: Config, values: dict[str, Any]) -> Config:
    return settings.updated(config, settings.nested(values.items()))


def row_config(row: Row, scale: Config) -> Config:
    """The row's settings. Another number of replicas shares the same tokens in each step."""
    config = settings.updated(scale, row.set)
    batch = scale.data.batch_size * scale.replicas // config.replicas
    return with_defaults(_with(config, {"data.batch_size": batch}))


def tunable(config: Config) -> Point:
    """The inner rate, the stride or else α, and whichever of momentum, β and γ are switched on."""
    values = dict(settings.flatten(config))
    values["outer.learning_rate"] = None if config.outer.stride else config.outer.learning_rate
    return {name: values[name] for name in LADDERS if values[name]}


def loss(result: Result) -> float:
    return math.inf if result["val_loss"] is None else result["val_loss"]


def outcome(experiment: Experiment, row: Row, scale: Config, measure: Measure) -> Outcome:
    """Tunes the row on one seed, and measures its best values on the experiment's seeds."""
    model = next(other for other in experiment.rows if other.name == (row.like or row.name))
    start, trials = row_config(model, scale), list[tuple[Point, Result]]()
    free = {name: x for name, x in tunable(start).items() if name not in model.hold}

    def trial(point: Point) -> float | None:
        job = Job(_with(start, point | {"seed": TUNING_SEED}), False, model.late, experiment.native)
        if (result := measure(job)) is None:
            return None
        if row is model and (point, result) not in trials:
            trials.append((point, result))
        return loss(result)

    if (best := tuned(free, trial) if experiment.tune and free else {}) is None:
        return Outcome(row, None, {}, trials)
    config, by_seed = _with(row_config(row, scale), best), {}
    for seed in experiment.seeds if row.measure else ():
        cosines = row.cosines and seed == experiment.seeds[0]
        job = Job(_with(config, {"seed": seed}), cosines, row.late, experiment.native)
        if result := measure(job):
            by_seed[seed] = result
    return Outcome(row, config, by_seed, trials)


def stored(experiment: Experiment, scale: Config, store: Store) -> list[Outcome]:
    """Each row's outcome, as far as the store has its runs."""
    found = store.all()
    return [outcome(experiment, r, scale, lambda job: found.get(job.key)) for r in experiment.rows]
