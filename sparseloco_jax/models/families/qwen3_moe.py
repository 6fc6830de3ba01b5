"""Qwen3-MoE: Qwen3 with a mixture of experts for every feed-forward layer."""

import dataclasses

from sparseloco_jax.models.families import llama, qwen2, qwen3

_EXPERT = llama.LAYER + "mlp.experts.{}."
_SETTINGS = {
    "experts": "num_experts",
    "active_experts": "num_experts_per_tok",
    "normalize_routing": "norm_topk_prob",
    "balance": "router_aux_loss_coef",
}

FAMILY = dataclasses.replace(
    qwen3.FAMILY,
    model_type="qwen3_moe",
    architecture="Qwen3MoeForCausalLM",
    settings={**llama.FAMILY.settings, **_SETTINGS, "ffn": "moe_intermediate_size"},
    tensors={
        **qwen3.FAMILY.tensors,
        "router": llama.LAYER + "mlp.gate.weight",
        "gate": _EXPERT + "gate_proj.weight",
        "up": _EXPERT + "up_proj.weight",
        "down": _EXPERT + "down_proj.weight",
    },
    defaults={
        **llama.FAMILY.defaults,
        "num_key_value_heads": 4,
        "sliding_window": 4096,
        "num_experts": 128,
        "num_experts_per_tok": 8,
        "moe_intermediate_size": 768,
        "norm_topk_prob": False,
        "router_aux_loss_coef": 0.001,
    },
    fixed=qwen3.FAMILY.fixed | {"decoder_sparse_step": 1, "mlp_only_layers": []},
    read=lambda theirs: {
        "sliding_window": qwen2.read_window(theirs),
        "experts": theirs.get("num_local_experts", theirs["num_experts"]),
    },
    write=qwen2.write_window,
    own_settings=("sliding_window", *_SETTINGS),
)
