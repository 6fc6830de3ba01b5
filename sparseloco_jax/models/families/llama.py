"""Llama, from which the other families differ."""

from sparseloco_jax.models.families.family import Family

LAYER = "model.layers.{}."

FAMILY = Family(
    "llama",
    "LlamaForCausalLM",
    settings={
        "vocab_size": "vocab_size",
        "width": "hidden_size",
        "layers": "num_hidden_layers",
        "heads": "num_attention_heads",
        "kv_heads": "num_key_value_heads",
        "head_dim": "head_dim",
        "ffn": "intermediate_size",
        "tie_embeddings": "tie_word_embeddings",
        "norm_eps": "rms_norm_eps",
        "context": "max_position_embeddings",
    },
    tensors={
        "embedding": "model.embed_tokens.weight",
        "attention_norm": LAYER + "input_layernorm.weight",
        "query": LAYER + "self_attn.q_proj.weight",
        "key": LAYER + "self_attn.k_proj.weight",
        "value": LAYER + "self_attn.v_proj.weight",
        "output": LAYER + "self_attn.o_proj.weight",
        "ffn_norm": LAYER + "post_attention_layernorm.weight",
        "gate": LAYER + "mlp.gate_proj.weight",
        "up": LAYER + "mlp.up_proj.weight",
        "down": LAYER + "mlp.down_proj.weight",
        "final_norm": "model.norm.weight",
        "head": "lm_head.weight",
    },
    defaults={
        "num_key_value_heads": None,
        "head_dim": None,
        "tie_word_embeddings": False,
        "rms_norm_eps": 1e-6,
        "max_position_embeddings": None,
        "rope_theta": 10_000.0,
    },
    # Their Llama trains without a window that config.json gives it, and generates with it.
    fixed={
        "hidden_act": "silu",
        "attention_bias": False,
        "mlp_bias": False,
        "sliding_window": None,
    },
    heads_divide_width=True,
)
