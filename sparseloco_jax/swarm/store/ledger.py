"""Following a swarm: from a snapshot, through every manifest, to the present round."""

import contextlib
import functools
import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar

from sparseloco_jax.errors import UserError
from sparseloco_jax.swarm.protocol import dealing, judging, records
from sparseloco_jax.swarm.protocol.judging import Evidence
from sparseloco_jax.swarm.protocol.records import (
    Absent,
    Agreement,
    Exclusion,
    Invalid,
    Manifest,
    Members,
    Unreadable,
)
from sparseloco_jax.swarm.protocol.rules import NEVER, Rules
from sparseloco_jax.swarm.protocol.shared_state import ONE, Share
from sparseloco_jax.swarm.protocol.verdicts import Damaged, Delivery, Listing
from sparseloco_jax.swarm.store import evidence, repairs, snapshots
from sparseloco_jax.swarm.store.charter import Charter
from sparseloco_jax.swarm.store.depots import Depots
from sparseloco_jax.swarm.store.inbox import Inbox, Pruned
from sparseloco_jax.swarm.store.leases import Chase

T = TypeVar("T")


class _Mismatch(Exception):
    """A quorum has signed another agreement than ours."""


class _Amended(Exception):
    """The log has grown, so the round must be looked at afresh."""


class _RolledBack(Exception):
    """The state in hand leads nowhere, so a snapshot must take its place."""


class _Valid(NamedTuple):
    data: bytes
    manifest: Manifest
    members: Members
    deliveries: list[Delivery]


class Ledger:
    """One copy of the shared state, and the agreement that it stands at.

    Whether a manifest is valid depends only on objects that never change, so all peers pass over
    the same attempts and apply the same one. Damage does change objects, so an attempt that cannot
    be read is passed over only if nothing shows that the round was decided.
    """

    agreement: Agreement
    rules: Rules
    """Of the open round."""
    inbox: Inbox
    listing: Listing
    attempt: int
    """The first attempt at this round that is not known to be invalid."""
    passed_over: list[Exclusion]

    def __init__(self, charter: Charter, depots: Depots, me: str | None) -> None:
        if depots.own.shared.model != charter.terms.model:
            raise UserError(
                "This peer's parameters, compressor or outer optimizer are not the swarm's. Use "
                "the founder's settings, and the same release of sparseloco-jax."
            )
        self.charter, self.depots, self._store, self._me = charter, depots, charter.store, me
        self.rules, self._until, self._followed = charter.rules(0), NEVER, 0
        settings = charter.history.period(NEVER).settings
        self._holdings, self._chase = depots.own.holdings, Chase(charter.store, me)
        self._repairs = repairs.Repairs(charter, depots, me)
        self._publisher = snapshots.Publisher(charter, depots)
        self.wait_for_snapshot = self._publisher.wait
        self.grace = settings.grace
        self.reloaded_in = self._asked_in = -1
        self.sealed: str | None = None
        """The hash of the last manifest that this peer wrote."""
        self._quorums_choice: dict[int, str] = {}

    @property
    def finished(self) -> bool:
        return self.rules.finished

    def rules_of(self, round: int) -> Rules:
        return self.charter.rules(round)

    def reload(self) -> None:
        """Builds the state afresh, from the newest snapshot that is whole."""
        self._with_repairs(self._reload)

    def go_to(self, round: int) -> None:
        """For readers: builds the state as it was before this round, if that is still kept."""
        self._until = round
        self._reload()
        if self.agreement.round != round:
            skipped = self.charter.history.skips(round)
            why = "a rollback skipped it" if skipped else f"it is at round {self.agreement.round}"
            raise UserError(f"The swarm has no round {round}: {why}.")

    def catch_up(self, *, wary: bool = False) -> None:
        """Applies every manifest that there is, and lists the round that is open.

        If `wary`, it also makes sure that this round is open, and has not lost its manifest.
        """

        def replay() -> None:
            try:
                if self.depots.torn:
                    raise _RolledBack
                self._replay(wary)
            except Pruned:
                self._skip()
            except _RolledBack:
                self._reload()

        self._with_repairs(replay)

    def still_open(self) -> bool:
        """Asked before sealing, which would otherwise write over the place of a lost manifest."""
        before = self.agreement, self.attempt, self._followed
        self.charter.amendments.refresh(copies=False)
        if self._amended or self._store.keys(records.round_folder(self.agreement.round + 1)):
            self.catch_up(wary=True)
        return (self.agreement, self.attempt, self._followed) == before

    def require_round(self, round: int) -> None:
        """Catches up with a round that this peer has been in, so all before it were decided."""

        def reach() -> None:
            self.catch_up(wary=True)
            if (now := self.agreement.round) < round:
                advice = (
                    f"This peer has reached round {round}. Was the store restored from a backup?"
                )
                raise Damaged([records.manifest_key(now, self.attempt)], advice)

        self._with_repairs(reach)

    def take(self, data: bytes) -> None:
        """Applies this attempt's manifest, already in hand. `catch_up` deals with a bad one."""
        with contextlib.suppress(Invalid, _Mismatch, _Amended, Damaged):
            self._apply(self._judge(data, self.attempt))

    def skip(self) -> None:
        self._with_repairs(self._skip)

    def look(self) -> None:
        """Lists the open round, and helps those who ask for it there."""
        self.listing = Listing.of(self._store.keys(records.round_folder(self.agreement.round)))
        if self._me:
            self._publisher.make_up_for(self._repairs.serve(self.listing.wanted), self.agreement)

    def stalled(self) -> None:
        """Is told that the round has been below its quorum for a while."""
        self._publisher.stalled(self.agreement, self.attempt)

    def doubt(self) -> None:
        """Reloads, as the state may have been damaged here."""
        self._store.say(f"Round {self.agreement.round}: other peers hold another state; reloading.")
        self.reloaded_in = self.agreement.round
        self.reload()

    def _with_repairs(self, action: Callable[[], T]) -> T:
        """Repeats `action` for as long as the damage that it meets is being mended."""
        in_vain = None
        while True:
            try:
                return action()
            except Damaged as damage:
                if damage.final or not self._me or damage.keys == in_vain:
                    damage.final = True
                    raise
                # Once more even if nothing is seen to change: it may have, before we looked.
                in_vain = None if self._repairs.ask(damage.keys) else damage.keys

    def _skip(self) -> None:
        self._store.say(
            f"Round {self.agreement.round} was pruned or is damaged; loading a newer snapshot."
        )
        self._reload()

    def _reload(self) -> None:
        tried: set[str] = set()
        damaged: list[str] = []
        while True:
            self.charter.amendments.refresh(copies=False)
            starts = snapshots.starts(self.charter, self._until, damaged)
            start, snapshot = next((s for s in starts if s[0].hash not in tried), (None, None))
            if start is None or snapshot is None:
                raise self._not_kept() or Damaged(damaged or [snapshots.index_key(0)])
            tried.add(start.hash)
            if (damaged or self._until != NEVER) and self._dead_end(start.round):
                continue
            try:
                with self._chase.lease(start.round, self._newest_snapshot):
                    snapshots.load(snapshot, self.depots)
                    self._enter(start)
                    self._replay(wary=True, joining=True)
            except _RolledBack:
                damaged.clear()
            except (Pruned, Unreadable) as error:
                damaged += error.keys
            except Damaged as damage:
                if damage.final or not damaged:
                    raise
                # What is missing here may only have been pruned, behind a snapshot that is damaged.
                raise Damaged([*damaged, *damage.keys]) from None
            else:
                if damaged:
                    self._store.say(f"Passed over {damaged[0]}, which is damaged or incomplete.")
                return

    def _dead_end(self, round: int) -> bool:
        """Whether a milestone's payloads are gone, so that loading it would lead nowhere."""
        history = self.charter.history
        if round == self._until or not history.is_milestone(round) or history.spares(round):
            return False
        newer = list(itertools.islice(snapshots.trusted(self.charter, after=round), 2))
        listing = Listing.of(self._store.keys(records.round_folder(round)))
        return len(newer) == 2 and not listing.payloads

    def _not_kept(self) -> UserError | None:
        """If the round that a reader wants is older than all that pruning keeps."""
        kept, history = sorted(snapshots.by_round(self._store))[-2:], self.charter.history
        whole = history.spares(self._until) or self._until in snapshots.milestones(self.charter)
        if not kept or self._until >= kept[0] or whole:
            return None
        milestones = snapshots.in_words(snapshots.milestones(self.charter)) or "none"
        return UserError(
            f"Round {self._until} is no longer kept. The swarm has the rounds from {kept[0]} on, "
            f"and these milestones: {milestones}."
        )

    def _newest_snapshot(self) -> int:
        return max(snapshots.by_round(self._store), default=0)

    def _enter(self, agreement: Agreement) -> None:
        self.agreement, self.attempt, self.passed_over = agreement, 0, []
        self.rules = self.rules_of(agreement.round)
        self.depots.enter(self.rules)
        self.inbox = Inbox(self.charter, agreement, self.depots, self._left_behind)

    def _left_behind(self) -> bool:
        """Only the rounds before a snapshot are ever pruned."""
        return next(snapshots.trusted(self.charter, after=self.agreement.round), None) is not None

    @property
    def _amended(self) -> bool:
        return self._followed != self.charter.amendments.last

    def _follow_log(self) -> None:
        history, round = self.charter.history, self.agreement.round
        self._followed = history.amendments[-1].number if history.amendments else 0
        if (amendment := history.rollback(self._until)) and amendment.start > round:
            assert amendment.rollback
            self._store.say(
                f"The founder has taken the swarm back to its state of round "
                f"{amendment.rollback.round}. It goes on as round {amendment.start}."
            )
            raise _RolledBack
        if (rules := history.rules(round)) != self.rules:
            self.rules = rules
            self.depots.enter(rules)

    def _replay(self, wary: bool, joining: bool = False) -> None:
        if wary:
            self.charter.amendments.refresh(copies=False)
        while self.agreement.round < self._until:
            self._follow_log()
            self.look()
            try:
                valid = self._next(wary, joining)
            except _Mismatch:
                self.doubt()
            except _Amended:
                pass
            else:
                if valid:
                    self._apply(valid)
                    size = sum(c.offer.size for c in valid.manifest.contributions)
                    self._chase.applied(valid.manifest.round, size)
                elif not self._amended:
                    self._chase.reset()
                    return

    def _next(self, wary: bool, joining: bool) -> _Valid | None:
        round = self.agreement.round
        if not self.finished and not self.charter.history.skips(round):
            return self._first_valid(joining) or (self._lost_manifest(joining) if wary else None)
        for attempt in sorted(self.listing.attempts):  # Only an amendment can follow.
            data = self._store.get(records.manifest_key(round, attempt), records.LARGEST)
            self.charter.is_amendment(data or b"", round, attempt)
        return None

    def _first_valid(self, joining: bool) -> _Valid | None:
        round = self.agreement.round
        if (choice := self._quorums_choice.pop(round, None)) and len(self.listing.attempts) > 1:
            return self._decided(Evidence(True, frozenset([choice]), 0))
        while (took := self._pass_amendment()) or self.attempt in self.listing.attempts:
            if took:
                continue
            try:
                try:
                    return self._read(self.attempt)
                except Unreadable as error:
                    return self._despite(error, joining)
            except Invalid as error:
                note = f"manifest {self.attempt} was invalid: {error}"
                self._store.say(f"Round {round}: {note}.")
                self.passed_over.append(records.exclusion(None, note))
                self.attempt += 1
        return None

    def _pass_amendment(self) -> bool:
        """If one took this attempt. If it is lost, it is put back before a manifest comes there."""
        if not self.charter.history.took(self.agreement.round, self.attempt):
            return False
        key = records.manifest_key(self.agreement.round, self.attempt)
        if self.charter.writes and self.attempt not in self.listing.attempts:
            self._store.put_back(key, self.charter.good_bytes(key) or b"")
        self.attempt += 1
        return True

    def _evidence(self, joining: bool) -> Evidence:
        return evidence.gather(self.charter, self.agreement.round, self._me, everywhere=joining)

    def _despite(self, error: Unreadable, joining: bool) -> _Valid:
        """The round's manifest, though this attempt cannot be read. `Invalid` if it never could."""
        found, superseded = self._evidence(joining), self.attempt + 1 in self.listing.attempts
        likely = not superseded and evidence.may_be_decided(self.charter, found, unreadable=True)
        if found.decided or (joining and likely):
            return self._decided(found)
        if self._left_behind():
            raise Pruned(error.keys)
        if not superseded:
            self._ask_once(error.keys)
        if self.charter.writes:  # So that what is missing now is missing for all, and for good.
            for key in error.keys:
                self._store.settle(key, 0)
        return self._read(self.attempt)

    def _lost_manifest(self, joining: bool) -> _Valid | None:
        """The manifest of a round that seemed open, if later rounds show that it has one."""
        found = self._evidence(joining)
        likely = evidence.may_be_decided(self.charter, found, unreadable=False)
        if found.decided or (joining and likely):
            return self._decided(found)
        if not found.hints:
            return None
        self.look()
        if self.attempt not in self.listing.attempts:
            self._ask_once([records.manifest_key(self.agreement.round, self.attempt)])
            self.look()
        return self._first_valid(joining)

    def _ask_once(self, keys: Sequence[str]) -> None:
        """Fewer than a quorum may have applied what we cannot read. They may also be lying."""
        if self._asked_in != self.agreement.round:
            self._asked_in = self.agreement.round
            self._repairs.ask(keys, min(2 * self.grace, repairs.PATIENCE))

    def _decided(self, found: Evidence) -> _Valid:
        """The manifest that the swarm went on from. Any other would split it."""
        self.look()
        self._expect_no_amendment()
        damaged: list[str] = []
        for attempt in sorted(self.listing.attempts):
            if self.charter.history.took(self.agreement.round, attempt):
                continue
            try:
                valid = self._read(attempt)
            except Unreadable as error:
                damaged += error.keys
            except Invalid:
                continue
            else:
                if valid.manifest.hash in found.manifests or not found.manifests:
                    return valid
        lost = records.manifest_key(self.agreement.round, self.listing.free_attempt)
        raise (Pruned if self._left_behind() else Damaged)(damaged or [lost])

    def _read(self, attempt: int) -> _Valid:
        key = records.manifest_key(self.agreement.round, attempt)
        with contextlib.suppress(Unreadable):  # The first download may be damaged.
            return self._judge(self._store.get(key, records.LARGEST) or b"", attempt)
        self._expect_no_amendment()
        return self._judge(self._store.get(key, records.LARGEST) or b"", attempt)

    def _expect_no_amendment(self) -> None:
        """What looks like a damaged manifest may be one, which the log has kept whole."""
        self.charter.amendments.refresh()
        if self._amended:
            raise _Amended

    def _judge(self, data: bytes, attempt: int) -> _Valid:
        agreement = self.agreement
        if self.charter.is_amendment(data, agreement.round, attempt):
            raise _Amended
        manifest = self.charter.attested(data, agreement.round, attempt)
        if self._amended:
            raise _Amended
        if manifest.members < agreement.members:
            raise Invalid("names an outdated membership")
        if manifest.parent != agreement.hash:
            raise self._mismatch(manifest)
        if manifest.previous != agreement.manifest:
            raise Invalid("follows another manifest")
        self.inbox.forget_unreadable()
        self.inbox.fetch(keys := [c.offer.key for c in manifest.contributions])
        verdicts = [self.inbox.verdicts[key] for key in keys]
        members = self.charter.version(manifest.members)
        assert members
        deliveries = judging.deliveries(self.rules, members, manifest, verdicts)
        return _Valid(data, manifest, members, deliveries)

    def _mismatch(self, manifest: Manifest) -> Exception:
        round, same_past = self.agreement.round, manifest.previous == self.agreement.manifest
        if self.reloaded_in != round:
            if not same_past:
                self._quorums_choice[round - 1] = manifest.previous
            return _Mismatch()
        if round and not same_past:
            return Damaged([records.manifest_key(round - 1, 0)])
        return UserError(
            f"In round {round} this peer computes another state than a quorum does, even after "
            "reloading. Check its memory and its release, or join again after the swarm's next "
            "snapshot."
        )

    def _apply(self, valid: _Valid) -> None:
        before, manifest = self.agreement, valid.manifest
        self._publisher.passing(before, manifest.attempt, sealed=manifest.hash == self.sealed)
        pairs = zip(manifest.contributions, valid.deliveries, strict=True)
        shares = [Share(d.read, c.weight, c.clip) for c, d in pairs if c.weight]
        try:
            state = records.root(self.depots.apply(shares, manifest.exponents))
        except Unreadable as error:  # Both on this peer's disk and in the store.
            pruned = isinstance(error, Absent) and self._left_behind()
            raise (Pruned if pruned else Damaged)(error.keys) from None
        key = records.manifest_key(before.round, manifest.attempt)
        self._holdings.keep(before.round, key, valid.data)
        deals = dealing.after(self.rules, before, manifest, valid.members)
        self._enter(judging.after(self.rules, before, manifest, state, deals))

    def turn(self, peer: str, round: int) -> tuple[str, int] | None:
        """Which payload a past round had of a peer, and how much of it, in units of 2**-16.

        Pruning hides neither.
        """
        last = self.agreement.turns.get(peer) if round >= self.rules.rolled_back else None
        if last is None or last.round < round:
            return None
        if last.round == round:
            return last.content, last.used * (last.clip or ONE)
        wanted = self.agreement.manifest
        for earlier in range(self.agreement.round - 1, round - 1, -1):
            manifest = self._with_repairs(functools.partial(self._manifest, earlier, wanted))
            wanted = manifest.previous
        found = (c for c in manifest.contributions if c.offer.peer == peer)
        return next(((c.offer.content, c.weight and c.clip) for c in found), None)

    def _manifest(self, round: int, hash: str) -> Manifest:
        listing, damaged = Listing.of(self._store.keys(records.round_folder(round))), []
        for key in (records.manifest_key(round, n) for n in sorted(listing.attempts)):
            data = self._holdings.get(key) or self._store.get(key, records.LARGEST)
            try:
                manifest, _ = records.open_signed(data or b"", Manifest)
            except Invalid:
                damaged.append(key)
            else:
                if manifest.hash == hash:
                    return manifest
        raise Damaged(damaged or [records.manifest_key(round, listing.free_attempt)])
