"""Runs that are extended, branched, or begun from another's weights."""

import shutil

import numpy as np
import pytest

from sparseloco_jax import cli
from sparseloco_jax.cli.settings import parse_config
from sparseloco_jax.errors import UserError
from sparseloco_jax.training import lineage, origin
from sparseloco_jax.training.origin import resolved
from sparseloco_jax.training.storage import folder
from tests.training import tiny

pytestmark = [pytest.mark.xdist_group("origin"), pytest.mark.slow]

RUN = [
    "--replicas",
    "8",
    "--inner.schedule",
    "wsd",
    "--inner.decay-steps",
    "6",
    "--checkpoint.keep",
    "2",
    "--fragments",
    "3",
    "--checkpoint.every",
    "1",
    "--inner.optimizer",
    "optax:lion",
    "--model.width",
    "16",
    "--model.ffn",
    "16",
    "--method",
    "diloco",
]


@pytest.fixture(scope="module")
def short(tmp_path_factory):
    out = tmp_path_factory.mktemp("short")
    tiny.train(out, *RUN, "--steps", 15)
    return out


def test_wsd_keeps_the_checkpoint_before_its_decay(short):
    records = tiny.metrics(short)
    assert [r["learning_rate"] / 6e-3 for r in records] == pytest.approx([1, 1, 1, 0.55, 0.1])
    assert tiny.rounds_saved(short) == [3, 4, 5]
    assert all(r["grad_norm"] > 0 and 0 < r["mfu"] < 1 for r in folder.read_metrics(short))


def test_a_branch_ends_on_the_bits_of_a_run_that_was_longer_from_the_start(short, tmp_path):
    tiny.train(tmp_path / "long", *RUN, "--steps", 21)
    before = tiny.snapshot(short)
    flags = f"--branch {short} --branch-round 3 --steps 21 --inner.optimizer optax:lion"
    cli.main(["train", "--out", str(tmp_path / "branch"), *flags.split()])
    tiny.assert_same_bits(tmp_path / "branch", tmp_path / "long")
    assert tiny.metrics(tmp_path / "branch") == tiny.metrics(tmp_path / "long")
    assert tiny.snapshot(short) == before


def test_a_finished_run_can_be_made_longer_but_not_shorter(short, tmp_path, capsys):
    out = shutil.copytree(short, tmp_path / "copy")
    with pytest.raises(SystemExit, match="2"):
        tiny.train(out, *RUN, "--steps", 12)
    assert "steps is 15 there and 12 here" in capsys.readouterr().err
    tiny.train(out, *RUN, "--steps", 21)
    assert [r["learning_rate"] for r in tiny.metrics(out)[4:]] == pytest.approx([6e-4] * 3)
    assert tiny.metrics(out)[:5] == tiny.metrics(short)
    assert tiny.saved(out)[1]["step"] == 21
    assert {3, 5} <= set(tiny.rounds_saved(out))


def test_a_branch_cannot_move_the_steps_at_which_a_mixture_changes():
    mixture = ["--data.path", "a", "b", "--data.weights", "1", "1"]
    parent = parse_config(mixture, "train")

    def check(*flags):
        origin._check_mixture(parse_config([*mixture, *flags], "train"), parent, 30)

    check("--data.reweight", "30:1,2")
    with pytest.raises(UserError, match="starts at step 30"):
        check("--data.reweight", "29:1,2")


def test_a_branch_on_other_data_reads_it_from_its_beginning(short, tmp_path, capsys):
    (text := tmp_path / "other.txt").write_text("other words " * 100)
    flags = f"train --out {tmp_path / 'branch'} --branch {short} --steps 18"
    flags += " --inner.optimizer optax:lion"
    with pytest.raises(SystemExit, match="2"):
        cli.main(f"{flags} --data.validation-fraction 0.3".split())
    assert "keeps its validation split" in capsys.readouterr().err
    cli.main(f"{flags} --data.path {text}".split())
    # 3 steps of 8 replicas read 96 sequences, and 90% of the 1,201 tokens make 67.
    assert tiny.metrics(tmp_path / "branch")[-1]["epoch"] == pytest.approx(96 / 67)
    assert "will repeat the data: it reads it at least 1.43 times" in capsys.readouterr().err


def test_a_branch_keeps_what_its_state_depends_on(short, tmp_path, capsys):
    with pytest.raises(SystemExit, match="2"):
        cli.main(f"train --out {tmp_path} --branch {short} --steps 30 --sync-every 4".split())
    assert "sync_every is 3 there and 4 here" in capsys.readouterr().err


def test_init_takes_a_run_s_weights_and_the_defaults_for_tuning(short, tmp_path):
    source = shutil.copytree(short, tmp_path / "source")
    flags = f"--init {source} --out {tmp_path / 'tuned'} --data.path {tiny.TEXT} --replicas 8"
    flags += " --steps 1 --method ddp --log.sample-tokens 0 --log.eval-sequences 8"
    config = resolved(parse_config(flags.split(), "train"))
    assert (config.inner.learning_rate, config.data.sequence_length) == (5e-5, 16)
    cli.main(["train", *flags.split()])
    old, new = (tiny.saved(out)[0]["anchor-embedding"] for out in (short, tmp_path / "tuned"))
    assert 0 < np.abs(new - old).max() < 1e-5
    # The parent held out 10%, where this run alone would hold out 2%.
    assert lineage.usage_of(str(tmp_path / "tuned")).uses == lineage.usage_of(str(short)).uses
    shutil.rmtree(source)
    cli.main(["train", *flags.split(), "--steps", "2"])
    assert tiny.saved(tmp_path / "tuned")[1]["step"] == 2
