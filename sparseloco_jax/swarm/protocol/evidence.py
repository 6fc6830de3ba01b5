"""What signatures alone show of a round: who sealed it, who left it, and its snapshot."""

import collections
import contextlib
from collections.abc import Collection, Sequence
from typing import NamedTuple

from sparseloco_jax.swarm.protocol import judging, records
from sparseloco_jax.swarm.protocol.actions import Each, Get, Keys, Steps
from sparseloco_jax.swarm.protocol.log import Log
from sparseloco_jax.swarm.protocol.records import (
    Agreement,
    Invalid,
    Listing,
    Manifest,
    Presence,
    Snapshot,
    Unreadable,
)
from sparseloco_jax.swarm.protocol.rules import NEVER


def listing(round: int) -> Steps[Listing]:
    return Listing.of((yield Keys(records.round_folder(round))))


def all_rounds() -> Steps[dict[int, Listing]]:
    """Every round's folder. This listing grows with the run, so it is not for every round."""
    found = records.by_number((yield Keys("rounds")), "rounds")
    return {round: Listing.of(keys) for round, keys in found.items()}


class Attempts(NamedTuple):
    """A round's manifests, judged without their payloads."""

    round: int
    listing: Listing
    manifests: list[Manifest]
    """Those whose signatures hold."""
    unreadable: dict[str, str]
    invalid: dict[str, str]

    @property
    def lost(self) -> dict[str, str]:
        """What is damaged, if the round was decided by none of `manifests`."""
        free = records.manifest_key(self.round, self.listing.free_attempt)
        return self.unreadable or {free: "missing"}


def attempts(log: Log, round: int, listed: Listing | None = None) -> Steps[Attempts]:
    found = Attempts(round, listed or (yield from listing(round)), [], {}, {})
    for attempt in sorted(found.listing.attempts):
        data = (yield Get(key := records.manifest_key(round, attempt))) or b""
        try:
            if not (yield from log.is_amendment(data, round, attempt)):
                found.manifests.append((yield from judging.attested(log, data, round, attempt)))
        except Unreadable as error:
            found.unreadable[error.keys[0]] = str(error) if key in error.keys else "missing"
        except Invalid as error:
            found.invalid[key] = str(error)
    return found


def _presences(log: Log, round: int, listed: Listing) -> Steps[dict[str, Presence]]:
    """Those that members have signed for this round, by signer."""
    peers, found = sorted(listed.present & log.members.table.keys()), {}
    for data in (yield Each([Get(records.present_key(round, peer), 1024) for peer in peers])):
        with contextlib.suppress(Invalid):
            presence, signer = log.open(data or b"", Presence)
            if signer in peers and (presence.run, presence.round) == (log.terms.id, round):
                found[signer] = presence
    return found


def quorum_stands_at(log: Log, agreement: Agreement) -> Steps[bool]:
    signed = yield from _presences(log, agreement.round, (yield from listing(agreement.round)))
    quorum = log.rules(agreement.round).settings.quorum
    return sum(presence.parent == agreement.hash for presence in signed.values()) >= quorum


def followed(log: Log, round: int, listed: Listing, me: str | None = None) -> Steps[set[str]]:
    """The manifests that a round follows, on the word of a quorum, the founder or this peer.

    Fewer keys than a quorum are dishonest, so they cannot make an open round look decided.
    """
    settings, votes = log.rules(round).settings, collections.Counter[str]()
    for attempt in sorted(listed.attempts):
        data = yield Get(records.manifest_key(round, attempt))
        with contextlib.suppress(Invalid):
            manifest = log.open(data or b"", Manifest)[0]
            signers = {
                c.offer.peer
                for c in manifest.contributions[: settings.cap]
                if (c.offer.run, c.offer.round) == (log.terms.id, round) and log.verifies(c)
            }
            if len(signers & log.members.table.keys()) >= settings.quorum:
                votes[manifest.previous] = settings.quorum
    for signer, presence in (yield from _presences(log, round, listed)).items():
        votes[presence.previous] += settings.quorum if signer in (log.founder, me) else 1
    return {previous for previous, count in votes.items() if count >= settings.quorum}


def stored_snapshots() -> Steps[dict[int, list[str]]]:
    """Their objects, by round, whole or not."""
    return records.by_number((yield Keys("snapshots")), "snapshots", "/(?:index|[0-9a-f]{64})")


def milestones(log: Log) -> Steps[list[int]]:
    """The rounds of the snapshots that are kept for good."""
    found, history = (yield from stored_snapshots()), log.history
    return [n for n in found if history.is_milestone(n) and records.snapshot_key(n) in found[n]]


def in_words(rounds: Sequence[int]) -> str:
    shown = rounds if len(rounds) <= 12 else [*rounds[:3], "...", *rounds[-8:]]
    return ", ".join(map(str, shown))


def snapshot(log: Log, round: int) -> Steps[Snapshot]:
    """Its index, if a quorum or the founder has signed its agreement; or else `Unreadable`.

    So whoever uploads one need not be trusted.
    """
    index = records.snapshot_key(round)
    try:
        found = records.parse((yield Get(index)) or b"", Snapshot)
        agreement, signed = found.position, {log.terms.start.hash, *log.terms.milestones}
        if round > log.terms.start.round:
            data = yield Get(key := records.manifest_key(round, attempt := found.attempt))
            if data is not None and not (yield from log.is_amendment(data, round, attempt)):
                signed = {(yield from judging.attested(log, data, round, attempt)).parent}
            elif later := (yield from attempts(log, round)).manifests:
                signed = {later[0].parent}
            elif (yield from quorum_stands_at(log, agreement)):
                signed = {agreement.hash}
            else:  # The manifest is lost, or the index names the wrong one.
                raise Unreadable("missing", [key, index])
        whole = (agreement.round, agreement.state) == (round, records.root(found.parts))
        if not (whole and agreement.hash in signed):
            raise Invalid("not what a quorum signed")
    except Unreadable:
        raise
    except Invalid as error:
        raise Unreadable(str(error), [index]) from None
    return found


def snapshots(
    log: Log,
    count: int = 1,
    *,
    after: int = -1,
    until: int = NEVER,
    but: Collection[int] = (),
    damaged: list[str] | None = None,
) -> Steps[list[Snapshot]]:
    """The newest that can be trusted. What is in the way of others is added to `damaged`."""
    found: dict[int, Snapshot] = {}
    before, wanted = None, range(max(after + 1, log.terms.start.round), until + 1)
    # Until two listings agree: all that one shows may be pruned before it is read.
    while (listed := list((yield from stored_snapshots()))) != before:
        before = listed
        for round in (n for n in reversed(listed) if n in wanted and n not in (*but, *found)):
            for last_try in False, True:  # The first download may be damaged.
                try:
                    found[round] = yield from snapshot(log, round)
                    break
                except Unreadable as error:
                    if last_try and damaged is not None:
                        damaged += error.keys
            if len(found) == count:
                return list(found.values())
    return list(found.values())


def newest_agreement(log: Log) -> Steps[Agreement]:
    """That of the newest snapshot, or else the first."""
    return next((found.position for found in (yield from snapshots(log))), log.terms.start)
