"""A user's mistakes: status 2, a message that names the cause, and nothing written."""

import json
import subprocess
import sys

import filelock
import pytest

from sparseloco_jax import cli, named_code, settings
from sparseloco_jax.cli.settings import parse_config
from sparseloco_jax.errors import UserError
from sparseloco_jax.training.methods import unused
from sparseloco_jax.training.origin import resolved
from sparseloco_jax.training.presets import load_config, presets
from sparseloco_jax.training.storage import folder
from tests.training import tiny


@pytest.fixture
def refused(capsys):
    def run(*argv):
        with pytest.raises(SystemExit) as stop:
            cli.main([str(word) for word in argv])
        assert stop.value.code == 2
        output = capsys.readouterr()
        return " ".join((output.out + output.err).replace("│", " ").split())

    return run


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--inner.learning-rat 1", "learning-rat"),
        ("--steps many", "many"),
        ("--steps 0", "steps must be at least 1"),
        ("--method sgd", "sgd"),
        ("--inner.learning-rate nan", "inner.learning_rate must be a finite number"),
        ("--inner.accumulate 3", "must divide data.batch_size"),
        ("--compress.bits 9", "compress.bits"),
        ("--compress.k 5000", "compress.k (5000) must be at most"),
        ("--model.heads 3", "model.heads"),
        ("--model.vocab-size 100", "--model.vocab-size 256"),
        ("--data.path nowhere.txt", "nowhere.txt"),
        ("--data.batch-size 4000", "too short"),
        ("--data.sequence-length 9000", "too short"),
        ("--replicas 3", "would fit: --replicas 8 --mesh.fsdp 1; --replicas 4 --mesh.fsdp 2"),
        ("--replicas 1", "mesh.fsdp (8) must divide data.batch_size"),
        ("--mesh.fsdp 3", "must divide the number of devices"),
        ("--model.width 65536 --model.layers 999", "GiB"),
        ("--cluster.processes 2", "together"),
        ("--checkpoint.directory az://bucket", "s3://"),
    ],
)
def test_a_bad_setting_is_named(refused, tmp_path, flags, cause):
    assert cause in refused(*tiny.arguments(tmp_path / "run", *flags.split()))
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("stepz = 3", "Did you mean steps?"),
        ("[model]\nwidht = 3", "Did you mean model.width?"),
        ("k = 3", "compress.k"),
        ('steps = "3"', "steps must be an integer"),
        ("steps = true", "steps must be an integer"),
        ("model = 3", "table of settings"),
        ("steps = 3\nseed 4", "line 2"),
        pytest.param("steps = " + "[" * 9999, "nested too deeply", id="deep"),
        pytest.param("steps = " + "9" * 9999, "not valid TOML", id="long"),
        ('"\\u001b[2J" = 1', "Unknown setting \\x1b[2J"),
        ('extends = "run.toml"', "extends itself"),
    ],
)
def test_a_bad_file_is_named(refused, tmp_path, text, cause):
    (tmp_path / "run.toml").write_text(text)
    message = refused("train", tmp_path / "run.toml")
    assert "run.toml" in message
    assert cause in message


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_saved_on_windows_reads_the_same(tmp_path, encoding):
    text = presets()["quickstart"].read_text().replace("\n", "\r\n\r\n").strip()
    (tmp_path / "quickstart.TOML").write_bytes(text.encode(encoding))
    assert load_config(str(tmp_path / "quickstart.TOML")) == load_config("quickstart")


def test_a_file_extends_a_preset_or_a_file_beside_it(tmp_path):
    (tmp_path / "base.toml").write_text('extends = "llama-512m"\nsteps = 7\n[model]\nlayers = 2')
    (tmp_path / "mine.toml").write_text('extends = "base.toml"\n[model]\nlayers = 3')
    config = load_config(str(tmp_path / "mine.toml"))
    assert (config.out, config.steps) == ("runs/mine", 7)
    assert (config.model.layers, config.model.width) == (3, 1536)


def test_init_takes_the_rate_for_tuning_whatever_lies_in_the_default_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "runs/quickstart").mkdir(parents=True)
    for name in ("run.json", "metrics.jsonl"):
        (tmp_path / "runs/quickstart" / name).write_text("another run")
    config = parse_config(["--init", "some/model"], "train")
    assert (config.inner.learning_rate, config.data.sequence_length) == (5e-5, 1024)
    assert parse_config(["llama-512m", "--init", "x"], "train").inner.learning_rate == 1e-3


def test_a_setting_that_the_method_has_no_use_for_is_named():
    flags = "--method diloco --compress.bits 16 --compress.k 9 --outer.step-ahead 0.5 --fragments 2"
    assert unused(parse_config(flags.split(), "train")) == ["compress.k", "outer.step_ahead"]
    flags = "--inner.optimizer optax:adamw --inner.b2 0.9 --inner.decay-steps 5"
    config = parse_config([*flags.split(), "--outer.local-momentum"], "train")
    assert set(unused(config)) == {"inner.b2", "inner.decay_steps", "outer.local_momentum"}


@pytest.mark.parametrize(
    ("flags", "idle"),
    [
        ("--inner.optimizer optax:sgd --inner.weight-decay 0.1", ["inner.weight_decay"]),
        ("--inner.optimizer optax:sgd --inner.weight-decay 0", []),
        ("--inner.optimizer optax:lion --inner.weight-decay 0.2 --inner.b2 0.95", ["inner.b2"]),
        ("--method demo --inner.optimizer muon --inner.b1 0", ["inner.optimizer", "inner.b1"]),
    ],
)
def test_a_setting_that_the_optimizer_has_no_use_for_is_named(flags, idle):
    named_code.allow(*flags.split())
    assert unused(parse_config(flags.split(), "train")) == idle


def test_unknown_presets_and_commands_list_the_known_ones(refused):
    assert "llama-512m" in refused("train", "llama-1t")
    assert "train" in refused("trian")


def test_an_empty_corpus_is_refused(refused, tmp_path):
    (tmp_path / "empty.txt").touch()
    argv = tiny.arguments(tmp_path / "run", "--data.path", tmp_path / "empty.txt")
    assert "empty" in refused(*argv).replace("empty.txt", "").replace(tmp_path.name, "")


def test_an_out_that_is_not_ours_is_left_alone(refused, tmp_path):
    (tmp_path / "thesis.tex").write_text("mine")
    assert "holds other files" in refused(*tiny.arguments(tmp_path))
    assert "cannot be used" in refused(*tiny.arguments(tmp_path / "thesis.tex"))
    assert tiny.snapshot(tmp_path) == {tmp_path / "thesis.tex": b"mine"}


def test_an_out_that_another_process_writes_is_refused(tmp_path):
    with filelock.FileLock(tmp_path / ".lock"):
        output = tiny.finish(tiny.start(tmp_path), 2)
    assert output.splitlines() == [
        f"Error: Another process is training in {tmp_path}. Stop it first."
    ]


def test_importing_the_library_loads_nothing_heavy_and_starts_no_backend():
    code = """
import sys, sparseloco_jax, jax._src.xla_bridge as bridge
assert not bridge.backends_are_initialized()
print(sorted({"flax", "orbax", "grain", "tyro", "obstore", "constriction"} & set(sys.modules)))
"""
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "[]"


def test_a_flag_on_resuming_is_kept_even_if_it_is_the_default_for_tuning(tmp_path):
    def resumed(*flags):
        config = parse_config([*flags, "--init", "gone", "--out", str(tmp_path)], "train")
        config = resolved(config, stored)
        return config.inner.learning_rate, config.data.sequence_length

    stored = settings.updated(load_config(), {"init": "gone", "inner": {"learning_rate": 1e-3}})
    assert resumed() == (1e-3, 64)
    assert resumed("--inner.learning-rate=5e-5") == (5e-5, 64)
    assert resumed("--data.sequence_length", "1024") == (1e-3, 1024)
    (tmp_path / "own.toml").write_text("inner.learning_rate = 5e-5")
    assert resumed(str(tmp_path / "own.toml")) == (5e-5, 64)


def test_a_flag_that_would_have_no_effect_is_refused_and_a_presets_setting_is_not(tmp_path):
    def started(flags):
        return resolved(parse_config(flags.split(), "train"))

    with pytest.raises(UserError, match=r"--compress\.k cannot be honoured"):
        started("--method diloco --compress.k 9")
    assert started("half-bytes --method diloco").method == "diloco"

    first = settings.updated(load_config(), {"model": {"width": 32}})
    (tmp_path / "run.json").write_text(json.dumps(folder.identity(first, "", {})))
    assert started(f"llama-512m --init {tmp_path}").model.width == 32
    with pytest.raises(UserError, match=r"--model\.width cannot be honoured: .* has 32"):
        started(f"--init {tmp_path} --model.width 64")
    own = started(f"--init {tmp_path} --data.tokenizer bytes --data.sequence-length 1024").data
    assert (own.tokenizer, own.sequence_length) == ("bytes", 1024)
