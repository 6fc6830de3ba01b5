"""A round's time is split between its steps and its syncs, as they happen."""

import itertools
import json
import threading
import types

import pytest

from sparseloco_jax.training import collective, stopwatch
from tests.training import tiny

pytestmark = pytest.mark.xdist_group("runs")


def test_a_link_that_slows_down_shows_as_sync_in_each_round(tmp_path, monkeypatch):
    """On a made-up clock: steps take 1 s, and each sync 10 s longer than the one before."""
    clock, syncs = types.SimpleNamespace(now=0.0), itertools.count(10, 10)

    def ready_at(arrays):
        clock.now += next(syncs) if isinstance(arrays, dict) else 1
        return clock.now

    monkeypatch.setattr(stopwatch, "_ready_at", ready_at)
    for module in (stopwatch, collective):
        monkeypatch.setattr(module, "time", types.SimpleNamespace(perf_counter=lambda: clock.now))
    tiny.train(tmp_path, "--replicas", 8, "--steps", 9)
    records = list(map(json.loads, (tmp_path / "metrics.jsonl").read_text().splitlines()))
    assert [r["sync_seconds"] for r in records] == [10, 20, 30]
    assert [r["compute_seconds"] for r in records] == [1, 1, 1]


def test_a_lap_ends_when_its_arrays_are_ready_and_holds_up_nothing(monkeypatch):
    clock, dispatched = types.SimpleNamespace(now=0.0), threading.Event()
    monkeypatch.setattr(stopwatch, "time", types.SimpleNamespace(perf_counter=lambda: clock.now))

    def result(seconds):
        def block_until_ready():
            assert dispatched.wait(60)
            clock.now += seconds

        return types.SimpleNamespace(block_until_ready=block_until_ready)

    watch = stopwatch.Stopwatch()
    for name, seconds in ("compute", 1), ("sync", 10), ("compute", 2), ("sync", 20):
        watch.lap(name, result(seconds))
    dispatched.set()
    assert watch.stop() == {"compute": 3, "sync": 30}
