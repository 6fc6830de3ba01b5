"""`python -m scripts.experiments NAME...`"""

import dataclasses
import sys
from pathlib import Path

import tyro

from scripts.experiments import design, draw
from scripts.experiments.runs import Runs
from sparseloco_jax.atomic import write_atomically
from sparseloco_jax.errors import UserError
from sparseloco_jax.training.presets import load_config


def main(
    names: tuple[str, ...] = (),
    /,
    scale: str = str(design.FOLDER / "scale.toml"),
    data: tuple[str, ...] = (),
    results: Path = Path("results"),
    work: Path = Path("runs/experiments"),
    draw_only: bool = False,
) -> None:
    """Runs experiments, or goes on where they stopped, and writes their tables and plots.

    Args:
      names: experiments in configs/experiments, or files. Default: all.
      scale: the preset or file that every run starts from.
      data: the corpus, in place of the scale's. Give each corpus its own --results.
      results: where results, tables and plots go, in a folder named after the scale.
      work: where unfinished runs keep their checkpoints.
      draw_only: train nothing; draw what the results hold so far.
    """
    base = load_config(scale)
    if data:
        base = dataclasses.replace(base, data=dataclasses.replace(base.data, path=data))
    folder = results / Path(scale).stem
    runs = Runs(folder / "runs", work)
    for experiment in [design.load(name) for name in names or design.names()]:
        outcomes = design.outcomes(experiment, base, runs.stored if draw_only else runs.measured)
        print(table := draw.table(experiment, outcomes))
        folder.mkdir(parents=True, exist_ok=True)
        write_atomically(folder / f"{experiment.name}.md", table.encode())
        draw.plot(experiment, outcomes, folder / f"{experiment.name}.png")


if __name__ == "__main__":
    try:
        tyro.cli(main)
    except UserError as error:
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(2)
