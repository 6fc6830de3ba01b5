"""From settings to the model that they name."""

from functools import cache, partial

import jax

from sparseloco_jax import named_code
from sparseloco_jax.models import costs, decoder, objective
from sparseloco_jax.models.config import ModelConfig
from sparseloco_jax.models.factory import from_factory
from sparseloco_jax.models.interface import Model


@cache
def build(config: ModelConfig) -> Model:
    """Refuses a factory that the user has not named: see `named_code`."""
    if config.factory is not None:
        return from_factory(named_code.load(config.factory, "model.factory"), config)
    return Model(
        config.vocab_size,
        partial(decoder.init_params, config),
        partial(objective.batch_loss, config),
        partial(decoder.param_specs, config),
        jax.tree.map(lambda weight: weight.label, decoder.weights(config)),
        partial(costs.flops_per_token, config),
        partial(costs.activation_bytes, config),
    )
