"""The inner learning rate, step by step."""

from typing import Any

import jax.numpy as jnp
import optax

from sparseloco_jax.training.config import Config


def decay_start(config: Config) -> int:
    """The steps that come before the rate begins to fall."""
    inner = config.inner
    if inner.schedule == "cosine":
        return inner.warmup_steps
    steps = config.steps // 5 if inner.decay_steps is None else inner.decay_steps
    return max(config.steps - steps, inner.warmup_steps)


def is_last_stable(config: Config, step: int) -> bool:
    """Whether the round after `step` begins wsd's decay. A longer run can branch from there."""
    start = decay_start(config)
    return config.inner.schedule == "wsd" and step <= start < step + config.sync_every


def schedule(config: Config, peak: Any = None) -> optax.Schedule:
    """A run that is shorter than its warm-up never reaches the peak."""
    inner, start = config.inner, decay_start(config)
    peak, steps = inner.learning_rate if peak is None else peak, max(config.steps - start, 1)
    if inner.schedule == "cosine":
        decay = optax.cosine_decay_schedule(peak, steps, inner.final_fraction)
    else:
        decay = optax.linear_schedule(peak, peak * inner.final_fraction, steps)

    def rate(step: Any) -> Any:
        warm = jnp.minimum((step + 1) / max(inner.warmup_steps, 1), 1)
        return warm * decay(jnp.maximum(step + 1 - start, 0))

    return rate
