"""Qwen3.5's dense text model: Gated DeltaNet in most blocks, and gated attention in the rest."""

from typing import TYPE_CHECKING

from sparseloco_jax.errors import UserError
from sparseloco_jax.models.families import llama, qwen3
from sparseloco_jax.models.families.family import FULL, Family, Json, whole_number

if TYPE_CHECKING:
    from sparseloco_jax.models.config import ModelConfig

_LINEAR = llama.LAYER + "linear_attn."
_HEADS = {  # In the order of `LinearHeads`.
    "linear_key_heads": "linear_num_key_heads",
    "linear_value_heads": "linear_num_value_heads",
    "linear_key_dim": "linear_key_head_dim",
    "linear_value_dim": "linear_value_head_dim",
}
_SETTINGS = {**_HEADS, "linear_convolution": "linear_conv_kernel_dim"}


def _layer_types(layers: int, period: int) -> list[str]:
    return ["linear_attention" if (i + 1) % period else FULL for i in range(layers)]


def _read(theirs: Json) -> Json:
    layers, kinds = theirs["num_hidden_layers"], theirs.get("layer_types")
    if kinds is None:
        kinds = _layer_types(layers, whole_number(theirs, "full_attention_interval", 1))
    period = kinds.index(FULL) + 1 if isinstance(kinds, list) and FULL in kinds else None
    if period is None or kinds != _layer_types(layers, period):
        raise UserError(
            f"layer_types must give {FULL} for every n-th of {layers} layers and for at least one, "
            "and linear_attention for the others."
        )
    return {"attention_every": period}


def _write(config: "ModelConfig") -> Json:
    return {
        **dict(zip(_HEADS.values(), config.linear_heads, strict=True)),
        "partial_rotary_factor": float(config.rope_fraction),
        "full_attention_interval": config.period,
        "layer_types": _layer_types(config.layers, config.period),
    }


FAMILY = Family(
    "qwen3_5_text",
    "Qwen3_5ForCausalLM",
    settings={**llama.FAMILY.settings, **_SETTINGS},
    tensors={
        **qwen3.FAMILY.tensors,
        "linear_qkv": _LINEAR + "in_proj_qkv.weight",
        "linear_convolution": _LINEAR + "conv1d.weight",
        "linear_write": _LINEAR + "in_proj_b.weight",
        "linear_decay": _LINEAR + "in_proj_a.weight",
        "linear_decay_bias": _LINEAR + "dt_bias",
        "linear_log_rate": _LINEAR + "A_log",
        "linear_norm": _LINEAR + "norm.weight",
        "linear_gate": _LINEAR + "in_proj_z.weight",
        "linear_output": _LINEAR + "out_proj.weight",
    },
    defaults={
        **llama.FAMILY.defaults,
        "num_key_value_heads": 4,
        "head_dim": 256,
        "max_position_embeddings": 32_768,
        "partial_rotary_factor": 0.25,
        "full_attention_interval": 4,
        "linear_num_key_heads": 16,
        "linear_num_value_heads": 32,
        "linear_key_head_dim": 128,
        "linear_value_head_dim": 128,
        "linear_conv_kernel_dim": 4,
    },
    fixed={"hidden_act": "silu", "attention_bias": False, "attn_output_gate": True},
    read=_read,
    write=_write,
    own_settings=("attention_every", "rope_fraction", *_SETTINGS),
    with_images="qwen3_5",
    head_norms=True,
    gates_attention=True,
    norms_add_one=True,
)
