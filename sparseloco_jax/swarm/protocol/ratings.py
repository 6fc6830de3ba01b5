"""What the manifests say of each peer: its rating, the work that it has shown, and its misses."""

import collections
import math
import statistics
from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple

from openskill.models import PlackettLuce, PlackettLuceRating

from sparseloco_jax.swarm.protocol import walk
from sparseloco_jax.swarm.protocol.actions import Steps
from sparseloco_jax.swarm.protocol.log import Log
from sparseloco_jax.swarm.protocol.records import NOT_ITS_TURN, Manifest

ROUNDS = 1000
"""That a rating looks back, by default."""
TRIAL = 10
"""Scored rounds before a rating is held against a peer."""
_CHEATS = "copy:", "concentrated:"
_FEWEST, _MOST = 3, 8
"""Of a peer's last checks, on which the work that it has shown rests."""
_MANY = 5
"""Of fewer peers, one could set the yardstick, so the trusted one does."""
_TELLING = 0.4
"""Of a round's yardstick. If the usual peer shows less, the checks are mostly chance."""
_LONGEST_REST = 16


class Rating(NamedTuple):
    mu: float
    """The estimate of a peer's skill. It starts at 25."""
    sigma: float
    """Its uncertainty."""
    scored: int
    """The rounds that it rests on."""

    @property
    def value(self) -> float:
        """What the skill is nearly sure to exceed. It starts at 0, so a new key gains nothing."""
        return self.mu - 3 * self.sigma


def merits(manifest: Manifest) -> dict[str, float]:
    """What ranks a round's payloads. A cheat's, and an empty one's, is the lowest.

    Where work was checked it is the lower of two places, in score and in work shown: a blend of
    others' payloads has the best score, and a few steps that are blown up show some work.
    """
    found = {c.offer.peer: c.score for c in manifest.contributions if isinstance(c.score, float)}
    shown = {c.offer.peer: c.shown for c in manifest.contributions if c.shown is not None}
    if len(peers := [peer for peer in found if peer in shown]) > 1:
        places = {p: [sum(x[q] < x[p] for q in peers) for x in (found, shown)] for p in peers}
        found = {peer: min(both) + both[1] / len(peers) for peer, both in places.items()}
    cheats = (e.peer for e in manifest.exclusions if e.peer and e.reason.startswith(_CHEATS))
    return found and found | dict.fromkeys([*cheats, *_empty(manifest)], -math.inf)


def _empty(manifest: Manifest) -> set[str]:
    """The peers that took a place for a payload that was not even worth scoring."""
    return {c.offer.peer for c in manifest.contributions if not c.weight and c.score is None}


class Standings:
    """Up to the round before `next`. Only a sealer's choices rest on them, so peers may differ."""

    def __init__(self) -> None:
        self.next, self._model = 0, PlackettLuce()
        self.ratings: dict[str, Rating] = {}
        self._skills: dict[str, PlackettLuceRating] = collections.defaultdict(self._model.rating)
        self._shown: dict[str, list[float]] = {}
        self._misses = collections.Counter[str]()

    def rate(self, scores: Mapping[str, float]) -> None:
        """Only their order counts, as gains shrink in time."""
        if len(scores) < 2:
            return
        best_first = sorted(scores.values(), reverse=True)
        ranks = [float(best_first.index(score)) for score in scores.values()]
        rated = self._model.rate([[self._skills[peer]] for peer in scores], ranks=ranks)
        for peer, (skill,) in zip(scores, rated, strict=True):
            self._skills[peer] = skill
            self.ratings[peer] = Rating(skill.mu, skill.sigma, self.of(peer).scored + 1)

    def of(self, peer: str) -> Rating:
        return self.ratings.get(peer) or Rating(0, 0, 0)

    def add(self, manifest: Manifest) -> None:
        self.rate(merits(manifest))
        self.next, counted = manifest.round + 1, {c.offer.peer: c for c in manifest.contributions}
        shown = {peer: c.shown for peer, c in counted.items() if c.shown is not None}
        values = sorted(shown.values()) or [0]
        usual = shown.get(manifest.trusted or "", statistics.median_low(values))
        # A quarter from the top, as most of a sample may be riding free.
        if (usual := values[3 * len(values) // 4] if len(values) >= _MANY else usual) > 0:
            for peer, value in shown.items():
                share = min(max(value / usual, -2), 2)
                self._shown[peer] = [*self._shown.get(peer, ()), share][-_MOST:]
        for peer in {e.peer for e in manifest.exclusions if e.peer and e.reason != NOT_ITS_TURN}:
            self._misses[peer] += not self.rests(peer, manifest.round)
        for peer in counted.keys() - _empty(manifest):
            del self._misses[peer]

    def rests(self, peer: str, round: int) -> bool:
        """After missing its turn twice in a row, a peer is tried ever more rarely."""
        return round % min(2 ** max(self._misses[peer] - 1, 0), _LONGEST_REST) != 0

    def work(self, peer: str, admits: Callable[[str], bool], trusted: str) -> float:
        """The share of the usual peer's work that its checks support, with the benefit of doubt."""
        if len(shares := self._shown.get(peer, [])) < _FEWEST:
            return math.inf
        means = {p: statistics.fmean(x) for p, x in self._shown.items() if admits(p) or p == peer}
        usual = statistics.median_low(means.values())
        usual = means.get(trusted, usual) if len(means) < _MANY else usual
        doubt = 2 * statistics.stdev(shares) / math.sqrt(len(shares))
        return (statistics.fmean(shares) + doubt) / usual if usual > _TELLING else math.inf

    def read(
        self, log: Log, until: int, last: str | None = None, most: int = ROUNDS
    ) -> Steps[None]:
        """Adds the manifests before round `until`. `last` is the hash of the last of them."""
        for first in range(max(self.next, until - most, log.terms.start.round), until, 64):
            rounds = range(min(first + 64, until) - 1, first - 1, -1)
            named = {until - 1: {last}} if last else {}
            for found in reversed((yield from walk.looking_back(log, rounds, named))):
                if found.manifests:
                    self.add(found.manifests[-1])
        self.next = max(self.next, until)


def rate(rounds: Iterable[Mapping[str, float]]) -> dict[str, Rating]:
    """From each round's merits, oldest first."""
    standings = Standings()
    for scores in rounds:
        standings.rate(scores)
    return standings.ratings


def beyond(ratings: Mapping[str, Rating], admitted: Iterable[str], keep: int) -> list[str]:
    """The peers that have had their trial, and are not among the `keep` best of those."""
    tried = [peer for peer in admitted if peer in ratings and ratings[peer].scored >= TRIAL]
    return sorted(tried, key=lambda peer: -ratings[peer].value)[keep:]
