"""The gated feed-forward layer."""

import jax
from flax import nnx

from sparseloco_jax.models.blocks.projection import Projection
from sparseloco_jax.models.blocks.weights import Weight
from sparseloco_jax.models.config import ModelConfig, Params


def weights(config: ModelConfig, *copies: int) -> dict[str, Weight]:
    inward = Weight.matrix(*copies, config.width, config.ffn)
    # What is added to the residual stream starts small, so depth does not change its scale.
    down = Weight.matrix(*copies, config.ffn, config.width, additions=2 * config.layers)
    return {"gate": inward, "up": inward, "down": down}


class FeedForward(nnx.Module):
    """down(activation(gate(x)) · up(x))."""

    def __init__(self, config: ModelConfig, params: Params) -> None:
        self.gate, self.up, self.down = (Projection(params[n]) for n in ("gate", "up", "down"))
        self.activation = config.traits.activation

    def __call__(self, x_BxTxD: jax.Array) -> jax.Array:
        return self.down(self.activation(self.gate(x_BxTxD)) * self.up(x_BxTxD))
