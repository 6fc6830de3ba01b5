"""Choosing a round's contributors, and drafting its manifest."""

from collections.abc import Iterable

from sparseloco_jax.swarm import records, weighing
from sparseloco_jax.swarm.inbox import Delivery, Rejection
from sparseloco_jax.swarm.ledger import Ledger
from sparseloco_jax.swarm.records import Contribution, Manifest
from sparseloco_jax.swarm.shared import ONE, Share

_MOST_EXCLUSIONS = 8192


class Ballot:
    """The open round, as its last listing shows it."""

    def __init__(self, ledger: Ledger) -> None:
        self._ledger, self._members = ledger, ledger.charter.members
        self._settings = ledger.charter.run.settings
        self._payloads, self._verdicts = ledger.listing.payloads, ledger.inbox.verdicts
        position = ledger.position
        recent = (peer for peer, t in position.turns.items() if t.round == position.round - 1)
        active = {*ledger.listing.present, *self._payloads, *recent}

        def waited_since(peer: str) -> tuple[int, int, str]:
            turn = position.turns.get(peer)
            last, count = (turn.round, turn.count) if turn else (-1, 0)
            return last, count, records.sha256(f"{position.round}{peer}".encode())

        self.active = sorted(filter(self._members.admits, active), key=waited_since)
        """In the order of their claim to a turn."""

    def _reason(self, key: str) -> Rejection | None:
        verdict = self._verdicts.get(key)
        if isinstance(verdict, Delivery) and verdict.header.offer.members > self._members.version:
            return Rejection("names a membership that does not exist", owned=True)
        return verdict if isinstance(verdict, Rejection) else None

    def _standing(self, peer: str) -> list[str]:
        """The peer's objects that are valid, or not checked yet."""
        return [key for key in self._payloads.get(peer, ()) if not self._reason(key)]

    def _failed(self, peer: str) -> bool:
        """Junk under a peer's name is no reason to stop waiting for it."""
        reasons = map(self._reason, self._payloads.get(peer, ()))
        return not self._standing(peer) and any(r and r.owned for r in reasons)

    @property
    def arrived(self) -> list[str]:
        return [peer for peer in self.active if self._standing(peer)]

    @property
    def complete(self) -> list[str]:
        """Those known to have delivered a whole round's work."""
        tokens = self._ledger.charter.run.round_tokens or 0
        found = ((peer, self._verdicts.get(self._standing(peer)[0])) for peer in self.arrived)
        return [p for p, v in found if isinstance(v, Delivery) and v.header.offer.tokens >= tokens]

    @property
    def missing(self) -> list[str]:
        return [p for p in self.active if not self._standing(p) and not self._failed(p)]

    def _fetch(self, peers: Iterable[str]) -> bool:
        keys = [key for p in peers for key in self._standing(p) if key not in self._verdicts]
        self._ledger.inbox.fetch(keys)
        return bool(keys)

    def prefetch(self) -> None:
        """Validates those that are sure of a turn, so no more than the cap are ever downloaded."""
        self._fetch([p for p in self.active if not self._failed(p)][: self._settings.cap])

    def draft(self) -> Manifest | None:
        """None if too few of the payloads that have arrived are valid."""
        while self._fetch(self.arrived[: self._settings.cap]):
            pass
        chosen = sorted(self.arrived[: self._settings.cap])
        if len(chosen) < self._settings.quorum:
            return None
        verdicts = (self._verdicts[self._standing(peer)[0]] for peer in chosen)
        deliveries = [verdict for verdict in verdicts if isinstance(verdict, Delivery)]
        ledger, position = self._ledger, self._ledger.position
        (weights, clips, exponents), notes = self._weigh(deliveries)
        notes += self._left_out(dict(zip(chosen, deliveries, strict=True)))
        exclusions = [*ledger.passed_over, *(records.exclusion(*note) for note in notes)]
        return Manifest(
            run=ledger.charter.run.id,
            round=position.round,
            attempt=ledger.attempt,
            parent=position.hash,
            previous=position.manifest,
            members=self._members.version,
            contributions=tuple(
                Contribution(d.header.offer, d.header.signature, weight, clip)
                for d, weight, clip in zip(deliveries, weights, clips, strict=True)
            ),
            exponents=exponents,
            exclusions=tuple(exclusions[:_MOST_EXCLUSIONS]),
        )

    def _weigh(self, deliveries: list[Delivery]) -> tuple[weighing.Weighing, list[tuple[str, str]]]:
        run, offers = self._ledger.charter.run, [d.header.offer for d in deliveries]
        tokens, measures = [offer.tokens for offer in offers], [d.measure for d in deliveries]
        weights, clips, _ = weighing.weigh(run, tokens, measures)
        notes = [
            (offer.peer, "empty" if clip else "norm far above the median")
            for offer, weight, clip in zip(offers, weights, clips, strict=True)
            if not weight
        ]
        used = [n for n, weight in enumerate(weights) if weight]
        dropped = []
        if run.settings.score and weighing.most_dropped(len(used)) > 0:
            gains = self._ledger.shared.gains(
                [Share(deliveries[n].read, ONE, clips[n]) for n in used]
            )
            for i in weighing.doubted(gains):
                dropped.append(used[i])
                reason = f"low score: it gains {gains[i]:.2g}, and the best {max(gains):.2g}"
                notes.append((offers[used[i]].peer, reason))
        return weighing.weigh(run, tokens, measures, dropped), notes

    def _left_out(self, chosen: dict[str, Delivery]) -> list[tuple[str, str]]:
        notes = [(peer, "late") for peer in self.missing]
        for peer, keys in self._payloads.items():
            for key in keys:
                if not self._members.admits(peer):
                    notes.append(
                        (peer, "revoked" if peer in self._members.table else "not admitted")
                    )
                elif rejection := self._reason(key):
                    notes.append((peer, rejection.reason))
                elif peer not in chosen:
                    notes.append((peer, "over the cap: another peer's turn"))
                elif key != chosen[peer].header.offer.key:
                    notes.append((peer, "a second payload under one key"))
        return list(dict.fromkeys(notes))
