"""AdamW."""

from typing import Any

import optax

from sparseloco_jax.training.config import InnerConfig


def direction(config: InnerConfig, labels: Any) -> optax.GradientTransformation:
    return optax.scale_by_adam(config.b1, config.b2)
