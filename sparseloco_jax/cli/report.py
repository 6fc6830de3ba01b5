"""`sparseloco report`."""

from pathlib import Path

import tyro

from sparseloco_jax.atomic import write_atomically
from sparseloco_jax.errors import UserError
from sparseloco_jax.training.reporting.report import render
from sparseloco_jax.training.storage.folder import is_swarm


def _is_report(path: Path) -> bool:
    with open(path, "rb") as file:
        return b'content="sparseloco report"' in file.read(200)


def _page(runs: list[str]) -> str:
    stores = [run for run in runs if is_swarm(run)]
    if not stores:
        return render([Path(run).expanduser() for run in runs])
    if len(runs) > 1:
        raise UserError("A swarm has a page of its own. Name one store, or only runs.")
    # Reports on runs need none of the swarm's dependencies.
    from sparseloco_jax.cli.swarm_views import read_only
    from sparseloco_jax.swarm.views import page

    return page.report(read_only(stores[0]), stores[0])


def _report(runs: list[str], /, out: Path = Path("report.html")) -> None:
    """Compares runs, or shows a swarm, on one HTML page that needs no other file and no network.

    Args:
        runs: Directories of runs, finished or not. Or the store of a swarm.
        out: The page to write. It may replace an earlier report, and nothing else.
    """
    if not runs:
        raise UserError("Name at least one run, such as runs/quickstart.")
    if out.exists() and not (out.is_file() and _is_report(out)):
        raise UserError(f"{out} exists and is no report. Choose another --out.")
    page = _page(runs)
    out.parent.mkdir(parents=True, exist_ok=True)
    write_atomically(out, page.encode(errors="replace"))
    print(f"Wrote {out}")


def main(argv: list[str]) -> None:
    tyro.cli(_report, args=argv, prog="sparseloco report")
