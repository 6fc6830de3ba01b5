"""Payloads that are valid, and no honest work: copies, and those that move only a few weights.

Only the peer that seals a round screens it, so none of this is needed to replay one.
"""

import bisect
import functools
import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from sparseloco_jax.swarm.protocol import weighing
from sparseloco_jax.swarm.protocol.verdicts import ENTRY, SKETCH, Measure

_FEWEST = SKETCH // 4
"""Smaller payloads can be alike by chance."""
CONCENTRATED = 20
"""Times fewer weights than the median payload."""


class Likeness(NamedTuple):
    """Of two payloads. Honest ones may have the same indices, but each has values of its own."""

    indices: float = 0.0
    """The share of the smaller one's that the other has too."""
    values: float = 0.0
    """The cosine between their values there, without its sign and the twentieth that fit worst."""

    def reaches(self, threshold: "Likeness") -> bool:
        return self.indices >= threshold.indices and self.values >= threshold.values


COPY = Likeness(0.4, 0.99)
"""Below either, two payloads are never taken for copies."""
_WITHOUT_A_BASELINE = Likeness(0.9, 0.998)


def likeness(first: Measure, second: Measure) -> Likeness:
    """From their samples."""
    ours, theirs = sketches = first.entries, second.entries
    if min(len(ours), len(theirs)) < _FEWEST:
        return Likeness()
    # Above the end of a full sketch, nothing is known of that payload.
    end = min((x["hash"][-1] for x in sketches if len(x) == SKETCH), default=np.uint64(2**64 - 1))
    if (fewer := min(int(x["hash"].searchsorted(end, "right")) for x in sketches)) < _FEWEST:
        return Likeness()
    places = theirs["hash"].searchsorted(ours["hash"]) % len(theirs)
    both = theirs["hash"][places] == ours["hash"]
    x, y = ours["value"][both], theirs["value"][places[both]]
    if not len(x):
        return Likeness()
    fitting = np.argsort(abs(x * (x @ y) - y * (x @ x)))[: len(x) - len(x) // 20]
    share, x, y = len(x) / fewer, x[fitting], y[fitting]
    return Likeness(share, round(float(abs(x @ y) / np.linalg.norm(x) / np.linalg.norm(y)), 9))


@functools.lru_cache(maxsize=512)
def _start(sketch: bytes) -> tuple[list[int], frozenset[int]]:
    hashes = np.frombuffer(sketch, ENTRY)["hash"][: SKETCH // 8].tolist()
    return hashes, frozenset(hashes)


def plainly_unlike(first: Measure, second: Measure) -> bool:
    """Whether under half of their samples' first entries are shared. It is far cheaper to ask.

    Of payloads that share four fifths of their indices, that is so once in 10⁷ times.
    """
    (ours, our_set), (theirs, their_set) = _start(first.sketch), _start(second.sketch)
    if not (ours and theirs):
        return True
    fewer = min(bisect.bisect(ours, theirs[-1]), bisect.bisect(theirs, ours[-1]))
    return fewer >= SKETCH // 16 and 2 * len(our_set & their_set) < fewer


def copy_threshold(measures: Sequence[Measure]) -> Likeness:
    """Most of the way from how alike this round's payloads usually are to being the same.

    Honest payloads have much in common in the first rounds. The lower quartile of all pairs is an
    honest pair's figure even where most payloads are copies of one. But one payload of noise
    would pull it down, so it is taken without each payload in turn, and the highest counts.
    """
    sketched = [measure for measure in measures if len(measure.entries) >= _FEWEST][:32]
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
