"""Each family against the one in `transformers`, in float32."""

import copy
import dataclasses
import json

import chex
import jax
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from sparseloco_jax.data import load_tokenizer
from sparseloco_jax.models import (
    Batch,
    Decoder,
    build,
    generate,
    load_pretrained,
    pretrained_config,
    save_pretrained,
)
from sparseloco_jax.models.config import LoraConfig
from sparseloco_jax.models.hugging_face.adapter import save_adapter
from sparseloco_jax.models.hugging_face.source import reads_images, source_files
from sparseloco_jax.models.trainable import trainable
from tests.models.weights import random_params, small

pytestmark = pytest.mark.parity

# No token is 0, which Gemma pads with: transformers gives that row of the embedding no gradient.
TOKENS = np.random.default_rng(0).integers(1, 256, (2, 49))
LONGER = np.random.default_rng(0).integers(1, 256, (2, 141))  # Three chunks of the delta rule.
SIZES = {"vocab_size": 256, "hidden_size": 32, "intermediate_size": 48, "head_dim": 8}
SIZES |= {"num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 2}
LLAMA3 = {
    "rope_type": "llama3",
    "rope_theta": 500.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 32,
}
WINDOW = {"use_sliding_window": True, "sliding_window": 7}
EXPERTS = {"num_experts": 8, "num_experts_per_tok": 3, "moe_intermediate_size": 16}
GEMMA = {"sliding_window": 7, "sliding_window_pattern": 2, "query_pre_attn_scalar": 5}
GEMMA |= {"rope_scaling": {"rope_type": "linear", "factor": 8.0}, "num_hidden_layers": 5}
YARN = {"rope_type": "yarn", "factor": 8.0, "original_max_position_embeddings": 2048}
OLMO = {"sliding_window": 7, "num_hidden_layers": 5, "pad_token_id": 0, "eos_token_id": 0}
OLMO |= {"rope_scaling": YARN | {"attention_factor": 1.3, "beta_fast": 16.0, "beta_slow": 0.1}}
QWEN3_5 = {"linear_num_key_heads": 2, "linear_num_value_heads": 4, "head_dim": 16}
QWEN3_5 |= {"linear_key_head_dim": 8, "linear_value_head_dim": 6}
QWEN3_5 |= {"num_hidden_layers": 7, "full_attention_interval": 3}
QWEN3_5 |= {"rms_norm_eps": 0.01}  # For the reason given in `small`.


def tokens_for(config):
    return LONGER if config.family == "qwen3_5" else TOKENS


def randomized(config, kind=None):
    import torch
    import transformers

    torch.manual_seed(0)
    theirs = (kind or transformers.AutoModelForCausalLM).from_config(config).eval()
    for name, weight in theirs.named_parameters():
        adds_one = config.model_type.startswith(("gemma", "qwen3_5")) and "linear" not in name
        mean = -3.0 if "dt_bias" in name else float("norm" in name and not adds_one)
        torch.nn.init.normal_(weight, mean=mean, std=0.2)
    return theirs


def check_logits(config, params, theirs, documents=None, **inputs):
    import torch

    tokens = tokens_for(config)[:, :-1]
    ours = jax.jit(lambda p: Decoder(config, p)(tokens, documents))(params)
    with torch.no_grad():
        logits = theirs(torch.tensor(tokens), use_cache=False, **inputs).logits.numpy()
    assert logits.std() > 0.5
    print(f"{config.family}: largest difference in logits {np.abs(ours - logits).max():.1e}")
    assert np.abs(ours - logits).max() < 1e-4


def check_adapter(config, params, theirs, lora, folder):
    import peft

    model, rng = trainable(config, lora, ()), np.random.default_rng(0)
    factors = jax.tree.map(lambda x: np.float32(rng.normal(0, 0.05, x.shape)), model.shapes)
    save_adapter(folder, config, lora, model.layers, factors, "float32", {})
    merged = jax.jit(model.merged)(factors, params)
    check_logits(config, merged, peft.PeftModel.from_pretrained(theirs, folder))
    return model, factors, merged


def check_gradients(config, params, theirs, folder):
    """Their gradients take the place of their weights, and are then read as weights are."""
    import torch

    tokens = torch.tensor(tokens_for(config))
    routed = {"output_router_logits": True} if config.experts else {}
    out = theirs(tokens[:, :-1], use_cache=False, **routed)
    loss = torch.nn.functional.cross_entropy(out.logits.transpose(1, 2), tokens[:, 1:])
    loss = loss + (theirs.config.router_aux_loss_coef * out.aux_loss if routed else 0)
    loss.backward()
    for weight in theirs.parameters():
        weight.data = weight.grad
    theirs.save_pretrained(folder)
    expected = load_pretrained(folder, config)

    both = jax.jit(jax.value_and_grad(build(config).loss, has_aux=True))
    (value, _), grads = both(params, Batch(tokens_for(config)))
    assert value == pytest.approx(loss.item(), abs=1e-5)
    gaps = jax.tree.map(lambda a, b: np.abs(a - b).max() / np.abs(b).max(), grads, expected)
    print(f"{config.family}: largest relative gap in gradients {max(jax.tree.leaves(gaps)):.1e}")
    assert all(gap < 1e-4 for gap in jax.tree.leaves(gaps))


@pytest.mark.parametrize(
    ("model_type", "settings"),
    [
        ("llama", {"rope_parameters": LLAMA3}),
        ("llama", {"tie_word_embeddings": True, "head_dim": 16, "num_key_value_heads": 4}),
        ("mistral", {"sliding_window": 7, "rope_scaling": {"type": "linear", "factor": 4.0}}),
        ("qwen2", WINDOW | {"max_window_layers": 1, "rope_scaling": YARN}),
        ("qwen3", {"head_dim": 12, "sliding_window": 7}),
        ("qwen3_moe", EXPERTS | WINDOW | {"router_aux_loss_coef": 0.5}),
        ("gemma3_text", GEMMA),
        ("qwen3_5_text", QWEN3_5),
        ("olmo3", OLMO),
    ],
)
def test_import_gives_their_logits_and_gradients(tmp_path, model_type, settings):
    import transformers

    theirs = randomized(
        transformers.AutoConfig.for_model(model_type, **copy.deepcopy(SIZES | settings))
    )
    theirs.save_pretrained(tmp_path / "model", max_shard_size="40KB")
    assert (tmp_path / "model" / "model.safetensors.index.json").exists()
    config = pretrained_config(tmp_path / "model")
    params = load_pretrained(tmp_path / "model", config)
    check_logits(config, params, theirs)
    check_gradients(config, params, theirs, tmp_path / "gradients")
    # With the source's other settings, an export is still the same network.
    save_pretrained(tmp_path / "out", config, params, other_files=source_files(tmp_path / "model"))
    theirs = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out")
    check_logits(config, params, theirs)
    if config.experts:
        check_adapter(config, params, theirs, LoraConfig(rank=3), tmp_path / "adapter")


@pytest.mark.parametrize("original_format", [True, False])
def test_a_gemma_that_also_reads_images_gives_its_text_model(tmp_path, original_format):
    import transformers

    vision = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1}
    vision |= {"num_attention_heads": 1, "image_size": 28, "patch_size": 14}
    text = {**SIZES, **GEMMA, "num_hidden_layers": 2}
    theirs = randomized(
        transformers.Gemma3Config(
            text_config=dict(text), vision_config=vision, mm_tokens_per_image=4
        )
    )
    theirs.save_pretrained(tmp_path, save_original_format=original_format)
    # As published: in the older spelling, and without the settings that have their defaults.
    stored = {"model_type": "gemma3", "text_config": text}
    (tmp_path / "config.json").write_text(json.dumps(stored))
    config = pretrained_config(tmp_path)
    check_logits(config, params := load_pretrained(tmp_path, config), theirs)
    if original_format:
        lora = LoraConfig(rank=2, base_reads_images=reads_images(tmp_path))
        check_adapter(config, params, theirs, lora, tmp_path / "adapter")


def test_a_qwen3_5_as_published_gives_its_text_model_and_takes_an_adapter(tmp_path):
    import transformers

    vision = {"depth": 1, "hidden_size": 8, "intermediate_size": 8, "num_heads": 1}
    vision |= {"out_hidden_size": 32, "patch_size": 2, "num_position_embeddings": 4}
    rope = {"rope_type": "default", "rope_theta": 10**7, "partial_rotary_factor": 0.5}
    text = SIZES | QWEN3_5 | {"num_hidden_layers": 3, "tie_word_embeddings": True}
    text |= {"rope_parameters": rope | {"mrope_interleaved": True, "mrope_section": [2, 1, 1]}}
    text |= {"attn_output_gate": True, "mlp_only_layers": [], "mtp_num_hidden_layers": 1}
    stored = {"text_config": text, "vision_config": vision, "tie_word_embeddings": True}
    whole = randomized(
        transformers.Qwen3_5Config(**copy.deepcopy(stored)),
        transformers.AutoModelForImageTextToText,
    )
    whole.save_pretrained(tmp_path)
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "qwen3_5", **stored}))
    tensors = load_file(tmp_path / "model.safetensors")
    assert {name.split(".")[1] for name in tensors} == {"language_model", "visual"}
    save_file(tensors | {"mtp.fc.weight": np.ones((32, 64))}, tmp_path / "model.safetensors")
    config = pretrained_config(tmp_path)
    check_logits(config, params := load_pretrained(tmp_path, config), whole)
    assert b"mtp" not in source_files(tmp_path)["source_config.json"]

    # One layer's `up` has none, so the names in full must be those of the model that peft opens.
    targets = "linear_*", "query", "down", "1-2.up"
    lora = LoraConfig(rank=2, targets=targets, base_reads_images=reads_images(tmp_path))
    theirs = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    model, factors, merged = check_adapter(config, params, theirs, lora, tmp_path / "adapter")
    apart = jax.jit(model.loss)(factors, Batch(TOKENS), params)[0]
    together = jax.jit(model.whole.loss)(merged, Batch(TOKENS))[0]
    assert float(apart) == pytest.approx(float(together), rel=1e-5)


@pytest.mark.parametrize(
    "config",
    [
        small("llama", tie_embeddings=True, norm_eps=0.01, rope_theta=500),
        small("llama", rope_scaling="llama3", rope_factor=8.0, rope_original_context=32),
        small("mistral", heads=6),
        *map(small, ("qwen2", "qwen3", "qwen3_moe", "qwen3_5", "gemma3", "olmo3")),
    ],
    ids=lambda config: config.family,
)
def test_export_gives_our_logits_tokens_and_text(tmp_path, config):
    import transformers

    config, tokenizer = dataclasses.replace(config, context=256), load_tokenizer("bytes")
    params = random_params(config)
    save_pretrained(tmp_path, config, params, other_files=tokenizer.files(), file_bytes=50_000)
    theirs, report = transformers.AutoModelForCausalLM.from_pretrained(
        tmp_path, output_loading_info=True
    )
    assert not any(report.values())
    check_logits(config, params, theirs)

    text = " naïve Ā , 日本\n"
    is_qwen2 = config.family == "qwen2"  # As `export` warns.
    reader = transformers.PreTrainedTokenizerFast if is_qwen2 else transformers.AutoTokenizer
    their_tokenizer = reader.from_pretrained(tmp_path)
    prompt = their_tokenizer(text, return_tensors="pt").input_ids
    assert prompt[0].tolist() == list(text.encode())
    assert their_tokenizer.decode(prompt[0]) == text
    continued = theirs.generate(prompt, max_new_tokens=8, do_sample=False)[0, prompt.shape[1] :]
    ours = generate(config, params, tokenizer.encode(text), max_new_tokens=8, temperature=0)
    assert ours.tolist() == continued.tolist()

    theirs.save_pretrained(tmp_path / "again")
    again = load_pretrained(tmp_path / "again", pretrained_config(tmp_path / "again"))
    chex.assert_trees_all_equal(jax.device_get(again), params)


def test_packed_documents_give_the_logits_of_their_packing(tmp_path):
    import torch
    import transformers

    config = small("gemma3")
    save_pretrained(tmp_path, config, params := random_params(config))
    theirs = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    positions = np.tile(np.r_[0:20, 0:3, 0:25], (2, 1))
    documents = np.cumsum(positions == 0, axis=1)
    check_logits(config, params, theirs, documents, position_ids=torch.tensor(positions))
