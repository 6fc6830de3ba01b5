"""Following a swarm: from a snapshot, through every manifest, to the present round."""

import contextlib
from collections.abc import Iterator, Sequence

from sparseloco_jax.errors import UserError
from sparseloco_jax.swarm.protocol import records, weighing
from sparseloco_jax.swarm.protocol.records import Agreement, Exclusion, Invalid, Manifest, Turn
from sparseloco_jax.swarm.protocol.shared_state import Share, SharedState
from sparseloco_jax.swarm.protocol.verdicts import Delivery, Listing, Rejection
from sparseloco_jax.swarm.store import snapshots
from sparseloco_jax.swarm.store.charter import Charter
from sparseloco_jax.swarm.store.inbox import Inbox, Pruned, Spool


class _Mismatch(Exception):
    """A quorum has signed another agreement than ours."""


class Ledger:
    """One copy of the shared state, and the agreement that it stands at.

    Whether a manifest is valid depends only on objects that never change, so all peers pass over
    the same attempts and apply the same one.
    """

    agreement: Agreement
    inbox: Inbox
    listing: Listing
    attempt: int
    """The first attempt at this round that is not known to be invalid."""
    passed_over: list[Exclusion]

    def __init__(self, charter: Charter, shared: SharedState, spool: Spool, me: str | None) -> None:
        if shared.model != charter.terms.model:
            raise UserError(
                "This peer's parameters, compressor or outer optimizer are not the swarm's. Use "
                "the founder's settings, and the same release of sparseloco-jax."
            )
        self.charter, self.shared, self._store = charter, shared, charter.store
        self._spool, self._me = spool, me
        self.reloaded_in = -1
        self.sealed: str | None = None
        """The hash of the last manifest that this peer wrote."""
        self.wait_for_snapshot = lambda: None

    @property
    def finished(self) -> bool:
        rounds = self.charter.terms.rounds
        return rounds is not None and self.agreement.round >= rounds

    def reload(self) -> None:
        """Builds the state afresh, from the newest snapshot that is whole."""
        tried: set[str] = set()
        while True:
            untried = (s for s in snapshots.trusted(self.charter) if s.hash not in tried)
            snapshot = next(untried, None)
            if snapshot is None:
                raise UserError(
                    "The swarm has no whole snapshot with all the payloads after it. If a peer is "
                    "still training, try again after its next snapshot."
                )
            tried.add(snapshot.hash)
            with self._lease(snapshot.position.round), contextlib.suppress(Pruned):
                if snapshots.load(self._store, snapshot, self.shared):
                    self._enter(snapshot.position)
                    self._replay()
                    return

    def catch_up(self) -> None:
        """Applies every manifest that there is, and lists the round that is open."""
        try:
            self._replay()
        except Pruned:
            self.skip()

    def take(self, data: bytes) -> None:
        """Applies this attempt's manifest, already in hand. `catch_up` deals with a bad one."""
        try:
            judged = self._judge(data)
        except (Invalid, _Mismatch):
            return
        self._apply(*judged)

    def skip(self) -> None:
        self._store.say(f"Round {self.agreement.round} was pruned; loading a newer snapshot.")
        self.reload()

    def look(self) -> None:
        self.listing = Listing.of(self._store.keys(records.round_folder(self.agreement.round)))

    def doubt(self) -> None:
        """Reloads, as the state may have been damaged here."""
        self._store.say(f"Round {self.agreement.round}: other peers hold another state; reloading.")
        self.reloaded_in = self.agreement.round
        self.reload()

    @contextlib.contextmanager
    def _lease(self, round: int) -> Iterator[None]:
        if self._me:
            self._store.create(snapshots.lease_key(round, self._me), b"")
        yield
        if self._me:
            self._store.delete(snapshots.lease_key(round, self._me))

    def _enter(self, agreement: Agreement) -> None:
        self.agreement, self.attempt, self.passed_over = agreement, 0, []
        self.inbox = Inbox(self.charter, agreement, self.shared, self._spool, self._left_behind)

    def _left_behind(self) -> bool:
        """Only the rounds before a snapshot are ever pruned."""
        return next(snapshots.trusted(self.charter, after=self.agreement.round), None) is not None

    def _replay(self) -> None:
        while not self.finished:
            self.look()
            try:
                if not self._apply_first_valid():
                    return
            except _Mismatch:
                self.doubt()

    def _apply_first_valid(self) -> bool:
        round, doubts = self.agreement.round, 0
        while self.attempt in self.listing.attempts:
            data = self._store.get(records.manifest_key(round, self.attempt), records.LARGEST)
            try:
                manifest, deliveries = self._judge(data or b"")
            except Invalid as error:
                if (doubts := doubts + 1) < 2:  # The download may have been damaged.
                    continue
                note = f"manifest {self.attempt} was invalid: {error}"
                self._store.say(f"Round {round}: {note}.")
                self.passed_over.append(records.exclusion(None, note))
                self.attempt, doubts = self.attempt + 1, 0
            else:
                self._apply(manifest, deliveries)
                return True
        return False

    def _judge(self, data: bytes) -> tuple[Manifest, list[Delivery]]:
        agreement = self.agreement
        manifest = self.charter.attested(data, agreement.round, self.attempt)
        contributions = manifest.contributions
        if manifest.members < agreement.members:
            raise Invalid("names an outdated membership")
        if manifest.parent != agreement.hash:
            if self.reloaded_in != agreement.round:
                raise _Mismatch
            raise UserError(
                f"In round {agreement.round} this peer computes another state than a quorum does, "
                "even after reloading. Check its memory and its release, or join again after the "
                "swarm's next snapshot."
            )
        if manifest.previous != agreement.manifest:
            raise Invalid("follows another manifest")

        self.inbox.fetch(c.offer.key for c in contributions)
        deliveries = []
        for contribution in contributions:
            verdict = self.inbox.verdicts[contribution.offer.key]
            if isinstance(verdict, Rejection):
                # Asked after the verdict: it may rest on an object that was pruned meanwhile.
                if self._left_behind():
                    raise Pruned
                raise Invalid(f"counts a payload that is {verdict.reason}")
            deliveries.append(verdict)

        tokens, measures = [c.offer.tokens for c in contributions], [d.measure for d in deliveries]
        weights, clips = zip(*((c.weight, c.clip) for c in contributions), strict=True)
        usable = weighing.weigh(self.charter.terms, tokens, measures).weights
        dropped = [n for n, weight in enumerate(weights) if usable[n] and not weight]
        allowed = weighing.most_dropped(len(weights)) if self.charter.terms.settings.score else 0
        expected = weighing.weigh(self.charter.terms, tokens, measures, dropped)
        if len(dropped) > allowed or (weights, clips, manifest.exponents) != expected:
            raise Invalid("wrong weights, clip factors or exponents")
        return manifest, deliveries

    def _apply(self, manifest: Manifest, deliveries: Sequence[Delivery]) -> None:
        before = self.agreement
        every = self.charter.terms.settings.snapshot_every
        if manifest.hash == self.sealed and before.round and before.round % every == 0:
            self._publish_snapshot()
        pairs = zip(manifest.contributions, deliveries, strict=True)
        shares = [Share(d.read, c.weight, c.clip) for c, d in pairs if c.weight]
        self.shared.apply(shares, manifest.exponents)
        turns = dict(before.turns)
        for c in manifest.contributions:
            count = turns[c.offer.peer].count if c.offer.peer in turns else 0
            turns[c.offer.peer] = Turn(before.round, c.offer.content, c.weight > 0, count + 1)
        state = records.root(self.shared.hashes())
        most = self.charter.terms.round_tokens or 2**32
        tokens = before.tokens + sum(min(c.offer.tokens, most) for c in manifest.contributions)
        self._enter(
            Agreement(before.round + 1, state, manifest.hash, manifest.members, turns, tokens)
        )

    def _publish_snapshot(self) -> None:
        """Of the state before this round, which the round's manifest vouches for."""
        arguments = self.agreement, self.attempt, self.shared.hashes(), self.shared.freeze()

        def publish() -> None:
            if snapshots.write(self._store, *arguments):
                snapshots.prune(self.charter, arguments[0].round)

        self.wait_for_snapshot()
        self.wait_for_snapshot = self._store.clock.background(publish)

    def turn(self, peer: str, round: int) -> tuple[str, bool] | None:
        """Which payload a past round had of a peer, and if it was used. Pruning hides neither."""
        last = self.agreement.turns.get(peer)
        if last is None or last.round <= round:
            return (last.content, last.used) if last and last.round == round else None
        wanted = self.agreement.manifest
        for earlier in range(self.agreement.round - 1, round - 1, -1):
            manifest = self._manifest(earlier, wanted)
            wanted = manifest.previous
        found = (c for c in manifest.contributions if c.offer.peer == peer)
        return next(((c.offer.content, c.weight > 0) for c in found), None)

    def _manifest(self, round: int, hash: str) -> Manifest:
        for attempt in sorted(Listing.of(self._store.keys(records.round_folder(round))).attempts):
            data = self._store.get(records.manifest_key(round, attempt), records.LARGEST)
            with contextlib.suppress(Invalid):
                manifest, _ = records.open_signed(data or b"", Manifest)
                if manifest.hash == hash:
                    return manifest
        raise UserError(f"The manifest of round {round} has been removed from the store.")
