"""The inner optimizer: clip, find a direction, decay the weights, and scale by the rate."""

from typing import Any

import jax
import optax

from sparseloco_jax import named_code
from sparseloco_jax.errors import UserError
from sparseloco_jax.training.config import InnerConfig
from sparseloco_jax.training.optimizers import adamw, muon, named

DIRECTIONS = {"adamw": adamw.direction, "muon": muon.direction}


def clip(config: InnerConfig) -> optax.GradientTransformation:
    return optax.clip_by_global_norm(config.clip_norm) if config.clip_norm else optax.identity()


def _decayed(labels: Any) -> Any:
    return jax.tree.map(lambda label: label.decays, labels)


def descent(config: InnerConfig, labels: Any, rate: optax.Schedule) -> optax.GradientTransformation:
    decay = optax.add_decayed_weights(config.weight_decay, lambda _: _decayed(labels))
    return optax.chain(decay, optax.scale_by_learning_rate(rate))


def build(config: InnerConfig, labels: Any, rate: optax.Schedule) -> optax.GradientTransformation:
    if named_code.is_name(config.optimizer):
        return optax.chain(clip(config), named.optimizer(config, lambda _: _decayed(labels), rate))
    if config.optimizer not in DIRECTIONS:
        raise UserError(
            f"inner.optimizer must be one of {', '.join(DIRECTIONS)}, or a name such as "
            f"optax:lion, not {config.optimizer!r}."
        )
    direction = DIRECTIONS[config.optimizer](config, labels)
    return optax.chain(clip(config), direction, descent(config, labels, rate))
