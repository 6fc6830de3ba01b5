"""Gemma 3's text model: four norms to a block, and two kinds of layer with their own rotation."""

from functools import partial
from typing import TYPE_CHECKING

import jax

from sparseloco_jax.models.families import llama, qwen3
from sparseloco_jax.models.families.family import (
    Family,
    Json,
    read_layer_types,
    whole_number,
    write_layer_types,
)

if TYPE_CHECKING:
    from sparseloco_jax.models.config import ModelConfig


def _read(theirs: Json) -> Json:
    def slides(layer: int) -> bool:
        return (layer + 1) % whole_number(theirs, "sliding_window_pattern", 1) > 0

    windows = read_layer_types(theirs, theirs["sliding_window"], slides)
    return {"query_scalar": theirs["query_pre_attn_scalar"], **windows}


def _write(config: "ModelConfig") -> Json:
    theirs = {"query_pre_attn_scalar": config.query_scalar or config.head_size}
    window = {"sliding_window": config.sliding_window} if config.sliding_window else {}
    return theirs | window | write_layer_types(config)


FAMILY = Family(
    "gemma3_text",
    "Gemma3ForCausalLM",
    settings=llama.FAMILY.settings,
    tensors={
        **qwen3.FAMILY.tensors,
        "attention_output_norm": llama.LAYER + "post_attention_layernorm.weight",
        "ffn_norm": llama.LAYER + "pre_feedforward_layernorm.weight",
        "ffn_output_norm": llama.LAYER + "post_feedforward_layernorm.weight",
    },
    # The published models that also read images leave most of these out.
    defaults={
        "vocab_size": 262_208,
        "hidden_size": 2304,
        "intermediate_size": 9216,
        "num_hidden_layers": 26,
        "num_attention_heads": 8,
        "num_key_value_heads": 4,
        "head_dim": 256,
        "tie_word_embeddings": True,
        "rms_norm_eps": 1e-6,
        "max_position_embeddings": 131_072,
        "query_pre_attn_scalar": 256,
        "sliding_window": 4096,
        "sliding_window_pattern": 6,
        "rope_theta": 1_000_000.0,
        "rope_local_base_freq": 10_000.0,
    },
    fixed={
        "hidden_activation": "gelu_pytorch_tanh",
        "attention_bias": False,
        "attn_logit_softcapping": None,
        "final_logit_softcapping": None,
        "use_bidirectional_attention": False,
    },
    read=_read,
    write=_write,
    own_settings=("sliding_window", "full_layers", "query_scalar", "rope_local_theta"),
    heads_divide_width=True,
    with_images="gemma3",
    opens_with_images=True,
    activation=partial(jax.nn.gelu, approximate=True),
    head_norms=True,
    output_norms=True,
    norms_add_one=True,
    scales_embedding=True,
    unscaled_windows=True,
    local_rope=True,
)
