"""An experiment's plot, from its stored results alone."""

import io
import statistics

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter

from scripts.experiments.design import Experiment, Outcome

_LOSS = "validation loss (mean and standard deviation over seeds)"


def _point(outcome: Outcome) -> tuple[float, float]:
    losses = outcome.losses
    return statistics.mean(losses), statistics.stdev(losses) if len(losses) > 1 else 0


def _colour(outcome: Outcome) -> str:
    assert outcome.config
    return f"C{('sparseloco', 'diloco', 'demo', 'ddp').index(outcome.config.method)}"


def _against_bytes(axes: Axes, outcomes: list[Outcome]) -> None:
    for outcome in outcomes:
        (mean, spread), sent = _point(outcome), outcome.results[0]["bytes_sent"]
        axes.errorbar(sent, mean, spread, fmt="o", capsize=3, color=_colour(outcome))
        axes.annotate(outcome.row.name, (sent, mean), (6, 3), textcoords="offset points", size=8)
    axes.set(xscale="log", xlabel="sent by a replica in the whole run", ylabel="validation loss")
    axes.xaxis.set_major_formatter(EngFormatter("B"))
    axes.set_xlim(right=axes.get_xlim()[1] * 3)  # Room for the last name.


def _by_row(axes: Axes, outcomes: list[Outcome]) -> None:
    for outcome in outcomes:
        mean, spread = _point(outcome)
        axes.errorbar(mean, outcome.row.name, None, spread, "o", capsize=3, color=_colour(outcome))
    axes.set(xlabel=_LOSS)
    axes.invert_yaxis()


def _cosines(axes: Axes, outcome: Outcome) -> None:
    for name, values in outcome.cosines.items():
        axes.plot(range(1, len(values) + 1), values, label=name.removeprefix("cosine_"))
    axes.set(title=outcome.row.name, xlabel="round", ylabel="cosine with the global accumulator")
    axes.legend(fontsize="small")


def png(experiment: Experiment, outcomes: list[Outcome]) -> bytes | None:
    """None if no row has a finite loss yet."""
    if not (whole := [outcome for outcome in outcomes if outcome.finite]):
        return None
    traced = [outcome for outcome in whole if outcome.cosines]
    figure = Figure(figsize=(10, 4.5 * (1 + len(traced))), layout="constrained")
    first, *others = figure.subplots(1 + len(traced), squeeze=False)[:, 0]
    (_against_bytes if experiment.plot_bytes else _by_row)(first, whole)
    first.set_title(f"{experiment.question} ({whole[0].results[0]['weights']:,} weights)")
    first.grid(alpha=0.3)
    for axes, outcome in zip(others, traced, strict=True):
        _cosines(axes, outcome)
    figure.savefig(image := io.BytesIO(), format="png", dpi=100)
    return image.getvalue()
