"""What a peer says of its own training. Nobody can check it, and no decision rests on it."""

import contextlib
import time
from collections.abc import Mapping
from typing import Any

from sparseloco_jax.errors import UserError
from sparseloco_jax.swarm.protocol import outboxes, records
from sparseloco_jax.swarm.protocol.keys import Key
from sparseloco_jax.swarm.protocol.records import Invalid, Report
from sparseloco_jax.swarm.store.store import Store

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
    "bytes_received": _AMOUNT,
    "learning_rate": _AMOUNT,
    "grad_norm": _AMOUNT,
    "error_norm": _AMOUNT,
    "mfu": _SHARE,
    "time": (1e9, 1e10),
}
"""The figures that a report may hold. `time` is the peer's clock, in seconds since 1970."""
VALIDATED = "reports/validated"
"""Has an empty object for each round with a `val_loss`, so that readers need not search."""


key = records.report_key


def _bounded(figures: Mapping[str, Any]) -> dict[str, float]:
    """Those that are known, and are numbers within their bounds."""
    kept = {}
    for name, (low, high) in BOUNDS.items():
        with contextlib.suppress(KeyError, TypeError, ValueError, OverflowError):
            if low <= (value := float(figures[name])) <= high:
                kept[name] = value
    return kept


def post(store: Store, signer: Key, round: int, figures: Mapping[str, Any]) -> None:
    """Signs and stores a peer's figures, once `round` rounds are decided. The first stand."""
    kept = _bounded({"time": time.time(), **figures})
    data = records.sign(Report(store.log.terms.id, round, kept), signer)
    try:
        if store.outbox:
            return store.post(outboxes.REPORT, data)
        store.create(key(round, signer.public), data)
        if "val_loss" in kept:
            store.create(f"{VALIDATED}/{round}", b"")
    except UserError as error:  # Training does not depend on it.
        store.say(f"This peer's figures were not reported. {error}")
    return None


def read(store: Store, round: int, peer: str) -> dict[str, float] | None:
    """The figures, if this peer signed them for this round of this run."""
    log = store.at(max(round - 1, 0)).log
    try:
        report, signer = log.open(
            store.get(key(round, peer), records.LARGEST_REPORT) or b"", Report
        )
    except Invalid:
        return None
    fits = (signer, report.run, report.round) == (peer, log.terms.id, round)
    return _bounded(report.figures) if fits else None


def reporters(store: Store, round: int) -> list[str]:
    """The members under whose names the round has a report, valid or not."""
    names = (key.rpartition("/")[2] for key in store.keys(f"reports/{round}"))
    return [name for name in names if name in store.log.members.table]


def validated(store: Store) -> list[int]:
    """The rounds that may have a `val_loss`, in order."""
    return list(records.by_number(store.keys(VALIDATED), VALIDATED, ""))
