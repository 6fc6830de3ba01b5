"""What a peer says of its own training. Nobody can check it, and no decision rests on it."""

import contextlib
from collections.abc import Mapping
from typing import Any

from sparseloco_jax.swarm.protocol import records
from sparseloco_jax.swarm.protocol.records import Count, Hex, Invalid, Record

LARGEST = 4096
"""Bytes in a signed report."""
_LOSS, _SECONDS, _AMOUNT, _SHARE = (-1e6, 1e6), (0, 1e7), (0, 1e18), (0, 1)
BOUNDS: dict[str, tuple[float, float]] = {
    "train_loss": _LOSS,
    "val_loss": _LOSS,
    "seconds": _SECONDS,
    "compute_seconds": _SECONDS,
    "sync_seconds": _SECONDS,
    "exchange_seconds": _SECONDS,
    "tokens": _AMOUNT,
    "step": _AMOUNT,
    "steps_taken": _AMOUNT,
    "bytes_sent": _AMOUNT,
    "learning_rate": _AMOUNT,
    "grad_norm": _AMOUNT,
    "error_norm": _AMOUNT,
    "mfu": _SHARE,
    "time": (1e9, 1e10),
}
"""The figures that a report may hold. `time` is the peer's clock, in seconds since 1970."""
VALIDATED = "reports/validated"
"""Has an empty object for each round with a `val_loss`, so that readers need not search."""


class Report(Record, frozen=True):
    run: Hex
    round: Count
    """How many rounds had been decided."""
    figures: dict[str, float]


def folder(round: int) -> str:
    return f"reports/{round}"


def key(round: int, peer: str) -> str:
    return f"{folder(round)}/{peer}"


def bounded(figures: Mapping[str, Any]) -> dict[str, float]:
    """Those that are known, and are numbers within their bounds."""
    kept = {}
    for name, (low, high) in BOUNDS.items():
        with contextlib.suppress(KeyError, TypeError, ValueError, OverflowError):
            if low <= (value := float(figures[name])) <= high:
                kept[name] = value
    return kept


def opened(data: bytes, run: str, round: int, peer: str) -> dict[str, float] | None:
    """The figures, if this peer signed them for this round of this run."""
    try:
        report, signer = records.open_signed(data, Report)
    except Invalid:
        return None
    fits = (signer, report.run, report.round) == (peer, run, round)
    return bounded(report.figures) if fits else None
