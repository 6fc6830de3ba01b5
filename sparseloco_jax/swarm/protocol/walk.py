"""The walk through a swarm's history: which manifest decided each round.

Whether a manifest is valid depends only on objects that never change, so all peers pass over the
same attempts and apply the same one. Damage does change objects, so an attempt that cannot be read
is passed over only if nothing shows that the round was decided.
"""

import contextlib
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from sparseloco_jax.swarm.protocol import evidence, judging, records
from sparseloco_jax.swarm.protocol.actions import Create, Each, Get, Mend, Say, Steps
from sparseloco_jax.swarm.protocol.evidence import Attempts
from sparseloco_jax.swarm.protocol.log import LOG, Log
from sparseloco_jax.swarm.protocol.records import (
    Damaged,
    Exclusion,
    Invalid,
    Listing,
    Manifest,
    Signed,
    Unreadable,
)
from sparseloco_jax.swarm.protocol.rules import NEVER


class Pruned(Exception):
    """The swarm has left this round behind, and what it needs may be gone."""

    def __init__(self, keys: Sequence[str]) -> None:
        self.keys = keys


class LookAgain(Exception):
    """The log has grown, or the state was loaded anew."""


class Decision(NamedTuple):
    manifest: Manifest
    signed: bytes


class _Evidence(NamedTuple):
    """What later rounds show of this one."""

    decided: bool
    manifests: Collection[str]
    """The hashes of those by which an honest peer may have left it. Empty if they are not known."""
    hints: int = 0
    """Members with an object in the next round's folder. Anyone may have put it there."""


class Walk:
    """By signatures alone, which needs no model. `Round` adds the payloads and the anchor."""

    number: int
    attempt: int
    """The first attempt at this round that is not known to be invalid."""
    listing: Listing
    passed_over: list[Exclusion]
    outbox: str | None = None
    """The address of this peer's. With one, it only reads the store."""

    def __init__(self, log: Log, number: int, me: str | None = None) -> None:
        self.log, self._me, self._until, self._followed = log, me, NEVER, 0
        self._quorums_choice: dict[int, str] = {}
        self._move_to(number)

    def _move_to(self, number: int) -> None:
        self.number, self.attempt, self.passed_over = number, 0, []

    def to_open_round(self, *, afresh: bool = True) -> Steps["Walk"]:
        """`afresh`, it looks through all later rounds for proof that this one is not open."""
        while True:
            try:
                yield from self._walk(wary=True, afresh=afresh)
                return self
            except Pruned:
                newest = yield from evidence.newest_agreement(self.log)
                self._move_to(max(newest.round, self.number + 1))

    def _walk(self, wary: bool, afresh: bool) -> Steps[None]:
        """If `wary`, it makes sure that the last round is open, and has not lost its manifest."""
        if wary:
            yield from self.log.refresh()
        while self.number < self._until:
            self._followed = len(self.log.amendments)
            yield from self._follow_log()
            yield from self._look()
            with contextlib.suppress(LookAgain):
                if decision := (yield from self._decision(wary, afresh)):
                    yield from self._pass(decision)
                elif not self._amended:
                    return

    # What a walk with an anchor does differently.

    def _follow_log(self) -> Steps[None]:
        if (rollback := self.log.history.rollback()) and rollback.start > self.number:
            self._move_to(rollback.start)
        yield from ()

    def _look(self) -> Steps[None]:
        self.listing = yield from evidence.listing(self.number)

    def _judge(self, data: bytes, attempt: int) -> Steps[Decision]:
        if not (yield from self.log.is_amendment(data, self.number, attempt)):
            manifest = yield from judging.attested(self.log, data, self.number, attempt)
            if not self._amended:
                return Decision(manifest, data)
        raise LookAgain

    def _pass(self, decision: Decision) -> Steps[None]:
        self._move_to(self.number + 1)
        yield from ()

    def _ask_once(self, keys: Sequence[str]) -> Steps[None]:
        yield from ()

    # Which attempt counts.

    @property
    def _amended(self) -> bool:
        return self._followed != len(self.log.amendments)

    def _decision(self, wary: bool, afresh: bool) -> Steps[Decision | None]:
        if self.log.rules(self.number).finished or self.log.history.skips(self.number):
            yield from evidence.attempts(self.log, self.number, self.listing)  # An amendment?
            return None
        found = yield from self._first_valid(afresh)
        return (yield from self._lost_manifest(afresh)) if wary and not found else found

    def _first_valid(self, afresh: bool) -> Steps[Decision | None]:
        if (choice := self._quorums_choice.pop(self.number, None)) and self.listing.attempts - {0}:
            return (yield from self._decided([choice]))
        while True:
            key, listed = self._key(self.attempt), self.attempt in self.listing.attempts
            if self.log.history.took(self.number, self.attempt):
                if self.log.writes and not listed:  # It is put back before a manifest comes there.
                    yield Mend(key, self.log.good_bytes(key) or b"")
            elif not listed:
                return None
            else:
                try:
                    try:
                        return (yield from self._read(self.attempt))
                    except Unreadable as error:
                        return (yield from self._despite(error, afresh))
                except Invalid as error:
                    note = f"manifest {self.attempt} was invalid: {error}"
                    yield Say(f"Round {self.number}: {note}.")
                    self.passed_over.append(records.exclusion(None, note))
            self.attempt += 1

    def _despite(self, error: Unreadable, afresh: bool) -> Steps[Decision | None]:
        """The round's manifest, though this attempt cannot be read. `Invalid` if it never could."""
        last = self.attempt + 1 not in self.listing.attempts
        if (found := (yield from self._evidence(afresh, unreadable=last))).decided:
            return (yield from self._decided(found.manifests))
        if (yield from self._left_behind()):
            raise Pruned(error.keys)
        if last and self.outbox:
            return None  # A sealer will mend it, or else make the next attempt.
        if last:
            yield from self._ask_once(error.keys)
        for key in error.keys if self._me and not self.outbox else ():
            # So that what is missing now is missing for all, and for good.
            if not key.startswith(LOG) and (yield Get(key, 0)) is None:
                yield Create(key, b"", 0)
        return (yield from self._read(self.attempt))

    def _lost_manifest(self, afresh: bool) -> Steps[Decision | None]:
        """The manifest of a round that seemed open, if later rounds show that it has one."""
        if (found := (yield from self._evidence(afresh, unreadable=False))).decided:
            return (yield from self._decided(found.manifests))
        if not found.hints:
            return None
        yield from self._look()
        if self._me and self.attempt not in self.listing.attempts:
            yield from self._ask_once([self._key(self.attempt)])
            yield from self._look()
        return (yield from self._first_valid(afresh))

    def _evidence(self, afresh: bool, *, unreadable: bool) -> Steps[_Evidence]:
        log, following = self.log, self.number + 1
        listed = yield from evidence.listing(following)
        proof = manifests = yield from evidence.followed(log, following, listed, self._me)
        later = (yield from evidence.all_rounds()) if afresh and not proof else {}
        for round in (n for n in later if n > following):
            proof = proof or (yield from evidence.followed(log, round, later[round], self._me))
        hints = len({*listed.present, *listed.payloads} & log.members.table.keys())
        return _Evidence(log.proves_decided(bool(proof), hints, unreadable), manifests, hints)

    def _decided(self, named: Collection[str]) -> Steps[Decision]:
        """The manifest that the swarm went on from. Any other would split it."""
        yield from self._look()
        yield from self._expect_no_amendment()
        damaged: list[str] = []
        for attempt in sorted(self.listing.attempts):
            if self.log.history.took(self.number, attempt):
                continue
            try:
                decision = yield from self._read(attempt)
            except Invalid as error:
                damaged += error.keys if isinstance(error, Unreadable) else ()
            else:
                if decision.manifest.hash in named or not named:
                    return decision
        lost = damaged or [self._key(self.listing.free_attempt)]
        raise (Pruned if (yield from self._left_behind()) else Damaged)(lost)

    def _read(self, attempt: int) -> Steps[Decision]:
        with contextlib.suppress(Unreadable):  # The first download may be damaged.
            return (yield from self._judge((yield Get(self._key(attempt))) or b"", attempt))
        yield from self._expect_no_amendment()
        return (yield from self._judge((yield Get(self._key(attempt))) or b"", attempt))

    def _expect_no_amendment(self) -> Steps[None]:
        """What looks like a damaged manifest may be one, which the log has kept whole."""
        yield from self.log.refresh(copies=True)
        if self._amended:
            raise LookAgain

    def _left_behind(self) -> Steps[bool]:
        """Only the rounds before a snapshot are ever pruned."""
        return bool((yield from evidence.snapshots(self.log, after=self.number)))

    def _key(self, attempt: int) -> str:
        return records.manifest_key(self.number, attempt)


def open_round(log: Log) -> Steps[Walk]:
    """The first round that has no manifest, found from the newest snapshot."""
    start = yield from evidence.newest_agreement(log)
    return (yield from Walk(log, start.round).to_open_round())


def looking_back(
    log: Log,
    rounds: Sequence[int],
    named: dict[int, set[str]],
    listings: Mapping[int, Listing] | None = None,
) -> Steps[list[Attempts]]:
    """Rounds that are behind, newest first, each with only the manifests that the next one names.

    `named` has such hashes by round, and gains those that are found. Unless `listings` ask for
    every attempt to be checked, a first attempt that has the right hash is taken as it is.
    """
    if listings is None:
        first = yield Each([Get(records.manifest_key(round, 0)) for round in rounds])
    else:
        listed = ((round, listings.get(round, Listing.of())) for round in rounds)
        first = yield Each([evidence.attempts(log, *pair) for pair in listed])
    past = []
    for round, found in zip(rounds, first, strict=True):
        wanted = named.get(round, set())
        if listings is None:
            data, found = found or b"", None
            with contextlib.suppress(Invalid):
                if (
                    manifest := records.parse(records.parse(data, Signed).body, Manifest)
                ).hash in wanted:
                    found = Attempts(round, Listing.of(), [manifest], {}, {})
        found = found or (yield from evidence.attempts(log, round))
        kept = [manifest for manifest in found.manifests if manifest.hash in wanted or not wanted]
        named.setdefault(round - 1, {manifest.previous for manifest in kept})
        past.append(found._replace(manifests=kept))
    return past
