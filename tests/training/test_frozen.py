"""Runs and swarms that train an adapter, or only some of their weights."""

import json
import shutil

import chex
import jax
import numpy as np
import pytest
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from sparseloco_jax import cli, models
from sparseloco_jax.cli.saved import load_saved
from sparseloco_jax.cli.settings import parse_config
from sparseloco_jax.data import load_tokenizer
from sparseloco_jax.errors import UserError
from sparseloco_jax.training import origin
from sparseloco_jax.training.batches import batch_layout
from sparseloco_jax.training.config import Config
from sparseloco_jax.training.engine import Engine
from sparseloco_jax.training.mesh import build_mesh
from sparseloco_jax.training.storage import blocks, folder, frozen
from sparseloco_jax.training.weights import with_frozen
from tests.models.weights import random_params
from tests.training import tiny

pytestmark = pytest.mark.xdist_group("frozen")

MODEL = models.ModelConfig(width=64, layers=2, heads=2, kv_heads=1, ffn=64, context=16)
PARAMS = random_params(MODEL)
LORA = "--lora.rank 4 --lora.targets value up --freeze blocks.0.up --inner.learning-rate 0.01"
# Two replicas to each pair of devices.
LORA_RUN = f"{LORA} --replicas 8 --mesh.fsdp 2 --fragments 2 --inner.optimizer muon".split()


def run(*words):
    cli.main([*map(str, words)])


def refusal(capsys, *words):
    with pytest.raises(SystemExit, match="2"):
        run(*words)
    return capsys.readouterr().err


def pretrained(place):
    models.save_pretrained(place, MODEL, PARAMS, other_files=load_tokenizer("bytes").files())
    return place


def whole(place):
    return jax.device_get(load_saved(str(place)).params)


def changed(params):
    """The weights that differ from the pretrained ones, by the names that patterns match."""
    found = {n for n in PARAMS.keys() - {"blocks"} if (params[n] != PARAMS[n]).any()}
    for name, stack in params["blocks"].items():
        found |= {f"{i}.{name}" for i in (0, 1) if (stack[i] != PARAMS["blocks"][name][i]).any()}
    return found


def test_stored_weights_are_read_in_any_sharding_and_bfloat16_takes_half(monkeypatch):
    monkeypatch.setattr(blocks, "BLOCK_BYTES", 80)
    mesh, files = Mesh(np.reshape(jax.devices(), (2, 4)), ("a", "b")), {}
    fine = np.float32(np.random.default_rng(0).normal(size=(3, 8, 12)))
    tree = {"fine": fine, "coarse": np.float32(fine.astype("bfloat16")), "one": np.float32(0.1)}

    def placed(*spec):
        return jax.tree.map(lambda x: NamedSharding(mesh, P(*spec[: x.ndim])), tree)

    hash = frozen.write(jax.device_put(tree, placed(None, "a")), files.__setitem__)
    sizes = [len(data) for name, data in files.items() if name != hash]
    assert (sum(sizes), max(sizes)) == (6 * fine.size + 4, 4 * 3 * 2 * 3)
    wanted = jax.tree.map(
        lambda x, s: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=s),
        tree,
        placed(None, "b", "a"),
    )
    chex.assert_trees_all_equal(jax.device_get(frozen.read(hash, wanted, files.get)), tree)

    index = json.loads(files[hash])
    first, *rest = index["fine"]["blocks"]
    for listed in rest, [[first[0], "../run.json"], *rest]:
        files[hash] = json.dumps(index | {"fine": index["fine"] | {"blocks": listed}}).encode()
        with pytest.raises(UserError, match="not those of this model"):
            frozen.read(hash, wanted, files.__getitem__)


def test_an_adapter_has_ten_times_the_rate_of_full_tuning_unless_one_is_given(tmp_path):
    (tmp_path / "lora.toml").write_text("[lora]\nrank = 8")

    def rate(*flags):
        return parse_config([*flags, "--init", "model"], "train").inner.learning_rate

    assert rate("--lora.rank", "8") == rate(str(tmp_path / "lora.toml")) == 5e-4
    assert rate("--freeze", "head") == rate(str(tmp_path / "lora.toml"), "--lora.rank=0") == 5e-5
    assert rate("--lora.rank=8", "--inner.learning-rate", "1e-3") == 1e-3
    with pytest.raises(UserError, match=r"--lora\.alpha cannot be honoured"):
        origin.resolved(parse_config(["--lora.alpha", "8"], "train"))


def test_plan_counts_frozen_weights_once_and_sends_none(capsys):
    run("plan", tiny.SETTINGS, "--lora.rank", 4, "--devices", 2, "--json")
    found = json.loads(capsys.readouterr().out)
    factors = 4 * (5 * (64 + 64) + 2 * (64 + 32))
    assert found["trained_weights"] == factors
    assert found["methods"]["diloco"]["bytes_per_round"] == 4 * factors
    # Anchor, error, weights, two moments and a gradient, and a few counters.
    state = found["methods"]["sparseloco"]["state_bytes_per_device"]
    assert state == pytest.approx(4 * found["weights"] + 6 * 4 * factors, abs=32)


def test_a_run_that_has_stored_only_its_frozen_weights_gives_way_to_another(tmp_path):
    (tmp_path / "checkpoints").mkdir()
    config = Config(out=str(tmp_path))
    (tmp_path / folder.RUN).write_text(json.dumps(folder.identity(config, "", {})))
    frozen.FrozenFiles(config).put(frozen.sha256(b"weights"), b"weights")
    assert folder.started_run(config.out) is None


@pytest.fixture(scope="module")
def adapted(tmp_path_factory):
    """A run whose model is gone."""
    place = tmp_path_factory.mktemp("adapted")
    tiny.train(place / "run", "--init", pretrained(place / "base"), *LORA_RUN, "--steps", 12)
    shutil.rmtree(place / "base")
    return place / "run"


@pytest.mark.slow
def test_only_the_adapter_is_in_a_checkpoint_and_only_its_matrices_change(adapted, capsys):
    arrays, _ = tiny.saved(adapted)
    assert all(x.shape[-2:] in ((64, 4), (4, 64), (4, 32)) for x in arrays.values() if x.ndim > 2)
    assert {"anchor-value-a", "anchor-up-b"} < arrays.keys()
    assert max(x.size for x in arrays.values()) == 8 * 2 * 64 * 4
    assert changed(whole(adapted)) == {"0.value", "1.value", "1.up"}
    # The trainer's loss is that of the factors, and this one is that of the merged weights.
    run("eval", adapted, "--sequences", 8, "--json")
    loss, records = json.loads(capsys.readouterr().out)["loss"], tiny.metrics(adapted)
    assert loss == pytest.approx(records[-1]["val_loss"], rel=1e-5)
    assert records[-1]["train_loss"] < records[0]["train_loss"] - 0.1


@pytest.mark.slow
def test_a_branch_and_its_resumption_need_nothing_but_their_own_folder(adapted, tmp_path, capsys):
    parent, out = shutil.copytree(adapted, tmp_path / "parent"), tmp_path / "branch"
    branch = "train", "--branch", parent, "--branch-round", 2, "--out", out
    assert "lora.rank is 4 there" in refusal(capsys, *branch, "--lora.rank", 2)
    run(*branch, "--checkpoint.every", 1)
    for gone in parent, out / "checkpoints/4":
        shutil.rmtree(gone)
    run(*branch)
    tiny.assert_same_bits(out, adapted)

    largest = max((out / "checkpoints/frozen").iterdir(), key=lambda path: path.stat().st_size)
    largest.write_bytes(largest.read_bytes()[::-1])
    assert f"{largest}, with frozen weights, is missing or altered" in refusal(capsys, *branch)


@pytest.mark.slow
def test_frozen_weights_are_sharded_arguments_of_the_steps(adapted):
    config = folder.read_config(adapted)
    engine = with_frozen(Engine(config, mesh := build_mesh(config)))
    assert engine.frozen["blocks"]["gate"].addressable_data(0).size == 2 * 64 * 64 // 2
    lowered = engine.lowered(batch_layout(config, mesh, 3))["compute"]
    arguments = [x.shape for x in jax.tree.leaves(lowered.args_info)]
    assert (256, 64) in arguments
    assert not [x for x in lowered.as_text().split("\n") if "constant" in x and "x64xf32" in x]


@pytest.mark.slow
def test_frozen_layers_keep_their_bits_under_weight_decay_after_an_adapter(adapted, tmp_path):
    flags = "--init", adapted, "--freeze", "embedding", "blocks.0", "--method", "ddp"
    tiny.train(tmp_path, *flags, "--replicas", 8, "--steps", 2)
    before, after = whole(adapted), whole(tmp_path)
    np.testing.assert_array_equal(after["embedding"], PARAMS["embedding"])
    for name, stack in after["blocks"].items():
        np.testing.assert_allclose(stack[0], before["blocks"][name][0], atol=1e-7)
        assert 1e-6 < np.abs(stack[1] - before["blocks"][name][1]).max() < 1e-3
    arrays, _ = tiny.saved(tmp_path)
    assert not [name for name in arrays if "embedding" in name]
    assert {x.shape for name, x in arrays.items() if name.endswith("blocks.up")} == {(1, 64, 64)}


@pytest.mark.slow
def test_a_peer_gets_the_frozen_weights_from_the_store_or_refuses(tmp_path, capsys):
    store, key = tmp_path / "store", ("--key", tmp_path / "key.pem")
    founding = "swarm", "init", store, tiny.SETTINGS, *LORA.split(), "--data.path", tiny.TEXT, *key
    founding += "--quorum", 1, "--slots", 1, "--steps", 3, "--data.batch-size", 8
    founding += "--method", "diloco"
    assert "lora.rank needs --init" in refusal(capsys, *founding)
    run(*founding, "--init", pretrained(tmp_path / "base"))
    shutil.rmtree(tmp_path / "base")
    assert not [path for path, x in tiny.snapshot(store).items() if bytes(tmp_path) in x]

    join = "swarm", "join", store, "--out", tmp_path / "peer", "--log.sample-tokens", 0, *key
    box = store / "files" / frozen.sha256(PARAMS["final_norm"][:8].tobytes())  # Of 8 devices.
    good = box.read_bytes()
    box.write_bytes(good[::-1])
    assert f"files/{box.name}" in refusal(capsys, *join)
    assert f"files/{box.name}" in refusal(capsys, "swarm", "verify", store)
    box.write_bytes(good)
    run("swarm", "amend", store, "--steps", 6, *key)
    run(*join)

    params = whole(store)
    assert changed(params) == {"0.value", "1.value", "1.up"}
    chex.assert_trees_all_close(params, whole(tmp_path / "peer"), atol=1e-7)
    snapshots = sum(map(len, tiny.snapshot(store / "snapshots/0").values()))
    assert snapshots < 4 * PARAMS["embedding"].size / 4
    run("export", store, "--out", tmp_path / "merged")
    chex.assert_trees_all_close(params, whole(tmp_path / "merged"), atol=1e-7)


@pytest.mark.slow
@pytest.mark.parity
def test_peft_computes_our_logits_with_the_exported_adapter(adapted, tmp_path, capsys):
    import peft
    import torch
    import transformers

    run("export", adapted, "--out", tmp_path / "adapter", "--adapter")
    base = transformers.AutoModelForCausalLM.from_pretrained(pretrained(tmp_path / "base"))
    tokens = np.random.default_rng(0).integers(0, 256, (2, 16))
    with torch.no_grad():
        before = base(torch.tensor(tokens)).logits.numpy()
        theirs = peft.PeftModel.from_pretrained(base, tmp_path / "adapter")
        after = theirs(torch.tensor(tokens)).logits.numpy()
    ours = jax.jit(lambda params: models.Decoder(MODEL, params)(tokens))(whole(adapted))
    assert np.abs(ours - after).max() < 1e-4 < 0.1 < np.abs(ours - before).max()
    words = "export", tmp_path / "base", "--out", tmp_path / "none", "--adapter"
    assert "has no --adapter" in refusal(capsys, *words)
