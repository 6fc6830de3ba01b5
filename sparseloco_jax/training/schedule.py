"""The inner learning rate, step by step."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from sparseloco_jax.errors import UserError
from sparseloco_jax.training.config import Config

_Rate = Callable[[Any], Any]
"""From a number of steps to the rate of the last of them, without the warm-up."""
_SPENT = 0.01
"""At less than this share of its peak, more steps would learn nothing: the rate warms up again."""


class _Decay(NamedTuple):
    """How the rate falls from its peak to `final` times that, between two steps."""

    kind: str
    start: int
    end: int
    final: float

    def height(self, steps: Any) -> jax.Array:
        """From 1 at the start to 0 at the end."""
        left = jnp.clip((self.end - steps) / (self.end - self.start), 0, 1)
        return jnp.sin(jnp.pi / 2 * left) ** 2 if self.kind == "cosine" else left

    def plain(self, peak: Any) -> _Rate:
        """For a run that has followed no other."""
        if self.kind == "cosine":
            fall = optax.cosine_decay_schedule(peak, self.end - self.start, self.final)
        else:
            fall = optax.linear_schedule(peak, peak * self.final, self.end - self.start)
        return lambda steps: fall(jnp.maximum(steps - self.start, 0))

    def after(self, before: _Rate, at: int, peak: Any, warmup: int) -> _Rate:
        """`before` for `at` steps, then the rest of this decay, scaled to begin at that rate."""

        def rate(steps: Any) -> jax.Array:
            both, floor = before(jnp.append(steps, at)), peak * self.final
            earlier, reached = both[:-1].reshape(jnp.shape(steps)), both[-1]
            scaled = floor + (reached - floor) * self.height(steps) / self.height(at).clip(1e-30)
            warm = jnp.minimum((steps - at) / warmup, 1)
            renewed = reached + (self.plain(peak)(steps) - reached) * warm
            later = jnp.where(reached < _SPENT * peak, renewed, scaled)
            return jnp.where(steps > at, later, earlier)

        return rate


def _decay(config: Config) -> _Decay:
    inner = config.inner
    start = decay_start(config)
    return _Decay(inner.schedule, start, max(config.steps, start + 1), inner.final_fraction)


def _earlier(config: Config) -> list[tuple[int, _Decay]]:
    """The decays that the run has left, each after the step at which it did."""
    try:
        entries = (entry.split(",") for entry in config.inner.earlier_decays)
        return [(int(at), _Decay(kind, int(a), int(b), float(f))) for at, kind, a, b, f in entries]
    except ValueError as error:
        raise UserError(f"inner.earlier_decays is damaged: {error}.") from error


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


def continuing(config: Config, before: Config, step: int) -> Config:
    """`config`, for a run that has taken `step` steps under `before`. Its rate makes no jump."""
    entries, new = _earlier(before), _decay(config)
    if new != _decay(before):
        # A length that was given and not trained to, as by a typing error, leaves no trace.
        last = next((decay for at, decay in entries if at >= step), _decay(before))
        entries = [(at, decay) for at, decay in entries if at < step]
        if last != new and (entries or step > min(last.start, new.start)):
            entries.append((step, last))
    earlier = tuple(",".join(map(str, (at, *decay))) for at, decay in entries)
    return dataclasses.replace(
        config, inner=dataclasses.replace(config.inner, earlier_decays=earlier)
    )


def schedule(config: Config, peak: Any = None) -> optax.Schedule:
    """A run that is shorter than its warm-up never reaches the peak."""
    peak = config.inner.learning_rate if peak is None else peak
    warmup = max(config.inner.warmup_steps, 1)
    changes = _earlier(config)
    first, *later = [*(decay for _, decay in changes), _decay(config)]
    rate = first.plain(peak)
    for (at, _), decay in zip(changes, later, strict=True):
        rate = decay.after(rate, at, peak, warmup)
    return lambda step: jnp.minimum((step + 1) / warmup, 1) * rate(step + 1)
