"""Checks every object of a swarm against its signature or hash. It needs no key and no model."""

import dataclasses
import functools

from sparseloco_jax.swarm.protocol import judging, records
from sparseloco_jax.swarm.protocol.records import Invalid, Manifest, Presence, Unreadable
from sparseloco_jax.swarm.protocol.rules import NEVER
from sparseloco_jax.swarm.protocol.verdicts import Listing
from sparseloco_jax.swarm.store import evidence, logs, snapshots
from sparseloco_jax.swarm.store.charter import Charter
from sparseloco_jax.swarm.store.logs import COPIES

_NOTHING = Listing.of(())


@dataclasses.dataclass
class Findings:
    round: int = 0
    """The first that has no manifest."""
    damaged: dict[str, str] = dataclasses.field(default_factory=dict)
    """Objects, and what is wrong with each."""
    ignored: dict[str, str] = dataclasses.field(default_factory=dict)
    """Objects that are not valid, and that no peer has relied on."""
    joinable: bool = False
    """Whether a whole snapshot comes after all the damage that matters."""


class _Check:
    def __init__(self, charter: Charter) -> None:
        self._charter, self._store, self.found = charter, charter.store, Findings()
        self._listings = evidence.all_rounds(charter.store)
        self._broken = -1
        """The last round that cannot be replayed."""

    def founders_objects(self) -> None:
        charter = self._charter
        hashes = charter.file_hashes.values()
        self.found.damaged |= self._faults({records.file_key(hash): hash for hash in hashes})
        for log in charter.handovers, charter.amendments:
            for key, data in log.held.items():
                self._compare([key, COPIES + key], data)
            junk = (f"{log.folder}/{n}" for n in logs.numbers(self._store, log.folder))
            self.found.ignored |= {key: "not the founder's" for key in junk if key not in log.held}
        for amendment in charter.amendments.entries:
            key = records.manifest_key(amendment.round, amendment.attempt)
            self._compare([key], charter.good_bytes(key))
        copies = charter.listed(COPIES)
        listed = charter.listed()
        for version in sorted({*listed, *copies, *range(1, charter.members.version)}):
            key = records.members_key(version)
            first, copy = charter.read_members(version), charter.read_members(version, COPIES)
            if first and not copy and (version in copies or charter.keeps_proofs):
                self.found.damaged[COPIES + key] = "missing or altered"
            elif not first and (copy or version not in listed or charter.was_the_founders(version)):
                self.found.damaged[key] = "missing or altered"
            elif not first:
                self.found.ignored[key] = "not the founder's"

    def _compare(self, keys: list[str], data: bytes | None) -> None:
        for key in keys:
            if self._store.get(key, records.LARGEST) != data:
                self.found.damaged[key] = "missing or altered"

    def _attempts(self, round: int) -> evidence.Attempts:
        return evidence.attempts(self._charter, round, self._listings.get(round, _NOTHING))

    def history(self) -> dict[int, Manifest]:
        """The manifests that were applied, found by following the hashes back."""
        charter, applied, newest_first = self._charter, {}, reversed(self._listings.items())
        proofs = ((n, evidence.followed(charter, n, listing)) for n, listing in newest_first)
        proved, named = next((proof for proof in proofs if proof[1]), (0, set[str]()))
        history = charter.history
        if (rollback := history.rollback()) and rollback.start > proved:
            proved, named = rollback.start, set()
        last = proved + bool(self._attempts(proved).manifests)
        wanted = set[str]()
        for found in self._store.clock.parallel(self._attempts, range(last, -1, -1)):
            round = found.round
            if history.skips(round):
                wanted = set()
                continue
            manifests = [m for m in found.manifests if m.hash in wanted or not wanted]
            self.found.ignored |= found.invalid
            if manifests:
                applied[round] = manifests[-1]
            if manifests or (round == last and not self._was_decided(found)):
                self.found.ignored |= found.unreadable
            else:
                self.found.damaged |= found.lost
                self._broken = max(self._broken, round)
            wanted = named if round == proved else {manifest.previous for manifest in manifests}
        self.found.round = last + (last in applied)
        return applied

    def _was_decided(self, found: evidence.Attempts) -> bool:
        lost = evidence.suspects_loss(self._charter, found.round, unreadable=bool(found.unreadable))
        # A running swarm may have sealed it since the listing.
        return lost and not evidence.attempts(self._charter, found.round).manifests

    def _faults(self, hashes: dict[str, str]) -> dict[str, str]:
        def fault(key: str) -> str:
            data = self._store.get(key, records.LARGEST_PART)
            if data is None:
                return "missing"
            return "" if records.sha256(data) == hashes[key] else "truncated or altered"

        pairs = zip(hashes, self._store.clock.parallel(fault, hashes), strict=True)
        return {key: reason for key, reason in pairs if reason}

    def _payload(self, round: int, key: str) -> dict[str, str]:
        if (data := self._store.get(key, records.LARGEST_PART)) is None:
            return {key: "missing"}
        try:
            header, _ = judging.open_payload(self._charter.terms, round, key, data)
        except Invalid as error:
            return {key: str(error)}
        peer = header.offer.peer
        return self._faults({records.part_key(round, peer, h): h for h in header.parts[1:]})

    def round(self, round: int, manifest: Manifest | None) -> None:
        listing, members = self._listings.get(round, _NOTHING), self._charter.members
        needed = {c.offer.key for c in manifest.contributions} if manifest else set()
        keys = sorted(needed.union(*listing.payloads.values()))
        faults = self._store.clock.parallel(functools.partial(self._payload, round), keys)
        for key, found in zip(keys, faults, strict=True):
            if found and key in needed and not self._pruned(round):
                self.found.damaged |= found
                self._broken = max(self._broken, round)
            elif key not in needed:
                self.found.ignored |= found
        for peer in sorted(listing.present & members.table.keys()):
            # An earlier release left these empty.
            if data := self._store.get(key := records.present_key(round, peer), records.LARGEST):
                try:
                    records.open_signed(data, Presence)
                except Invalid as error:
                    self.found.damaged[key] = str(error)

    def kept_from(self) -> int:
        """What lies before the second newest snapshot may have been pruned, or half so."""
        rounds = (n for n in snapshots.by_round(self._store) if n <= self.found.round)
        return min(sorted(rounds)[-2:], default=0)

    def _pruned(self, round: int) -> bool:
        """Asked afresh, as the swarm may be running."""
        if self._charter.history.spares(round):
            return False
        newer = snapshots.trusted(self._charter, after=round)
        return next(newer, None) is not None and next(newer, None) is not None

    def snapshots(self) -> None:
        history, listed = self._charter.history, snapshots.by_round(self._store)
        needed = {n for a in history.amendments if (r := a.rollback) for n in (r.round, r.spares)}
        rollback = history.rollback()
        passed = (n for n in range(1, self.found.round) if not history.skips(n))
        for round in sorted({*listed, *needed, *filter(history.is_milestone, passed)}) or [0]:
            index, rules = snapshots.index_key(round), history.rules(round)
            try:
                parts = snapshots.vouched_for(self._charter, round).parts
                faults = self._faults({records.snapshot_key(round, part): part for part in parts})
            except Unreadable as error:
                faults = dict.fromkeys(error.keys, "missing or altered")
            if not faults:
                begins = round
                if rollback and rollback.rollback and round < rollback.start:
                    begins = rollback.start if round == rollback.rollback.round else -1
                self.found.joinable |= begins > self._broken
            elif round > self.found.round or (
                self._pruned(round) and not history.is_milestone(round)
            ):
                self.found.ignored |= faults
            elif (
                round
                and round not in needed
                and index not in listed.get(round, ())
                and self.found.round
                < min(round + rules.settings.snapshot_every, rules.rounds or NEVER)
            ):
                self.found.ignored[index] = "missing; the snapshot may be on its way"
            else:
                self.found.damaged = faults | self.found.damaged


def verify(charter: Charter) -> Findings:
    """It downloads all that is kept, and writes nothing. It does not compute the average."""
    check = _Check(charter)
    check.founders_objects()
    applied = check.history()
    history, kept_from = charter.history, check.kept_from()
    for round in range(check.found.round + 1):
        if round >= kept_from or history.spares(round):
            check.round(round, applied.get(round))
    check.snapshots()
    return check.found


def show(found: Findings) -> None:
    for label, objects in ("Ignored", found.ignored), ("Damaged", found.damaged):
        for key, reason in sorted(objects.items()):
            print(f"{label}: {key}: {reason}")
    if not found.damaged:
        print(f"The swarm is whole, up to round {found.round}.")
    elif found.joinable:
        print(f"Round {found.round} can still be reached from a whole snapshot.")
