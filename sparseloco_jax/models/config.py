"""The settings of a Llama, and the shapes that follow from them."""

import dataclasses
import math
from typing import Any, Literal, get_args, get_origin

import jax

from sparseloco_jax.errors import UserError

Params = dict[str, Any]


@dataclasses.dataclass(frozen=True)
class ModelConfig:
    """A Llama: RMSNorm, rotary positions, SwiGLU and grouped-query attention."""

    vocab_size: int = 256
    """Rows of the embedding. At least the tokenizer's vocabulary."""
    width: int = 64
    """Size of the residual stream."""
    layers: int = 3
    """Number of blocks."""
    heads: int = 4
    """Query heads."""
    kv_heads: int | None = None
    """Key and value heads, a divisor of `heads`. Default: `heads`."""
    head_dim: int | None = None
    """Size of one head. Default: `width / heads`."""
    ffn: int = 192
    """Hidden size of the feed-forward layer."""
    tie_embeddings: bool = False
    """Use the embedding as the output matrix."""
    rope_theta: float = 10_000.0
    """Base of the rotary frequencies."""
    rope_scaling: Literal["none", "linear", "llama3"] = "none"
    """Slow down every rotary frequency (linear) or only the low ones (llama3)."""
    rope_factor: float = 1.0
    """By how much `rope_scaling` slows them down."""
    rope_low_freq_factor: float = 1.0
    """llama3: frequencies with fewer turns than this in the original context are fully scaled."""
    rope_high_freq_factor: float = 4.0
    """llama3: frequencies with more turns than this in the original context are not scaled."""
    rope_original_context: int = 8192
    """llama3: the context length before scaling."""
    context: int | None = None
    """The most tokens that generation attends to, and an export declares. Default: the run's
    sequence length."""
    norm_eps: float = 1e-5
    """Added to the mean square in RMSNorm."""
    dtype: Literal["float32", "bfloat16"] = "float32"
    """Type of activations and matrix products. Parameters are always float32."""
    remat: bool = False
    """Recompute each block in the backward pass, to save memory."""
    attention: Literal["auto", "xla", "fused"] = "auto"
    """auto: the TPU's or GPU's fused kernel where it can run, else XLA. fused: or refuse."""
    loss_chunk: int = 512
    """Positions whose logits the loss holds at once."""

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            _check_field(field.name, field.type, getattr(self, field.name))
        if self.heads % self.num_kv_heads:
            raise UserError(
                f"model.kv_heads ({self.kv_heads}) must divide model.heads ({self.heads})."
            )
        if self.head_dim is None and self.width % self.heads:
            raise UserError(
                f"model.heads ({self.heads}) must divide model.width ({self.width}), "
                "unless model.head_dim is set."
            )
        if self.head_size % 2:
            raise UserError(
                "model.head_dim (by default model.width / model.heads) must be even for rotary "
                f"positions, not {self.head_size}."
            )
        if self.rope_scaling == "none" and self.rope_factor != 1:
            raise UserError("model.rope_factor needs model.rope_scaling: linear or llama3.")
        if self.rope_low_freq_factor >= self.rope_high_freq_factor:
            raise UserError("model.rope_low_freq_factor must be below model.rope_high_freq_factor.")

    @property
    def num_kv_heads(self) -> int:
        """`kv_heads` with its default filled in."""
        return self.kv_heads or self.heads

    @property
    def head_size(self) -> int:
        """`head_dim` with its default filled in."""
        return self.head_dim or self.width // self.heads


def _check_field(name: str, annotation: Any, value: Any) -> None:
    if get_origin(annotation) is Literal:
        choices = get_args(annotation)
        valid, wanted = value in choices, f"one of {', '.join(choices)}"
    elif annotation is bool:
        valid, wanted = isinstance(value, bool), "true or false"
    else:
        valid = isinstance(value, int | float if annotation is float else annotation)
        valid = valid and not isinstance(value, bool) and (value is None or 0 < value < math.inf)
        wanted = "a positive number" if annotation is float else "a positive integer"
    if not valid:
        raise UserError(f"model.{name} must be {wanted}, not {value!r}.")


def param_shapes(config: ModelConfig) -> Params:
    """The parameter tree, as shapes. Leaves of `blocks` are stacked: [layers, in, out]."""
    width, ffn = config.width, config.ffn
    q_width, kv_width = config.heads * config.head_size, config.num_kv_heads * config.head_size

    def leaf(*shape: int) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(shape, "float32")

    block = {
        "attention_norm": (width,),
        "query": (width, q_width),
        "key": (width, kv_width),
        "value": (width, kv_width),
        "output": (q_width, width),
        "ffn_norm": (width,),
        "gate": (width, ffn),
        "up": (width, ffn),
        "down": (ffn, width),
    }
    shapes = {
        "embedding": leaf(config.vocab_size, width),
        "blocks": {name: leaf(config.layers, *shape) for name, shape in block.items()},
        "final_norm": leaf(width),
    }
    if not config.tie_embeddings:
        shapes["head"] = leaf(width, config.vocab_size)
    return shapes
