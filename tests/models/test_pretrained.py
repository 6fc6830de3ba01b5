import dataclasses
import json

import chex
import jax
import numpy as np
import pytest
from jax.sharding import Mesh, NamedSharding
from safetensors.numpy import load_file, save_file

from sparseloco_jax.errors import UserError
from sparseloco_jax.models import (
    ModelConfig,
    load_pretrained,
    param_specs,
    pretrained_config,
    save_pretrained,
)
from tests.models.weights import random_params

CONFIG = ModelConfig(vocab_size=256, width=32, layers=2, heads=4, kv_heads=2, head_dim=8, ffn=48)
PARAMS = random_params(CONFIG)


@pytest.fixture
def saved(tmp_path):
    save_pretrained(tmp_path / "model", CONFIG, PARAMS)
    return tmp_path / "model"


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_many_files_load_straight_into_shards(tmp_path, dtype):
    save_pretrained(tmp_path, CONFIG, PARAMS, dtype=dtype, file_bytes=20_000)
    assert len(list(tmp_path.glob("*.safetensors"))) > 2
    assert pretrained_config(tmp_path) == CONFIG
    mesh = Mesh(np.reshape(jax.devices(), (2, 4)), ("replica", "fsdp"))
    shardings = jax.tree.map(lambda spec: NamedSharding(mesh, spec), param_specs(CONFIG, 4))
    params = load_pretrained(tmp_path, CONFIG, shardings)
    assert params["head"].addressable_shards[0].data.shape == (32, 64)
    rounded = jax.tree.map(lambda x: x.astype(dtype).astype(np.float32), PARAMS)
    chex.assert_trees_all_equal(jax.device_get(params), rounded)


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"model_type": "gpt2", "architectures": ["GPT2LMHeadModel"]}, "GPT2LMHeadModel"),
        ({"model_type": "llama", "sliding_window": 8}, "sliding_window"),
        ({"attention_bias": True}, "attention_bias"),
        ({"hidden_act": "gelu"}, "gelu"),
        ({"rope_scaling": {"type": "yarn", "factor": 4}}, "yarn"),
        ({"rope_scaling": {"type": "linear"}}, "factor"),
        ({"quantization_config": {"bits": 4}}, "quantization_config"),
        ({"hidden_size": "wide"}, "width"),
    ],
)
def test_an_unsupported_architecture_is_refused_by_name(saved, change, named):
    path = saved / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | change))
    with pytest.raises(UserError, match=named):
        pretrained_config(saved)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_saved_on_windows_is_the_same(saved, encoding):
    path = saved / "config.json"
    path.write_text(path.read_text(), encoding=encoding, newline="\r\n")
    assert pretrained_config(saved) == CONFIG


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"layers": 3}, "lacks the tensor model.layers.2"),
        ({"layers": 1}, "no place"),
        ({"tie_embeddings": True}, "lm_head"),
        ({"ffn": 64}, r"has shape \[32, 48\]"),
    ],
)
def test_weights_that_do_not_fit_the_settings_are_refused(saved, change, message):
    with pytest.raises(UserError, match=message):
        load_pretrained(saved, dataclasses.replace(CONFIG, **change))


def test_damaged_weights_are_refused(saved):
    path = saved / "model.safetensors"
    save_file(load_file(path) | {"model.norm.weight": np.full(32, np.nan, np.float32)}, path)
    with pytest.raises(UserError, match="not finite"):
        load_pretrained(saved, CONFIG)
    path.write_bytes(path.read_bytes()[:-100])
    with pytest.raises(UserError, match="Cannot read"):
        load_pretrained(saved, CONFIG)
    path.rename(saved / "pytorch_model.bin")
    with pytest.raises(UserError, match="Pickled"):
        load_pretrained(saved, CONFIG)


def test_an_export_replaces_nothing(saved):
    before = (saved / "model.safetensors").read_bytes()
    with pytest.raises(UserError, match="already exists"):
        save_pretrained(saved, CONFIG, random_params(CONFIG, seed=1))
    assert (saved / "model.safetensors").read_bytes() == before
