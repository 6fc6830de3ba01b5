"""A sharded peer of the trainer, with fragments and a start ahead of the anchor."""

import signal

import optax
import pytest

from sparseloco_jax import cli
from sparseloco_jax.data.sequences import Stream
from sparseloco_jax.swarm.trainer.transport import Swarm
from sparseloco_jax.training.storage import folder
from sparseloco_jax.training.storage.checkpoints import load_anchor
from tests.training import tiny

pytestmark = [pytest.mark.xdist_group("swarm-fragments"), pytest.mark.slow]
RUN = ["--steps", "8", "--fragments", "2", "--outer.step-ahead", "0.6", "--data.batch-size", "8"]


@pytest.fixture
def join(tmp_path):
    store, key = str(tmp_path / "store"), ["--key", str(tmp_path / "key.pem")]
    alone = ["--quorum", "1", "--slots", "1", "--data.path", tiny.TEXT]
    cli.main(["swarm", "init", store, tiny.SETTINGS, *RUN, *alone, *key])
    out = ["--out", str(tmp_path / "peer"), "--log.sample-tokens", "0"]
    return lambda *flags: cli.main(["swarm", "join", store, *out, *key, *flags])


def test_a_peer_that_is_stopped_in_mid_cycle_ends_where_the_collective_does(
    join, tmp_path, monkeypatch
):
    one_round = Swarm.round

    def interrupted(self):
        if self.position.round == 3:
            signal.raise_signal(signal.SIGTERM)
        return one_round(self)

    with monkeypatch.context() as patch:
        patch.setattr(Swarm, "round", interrupted)
        with pytest.raises(SystemExit, match="143"):
            join()
    join()
    records = folder.read_metrics(tmp_path / "peer")
    assert [record["steps_taken"] for record in records] == [2, 1, 2, 1, 2, 0, 0, 0]
    assert {"error_norm", "grad_norm", "mfu", "stall_seconds"} <= records[0].keys()

    tiny.train(tmp_path / "collective", *RUN, "--replicas", 1)
    ours, theirs = (load_anchor(tmp_path / name)[1] for name in ("peer", "collective"))
    # Rounding may flip a selection, so compare the whole move, not each weight.
    moved = optax.tree.norm(optax.tree.sub(theirs, load_anchor(tmp_path / "peer", number=3)[1]))
    assert optax.tree.norm(optax.tree.sub(ours, theirs)) < 0.05 * moved


def test_with_overlap_every_step_is_taken_and_every_row_read_once(join, tmp_path, monkeypatch):
    read, row = [], Stream.row
    monkeypatch.setattr(Stream, "row", lambda self, n: read.append(n) or row(self, n))
    join("--overlap")
    assert read == list(range(8 * 8))
    records = folder.read_metrics(tmp_path / "peer")
    assert [record["steps_taken"] for record in records] == [2, 1, 2, 1, 2, 0, 0, 0]
    assert 0 < records[0]["epoch"] == pytest.approx(records[-1]["epoch"] * 2 / 8)
    assert records[-1]["val_loss"] < records[0]["train_loss"] - 0.3
