"""Our Llama against the one in `transformers`, in float32."""

import jax
import numpy as np
import pytest

from sparseloco_jax.data import load_tokenizer
from sparseloco_jax.models import (
    Decoder,
    ModelConfig,
    generate,
    load_pretrained,
    pretrained_config,
    save_pretrained,
)
from tests.models.weights import random_params

pytestmark = pytest.mark.parity

TOKENS = np.random.default_rng(0).integers(1, 256, (2, 48))
LLAMA3 = {
    "rope_type": "llama3",
    "rope_theta": 500.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 32,
}


def gap(config, params, theirs):
    import torch

    ours = jax.jit(lambda p: Decoder(config, p)(TOKENS))(params)
    with torch.no_grad():
        logits = theirs(torch.tensor(TOKENS)).logits.numpy()
    assert logits.std() > 0.5
    print(f"largest difference in logits: {np.abs(ours - logits).max():.1e}")
    return np.abs(ours - logits).max()


@pytest.mark.parametrize(
    ("family", "settings", "file_size"),
    [
        ("llama", {"num_key_value_heads": 2, "rope_parameters": LLAMA3}, "40KB"),
        ("llama", {"tie_word_embeddings": True, "head_dim": 16}, "1GB"),
        ("llama", {"rope_parameters": {"rope_type": "linear", "factor": 4.0}}, "1GB"),
        ("mistral", {"num_key_value_heads": 1, "sliding_window": None}, "1GB"),
    ],
)
def test_import_gives_their_logits(tmp_path, family, settings, file_size):
    import torch
    import transformers

    sizes = {"vocab_size": 256, "hidden_size": 32, "intermediate_size": 48}
    sizes |= {"num_hidden_layers": 2, "num_attention_heads": 4, "max_position_embeddings": 256}
    torch.manual_seed(0)
    theirs = transformers.AutoModelForCausalLM.from_config(
        transformers.AutoConfig.for_model(family, **sizes, **settings)
    ).eval()
    for name, weight in theirs.named_parameters():
        torch.nn.init.normal_(weight, mean=float("norm" in name), std=0.2)
    theirs.save_pretrained(tmp_path, max_shard_size=file_size)
    assert (tmp_path / "model.safetensors.index.json").exists() == (file_size == "40KB")
    config = pretrained_config(tmp_path)
    assert gap(config, load_pretrained(tmp_path, config), theirs) < 1e-4


@pytest.mark.parametrize(
    "settings",
    [
        {"tie_embeddings": True, "rope_scaling": "linear", "rope_factor": 2.0, "norm_eps": 1e-2},
        {"kv_heads": 2, "rope_scaling": "llama3", "rope_factor": 8.0, "rope_original_context": 32},
    ],
)
def test_export_gives_our_logits_tokens_and_text(tmp_path, settings):
    import transformers

    config = ModelConfig(width=32, layers=2, ffn=48, rope_theta=500.0, context=256, **settings)
    params, tokenizer = random_params(config), load_tokenizer("bytes")
    save_pretrained(tmp_path, config, params, other_files=tokenizer.files(), file_bytes=50_000)
    theirs, report = transformers.AutoModelForCausalLM.from_pretrained(
        tmp_path, output_loading_info=True
    )
    assert not any(report.values())
    assert gap(config, params, theirs) < 1e-4

    text = " naïve Ā , 日本\n"
    their_tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path)
    prompt = their_tokenizer(text, return_tensors="pt").input_ids
    assert prompt[0].tolist() == list(text.encode())
    assert their_tokenizer.decode(prompt[0]) == text
    continued = theirs.generate(prompt, max_new_tokens=8, do_sample=False)[0, prompt.shape[1] :]
    ours = generate(config, params, tokenizer.encode(text), max_new_tokens=8, temperature=0)
    assert ours.tolist() == continued.tolist()
