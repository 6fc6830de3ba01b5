"""Checks every object of a swarm against its signature or hash. It needs no key and no model."""

import contextlib
import dataclasses
import functools
import re

from sparseloco_jax.swarm.protocol import evidence, judging, records, walk
from sparseloco_jax.swarm.protocol.log import LOG
from sparseloco_jax.swarm.protocol.records import (
    Damaged,
    Invalid,
    Listing,
    Manifest,
    Presence,
    Unreadable,
)
from sparseloco_jax.swarm.protocol.rules import NEVER
from sparseloco_jax.swarm.store.store import Store

_HASH = re.compile("[0-9a-f]{64}")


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


class _Verifier:
    def __init__(self, store: Store) -> None:
        self._store, self._log, self.found = store, store.log, Findings()
        self._listings, self._start = store.run(evidence.all_rounds()), store.log.terms.start.round
        self._broken = -1
        """The last round that cannot be replayed."""

    def founders_objects(self) -> None:
        log, hashes = self._log, self._log.file_hashes.values()
        self.found.damaged |= self._faults({records.file_key(hash): hash for hash in hashes})
        self._frozen_weights()
        later = (a for a in log.amendments if a.round >= self._start)
        for key in (*log.names, *(records.manifest_key(a.round, a.attempt) for a in later)):
            if self._store.get(key) != log.good_bytes(key):
                self.found.damaged[key] = "missing or altered"
        for [key] in records.by_number(self._store.keys(LOG), LOG, "").values():
            if key not in log.held:
                self.found.ignored[key] = "not the founder's"

    def _frozen_weights(self) -> None:
        """The trainer's settings may name a file that lists more."""
        match self._log.terms.config:
            case {"trainer": {"frozen_hash": str(hash)}} if _HASH.fullmatch(hash):
                if not (faults := self._faults({(key := records.file_key(hash)): hash})):
                    index = self._store.get(key, records.LARGEST_PART) or b""
                    listed = _HASH.findall(index.decode(errors="replace"))
                    faults = self._faults({records.file_key(hash): hash for hash in listed})
                self.found.damaged |= faults
                self._broken = NEVER if faults else self._broken

    def history(self) -> dict[int, Manifest]:
        """The manifests that were applied, found by following the hashes back."""
        log, run, history, applied = self._log, self._store.run, self._log.history, {}
        proofs = (
            (n, run(evidence.followed(log, n, x))) for n, x in reversed(self._listings.items())
        )
        proved, named = next((proof for proof in proofs if proof[1]), (self._start, set[str]()))
        if (rollback := history.rollback()) and rollback.start > proved:
            proved, named = rollback.start, set()
        last = proved + bool(run(evidence.attempts(log, proved)).manifests)
        rounds = [n for n in range(last, self._start - 1, -1) if not history.skips(n)]
        for found in run(walk.looking_back(log, rounds, {proved - 1: named}, self._listings)):
            self.found.ignored |= found.invalid
            if found.manifests:
                applied[found.round] = found.manifests[-1]
            if found.manifests or (found.round == last and self._is_open(last)):
                self.found.ignored |= found.unreadable
            else:
                self.found.damaged |= found.lost
                self._broken = max(self._broken, found.round)
        self.found.round = last + (last in applied)
        return applied

    def _is_open(self, round: int) -> bool:
        """Or has been sealed since the listing, as the swarm may be running."""
        with contextlib.suppress(Damaged):
            return bool(self._store.run(walk.Walk(self._log, round).to_open_round()))
        return False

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
            header = judging.open_payload(self._log, round, key, data)
        except Invalid as error:
            return {key: str(error)}
        peer = header.offer.peer
        return self._faults({records.part_key(round, peer, h): h for h in header.parts[1:]})

    def round(self, round: int, manifest: Manifest | None) -> None:
        listing, members = self._listings.get(round, Listing.of()), self._log.members
        lost: dict[str, str] = {}
        if manifest and manifest.average:
            parts = set(manifest.average) - {records.sha256(b"")}
            lost = self._faults({records.average_key(round, manifest.attempt, h): h for h in parts})
        elif not self._log.rules(round).keep:  # Or payloads are never replayed, and may be absent.
            needed = {c.offer.key for c in manifest.contributions} if manifest else set()
            keys = sorted(needed.union(*listing.payloads.values()))
            faults = self._store.clock.parallel(functools.partial(self._payload, round), keys)
            for key, found in zip(keys, faults, strict=True):
                (lost if key in needed else self.found.ignored).update(found)
        if lost and not self._pruned(round):
            self.found.damaged |= lost
            self._broken = max(self._broken, round)
        for peer in sorted(listing.present & members.table.keys()):
            if data := self._store.get(key := records.present_key(round, peer), records.LARGEST):
                try:
                    self._log.open(data, Presence)
                except Invalid as error:
                    self.found.damaged[key] = str(error)

    def kept_from(self) -> int:
        """What lies before the second newest snapshot may have been pruned, or half so."""
        rounds = (n for n in self._store.run(evidence.stored_snapshots()) if n <= self.found.round)
        return min(sorted(rounds)[-2:], default=0)

    def _pruned(self, round: int) -> bool:
        """Asked afresh, as the swarm may be running."""
        if self._log.history.spares(round):
            return False
        return len(self._store.run(evidence.snapshots(self._log, 2, after=round))) == 2

    def snapshots(self) -> None:
        history, listed = self._log.history, self._store.run(evidence.stored_snapshots())
        needed = {n for a in history.amendments if (r := a.rollback) for n in (r.round, r.spares)}
        rollback = history.rollback()
        passed = (n for n in range(1, self.found.round) if not history.skips(n))
        for round in sorted({*listed, *needed, *filter(history.is_milestone, passed)}) or [
            self._start
        ]:
            index, rules = records.snapshot_key(round), history.rules(round)
            try:
                parts = self._store.run(evidence.snapshot(self._log, round)).parts
                faults = self._faults({records.snapshot_key(round, part): part for part in parts})
            except Unreadable as error:
                faults = dict.fromkeys(error.keys, "missing or altered")
            if not faults:
                begins = round
                if rollback and rollback.rollback and round < rollback.start:
                    begins = rollback.start if round == rollback.rollback.round else -1
                self.found.joinable |= begins > self._broken and begins >= self._start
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


def verify(store: Store) -> Findings:
    """It downloads all that is kept, and writes nothing. It does not compute the average."""
    check, start = _Verifier(store), store.log.terms.start.round
    check.founders_objects()
    applied = check.history()
    history, kept_from = store.log.history, check.kept_from()
    for round in range(start, check.found.round + 1):
        if round >= kept_from or history.spares(round):
            check.round(round, applied.get(round))
    check.snapshots()
    if start:
        check.found.damaged |= verify(store.at(start - 1)).damaged
    return check.found


def show(found: Findings) -> None:
    for label, objects in ("Ignored", found.ignored), ("Damaged", found.damaged):
        for key, reason in sorted(objects.items()):
            print(f"{label}: {key}: {reason}")
    if not found.damaged:
        print(f"The swarm is whole, up to round {found.round}.")
    elif found.joinable:
        print(f"Round {found.round} can still be reached from a whole snapshot.")
