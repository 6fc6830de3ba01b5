"""A round's weights, clip factors and exponents, in arithmetic that every peer can repeat."""

import math
import statistics
from collections.abc import Collection, Sequence
from fractions import Fraction
from typing import NamedTuple

from sparseloco_jax.swarm.protocol.rules import Rules
from sparseloco_jax.swarm.protocol.shared_state import ONE, Measure

MOST_TOKENS = 4
"""Times the median, in a run that does not fix a round's tokens: they are a peer's own claim."""
SMALLEST_EXPONENT = -100
"""Keeps the average clear of denormals."""


class Weighing(NamedTuple):
    weights: tuple[int, ...]
    clips: tuple[int, ...]
    exponents: tuple[int, ...]


def weigh(
    rules: Rules, tokens: Sequence[int], measures: Sequence[Measure], dropped: Collection[int] = ()
) -> Weighing:
    """A payload that is empty, dropped, or clipped to nothing gets a weight of 0."""
    sent = [n for n, measure in enumerate(measures) if measure.squares and tokens[n]]
    weights, clips = [0] * len(measures), [ONE] * len(measures)
    if sent and rules.round_tokens != 0:
        most = rules.round_tokens or MOST_TOKENS * statistics.median_low(tokens[n] for n in sent)
        most = min(most, max(tokens[n] for n in sent))
        # A short round gives a small norm, which is scaled up so as not to clip the others. The
        # lower median, so that of two peers neither can raise the limit.
        median = statistics.median_low(
            measures[n].squares * Fraction(most, min(tokens[n], most)) ** 2 for n in sent
        )
        limit = Fraction(rules.settings.clip) ** 2 * median
        for n in sent:
            clips[n] = min(ONE, math.isqrt(limit * ONE**2 // measures[n].squares))
            if clips[n] and n not in dropped:
                weights[n] = max(1, ONE * min(tokens[n], most) // most)

    def exponent(peaks: Sequence[float]) -> int:
        # 24 bits times 17: the product is exact.
        peak = max(p * c / ONE if w else 0 for p, c, w in zip(peaks, clips, weights, strict=True))
        return max(math.frexp(peak)[1], SMALLEST_EXPONENT)

    exponents = map(exponent, zip(*(measure.peaks for measure in measures), strict=True))
    return Weighing(tuple(weights), tuple(clips), tuple(exponents))


def most_dropped(contributors: int) -> int:
    """Scores cannot be checked by others, so they may leave out only a minority."""
    return (contributors - 1) // 2
