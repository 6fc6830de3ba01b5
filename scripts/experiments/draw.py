"""An experiment's table and plot, from its stored results alone."""

import io
import math
import statistics
from pathlib import Path

from matplotlib.figure import Figure
from rich.filesize import decimal

from scripts.experiments.design import Experiment, Outcome, loss
from sparseloco_jax.atomic import write_atomically


def _line(outcome: Outcome) -> str:
    config, losses = outcome.config, [loss(result) for result in outcome.results]
    if config is None or not losses:
        return f"| {outcome.row.name} | | | not run yet | 0 | |"
    summary, sent = f"diverged in {losses.count(math.inf)}", ""
    if math.inf not in losses:
        spread = f" ± {statistics.stdev(losses):.3f}" if len(losses) > 1 else ""
        summary = f"{statistics.mean(losses):.3f}{spread}"
        sent = decimal(outcome.results[0]["bytes_sent"])
    rates = f"{config.inner.learning_rate:g} | {config.outer.learning_rate or ''}"
    return f"| {outcome.row.name} | {rates} | {summary} | {len(losses)} | {sent} |"


def table(experiment: Experiment, outcomes: list[Outcome]) -> str:
    head = "| Row | Inner rate | Outer rate | Validation loss ± s.d. | Seeds | Sent by a replica |"
    lines = [f"## {experiment.question}", "", head, "| --- " * 6 + "|", *map(_line, outcomes)]
    return "\n".join(lines) + "\n"


def plot(experiment: Experiment, outcomes: list[Outcome], path: Path) -> None:
    whole = [o for o in outcomes if o.results and math.inf not in map(loss, o.results)]
    if not whole:
        return
    traced = [outcome for outcome in whole if outcome.row.cosines]
    figure = Figure(figsize=(8, 4.5 * (1 + len(traced))), layout="constrained")
    axes, *others = figure.subplots(1 + len(traced), squeeze=False)[:, 0]
    for outcome in whole:
        losses = [loss(result) for result in outcome.results]
        spread = statistics.stdev(losses) if len(losses) > 1 else None
        sent = outcome.results[0]["bytes_sent"]
        axes.errorbar(sent, statistics.mean(losses), spread, fmt="o", label=outcome.row.name)
    title = f"{experiment.question} ({whole[0].results[0]['weights']:,} weights)"
    axes.set(title=title, xscale="log", xlabel="bytes sent by a replica", ylabel="validation loss")
    axes.legend(fontsize="small")
    for outcome, axes in zip(traced, others, strict=True):
        for name, values in outcome.results[0]["cosines"].items():
            axes.plot(range(1, len(values) + 1), values, label=name.removeprefix("cosine_"))
        axes.set(
            title=outcome.row.name, xlabel="round", ylabel="cosine with the global accumulator"
        )
        axes.legend(fontsize="small")
    figure.savefig(image := io.BytesIO(), format="png", dpi=110)
    write_atomically(path, image.getvalue())
