"""The settings of a model."""

import dataclasses
import json
from typing import Any, Literal

from tyro.conf import Suppress

from sparseloco_jax import named_code, settings
from sparseloco_jax.errors import UserError
from sparseloco_jax.models.families import FAMILIES, Family
from sparseloco_jax.settings import Varies, setting

Params = dict[str, Any]
_HOW = Varies.FROM_INIT | Varies.ON_RESUME


@dataclasses.dataclass(frozen=True)
class ModelConfig:
    """A decoder with RMSNorm, rotary positions and grouped-query attention, or your own model."""

    family: Literal["llama", "mistral", "qwen2", "qwen3", "qwen3_moe", "gemma3"] = "llama"
    """The architecture."""
    factory: str | None = None
    """package.module:function, which returns a `sparseloco_jax.Model` to train instead."""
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
    """Hidden size of the feed-forward layer, or of one expert."""
    experts: int = setting(0, 0)
    """qwen3_moe: experts in each block."""
    active_experts: int = setting(2, 1)
    """qwen3_moe: the experts that each token passes through."""
    normalize_routing: bool = True
    """qwen3_moe: scale the shares of a token's experts to add up to 1."""
    balance: float = setting(0.001, 0, varies=Varies.FROM_INIT)
    """qwen3_moe: the weight of the loss that spreads tokens evenly over the experts."""
    sliding_window: int | None = setting(None, 1)
    """A position attends to this many, its own included. Default: to all before it."""
    full_layers: tuple[int, ...] = setting((), 0)
    """qwen2, qwen3, gemma3: the blocks, from 0, that have no sliding window."""
    query_scalar: int | None = setting(None, 1)
    """gemma3: attention scores are divided by its square root. Default: the size of a head."""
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
    rope_local_theta: float = setting(10_000.0, 0, above=True)
    """gemma3: the base in blocks with the sliding window, whose frequencies are never scaled."""
    context: int | None = setting(None, 1)
    """The most tokens that generation attends to, and an export declares. Default: the run's
    sequence length."""
    generation: str | None = setting(None, varies=Varies.ON_RESUME)
    """The JSON of generation_config.json, for an export and for its stop tokens."""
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
        if self.factory is not None and not named_code.is_name(self.factory):
            raise UserError(
                f"model.factory must be package.module:function, not {self.factory!r:.80}."
            )
        self._check_family()
        stop_tokens(self.generation_settings)

    def _check_family(self) -> None:
        for name in {name for family in FAMILIES.values() for name in family.own_settings}:
            owners = [key for key, family in FAMILIES.items() if name in family.own_settings]
            if self.family not in owners and getattr(self, name) != getattr(ModelConfig, name):
                raise UserError(f"model.{name} needs model.family: {', '.join(owners)}.")
        if "experts" in self.traits.own_settings and self.experts < self.active_experts:
            raise UserError(
                f"model.experts ({self.experts}) must be at least model.active_experts "
                f"({self.active_experts})."
            )
        if self.full_layers and (not self.sliding_window or max(self.full_layers) >= self.layers):
            raise UserError(
                f"model.full_layers must be from 0 to {self.layers - 1}, and needs "
                "model.sliding_window."
            )

    @property
    def traits(self) -> Family:
        return FAMILIES[self.family]

    @property
    def slides(self) -> tuple[bool, ...]:
        """Whether each block has the sliding window."""
        full = set(self.full_layers)
        return tuple(bool(self.sliding_window) and i not in full for i in range(self.layers))

    @property
    def generation_settings(self) -> dict[str, Any]:
        """`generation`, read."""
        try:
            values = json.loads(self.generation or "{}")
        except (ValueError, RecursionError) as error:
            raise UserError(f"model.generation is not JSON: {error}.") from error
        if not isinstance(values, dict):
            raise UserError("model.generation must be a JSON object.")
        return values

    @property
    def num_kv_heads(self) -> int:
        """`kv_heads` with its default filled in."""
        return self.kv_heads or self.heads

    @property
    def head_size(self) -> int:
        """`head_dim` with its default filled in."""
        return self.head_dim or self.width // self.heads


@dataclasses.dataclass(frozen=True)
class LoraConfig:
    """Train a low-rank adapter, and freeze the model of --init."""

    rank: int = setting(0, 0, 4096)
    """Of the product that is added to each adapted matrix, such as 16. 0: no adapter."""
    alpha: float = setting(32.0, 0, above=True)
    """The product is scaled by alpha / rank, so one learning rate serves any rank."""
    targets: tuple[str, ...] = ()
    """Patterns, as for --freeze, of the matrices to adapt. Default: all in the blocks, but for
    routers and experts."""
    base: Suppress[str | None] = None
    """The frozen model's name on the hub, if it came from there."""
    base_reads_images: Suppress[bool | None] = None
    """Its text model is then a part of it, and has other names."""

    def __post_init__(self) -> None:
        settings.check(self, "lora.")


def stop_tokens(generation: dict[str, Any]) -> list[int]:
    """The tokens that end a text, by the settings of a generation_config.json."""
    listed = generation.get("eos_token_id")
    tokens = listed if isinstance(listed, list) else [] if listed is None else [listed]
    if any(type(token) is not int for token in tokens):
        raise UserError(f"eos_token_id must be a token or a list of tokens, not {listed!r:.80}.")
    return tokens
