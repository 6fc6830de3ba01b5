"""The protocol: one peer's part in a round, from its presence to the new anchor.

    join       wait for admission, load a snapshot, and apply the manifests since
    begin      sign that this peer is in the round
    hurried    during training: whether the others are waiting
    exchange   upload a payload, seal the round if it is time, and apply its manifest

Each yields actions and is sent their events (actions.py), so there is no store, clock or thread
here. `Walk` (walk.py) decides which of a round's attempts at a manifest counts.
"""

import collections
import contextlib
import shlex
import statistics
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from sparseloco_jax.errors import UserError
from sparseloco_jax.swarm.protocol import actions as do
from sparseloco_jax.swarm.protocol import (
    averaging,
    dealing,
    evidence,
    judging,
    outboxes,
    records,
    repairs,
    sealing,
    tickets,
    walk,
)
from sparseloco_jax.swarm.protocol.actions import Steps, Sum, T
from sparseloco_jax.swarm.protocol.keys import Key
from sparseloco_jax.swarm.protocol.log import Log
from sparseloco_jax.swarm.protocol.records import (
    ONE,
    Absent,
    Agreement,
    Damaged,
    Header,
    Invalid,
    Manifest,
    Offer,
    Presence,
    Snapshot,
    Span,
    Unreadable,
)
from sparseloco_jax.swarm.protocol.rules import NEVER
from sparseloco_jax.swarm.protocol.scoring import Scorer
from sparseloco_jax.swarm.protocol.verdicts import Delivery, Fault, Measure, Pending, Rejection
from sparseloco_jax.swarm.protocol.walk import Decision, LookAgain, Pruned, Walk

_AUDIT = 60
"""Seconds between checks of run.json and the log, at least."""
_ANOTHER_STATE = Rejection("made for another state", owned=True)
_NOT_READ = Measure(1, ())


class _RolledBack(Exception):
    """The state in hand leads nowhere, so a snapshot must take its place."""


class Outcome(NamedTuple):
    """Where the swarm stands after a peer has joined, or its payload's round is decided."""

    round: int
    """The open one. `fragment`, `steps` and `config` are its rules."""
    fragment: int
    steps: Sequence[int] | None
    config: dict[str, Any]
    finished: bool
    checksum: str
    tokens: int
    contributors: int
    slot: int
    slots: int
    rows: list[list[Span]]
    """For each corpus, those that this peer is to read."""
    read: Sequence[int]
    """How many of them it had read when it sent its last payload."""
    swarm_read: list[int]
    """For each corpus, how many all peers together have read."""
    sent_in: int | None = None
    """The round of this peer's last payload, which the rest is about."""
    used: bool = False
    refund: tuple[dict[str, Any], int, float] | None = None
    """If it was not applied in full: its round's config and fragment, and the share left."""
    thinned: bool = False
    """Whether all is left of the entries that the average lacks, which the peer has at hand."""
    rolled_back: bool = False
    own_rows: int = 0
    bytes_sent: int = 0


class Round(Walk):
    """The round that a peer is in. Without a key, it only follows the swarm."""

    agreement: Agreement
    _averages: averaging.Averages
    verdicts: dict[str, Delivery | Rejection]
    """On this round's payloads, by name."""

    def __init__(
        self,
        log: Log,
        key: Key | None = None,
        *,
        scores: bool = False,
        checks: bool = False,
        outbox: str | None = None,
    ) -> None:
        """`scores` and `checks` are `Scorer`'s. `outbox` is the public address of this peer's."""
        super().__init__(log, log.terms.start.round, key.public if key else None)
        self.rules, self._signer = log.rules(self.number), key
        self.torn = True
        """Whether the anchor is of no one round, as before a load or halfway through a change."""
        secret = key.sign(b"samples of %b" % log.terms.id.encode()) if key else ""
        self._scorer = Scorer(scores=scores, checks=checks, secret=secret)
        self._repairs, self._collector = repairs.Repairs(log, self._me), outboxes.Collector(log)
        self.outbox, self._writes, self._posted = outbox, bool(key and not outbox), False
        self._width = 1
        """Times the cap: the outboxes that are asked. It grows while there is no quorum."""
        self._durations: collections.deque[float] = collections.deque(maxlen=5)
        self._began: float | None = None
        self._since: dict[str, float] = {}
        self._refreshed: tuple[object, float] = None, 0.0
        self._audited: float | None = None
        self._header: Header | None = None
        self._last: Manifest | None = None
        self._recalled = self._skims = False
        """It skims if it reads only the headers of payloads, as contributors do with `keep`."""
        self._sealed = self._said = ""
        self._reloaded_in = self._asked_in = -1
        self._displaced = self._parts = 0

    @property
    def _round_seconds(self) -> float:
        return statistics.median(self._durations or [0])

    @property
    def grace(self) -> float:
        return max(self.rules.settings.grace, self._round_seconds / 4)

    def watch_interval(self, now: float) -> float:
        """During training. A first round's length is not known, so it is taken to be its age."""
        age = 0 if self._began is None else now - self._began
        return min(max(self.grace / 8, age / 32), repairs.LONGEST_PAUSE)

    def join(self, where: str = "STORE") -> Steps[None]:
        started = self._audited = yield do.Now()
        yield from self.log.refresh()
        flag = f" --outbox {shlex.quote(self.outbox)}" if self.outbox else ""
        while not (member := self.log.members.table.get(self._me or "")) or (
            self.outbox not in (None, member.outbox) and not member.revoked
        ):
            yield from self._say(
                "This peer is not admitted yet, and waits. Ask the founder to run:\n"
                f"  sparseloco swarm admit {shlex.quote(where)} {self._me}{flag}"
            )
            yield from self._pause(started)
            yield from self.log.refresh()
        self._admitted()
        yield from self.reload()

    def begin(self) -> Steps[None]:
        """Tells the others to wait for this peer, and leaves proof that the last round ended."""
        now, at = (yield do.Now()), self.agreement
        if self._began is not None:
            self._durations.append(now - self._began)
        self._began, self._since = now, {}
        self._scorer.follow(self.number, self.verdicts)
        yield from self._be_present()
        if self.rules.finished:
            yield from self._collector.see_off(at, min(self.grace, 10))

    def _be_present(self) -> Steps[None]:
        at, key = self.agreement, self._signer
        assert key
        presence = records.sign(Presence(self.log.terms.id, at.round, at.manifest, at.hash), key)
        if self.outbox:
            yield do.Post(outboxes.PRESENT, presence)
        else:
            yield do.Create(records.present_key(at.round, key.public), presence)

    def hurried(self) -> Steps[bool]:
        """One look at the store during training: whether to send now what there is."""
        try:
            yield from self._look()
            found = yield from evidence.attempts(self.log, self.number, self.listing)
            if found.manifests or self.log.history.skips(self.number):
                return True
            ready = (yield from self._open_round()).sets_the_pace
        except Pruned:
            return True
        return self._seconds_true("others are ready", ready, (yield do.Now())) >= self.grace / 2

    def exchange(self, pending: Pending) -> Steps[int | None]:
        """Delivers a payload, and sees its round decided.

        Gives the share of it that was applied, in units of 2**-16; None if it had no turn. It may
        be called again with the same payload, after a crash at any point.
        """
        started, uploaded_for, patience = (yield do.Now()), None, 4.0
        while True:
            # A long wait may be for something that is lost. The checks thin out as it goes on.
            if wary := (yield do.Now()) - started >= patience:
                patience = min(2 * patience, patience + 600)
                if self.outbox and patience > 8 * self.grace and not self._is_stored():
                    uploaded_for = None
                if (unreadable := self._forget_unreadable()) and self._writes:
                    yield from repairs.post(self.number, unreadable)
            yield from self.catch_up(wary=wary)
            if self.number > pending.round or self.rules.finished:
                return (yield from self._applied(pending))
            if self.number < pending.round:
                yield from self._with_repairs(lambda: self._reach(pending.round))
            elif uploaded_for != self.agreement.hash:
                yield from self._upload(pending)
                started, uploaded_for = (yield do.Now()), self.agreement.hash
            else:
                yield from self._send_if_wanted()
                try:
                    if not (yield from self._seal_if_due(pending, started)):
                        yield from self._pause(started)
                except Pruned:
                    yield from self._with_repairs(self._skip)

    def outcome(self, pending: Pending | None, applied: int | None) -> Outcome:
        """For the training loop, given what `exchange` said of its payload."""
        at, rules, slots = self.agreement, self.rules, self.rules.settings.slots
        slot, deals = self.log.members.table[self._me or ""].slot, dealing.deals(rules, at)
        found = Outcome(
            *(at.round, rules.fragment, rules.steps, rules.config, rules.finished, at.state),
            tokens=at.tokens,
            contributors=sum(t.used and t.round == at.round - 1 for t in at.turns.values()),
            slot=slot,
            slots=slots,
            rows=[
                dealing.rows_of(*x, slot, slots) for x in zip(deals, rules.portions, strict=True)
            ],
            read=[0] * len(deals),
            swarm_read=list(map(dealing.rows_read, deals)),
        )
        if pending is None:
            return found
        rolled_back, then = rules.rolled_back > pending.round, self.log.rules(pending.round)
        waits = applied is None and not rolled_back and dealing.reserved(deals[0], slot)
        left = 0 if rolled_back else 1 - (applied or 0) / ONE
        thinned = bool(applied) and self._recalled and not rolled_back
        return found._replace(
            read=pending.read if waits else found.read,
            sent_in=pending.round,
            used=bool(applied),
            refund=(then.config, then.fragment, left) if left or thinned else None,
            thinned=thinned,
            rolled_back=rolled_back,
            own_rows=pending.own_rows,
            bytes_sent=pending.size,
        )

    # Sending.

    def _upload(self, pending: Pending) -> Steps[None]:
        yield from self.log.refresh()
        key = self._admitted()
        offer = Offer(
            run=self.log.terms.id,
            round=pending.round,
            parent=self.agreement.hash,
            members=self.log.members.version,
            peer=key.public,
            content=pending.content,
            tokens=pending.tokens,
            size=pending.size,
            training_ms=pending.training_ms,
            exchange_ms=pending.exchange_ms,
            read=tuple(pending.read),
            length=pending.length,
            received=pending.received,
        )
        self._header = Header(*offer.signed(key), tuple(pending.hashes))
        if self.outbox:
            yield from self._be_present()  # It may have been restarted, or lost its outbox.
            yield do.Post(outboxes.OFFER, self._header.data)
            self._posted = False
        else:
            yield from tickets.take(offer)
            yield do.Upload(self._header)

    def _is_stored(self) -> bool:
        return self._me in self.listing.payloads

    def _send_if_wanted(self) -> Steps[None]:
        if not (header := self._header) or (offer := header.offer).round != self.number:
            return
        if self.outbox:
            # Anyone can read an outbox, so the payload must be known to have been first.
            if not self._posted and (yield do.Get(tickets.receipt(offer), 0)) is not None:
                yield do.Upload(header)
                self._posted = True
        elif offer.key not in self.listing.payloads.get(offer.peer, ()):
            yield from self.log.audit()
            text = f"Round {offer.round}: this peer's payload has vanished. Sending it again."
            yield from self._say(text)
            yield do.Upload(header)

    def _applied(self, pending: Pending) -> Steps[int | None]:
        content, share = yield from self._with_repairs(lambda: self._turn(pending.round))
        if content not in (None, pending.content):
            # Once may be this peer's own past, if it was restarted without its directory.
            self._displaced += 1
            if self._displaced > 1:
                raise UserError(
                    "Another process is training with this key, on the same data. Stop one, or "
                    "give each its own key with --key."
                )
        self._recalled, then = False, self.log.rules(pending.round)
        if share and then.keep:
            # Once the average is pruned, nothing shows what it left out. That is then given up.
            with contextlib.suppress(Damaged):
                manifest = yield from self._manifest_of(pending.round)
                self._recalled = yield do.Recall(then, averaging.thinned_of(manifest))
        return share if content == pending.content else None

    def _turn(self, round: int) -> Steps[tuple[str | None, int]]:
        """Which of its payloads a past round had, and how much of it. Pruning hides neither."""
        last = self.agreement.turns.get(self._me or "") if round >= self.rules.rolled_back else None
        if last is None or last.round < round:
            return None, 0
        if last.round == round:
            return last.content, last.used * (ONE - last.clipped)
        manifest = yield from self._manifest_of(round)
        ours = (c for c in manifest.contributions if c.offer.peer == self._me)
        return next(((c.offer.content, c.weight and c.clip) for c in ours), (None, 0))

    def _manifest_of(self, round: int) -> Steps[Manifest]:
        if (last := self._last) and (last.round, last.hash) == (round, self.agreement.manifest):
            return last
        rounds = range(self.number - 1, round - 1, -1)
        named = {rounds[0]: {self.agreement.manifest}}
        for found in (yield from walk.looking_back(self.log, rounds, named)):
            if not found.manifests:
                raise Damaged(found.lost)
        return found.manifests[0]

    # Checking the others' payloads.

    def _open_round(self) -> Steps[sealing.OpenRound]:
        # After the listing, so that every membership that an honest payload names is known.
        now, (seen, when) = (yield do.Now()), self._refreshed
        interval = self.watch_interval(now)
        if now - (self._audited or 0) >= max(_AUDIT, self._round_seconds, 8 * interval):
            yield from self.log.audit()
            self._audited = yield do.Now()
        if seen != self.listing.payloads or now - when >= max(self.grace, 4 * interval):
            yield from self.log.refresh()
            self._refreshed = self.listing.payloads, (yield do.Now())
        me, at, table = self._admitted().public, self.agreement, self.log.members.table
        strangers = (m.outbox or (self._scorer.checks and not m.seals) for m in table.values())
        if len(table) > self.rules.settings.cap or (table[me].seals and any(strangers)):
            yield from self._scorer.standings.read(self.log, self.number, at.manifest)
        if self._skims != (skims := bool(self.rules.keep) and not table[me].seals):
            self._skims = skims
            self.verdicts.clear()
        listing = self._collector.at_hand(self.listing, at.round) if not skims else self.listing
        state = listing, self.verdicts, self._scorer.standings, self._width
        found = sealing.OpenRound(self.log, self.rules, at, *state)
        if table[me].seals:
            yield from self._collector.look(at, listing, found.called, self._parts, self.grace)
        yield from self._fetch(found.sure_of_a_turn())
        return found

    def _fetch(self, keys: Iterable[str]) -> Steps[None]:
        """Reaches a verdict on each of these objects."""
        if not (keys := [key for key in keys if key not in self.verdicts]):
            return
        opened = dict(zip(keys, (yield do.Each(list(map(self._open_payload, keys)))), strict=True))
        self.verdicts |= {key: x for key, x in opened.items() if isinstance(x, Rejection)}
        headers = [x for x in opened.values() if isinstance(x, Header)]
        if self._skims:
            self.verdicts |= {header.offer.key: Delivery(header, _NOT_READ) for header in headers}
            return
        for header, parts in zip(headers, (yield do.Check(headers)), strict=True):
            faults = [part for part in parts if isinstance(part, Fault)]
            unreadable = tuple(key for fault in faults for key in fault.unreadable)
            if any(fault.absent for fault in faults) and (yield from self._left_behind()):
                raise Pruned(unreadable)
            verdict: Delivery | Rejection
            if final := [fault for fault in faults if not fault.unreadable]:
                verdict = Rejection(final[0].reason, owned=True)
            elif faults:
                verdict = Rejection(faults[0].reason, owned=True, unreadable=unreadable)
            else:
                verdict = Delivery(header, Measure.joined(parts))
            self.verdicts[header.offer.key] = verdict

    def _open_payload(self, key: str) -> Steps[Header | Rejection]:
        round = self.number
        try:
            header = yield do.Download(
                round, key, lambda x: judging.open_payload(self.log, round, key, x)
            )
        except Invalid as error:
            if isinstance(error, Absent) and (yield from self._left_behind()):
                raise Pruned([key]) from None
            return Rejection(str(error), owned=False, unreadable=(key,))
        if header.offer.parent != self.agreement.hash:
            return _ANOTHER_STATE
        fits = len(header.parts) == self._parts
        return header if fits else Rejection("made for another model", owned=True)

    def _forget_unreadable(self) -> list[str]:
        """Drops the verdicts that a repair would change, and gives the objects concerned."""
        keys: list[str] = []
        for key, verdict in list(self.verdicts.items()):
            if isinstance(verdict, Rejection) and verdict.unreadable:
                keys += verdict.unreadable
                del self.verdicts[key]
                self._collector.fetched.discard(key)
        return keys

    # Sealing.

    def _seal_if_due(self, pending: Pending, started: float) -> Steps[bool]:
        """Says whether there is any point in looking again at once."""
        listed = yield do.Now()
        found, now = (yield from self._open_round()), (yield do.Now())
        members, quorum, arrived = self.log.members, self.rules.settings.quorum, found.arrived
        seals = members.table[self._me or ""].seals and not self._skims
        if seals and self.rules.keep:
            for proposal in (yield from self._cosigned()):
                if judging.may_publish(self.log, proposal.signatures, proposal.manifest):
                    yield from self._seal(*proposal)
                    return True
                seals = False  # It has done its part.
        # Downloads take time, and who came meanwhile is not in this listing.
        waited = self._seconds_true("quorum", len(arrived) >= quorum, now) - (now - listed)
        grace = self.grace + (0 if found.sets_the_pace else self._seconds_spared(pending))
        if seals and len(arrived) >= quorum and (not found.awaited or waited >= grace):
            while keys := found.unchecked():
                yield from self._fetch(keys)
            judges = self.passed_over, self._scorer, self._collector.faults
            if manifest := (yield from found.draft(self.attempt, *judges)):
                return (yield from self._complete(manifest))

        if len(arrived) < quorum:
            self._width = 1 + int((now - started) / self.grace)
            if now - started >= min(self.grace, 10):
                yield do.Stall(self.agreement, self.attempt)
            long, disputed = now - started >= self.grace, _ANOTHER_STATE in self.verdicts.values()
            if long and disputed and self._reloaded_in != self.number:
                yield from self._doubt()
                return True
            if long or (len(found.active) < quorum and now - started >= 2):
                text = sealing.waiting(self.number, quorum, members, arrived, found.missing)
                yield from self._say(text)
        elif waited >= 2 * self.grace and not seals:
            present = self.listing.present
            yield from self._say(sealing.waiting_for_a_sealer(self.rules, members, present))
        return False

    def _complete(self, draft: Manifest) -> Steps[bool]:
        key, manifest = self._admitted(), draft
        if self.rules.stride or self.rules.keep:
            try:
                manifest = yield from self._averages.completed(draft, self._sum(draft))
            except Invalid as error:  # As when this peer's disk has lost a payload.
                yield from self._say(f"Round {self.number} could not be averaged: {error}.")
                self.verdicts.clear()
                self._averages = averaging.Averages(self.log, self.number)
                return False
        if self.rules.keep and not judging.may_publish(self.log, [key.public], manifest):
            yield from self._averages.propose(manifest, key)
        else:
            yield from self._seal(manifest, {})
        return True

    def _cosigned(self) -> Steps[list[averaging.Proposal]]:
        """The proposals that this peer has signed, which are all that it finds to be right."""
        at, key = self.agreement, self._admitted()
        found = yield from self._averages.proposals(self.listing.proposals, self.attempt)
        for theirs in (p.manifest for p in found if key.public not in p.signatures):
            if (theirs.parent, theirs.previous) == (at.hash, at.manifest):
                with contextlib.suppress(Invalid):
                    yield from self._check_payloads(theirs)
                    if (yield from self._averages.completed(theirs, self._sum(theirs))) == theirs:
                        yield from self._averages.propose(theirs, key)
        return [proposal for proposal in found if key.public in proposal.signatures]

    def _seal(self, manifest: Manifest, signatures: Mapping[str, str]) -> Steps[None]:
        """Of all who try, the store picks one. `catch_up` deals with a bad winner."""
        before = self.agreement, self.attempt, self._followed
        yield from self.log.refresh()
        # The place may be free only because the round's manifest was lost.
        if self._amended or (yield do.Keys(records.round_folder(self.number + 1))):
            yield from self.catch_up(wary=True)
        if (self.agreement, self.attempt, self._followed) != before:
            return
        others = sorted(pair for pair in signatures.items() if pair[0] != self._me)
        data = records.sign(manifest, self._admitted(), others)
        if (stored := (yield do.Create(self._key(self.attempt), data))) == data:
            self._sealed = manifest.hash
        with contextlib.suppress(Invalid, LookAgain, Damaged):
            yield from self._pass((yield from self._judge(stored, self.attempt)))

    def _seconds_spared(self, pending: Pending) -> float:
        """By cutting this round short. The others are not late until it would have ended."""
        share = pending.tokens / (self.rules.round_tokens or 1)
        return pending.training_ms / 1000 * (1 / share - 1) if 0 < share < 1 else 0

    # Applying manifests.

    def catch_up(self, *, wary: bool) -> Steps[None]:
        """Applies every manifest that there is, and lists the round that is open."""

        def follow() -> Steps[None]:
            try:
                if self.torn:
                    raise _RolledBack
                yield from self._walk(wary, afresh=False)
                yield do.Arrive()
            except Pruned:
                yield from self._skip()
            except _RolledBack:
                yield from self._reload()

        return self._with_repairs(follow)

    def _reach(self, round: int) -> Steps[None]:
        """A round that this peer has been in, so all before it were decided."""
        yield from self.catch_up(wary=True)
        if self.number < round:
            advice = f"This peer has reached round {round}. Was the store restored from a backup?"
            raise Damaged([self._key(self.attempt)], advice)

    def _follow_log(self) -> Steps[None]:
        if (amendment := self.log.history.rollback(self._until)) and amendment.start > self.number:
            assert amendment.rollback
            yield do.Say(
                f"The founder has taken the swarm back to its state of round "
                f"{amendment.rollback.round}. It goes on as round {amendment.start}."
            )
            raise _RolledBack
        if (rules := self.log.rules(self.number)) != self.rules:
            self.rules, self._parts = rules, (yield do.Enter(rules))

    def _look(self) -> Steps[None]:
        """Also helps those who ask for repairs in this round."""
        yield from super()._look()
        lacking = (yield from self._repairs.serve(self.listing.wanted)) if self._writes else []
        if lacking and not self.torn:
            yield do.MakeUpFor(lacking, self.agreement)

    def _judge(self, data: bytes, attempt: int) -> Steps[Decision]:
        manifest, _ = decision = yield from super()._judge(data, attempt)
        if manifest.members < self.agreement.members:
            raise Invalid("names an outdated membership")
        if manifest.parent != self.agreement.hash:
            yield from self._dispute(manifest)
        if manifest.previous != self.agreement.manifest:
            raise Invalid("follows another manifest")
        if not manifest.average:
            self._forget_unreadable()
            yield from self._check_payloads(manifest)
        if manifest.norm != (yield from self._averages.norm((yield from self._to_apply(manifest)))):
            raise Invalid("wrong rate")
        return decision

    def _check_payloads(self, manifest: Manifest) -> Steps[None]:
        yield from self._fetch(keys := [c.offer.key for c in manifest.contributions])
        if not self._is_weighed(manifest, judging.measures([self.verdicts[key] for key in keys])):
            raise Invalid("wrong weights, clip factors or exponents")

    def _sum(self, manifest: Manifest) -> Sum:
        """Of payloads that have been found valid."""
        verdicts = ((self.verdicts[c.offer.key], c) for c in manifest.contributions if c.weight)
        counted = [(v.header, c.weight, c.clip) for v, c in verdicts if isinstance(v, Delivery)]
        return Sum(counted, manifest.exponents)

    def _to_apply(self, manifest: Manifest) -> Steps[Sum]:
        """A sealer too applies the average that was signed, or it could part from the others."""
        if manifest.average:
            return (yield from self._averages.published(manifest))
        return self._sum(manifest)

    def _is_weighed(self, manifest: Manifest, measures: list[Measure]) -> bool:
        members = self.log.versions[manifest.members]
        return judging.is_weighed(self.rules, members, manifest, measures)

    def _pass(self, decision: Decision) -> Steps[None]:
        manifest, signed = decision
        yield do.Preserve(self.agreement, manifest.attempt, manifest.hash == self._sealed)
        sum, self._last, self.torn = (yield from self._to_apply(manifest)), manifest, True
        try:
            state = yield do.Apply(manifest, signed, sum)
        except Unreadable as error:  # Both on this peer's disk and in the store.
            pruned = isinstance(error, Absent) and (yield from self._left_behind())
            raise (Pruned if pruned else Damaged)(error.keys) from None
        if self._scorer.standings.next == manifest.round:
            self._scorer.standings.add(manifest)
        yield from self._enter(self._after(manifest, state))

    def _after(self, manifest: Manifest, state: str) -> Agreement:
        members = self.log.versions[manifest.members]
        return judging.after(self.rules, members, self.agreement, manifest, state)

    def _enter(self, agreement: Agreement) -> Steps[None]:
        self._move_to(agreement.round)
        self.agreement, self.rules, self.verdicts = agreement, self.log.rules(self.number), {}
        self._width, self._skims = 1, False
        self._averages = averaging.Averages(self.log, self.number)
        self.torn, self._parts = False, (yield do.Enter(self.rules))

    # Starting again from a snapshot.

    def reload(self) -> Steps[None]:
        """Builds the state afresh, from the newest snapshot that is whole."""
        return self._with_repairs(self._reload)

    def go_to(self, round: int) -> Steps[None]:
        """For readers: builds the state as it was before this round, if that is still kept."""
        self._until = round
        yield from self._reload()
        if self.number != round:
            skipped = self.log.history.skips(round)
            why = "a rollback skipped it" if skipped else f"it is at round {self.number}"
            raise UserError(f"The swarm has no round {round}: {why}.")

    def _skip(self) -> Steps[None]:
        yield do.Say(f"Round {self.number} was pruned or is damaged; loading a newer snapshot.")
        yield from self._reload()

    def _doubt(self) -> Steps[None]:
        yield do.Say(f"Round {self.number}: other peers hold another state; reloading.")
        self._reloaded_in = self.number
        yield from self.reload()

    def _dispute(self, manifest: Manifest) -> Steps[None]:
        """A quorum has signed another agreement than ours, which may have been damaged here."""
        round, same_past = self.number, manifest.previous == self.agreement.manifest
        if self._reloaded_in != round:
            if not same_past:
                self._quorums_choice[round - 1] = manifest.previous
            yield from self._doubt()
            raise LookAgain
        if round and not same_past:
            raise Damaged([records.manifest_key(round - 1, 0)])
        raise UserError(
            f"In round {round} this peer computes another state than a quorum does, even after "
            "reloading. Check its memory and its release, or join again after the swarm's next "
            "snapshot."
        )

    def _reload(self) -> Steps[None]:
        tried, damaged = set[int](), list[str]()
        while True:
            yield from self.log.refresh()
            if not (found := (yield from self._start(tried, damaged))):
                yield from self._require_kept()
                raise Damaged(damaged or [records.snapshot_key(self.log.terms.start.round)])
            start, snapshot = found
            if (damaged or self._until != NEVER) and (yield from self._dead_end(start.round)):
                continue
            try:
                self.torn = True
                yield do.Restore(snapshot, start.round)
                yield from self._enter(start)
                yield from self._walk(wary=True, afresh=True)
            except _RolledBack:
                tried.clear()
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
                    yield do.Say(f"Passed over {damaged[0]}, which is damaged or incomplete.")
                yield do.Arrive()
                return

    def _start(
        self, tried: set[int], damaged: list[str]
    ) -> Steps[tuple[Agreement, Snapshot] | None]:
        """The newest place that is left from which to replay, and the state to load there."""
        amendment = self.log.history.rollback(self._until)
        after = amendment.start - 1 if amendment else -1
        for found in (
            yield from evidence.snapshots(
                self.log, after=after, until=self._until, but=tried, damaged=damaged
            )
        ):
            tried.add(found.position.round)
            return found.position, found
        if not (amendment and (back := amendment.rollback)) or back.round in tried:
            return None
        if amendment.start <= self.log.terms.start.round:
            return None
        tried.add(back.round)
        for _ in range(2):
            with contextlib.suppress(Invalid):
                found = records.parse(
                    (yield do.Get(key := records.snapshot_key(back.round))) or b"", Snapshot
                )
                if (found.position.round, records.root(found.parts)) == (back.round, back.state):
                    return judging.after_rollback(amendment), found
        damaged.append(key)
        return None

    def _dead_end(self, round: int) -> Steps[bool]:
        """Whether a milestone's payloads are gone, so that loading it would lead nowhere."""
        history = self.log.history
        if round == self._until or not history.is_milestone(round) or history.spares(round):
            return False
        newer = yield from evidence.snapshots(self.log, 2, after=round)
        return len(newer) == 2 and not (yield from evidence.listing(round)).payloads

    def _require_kept(self) -> Steps[None]:
        """The round that a reader wants may be older than all that pruning keeps."""
        kept = list((yield from evidence.stored_snapshots()))[-2:]
        milestones = yield from evidence.milestones(self.log)
        whole = self.log.history.spares(self._until) or self._until in milestones
        if kept and self._until < kept[0] and not whole:
            raise UserError(
                f"Round {self._until} is no longer kept. The swarm has the rounds from {kept[0]} "
                f"on, and these milestones: {evidence.in_words(milestones) or 'none'}."
            )

    # Waiting, and asking for repairs.

    def _with_repairs(self, procedure: Callable[[], Steps[T]]) -> Steps[T]:
        """Repeats it for as long as the damage that it meets is being mended."""
        in_vain = None
        while True:
            try:
                return (yield from procedure())
            except Damaged as damage:
                if self.outbox:  # It can ask nobody, but a snapshot or a repair may come.
                    yield from self._say(f"{damage} This peer keeps trying.")
                    yield do.Sleep(min(self.grace, repairs.LONGEST_PAUSE))
                    continue
                if damage.final or not self._me or damage.keys == in_vain:
                    damage.final = True
                    raise
                # Once more even if nothing is seen to change: it may have, before we looked.
                in_vain = None if (yield from self._repairs.ask(damage.keys)) else damage.keys

    def _ask_once(self, keys: Sequence[str]) -> Steps[None]:
        """Fewer than a quorum may have applied what we cannot read. They may also be lying."""
        if self._writes and self._asked_in != self.number:
            self._asked_in = self.number
            yield from self._repairs.ask(keys, min(2 * self.grace, repairs.PATIENCE))

    def _admitted(self) -> Key:
        if not (self._signer and self.log.members.admits(self._signer.public)):
            raise UserError("The founder has revoked this peer's key.")
        return self._signer

    def _seconds_true(self, name: str, condition: bool, now: float) -> float:
        """For how long a condition has been seen to hold in this round, or -1."""
        if not condition:
            self._since.pop(name, None)
            return -1
        return now - self._since.setdefault(name, now)

    def _pause(self, started: float) -> Steps[None]:
        """An eighth of the wait so far, up to a limit that follows the round's length."""
        waited = (yield do.Now()) - started
        longest = max(min(self.grace / 4, 5.0), self._round_seconds / 32, waited / 32)
        # Each look of a sealer asks many outboxes, and many contributors look at one store.
        crowded = any(member.outbox for member in self.log.members.table.values())
        shortest = min(self.grace / 16, 0.5) if crowded else 0.02
        yield do.Sleep(min(max(waited / 8, shortest), longest, repairs.LONGEST_PAUSE))

    def _say(self, text: str) -> Steps[None]:
        if text != self._said:
            self._said = text
            yield do.Say(text)
