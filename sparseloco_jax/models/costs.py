"""What a decoder's gradient costs in operations and in memory, from its settings alone."""

import jax
import jax.numpy as jnp

from sparseloco_jax.models.blocks.attention_kernels import QUERIES_AT_ONCE
from sparseloco_jax.models.blocks.delta_rule import CHUNK
from sparseloco_jax.models.blocks.experts import GROUPS_PER_EXPERT
from sparseloco_jax.models.config import BLOCKS, LINEAR_BLOCKS, ModelConfig
from sparseloco_jax.models.decoder import param_shapes


def _block_weights(config: ModelConfig, stack: str) -> int:
    leaves = jax.tree.leaves(param_shapes(config)[stack])
    return sum(x.size for x in leaves) // len(config.stacks[stack])


def _state_entries(config: ModelConfig) -> int:
    """Of one layer's recurrent state."""
    heads = config.linear_heads
    return heads.values * heads.key_size * heads.value_size


def flops_per_token(config: ModelConfig, length: int) -> float:
    """Six operations for each weight that a token passes, and twelve for each key that it sees.

    A recurrent state counts as three matrices: it is read with the key, written, and read again.
    """
    idle = max(config.experts - config.active_experts, 0) * 3 * config.width * config.ffn
    weights = config.vocab_size * config.width
    for stack, layers in config.stacks.items():
        state = 3 * _state_entries(config) if stack == LINEAR_BLOCKS else 0
        weights += len(layers) * (_block_weights(config, stack) - idle + state)
    windows = [min(config.sliding_window or length, length) if s else length for s in config.slides]
    keys = sum(window - window**2 / (2 * length) for window in windows)
    return 6 * weights + 12 * keys * config.heads * config.head_size


def activation_bytes(config: ModelConfig, sequences: int, length: int) -> int:
    """A rough figure for one device, with the weights that it gathers."""
    size = jnp.dtype(config.dtype).itemsize
    # A block keeps about ten arrays as wide as the model, and four as wide as its feed-forward.
    hidden, copies = 4 * config.ffn, 0
    if config.experts:
        rows = config.active_experts * (GROUPS_PER_EXPERT + 1) / GROUPS_PER_EXPERT
        hidden = int(rows * (hidden + 2 * config.width))
        copies = (GROUPS_PER_EXPERT + 1) * config.experts * config.width * config.ffn
    block = size * (10 * config.width + hidden)
    if config.attention == "xla" or config.dtype == "float32":
        block += 8 * config.heads * min(length, QUERIES_AT_ONCE)
    blocks, passing = {BLOCKS: block}, 0
    if LINEAR_BLOCKS in config.stacks:
        heads = config.linear_heads
        own = heads.features + 6 * heads.values * heads.value_size
        blocks[LINEAR_BLOCKS] = size * (6 * config.width + hidden + own)
        # The delta rule is computed again, so its float32 arrays exist for one layer at a time.
        of_heads = heads.values * 6 * (CHUNK + heads.key_size + heads.value_size)
        passing = 4 * (2 * _state_entries(config) // CHUNK + of_heads)
    if config.remat:
        kept = size * config.width * config.layers + max(blocks.values()) + passing
    else:
        kept = sum(blocks[stack] * len(layers) for stack, layers in config.stacks.items()) + passing
    logits = 8 * min(length, config.loss_chunk) * config.vocab_size
    largest_block = max(_block_weights(config, stack) for stack in config.stacks)
    largest = max(largest_block + copies, config.vocab_size * config.width)
    return sequences * (length * kept + logits) + 2 * size * largest  # With its gradient.
