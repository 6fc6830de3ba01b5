import dataclasses
import json
import types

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
from sparseloco_jax.models.families import FAMILIES
from tests.models.weights import random_params, small

CONFIG = ModelConfig(vocab_size=256, width=32, layers=2, heads=4, kv_heads=2, head_dim=8, ffn=48)
PARAMS = random_params(CONFIG)
EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"


@pytest.fixture
def saved(tmp_path):
    save_pretrained(tmp_path / "model", CONFIG, PARAMS)
    return tmp_path / "model"


def configure(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def restore(folder, change):
    path = folder / "model.safetensors"
    save_file(change(load_file(path)), path)


def loaded(folder):
    return jax.device_get(load_pretrained(folder, pretrained_config(folder)))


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
        ({"rope_scaling": {"type": "dynamic", "factor": 4}}, "dynamic"),
        ({"rope_scaling": {"type": "yarn", "factor": 4, "truncate": False}}, "truncate"),
        ({"rope_scaling": {"type": "yarn", "factor": 10**400}}, "rope_factor"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"rope_scaling": {"type": "linear"}}, "factor"),
        ({"quantization_config": {"bits": 4}}, "quantization_config"),
        ({"hidden_size": "wide"}, "width"),
        ({"num_hidden_layers": 10**9}, "num_hidden_layers"),
        ({"rope_theta": 10**400}, "rope_theta"),
        ({"rope_scaling": {"rope_type": ["linear"]}}, "linear"),
        ({"rope_parameters": {"partial_rotary_factor": 0.5}}, "partial_rotary_factor"),
        ({"rope_parameters": {"full_attention": {"rope_theta": 5}}}, "each type of layer"),
        ({"is_causal": False}, "is_causal"),
        ({"eos_token_id": "</s>"}, "eos_token_id"),
        ({"model_type": "mistral", "layer_types": ["full_attention"] * 2}, "layer_types"),
        ({"model_type": "qwen3", "layer_types": ["full_attention"]}, "each of 2 layers"),
        ({"model_type": "qwen3", "layer_types": ["sliding_attention"] * 2}, "no sliding_window"),
        ({"model_type": "qwen3_moe", "mlp_only_layers": [0]}, "mlp_only_layers"),
        ({"model_type": "gemma3_text", "final_logit_softcapping": 30.0}, "softcapping"),
        ({"model_type": "qwen3_5_text"}, "at least one"),
        ({"model_type": "qwen3_5_text", "layer_types": ["full_attention", "x"]}, "every n-th"),
        ({"model_type": "qwen3_5_moe", "architectures": None}, "qwen3_5_moe"),
        ({"model_type": "olmo3", "rope_parameters": {"rope_type": "yarn"}}, "which layers"),
        (
            {"model_type": "olmo3", "rope_parameters": {"full_attention": {"rope_theta": 5}}},
            "theta",
        ),
    ],
)
def test_an_unsupported_architecture_is_refused_by_name(saved, change, named):
    configure(saved, **change)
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


@pytest.mark.parametrize("family", sorted(FAMILIES.keys() - {"llama"}))
def test_each_family_comes_back_from_its_export_in_shards(tmp_path, family):
    config = small(family, context=64)
    save_pretrained(tmp_path, config, params := random_params(config))
    assert pretrained_config(tmp_path) == config
    mesh = Mesh(jax.devices()[:4], ("fsdp",))
    shardings = jax.tree.map(lambda spec: NamedSharding(mesh, spec), param_specs(config, 4))
    chex.assert_trees_all_equal(
        jax.device_get(load_pretrained(tmp_path, config, shardings)), params
    )


def test_a_mistral_has_its_window_unless_it_says_otherwise_and_is_then_a_llama(saved):
    configure(saved, model_type="mistral")
    assert pretrained_config(saved).sliding_window == 4096
    configure(saved, sliding_window=None)
    assert pretrained_config(saved) == CONFIG


@pytest.mark.parametrize("names", [[EMBEDDING], [HEAD], [EMBEDDING, HEAD]])
def test_tied_weights_load_under_either_name(saved, names):
    restore(
        saved,
        lambda stored: (
            {name: x for name, x in stored.items() if name not in (EMBEDDING, HEAD)}
            | dict.fromkeys(names, PARAMS["embedding"])
        ),
    )
    if len(names) == 1:
        with pytest.raises(UserError, match='"tie_word_embeddings": true'):
            loaded(saved)
    configure(saved, tie_word_embeddings=True)
    chex.assert_trees_all_equal(loaded(saved), {k: v for k, v in PARAMS.items() if k != "head"})


def test_a_tied_head_that_differs_in_its_last_entry_is_refused_with_advice_that_works(tmp_path):
    config = dataclasses.replace(CONFIG, vocab_size=5000)
    params = random_params(config)
    params["head"] = params["embedding"].T.copy()
    params["head"][-1, -1] += 1
    save_pretrained(tmp_path, config, params)
    configure(tmp_path, tie_word_embeddings=True)
    with pytest.raises(UserError, match='"tie_word_embeddings": false'):
        loaded(tmp_path)
    configure(tmp_path, tie_word_embeddings=False)
    chex.assert_trees_all_equal(loaded(tmp_path), params)


def test_a_model_saved_without_its_prefix_or_under_a_name_of_its_own_loads(saved):
    restore(saved, lambda stored: {name.removeprefix("model."): x for name, x in stored.items()})
    (saved / "model.safetensors").rename(saved / "tuned.safetensors")
    save_file({EMBEDDING: PARAMS["embedding"]}, saved / "model.safetensors")
    configure(saved, transformers_weights="tuned.safetensors")
    chex.assert_trees_all_equal(loaded(saved), PARAMS)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("adapter_config.json", "{}", "merge_and_unload"),
        ("config.json", "[" * 100_000, "as JSON"),
        ("generation_config.json", '{"eos_token_id": [1, null]}', "generation_config.json: eos"),
        ("model.safetensors.index.json", '{"weight_map": []}', "no weight_map"),
        ("model.safetensors.index.json", '{"weight_map": {"a": "../b"}}', "lacks '../b'"),
        ("model.safetensors.index.json", '{"weight_map": {"a": "a", "b": "b"}}', "two different"),
    ],
    ids=lambda text: text[:20],
)
def test_a_folder_that_would_be_misread_is_refused(saved, name, content, message):
    (saved / "model.safetensors").rename(saved / "a")
    save_file({"model.norm.weight": np.ones(32, np.float32)}, saved / "b")
    (saved / name).write_text(content)
    with pytest.raises(UserError, match=message):
        loaded(saved)


def test_stop_tokens_come_from_the_generation_config_or_else_from_the_models(saved):
    configure(saved, eos_token_id=[2, 3])
    for content, stops in [(None, [2, 3]), ('{"top_k": 5}', [2, 3]), ('{"eos_token_id": 4}', 4)]:
        if content:
            (saved / "generation_config.json").write_text(content)
        assert pretrained_config(saved).generation_settings["eos_token_id"] == stops


def test_a_model_is_found_on_a_mirror_with_nothing_in_the_cache(tmp_path, monkeypatch):
    import huggingface_hub as hub

    save_pretrained(tmp_path, config := small("llama"), random_params(config))
    cache, bare = {}, OSError()
    bare.response = types.SimpleNamespace(status_code=404)

    def download(model, name):
        if not (tmp_path / name).exists():
            raise hub.errors.LocalEntryNotFoundError(name) from bare
        return cache.setdefault(name, str(tmp_path / name))

    monkeypatch.setattr(hub, "hf_hub_download", download)
    monkeypatch.setattr(hub, "try_to_load_from_cache", lambda model, name: cache.get(name))
    assert pretrained_config("someone/model").ffn == config.ffn
