"""What a block keeps for its backward pass, which computes the rest again."""

from collections.abc import Callable
from typing import Any

import jax

from sparseloco_jax.models.config import ModelConfig
from sparseloco_jax.models.sharding import GATHERED, is_sharded

ATTENTION, PRODUCT, HIDDEN = "attention", "product", "hidden"
"""The names of what attention gives, of a matrix product, and of a feed-forward's inner ones."""
KEPT = {
    "none": (ATTENTION, PRODUCT, HIDDEN, GATHERED),
    "cheap": (ATTENTION, PRODUCT, HIDDEN),
    "ffn": (ATTENTION, PRODUCT),
    "products": (ATTENTION,),
    "all": (),
}
"""For each value of `model.recompute`, from the quickest to the smallest."""


def policy(config: ModelConfig, sharded: bool) -> str:
    """A trainer settles "auto" by its devices' memory. Elsewhere it recomputes no product."""
    if config.remat:
        return "all"
    return ("cheap" if sharded else "none") if config.recompute == "auto" else config.recompute


def keeps_everything(config: ModelConfig) -> bool:
    return not is_sharded() and policy(config, False) == "none"


def recomputed(config: ModelConfig, layer: Callable[..., Any]) -> Callable[..., Any]:
    if keeps_everything(config):
        return layer
    kept = KEPT[policy(config, is_sharded())]
    named = jax.checkpoint_policies.save_only_these_names(*kept)

    def keeps(primitive: Any, *arguments: Any, **details: Any) -> bool:
        # What cuDNN's backward pass needs of its forward pass can be given no name.
        if primitive.name.startswith("dot_product_attention_fwd"):
            return ATTENTION in kept
        return named(primitive, *arguments, **details)

    return jax.checkpoint(layer, prevent_cse=False, policy=keeps)
