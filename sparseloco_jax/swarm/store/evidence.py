"""What later rounds show of an earlier one. It tells a damaged round from an undecided one."""

import collections
import contextlib
import re
from typing import NamedTuple

from sparseloco_jax.swarm.protocol import judging, records
from sparseloco_jax.swarm.protocol.judging import Evidence
from sparseloco_jax.swarm.protocol.records import Agreement, Invalid, Manifest, Presence, Unreadable
from sparseloco_jax.swarm.protocol.verdicts import Listing
from sparseloco_jax.swarm.store.charter import Charter
from sparseloco_jax.swarm.store.retries import Store


def all_rounds(store: Store) -> dict[int, Listing]:
    """Every round's folder. This listing grows with the run, so it is not for every round."""
    keys = collections.defaultdict(list)
    for key in store.keys("rounds"):
        if match := re.match(r"rounds/(0|[1-9][0-9]{0,8})/", key):
            keys[int(match[1])].append(key)
    return {round: Listing.of(keys[round]) for round in sorted(keys)}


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


def attempts(charter: Charter, round: int, listing: Listing | None = None) -> Attempts:
    listing = listing or Listing.of(charter.store.keys(records.round_folder(round)))
    found = Attempts(round, listing, [], {}, {})
    for attempt in sorted(listing.attempts):
        key = records.manifest_key(round, attempt)
        try:
            data = charter.store.get(key, records.LARGEST) or b""
            if not charter.is_amendment(data, round, attempt):
                found.manifests.append(charter.attested(data, round, attempt))
        except Unreadable as error:
            found.unreadable[error.keys[0]] = str(error) if key in error.keys else "missing"
        except Invalid as error:
            found.invalid[key] = str(error)
    return found


def presences(charter: Charter, round: int, listing: Listing) -> dict[str, Presence]:
    """Those that members have signed for this round, by signer."""
    store, found = charter.store, {}
    peers = sorted(listing.present & charter.members.table.keys())
    marks = store.clock.parallel(lambda p: store.get(records.present_key(round, p), 1024), peers)
    for data in marks:
        with contextlib.suppress(Invalid):
            presence, signer = records.open_signed(data or b"", Presence)
            if signer in peers and (presence.run, presence.round) == (charter.terms.id, round):
                found[signer] = presence
    return found


def quorum_stands_at(charter: Charter, agreement: Agreement) -> bool:
    listing = Listing.of(charter.store.keys(records.round_folder(agreement.round)))
    signed = presences(charter, agreement.round, listing).values()
    quorum = charter.rules(agreement.round).settings.quorum
    return sum(p.parent == agreement.hash for p in signed) >= quorum


def followed(charter: Charter, round: int, listing: Listing, me: str | None = None) -> set[str]:
    """The manifests of the round before that `round` is proved to follow."""
    store, manifests = charter.store, []
    for attempt in sorted(listing.attempts):
        data = store.get(records.manifest_key(round, attempt), records.LARGEST)
        with contextlib.suppress(Invalid):
            manifests.append(records.open_signed(data or b"", Manifest)[0])
    trusted = {charter.founder, me}
    return judging.followed(
        charter.rules(round),
        charter.members,
        manifests,
        presences(charter, round, listing),
        trusted,
    )


def gather(charter: Charter, round: int, me: str | None, *, everywhere: bool) -> Evidence:
    """From the next round's folder or, with `everywhere`, from all later ones."""
    store = charter.store
    listing = Listing.of(store.keys(records.round_folder(round + 1)))
    manifests = followed(charter, round + 1, listing, me)
    hints = len({*listing.present, *listing.payloads} & charter.members.table.keys())
    decided = bool(manifests)
    if everywhere and not decided:
        later = (item for item in all_rounds(store).items() if item[0] > round + 1)
        decided = any(followed(charter, *item, me) for item in later)
    return Evidence(decided, frozenset(manifests), hints)


def suspects_loss(charter: Charter, round: int, *, unreadable: bool) -> bool:
    """For readers: whether a round with no manifest that can be read was decided all the same."""
    if charter.history.skips(round):
        return False
    found = gather(charter, round, None, everywhere=True)
    return found.decided or may_be_decided(charter, found, unreadable=unreadable)


def may_be_decided(charter: Charter, found: Evidence, *, unreadable: bool) -> bool:
    return not charter.keeps_proofs and judging.may_be_decided(
        charter.terms.settings.quorum, found, unreadable=unreadable, writes=charter.writes
    )
