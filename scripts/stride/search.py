"""The cells, the rows that are compared in each, and the one search that tunes every row."""

import json
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from scipy import special, stats

from scripts.stride.batched import Cell, Point

FITTED = {
    "base": Cell(8, 15, 100, 128, 6),
    "h50": Cell(8, 50, 100, 128, 2),
    "r32": Cell(32, 15, 100, 128, 2),
    "k24": Cell(8, 15, 400, 24, 2),
}
TESTED = {
    "r2": Cell(2, 15, 200, 128, 12),
    "r20": Cell(20, 30, 200, 64, 1),
    "r64": Cell(64, 15, 60, 32, 2),
    "h250": Cell(4, 250, 60, 256, 2),
    "batch": Cell(8, 15, 100, 128, 48),
}
SIZED = {"394k": Cell(8, 15, 100, 128, 21, "394K"), "1m": Cell(8, 15, 100, 128, 76, "1.4M")}
CELLS = FITTED | TESTED | SIZED
"""Each has at least 20 tokens a weight."""
SEEDS = (0, 1, 2)
"""Tuning sees only `Point`'s default seed."""
AT_ONCE, _ELITE = 18, 4

Ranges = dict[str, tuple[float, float]]
_INNER: Ranges = {"inner": (1e-3, 1.6e-2)}
_FEEDBACK: Ranges = {"decay": (0.5, 0.96), "step_ahead": (0.0, 0.8)}
ROWS: dict[str, Ranges] = {
    "stride": _INNER | {"stride": (0.8, 3.5)} | _FEEDBACK,
    "tuned": _INNER | {"outer": (0.4, 2.5)} | _FEEDBACK,
    "paper": _INNER,
    "diloco": _INNER | {"outer": (0.3, 1.6), "decay": (0.4, 0.93)},
}
"""Where each search begins. It may leave these ranges."""
_SCALES: dict[str, tuple[Callable[..., Any], Callable[..., Any]]] = {
    "decay": (special.logit, special.expit),
    "step_ahead": (np.asarray, lambda x: np.clip(x, 0, 1)),
}
Record = dict[str, Any]


def read(path: Path) -> list[Record]:
    return [json.loads(line) for line in path.read_text().splitlines()] if path.exists() else []


def _coordinates(ranges: Ranges, points: Sequence[dict[str, float]]) -> np.ndarray:
    to = {name: _SCALES.get(name, (np.log, np.exp))[0] for name in ranges}
    return np.array([[to[name](point[name]) for name in ranges] for point in points])


def _point(ranges: Ranges, coordinates: np.ndarray) -> Point:
    back = (_SCALES.get(name, (np.log, np.exp))[1] for name in ranges)
    values = (float(f"{f(x):.3g}") for f, x in zip(back, coordinates, strict=True))
    return Point(**dict(zip(ranges, values, strict=True)))


def _centre(ranges: Ranges, trials: Sequence[Record]) -> np.ndarray:
    """The mean of the best few, which the luck of one run moves little."""
    ranked = sorted(trials, key=lambda trial: trial["val_loss"] or np.inf)
    return _coordinates(ranges, ranked[: min(_ELITE, 1 + len(ranges))]).mean(axis=0)


def best(row: str, trials: Sequence[Record]) -> Point:
    return _point(ROWS[row], _centre(ROWS[row], trials))


def proposals(row: str, trials: Sequence[Record], count: int = AT_ONCE) -> list[Point]:
    """The next points to try: evenly over the ranges at first, and then around the best."""
    ranges, generation = ROWS[row], len(trials) // count
    low, high = _coordinates(ranges, [{n: r[i] for n, r in ranges.items()} for i in (0, 1)])
    centre = _centre(ranges, trials) if trials else (low + high) / 2
    spread = stats.qmc.LatinHypercube(len(ranges), seed=generation).random(count) - 0.5
    return [_point(ranges, x) for x in centre + spread * (high - low) * 0.6**generation]
