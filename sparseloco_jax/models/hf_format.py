"""How Hugging Face's Llama names its settings and tensors."""

from typing import Any

from sparseloco_jax.errors import UserError
from sparseloco_jax.models.config import ModelConfig

WEIGHTS = "model.safetensors"
WEIGHTS_INDEX = "model.safetensors.index.json"

TENSORS = {
    "embedding": "model.embed_tokens.weight",
    "attention_norm": "model.layers.{}.input_layernorm.weight",
    "query": "model.layers.{}.self_attn.q_proj.weight",
    "key": "model.layers.{}.self_attn.k_proj.weight",
    "value": "model.layers.{}.self_attn.v_proj.weight",
    "output": "model.layers.{}.self_attn.o_proj.weight",
    "ffn_norm": "model.layers.{}.post_attention_layernorm.weight",
    "gate": "model.layers.{}.mlp.gate_proj.weight",
    "up": "model.layers.{}.mlp.up_proj.weight",
    "down": "model.layers.{}.mlp.down_proj.weight",
    "final_norm": "model.norm.weight",
    "head": "lm_head.weight",
}
"""Their name for each of our leaves. They store every matrix but the embedding as [out, in]."""

_SETTINGS = {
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
}
_DEFAULTS = {"kv_heads": None, "head_dim": None, "tie_embeddings": False, "norm_eps": 1e-6}
_ROPE_SETTINGS: dict[str, dict[str, str]] = {
    "none": {},
    "linear": {"rope_factor": "factor"},
    "llama3": {
        "rope_factor": "factor",
        "rope_low_freq_factor": "low_freq_factor",
        "rope_high_freq_factor": "high_freq_factor",
        "rope_original_context": "original_max_position_embeddings",
    },
}
# Settings that change the computation, and the only value of each that this model implements.
_FIXED = {
    "hidden_act": "silu",
    "attention_bias": False,
    "mlp_bias": False,
    "sliding_window": None,
    "partial_rotary_factor": 1,
    "rope_interleaved": False,
    "quantization_config": None,
}


def from_hf_config(theirs: dict[str, Any], source: str) -> ModelConfig:
    """Our settings for a `config.json`, as transformers 4 or 5 writes it."""
    if (family := theirs.get("model_type")) not in ("llama", "mistral"):
        raise UserError(
            f"{source} has the architecture {theirs.get('architectures') or family!r}, which the "
            "trainer does not implement. It loads the model types llama and mistral; any other "
            "JAX model can train through the optax transformation `sparseloco`."
        )
    rope = theirs.get("rope_scaling") or theirs.get("rope_parameters") or {}
    if not isinstance(rope, dict):
        raise UserError(f"{source}: the rotary settings in config.json must be an object.")
    implied = {"sliding_window": 4096, "num_key_value_heads": 8} if family == "mistral" else {}
    theirs = {"max_position_embeddings": None, "rope_theta": 10_000.0} | implied | theirs | rope
    for name, supported in _FIXED.items():
        if theirs.get(name, supported) not in (supported, None):
            raise UserError(
                f"{source} sets {name} to {theirs[name]!r:.80}, which is not supported."
            )
    scaling = str(theirs.get("rope_type") or rope.get("type") or "none").replace("default", "none")
    if scaling not in _ROPE_SETTINGS:
        raise UserError(
            f"{source} scales its rotary positions by {scaling!r}; only linear and llama3 are "
            "supported."
        )
    ours: dict[str, Any] = _DEFAULTS | {"rope_scaling": scaling}
    for field, name in (_SETTINGS | _ROPE_SETTINGS[scaling] | {"rope_theta": "rope_theta"}).items():
        if name in theirs:
            is_real = isinstance(getattr(ModelConfig, field), float) and type(theirs[name]) is int
            ours[field] = float(theirs[name]) if is_real else theirs[name]
        elif field not in ours:
            raise UserError(f"{source}: config.json does not give {name}.")
    try:
        return ModelConfig(**ours)
    except UserError as error:
        raise UserError(f"{source}: config.json does not describe a model: {error}") from error


def to_hf_config(config: ModelConfig) -> dict[str, Any]:
    """The `config.json` for our settings, in the older spelling, which every version reads."""
    rope = {
        name: getattr(config, ours) for ours, name in _ROPE_SETTINGS[config.rope_scaling].items()
    }
    theirs = {name: getattr(config, field) for field, name in _SETTINGS.items()}
    return {
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        "hidden_act": "silu",
        **{name: value for name, value in theirs.items() if value is not None},
        "num_key_value_heads": config.num_kv_heads,
        "head_dim": config.head_size,
        "rope_theta": config.rope_theta,
        "rope_scaling": {"rope_type": config.rope_scaling, **rope} if rope else None,
    }
