"""Between our settings and a config.json, as transformers 4 or 5 writes it."""

from typing import Any

from sparseloco_jax.errors import UserError
from sparseloco_jax.models.config import ModelConfig
from sparseloco_jax.models.families import FAMILIES, Family
from sparseloco_jax.models.families.family import Json, whole_number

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
# As `Family.fixed`, for all families.
_FIXED: dict[str, Any] = {
    "partial_rotary_factor": 1,
    "rope_interleaved": False,
    "is_causal": True,
    "attention_chunk_size": None,
    "per_layer_config": {},
    "quantization_config": None,
}
_MOST_LAYERS = 10_000


def from_hf_config(theirs: Json, source: str) -> ModelConfig:
    """Our settings, or a refusal that names what we would compute differently."""
    if theirs.get("model_type") == "gemma3":
        theirs = _text_model(theirs)
    names = [name for name, f in FAMILIES.items() if f.model_type == theirs.get("model_type")]
    if not names:
        raise UserError(
            f"{source} has the architecture "
            f"{theirs.get('architectures') or theirs.get('model_type')!r:.80}, which the trainer "
            f"does not implement. It loads {', '.join(FAMILIES)}; any other JAX model can train "
            "through --model.factory."
        )
    try:
        return _read(names[0], FAMILIES[names[0]].defaults | theirs)
    except UserError as error:
        raise UserError(f"{source}, config.json: {error}") from error


def _text_model(theirs: Json) -> Json:
    """Of a Gemma 3 that also reads images. The outer settings decide whether its head is tied."""
    text = theirs.get("text_config")
    return {
        **(text if isinstance(text, dict) else {}),
        "model_type": "gemma3_text",
        "tie_word_embeddings": bool(theirs.get("tie_word_embeddings", True)),
        "quantization_config": theirs.get("quantization_config"),
    }


def _read(name: str, theirs: Json) -> ModelConfig:
    family = FAMILIES[name]
    _check_fixed(theirs, _FIXED | family.fixed)
    if whole_number(theirs, "num_hidden_layers", 1) > _MOST_LAYERS:
        raise UserError(f"num_hidden_layers must be at most {_MOST_LAYERS}.")
    ours = _renamed(theirs, family.settings) | _read_rope(family, theirs) | family.read(theirs)
    if name == "mistral" and ours["sliding_window"] is None:
        name = "llama"  # It is one, and stored runs that began from it say so.
    for field, value in ours.items():
        if type(value) is int and isinstance(getattr(ModelConfig, field), float):
            ours[field] = float(str(value))  # Through text, so that a huge one becomes infinite.
    return ModelConfig(family=name, **ours)  # type: ignore[arg-type]


def _check_fixed(theirs: Json, fixed: Json) -> None:
    for name, supported in fixed.items():
        value = theirs.get(name)
        if ("silu" if value == "swish" else value) not in (supported, None):
            advice = (
                "Use the unquantized model."
                if name == "quantization_config"
                else "Such a model can train through --model.factory."
            )
            raise UserError(f"{name} is {value!r:.80}, which is not supported. {advice}")


def _renamed(theirs: Json, names: Any) -> Json:
    if missing := [name for name in names.values() if name not in theirs]:
        raise UserError(f"{missing[0]} is missing.")
    return {field: theirs[name] for field, name in names.items()}


def _table(theirs: Json, name: str) -> Json:
    if not isinstance(table := theirs.get(name) or {}, dict):
        raise UserError(f"{name} must be an object.")
    return table


def _scaling(rope: Json) -> Any:
    _check_fixed(rope, {"partial_rotary_factor": 1})
    kind = rope.get("rope_type", rope.get("type"))
    return "none" if kind in ("default", None) else kind


def _read_rope(family: Family, theirs: Json) -> Json:
    older, newer, ours = _table(theirs, "rope_scaling"), _table(theirs, "rope_parameters"), {}
    rope = older or newer
    if family.local_rope:
        rope = {"rope_type": "default"} | _table(newer, "full_attention") | older
        local = _table(newer, "sliding_attention")
        if _scaling(local) != "none":
            raise UserError("Scaled rotary positions in the sliding layers are not supported.")
        ours["rope_local_theta"] = local.get("rope_theta", theirs["rope_local_base_freq"])
    if any(isinstance(value, dict) for value in rope.values()):
        raise UserError("Rotary settings for each type of layer are supported only for Gemma 3.")
    if (scaling := _scaling(rope)) not in list(_ROPE_SETTINGS):
        raise UserError(
            f"Rotary positions are scaled by {scaling!r:.80}; only linear and llama3 are "
            "supported. If that was added to stretch the context, remove it from a copy."
        )
    original = "original_max_position_embeddings"
    rope = {"rope_theta": theirs["rope_theta"], original: theirs["max_position_embeddings"]} | rope
    if original in theirs and not family.local_rope:
        rope[original] = theirs[original]
    names = {"rope_theta": "rope_theta"} | _ROPE_SETTINGS[scaling]
    return ours | {"rope_scaling": scaling} | _renamed(rope, names)


def to_hf_config(config: ModelConfig) -> Json:
    """The config.json for our settings, in the older spelling, which every version reads."""
    family = config.traits
    if family.heads_divide_width and config.width % config.heads:
        advice = " --as-mistral writes the same network under a name that it loads."
        raise UserError(
            f"transformers loads no {config.family} whose heads ({config.heads}) do not divide its "
            f"width ({config.width}).{advice if config.family == 'llama' else ''}"
        )

    def named(names: Any) -> Json:
        # transformers checks that a real number is not written as an integer.
        return {
            name: float(value) if isinstance(getattr(ModelConfig, field), float) else value
            for field, name in names.items()
            if (value := getattr(config, field)) is not None
        }

    rope = named(_ROPE_SETTINGS[config.rope_scaling])
    return {
        "architectures": [family.architecture],
        "model_type": family.model_type,
        **{name: value for name, value in family.fixed.items() if value is not None},
        **named({**family.settings, "rope_theta": "rope_theta"}),
        **named({"rope_local_theta": "rope_local_base_freq"} if family.local_rope else {}),
        "num_key_value_heads": config.num_kv_heads,
        "head_dim": config.head_size,
        "rope_scaling": {"rope_type": config.rope_scaling, **rope} if rope else None,
        **family.write(config),
    }
