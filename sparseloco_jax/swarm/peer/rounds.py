"""One peer's part in the rounds. It blocks, and knows time only through the store's clock."""

import collections
import contextlib
import shlex
import statistics

from sparseloco_jax.errors import UserError
from sparseloco_jax.swarm.protocol import records
from sparseloco_jax.swarm.protocol.keys import Key
from sparseloco_jax.swarm.protocol.records import Invalid, Offer
from sparseloco_jax.swarm.protocol.sealing import OpenRound, waiting
from sparseloco_jax.swarm.protocol.shared_state import SharedState
from sparseloco_jax.swarm.protocol.verdicts import Pending, Rejection
from sparseloco_jax.swarm.store.charter import Charter
from sparseloco_jax.swarm.store.inbox import ANOTHER_STATE, Pruned, Spool
from sparseloco_jax.swarm.store.ledger import Ledger


class Peer:
    def __init__(self, charter: Charter, key: Key, shared: SharedState, spool: Spool) -> None:
        self.ledger = Ledger(charter, shared, spool, key.public)
        self._charter, self._key, self._settings = charter, key, charter.terms.settings
        self._store, self._clock = charter.store, charter.store.clock
        self._durations: collections.deque[float] = collections.deque(maxlen=5)
        self._began: float | None = None
        self._since: dict[str, float] = {}
        self._refreshed: tuple[object, float] = (None, 0.0)
        self._said = ""
        self._displaced = 0

    @property
    def grace(self) -> float:
        return max(self._settings.grace, statistics.median(self._durations or [0]) / 4)

    @property
    def watch_interval(self) -> float:
        return self.grace / 8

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
        """Tells the others to wait for this peer in the open round."""
        now = self._clock.now()
        if self._began is not None:
            self._durations.append(now - self._began)
        self._began, self._since = now, {}
        if not self.ledger.finished:
            folder = records.round_folder(self.ledger.agreement.round)
            self._store.create(f"{folder}/present/{self._key.public}", b"")

    def hurried(self) -> bool:
        """One look at the store during training: whether to send now what there is."""
        ledger = self.ledger
        try:
            ledger.look()
            for attempt in ledger.listing.attempts:
                key = records.manifest_key(ledger.agreement.round, attempt)
                with contextlib.suppress(Invalid):
                    data = self._store.get(key, records.LARGEST)
                    self._charter.attested(data or b"", ledger.agreement.round, attempt)
                    return True
            others = set(self._open_round().complete) - {self._key.public}
        except Pruned:
            return True
        ready = len(others) >= max(1, self._settings.quorum - 1)
        return self._seconds_true("others are ready", ready) >= self.grace / 2

    def exchange(self, pending: Pending) -> bool:
        """Delivers a payload, sees its round decided, and says whether the payload was used.

        It may be called again with the same payload, after a crash at any point.
        """
        ledger, started, uploaded_for = self.ledger, self._clock.now(), None
        while True:
            ledger.catch_up()
            if ledger.agreement.round > pending.round or ledger.finished:
                return self._was_used(pending)
            if ledger.agreement.round < pending.round:
                raise UserError(
                    f"This peer has reached round {pending.round}, but the store only round "
                    f"{ledger.agreement.round}. Has it lost objects, or been restored?"
                )
            if uploaded_for != ledger.agreement.hash:
                self._upload(pending)
                started, uploaded_for = self._clock.now(), ledger.agreement.hash
                continue
            try:
                if not self._decide(started):
                    self._pause(started)
            except Pruned:
                ledger.skip()

    def _upload(self, pending: Pending) -> None:
        self._charter.refresh()
        self._require_admitted()
        offer = Offer(
            run=self._charter.terms.id,
            round=pending.round,
            parent=self.ledger.agreement.hash,
            members=self._charter.members.version,
            peer=self._key.public,
            content=pending.content,
            tokens=pending.tokens,
            size=sum(map(len, pending.parts)),
            training_ms=pending.training_ms,
            exchange_ms=pending.exchange_ms,
        )
        self.ledger.inbox.upload(offer, pending.parts, self._key)

    def _open_round(self) -> OpenRound:
        # After the listing, so that every membership that an honest payload names is known.
        seen, when = self._refreshed
        if seen != self.ledger.listing.payloads or self._clock.now() - when >= self.grace:
            self._charter.refresh()
            self._refreshed = self.ledger.listing.payloads, self._clock.now()
        self._require_admitted()
        charter, ledger = self._charter, self.ledger
        open_round = OpenRound(
            charter.terms, charter.members, ledger.agreement, ledger.listing, ledger.inbox.verdicts
        )
        ledger.inbox.fetch(open_round.sure_of_a_turn())
        return open_round

    def _draft(self, open_round: OpenRound) -> records.Manifest | None:
        ledger = self.ledger
        while keys := open_round.unchecked():
            ledger.inbox.fetch(keys)
        return open_round.draft(
            ledger.attempt, ledger.passed_over, lambda shares: ledger.shared.gains(shares)
        )

    def _decide(self, started: float) -> bool:
        """Seals the round if it is time. Says whether there is any point in looking again now."""
        ledger, listed = self.ledger, self._clock.now()
        open_round, members = self._open_round(), self._charter.members
        round, quorum, arrived = ledger.agreement.round, self._settings.quorum, open_round.arrived
        # Downloads take time, and who came meanwhile is not in this listing.
        waited = self._seconds_true("quorum", len(arrived) >= quorum) - (self._clock.now() - listed)
        due = len(arrived) >= quorum and (not open_round.missing or waited >= self.grace)
        if due and members.table[self._key.public].seals and (manifest := self._draft(open_round)):
            data = records.sign(manifest, self._key)
            key = records.manifest_key(round, ledger.attempt)
            if (stored := self._store.create(key, data, records.LARGEST)) == data:
                ledger.sealed = manifest.hash
            ledger.take(stored)
            return True

        long = self._clock.now() - started >= self.grace
        if len(arrived) < quorum:
            disputed = Rejection(ANOTHER_STATE, owned=True) in ledger.inbox.verdicts.values()
            if long and disputed and ledger.reloaded_in != round:
                ledger.doubt()
                return True
            if long or (len(open_round.active) < quorum and self._clock.now() - started >= 2):
                self._say(waiting(round, quorum, members, arrived, open_round.missing))
        elif waited >= 2 * self.grace:
            self._say(f"Round {round} has a quorum, and waits for a peer that may seal it.")
        return False

    def _was_used(self, pending: Pending) -> bool:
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
        return turn == (content, True)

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
        """An eighth of the wait so far, so that the requests grow with its logarithm."""
        longest = min(self.grace / 4, 5.0)
        self._clock.sleep(min(max((self._clock.now() - started) / 8, 0.02), longest))

    def _say(self, message: str) -> None:
        if message != self._said:
            self._said = message
            self._store.say(message)
