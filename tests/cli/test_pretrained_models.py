"""What `generate` and `export` make of a Hugging Face folder, and each family through them."""

import json

import chex
import jax
import numpy as np
import pytest
import tokenizers

from sparseloco_jax import cli, models
from sparseloco_jax.data import load_tokenizer
from sparseloco_jax.training.storage.folder import read_metrics
from tests.data.samples import chat, write_records
from tests.models.weights import random_params, small
from tests.training.tiny import SETTINGS, TEXT

TEMPLATE = (
    "{% for m in messages %}{{ m.content }} {% endfor %}{% if add_generation_prompt %}w5{% endif %}"
)
TURNS = (
    "{% for m in messages %}{{ 'w5 ' if m.role == 'assistant' }}{{ m.content }} w7 {% endfor %}"
    "{{ 'w5' if add_generation_prompt }}"
)


@pytest.fixture
def run(capsys):
    def printed(*argv):
        capsys.readouterr()
        try:
            cli.main([str(arg) for arg in argv])
        except SystemExit as stop:
            return f"{stop.code}: {capsys.readouterr().err}"
        return capsys.readouterr().out.strip()

    return printed


@pytest.fixture
def counter(tmp_path):
    """A model that counts through the words w0 to w7. Its tokenizer has one token more."""
    config = models.ModelConfig(vocab_size=8, width=8, layers=1, heads=2, ffn=8)
    params = jax.tree.map(np.zeros_like, random_params(config))
    params |= {"embedding": np.eye(8), "head": np.roll(np.eye(8), 1, 1), "final_norm": np.ones(8)}
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({f"w{n}": n for n in range(8)}, "w0"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    words.add_special_tokens(["<pad>"])
    files = {
        "tokenizer.json": words.to_str(),
        "tokenizer_config.json": '{"eos_token": "w0"}',
        "generation_config.json": '{"eos_token_id": [0, 4], "temperature": 0.6, "do_sample": true}',
        "chat_template.jinja": TEMPLATE,
    }
    encoded = {name: text.encode() for name, text in files.items()}
    models.save_pretrained(tmp_path / "counter", config, params, other_files=encoded)
    return tmp_path / "counter"


def test_generation_ends_at_any_stop_token_and_refuses_a_token_beyond_the_embedding(run, counter):
    greedy = "generate", counter, "--temperature", 0, "--prompt"
    assert run(*greedy, "w1") == "w1 w2 w3"
    assert run(*greedy, "w5") == "w5 w6 w7"
    assert "not among the model's 8" in run(*greedy, "w1 <pad>")


def test_a_chat_goes_through_the_template_and_prints_the_answer_alone(run, counter):
    assert run("generate", counter, "--temperature", 0, "--chat", "--prompt", "w1") == "w6 w7"
    (counter / "chat_template.jinja").write_text("{{ messages[0].content }}")
    flags = "--chat", "--system", "w2", "--prompt", "w5"
    assert run("generate", counter, "--temperature", 0, *flags) == "w3"
    (counter / "chat_template.jinja").unlink()
    assert "no chat template" in run("generate", counter, *flags)


def test_a_shape_that_transformers_refuses_is_exported_only_as_a_mistral(run, counter, tmp_path):
    config = small("mistral", heads=6, sliding_window=None)
    files = {path.name: path.read_bytes() for path in counter.glob("tokenizer*")}
    models.save_pretrained(tmp_path / "odd", config, random_params(config), other_files=files)
    export = "export", tmp_path / "odd", "--out", tmp_path / "out"
    assert "--as-mistral" in run(*export)
    assert not (tmp_path / "out").exists()
    run(*export, "--as-mistral")
    stored = json.loads((tmp_path / "out" / "config.json").read_text())
    assert (stored["model_type"], stored["sliding_window"]) == ("mistral", None)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["run", "swarm"])
def test_a_base_model_that_is_tuned_on_chats_ships_with_their_template(
    run, counter, tmp_path, kind
):
    (counter / "tokenizer_config.json").write_text('{"eos_token": "w0", "sep_token": "w7"}')
    (counter / "LICENSE").write_text("terms")
    mine, shards, out = (tmp_path / name for name in ("mine", "shards", "out"))
    load_tokenizer(counter).save(mine)
    (mine / "chat_template.jinja").write_text(TURNS)
    chats = write_records(tmp_path / "chats.jsonl", [chat("w1", "w6")] * 200)
    run("prepare", chats, "--tokenizer", mine, "--out", shards)
    flags = "--init", counter, "--data.path", shards, "--data.sequence-length", 8
    if kind == "run":
        run("train", *flags, "--replicas", 1, "--steps", 1, "--out", tmp_path / kind)
    else:
        flags += "--slots", 1, "--quorum", 1, "--key", tmp_path / "key.pem"
        run("swarm", "init", tmp_path / kind, *flags)
    counter.rename(tmp_path / "moved")
    assert run("generate", tmp_path / kind, "--temperature", 0, "--chat", "--prompt", "w1") == "w6"
    assert "template" in run(
        "export", tmp_path / kind, "--out", out, "--tokenizer", tmp_path / "moved"
    )
    run("export", tmp_path / kind, "--out", out)
    assert load_tokenizer(out).templates == {"default": TURNS}
    assert models.pretrained_config(out).generation_settings["eos_token_id"] == [0, 4, 7]
    assert (out / "LICENSE").read_text() == "terms"


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["run", "swarm"])
def test_an_export_keeps_what_came_with_a_source_that_is_gone(run, counter, tmp_path, kind):
    (tmp_path / "text.txt").write_text(" ".join(f"w{1 + n % 7}" for n in range(3000)))
    flags = "--init", counter, "--data.path", tmp_path / "text.txt", "--data.sequence-length", 8
    if kind == "run":
        run("train", *flags, "--replicas", 1, "--steps", 1, "--out", tmp_path / kind)
    else:
        flags += "--slots", 1, "--quorum", 1, "--key", tmp_path / "key.pem"
        run("swarm", "init", tmp_path / kind, *flags)
    moved = counter.rename(tmp_path / "moved")
    assert "Wrote" in run("export", tmp_path / kind, "--out", tmp_path / "out")

    def read(folder, name):
        return json.loads((folder / f"{name}.json").read_text())

    assert read(tmp_path / "out", "generation_config") == read(moved, "generation_config")
    assert read(tmp_path / "out", "config")["eos_token_id"] == [0, 4]
    assert read(tmp_path / "out", "tokenizer_config")["chat_template"] == TEMPLATE


def test_a_chat_ends_with_the_turn_of_its_template(run, counter):
    (counter / "tokenizer_config.json").write_text('{"eos_token": "w0", "sep_token": "w7"}')
    (counter / "chat_template.jinja").write_text(TURNS)
    assert run("generate", counter, "--temperature", 0, "--chat", "--prompt", "w1") == "w6"


def test_an_export_has_what_other_tools_need_of_its_source(run, counter, tmp_path):
    copied = {"LICENSE.txt": "terms", "Notice": "notice", "tokenizer.model": "pieces"}
    card = "---\r\nlicense: other\r\ntags:\r\n- a\r\nlicense_name: own\r\n---\r\nIts scores."
    theirs = json.loads((counter / "config.json").read_text())
    theirs |= {"pad_token_id": 3, "bos_token_id": 1, "initializer_range": 0.5}
    stale = {"dtype": "float16", "_name_or_path": "/home/me", "auto_map": {}}
    for name, text in (
        copied | {"README.md": card, "config.json": json.dumps(theirs | stale)}
    ).items():
        (counter / name).write_text(text)
    run("export", counter, "--out", out := tmp_path / "out")
    assert {name: (out / name).read_text() for name in copied} == copied
    assert (out / "README.md").read_text() == "---\nlicense: other\nlicense_name: own\n---\n"
    assert json.loads((out / "config.json").read_text()) == theirs | {"eos_token_id": [0, 4]}
    assert not (out / "source_config.json").exists()


@pytest.mark.slow
def test_sharded_experts_train_and_ship(run, tmp_path):
    flags = "--model.family", "qwen3_moe", "--model.experts", 4, "--inner.optimizer", "muon"
    flags += "--mesh.fsdp", 4, "--model.balance", 1
    out, export = tmp_path / "run", tmp_path / "export"
    assert "Validation loss" in run("train", SETTINGS, "--data.path", TEXT, *flags, "--out", out)
    last = read_metrics(out)[-1]
    # With the penalty, which is at least 2, the reported loss would be above this.
    assert last["train_loss"] < np.log(256) - 1
    assert 2 <= last["imbalance"] < 2.5

    run("export", out, "--out", export)
    measured = json.loads(run("eval", export, "--data", out, "--sequences", 8, "--json"))
    assert measured["loss"] == pytest.approx(last["val_loss"], abs=1e-4)
    config = models.pretrained_config(export)
    chex.assert_shape(models.load_pretrained(export, config)["blocks"]["up"], (1, 4, 64, 64))
