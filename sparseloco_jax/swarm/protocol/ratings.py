"""A rating for each peer, from how its payloads have ranked among those of the same rounds."""

import collections
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from openskill.models import PlackettLuce, PlackettLuceRating

TRIAL = 10
"""Scored rounds before a rating is held against a peer."""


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


def rate(rounds: Iterable[Mapping[str, float]]) -> dict[str, Rating]:
    """From each round's scores, oldest first. Only their order counts, as gains shrink in time."""
    model, counts = PlackettLuce(), collections.Counter[str]()
    skills: dict[str, PlackettLuceRating] = collections.defaultdict(model.rating)
    for scores in (scores for scores in rounds if len(scores) > 1):
        best_first = sorted(scores.values(), reverse=True)
        ranks = [float(best_first.index(score)) for score in scores.values()]
        rated = model.rate([[skills[peer]] for peer in scores], ranks=ranks)
        skills.update((peer, team[0]) for peer, team in zip(scores, rated, strict=True))
        counts.update(scores.keys())
    return {peer: Rating(skill.mu, skill.sigma, counts[peer]) for peer, skill in skills.items()}


def beyond(ratings: Mapping[str, Rating], admitted: Iterable[str], keep: int) -> list[str]:
    """The peers that have had their trial, and are not among the `keep` best of those."""
    tried = [peer for peer in admitted if peer in ratings and ratings[peer].scored >= TRIAL]
    return sorted(tried, key=lambda peer: -ratings[peer].value)[keep:]
