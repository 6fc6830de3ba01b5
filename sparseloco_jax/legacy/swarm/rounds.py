"""Replaying the rounds of version 1 to their old bits. Nothing here seals."""

import functools
import math
import statistics
from collections.abc import Collection, Sequence
from fractions import Fraction
from pathlib import Path
from typing import Any

import jax
from msgspec.structs import replace

from sparseloco_jax.legacy.swarm.buckets import EarlierLog
from sparseloco_jax.legacy.swarm.whole import WholeAnchor
from sparseloco_jax.swarm.anchor import cells
from sparseloco_jax.swarm.anchor.anchor import Anchor, MethodOf
from sparseloco_jax.swarm.anchor.on_disk import AnchorOnDisk
from sparseloco_jax.swarm.protocol.log import Log
from sparseloco_jax.swarm.protocol.records import ONE, Agreement, Manifest
from sparseloco_jax.swarm.protocol.round import Round
from sparseloco_jax.swarm.protocol.rules import Rules
from sparseloco_jax.swarm.protocol.verdicts import Measure


def weigh(
    rules: Rules, tokens: Sequence[int], measures: Sequence[Measure], dropped: Collection[int] = ()
) -> tuple[tuple[int, ...], ...]:
    """The weights, the clip factors and the exponents."""
    sent = [n for n, measure in enumerate(measures) if measure.squares and tokens[n]]
    weights, clips = [0] * len(measures), [ONE] * len(measures)
    if sent and rules.round_tokens != 0:
        most = rules.round_tokens or 4 * statistics.median_low(tokens[n] for n in sent)
        most = min(most, max(tokens[n] for n in sent))
        median = statistics.median_low(
            measures[n].squares * Fraction(most, min(tokens[n], most)) ** 2 for n in sent
        )
        limit = Fraction(rules.settings.clip) ** 2 * median
        for n in sent:
            clips[n] = min(ONE, math.isqrt(limit * ONE**2 // measures[n].squares))
            if clips[n] and n not in dropped:
                weights[n] = max(1, ONE * min(tokens[n], most) // most)

    def exponent(peaks: Sequence[float]) -> int:
        peak = max(p * c / ONE if w else 0 for p, c, w in zip(peaks, clips, weights, strict=True))
        return max(math.frexp(peak)[1], -100)

    exponents = map(exponent, zip(*(measure.peaks for measure in measures), strict=True))
    return tuple(weights), tuple(clips), tuple(exponents)


class EarlierRound(Round):
    def _is_weighed(self, manifest: Manifest, measures: list[Measure]) -> bool:
        counted = manifest.contributions
        weighed = functools.partial(weigh, self.rules, [c.offer.tokens for c in counted], measures)
        weights, clips = tuple(c.weight for c in counted), tuple(c.clip for c in counted)
        dropped = [n for n, usable in enumerate(weighed()[0]) if usable and not weights[n]]
        allowed = (len(counted) - 1) // 2 if self.rules.settings.score else 0
        return len(dropped) <= allowed and (weights, clips, manifest.exponents) == weighed(dropped)

    def _after(self, manifest: Manifest, state: str) -> Agreement:
        """What was clipped was not refunded, and so was not recorded."""
        after = super()._after(manifest, state)
        return replace(after, turns={p: replace(t, clipped=0) for p, t in after.turns.items()})


class _InCells(Anchor):
    portable_scalars = False


class _OnDisk(AnchorOnDisk):
    portable_scalars = False


def most_cells(like: Any) -> int:
    weights = sum(math.prod(x.shape) for x in jax.tree.leaves(like))
    return min(max(1 << (max(weights - 1, 0) // 2**26).bit_length(), 8), 64)


def anchor_of(log: Log, like: Any, methods: MethodOf, scratch: Path | None = None) -> Any:
    """That of the swarm's layout, if its log is of version 1."""
    if not isinstance(log, EarlierLog):
        return None
    chains = like, methods, log.terms.config
    if not log.in_cells:
        return WholeAnchor(*chains)
    if scratch:
        return _OnDisk(*chains, most_cells(like), scratch)
    return _InCells(*chains, cells.Spread.of(like), most_cells(like))
