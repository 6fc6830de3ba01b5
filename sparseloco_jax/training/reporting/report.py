"""One self-contained HTML page that compares runs. It has no script and loads nothing."""

import dataclasses
import math
from collections.abc import Iterable, Sequence
from html import escape
from pathlib import Path

from rich.filesize import decimal

from sparseloco_jax import settings
from sparseloco_jax.errors import UserError
from sparseloco_jax.training.config import Config
from sparseloco_jax.training.reporting import charts
from sparseloco_jax.training.reporting.charts import Metrics
from sparseloco_jax.training.storage import folder

_STYLE = """
:root { color-scheme: light dark; --ink: #1a1a1a; --page: white; --soft: #555 }
@media (prefers-color-scheme: dark) { :root { --ink: #e7eaf0; --page: #11141b; --soft: #9aa3b5 } }
body { font: 15px/1.5 system-ui, sans-serif; color: var(--ink); background: var(--page);
       max-width: 1280px; margin: 2rem auto; padding: 0 1rem }
h2 { font-size: 1.15rem; margin-top: 2rem }
.wide { overflow-x: auto }
table { border-collapse: collapse; font-variant-numeric: tabular-nums }
th, td { padding: .3rem .8rem; border-bottom: 1px solid #8884; text-align: right }
td { white-space: nowrap }
th:first-child, td:first-child { text-align: left; padding-left: 0 }
label { cursor: pointer; font-weight: 600; white-space: nowrap }
.charts { display: grid; gap: 1rem;
          grid-template-columns: repeat(auto-fill, minmax(min(360px, 100%), 1fr)) }
figure { margin: 0 }
svg { width: 100%; height: auto; fill: currentColor }
figcaption { font-weight: 600 }
small { display: block; font-weight: 400; color: var(--soft) }
pre { background: #8882; padding: .8rem; white-space: pre-wrap; overflow-wrap: anywhere }
"""
_POLICY = "default-src 'none'; style-src 'unsafe-inline'"
_SAMPLE_CHARACTERS = 20_000


@dataclasses.dataclass(frozen=True)
class _ReportedRun:
    name: str
    config: Config
    metrics: Metrics
    sample: str | None


def _read(out: Path) -> _ReportedRun:
    config, records = folder.read_config(out), folder.read_metrics(out)
    if not records:
        raise UserError(f"{out} has not finished a round yet, so there is nothing to report.")
    path = out / "sample.txt"
    sample = path.read_bytes().decode(errors="replace") if path.is_file() else None
    return _ReportedRun(str(out), config, Metrics(records), sample and sample[:_SAMPLE_CHARACTERS])


def _table(head: Iterable[str], rows: Iterable[Iterable[str]]) -> str:
    """Cells are HTML already."""
    lines = ["".join(f"<th>{cell}</th>" for cell in head)]
    lines += ["".join(f"<td>{cell}</td>" for cell in row) for row in rows]
    return f'<div class="wide"><table><tr>{"</tr><tr>".join(lines)}</tr></table></div>'


def _colors() -> str:
    light, dark = (
        "; ".join(f"--run{number}: {ink}" for number, ink in enumerate(theme))
        for theme in (charts.LIGHT, charts.DARK)
    )
    return f":root {{ {light} }}\n@media (prefers-color-scheme: dark) {{ :root {{ {dark} }} }}\n"


def _name(number: int, run: _ReportedRun) -> str:
    return f'<span style="color: {charts.color(number)}">{escape(run.name)}</span>'


def _overview(runs: Sequence[_ReportedRun]) -> str:
    def row(number: int, run: _ReportedRun) -> list[str]:
        metrics, config = run.metrics, run.config
        seconds, sync = metrics.total("seconds"), metrics.total("sync_seconds")
        figures = [
            (metrics.last("step"), lambda step: f"{step:,.0f} of {config.steps:,}"),
            (metrics.last("tokens"), "{:,.0f}".format),
            (metrics.last("val_loss"), "{:.4f}".format),
            (metrics.total("bytes_sent"), lambda sent: decimal(int(sent))),
            (metrics.total("bytes_received"), lambda received: decimal(int(received))),
            (seconds, "{:,.1f} s".format),
            (seconds - sync, "{:,.1f} s".format),
            (sync, "{:,.1f} s".format),
        ]
        box = (
            f'<label><input type="checkbox" id="show{number}" checked> {_name(number, run)}</label>'
        )
        cells = ["–" if math.isnan(value) else show(value) for value, show in figures]
        return [box, config.method, str(config.replicas), *cells]

    head = ["Run", "Method", "Replicas", "Steps", "Tokens", "Validation loss", "Sent per replica"]
    head += ["Received", "Time", "In compute", "In communication"]
    return _table(head, (row(number, run) for number, run in enumerate(runs)))


def _differences(runs: Sequence[_ReportedRun]) -> str:
    values = [dict(settings.flatten(run.config)) for run in runs]
    names = [n for n in values[0] if n != "out" and any(v[n] != values[0][n] for v in values)]
    rows = (
        [name, *("–" if v[name] is None else escape(str(v[name])) for v in values)]
        for name in names
    )
    head = ["Setting", *(_name(number, run) for number, run in enumerate(runs))]
    return f"<h2>Settings that differ</h2>{_table(head, rows)}" if names else ""


def _figure(chart: charts.Chart, runs: Sequence[_ReportedRun]) -> str:
    drawing = charts.draw(chart, [run.metrics for run in runs])
    caption = f"<figcaption>{chart.title}<small>{chart.note}</small></figcaption>"
    return f"<figure>{caption}{drawing or '<p>None of these runs recorded this.</p>'}</figure>"


def render(directories: Sequence[Path]) -> str:
    """The page for these runs, finished or not."""
    runs = [_read(out) for out in directories]
    toggles = "".join(
        f'body:has(#show{number}:not(:checked)) g[id^="run{number}-"] {{ display: none }}\n'
        for number in range(len(runs))
    )
    samples = "".join(
        f"<p>{_name(number, run)}</p><pre>\n{escape(run.sample)}</pre>"
        for number, run in enumerate(runs)
        if run.sample
    )
    return f"""<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="generator" content="sparseloco report">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="{_POLICY}">
<title>{escape(", ".join(run.name for run in runs))}</title>
<style>{_STYLE}{_colors()}{toggles}</style>
<h1>Training report</h1>
{_overview(runs)}
<h2>Charts</h2>
<div class="charts">{"".join(_figure(chart, runs) for chart in charts.CHARTS)}</div>
{_differences(runs)}
{samples and "<h2>Samples</h2>" + samples}
</html>
"""
