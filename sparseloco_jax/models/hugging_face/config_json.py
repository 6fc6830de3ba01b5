"""Between our settings and a config.json, as transformers 4 or 5 writes it."""

from typing import Any

from sparseloco_jax import settings
from sparseloco_jax.errors import UserError
from sparseloco_jax.models.config import ModelConfig
from sparseloco_jax.models.families import FAMILIES, Family
from sparseloco_jax.models.families.family import FULL, SLIDING, Json, whole_number

_ROPE_SETTINGS: dict[str, dict[str, str]] = {
    "none": {},
    "linear": {"rope_factor": "factor"},
    "llama3": {
        "rope_factor": "factor",
        "rope_low_freq_factor": "low_freq_factor",
        "rope_high_freq_factor": "high_freq_factor",
        "rope_original_context": "original_max_position_embeddings",
    },
    "yarn": {
        "rope_factor": "factor",
        "rope_beta_slow": "beta_slow",
        "rope_beta_fast": "beta_fast",
        "rope_attention_factor": "attention_factor",
        "rope_original_context": "original_max_position_embeddings",
    },
}
_YARN_DEFAULTS = {"beta_slow": 1, "beta_fast": 32, "attention_factor": None}
_YARN_FIXED = {"truncate": True, "mscale": None, "mscale_all_dim": None}
_FRACTION = "partial_rotary_factor"
# As `Family.fixed`, for all families.
_FIXED: dict[str, Any] = {
    "rope_interleaved": False,
    "is_causal": True,
    "attention_chunk_size": None,
    "per_layer_config": {},
    "quantization_config": None,
}
_MOST_LAYERS = 10_000


def from_hf_config(theirs: Json, source: str) -> ModelConfig:
    """Our settings, or a refusal that names what we would compute differently."""
    for family in FAMILIES.values():
        if family.with_images and family.with_images == theirs.get("model_type"):
            theirs = _text_model(family, theirs)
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


def _text_model(family: Family, theirs: Json) -> Json:
    """Of one that also reads images. The outer settings decide whether its head is tied."""
    text = text if isinstance(text := theirs.get("text_config"), dict) else {}
    tied = "tie_word_embeddings"
    inner = family.defaults if family.opens_with_images else family.defaults | text
    return {
        **text,
        "model_type": family.model_type,
        tied: bool(theirs.get(tied, inner[tied])),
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
    return settings.updated(ModelConfig(), {"family": name, **ours}, "model.")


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
    kind = rope.get("rope_type", rope.get("type"))
    return "none" if kind in ("default", None) else kind


def _read_each_kind(family: Family, theirs: Json) -> tuple[Json, Json]:
    """The rotary settings of the full layers as theirs, and of the sliding layers as ours."""
    older, newer = _table(theirs, "rope_scaling"), _table(theirs, "rope_parameters")
    if not family.local_rope and newer and not newer.keys() & {FULL, SLIDING}:
        raise UserError(
            "rope_parameters does not say which layers it is for, and versions of transformers "
            f'differ on that. In a copy, write it as {{"{FULL}": ...}}, as the original model does.'
        )
    full, sliding = {"rope_type": "default"} | _table(newer, FULL) | older, _table(newer, SLIDING)
    _check_fixed(sliding, {_FRACTION: 1})
    if _scaling(sliding) != "none":
        raise UserError("Scaled rotary positions in the sliding layers are not supported.")
    if family.local_rope:
        return full, {"rope_local_theta": sliding.get("rope_theta", theirs["rope_local_base_freq"])}
    bases = [kind.get("rope_theta", theirs["rope_theta"]) for kind in (full, sliding)]
    if bases[0] != bases[1]:
        raise UserError("Another rope_theta in the sliding layers is supported only for Gemma 3.")
    return full, {}


def _read_rope(family: Family, theirs: Json) -> Json:
    older, newer = _table(theirs, "rope_scaling"), _table(theirs, "rope_parameters")
    rope, ours = (
        _read_each_kind(family, theirs) if family.unscaled_windows else (older or newer, {})
    )
    if any(isinstance(value, dict) for value in rope.values()):
        raise UserError(
            "Rotary settings for each type of layer are supported only for Gemma 3 and OLMo 3."
        )
    if "rope_fraction" in family.own_settings:
        fraction = rope.get(_FRACTION, theirs[_FRACTION])
        ours["rope_fraction"] = 1 if fraction is None else fraction
    else:
        _check_fixed(theirs, {_FRACTION: 1})
        _check_fixed(rope, {_FRACTION: 1})
    if (scaling := _scaling(rope)) not in list(_ROPE_SETTINGS):
        raise UserError(
            f"Rotary positions are scaled by {scaling!r:.80}; only linear, llama3 and yarn are "
            "supported. If that was added to stretch the context, remove it from a copy."
        )
    if scaling == "yarn":
        _check_fixed(rope, _YARN_FIXED)
        rope = _YARN_DEFAULTS | {name: value for name, value in rope.items() if value is not None}
    original = "original_max_position_embeddings"
    rope = {"rope_theta": theirs["rope_theta"], original: theirs["max_position_embeddings"]} | rope
    if original in theirs and not family.unscaled_windows:
        rope[original] = theirs[original]
    names = {"rope_theta": "rope_theta"} | _ROPE_SETTINGS[scaling]
    return ours | {"rope_scaling": scaling} | _renamed(rope, names)


def _write_each_kind(config: ModelConfig) -> Json:
    """transformers 5 gives OLMo 3's sliding layers the default base, unless told so."""
    family, base = config.traits, float(config.rope_theta)
    if family.local_rope or not family.unscaled_windows or base == family.defaults["rope_theta"]:
        return {}
    plain = {"rope_type": "default", "rope_theta": base}
    return {"rope_parameters": {FULL: plain, SLIDING: plain}}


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
        **_write_each_kind(config),
        **family.write(config),
    }
