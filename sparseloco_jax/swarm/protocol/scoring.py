"""What a sealer makes of a round's valid payloads: which count, for how much, and why not."""

import collections
import math
import statistics
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import NamedTuple

from msgspec import UNSET

from sparseloco_jax.swarm.protocol import screening, weighing
from sparseloco_jax.swarm.protocol.records import Contribution, Members
from sparseloco_jax.swarm.protocol.rules import Rules
from sparseloco_jax.swarm.protocol.shared_state import ONE, Share
from sparseloco_jax.swarm.protocol.verdicts import Delivery, Rejection

Gains = Callable[[Sequence[Share]], Sequence[float]]
Order = Mapping[tuple[str, str], int]
"""Each peer and content of a round, by when it first existed."""
Verdicts = Mapping[str, Delivery | Rejection]
WORST = -1e30
"""The score of a payload after which the loss is not finite."""
COUNTED = "; counted, as the quorum needs it"
_REMEMBERED = 8
_RECORD = 5
"""A peer's last scores, which decide whether it is trusted."""
_REPLAY = 0.8
"""Of its indices. A payload that was refunded is much like its peer's next one."""


class Assessment(NamedTuple):
    contributions: tuple[Contribution, ...]
    exponents: tuple[int, ...]
    notes: list[tuple[str, str]]
    """Peers and reasons."""


def doubted(gains: Sequence[float], trusted: Collection[int] = ()) -> list[int]:
    """The payloads that fall short of the median gain by half its size; if `trusted`, by twice."""
    gains = [gain if math.isfinite(gain) else WORST for gain in gains]
    median = statistics.median_high(gains)
    worst = sorted(range(len(gains)), key=gains.__getitem__)[: weighing.most_dropped(len(gains))]
    return [n for n in worst if gains[n] < median - abs(median) * (2 if n in trusted else 0.5)]


def _name(delivery: Delivery) -> tuple[str, str]:
    return delivery.header.offer.peer, delivery.header.offer.content


class Scorer:
    """One peer's judgement of payloads. `order_of` is asked only when two are alike."""

    def __init__(
        self,
        gains_of: Gains,
        order_of: Callable[[int], Order],
        *,
        keeps_scores: Callable[[], bool] = lambda: True,
    ) -> None:
        """`keeps_scores()` is false while peers may run a release that cannot read them."""
        self._gains_of, self._order_of, self._keeps_scores = gains_of, order_of, keeps_scores
        self._rounds: collections.deque[tuple[int, Verdicts]] = collections.deque(
            maxlen=_REMEMBERED + 1
        )
        self._low: dict[str, list[tuple[int, bool]]] = {}
        """For each peer, the rounds that were scored here, and whether it scored low."""

    def _doubted(self, round: int, peers: Sequence[str], gains: Sequence[float]) -> list[int]:
        """An honest payload now and then scores low by chance, and a bad peer's do so in a row."""
        trusted, low = set(), doubted(gains)
        for n, peer in enumerate(peers):
            record = [x for x in self._low.get(peer, []) if x[0] < round][-_RECORD:]
            if 2 * sum(was_low for _, was_low in record) < len(record):
                trusted.add(n)
            self._low[peer] = [*record, (round, n in low)]
        return doubted(gains, trusted)

    def follow(self, round: int, verdicts: Verdicts) -> None:
        """Is given each round's verdicts before they are reached, to know old payloads again."""
        self._rounds.append((round, verdicts))

    def _replays(self, delivery: Delivery, threshold: float) -> Iterator[tuple[Delivery, float]]:
        """Other peers' payloads of earlier rounds that this one repeats."""
        offer = delivery.header.offer
        for round, verdicts in self._rounds:
            seen = [v for v in verdicts.values() if isinstance(v, Delivery) and round < offer.round]
            own = {_name(d): d for d in seen if _name(d)[0] == offer.peer}
            for other in (d for d in seen if _name(d) not in own):
                if (share := screening.shared(delivery.measure, other.measure)) < threshold:
                    continue
                # The other may be the copy, of a payload that this peer now sends again.
                unseen = not own and any(p == offer.peer for p, _ in self._order_of(round))
                alike = (screening.shared(d.measure, other.measure) for d in own.values())
                if not unseen and max(alike, default=0) < threshold:
                    yield other, share

    def _copies(self, members: Members, deliveries: Sequence[Delivery]) -> dict[int, str]:
        def reason(original: Delivery, share: float) -> str:
            offer = original.header.offer
            whose = f"{members.name(offer.peer)}'s payload of round {offer.round}"
            return f"copy: it shares {share:.0%} of its indices with {whose}"

        found, threshold = {}, screening.copy_threshold([d.measure for d in deliveries])
        for n, delivery in enumerate(deliveries):
            if replay := next(self._replays(delivery, max(threshold, _REPLAY)), None):
                found[n] = reason(*replay)
        alike = {
            pair: share
            for n, later in enumerate(deliveries)
            for m, earlier in enumerate(deliveries[:n])
            if (share := screening.shared(earlier.measure, later.measure)) >= threshold
            for pair in ((m, n), (n, m))
        }
        if alike:
            order = self._order_of(deliveries[0].header.offer.round)
            ticket = [order.get(_name(delivery), math.inf) for delivery in deliveries]
            for m, n in sorted(alike, key=lambda pair: ticket[pair[0]]):
                if ticket[m] < ticket[n] and m not in found:
                    found.setdefault(n, reason(deliveries[m], alike[m, n]))
        return found

    def assess(self, rules: Rules, members: Members, deliveries: Sequence[Delivery]) -> Assessment:
        """Payloads that fail the screening are left out, as far as the quorum allows."""
        suspects = screening.concentrated([d.measure for d in deliveries])
        suspects |= self._copies(members, deliveries)
        reasons = {_name(deliveries[n])[0]: reason for n, reason in suspects.items()}
        spare = list(reasons)[: len(deliveries) - rules.settings.quorum]
        kept = [d for d in deliveries if _name(d)[0] not in spare]
        peers = [_name(d)[0] for d in kept]
        tokens, measures = [d.header.offer.tokens for d in kept], [d.measure for d in kept]
        weights, clips, _ = weighing.weigh(rules, tokens, measures)
        for peer, weight, clip in zip(peers, weights, clips, strict=True):
            if not weight:
                reasons.setdefault(peer, "empty" if clip else "norm far above the median")
        used = [n for n, weight in enumerate(weights) if weight]
        dropped, scores = [], {}
        if rules.settings.score and (most := weighing.most_dropped(len(used))) > 0:
            gains = self._gains_of([Share(kept[n].read, ONE, clips[n]) for n in used])
            for n, gain in zip(used, gains, strict=True):
                scores[n] = float(f"{gain:.4g}") if math.isfinite(gain) else WORST
            dropped = [n for n in used if peers[n] in reasons]
            doubts = self._doubted(rules.round, [peers[n] for n in used], gains)
            dropped += [used[i] for i in doubts if used[i] not in dropped]
            for n in (dropped := dropped[:most]):
                low = (
                    f"low score: it gains {scores[n]:.2g}, and the best {max(scores.values()):.2g}"
                )
                reasons.setdefault(peers[n], low)
        weights, clips, exponents = weighing.weigh(rules, tokens, measures, dropped)
        for peer, weight in zip(peers, weights, strict=True):
            if weight and peer in reasons:
                reasons[peer] += COUNTED
        shown = scores if self._keeps_scores() else {}
        contributions = tuple(
            Contribution(
                d.header.offer, d.header.signature, weights[n], clips[n], shown.get(n, UNSET)
            )
            for n, d in enumerate(kept)
        )
        return Assessment(contributions, exponents, list(reasons.items()))
