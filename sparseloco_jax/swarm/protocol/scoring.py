"""What a sealer makes of a round's valid payloads: which count, for how much, and why not."""

import collections
import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from sparseloco_jax.swarm.protocol import dealing, records, screening, tickets, weighing
from sparseloco_jax.swarm.protocol.actions import Score, ScoreOn, Steps
from sparseloco_jax.swarm.protocol.ratings import TRIAL, Standings
from sparseloco_jax.swarm.protocol.records import ONE, Agreement, Contribution, Members
from sparseloco_jax.swarm.protocol.rules import Rules
from sparseloco_jax.swarm.protocol.scores import Scores
from sparseloco_jax.swarm.protocol.screening import Likeness, likeness
from sparseloco_jax.swarm.protocol.verdicts import SCORE_STEP, Delivery, Rejection, norm_of

Verdicts = Mapping[str, Delivery | Rejection]
WORST = -1e30
"""The score of a payload after which the loss is not finite."""
COUNTED = "; counted, as the quorum needs it"
MOST_SCORED = 20
_REMEMBERED = 8
_REPLAY = 0.8
"""Of its indices. A payload that was refunded is much like its peer's next one."""


class Assessment(NamedTuple):
    contributions: tuple[Contribution, ...]
    exponents: tuple[int, ...]
    notes: list[tuple[str, str]]
    """Peers and reasons."""
    trusted: str


def _name(delivery: Delivery) -> tuple[str, str]:
    return delivery.header.offer.peer, delivery.header.offer.content


def _shrinking(rules: Rules, delivery: Delivery) -> float:
    """With a stride, the factor that makes a payload no longer than its pseudo-gradient."""
    length = weighing.length(rules, delivery.header.offer, delivery.measure)
    return min(length / norm_of(delivery.measure.squares), 1) if length else 1.0


class Scorer:
    """One peer's judgement of payloads. It asks for tickets only when two are alike."""

    def __init__(self, *, scores: bool, checks: bool = False, secret: str = "") -> None:
        """`scores` says whether the peer has a held-out loss, and `checks` one on given rows.

        Its samples follow from `secret`, so that no other peer can foresee them.
        """
        self._has_loss, self.checks, self._secret = scores, scores and checks, secret
        self.standings = Standings()
        self._rounds: collections.deque[tuple[int, Verdicts]] = collections.deque(
            maxlen=_REMEMBERED + 1
        )
        self._scores: dict[int, Scores] = collections.defaultdict(Scores)
        """For each fragment, as their gains differ in size."""

    def follow(self, round: int, verdicts: Verdicts) -> None:
        """Is given each round's verdicts before they are reached, to know old payloads again."""
        self._rounds.append((round, verdicts))

    def _unseen(self, peer: str, round: int, verdicts: Verdicts) -> Steps[bool]:
        """Whether a peer sent a payload that was not read here. Others may have, and copied it."""
        seen = (_name(v)[0] for v in verdicts.values() if isinstance(v, Delivery))
        return peer not in seen and any(p == peer for p, _ in (yield from tickets.order(round)))

    def _replayed(
        self, delivery: Delivery, threshold: Likeness
    ) -> Steps[tuple[Delivery, float] | None]:
        """Another peer's payload of an earlier round that this one repeats."""
        offer = delivery.header.offer
        for round, verdicts in self._rounds:
            seen = [v for v in verdicts.values() if isinstance(v, Delivery) and round < offer.round]
            own = {_name(d): d for d in seen if _name(d)[0] == offer.peer}
            for other in (d for d in seen if _name(d) not in own):
                if screening.plainly_unlike(delivery.measure, other.measure):
                    continue
                if not (alike := likeness(delivery.measure, other.measure)).reaches(threshold):
                    continue
                # The other may be the copy, of a payload that this peer now sends again.
                ours = (likeness(d.measure, other.measure).reaches(threshold) for d in own.values())
                if not (any(ours) or (yield from self._unseen(offer.peer, round, verdicts))):
                    return other, alike.indices
        return None

    def _copies(
        self, rules: Rules, members: Members, deliveries: Sequence[Delivery]
    ) -> Steps[dict[int, str]]:
        def reason(original: Delivery, share: float) -> str:
            offer = original.header.offer
            whose = f"{members.name(offer.peer)}'s payload of round {offer.round}"
            return f"copy: it shares {share:.0%} of its entries with {whose}"

        def sent_before(n: int) -> Steps[bool]:
            """Then the payload that came first may be a copy of that one, which was refunded."""
            round = rules.round - rules.fragments
            peer, verdicts = _name(deliveries[n])[0], dict(self._rounds).get(round, {})
            return self._unseen(peer, round, verdicts)

        found, threshold = {}, screening.copy_threshold([d.measure for d in deliveries])
        for n, delivery in enumerate(deliveries):
            higher = threshold._replace(indices=max(threshold.indices, _REPLAY))
            if replay := (yield from self._replayed(delivery, higher)):
                found[n] = reason(*replay)
        alike = {
            pair: both.indices
            for n, later in enumerate(deliveries)
            for m, earlier in enumerate(deliveries[:n])
            if (both := likeness(earlier.measure, later.measure)).reaches(threshold)
            for pair in ((m, n), (n, m))
        }
        if alike:
            order = yield from tickets.order(rules.round)
            ticket = [order.get(_name(delivery), math.inf) for delivery in deliveries]
            for m, n in sorted(alike, key=lambda pair: ticket[pair[0]]):
                later = ticket[m] < min(ticket[n], tickets.TRIES)
                if later and m not in found and not (yield from sent_before(n)):
                    found.setdefault(n, reason(deliveries[m], alike[m, n]))
        return found

    def _gains(self, *tried: tuple[Delivery, float]) -> Steps[list[float]]:
        """Of these payloads, each times a factor in units of 2**-16."""
        gains = yield Score([(d.header, int(factor)) for d, factor in tried])
        return [gain if math.isfinite(gain) else WORST for gain in gains]

    def _by_merit(self, rules: Rules, pair: Sequence[Delivery], trusted: int) -> Steps[int]:
        """Of two whose norms lie far apart, the loss may show the trusted one to be at fault."""
        other = 1 - trusted
        clips, clips_if_not = (_weighed(rules, pair, (), n).clips for n in (trusted, other))
        if clips[other] < ONE:
            steps = ONE, clips[other]
            if rules.stride:  # It may win only a longer step, and by showing that this is better.
                norm = norm_of(pair[other].measure.squares)
                lengths = [weighing.length(rules, d.header.offer, d.measure) or 0 for d in pair]
                within = min(lengths[other], rules.settings.clip * lengths[trusted])
                steps = int(ONE * lengths[other] / norm), int(ONE * within / norm)
            whole, cut = yield from self._gains(*((pair[other], c / SCORE_STEP) for c in steps))
            return other if steps[0] > steps[1] and whole > max(cut, 0) else trusted
        if clips_if_not[trusted] < ONE:
            both = pair[trusted], pair[other]
            ours, theirs = yield from self._gains(*((d, ONE * _shrinking(rules, d)) for d in both))
            return other if ours + self._scores[rules.fragment].chance < 0 < theirs else trusted
        return trusted

    def _draw(self, *names: object) -> int:
        return int(records.sha256(f"{self._secret}{names}".encode())[:12], 16)

    def _sampled(self, rules: Rules, peers: Mapping[int, str]) -> tuple[list[int], list[int]]:
        """Those to score, and those of them whose work to check. The least known are likelier."""

        def luck(n: int) -> int:
            known = min(self.standings.of(peers[n]).scored + 1, TRIAL)
            return known * self._draw(rules.round, peers[n])

        order, count = sorted(peers, key=luck), rules.settings.sample
        # Nobody knows which rows a peer with data of its own has read.
        has_rows = self.checks and not rules.settings.own_data and len(set(rules.steps or ())) != 1
        checked, out = order[: count * has_rows], self._scores[rules.fragment].out
        order.sort(key=lambda n: n not in checked and peers[n] not in out)
        return sorted(order[: max(count, MOST_SCORED)]), checked

    def _shown(
        self, rules: Rules, at: Agreement, slot: int, delivery: Delivery, clip: int, score: float
    ) -> Steps[float]:
        """Training on rows helps more on those than on others, and nothing else does."""
        offer = delivery.header.offer
        rows = dealing.just_read(rules, at, slot, offer.read)
        if not (share := sum(map(dealing.size, rows)) / rules.round_rows):
            return 0.0
        gain = yield ScoreOn(delivery.header, clip, rows, self._draw(rules.round, slot))
        return (
            float(f"{share * (gain - score):.4g}")
            if math.isfinite(gain) and score > WORST
            else WORST
        )

    def assess(
        self, rules: Rules, members: Members, deliveries: Sequence[Delivery], at: Agreement
    ) -> Steps[Assessment]:
        """Payloads that fail the screening are left out, as far as the quorum allows."""
        measures, trusted = [d.measure for d in deliveries], _most_trusted(members, deliveries)
        suspects = screening.concentrated(measures, trusted)
        suspects |= yield from self._copies(rules, members, deliveries)
        reasons = {_name(deliveries[n])[0]: reason for n, reason in suspects.items()}
        spare = list(reasons)[: len(deliveries) - rules.settings.quorum]
        kept = [d for d in deliveries if _name(d)[0] not in spare]
        peers, trusted = [_name(d)[0] for d in kept], _most_trusted(members, kept)
        contributors = [members.table[peer] for peer in peers]
        most = weighing.most_dropped(rules, contributors) if self._has_loss else 0
        if len(kept) == 2 and self._has_loss and rules.settings.score is not False:
            trusted = yield from self._by_merit(rules, kept, trusted)
        weights, clips, _ = _weighed(rules, kept, (), trusted)
        for peer, weight, clip in zip(peers, weights, clips, strict=True):
            if not weight:
                reasons.setdefault(peer, "empty" if clip else "norm far above the median")
        used = [n for n, weight in enumerate(weights) if weight]
        dropped, scores, shown = [], {}, {}
        if (most := min(most, weighing.most_dropped(rules, [contributors[n] for n in used]))) > 0:
            scored, checked = self._sampled(rules, {n: peers[n] for n in used})
            # Under a stride, payloads may be far longer than any step that is taken along them.
            step = weighing.usual({n: _shrinking(rules, kept[n]) for n in used}, trusted)
            gains = yield from self._gains(*((kept[n], clips[n] * step) for n in scored))
            scores = {n: float(f"{gain:.4g}") for n, gain in zip(scored, gains, strict=True)}
            by_peer = {peers[n]: gain for n, gain in zip(scored, gains, strict=True)}
            for n in checked:
                payload = contributors[n].slot, kept[n], int(clips[n] * step), by_peer[peers[n]]
                shown[n] = yield from self._shown(rules, at, *payload)
            dropped = [n for n in used if peers[n] in reasons]
            # A short round gains less, and other data than the sealer's may gain nothing.
            norms = {n: kept[n].measure.squares for n in used}
            full, alike = weighing.usual(norms, trusted), not rules.settings.own_data
            owed = {peers[n]: alike * math.sqrt(min(norms[n], full) / full) for n in used}
            doubts = self._scores[rules.fragment].doubted(
                rules.round, by_peer, owed, peers[trusted]
            )
            dropped += [n for n in map(peers.index, doubts) if n not in dropped]
            best = max(scores.values())
            why = {
                n: f"low score: it gains {x:.2g}, and the best {best:.2g}"
                for n, x in scores.items()
            }
            doubtable = (n for n in used if n != trusted and not contributors[n].seals)
            for n in (n for n in doubtable if checked and n not in dropped):
                work = self.standings.work(peers[n], members.admits, peers[trusted])
                if work < (claim := weights[n] / ONE) / 2:
                    why[n] = (
                        f"no work shown: {max(work, 0):.0%} of a round, and {claim:.0%} claimed"
                    )
                    dropped.append(n)
            for n in (dropped := dropped[:most]):
                reasons.setdefault(peers[n], why.get(n, ""))
        weights, clips, exponents = _weighed(rules, kept, dropped, trusted)
        for peer, weight in zip(peers, weights, strict=True):
            if weight and peer in reasons:
                reasons[peer] += COUNTED
        contributions = tuple(
            Contribution(
                *(d.header.body, d.header.signature, weights[n], clips[n]),
                score=scores.get(n),
                shown=shown.get(n),
                length=weighing.length(rules, d.header.offer, d.measure),
            )
            for n, d in enumerate(kept)
        )
        return Assessment(contributions, exponents, list(reasons.items()), peers[trusted])


def _most_trusted(members: Members, deliveries: Sequence[Delivery]) -> int:
    """Of those that may seal, the one with the lowest slot: the founder. Or else the smallest."""

    def rank(n: int) -> tuple[bool, bool, int]:
        offer, norm = deliveries[n].header.offer, deliveries[n].measure.squares
        member = members.table[offer.peer]
        return not (norm and offer.tokens), not member.seals, member.slot if member.seals else norm

    return min(range(len(deliveries)), key=rank)


def _weighed(
    rules: Rules, deliveries: Sequence[Delivery], dropped: Sequence[int], trusted: int
) -> weighing.Weighing:
    tokens, measures = [d.header.offer.tokens for d in deliveries], [d.measure for d in deliveries]
    return weighing.weigh(rules, tokens, measures, dropped, trusted)
