"""From raw files and a pretrained model to an exported one, by commands alone."""

import json
import shutil
from html.parser import HTMLParser

import chex
import jax
import pytest

from sparseloco_jax import cli, models
from sparseloco_jax.data import load_tokenizer
from sparseloco_jax.training.config import Config
from sparseloco_jax.training.storage.checkpoints import load_anchor
from sparseloco_jax.training.storage.folder import read_metrics
from tests.data.samples import json_lines, prose, train_tokenizer
from tests.models.weights import random_params

SETTINGS = "--replicas 8 --steps 12 --sync-every 4 --data.sequence-length 16 --data.batch-size 2"


def run(*argv):
    cli.main([str(arg) for arg in argv])


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    root = tmp_path_factory.mktemp("job")
    train_tokenizer(root / "bpe")
    config = models.ModelConfig(vocab_size=320, width=16, layers=1, heads=2, ffn=16)
    files = load_tokenizer(root / "bpe").files()
    models.save_pretrained(root / "base", config, random_params(config), other_files=files)
    (root / "text.jsonl").write_text(json_lines(prose(200)))
    run("prepare", root / "text.jsonl", "--tokenizer", root / "base", "--out", root / "shards")
    run(
        *("train", "--init", root / "base", "--data.path", root / "shards", "--out", root / "run"),
        *SETTINGS.split(),
        *("--inner.warmup-steps", 0, "--log.eval-sequences", 8, "--log.sample-tokens", 0),
        *("--log.profile", "--inner.learning-rate", 6e-3),
    )
    run("export", root / "run", "--out", root / "export")
    return root


@pytest.fixture
def printed(capsys):
    def output(*argv):
        capsys.readouterr()
        run(*argv)
        return capsys.readouterr().out

    return output


def test_training_starts_from_the_pretrained_weights_and_leaves_a_trace(job):
    _, anchor, _ = load_anchor(job / "run")
    base = models.load_pretrained(job / "base", models.pretrained_config(job / "base"))
    # Twelve steps move a weight by under 0.1; fresh weights would differ by far more.
    assert 0 < abs(jax.device_get(anchor["head"]) - jax.device_get(base["head"])).max() < 0.1
    [trace] = (job / "run" / "profile").rglob("*.xplane.pb")
    for name in b"(layers)", b"/attention/", b"/ffn/", b"(loss)", b"/optimizer/", b"/sync/":
        assert name in trace.read_bytes()


def test_the_export_is_the_anchor_with_its_tokenizer(job):
    config = models.pretrained_config(job / "export")
    exported = models.load_pretrained(job / "export", config)
    chex.assert_trees_all_equal(exported, load_anchor(job / "run")[1])
    assert config.context == 16
    assert load_tokenizer(job / "export").fingerprint == load_tokenizer(job / "bpe").fingerprint
    stored = json.loads((job / "export" / "config.json").read_text())
    assert (stored["bos_token_id"], stored["eos_token_id"]) == (0, 1)


def test_a_swarms_anchor_is_exported_with_the_tokenizer_of_its_data(job, tmp_path):
    from sparseloco_jax.swarm import Settings
    from sparseloco_jax.swarm.trainer import runs

    model = {"vocab_size": 320, "width": 16, "layers": 1, "heads": 2, "ffn": 16}
    data = {"path": [str(job / "shards")], "sequence_length": 16, "batch_size": 2}
    store = str(tmp_path / "store")
    runs.init(store, Config.from_dict({"model": model, "data": data}), Settings(), tmp_path / "key")
    run("export", store, "--out", tmp_path / "out")
    config = models.pretrained_config(tmp_path / "out")
    exported = models.load_pretrained(tmp_path / "out", config)
    chex.assert_trees_all_equal(jax.device_get(exported), runs.load_anchor(store)[1])
    assert load_tokenizer(tmp_path / "out").fingerprint == load_tokenizer(job / "bpe").fingerprint


def test_eval_gives_the_runs_validation_loss_also_from_the_export(job, printed):
    def result(model, *flags):
        return json.loads(printed("eval", job / model, "--sequences", 8, "--json", *flags))

    expected = read_metrics(job / "run")[-1]["val_loss"]
    shards = ("--data", job / "shards", "--sequence-length", 16)
    assert result("run")["loss"] == pytest.approx(expected, abs=1e-5)
    assert result("export", *shards)["loss"] == pytest.approx(expected, abs=1e-5)
    assert result("base", "--data", job / "run") == result("base", *shards)
    assert result("base", *shards)["loss"] > expected + 0.1
    assert result("export", "--data", job / "text.jsonl")["split"] == "all"


def test_eval_holds_out_only_what_the_model_has_not_trained_on(job, tmp_path, capsys):
    def held_out(model, *flags):
        capsys.readouterr()
        run("eval", job / model, "--sequences", 1, "--sequence-length", 16, *flags)
        return capsys.readouterr().out.splitlines()[-1]

    flags = "--tokenizer", job / "base", "--out", tmp_path, "--validation-fraction", 0.5
    run("prepare", job / "text.jsonl", *flags)
    own = held_out("run")
    assert held_out("run", "--data", tmp_path) == held_out("export", "--data", tmp_path) == own
    assert held_out("base", "--data", tmp_path) != own
    with pytest.raises(SystemExit, match="2"):
        held_out("run", "--text-field", "body")
    assert "--text-field cannot be honoured" in capsys.readouterr().err


def test_eval_asks_for_data_that_is_not_where_it_was(job, tmp_path, capsys):
    stored = json.loads((job / "run/run.json").read_text())
    stored["config"]["data"]["path"] = [str(tmp_path / "gone")]
    (tmp_path / "run.json").write_text(json.dumps(stored))
    with pytest.raises(SystemExit, match="2"):
        run("eval", job / "export", "--data", tmp_path)
    assert "give --data PATH --split validation" in capsys.readouterr().err


def test_generate_continues_the_prompt_alike_from_run_and_export(job, printed):
    def text(model, seed):
        flags = ("--prompt", "the anchor", "--max-new-tokens", 8, "--seed", seed)
        return printed("generate", job / model, *flags)

    assert text("run", 0) == text("export", 0) != text("run", 1)
    assert text("run", 0).startswith("the anchor")


def test_the_plan_gives_the_bytes_of_the_real_run(job, printed):
    plan = json.loads(printed("plan", "--init", job / "base", *SETTINGS.split(), "--json"))
    real = read_metrics(job / "run")[0]["bytes_sent"]
    assert plan["methods"]["sparseloco"]["bytes_per_round"] == real


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.attributes, self.text = set(), [], ""
        self.feed(html)

    def handle_starttag(self, tag, attrs):
        self.tags.add(tag)
        self.attributes += attrs

    def handle_data(self, data):
        self.text += data


def test_the_report_draws_every_chart_loads_nothing_and_keeps_text_as_text(job, tmp_path):
    other = tmp_path / '<img src=x onerror="alert(1)"> $a_{$ &amp;'
    shutil.copytree(job / "run", other, ignore=shutil.ignore_patterns("checkpoints", "profile"))
    sample = "</pre><script>alert(2)</script>"
    (other / "sample.txt").write_text(sample)
    run("report", job / "run", other, "--out", tmp_path / "report.html")

    page = Page((tmp_path / "report.html").read_text())
    assert not page.tags & {"script", "img", "link", "iframe"}
    assert other.name in page.text
    assert sample in page.text
    assert f"{read_metrics(other)[-1]['val_loss']:.4f}" in page.text
    assert all(v.startswith("#") for k, v in page.attributes if k.endswith(("href", "src")))
    lines = [v.split("-")[-1] for k, v in page.attributes if k == "id" and v.startswith("run1-")]
    others = ["error_norm", "overlap", "compute_seconds", "sync_seconds"]
    assert lines == ["train_loss", "val_loss"] * 3 + others


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("export {0}/run --out {0}/export", "already exists"),
        ("export {0}/shards --out {0}/new", "no config.json"),
        ("export {0}/missing --out {0}/new", "not a folder"),
        ("eval {0}/export", "Give --data"),
        ("eval {0}/run --sequences 0", "--sequences"),
        ("export {0}/run --tokenizer bytes --out {0}/new", "not the model's"),
        ("generate {0}/export --top-p 0", "top_p"),
        ("report {0}/shards --out {0}/new", "holds no run"),
        ("report {0}/run --out {0}/text.jsonl", "is no report"),
        ("prepare {0}/text.jsonl --text-field body --out {0}/other", "Fields found: 'id', 'text'"),
        ("train --data.path {0}/shards --out {0}/new", "model.vocab-size"),
    ],
)
def test_a_mistake_exits_with_status_2_and_its_cause(job, capsys, command, message):
    with pytest.raises(SystemExit) as stop:
        run(*(word.format(job) for word in command.split()))
    assert stop.value.code == 2
    assert message in capsys.readouterr().err
    assert not (job / "new").exists()
