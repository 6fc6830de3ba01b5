"""Masks, mixtures and buckets, through the trainer's batches and its commands."""

import dataclasses
import json
import threading
from pathlib import Path

import jax
import numpy as np
import pytest

from sparseloco_jax import cli, models, settings
from sparseloco_jax.data import Corpus, load_tokenizer, open_corpus, prepare, validation_sequences
from sparseloco_jax.data.sequences import Stream, row_shape, validation_rows
from sparseloco_jax.data.tokens import Tokens
from sparseloco_jax.training.batches import Batches, HeldOut
from sparseloco_jax.training.config import Config
from sparseloco_jax.training.engine import Engine
from sparseloco_jax.training.mesh import build_mesh
from sparseloco_jax.training.origin import resolved
from tests.data.samples import TEMPLATE, chat, prose, spelling_tokenizer, write_records
from tests.training import tiny


@pytest.fixture(scope="module")
def paths(tmp_path_factory):
    folder = tmp_path_factory.mktemp("corpora")
    tokenizer = spelling_tokenizer(folder / "t", chat_template=TEMPLATE)
    talk = [chat(str(n), "yes"[: 1 + n % 3]) for n in range(150)]
    prepare([write_records(folder / "a.jsonl", talk)], folder / "talk", tokenizer=tokenizer)
    (folder / "prose.txt").write_text("".join(prose(30)))
    return str(folder / "prose.txt"), str(folder / "talk")


@pytest.fixture(scope="module")
def config(paths):
    data = {"path": paths, "weights": [3, 1], "isolate_documents": True, "validation_fraction": 0.1}
    model = {"vocab_size": 261, "width": 16, "layers": 1, "heads": 2, "kv_heads": 1, "ffn": 16}
    values = {"replicas": 4, "mesh": {"fsdp": 2}, "inner": {"accumulate": 2}, "model": model}
    data |= {"sequence_length": 20, "batch_size": 4}
    return resolved(Config.from_dict(values | {"data": data, "log": {"eval_sequences": 12}}))


@pytest.mark.parametrize("remote", [False, True])
def test_each_device_gets_its_rows_with_their_masks(config, remote):
    corpus = dataclasses.replace(open_corpus(config.data), remote=remote)
    batches = Batches(corpus, config, build_mesh(config), first=1, slots=5)
    stream = Stream(corpus, config.data, seed=0, replica=2, replicas=5)
    for start in (8, 20, 4):
        batch, rows = batches.read(start, 3), [stream.row(start + n) for n in range(12)]
        for ours, expected in zip(batch, zip(*rows, strict=True), strict=True):
            np.testing.assert_array_equal(np.reshape(np.asarray(ours)[1], (12, -1)), expected)
    assert jax.tree.map(jax.typeof, batches.blank(3)) == jax.tree.map(jax.typeof, batch)


def test_a_reader_that_waits_for_its_store_can_be_stopped(config, monkeypatch):
    corpus, back = dataclasses.replace(open_corpus(config.data), remote=True), threading.Event()
    monkeypatch.setattr(Stream, "row", lambda *_: back.wait(30))
    batches = Batches(corpus, config, build_mesh(config))
    batches.given_up = lambda: True
    with pytest.raises(InterruptedError):
        batches.read(0, 1)
    back.set()


@pytest.mark.slow
def test_the_held_out_loss_is_each_corpus_own_over_the_tokens_that_count(config):
    corpus, engine = open_corpus(config.data), Engine(config, build_mesh(config))
    random = np.random.default_rng(0)
    params = jax.tree.map(lambda x: np.float32(random.normal(size=x.shape)), engine.model.shapes)
    metrics, loss = HeldOut(corpus, engine).metrics(params), jax.jit(engine.model.loss)
    for name, part in corpus.mixed.items():
        rows = validation_rows(part, row_shape(corpus, config.data), 12)
        expected = float(loss(params, models.Batch(*rows))[0])
        assert metrics[f"val_loss/{name}"] == pytest.approx(expected, rel=1e-5)
    mean = 0.75 * metrics["val_loss/prose"] + 0.25 * metrics["val_loss/talk"]
    assert metrics["val_loss"] == pytest.approx(mean)


@pytest.mark.slow
@pytest.mark.parametrize("rows", [3, 7])
def test_each_row_of_a_small_split_counts_once(config, rows):
    config = settings.updated(config, {"data": {"weights": [], "isolate_documents": False}})
    engine, random = Engine(config, build_mesh(config)), np.random.default_rng(0)
    params = jax.tree.map(lambda x: np.float32(random.normal(size=x.shape)), engine.model.shapes)
    tokens = Tokens([random.integers(256, size=rows * config.data.sequence_length + 1)])
    corpus = Corpus(tokens, tokens, load_tokenizer("bytes"), "")
    batch = models.Batch(validation_sequences(corpus, config.data, rows))
    expected = float(jax.jit(engine.model.loss)(params, batch)[0])
    assert HeldOut(corpus, engine).metrics(params)["val_loss"] == pytest.approx(expected, rel=1e-5)


@pytest.mark.slow
def test_a_mixture_resumes_to_the_same_bits_and_eval_agrees(paths, tmp_path, capsys, monkeypatch):
    flags = "--data.path", *paths, "--data.weights", 3, 1, "--data.reweight", "10:1,2"
    flags += "--data.isolate-documents", "--model.vocab-size", 261, "--steps", 15
    tiny.train(tmp_path / "whole", *flags)
    read = Batches.read

    def interrupted(self, start, *others):
        if start >= 4 * 12:
            raise KeyboardInterrupt
        return read(self, start, *others)

    with monkeypatch.context() as patch:
        patch.setattr(Batches, "read", interrupted)
        with pytest.raises(SystemExit):
            tiny.train(tmp_path / "resumed", *flags)
    assert tiny.rounds_saved(tmp_path / "resumed") == [2]
    tiny.train(tmp_path / "resumed", *flags)
    tiny.assert_same_bits(tmp_path / "resumed", tmp_path / "whole")

    capsys.readouterr()
    cli.main(["eval", str(tmp_path / "whole"), "--sequences", "8", "--json"])
    result, last = json.loads(capsys.readouterr().out), tiny.metrics(tmp_path / "whole")[-1]
    assert result["loss"] == pytest.approx(last["val_loss"], rel=1e-5)
    assert result["losses"]["talk"] == pytest.approx(last["val_loss/talk"], rel=1e-5)
    moved = [
        "--data",
        *(f"{Path(p).parent}/./{Path(p).name}" for p in paths),
        "--split",
        "validation",
    ]
    cli.main(["eval", str(tmp_path / "whole"), "--sequences", "8", "--json", *moved])
    assert json.loads(capsys.readouterr().out) == result
