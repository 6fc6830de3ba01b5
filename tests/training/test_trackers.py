import sys

import pytest

from sparseloco_jax.errors import UserError
from sparseloco_jax.training.reporting.trackers import open_trackers

RECORDS = [{"step": 15, "train_loss": 2.5, "note": "text"}, {"step": 30, "train_loss": 1.25}]


def track(name, out, records):
    (tracker,) = open_trackers([name], out, {"model": {"width": 64}})
    for record in records:
        tracker.log(record)
    tracker.close()


def test_an_unknown_or_missing_tracker_is_named(tmp_path, monkeypatch):
    with pytest.raises(UserError, match="tensorboard, wandb"):
        open_trackers(["mlflow"], tmp_path, {})
    monkeypatch.setitem(sys.modules, "wandb", None)
    with pytest.raises(UserError, match=r"pip install .*\[wandb\]"):
        open_trackers(["wandb"], tmp_path, {})
    assert not list(tmp_path.iterdir())


@pytest.mark.parity
def test_tensorboard_reads_back_a_resumed_run(tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
    from tensorboard.util.tensor_util import make_ndarray

    track("tensorboard", tmp_path, RECORDS[:1])
    track("tensorboard", tmp_path, RECORDS[1:])
    events = EventAccumulator(str(tmp_path / "tensorboard")).Reload().Tensors("train_loss")
    assert [(e.step, make_ndarray(e.tensor_proto)) for e in events] == [(15, 2.5), (30, 1.25)]


@pytest.mark.parity
def test_wandb_logs_a_resumed_run_under_one_id(tmp_path, monkeypatch):
    settings = {"MODE": "offline", "ERROR_REPORTING": "false", "CONSOLE": "off"}
    # Its system monitor would look for a cloud's metadata service.
    settings |= {"X_DISABLE_STATS": "true", "X_DISABLE_META": "true"}
    settings |= {"X_DISABLE_MACHINE_INFO": "true"}
    settings |= dict.fromkeys(["CONFIG_DIR", "CACHE_DIR", "DATA_DIR"], str(tmp_path / "home"))
    for name, value in settings.items():
        monkeypatch.setenv(f"WANDB_{name}", value)
    import wandb

    assert wandb.setup().settings.x_disable_stats
    track("wandb", tmp_path, RECORDS[:1])
    track("wandb", tmp_path, RECORDS[1:])
    wandb.teardown()
    logs = list(tmp_path.glob("wandb/offline-run-*/*.wandb"))
    assert {log.stem for log in logs} == {f"run-{(tmp_path / 'wandb-id').read_text()}"}
    written = b"".join(log.read_bytes() for log in logs)
    assert all(part in written for part in (b"train_loss", b"1.25", b"width"))
