"""The examples of docs/extending.md, taken from the page."""

import re
import sys
import types
from pathlib import Path

import jax
import pytest

from sparseloco_jax import cli
from sparseloco_jax.training import optimizers
from tests.training import tiny

PAGE = Path(__file__).parents[1] / "docs" / "extending.md"


@pytest.mark.slow
def test_an_optimizer_and_a_transport_take_one_file_and_one_line(tmp_path, monkeypatch):
    signum, loopback = modules = types.ModuleType("signum"), types.ModuleType("loopback")
    sources = re.findall(r"```python\n(.*?)```", PAGE.read_text(), re.DOTALL)
    for module, source in zip(modules, sources, strict=True):
        exec(source, vars(module))
    monkeypatch.setitem(optimizers.DIRECTIONS, "signum", signum.direction)
    monkeypatch.setitem(sys.modules, "sparseloco_jax.cli.loopback", loopback)
    monkeypatch.setitem(cli.COMMANDS, "loopback", "")
    monkeypatch.setattr("jax.devices", lambda: jax.local_devices()[:1])

    flags = "--replicas", 1, "--steps", 12, "--inner.optimizer", "signum"
    cli.main(["loopback", *tiny.arguments(tmp_path, *flags)[1:]])
    records = tiny.metrics(tmp_path)
    assert records[-1]["val_loss"] < records[0]["train_loss"] - 0.3
    assert all(1500 < record["bytes_sent"] < 2200 for record in records)
