"""Mistral: a Llama whose every layer has the sliding window."""

import dataclasses

from sparseloco_jax.models.families import llama

FAMILY = dataclasses.replace(
    llama.FAMILY,
    model_type="mistral",
    architecture="MistralForCausalLM",
    defaults=llama.FAMILY.defaults | {"sliding_window": 4096, "num_key_value_heads": 8},
    # With `layer_types`, transformers takes it for another architecture, Ministral.
    fixed={"hidden_act": "silu", "layer_types": None},
    read=lambda theirs: {"sliding_window": theirs["sliding_window"]},
    write=lambda config: {"sliding_window": config.sliding_window},
    own_settings=("sliding_window",),
    heads_divide_width=False,
)
