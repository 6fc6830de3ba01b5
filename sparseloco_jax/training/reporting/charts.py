"""The charts of a report, as SVG. No text of a user's goes into them."""

import io
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from matplotlib import rc_context
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter

# On a light page and on a dark one, with enough contrast to name a run in text too.
LIGHT = ("#1565c0", "#d84315", "#2e7d32", "#8e24aa", "#00838f", "#c2185b", "#795548", "#827717")
DARK = ("#64b5f6", "#ff8a65", "#81c784", "#ce93d8", "#4dd0e1", "#f48fb1", "#bcaaa4", "#dce775")
_MOST_POINTS = 500


def color(run: int) -> str:
    """A variable of the page's style, so that it follows the reader's theme."""
    return f"var(--run{run % len(LIGHT)})"


class Metrics:
    """A run's records as columns, with NaN where a round has no number."""

    def __init__(self, records: Sequence[dict[str, Any]]) -> None:
        self._records = records

    def column(self, key: str) -> np.ndarray:
        if key == "compute_seconds":
            return np.maximum(self.column("seconds") - self.column("sync_seconds"), 0)
        values = (record.get(key) for record in self._records)
        column = np.array([v if isinstance(v, int | float) else np.nan for v in values], float)
        return np.where(np.isfinite(column), column, np.nan)

    def stretches(self) -> list[np.ndarray]:
        """The records' numbers, cut wherever a peer missed rounds."""
        gaps = np.flatnonzero(np.diff(self.column("round")) > 1) + 1
        return np.split(np.arange(len(self._records)), gaps)

    def running_total(self, key: str) -> np.ndarray:
        """A round that a peer missed counts as a usual one: the others did its work."""
        column = self.column(key)
        missed = np.nan_to_num(np.diff(self.column("round"), prepend=0) - 1).clip(0)
        usual = np.nanmedian(column) if not np.isnan(column).all() else 0
        return np.nancumsum(column) + usual * np.cumsum(missed)

    def last(self, key: str) -> float:
        column = self.column(key)
        return float(np.r_[np.nan, column[~np.isnan(column)]][-1])

    def total(self, key: str) -> float:
        return float(np.nansum(self.column(key))) if not np.isnan(self.last(key)) else np.nan


class Chart(NamedTuple):
    title: str
    note: str
    x: str
    x_label: str
    lines: dict[str, dict[str, Any]]
    """The style of each key."""
    summed: bool = False
    """The x axis is the running total of its key."""
    log_x: bool = False
    from_zero: bool = False


_LOSSES: dict[str, dict[str, Any]] = {
    "train_loss": {"linewidth": 1, "alpha": 0.6},
    "val_loss": {"marker": "o", "markersize": 4, "linestyle": "none"},
}
_LOSS_NOTE = "Nats per token. Lines: training. Dots: validation."
CHARTS = (
    Chart("Loss against tokens", _LOSS_NOTE, "tokens", "tokens, all replicas", _LOSSES),
    Chart(
        "Loss against bytes",
        _LOSS_NOTE,
        "bytes_sent",
        "bytes sent by one replica",
        _LOSSES,
        summed=True,
        log_x=True,
    ),
    Chart("Loss against time", _LOSS_NOTE, "seconds", "seconds in rounds", _LOSSES, summed=True),
    Chart(
        "Norm of the error buffer",
        "Mean over the replicas, after each round.",
        "step",
        "step",
        {"error_norm": {}},
        from_zero=True,
    ),
    Chart(
        "Overlap of the replicas' selections",
        "0: no coordinate in common. 1: all the same.",
        "step",
        "step",
        {"overlap": {}},
        from_zero=True,
    ),
    Chart(
        "Time in compute and in communication",
        "Seconds per round. Solid: compute. Dashed: the sync.",
        "step",
        "step",
        {"compute_seconds": {}, "sync_seconds": {"linestyle": "--"}},
        from_zero=True,
    ),
)


def _thinned(points: np.ndarray, most: int) -> np.ndarray:
    """A long series becomes the means of short stretches, and its last point."""
    if points.shape[1] <= most:
        return points
    means = [part.mean(axis=1) for part in np.array_split(points[:, :-1], most, axis=1)]
    return np.column_stack([*means, points[:, -1]])


def series(x: np.ndarray, metrics: Metrics, key: str) -> np.ndarray:
    """[2, n]: a key against `x`. A NaN, which breaks a line, stands where rounds were missed."""
    points, parts = np.stack([x, metrics.column(key)]), []
    known = ~np.isnan(points).any(axis=0)
    for stretch in metrics.stretches():
        if count := known[stretch].sum():
            most = max(1, _MOST_POINTS * count // known.sum())
            parts += [_thinned(points[:, stretch[known[stretch]]], most), np.full((2, 1), np.nan)]
    return np.hstack(parts[:-1]) if parts else np.empty((2, 0))


def lone_points(y: np.ndarray) -> dict[str, Any]:
    """The style that marks points with no neighbour, which a line would not show."""
    gaps = np.isnan(np.r_[np.nan, y, np.nan])
    alone = np.flatnonzero(gaps[:-2] & gaps[2:] & ~gaps[1:-1])
    return {"marker": ".", "markevery": list(alone)} if len(alone) else {}


def _points(chart: Chart, metrics: Metrics, key: str) -> np.ndarray:
    x = metrics.running_total(chart.x) if chart.summed else metrics.column(chart.x)
    return series(np.where((x > 0) | (not chart.log_x), x, np.nan), metrics, key)


def draw(chart: Chart, runs: Sequence[Metrics]) -> str | None:
    """An `<svg>` in which the ids of run i's lines start with "run{i}-", or None with no data."""
    figure = Figure(figsize=(4.6, 3.2), layout="constrained")
    axes = figure.subplots()
    name = f"chart{CHARTS.index(chart)}"
    for number, metrics in enumerate(runs):
        for key, style in chart.lines.items():
            x, y = _points(chart, metrics, key)
            if len(x):
                style = style if "marker" in style else style | lone_points(y)
                ink = LIGHT[number % len(LIGHT)]
                axes.plot(x, y, color=ink, gid=f"run{number}-{name}-{key}", **style)
    if not axes.lines:
        return None
    axes.set(xlabel=chart.x_label, xscale="log" if chart.log_x else "linear")
    axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    if chart.log_x:
        axes.xaxis.set_minor_formatter(_minor_labels(*axes.get_xlim()))
    if chart.from_zero:
        axes.set_ylim(0, 1.05 * axes.get_ylim()[1])
    axes.grid(alpha=0.25)
    axes.spines[["top", "right"]].set_visible(False)
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": name}):
        blank = dict.fromkeys(["Creator", "Date", "Format", "Type"])
        figure.savefig(text := io.StringIO(), format="svg", metadata=blank, transparent=True)
    drawing = text.getvalue()[text.getvalue().index("<svg") :].replace("#000000", "currentColor")
    for number, ink in enumerate(LIGHT):
        drawing = drawing.replace(f": {ink}", f": {color(number)}")
    return drawing


def _minor_labels(low: float, high: float) -> Any:
    """A logarithmic axis of under one decade may have no major tick."""
    return EngFormatter(sep="") if high < 10 * low else ""
