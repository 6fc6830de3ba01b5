"""A user's own model, and the rule that stored settings import nothing."""

import json
import runpy
import sys

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import PartitionSpec as P

import sparseloco_jax as sl
from sparseloco_jax import cli, models, named_code
from sparseloco_jax.errors import UserError
from sparseloco_jax.training.storage.folder import read_metrics
from tests.conftest import ROOT
from tests.training.tiny import SETTINGS, TEXT

RECURRENT = "examples.recurrent_model:build"
TINY = SETTINGS, "--data.path", TEXT, "--model.factory", RECURRENT, "--model.vocab-size", 320
TOKENS = np.random.default_rng(0).integers(0, 256, (2, 9))


@pytest.fixture(autouse=True)
def new_process(monkeypatch):
    """Forgets the names that were given, as the next command would."""

    def forget():
        monkeypatch.setattr(named_code, "_allowed", set())
        models.build.cache_clear()

    forget()
    return forget


def built(name):
    named_code.allow(name)
    return models.build(models.ModelConfig(factory=name))


def run(*argv):
    cli.main([str(arg) for arg in argv])


def bigrams(**changes):
    def init(key):
        return {"table": jnp.zeros((256, 64)), "mix": [jnp.eye(64)], "bias": jnp.zeros(3)}

    def loss(params, batch):
        hidden = params["table"][batch.inputs] @ params["mix"][0]
        return batch.cross_entropy(hidden @ params["table"].T), {}

    return sl.Model(**{"vocab_size": 256, "init": init, "loss": loss} | changes)


def in_halves():
    return bigrams(init=lambda key: {"table": jnp.zeros(4, jnp.bfloat16)})


def with_a_bare_loss():
    return bigrams(loss=lambda params, batch: params["bias"].sum())


def with_too_few_labels():
    return bigrams(labels={"table": sl.Label()})


def nothing():
    pass


def test_three_fields_are_enough():
    model = built(f"{__name__}:bigrams")
    assert model.specs(4) == {"table": P("fsdp", None), "mix": [P("fsdp", None)], "bias": P(None)}
    labels = {"table": sl.Label(), "mix": [sl.Label(True, (0, 1))], "bias": sl.Label(False)}
    assert model.labels == labels
    assert model.flops_per_token(16) == 6 * (256 * 64 + 64 * 64 + 3)
    assert model.activation_bytes(2, 100) - model.activation_bytes(1, 100) > 100 * 256 * 4


def test_the_cross_entropy_is_the_mean_of_the_predictions_that_count():
    logits = np.random.default_rng(1).normal(size=(2, 8, 256)).astype(np.float32)
    each = np.asarray(optax.softmax_cross_entropy_with_integer_labels(logits, TOKENS[:, 1:]))
    counted, of_batch = TOKENS[:, 1:] > 100, jax.jit(sl.Batch.cross_entropy)
    assert of_batch(sl.Batch(TOKENS), logits) == pytest.approx(each.mean())
    assert of_batch(sl.Batch(TOKENS, counted), logits) == pytest.approx(each[counted].mean())
    assert of_batch(sl.Batch(TOKENS, counted & False), logits) == 0


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("no_such_module:build", "No module named 'no_such_module'"),
        (f"{__name__}:TOKENS", "has no function TOKENS"),
        (f"{__name__}:nothing", "Model, not NoneType"),
        (f"{__name__}:in_halves", r"\['table'\] is bfloat16"),
        (f"{__name__}:with_a_bare_loss", "a scalar and a dict"),
        (f"{__name__}:with_too_few_labels", "a Label for each"),
    ],
)
def test_a_faulty_factory_is_named(name, message):
    with pytest.raises(UserError, match=message):
        built(name).activation_bytes(1, 4)


def test_a_name_is_imported_only_once_the_user_gives_that_name(tmp_path, monkeypatch):
    (tmp_path / "planted.py").write_text(f"from {__name__} import bigrams")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    named_code.allow(RECURRENT, "planted:other")
    with pytest.raises(UserError, match=r"--model\.factory"):
        models.build(models.ModelConfig(factory="planted:bigrams"))
    assert "planted" not in sys.modules
    assert built("planted:bigrams").vocab_size == 256
    del sys.modules["planted"]


def test_the_recurrent_example_keeps_documents_apart():
    model = built(RECURRENT)
    second = np.tile(np.arange(8) >= 5, (2, 1))
    batch, changed = sl.Batch(TOKENS, second, second.astype(np.int32)), TOKENS.copy()
    changed[:, 4] //= 2
    loss = jax.jit(lambda batch: model.loss(model.init(jax.random.key(0)), batch)[0])
    assert loss(batch) == loss(batch._replace(tokens=changed))


def refusal(capsys, *argv):
    with pytest.raises(SystemExit) as stop:
        run(*argv)
    assert stop.value.code == 2
    return capsys.readouterr().err


@pytest.mark.slow
def test_a_recurrent_model_trains_in_shards_and_is_evaluated(tmp_path, capsys, new_process):
    out = tmp_path / "run"
    run("train", *TINY, "--mesh.fsdp", 4, "--log.sample-tokens", 8, "--out", out)
    losses = [record["val_loss"] for record in read_metrics(out) if "val_loss" in record]
    assert losses[-1] < np.log(320) - 1
    new_process()
    assert "give the same name with --model.factory" in refusal(capsys, "eval", out)
    assert "`generate` cannot" in refusal(capsys, "generate", out)
    assert "`export` cannot" in refusal(capsys, "export", out, "--out", tmp_path / "export")
    run("eval", out, "--model.factory", RECURRENT, "--sequences", 8, "--json")
    assert json.loads(capsys.readouterr().out)["loss"] == pytest.approx(losses[-1], abs=1e-4)


@pytest.mark.slow
def test_a_peer_trains_a_factorys_model_only_if_it_names_it(tmp_path, capsys, new_process):
    store, key = tmp_path / "store", ("--key", tmp_path / "key.pem")
    alone = "--slots", 1, "--quorum", 1
    run("swarm", "init", store, *TINY, "--steps", 6, "--data.batch-size", 8, *alone, *key)
    new_process()
    join = "swarm", "join", store, *key, "--out", tmp_path / "peer"
    for command in (join, ("eval", store)):
        assert "give the same name with --model.factory" in refusal(capsys, *command)
    run(*join, "--model.factory", RECURRENT)
    first, last = (record["train_loss"] for record in read_metrics(tmp_path / "peer"))
    assert last < first


@pytest.mark.slow
def test_the_batch_norm_example_learns_and_resumes_to_the_same_bits(tmp_path):
    example = runpy.run_path(str(ROOT / "examples" / "nnx_batch_norm.py"))
    whole = example["train"](tmp_path / "whole")
    assert example["evaluate"](whole) < 0.1
    assert all((x == x[:1]).all() for x in jax.tree.leaves(whole["statistics"]))
    example["train"](tmp_path / "parts", 15)
    chex.assert_trees_all_equal(example["train"](tmp_path / "parts"), whole)
