"""What to set H, k, `keep` and the fragments to, so that a link leaves time to train."""

import functools
import itertools
import math
from collections.abc import Callable
from typing import NamedTuple

from sparseloco_jax import settings
from sparseloco_jax.training.config import Config
from sparseloco_jax.transforms import rule

FEWEST_ROUNDS = 15
_SENDS_PER_WEIGHT = 3.75

# In order of preference. docs/results.md has what longer rounds and `keep` cost.
_ROUND_LENGTHS = (15, 30, 50, 100, 250)
_KEPT_OF_4096 = ((128, 0), (64, 0), (128, 512), (64, 256))
_OVERLAPPED_FRAGMENTS = (8, 4, 2, 1)


class Seconds(NamedTuple):
    """Of a round's exchanges."""

    whole: float
    blocking: float
    """The part that no overlap can hide."""


class Suggestion(NamedTuple):
    sync_every: int
    k: int
    keep: int
    fragments: int
    overlap: bool
    training_share: float
    decay: float
    step_ahead: float
    """The defaults that these settings bring."""


def least_k(config: Config) -> int:
    """The k, in eights, at which the run's payloads could hold each weight a few times."""
    chunk_size = config.compress.chunk_size
    k = _SENDS_PER_WEIGHT * chunk_size / (config.rounds * config.replicas)
    return min(8 * math.ceil(k / 8), chunk_size)


def _round_lengths(steps: int) -> list[int]:
    """Those that leave the run enough rounds."""
    longest = max(1, steps // FEWEST_ROUNDS)
    return [length for length in _ROUND_LENGTHS if length <= longest] or [longest]


def suggest(
    config: Config,
    step_seconds: float,
    exchange: Callable[[Config], Seconds],
    target_share: float,
    can_overlap: bool = False,
) -> Suggestion:
    """The first settings that reach the target, or else those that come nearest."""
    size, lengths, found = config.compress.chunk_size, _round_lengths(config.steps), []
    config = settings.updated(config, {"fragments": 1, "sync_every": lengths[0]})
    compress = config.compress
    can_thin = compress.selection == "top_k" and compress.scheme != "published"
    most = 1 if config.mesh.offload else config.sync_every
    ways = [(1, False), *((n, True) for n in _OVERLAPPED_FRAGMENTS if can_overlap and n <= most)]

    @functools.cache
    def seconds(k: int, keep: int, fragments: int) -> Seconds:
        changes = {"fragments": fragments, "compress": {"k": k}, "outer": {"keep": keep}}
        return exchange(settings.updated(config, changes))

    for length, (kept, thinned), way in itertools.product(lengths, _KEPT_OF_4096, ways):
        k = max(kept * size // 4096, least_k(settings.updated(config, {"sync_every": length})))
        keep, (fragments, overlap) = min(k * thinned // kept, size) * can_thin, way
        training, (whole, blocking) = length * step_seconds, seconds(k, keep, fragments)
        share = training / (max(training + blocking, whole) if overlap else training + whole)
        feedback = rule.PUBLISHED if config.outer.stride == 0 else rule.feedback(length, k / size)
        found.append(Suggestion(length, k, keep, fragments, overlap, share, *feedback))
        if share >= target_share:
            return found[-1]
    return max(found, key=lambda suggestion: suggestion.training_share)
