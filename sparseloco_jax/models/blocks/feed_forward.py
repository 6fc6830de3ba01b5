"""The gated feed-forward layer."""

import jax
from flax import nnx

from sparseloco_jax.models.blocks.projection import Projection
from sparseloco_jax.models.blocks.weights import Weight
from sparseloco_jax.models.config import ModelConfig, Params
from sparseloco_jax.models.recompute import HIDDEN
from sparseloco_jax.models.sharding import COLUMNS, ROWS


def weights(config: ModelConfig, *copies: int) -> dict[str, Weight]:
    inward = Weight.matrix(*copies, config.width, config.ffn)
    # What is added to the residual stream starts small, so depth does not change its scale.
    down = Weight.matrix(*copies, config.ffn, config.width, additions=2 * config.layers)
    return {"gate": inward, "up": inward, "down": down}


class FeedForward(nnx.Module):
    """down(activation(gate(x)) · up(x))."""

    def __init__(self, config: ModelConfig, params: Params) -> None:
        self.gate, self.up = (Projection(params[n], None, COLUMNS, HIDDEN) for n in ("gate", "up"))
        self.down = Projection(params["down"], cut=ROWS)
        self.activation = config.traits.activation

    def __call__(self, x_BxTxD: jax.Array) -> jax.Array:
        return self.down(self.activation(self.gate(x_BxTxD)) * self.up(x_BxTxD))
