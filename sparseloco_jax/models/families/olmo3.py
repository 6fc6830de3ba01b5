"""OLMo 3: norms after each layer and none before it, and rotary scaling in the full layers only."""

from typing import TYPE_CHECKING

from sparseloco_jax.models.families import llama, qwen3
from sparseloco_jax.models.families.family import Family, Json, read_layer_types, write_layer_types

if TYPE_CHECKING:
    from sparseloco_jax.models.config import ModelConfig


def _write(config: "ModelConfig") -> Json:
    # transformers needs some window, even if no layer has it.
    window = {"sliding_window": config.sliding_window} if config.sliding_window else {}
    return window | write_layer_types(config)


FAMILY = Family(
    "olmo3",
    "Olmo3ForCausalLM",
    settings=llama.FAMILY.settings,
    tensors={
        **{
            k: v for k, v in qwen3.FAMILY.tensors.items() if k not in ("attention_norm", "ffn_norm")
        },
        "attention_output_norm": llama.LAYER + "post_attention_layernorm.weight",
        "ffn_output_norm": llama.LAYER + "post_feedforward_layernorm.weight",
    },
    defaults={
        **llama.FAMILY.defaults,
        "rms_norm_eps": 1e-5,
        "max_position_embeddings": 2048,
        "sliding_window": 4096,
        "rope_theta": 500_000.0,
    },
    fixed={"hidden_act": "silu", "attention_bias": False},
    read=lambda theirs: read_layer_types(theirs, theirs["sliding_window"], lambda i: i % 4 < 3),
    write=_write,
    own_settings=("sliding_window", "full_layers"),
    joint_head_norms=True,
    input_norms=False,
    output_norms=True,
    unscaled_windows=True,
)
