"""A round's weights, clip factors, exponents and rate, in arithmetic that all can repeat."""

import math
import operator
import statistics
from collections.abc import Collection, Mapping, Sequence
from fractions import Fraction
from typing import NamedTuple, TypeVar

from sparseloco_jax.swarm.protocol.records import ONE, Manifest, Member, Members, Offer
from sparseloco_jax.swarm.protocol.rules import Rules
from sparseloco_jax.swarm.protocol.verdicts import Measure, norm_of

MOST_TOKENS = 4
"""Times the median, in a run that does not fix a round's tokens: they are a peer's own claim."""
SMALLEST_EXPONENT = -100
"""Keeps the average clear of denormals."""
MOST_LENGTH = 8
"""Times its payload's norm, for a pseudo-gradient's. That too is a peer's own claim."""
MOST_RATE = 8.0
"""As in the library. Stored manifests depend on it."""
T = TypeVar("T", int, float, Fraction)


class Weighing(NamedTuple):
    weights: tuple[int, ...]
    clips: tuple[int, ...]
    exponents: tuple[int, ...]


def usual(values: Mapping[int, T], trusted: int) -> T:
    """The lower median, which no one of three can move beyond the others. Of two, either could."""
    if len(values) == 2 and trusted in values:
        return values[trusted]
    return statistics.median_low(values.values())


def weigh(
    rules: Rules,
    tokens: Sequence[int],
    measures: Sequence[Measure],
    dropped: Collection[int] = (),
    trusted: int = 0,
) -> Weighing:
    """A payload that is empty, dropped, or clipped to nothing gets a weight of 0."""
    norms = {n: m.squares for n, m in enumerate(measures) if m.squares and tokens[n]}
    weights, clips = [0] * len(measures), [ONE] * len(measures)
    if norms and rules.round_tokens != 0:
        claims, bound = {n: tokens[n] for n in norms}, Fraction(rules.settings.clip) ** 2
        most = rules.round_tokens or MOST_TOKENS * statistics.median_low(claims.values())
        claims = {n: min(claim, most) for n, claim in claims.items()}
        most = max(claims.values())
        # A short round gives a small norm, which is scaled up so as not to clip the others.
        scaled = {n: norm * Fraction(most, claims[n]) ** 2 for n, norm in norms.items()}
        limit, ordinary = bound * usual(scaled, trusted), usual(norms, trusted)
        if not rules.round_tokens:
            # One peer's word alone does not make the others' rounds look short.
            most = max(sorted(claims.values())[-2:][0], claims.get(trusted, 0))
        for n, norm in norms.items():
            clips[n] = min(ONE, math.isqrt(limit * ONE**2 // norm))
            weight = ONE * min(claims[n], most) // most
            # Whatever it claims, a tiny payload would only water the others down.
            weight = min(weight, math.isqrt(bound * norm * ONE**2 // ordinary))
            if clips[n] and n not in dropped:
                weights[n] = max(1, weight)

    def cell(peaks: Sequence[float]) -> int:
        # 24 bits times 17: the product is exact.
        shares = zip(peaks, clips, weights, strict=True)
        return exponent(max(p * c / ONE if w else 0 for p, c, w in shares))

    exponents = map(cell, zip(*(measure.peaks for measure in measures), strict=True))
    return Weighing(tuple(weights), tuple(clips), tuple(exponents))


def exponent(peak: float) -> int:
    return max(math.frexp(peak)[1], SMALLEST_EXPONENT)


def length(rules: Rules, offer: Offer, measure: Measure) -> float | None:
    """A pseudo-gradient's, as far as it is believed."""
    if not rules.stride:
        return None
    return min(offer.length or 0.0, MOST_LENGTH * norm_of(measure.squares))


def typical_length(rules: Rules, members: Members, manifest: Manifest) -> float:
    """The median of three or more. Of two, either could move that, so the trusted one bounds it."""
    used = {c.offer.peer: c for c in manifest.contributions if c.weight}
    lengths, weights = [c.length or 0.0 for c in used.values()], [c.weight for c in used.values()]
    # Rounds that were cut short must not shorten the step of the full ones.
    full = {peer: (c.length or 0.0) * (max(weights) / c.weight) for peer, c in used.items()}
    if len(used) > 2:
        return min(statistics.median(full.values()), max(lengths))
    own = full.get(manifest.trusted or "")
    if own is None or not used.keys() & members.sealers:
        return min(lengths, default=0.0)
    if used.keys() <= members.sealers:
        return min(
            own * rules.settings.clip, math.fsum(map(operator.mul, lengths, weights)) / sum(weights)
        )
    return min(own, max(lengths))


def rate(rules: Rules, members: Members, manifest: Manifest) -> float | None:
    """What makes the average `stride` times the typical length, to eight bits as in the library."""
    if not (rules.stride and manifest.norm):
        return 0.0 if rules.stride else None
    wanted = rules.stride * typical_length(rules, members, manifest) / manifest.norm
    fraction, power = math.frexp(min(wanted, MOST_RATE))
    return math.ldexp(round(fraction * 256), power - 8)


def most_dropped(rules: Rules, contributors: Sequence[Member]) -> int:
    """Scores cannot be checked by others, so they may leave out only a minority, or one of two."""
    score, count = rules.settings.score, len(contributors)
    if not (any(not member.seals for member in contributors) if score is None else score):
        return 0
    return 1 if count == 2 else (count - 1) // 2
