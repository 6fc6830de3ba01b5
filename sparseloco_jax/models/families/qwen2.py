"""Qwen2 and Qwen2.5: a Llama with biases on its queries, keys and values."""

from typing import TYPE_CHECKING

from sparseloco_jax.models.families import llama
from sparseloco_jax.models.families.family import (
    Family,
    Json,
    read_layer_types,
    whole_number,
    write_layer_types,
)

if TYPE_CHECKING:
    from sparseloco_jax.models.config import ModelConfig


def read_window(theirs: Json) -> int | None:
    return theirs["sliding_window"] if theirs.get("use_sliding_window") else None


def write_window(config: "ModelConfig") -> Json:
    window = config.sliding_window
    return {"use_sliding_window": window is not None, "sliding_window": window}


def _read(theirs: Json) -> Json:
    window = read_window(theirs)
    return read_layer_types(
        theirs, window, lambda i: bool(window) and i >= whole_number(theirs, "max_window_layers")
    )


FAMILY = Family(
    "qwen2",
    "Qwen2ForCausalLM",
    settings=llama.FAMILY.settings,
    tensors={
        **llama.FAMILY.tensors,
        "query_bias": llama.LAYER + "self_attn.q_proj.bias",
        "key_bias": llama.LAYER + "self_attn.k_proj.bias",
        "value_bias": llama.LAYER + "self_attn.v_proj.bias",
    },
    defaults=llama.FAMILY.defaults
    | {"num_key_value_heads": 32, "sliding_window": 4096, "max_window_layers": 28},
    fixed={"hidden_act": "silu"},
    read=_read,
    write=lambda config: write_window(config) | write_layer_types(config),
    own_settings=("sliding_window", "full_layers"),
    attention_biases=True,
)
