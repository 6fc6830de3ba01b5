"""Telling a bad payload from an unlucky one, by the falls in held-out loss of recent rounds."""

import itertools
import math
import statistics
from collections.abc import Mapping
from typing import NamedTuple

_KEPT = 32
"""Scorings, from which the part of chance is estimated."""
_RECORD = 5
"""A peer's last scorings, by which it is judged."""


class _Scoring(NamedTuple):
    round: int
    gains: Mapping[str, float]
    trusted: float
    usual: float
    low: frozenset[str]


class Scores:
    def __init__(self) -> None:
        self._past: list[_Scoring] = []
        self.out: set[str] = set()

    @property
    def chance(self) -> float:
        """How far a gain may fall short by luck alone. No peer but the trusted one has a say."""
        # Gains shrink as training goes on, so only their rises are chance.
        rises = [max(b.trusted - a.trusted, 0) for a, b in itertools.pairwise(self._past)]
        return 5 * statistics.fmean(rises or [0])

    def doubted(
        self, round: int, gains: Mapping[str, float], owed: Mapping[str, float], trusted: str
    ) -> list[str]:
        """The peers whose payloads do worse than chance explains, the worst first.

        `owed` is the share of the usual gain that each would have if it were honest, at least.
        Once gains are small, an honest one is now and then low, while a bad peer's are so in a row.
        """
        median = statistics.median_high(gains.values())
        own = gains.get(trusted, median)
        usual = own if len(gains) == 2 else median
        # A peer that was left out must then do about as well as the others.
        bars = {peer: owed[peer] * usual * (0.7 if peer in self.out else 0.2) for peer in gains}
        low = (peer for peer, gain in gains.items() if gain < min(bars[peer], 1.5 * usual))
        now = _Scoring(round, gains, own, usual, frozenset(low))
        self._past = [*(past for past in self._past[1 - _KEPT :] if past.round < round), now]
        chance = self.chance

        def is_bad(peer: str) -> bool:
            record = [past for past in self._past if peer in past.gains][-_RECORD:]
            size = statistics.fmean(abs(past.usual) for past in record)
            behind = [past.usual - past.gains[peer] for past in record]
            often = sum(peer in past.low for past in record) > len(record) / 2
            steadily = statistics.fmean(behind) > chance / math.sqrt(len(record))
            plainly = behind[-1] > max(2 * size, 1.5 * chance)
            return plainly or (steadily and often)

        bad = set(filter(is_bad, now.low))
        self.out = self.out - gains.keys() | bad
        return sorted(bad, key=lambda peer: (gains[peer], peer))
