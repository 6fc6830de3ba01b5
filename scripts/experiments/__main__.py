"""`python -m scripts.experiments NAME...`"""

import dataclasses
import sys
from functools import partial
from pathlib import Path

import jax
import tyro

from scripts.experiments import design, plots, tables
from scripts.experiments.runs import Runs
from scripts.experiments.workers import run_all
from sparseloco_jax.atomic import write_atomically
from sparseloco_jax.errors import UserError
from sparseloco_jax.training import cluster
from sparseloco_jax.training.methods import build_method
from sparseloco_jax.training.presets import load_config


def main(
    names: tuple[str, ...] = (),
    /,
    scale: str = str(design.FOLDER / "scale.toml"),
    data: tuple[str, ...] = (),
    results: Path = Path("results"),
    work: Path = Path("runs/experiments"),
    workers: int = 1,
    draw_only: bool = False,
) -> None:
    """Runs experiments, or goes on where they stopped, and writes their tables and plots.

    Args:
      names: experiments in configs/experiments, or files. Default: all.
      scale: the preset or file that every run starts from.
      data: the corpus, in place of the scale's. Give each corpus its own --results.
      results: where results, tables and plots go, in a folder named after the scale.
      work: where unfinished runs keep their checkpoints. Several hosts must share it.
      workers: rows to train at once, each on its share of the CPU cores.
      draw_only: train nothing; draw what the results hold so far.
    """
    base = load_config(scale)
    if data:
        base = dataclasses.replace(base, data=dataclasses.replace(base.data, path=data))
    folder = results / Path(scale).stem
    runs = Runs(folder / "runs", work, take_turns=workers > 1)
    experiments = [design.fitting(design.load(name), base) for name in names or design.names()]
    rows = [(experiment, row) for experiment in experiments for row in experiment.rows]
    for _, row in rows:  # Refuses a bad row before hours of training.
        build_method(design.row_config(row, base))
    if not draw_only:
        if workers < 1 or (workers > 1 and jax.default_backend() != "cpu"):
            raise UserError("--workers must be 1 on accelerators, and at least 1 on a CPU.")
        runs.check_corpus(base)
        rows.sort(key=lambda pair: pair[1].like is not None)
        run_all([partial(design.outcome, *pair, base, runs.measured) for pair in rows], workers)
    for experiment in experiments:
        outcomes = [design.outcome(experiment, row, base, runs.stored) for row in experiment.rows]
        print(table := tables.page(experiment, outcomes))
        folder.mkdir(parents=True, exist_ok=True)
        write_atomically(folder / f"{experiment.name}.md", table.encode())
        if image := plots.png(experiment, outcomes):
            write_atomically(folder / f"{experiment.name}.png", image)


if __name__ == "__main__":
    try:
        with cluster.leaving_on_failure():
            tyro.cli(main)
    except UserError as error:
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(2)
