"""Qwen3: Qwen2 without its biases, and with a norm on each head's queries and keys."""

import dataclasses

from sparseloco_jax.models.families import llama, qwen2

FAMILY = dataclasses.replace(
    qwen2.FAMILY,
    model_type="qwen3",
    architecture="Qwen3ForCausalLM",
    tensors={
        **llama.FAMILY.tensors,
        "query_norm": llama.LAYER + "self_attn.q_norm.weight",
        "key_norm": llama.LAYER + "self_attn.k_norm.weight",
    },
    defaults=qwen2.FAMILY.defaults | {"head_dim": 128},
    fixed={"hidden_act": "silu", "attention_bias": False},
    attention_biases=False,
    head_norms=True,
)
