"""What a family states, and the spellings of config.json that several families share."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

import jax

from sparseloco_jax.errors import UserError

if TYPE_CHECKING:
    from sparseloco_jax.models.config import ModelConfig

Json = dict[str, Any]
FULL, SLIDING = "full_attention", "sliding_attention"


@dataclasses.dataclass(frozen=True)
class Family:
    """One architecture. "Their" names are those of `transformers`, and "ours" `ModelConfig`'s."""

    model_type: str
    architecture: str
    settings: Mapping[str, str]
    """Their name for each of our settings that has one."""
    tensors: Mapping[str, str]
    """Their name for each of our leaves, with a place for the layer and one for the expert."""
    defaults: Json
    """What `transformers` assumes where config.json is silent."""
    fixed: Json
    """Their settings that change the computation, and the only value of each that we implement."""
    read: Callable[[Json], Json] = lambda theirs: {}
    """Those of our settings that take more than a change of name."""
    write: Callable[["ModelConfig"], Json] = lambda config: {}
    """The reverse."""
    own_settings: tuple[str, ...] = ()
    """Those of our settings that it takes, and some other family does not."""
    heads_divide_width: bool = False
    """Whether `transformers` insists on that, even when the size of a head is given."""
    with_images: str | None = None
    """The `model_type` of a model that also reads images, and has this one as its text model."""
    opens_with_images: bool = False
    """Whether AutoModelForCausalLM opens all of such a model, and not its text model alone."""

    activation: Callable[[jax.Array], jax.Array] = jax.nn.silu
    attention_biases: bool = False
    """On queries, keys and values."""
    head_norms: bool = False
    """Each head's queries and keys are normalized."""
    joint_head_norms: bool = False
    """The queries of all heads are normalized as one vector, and so are the keys."""
    gates_attention: bool = False
    """The query matrix also gives a gate for each head's output."""
    input_norms: bool = True
    """What a layer reads from the residual stream is normalized."""
    output_norms: bool = False
    """What a layer adds to the residual stream is normalized."""
    norms_add_one: bool = False
    """A norm multiplies by one plus its weight."""
    scales_embedding: bool = False
    """By the square root of the width."""
    unscaled_windows: bool = False
    """Rotary scaling leaves out the layers with the sliding window."""
    local_rope: bool = False
    """Those layers also have a rotary base of their own."""


def whole_number(theirs: Json, name: str, low: int = 0) -> int:
    if type(value := theirs.get(name)) is not int or not low <= value < 2**31:
        raise UserError(f"{name} must be an integer of at least {low}, not {value!r:.80}.")
    return value


def read_layer_types(theirs: Json, window: Any, slides: Callable[[int], bool]) -> Json:
    """The window and the layers without it. `slides` tells them where `layer_types` does not."""
    layers, kinds = theirs["num_hidden_layers"], theirs.get("layer_types")
    if kinds is None:
        kinds = [SLIDING if slides(layer) else FULL for layer in range(layers)]
    if not isinstance(kinds, list) or kinds.count(FULL) + kinds.count(SLIDING) != layers:
        raise UserError(f"layer_types must give {FULL} or {SLIDING} for each of {layers} layers.")
    if SLIDING not in kinds:
        return {}
    if window is None:
        raise UserError(f"layer_types has {SLIDING}, but no sliding_window is in use.")
    full = tuple(layer for layer in range(layers) if kinds[layer] == FULL)
    return {"sliding_window": window, "full_layers": full}


def write_layer_types(config: "ModelConfig") -> Json:
    return {"layer_types": [SLIDING if slides else FULL for slides in config.slides]}
