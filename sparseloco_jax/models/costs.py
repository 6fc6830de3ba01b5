"""What a decoder's gradient costs in operations and in memory, from its settings alone."""

import jax
import jax.numpy as jnp

from sparseloco_jax.models.blocks.attention_kernels import QUERIES_AT_ONCE
from sparseloco_jax.models.blocks.experts import GROUPS_PER_EXPERT
from sparseloco_jax.models.config import ModelConfig
from sparseloco_jax.models.decoder import param_shapes


def _block_weights(config: ModelConfig) -> int:
    return sum(x.size for x in jax.tree.leaves(param_shapes(config)["blocks"])) // config.layers


def flops_per_token(config: ModelConfig, length: int) -> float:
    """Six operations for each weight that a token passes, and twelve for each key that it sees."""
    idle = max(config.experts - config.active_experts, 0) * 3 * config.width * config.ffn
    weights = config.layers * (_block_weights(config) - idle) + config.vocab_size * config.width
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
    kept = size * config.width * config.layers + block if config.remat else block * config.layers
    logits = 8 * min(length, config.loss_chunk) * config.vocab_size
    largest = max(_block_weights(config) + copies, config.vocab_size * config.width)
    return sequences * (length * kept + logits) + 2 * size * largest  # With its gradient.
