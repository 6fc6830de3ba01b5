"""Peers' reports in the store."""

import re
import time
from collections.abc import Mapping
from typing import Any

from sparseloco_jax.errors import UserError
from sparseloco_jax.swarm.protocol import records, reports
from sparseloco_jax.swarm.protocol.keys import Key
from sparseloco_jax.swarm.store.charter import Charter


def post(charter: Charter, key: Key, round: int, figures: Mapping[str, Any]) -> None:
    """Signs and stores a peer's figures, once `round` rounds are decided.

    The first report for a round stands. Unknown names, and values out of bounds, are left out.
    """
    kept, store = reports.bounded({"time": time.time(), **figures}), charter.store
    data = records.sign(reports.Report(charter.terms.id, round, kept), key)
    try:
        store.create(reports.key(round, key.public), data)
        if "val_loss" in kept:
            store.create(f"{reports.VALIDATED}/{round}", b"")
    except UserError as error:  # Training does not depend on it.
        store.say(f"This peer's figures were not reported. {error}")


def read(charter: Charter, round: int, peer: str) -> dict[str, float] | None:
    data = charter.store.get(reports.key(round, peer), reports.LARGEST)
    return reports.opened(data, charter.terms.id, round, peer) if data else None


def reporters(charter: Charter, round: int) -> list[str]:
    """The members under whose names the round has a report, valid or not."""
    names = (key.rpartition("/")[2] for key in charter.store.keys(reports.folder(round)))
    return [name for name in names if name in charter.members.table]


def validated(charter: Charter) -> list[int]:
    """The rounds that may have a `val_loss`, in order."""
    names = (key.rpartition("/")[2] for key in charter.store.keys(reports.VALIDATED))
    return sorted(int(name) for name in names if re.fullmatch("0|[1-9][0-9]{0,8}", name))
