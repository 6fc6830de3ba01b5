"""What a decoder's gradient costs in operations and in memory, from its settings alone."""

import functools
import math
from typing import NamedTuple

import jax.numpy as jnp

from sparseloco_jax.models.blocks.attention_kernels import QUERIES_AT_ONCE
from sparseloco_jax.models.blocks.delta_rule import CHUNK
from sparseloco_jax.models.blocks.groups import GROUPS_PER_EXPERT, GROUPS_PER_OWN_EXPERT
from sparseloco_jax.models.config import LINEAR_BLOCKS, ModelConfig
from sparseloco_jax.models.decoder import weights
from sparseloco_jax.models.recompute import ATTENTION, HIDDEN, KEPT, PRODUCT, policy
from sparseloco_jax.models.sharding import COLUMNS, GATHERED, Ways

_ONE_DEVICE = Ways()
_weights = functools.lru_cache(8)(weights)


class Counts(NamedTuple):
    """Weights: of all blocks but for their experts, of those, and of the output matrix."""

    dense: int
    experts: int
    head: int


def _block_weights(config: ModelConfig, stack: str) -> int:
    return sum(math.prod(weight.shape[1:]) for weight in _weights(config)[stack].values())


def weight_counts(config: ModelConfig) -> Counts:
    blocks = sum(len(own) * _block_weights(config, stack) for stack, own in config.stacks.items())
    experts = config.layers * config.experts * 3 * config.width * config.ffn
    return Counts(blocks - experts, experts, config.vocab_size * config.width)


def _state_entries(config: ModelConfig) -> int:
    """Of one layer's recurrent state."""
    heads = config.linear_heads
    return heads.values * heads.key_size * heads.value_size


def _attention_flops(config: ModelConfig, length: int) -> float:
    """Of one token's forward pass."""
    windows = [min(config.sliding_window or length, length) if s else length for s in config.slides]
    keys = sum(window - window**2 / (2 * length) for window in windows)
    return 4 * keys * config.heads * config.head_size


def flops_per_token(config: ModelConfig, length: int) -> float:
    """Six operations for each weight that a token passes, and twelve for each key that it sees.

    A recurrent state counts as three matrices: it is read with the key, written, and read again.
    """
    idle = max(config.experts - config.active_experts, 0) * 3 * config.width * config.ffn
    weights = config.vocab_size * config.width
    for stack, layers in config.stacks.items():
        state = 3 * _state_entries(config) if stack == LINEAR_BLOCKS else 0
        weights += len(layers) * (_block_weights(config, stack) - idle + state)
    return 6 * weights + 3 * _attention_flops(config, length)


def _rows_of_a_token(config: ModelConfig, ways: Ways) -> float:
    """That pass through a feed-forward layer, with the experts' padding."""
    groups = GROUPS_PER_OWN_EXPERT if ways.expert > 1 else GROUPS_PER_EXPERT
    return config.active_experts * (1 + 1 / groups) if config.experts else 1


def extra_flops_per_token(config: ModelConfig, length: int, ways: Ways, recompute: str) -> float:
    """What is computed again under that policy, and the experts' padding."""
    kept, rows = KEPT[recompute], _rows_of_a_token(config, ways)
    matrix = config.layers * config.width * config.ffn
    extra = 18 * matrix * (rows - config.active_experts) if config.experts else 0
    if HIDDEN not in kept or ways.expert > 1:
        extra += 4 * matrix * rows
    if PRODUCT not in kept:
        extra += 2 * (weight_counts(config).dense - (0 if config.experts else 3 * matrix))
    return extra + (ATTENTION not in kept) * _attention_flops(config, length)


def _copied_weights(config: ModelConfig, ways: Ways) -> float:
    """Of one layer's matrices, a copy for each group of tokens."""
    groups = 1 + (GROUPS_PER_OWN_EXPERT if ways.expert > 1 else GROUPS_PER_EXPERT)
    return groups * weight_counts(config).experts / config.layers / ways.expert / ways.tensor


def expert_copy_bytes(config: ModelConfig, ways: Ways) -> float:
    """Read and written for those copies and their gradients, in one part of a batch."""
    return 24 * config.layers * _copied_weights(config, ways)


def _named(config: ModelConfig, stack: str, ways: Ways) -> dict[str, float]:
    """The numbers that one token has in one block, under each name that a policy may keep."""
    products = [
        weight.shape[-1] / (ways.tensor if weight.cut == COLUMNS else 1)
        for name, weight in _weights(config)[stack].items()
        if len(weight.shape) == 3 and name not in ("gate", "up", "down")
    ]
    hidden = 2 * config.ffn * _rows_of_a_token(config, ways) / ways.tensor
    attention = config.heads * config.head_size / ways.tensor
    if stack == LINEAR_BLOCKS:
        attention = config.linear_heads.values * config.linear_heads.value_size
    return {
        ATTENTION: attention,
        PRODUCT: sum(products) + config.traits.output_norms * config.width,
        HIDDEN: ways.expert * config.width if ways.expert > 1 else hidden,
    }


def _whole_block(config: ModelConfig, stack: str, length: int, ways: Ways) -> float:
    """The bytes that one token has in one block, where nothing is computed again."""
    size, rows = jnp.dtype(config.dtype).itemsize, _rows_of_a_token(config, ways)
    # About ten arrays as wide as the model, and four as wide as its feed-forward.
    hidden = 4 * config.ffn * rows / ways.tensor + bool(config.experts) * 2 * config.width * rows
    if stack == LINEAR_BLOCKS:
        heads = config.linear_heads
        return size * (
            6 * config.width + hidden + heads.features + 6 * heads.values * heads.value_size
        )
    plain = config.attention == "xla" or config.dtype == "float32"
    scores = 8 * config.heads / ways.tensor * min(length, QUERIES_AT_ONCE)
    return size * (10 * config.width + hidden) + plain * scores


def activation_bytes(
    config: ModelConfig, sequences: int, length: int, ways: Ways = _ONE_DEVICE
) -> int:
    """A rough figure for one device, with the weights that it gathers."""
    size, counts = jnp.dtype(config.dtype).itemsize, weight_counts(config)
    sharded, tokens = ways.devices > ways.data, sequences * length
    recompute = policy(config, sharded)
    whole = {stack: _whole_block(config, stack, length, ways) for stack in config.stacks}
    blocks = size * (counts.dense + counts.experts / ways.expert) / ways.tensor
    if recompute == "none" and not sharded:
        kept = tokens * sum(whole[stack] * len(own) for stack, own in config.stacks.items())
        kept += blocks * (size < 4)  # The weights, cast.
    else:
        kept = blocks * (GATHERED in KEPT[recompute])
        for stack, own in config.stacks.items():
            named = (
                n for name, n in _named(config, stack, ways).items() if name in KEPT[recompute]
            )
            kept += tokens * size * len(own) * (config.width + sum(named))

    # Beside what is kept, there is either one block's backward pass or the loss.
    block = tokens * max(whole.values()) + 3 * blocks / config.layers
    block += size * _copied_weights(config, ways) * (0.5 if ways.expert > 1 else 1)
    if LINEAR_BLOCKS in config.stacks:  # The delta rule is always computed again, in float32.
        heads = config.linear_heads
        of_heads = heads.values * 6 * (CHUNK + heads.key_size + heads.value_size)
        block += tokens * 4 * (2 * _state_entries(config) // CHUNK + of_heads)
    logits = sequences * min(length, config.loss_chunk) * config.vocab_size
    loss = ((4 + size) * logits + (4 + 2 * size) * counts.head) / ways.tensor
    return round(kept + max(block, loss))
