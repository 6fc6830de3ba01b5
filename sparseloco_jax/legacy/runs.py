"""The settings, identity and position that ed5219e and 0783f1b stored for a run or a swarm."""

import math
from collections.abc import Callable, Mapping
from typing import Any

EARLIER = "earlier"
"""In a run's notes on its data: how it was read before, and what has become of that."""


def settings(values: Mapping[str, Any]) -> dict[str, Any]:
    """With those that came later as they were in force, and without the one that is gone."""
    today = dict(values)
    if isinstance(data := values.get("data"), Mapping):
        today["data"] = {name: value for name, value in data.items() if name != "reading"}
    if isinstance(outer := values.get("outer"), Mapping):
        today["outer"] = {"step_ahead": 0.0, "stride": 0.0, "warmup_rounds": 0, "keep": 0, **outer}
    return today


def data_notes(values: Mapping[str, Any]) -> dict[str, Any]:
    """The notes on the data of a run with these stored settings. Empty if they are today's."""
    data = values.get("data", {})
    rules = data.get("reading") if "special_tokens" in data else 1
    return {EARLIER: {"rules": rules}} if rules else {}


def identity(stored: Mapping[str, Any]) -> dict[str, Any]:
    """That of a run.json or of a checkpoint's record, in version 3."""
    if stored["version"] not in (1, 2):
        return dict(stored)
    values = stored["config"]
    return {**stored, "version": 3, "config": settings(values), "notes": data_notes(values)}


def position(record: Mapping[str, Any], notes: Mapping[str, Any]) -> dict[str, Any]:
    """At the same share of the data that has these notes."""
    if record["version"] not in (1, 2):
        return dict(record["position"])
    # A resize moved `sequences` to where the run would be had it always had these replicas.
    scale = notes.get(EARLIER, {}).get("scale", 1)
    sequences = math.ceil(record["position"]["sequences"] * scale)
    return {**record["position"], "sequences": sequences, "resizes": ()}


def traffic(
    position: Mapping[str, Any], every_step: bool, size: Callable[[], int]
) -> dict[str, Any]:
    """With the bytes sent, of which version 1 kept no count. `size` gives those of one exchange."""
    if "bytes_sent" in position:
        return dict(position)
    return {**position, "bytes_sent": position["step" if every_step else "round"] * size()}
