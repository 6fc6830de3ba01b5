"""Payloads that are valid, and no honest work: copies, and those that move only a few weights.

Only the peer that seals a round screens it, so none of this is needed to replay one.
"""

import bisect
import functools
import itertools
import statistics
from collections.abc import Sequence

from sparseloco_jax.swarm.protocol.shared_state import SKETCH, Measure

COPY = 0.4
"""The share of their indices below which two payloads are never taken for copies."""
_WITHOUT_A_BASELINE = 0.9
_FEWEST = SKETCH // 4
"""Smaller payloads can be alike by chance."""
CONCENTRATED = 20
"""Times fewer weights than the median payload."""
_as_set = functools.lru_cache(64)(frozenset[int])
"""Each payload of a round meets every other."""


def shared(first: Measure, second: Measure) -> float:
    """The share of the smaller payload's indices that the other has too, from their samples."""
    sketches = first.sketch, second.sketch
    if min(map(len, sketches)) < _FEWEST:
        return 0.0
    # Above the end of a full sketch, nothing is known of that payload.
    end = min((sketch[-1] for sketch in sketches if len(sketch) == SKETCH), default=2**64)
    fewer = min(bisect.bisect_right(sketch, end) for sketch in sketches)
    both = _as_set(first.sketch).intersection(second.sketch)
    return len(both) / fewer if fewer >= _FEWEST else 0.0


def copy_threshold(measures: Sequence[Measure]) -> float:
    """Halfway from what this round's payloads usually share to all, and at least `COPY`.

    Honest payloads have much in common in the first rounds. The lower quartile of all pairs is an
    honest pair's figure even where most payloads are copies of one.
    """
    sketched = [measure for measure in measures if len(measure.sketch) >= _FEWEST][:32]
    if len(sketched) < 3:
        return _WITHOUT_A_BASELINE
    shares = sorted(itertools.starmap(shared, itertools.combinations(sketched, 2)))
    return max(COPY, (1 + shares[len(shares) // 4]) / 2)


def breadth(measure: Measure) -> float:
    """(Σv²)² / Σv⁴: how many weights carry the norm. It is n for n equal values."""
    return measure.squares**2 / measure.fourths if measure.fourths else 0.0


def concentrated(measures: Sequence[Measure]) -> dict[int, str]:
    """Clipping bounds a payload's norm, which does far more harm in a few weights than in many."""
    widths = {n: width for n, width in enumerate(map(breadth, measures)) if width}
    usual = statistics.median_high(widths.values() or [0])
    return {
        n: f"concentrated: its norm lies in about {width:,.0f} weights, the median in {usual:,.0f}"
        for n, width in widths.items()
        if width * CONCENTRATED < usual
    }
