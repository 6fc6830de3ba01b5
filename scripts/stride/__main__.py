"""Tunes rows in one cell, and measures them on fresh seeds. It runs only what is not stored.

python -m scripts.stride CELL --text FOLDER [--rows stride tuned ...] [--results FOLDER]
"""

import hashlib
import json
import os
import time
from collections.abc import Sequence
from pathlib import Path

import jax
import tyro

from scripts.stride import search
from scripts.stride.batched import Point, Runs, read_text


def main(
    cell: tyro.conf.Positional[str],
    text: Path,
    rows: tuple[str, ...] = tuple(search.ROWS),
    generations: int = 3,
    results: Path = Path("results/stride"),
) -> None:
    """Compares outer steps.

    Args:
      cell: a name from `search.CELLS`.
      text: a folder of Python files, of at least 35 MB for the largest cell.
      rows: names from `search.ROWS`.
      generations: batches of trials for a row that has more to tune than its inner rate.
      results: holds a file for each cell.
    """
    os.environ["SPARSELOCO_KERNELS"] = "xla"  # The same bits, and these leaves are a few tiles.
    parts, path = read_text(text), results / f"{cell}.jsonl"
    corpus, runs = hashlib.sha256(parts[0]).hexdigest()[:16], Runs(search.CELLS[cell], parts)
    if any(record["corpus"] != corpus for record in search.read(path)):
        raise SystemExit(f"{path} holds runs on other text. Choose another --results.")
    results.mkdir(parents=True, exist_ok=True)

    def trials(row: str, seed: int = Point(0).seed) -> list[search.Record]:
        return [r for r in search.read(path) if (r["row"], r["seed"]) == (row, seed)]

    def run(wanted: Sequence[tuple[str, Point]]) -> None:
        start, (names, points) = time.monotonic(), zip(*wanted, strict=True)
        padded = [*points, *points[:1] * (search.AT_ONCE - len(points))]  # One compiled shape.
        outcomes = runs.train(padded, dense=names[0] == "diloco")
        with path.open("a") as file:
            for row, point, outcome in zip(names, points, outcomes, strict=False):
                facts = {"corpus": corpus, "device": jax.devices()[0].device_kind}
                print(json.dumps({"row": row, **point._asdict(), **outcome, **facts}), file=file)
        print(f"{cell} {set(names)}: {time.monotonic() - start:.0f} s", flush=True)

    ladders = [row for row in rows if len(search.ROWS[row]) == 1]
    if wanted := [(r, p) for r in ladders if not trials(r) for p in search.proposals(r, [], 9)]:
        run(wanted)
    for row in (row for row in rows if row not in ladders):
        while len(trials(row)) < generations * search.AT_ONCE:
            run([(row, point) for point in search.proposals(row, trials(row))])
    fresh = [(row, seed) for row in rows for seed in search.SEEDS if not trials(row, seed)]
    for dense in (False, True):
        if own := [(row, seed) for row, seed in fresh if (row == "diloco") == dense]:
            run([(row, search.best(row, trials(row))._replace(seed=seed)) for row, seed in own])


if __name__ == "__main__":
    tyro.cli(main)
