"""`python -m scripts.experiments NAME...`"""

import dataclasses
import sys
from functools import partial
from pathlib import Path
from typing import NamedTuple

import jax
import tyro

from scripts.experiments import design, plots, tables
from scripts.experiments.design import Experiment
from scripts.experiments.runs import Runs
from scripts.experiments.store import Store
from scripts.experiments.workers import run_all
from sparseloco_jax import hosts, settings
from sparseloco_jax.atomic import write_atomically
from sparseloco_jax.errors import UserError
from sparseloco_jax.training import cluster
from sparseloco_jax.training.config import Config
from sparseloco_jax.training.methods import build_method


class _Task(NamedTuple):
    experiment: Experiment
    scale: Config
    store: Store


def _task(
    name: str, scale: str | None, data: tuple[str, ...], results: Path, native: bool = True
) -> _Task:
    experiment = design.load(name)
    experiment = dataclasses.replace(experiment, native=experiment.native and native)
    if scale not in (None, experiment.scale):
        own = {n: x for n, x in experiment.set.items() if n not in ("model", "data", "steps")}
        experiment = dataclasses.replace(experiment, scale=scale, set=own, tune=True, native=False)
    base = settings.updated(design.load_scale(experiment.scale), experiment.set)
    if data:
        base = settings.updated(base, {"data": {"path": data}})
    experiment = design.fitting(experiment, base)
    for row in experiment.rows:  # Refuses a bad row before hours of training.
        build_method(design.row_config(row, base))
    path = results / Path(experiment.scale).stem / f"{experiment.name}.jsonl"
    return _Task(experiment, base, Store(path))


def _train(tasks: list[_Task], work: Path, workers: int) -> None:
    if workers < 1 or (workers > 1 and jax.default_backend() != "cpu"):
        raise UserError("--workers must be 1 on accelerators, and at least 1 on a CPU.")
    for task in {task.store.path.parent: task for task in tasks}.values():
        Runs(task.store, work).check_corpus(task.scale)
    jobs = [
        partial(design.outcome, experiment, row, scale, Runs(store, work, workers > 1).measured)
        for experiment, scale, store in tasks
        for row in sorted(experiment.rows, key=lambda row: row.like is not None)
    ]
    run_all(jobs, workers)


def _draw(tasks: list[_Task], prune: bool) -> None:
    drawn = []
    for experiment, scale, store in tasks:
        outcomes = design.stored(experiment, scale, store)
        used = [run for outcome in outcomes for run in outcome.runs]
        print(page := tables.page(experiment, outcomes))
        if used:
            store.add(used)  # With those that it shares, so that the file is whole by itself.
            write_atomically(store.path.with_suffix(".md"), page.encode())
        if image := plots.png(experiment, outcomes):
            write_atomically(store.path.with_suffix(".png"), image)
        drawn.append((store, used))
    for store, used in drawn if prune else ():
        store.add(used, drop_others=True)


def main(
    names: tuple[str, ...] = (),
    /,
    scale: str | None = None,
    data: tuple[str, ...] = (),
    results: Path = Path("results"),
    work: Path = Path("runs/experiments"),
    workers: int = 1,
    draw_only: bool = False,
    prune: bool = False,
    native: bool = True,
) -> None:
    """Runs experiments, or goes on where they stopped, and writes their tables and plots.

    Args:
      names: experiments in configs/experiments, or files. Default: all.
      scale: the scale, preset or file that every run starts from. Default: the experiment's.
      data: the corpus, in place of the scale's. Give each corpus its own --results.
      results: where runs, tables and plots go, in a folder named after the scale.
      work: where unfinished runs keep their checkpoints. Several hosts must share it.
      workers: rows to train at once, each on its share of the CPU cores.
      draw_only: train nothing; draw what the results hold so far.
      prune: drop the runs that an experiment's page does not use from its file.
      native: let an experiment take its inner steps in C. Without, all go through the trainer.
    """
    tasks = [_task(name, scale, data, results, native) for name in names or design.names()]
    if not draw_only:
        _train(tasks, work, workers)
    if hosts.is_first():
        _draw(tasks, prune)


if __name__ == "__main__":
    try:
        with cluster.leaving_on_failure():
            tyro.cli(main)
    except UserError as error:
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(2)
