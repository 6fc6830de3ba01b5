"""From settings to the model that they name."""

import functools
import math

import jax

from sparseloco_jax.models import llama, objective, sharding
from sparseloco_jax.models.config import ModelConfig, param_shapes
from sparseloco_jax.models.interface import Label, Model


@functools.cache
def build(config: ModelConfig) -> Model:
    shapes = param_shapes(config)
    labels = jax.tree.map_with_path(
        lambda path, x: Label(not path[-1].key.endswith("_norm"), (1, 2) if x.ndim == 3 else None),
        shapes,
    )

    def flops_per_token(length: int) -> float:
        """Six operations for each weight, and those of causal attention."""
        weights = sum(math.prod(x.shape) for x in jax.tree.leaves(shapes["blocks"]))
        attention = config.layers * length * config.heads * config.head_size
        return 6 * (weights + config.vocab_size * config.width + attention)

    return Model(
        config.vocab_size,
        functools.partial(llama.init_params, config),
        lambda params, batch: (objective.loss(config, params, batch.tokens), {}),
        functools.partial(sharding.param_specs, config),
        labels,
        flops_per_token,
    )
