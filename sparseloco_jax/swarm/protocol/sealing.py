"""Choosing a round's contributors, and drafting its manifest."""

from collections.abc import Collection, Mapping, Sequence

from sparseloco_jax.swarm.protocol import records
from sparseloco_jax.swarm.protocol.actions import Steps
from sparseloco_jax.swarm.protocol.log import Log
from sparseloco_jax.swarm.protocol.ratings import TRIAL, Standings
from sparseloco_jax.swarm.protocol.records import Agreement, Exclusion, Listing, Manifest, Members
from sparseloco_jax.swarm.protocol.rules import Rules
from sparseloco_jax.swarm.protocol.scoring import Scorer
from sparseloco_jax.swarm.protocol.verdicts import Delivery, Rejection

_MOST_EXCLUSIONS = 8192


class OpenRound:
    """The open round, as its last listing shows it."""

    def __init__(
        self,
        log: Log,
        rules: Rules,
        agreement: Agreement,
        listing: Listing,
        verdicts: Mapping[str, Delivery | Rejection],
        standings: Standings,
        reach: int = 1,
    ) -> None:
        """The caller adds to `verdicts` those that `sure_of_a_turn` and `unchecked` name.

        `reach` times as many outboxes as the cap are asked for their payloads.
        """
        self._log, self._rules, self._members, self._agreement = log, rules, log.members, agreement
        self._settings, self._payloads, self._verdicts = rules.settings, listing.payloads, verdicts
        recent = (peer for peer, t in agreement.turns.items() if t.round == agreement.round - 1)
        active = {*listing.present, *self._payloads, *recent}

        def waited_since(peer: str) -> tuple[int, int, str]:
            turn = agreement.turns.get(peer)
            last, count = turn.of_fragment(rules.fragment) if turn else (-1, 0)
            return last, count, records.sha256(f"{agreement.round}{peer}".encode())

        order, cap = (
            sorted(filter(self._members.admits, active), key=waited_since),
            rules.settings.cap,
        )
        self._outboxes = {peer for peer in order if self._members.table[peer].outbox}
        self._resting = {peer for peer in self._outboxes if standings.rests(peer, rules.round)}
        ready = (peer for peer in order if peer not in self._resting)
        best = sorted(ready, key=lambda p: -standings.of(p).value)
        sealers = [peer for peer in best if self._members.table[peer].seals]
        if 0 < len(sealers) < len(order):  # Or a stranger's payload would be the trusted one.
            first = min(sealers, key=lambda peer: peer not in {*listing.present, *self._payloads})
            best.sort(key=lambda peer: peer != first)
        best = best[: cap - max(cap // 4, 1)]
        others = [peer for peer in order if peer not in best]
        others.sort(key=lambda p: (p in self._resting, standings.of(p).scored >= TRIAL))
        self.active, self._reach = best + others, reach * cap
        """By their claim to a turn: a sealer, the best rated, newcomers, and then the rest."""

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
    def sets_the_pace(self) -> bool:
        """Whether enough peers have delivered a whole round's work to cut the others' short.

        One is not enough, as it may have sent at once without training, unless it may seal alone:
        then the others would be late, and lose all of their work.
        """
        tokens = self._rules.round_tokens or 0
        verdicts = (self._verdicts.get(self._standing(peer)[0]) for peer in self.arrived)
        work = [v for v in verdicts if isinstance(v, Delivery) and v.measure.squares]
        complete = [d.header.offer.peer for d in work if d.header.offer.tokens >= tokens]
        if self._settings.quorum == 1 and any(self._members.table[p].seals for p in complete):
            return True
        return len(complete) >= max(2, self._settings.quorum - 1)

    @property
    def missing(self) -> list[str]:
        return [p for p in self.active if not self._standing(p) and not self._failed(p)]

    @property
    def called(self) -> list[str]:
        return [peer for peer in self.active if not self._failed(peer)][: self._reach]

    @property
    def awaited(self) -> bool:
        """Nobody waits for an outbox that was not asked, or that has often kept all waiting."""
        return bool(set(self.missing) - self._resting - (self._outboxes - set(self.called)))

    def _unchecked(self, peers: Sequence[str]) -> list[str]:
        first = peers[: self._settings.cap]
        return [key for p in first for key in self._standing(p) if key not in self._verdicts]

    def sure_of_a_turn(self) -> list[str]:
        """The objects to validate now, so that no more than the cap are ever downloaded."""
        return self._unchecked(self.called)

    def unchecked(self) -> list[str]:
        """The objects that need a verdict before `draft`."""
        return self._unchecked(self.arrived)

    def draft(
        self,
        attempt: int,
        passed_over: Sequence[Exclusion],
        scorer: Scorer,
        faults: Mapping[str, str],
    ) -> Steps[Manifest | None]:
        """None if too few of the payloads that have arrived are valid. `faults` are of outboxes."""
        chosen = sorted(self.arrived[: self._settings.cap])
        if len(chosen) < self._settings.quorum:
            return None
        verdicts = (self._verdicts[self._standing(peer)[0]] for peer in chosen)
        deliveries = [verdict for verdict in verdicts if isinstance(verdict, Delivery)]
        agreement = self._agreement
        found = yield from scorer.assess(self._rules, self._members, deliveries, agreement)
        notes = [*found.notes, *self._left_out(dict(zip(chosen, deliveries, strict=True)), faults)]
        exclusions = [*passed_over, *(records.exclusion(*note) for note in notes)]
        return Manifest(
            run=self._log.terms.id,
            round=agreement.round,
            attempt=attempt,
            parent=agreement.hash,
            previous=agreement.manifest,
            members=self._members.version,
            contributions=found.contributions,
            exponents=found.exponents,
            exclusions=tuple(exclusions[:_MOST_EXCLUSIONS]),
            membership=self._members.hash,
            amendments=self._log.history.before(agreement.round, attempt).pin,
            trusted=found.trusted,
        )

    def _left_out(
        self, chosen: dict[str, Delivery], faults: Mapping[str, str]
    ) -> list[tuple[str | None, str]]:
        unasked = self._outboxes - set(self.called)
        notes: list[tuple[str | None, str]] = [
            (peer, records.NOT_ITS_TURN if peer in unasked else faults.get(peer, "late"))
            for peer in self.missing
        ]
        # Rows are kept for a peer that a manifest names, and these are not there to read them.
        away = sorted(faults.keys() - self.active)
        notes += ((None, f"{self._members.name(peer)}'s {faults[peer]}") for peer in away)
        for peer, keys in self._payloads.items():
            for key in keys:
                if not self._members.admits(peer):
                    notes.append(
                        (peer, "revoked" if peer in self._members.table else "not admitted")
                    )
                elif (rejection := self._reason(key)) and rejection.owned:
                    notes.append((peer, rejection.reason))
                elif rejection:  # Anyone may have put it there, so it is nobody's fault.
                    name = self._members.name(peer)
                    notes.append((None, f"an object under {name}'s name: {rejection.reason}"))
                elif peer not in chosen:
                    notes.append((peer, records.NOT_ITS_TURN))
                elif key != chosen[peer].header.offer.key:
                    notes.append((peer, "a second payload under one key"))
        return list(dict.fromkeys(notes))


def waiting(
    round: int, quorum: int, members: Members, arrived: list[str], missing: list[str]
) -> str:
    """Why a round is below its quorum."""
    text = f"Round {round} waits for a quorum: {len(arrived)} of {quorum} payloads have arrived."
    if missing:
        text += f" Expected from: {', '.join(sorted(map(members.name, missing)))}."
    admitted = [peer for peer in members.table if members.admits(peer)]
    if absent := sorted(members.name(p) for p in admitted if p not in (*arrived, *missing)):
        text += f" Away, or their payloads were invalid: {', '.join(absent)}."
    if len(admitted) < quorum:
        text += " Too few peers are admitted: run `sparseloco swarm join` on another machine."
    return text


def needed(rules: Rules) -> str:
    return "the founder or most of the peers that may" if rules.keep else "a peer that may"


def waiting_for_a_sealer(rules: Rules, members: Members, present: Collection[str]) -> str:
    names = (members.name(peer) + " (away)" * (peer not in present) for peer in members.sealers)
    return (
        f"Round {rules.round} has a quorum, and waits for {needed(rules)} seal it: "
        f"{', '.join(sorted(names)) or 'there is none'}. The founder can give another that right "
        "with `sparseloco swarm admit STORE KEY --seals True`."
    )
