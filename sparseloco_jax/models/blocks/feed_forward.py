"""The gated feed-forward layer."""

import jax

from sparseloco_jax.models.blocks.weights import Weight
from sparseloco_jax.models.config import ModelConfig, Params
from sparseloco_jax.models.sharding import project


def weights(config: ModelConfig, *copies: int) -> dict[str, Weight]:
    inward = Weight.matrix(*copies, config.width, config.ffn)
    # What is added to the residual stream starts small, so depth does not change its scale.
    down = Weight.matrix(*copies, config.ffn, config.width, additions=2 * config.layers)
    return {"gate": inward, "up": inward, "down": down}


def feed_forward(config: ModelConfig, params: Params, x_BxTxD: jax.Array) -> jax.Array:
    gate = config.traits.activation(project(x_BxTxD, params["gate"]))
    return project(gate * project(x_BxTxD, params["up"]), params["down"])
