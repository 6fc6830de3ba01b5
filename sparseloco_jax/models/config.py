"""The settings of a Llama, and the shapes that follow from them."""

import dataclasses
from typing import Any, Literal

import jax

from sparseloco_jax import settings
from sparseloco_jax.errors import UserError
from sparseloco_jax.settings import Varies, setting

Params = dict[str, Any]
_HOW = Varies.FROM_INIT | Varies.ON_RESUME


@dataclasses.dataclass(frozen=True)
class ModelConfig:
    """A Llama: RMSNorm, rotary positions, SwiGLU and grouped-query attention."""

    vocab_size: int = setting(256, 1)
    """Rows of the embedding. At least the tokenizer's vocabulary."""
    width: int = setting(64, 1)
    """Size of the residual stream."""
    layers: int = setting(3, 1)
    """Number of blocks."""
    heads: int = setting(4, 1)
    """Query heads."""
    kv_heads: int | None = setting(None, 1)
    """Key and value heads, a divisor of `heads`. Default: `heads`."""
    head_dim: int | None = setting(None, 1)
    """Size of one head. Default: `width / heads`."""
    ffn: int = setting(192, 1)
    """Hidden size of the feed-forward layer."""
    tie_embeddings: bool = False
    """Use the embedding as the output matrix."""
    rope_theta: float = setting(10_000.0, 0, above=True)
    """Base of the rotary frequencies."""
    rope_scaling: Literal["none", "linear", "llama3"] = "none"
    """Slow down every rotary frequency (linear) or only the low ones (llama3)."""
    rope_factor: float = setting(1.0, 0, above=True)
    """By how much `rope_scaling` slows them down."""
    rope_low_freq_factor: float = setting(1.0, 0, above=True)
    """llama3: frequencies with fewer turns than this in the original context are fully scaled."""
    rope_high_freq_factor: float = setting(4.0, 0, above=True)
    """llama3: frequencies with more turns than this in the original context are not scaled."""
    rope_original_context: int = setting(8192, 1)
    """llama3: the context length before scaling."""
    context: int | None = setting(None, 1)
    """The most tokens that generation attends to, and an export declares. Default: the run's
    sequence length."""
    norm_eps: float = setting(1e-5, 0, above=True)
    """Added to the mean square in RMSNorm."""
    dtype: Literal["float32", "bfloat16"] = setting("float32", varies=Varies.FROM_INIT)
    """Type of activations and matrix products. Parameters are always float32."""
    remat: bool = setting(False, varies=_HOW)
    """Recompute each block in the backward pass, to save memory."""
    attention: Literal["auto", "xla", "fused"] = setting("auto", varies=_HOW)
    """auto: the TPU's or GPU's fused kernel where it can run, else XLA. fused: or refuse."""
    loss_chunk: int = setting(512, 1, varies=_HOW)
    """Positions whose logits the loss holds at once."""

    def __post_init__(self) -> None:
        settings.check(self, "model.")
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
