"""One peer's part in the rounds. It blocks, and knows time only through the store's clock."""

import collections
import contextlib
import shlex
import statistics

import msgspec

from sparseloco_jax.errors import UserError
from sparseloco_jax.swarm.protocol import records
from sparseloco_jax.swarm.protocol.keys import Key
from sparseloco_jax.swarm.protocol.records import Invalid, Offer, Presence
from sparseloco_jax.swarm.protocol.scoring import Scorer
from sparseloco_jax.swarm.protocol.sealing import OpenRound, waiting, waiting_for_a_sealer
from sparseloco_jax.swarm.protocol.settings import Settings
from sparseloco_jax.swarm.protocol.verdicts import Pending, Rejection
from sparseloco_jax.swarm.store import repairs, tickets
from sparseloco_jax.swarm.store.charter import Charter
from sparseloco_jax.swarm.store.depots import Depots
from sparseloco_jax.swarm.store.inbox import ANOTHER_STATE, Pruned
from sparseloco_jax.swarm.store.ledger import Ledger

_AUDIT = 60
"""Seconds between checks of run.json and the members, at least."""


class Peer:
    def __init__(self, charter: Charter, key: Key, depots: Depots) -> None:
        self.ledger = Ledger(charter, depots, key.public)
        self._charter, self._key = charter, key
        self._store, self._clock = charter.store, charter.store.clock
        self._durations: collections.deque[float] = collections.deque(maxlen=5)
        self._began: float | None = None
        self._since: dict[str, float] = {}
        self._refreshed: tuple[object, float] = (None, 0.0)
        self._said = ""
        self._displaced = 0
        self._offer: Offer | None = None
        self._audited = self._clock.now()
        self._scorer = Scorer(
            depots.gains if depots.loss else None,
            lambda round: tickets.order(charter.store, round),
            keeps_scores=lambda: charter.keeps_proofs or bool(charter.members.founded_by),
        )

    @property
    def _settings(self) -> Settings:
        return self.ledger.rules.settings

    @property
    def _round_seconds(self) -> float:
        return statistics.median(self._durations or [0])

    @property
    def grace(self) -> float:
        return max(self._settings.grace, self._round_seconds / 4)

    @property
    def watch_interval(self) -> float:
        """During training. A first round's length is not known, so it is taken to be its age."""
        age = self._clock.now() - (self._began or self._clock.now())
        return min(max(self.grace / 8, age / 32), repairs.LONGEST_PAUSE)

    def join(self, where: str = "STORE") -> None:
        """Waits to be admitted, and reaches the present round."""
        started = self._clock.now()
        while self._key.public not in self._charter.refresh().table:
            self._say(
                "This peer is not admitted yet, and waits. Ask the founder to run:\n"
                f"  sparseloco swarm admit {shlex.quote(where)} {self._key.public}"
            )
            self._pause(started)
        self._require_admitted()
        self.ledger.reload()

    def begin(self) -> None:
        """Tells the others to wait for this peer, and leaves proof that the last round ended."""
        now = self._clock.now()
        if self._began is not None:
            self._durations.append(now - self._began)
        self._began, self._since = now, {}
        self.ledger.grace, agreement = self.grace, self.ledger.agreement
        self._scorer.follow(agreement.round, self.ledger.inbox.verdicts)
        presence = Presence(
            self._charter.terms.id, agreement.round, agreement.manifest, agreement.hash
        )
        key = records.present_key(agreement.round, self._key.public)
        self._store.create(key, records.sign(presence, self._key))

    def hurried(self) -> bool:
        """One look at the store during training: whether to send now what there is."""
        ledger = self.ledger
        try:
            ledger.look()
            round = ledger.agreement.round
            for attempt in ledger.listing.attempts:
                if not self._charter.history.took(round, attempt) and self._seals(round, attempt):
                    return True
            if self._charter.history.skips(round):
                return True
            ready = self._open_round().sets_the_pace
        except Pruned:
            return True
        return self._seconds_true("others are ready", ready) >= self.grace / 2

    def _seals(self, round: int, attempt: int) -> bool:
        data = self._store.get(records.manifest_key(round, attempt), records.LARGEST) or b""
        with contextlib.suppress(Invalid):
            if not self._charter.is_amendment(data, round, attempt):
                return bool(self._charter.attested(data, round, attempt))
        return False

    def exchange(self, pending: Pending) -> int | None:
        """Delivers a payload, and sees its round decided.

        Gives the share of it that was applied, in units of 2**-16; None if it had no turn. It may
        be called again with the same payload, after a crash at any point.
        """
        ledger, started, uploaded_for = self.ledger, self._clock.now(), None
        patience = 4.0
        while True:
            # A long wait may be for something that is lost. The checks thin out as it goes on.
            if wary := self._clock.now() - started >= patience:
                patience = min(2 * patience, patience + 600)
                if unreadable := ledger.inbox.forget_unreadable():
                    repairs.post(self._charter, ledger.agreement.round, unreadable)
            ledger.catch_up(wary=wary)
            if ledger.agreement.round > pending.round or ledger.finished:
                return self._applied(pending)
            if ledger.agreement.round < pending.round:
                ledger.require_round(pending.round)
                continue
            if uploaded_for != ledger.agreement.hash:
                self._upload(pending)
                started, uploaded_for = self._clock.now(), ledger.agreement.hash
                continue
            self._send_again_if_lost(pending)
            try:
                if not self._decide(pending, started):
                    self._pause(started)
            except Pruned:
                ledger.skip()

    def _send_again_if_lost(self, pending: Pending) -> None:
        offer, listed = self._offer, self.ledger.listing.payloads.get(self._key.public, ())
        if offer and offer.round == pending.round and offer.key not in listed:
            self._charter.audit()
            self._say(f"Round {offer.round}: this peer's payload has vanished. Sending it again.")
            self.ledger.inbox.upload(offer, pending, self._key)

    def _upload(self, pending: Pending) -> None:
        self._charter.refresh()
        self._require_admitted()
        self._offer = offer = Offer(
            run=self._charter.terms.id,
            round=pending.round,
            parent=self.ledger.agreement.hash,
            members=self._charter.members.version,
            peer=self._key.public,
            content=pending.content,
            tokens=pending.tokens,
            size=pending.bytes_sent,
            training_ms=pending.training_ms,
            exchange_ms=pending.exchange_ms,
            read=tuple(pending.read) if self.ledger.rules.portions else msgspec.UNSET,
        )
        tickets.take(self._store, offer)
        self.ledger.inbox.upload(offer, pending, self._key)

    def _open_round(self) -> OpenRound:
        # After the listing, so that every membership that an honest payload names is known.
        seen, when = self._refreshed
        if self._clock.now() - self._audited >= max(
            _AUDIT, self._round_seconds, 8 * self.watch_interval
        ):
            self._charter.audit()
            self._audited = self._clock.now()
        if seen != self.ledger.listing.payloads or self._clock.now() - when >= max(
            self.grace, 4 * self.watch_interval
        ):
            self._charter.refresh()
            self._refreshed = self.ledger.listing.payloads, self._clock.now()
        self._require_admitted()
        charter, ledger = self._charter, self.ledger
        open_round = OpenRound(
            ledger.rules, charter.members, ledger.agreement, ledger.listing, ledger.inbox.verdicts
        )
        ledger.inbox.fetch(open_round.sure_of_a_turn())
        return open_round

    def _draft(self, open_round: OpenRound) -> records.Manifest | None:
        ledger = self.ledger
        while keys := open_round.unchecked():
            ledger.inbox.fetch(keys)
        return open_round.draft(ledger.attempt, ledger.passed_over, self._scorer)

    def _decide(self, pending: Pending, started: float) -> bool:
        """Seals the round if it is time. Says whether there is any point in looking again now."""
        ledger, listed = self.ledger, self._clock.now()
        open_round, members = self._open_round(), self._charter.members
        round, quorum, arrived = ledger.agreement.round, self._settings.quorum, open_round.arrived
        # Downloads take time, and who came meanwhile is not in this listing.
        waited = self._seconds_true("quorum", len(arrived) >= quorum) - (self._clock.now() - listed)
        grace = self.grace + (0 if open_round.sets_the_pace else self._seconds_spared(pending))
        due = len(arrived) >= quorum and (not open_round.missing or waited >= grace)
        if due and members.table[self._key.public].seals and (manifest := self._draft(open_round)):
            pin = self._charter.history.before(round, manifest.attempt).pin
            manifest = msgspec.structs.replace(manifest, amendments=pin)
            data = records.sign(manifest, self._key)
            key = records.manifest_key(round, manifest.attempt)
            if not ledger.still_open():
                return True
            if (stored := self._store.create(key, data, records.LARGEST)) == data:
                ledger.sealed = manifest.hash
            ledger.take(stored)
            return True

        long = self._clock.now() - started >= self.grace
        if len(arrived) < quorum:
            if self._clock.now() - started >= min(self.grace, 10):
                ledger.stalled()
            disputed = Rejection(ANOTHER_STATE, owned=True) in ledger.inbox.verdicts.values()
            if long and disputed and ledger.reloaded_in != round:
                ledger.doubt()
                return True
            if long or (len(open_round.active) < quorum and self._clock.now() - started >= 2):
                self._say(waiting(round, quorum, members, arrived, open_round.missing))
        elif waited >= 2 * self.grace and not members.table[self._key.public].seals:
            self._say(waiting_for_a_sealer(round, members, ledger.listing.present))
        return False

    def _seconds_spared(self, pending: Pending) -> float:
        """By cutting this round short. The others are not late until it would have ended."""
        share = pending.tokens / (self.ledger.rules.round_tokens or 1)
        return pending.training_ms / 1000 * (1 / share - 1) if 0 < share < 1 else 0

    def _applied(self, pending: Pending) -> int | None:
        turn = self.ledger.turn(self._key.public, pending.round)
        content = pending.content
        if turn and turn[0] != content:
            # Once may be this peer's own past, if it was restarted without its directory.
            self._displaced += 1
            if self._displaced > 1:
                raise UserError(
                    "Another process is training with this key, on the same data. Stop one, or "
                    "give each its own key with --key."
                )
        return turn[1] if turn and turn[0] == content else None

    def _require_admitted(self) -> None:
        if not self._charter.members.admits(self._key.public):
            raise UserError("The founder has revoked this peer's key.")

    def _seconds_true(self, name: str, condition: bool) -> float:
        """For how long a condition has been seen to hold in this round, or -1."""
        if not condition:
            self._since.pop(name, None)
            return -1
        return self._clock.now() - self._since.setdefault(name, self._clock.now())

    def _pause(self, started: float) -> None:
        """An eighth of the wait so far, up to a limit that follows the round's length."""
        waited = self._clock.now() - started
        longest = max(min(self.grace / 4, 5.0), self._round_seconds / 32, waited / 32)
        self._clock.sleep(min(max(waited / 8, 0.02), longest, repairs.LONGEST_PAUSE))

    def _say(self, message: str) -> None:
        if message != self._said:
            self._said = message
            self._store.say(message)
