"""An experiment's tables, from its stored results alone."""

import math
import statistics

from rich.filesize import decimal

from scripts.experiments.design import Experiment, Outcome
from sparseloco_jax.training.methods import Rates

_HEAD = ("Row", "Inner rate", "Outer rate", "Seeds", "Sent by a replica", "Loss", "Difference")
_KEY = (
    "Validation loss, as the mean ± the standard deviation over seeds. A difference is taken seed "
    "by seed. † marks the highest or lowest rate that was tried."
)


def _markdown(head: tuple[str, ...], rows: list[list[str]]) -> str:
    return "\n".join(f"| {' | '.join(cells)} |" for cells in (head, ["---"] * len(head), *rows))


def _spread(values: list[float], sign: str = "") -> str:
    deviation = f" ± {statistics.stdev(values):.3f}" if len(values) > 1 else ""
    return f"{statistics.mean(values):{sign}.3f}{deviation}"


def _rates(outcome: Outcome) -> list[str]:
    def cell(best: float | None, *tried: float) -> str:
        if best is None:
            return ""
        return f"{best:g}{'†' if tried and best in (min(tried), max(tried)) else ''}"

    assert outcome.config
    return list(map(cell, Rates.of(outcome.config), *outcome.tried))


def _cells(outcome: Outcome, other: Outcome) -> list[str]:
    name, losses = outcome.row.name, outcome.losses
    if not losses:
        return [name, "", "", "0", "", "not run yet", ""]
    cells = [name, *_rates(outcome), str(len(losses))]
    if not outcome.finite:
        return [*cells, "", f"diverged in {losses.count(math.inf)}", ""]
    difference = ""
    if other is not outcome and other.finite and len(other.losses) == len(losses):
        gaps = [ours - theirs for ours, theirs in zip(losses, other.losses, strict=True)]
        difference = f"{_spread(gaps, '+')} from {other.row.name}"
    return [*cells, decimal(outcome.results[0]["bytes_sent"]), _spread(losses), difference]


def _cosines(outcome: Outcome) -> str:
    rows = [
        [name.removeprefix("cosine_"), *(f"{f(values):.2f}" for f in (statistics.median, min, max))]
        for name, values in outcome.cosines.items()
    ]
    title = f"Cosines with the global accumulator, over the rounds of {outcome.row.name}:"
    return f"{title}\n\n{_markdown(('Of', 'Median', 'Least', 'Most'), rows)}"


def page(experiment: Experiment, outcomes: list[Outcome]) -> str:
    named = {outcome.row.name: outcome for outcome in outcomes}
    rows = [_cells(o, named.get(o.row.against or "", outcomes[0])) for o in outcomes]
    parts = [f"# {experiment.question}", _markdown(_HEAD, rows), _KEY]
    parts += [_cosines(outcome) for outcome in outcomes if outcome.cosines]
    return "\n\n".join(parts) + "\n"
