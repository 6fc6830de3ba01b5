"""An experiment's tables, from its stored results alone."""

import math
import statistics
from collections.abc import Sequence

from rich.filesize import decimal
from scipy import stats

from scripts.experiments.design import TUNING_SEED, Experiment, Outcome, loss, tunable
from scripts.experiments.tuning import LADDERS, Point

_SYMBOLS = dict(zip(LADDERS, ("rate", "α", "stride", "momentum", "β", "γ"), strict=True))
_HEAD = ("Row", "Settings", "Seeds", "Sent by a replica", "Loss", "Difference", "p")
_KEY = (
    "Validation loss, as the mean ± the standard deviation over seeds. A difference is taken seed "
    "by seed, and p is that of a two-sided paired t-test. α is the outer rate, β the error "
    "buffer's decay, and γ the step ahead."
)


def _markdown(head: Sequence[str], rows: list[list[str]]) -> str:
    return "\n".join(f"| {' | '.join(cells)} |" for cells in (head, ["---"] * len(head), *rows))


def _spread(values: list[float], sign: str = "") -> str:
    deviation = f" ± {statistics.stdev(values):.3f}" if len(values) > 1 else ""
    return f"{statistics.mean(values):{sign}.3f}{deviation}"


def _values(point: Point) -> str:
    return ", ".join(f"{_SYMBOLS[name]} {value:g}" for name, value in point.items())


def _difference(ours: Outcome, rivals: list[Outcome]) -> list[str]:
    """From the best of the rivals, over the seeds that all of them have."""
    seeds = [seed for seed in ours.by_seed if all(seed in rival.by_seed for rival in rivals)]

    def losses(outcome: Outcome) -> list[float]:
        return [loss(outcome.by_seed[seed]) for seed in seeds]

    best = min(rivals, key=lambda rival: sum(losses(rival)))
    if best is ours or not seeds or math.inf in losses(best):
        return ["", ""]
    gaps = [a - b for a, b in zip(losses(ours), losses(best), strict=True)]
    p = f"{stats.ttest_1samp(gaps, 0).pvalue:.2g}" if len(set(gaps)) > 1 else ""
    return [f"{_spread(gaps, '+')} from {best.row.name}", p]


def _cells(outcome: Outcome, rivals: list[Outcome]) -> list[str]:
    losses, config = outcome.losses, outcome.config
    cells = [outcome.row.name, _values(tunable(config)) if config else "", str(len(losses))]
    if config and outcome.trials and not outcome.row.measure:
        best = min(loss(result) for _, result in outcome.trials)
        return [*cells, "", f"{best:.3f} in tuning", "", ""]
    if not outcome.finite:
        state = f"diverged in {losses.count(math.inf)}" if losses else "not run"
        return [*cells, "", state, "", ""]
    sent = decimal(outcome.results[0]["bytes_sent"])
    return [*cells, sent, _spread(losses), *_difference(outcome, rivals)]


def _cosines(outcome: Outcome) -> str:
    rows = [
        [name.removeprefix("cosine_"), *(f"{f(values):.2f}" for f in (statistics.median, min, max))]
        for name, values in outcome.cosines.items()
    ]
    title = f"Cosines with the global accumulator, over the rounds of {outcome.row.name}:"
    return f"{title}\n\n{_markdown(('Of', 'Median', 'Least', 'Most'), rows)}"


def _search(outcome: Outcome) -> str:
    head = [*(_SYMBOLS[name] for name in outcome.trials[0][0]), "Loss"]
    rows = [
        [*(f"{x:g}" for x in point.values()), f"{loss(result):.3f}".replace("inf", "diverged")]
        for point, result in outcome.trials
    ]
    state = "search" if outcome.config else "unfinished search"
    return f"The {state} for {outcome.row.name}, on seed {TUNING_SEED}:\n\n{_markdown(head, rows)}"


def page(experiment: Experiment, outcomes: list[Outcome]) -> str:
    named = {outcome.row.name: outcome for outcome in outcomes}
    rows = [
        _cells(o, [named[name] for name in o.row.against if name in named] or outcomes[:1])
        for o in outcomes
    ]
    parts = [f"# {experiment.question}", _markdown(_HEAD, rows), _KEY]
    parts += [_cosines(outcome) for outcome in outcomes if outcome.cosines]
    parts += [_search(outcome) for outcome in outcomes if outcome.trials]
    return "\n\n".join(parts) + "\n"
