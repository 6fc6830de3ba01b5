"""What to set k, β and the step ahead to. docs/results.md has the measurements behind it."""

import math
from typing import NamedTuple

import numpy as np

from sparseloco_jax.training.config import Config

FEWEST_ROUNDS = 15
_TESTED = {"steps a round": (15, 100), "rounds": (FEWEST_ROUNDS, 100), "replicas": (4, 20)}

_SENDS_PER_WEIGHT = 3.75
# The best β at α = 1, for 8 replicas in runs of one length, which cannot tell long rounds from few.
_LENGTHS, _ROUNDS, _DECAYS = (15, 50, 100), (100, 30, 15), (0.9, 0.85, 0.85)
_REPLICAS, _STEPS_AHEAD = (8, 20), (0.4, 0.0)
_DECAY_OF_MANY = 0.65


class Feedback(NamedTuple):
    """How a replica uses its error buffer."""

    decay: float
    step_ahead: float


PUBLISHED = Feedback(0.95, 0.0)


def rounds(config: Config) -> int:
    return -(-config.steps // config.sync_every)


def untested(config: Config) -> list[str]:
    """How the run's length and size lie outside those that the rule was measured on."""
    own = config.sync_every, rounds(config), config.replicas
    return [
        f"{name}: {value:,}, tested from {low} to {high}"
        for value, (name, (low, high)) in zip(own, _TESTED.items(), strict=True)
        if not low <= value <= high
    ]


def _is_tested_recipe(config: Config) -> bool:
    compress, outer = config.compress, config.outer
    choices = compress.selection, compress.scheme, outer.over, config.inner.optimizer
    usual_decay = compress.decay is None or _DECAY_OF_MANY <= compress.decay <= PUBLISHED.decay
    usual = choices == ("top_k", "lloyd", "senders", "adamw")
    return usual and usual_decay and not outer.momentum and not config.init


def feedback(config: Config) -> Feedback:
    """SparseLoCo's β and step ahead: the paper's, but where others were measured to be better."""
    if untested(config) or not _is_tested_recipe(config):
        return PUBLISHED
    by_length = np.interp(config.sync_every, _LENGTHS, _DECAYS)
    by_rounds = np.interp(rounds(config), _ROUNDS[::-1], _DECAYS[::-1])
    ends = (max(by_length, by_rounds), _DECAY_OF_MANY), _STEPS_AHEAD
    return Feedback(*(round(float(np.interp(config.replicas, _REPLICAS, x)), 2) for x in ends))


def least_k(config: Config) -> int:
    """The k, in eights, at which the run's payloads could hold each weight a few times."""
    chunk_size = config.compress.chunk_size
    k = _SENDS_PER_WEIGHT * chunk_size / (rounds(config) * config.replicas)
    return min(8 * math.ceil(k / 8), chunk_size)
