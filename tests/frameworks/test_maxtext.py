"""MaxText's own trainer, checkpoints and export, with two replicas of two devices each."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import orbax.checkpoint as ocp
import pytest
import safetensors.numpy

CONFIG = Path(__file__).parents[2] / "examples/maxtext_tiny.yml"
# A user's own script, which also reports what its compiled step sends.
SCRIPT = """
import json
from unittest import mock
import jax, optax
from absl import app
from maxtext.trainers.pre_train import train
import sparseloco_jax as sl
from sparseloco_jax.frameworks.maxtext import sparseloco

def reporting(step, arguments, *rest, compile=train.aot_compile_step, **named):
    compiled, weights = compile(step, arguments, *rest, **named), arguments[0].params
    mesh = jax.tree.leaves(weights)[0].sharding.mesh
    coded = optax.chain(sl.chunked_top_k(), sl.quantize())
    shapes = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), weights)
    payloads = jax.eval_shape(lambda w: coded.update(w, coded.init(w))[0], shapes)
    sent = [sl.link_bytes(compiled, mesh, "diloco", sync=sync) for sync in (True, False)]
    print("SENT", json.dumps([*sent, sl.payload_bytes(payloads)]), flush=True)
    return compiled

with sparseloco(), mock.patch.object(train, "aot_compile_step", reporting):
    app.run(train.main)
"""


def python(*words):
    env = os.environ | {"JAX_NUM_CPU_DEVICES": "4"}
    result = subprocess.run([sys.executable, *words], env=env, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-5000:]
    return result.stdout + result.stderr


def train(program, folder, name, *more):
    """Nine steps, with a sync after every third. It saves after every other one."""
    words = ["steps=9", "diloco_sync_period=3", "checkpoint_period=2", "async_checkpointing=false"]
    words += more
    return python(*program, CONFIG, f"run_name={name}", f"base_output_directory={folder}", *words)


def saved(folder, name, step):
    path, reader = folder / name / f"checkpoints/{step}/items", ocp.PyTreeCheckpointer()
    tree = reader.metadata(path).item_metadata.tree
    plain = jax.tree.map(lambda _: ocp.RestoreArgs(restore_type=np.ndarray), tree)
    return reader.restore(path, restore_args=plain)


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    folder = tmp_path_factory.mktemp("maxtext")
    return folder, train(["-c", SCRIPT], folder, "whole")


def test_only_payloads_and_scalars_cross_between_replicas(whole):
    sync, between, payloads = json.loads(whole[1].split("SENT")[1].splitlines()[0])
    print("BYTES", sync, between, payloads)
    assert between <= 256
    assert sync == pytest.approx(payloads, rel=0.05)


def test_a_checkpoint_within_a_round_offers_the_anchor_as_its_parameters(whole):
    first, state = saved(whole[0], "whole", 0), saved(whole[0], "whole", 4)
    inner = state["inner_state"]
    trees = state["params"], first["params"], inner["opt_state"]["anchor"], inner["params"]
    for offered, start, anchors, weights in zip(*map(jax.tree.leaves, trees), strict=True):
        assert (anchors == offered[None]).all()
        assert (offered != start).any()
        assert (weights[0] != weights[1]).any()


def test_a_run_resumes_within_a_round_to_the_same_bits(whole):
    folder = whole[0]
    shutil.copytree(folder / "whole/checkpoints/4", folder / "resumed/checkpoints/4")
    log = train(["-m", "sparseloco_jax.frameworks.maxtext"], folder, "resumed")
    assert "completed step: 5" in log
    assert "completed step: 4" not in log
    ends = (saved(folder, name, 6) for name in ("whole", "resumed"))
    jax.tree.map(np.testing.assert_array_equal, *ends)


def test_a_sync_keeps_the_weights_that_were_loaded(whole):
    folder, module = whole[0], ["-m", "sparseloco_jax.frameworks.maxtext"]
    source = f"load_parameters_path={folder}/whole/checkpoints/8/items"
    train(module, folder, "tuned", source, "learning_rate=0")
    loaded, ended = (saved(folder, name, 8)["params"] for name in ("whole", "tuned"))
    jax.tree.map(np.testing.assert_array_equal, ended, loaded)


def test_maxtext_exports_the_anchor(whole):
    import maxtext

    folder = whole[0]
    tokenizer = Path(maxtext.__file__).parent / "assets/tokenizers/qwen3-tokenizer"
    words = (
        "model_name=qwen3-0.6b override_model_config=true vocab_size=256 base_emb_dim=128 "
        "base_mlp_dim=256 base_num_decoder_layers=2 base_num_query_heads=2 base_num_kv_heads=2 "
        f"head_dim=64 --override_model_architecture --hf_model_path={tokenizer} "
        f"enable_diloco=false ici_diloco_parallelism=1 base_output_directory={folder}/out "
        f"load_parameters_path={folder}/whole/checkpoints/4/items"
    ).split()
    python("-m", "maxtext.checkpoint_conversion.to_huggingface", CONFIG, *words)
    export = safetensors.numpy.load_file(folder / "out/model.safetensors")
    anchor = saved(folder, "whole", 4)["inner_state"]["opt_state"]["anchor"]
    down = anchor["decoder"]["layers"]["mlp"]["wo"]["kernel"][0, :, 1]
    np.testing.assert_array_equal(export["model.layers.1.mlp.down_proj.weight"], down.T)
    embedding = anchor["token_embedder"]["embedding"][0]
    np.testing.assert_array_equal(export["model.embed_tokens.weight"], embedding)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("enable_diloco=false", "Pass enable_diloco=true"),
        ("steps=100", "a multiple of diloco_sync_period"),
        ("diloco_outer_lr=0.7", "Pass outer_learning_rate"),
        ("enable_streaming_diloco=true num_diloco_fragments=3", "Pass fragments"),
    ],
)
def test_a_setting_that_would_be_ignored_is_refused(tmp_path, words, message):
    from sparseloco_jax.frameworks import maxtext as adapter

    own = adapter.optimizers.get_optimizer
    words = f"train {CONFIG} run_name=run base_output_directory={tmp_path} {words}".split()
    config = adapter.train.pyconfig.initialize(words)
    with adapter.sparseloco(), pytest.raises(ValueError, match=message):
        adapter.train.train_utils.create_training_optimizer(config, None)
    assert adapter.optimizers.get_optimizer is own
