"""Where a new run's first state comes from."""

import functools

from sparseloco_jax import models
from sparseloco_jax.training.engine import Engine
from sparseloco_jax.training.state import TrainState


def initial_state(engine: Engine) -> TrainState:
    """The state before the first step, born in its shards."""
    config = engine.config
    if config.init is None:
        return engine.random_state(config.seed)
    return engine.state_from(functools.partial(models.load_pretrained, config.init, config.model))
