"""The settings of a model."""

import dataclasses
import json
from typing import Any, Literal, NamedTuple

from tyro.conf import Suppress

from sparseloco_jax import named_code, settings
from sparseloco_jax.errors import UserError
from sparseloco_jax.models.families import FAMILIES, Family
from sparseloco_jax.settings import Varies, setting

Params = dict[str, Any]
_HOW = Varies.FROM_INIT | Varies.ON_RESUME
BLOCKS, LINEAR_BLOCKS = "blocks", "linear_blocks"


class LinearHeads(NamedTuple):
    """The heads of a Gated DeltaNet layer. Its queries are shaped as its keys."""

    keys: int
    values: int
    key_size: int
    value_size: int

    @property
    def features(self) -> int:
        """Of all queries, keys and values."""
        return 2 * self.keys * self.key_size + self.values * self.value_size


@dataclasses.dataclass(frozen=True)
class ModelConfig:
    """A decoder with RMSNorm, rotary positions and grouped-query attention, or your own model."""

    family: Literal[
        "llama", "mistral", "qwen2", "qwen3", "qwen3_moe", "qwen3_5", "gemma3", "olmo3"
    ] = "llama"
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
    """qwen2, qwen3, gemma3, olmo3: the blocks, from 0, that have no sliding window."""
    query_scalar: int | None = setting(None, 1)
    """gemma3: attention scores are divided by its square root. Default: the size of a head."""
    attention_every: int | None = setting(None, 1)
    """qwen3_5: the last of so many blocks has attention, and the others Gated DeltaNet. Default:
    4, or `layers` if that is less."""
    linear_key_heads: int | None = setting(None, 1)
    """qwen3_5: query and key heads of Gated DeltaNet. Default: `heads`."""
    linear_value_heads: int | None = setting(None, 1)
    """qwen3_5: its value heads, a multiple of its key heads. Default: as many."""
    linear_key_dim: int | None = setting(None, 1)
    """qwen3_5: the size of one of its key heads. Default: `head_dim`."""
    linear_value_dim: int | None = setting(None, 1)
    """qwen3_5: the size of one of its value heads. Default: that of a key head."""
    linear_convolution: int = setting(4, 1, 64)
    """qwen3_5: the positions that its convolution sees."""
    tie_embeddings: bool = False
    """Use the embedding as the output matrix."""
    rope_theta: float = setting(10_000.0, 0, above=True)
    """Base of the rotary frequencies."""
    rope_fraction: float = setting(1.0, 0, 1, above=True)
    """qwen3_5: the share of a head's features that are rotated."""
    rope_scaling: Literal["none", "linear", "llama3", "yarn"] = "none"
    """Slow down every rotary frequency (linear) or only the low ones (llama3, yarn)."""
    rope_factor: float = setting(1.0, 0, above=True)
    """By how much `rope_scaling` slows them down."""
    rope_low_freq_factor: float = setting(1.0, 0, above=True)
    """llama3: frequencies with fewer turns than this in the original context are fully scaled."""
    rope_high_freq_factor: float = setting(4.0, 0, above=True)
    """llama3: frequencies with more turns than this in the original context are not scaled."""
    rope_original_context: int = setting(8192, 1)
    """llama3, yarn: the context length before scaling."""
    rope_beta_slow: float = setting(1.0, 0, above=True)
    """yarn: frequencies with fewer turns than this in the original context are fully scaled."""
    rope_beta_fast: float = setting(32.0, 0, above=True)
    """yarn: frequencies with more turns than this in the original context are not scaled."""
    rope_attention_factor: float | None = setting(None, 0, above=True)
    """yarn: what is rotated is multiplied by this. Default: 1 + ln(rope_factor) / 10."""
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
    """Recompute each block in the backward pass, to save memory: the same as recompute all."""
    recompute: Literal["auto", "none", "cheap", "ffn", "products", "all"] = setting(
        "auto", varies=_HOW
    )
    """What the backward pass computes again, each with those before it: norms, activations and
    gathered weights (cheap), the feed-forward's inner products (ffn), the other products, and
    attention (all). auto: the least that fits the devices."""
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
        if self.factory is not None and not named_code.is_name(self.factory):
            raise UserError(
                f"model.factory must be package.module:function, not {self.factory!r:.80}."
            )
        if self.remat and self.recompute not in ("auto", "all"):
            raise UserError(
                f"model.remat recomputes all, and model.recompute is {self.recompute}. Leave out "
                "one, or give --model.no-remat."
            )
        self._check_family()
        self._check_rope()
        stop_tokens(self.generation_settings)

    def _check_rope(self) -> None:
        if self.rotary_size % 2 or not self.rotary_size:
            raise UserError(
                f"model.rope_fraction must leave an even number of a head's {self.head_size} "
                f"features to rotate, and at least 2, not {self.rotary_size}."
            )
        if self.rope_scaling == "none" and self.rope_factor != 1:
            raise UserError("model.rope_factor needs model.rope_scaling: linear, llama3 or yarn.")
        if self.rope_low_freq_factor >= self.rope_high_freq_factor:
            raise UserError("model.rope_low_freq_factor must be below model.rope_high_freq_factor.")
        for name in "rope_beta_slow", "rope_beta_fast", "rope_attention_factor":
            if self.rope_scaling != "yarn" and getattr(self, name) != getattr(ModelConfig, name):
                raise UserError(f"model.{name} needs model.rope_scaling: yarn.")
        if self.rope_beta_slow > self.rope_beta_fast:
            raise UserError("model.rope_beta_slow must be at most model.rope_beta_fast.")
        if self.rope_scaling == "yarn" and self.rope_theta <= 1:
            raise UserError("model.rope_theta must be above 1 for yarn.")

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
        if self.period > self.layers:
            raise UserError(
                f"model.attention_every ({self.period}) must be at most model.layers "
                f"({self.layers})."
            )
        if (heads := self.linear_heads).values % heads.keys:
            raise UserError(
                f"model.linear_key_heads ({heads.keys}) must divide model.linear_value_heads "
                f"({heads.values})."
            )

    @property
    def traits(self) -> Family:
        return FAMILIES[self.family]

    @property
    def period(self) -> int:
        """`attention_every` with its default filled in. 1 if every block has attention."""
        if "attention_every" not in self.traits.own_settings:
            return 1
        return self.attention_every or min(4, self.layers)

    @property
    def stacks(self) -> dict[str, list[int]]:
        """The layers of each kind of block, by its key among the parameters."""
        period, layers = self.period, range(self.layers)
        stacks = {BLOCKS: [*layers[period - 1 :: period]]}
        if period > 1:
            stacks[LINEAR_BLOCKS] = [i for i in layers if (i + 1) % period]
        return stacks

    @property
    def slides(self) -> tuple[bool, ...]:
        """Whether each block with attention has the sliding window."""
        full = set(self.full_layers)
        return tuple(bool(self.sliding_window) and i not in full for i in self.stacks[BLOCKS])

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

    @property
    def rotary_size(self) -> int:
        """How many of a head's features are rotated: the first ones."""
        return int(self.head_size * self.rope_fraction)

    @property
    def linear_heads(self) -> LinearHeads:
        """The `linear_` settings with their defaults filled in."""
        keys, size = self.linear_key_heads or self.heads, self.linear_key_dim or self.head_size
        return LinearHeads(
            keys, self.linear_value_heads or keys, size, self.linear_value_dim or size
        )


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
