"""Payloads that are valid, and no honest work: copies, and those that move only a few weights.

Only the peer that seals a round screens it, so none of this is needed to replay one.
"""

import bisect
import functools
import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

from sparseloco_jax.swarm.protocol import weighing
from sparseloco_jax.swarm.protocol.shared_state import SKETCH, Measure

_FEWEST = SKETCH // 4
"""Smaller payloads can be alike by chance."""
CONCENTRATED = 20
"""Times fewer weights than the median payload."""
_as_dict = functools.lru_cache(64)(dict[int, float])
"""Each payload of a round meets every other."""


class Likeness(NamedTuple):
    """Of two payloads. Honest ones may have the same indices, but each has values of its own."""

    indices: float = 0.0
    """The share of the smaller one's that the other has too."""
    values: float = 0.0
    """The cosine between their values there, without its sign."""

    def reaches(self, threshold: "Likeness") -> bool:
        return self.indices >= threshold.indices and self.values >= threshold.values


COPY = Likeness(0.4, 0.99)
"""Below either, two payloads are never taken for copies."""
_WITHOUT_A_BASELINE = Likeness(0.9, 0.998)


def likeness(first: Measure, second: Measure) -> Likeness:
    """From their samples."""
    sketches = first.sketch, second.sketch
    # Above the end of a full sketch, nothing is known of that payload.
    end = min((sketch[-1][0] for sketch in sketches if len(sketch) == SKETCH), default=2**64)
    fewer = min(bisect.bisect_right(sketch, (end, math.inf)) for sketch in sketches)
    if fewer < _FEWEST:
        return Likeness()
    ours, theirs = map(_as_dict, sketches)
    both = ours.keys() & theirs.keys()
    x, y = [ours[index] for index in both], [theirs[index] for index in both]
    product, norms = sum(map(float.__mul__, x, y)), math.hypot(*x) * math.hypot(*y)
    return Likeness(len(both) / fewer, round(abs(product) / norms, 9) if norms else 0.0)


def copy_threshold(measures: Sequence[Measure]) -> Likeness:
    """Most of the way from how alike this round's payloads usually are to being the same.

    Honest payloads have much in common in the first rounds. The lower quartile of all pairs is an
    honest pair's figure even where most payloads are copies of one. But one payload of noise
    would pull it down, so it is taken without each payload in turn, and the highest counts.
    """
    sketched = [measure for measure in measures if len(measure.sketch) >= _FEWEST][:32]
    pairs = {
        (m, n): likeness(sketched[m], sketched[n])
        for m, n in itertools.combinations(range(len(sketched)), 2)
    }
    least = COPY if len(sketched) > 3 else _WITHOUT_A_BASELINE
    indices, values = [least.indices], [least.values]
    for left_out in range(len(sketched)) if len(sketched) > 3 else [None]:
        if len(rest := [alike for pair, alike in pairs.items() if left_out not in pair]) > 1:
            usual = Likeness(*(sorted(x)[len(x) // 4] for x in zip(*rest, strict=True)))
            indices.append(1 - (1 - usual.indices) / 2)
            values.append(1 - (1 - usual.values) / 4)
    return Likeness(max(indices), max(values))


def breadth(measure: Measure) -> float:
    """(Σv²)² / Σv⁴: how many weights carry the norm. It is n for n equal values."""
    return measure.squares**2 / measure.fourths if measure.fourths else 0.0


def concentrated(measures: Sequence[Measure], trusted: int) -> dict[int, str]:
    """Clipping bounds a payload's norm, which does far more harm in a few weights than in many."""
    widths = {n: width for n, width in enumerate(map(breadth, measures)) if width}
    usual = weighing.usual(widths, trusted) if widths else 0
    return {
        n: f"concentrated: its norm lies in about {width:,.0f} weights, the median in {usual:,.0f}"
        for n, width in widths.items()
        if width * CONCENTRATED < usual
    }
