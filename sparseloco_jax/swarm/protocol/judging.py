"""Whether a manifest is valid, what follows from it, and what proves that a round was decided."""

import collections
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import NamedTuple

from msgspec import UNSET

from sparseloco_jax.swarm.protocol import records, weighing
from sparseloco_jax.swarm.protocol.records import (
    Agreement,
    Amendment,
    Deal,
    Header,
    Invalid,
    Manifest,
    Members,
    Offer,
    Presence,
    Terms,
    Turn,
    Unreadable,
)
from sparseloco_jax.swarm.protocol.rules import History, Rules
from sparseloco_jax.swarm.protocol.verdicts import Delivery, Rejection

OTHER_AMENDMENTS = "names other amendments than those before it"


def attested(
    history: History,
    members_of: Callable[[int], Members | None],
    data: bytes,
    round: int,
    attempt: int,
) -> Manifest:
    """A manifest whose signatures hold: a sealer's, and a quorum's over its parent.

    This needs no payload, so it can be checked for ever.
    """
    try:
        manifest, sealer = records.open_signed(data, Manifest)
    except Invalid as error:
        raise Unreadable(str(error), [records.manifest_key(round, attempt)]) from None
    terms, history = history.terms, history.before(round, attempt)
    if (manifest.run, manifest.round, manifest.attempt) != (terms.id, round, attempt):
        raise Invalid("made for another run, round or attempt")
    if manifest.amendments != history.pin:
        raise Invalid(OTHER_AMENDMENTS)
    rules = history.rules(round)
    if rules.finished or history.skips(round):
        raise Invalid("made after the swarm's end, or for a round that a rollback has ended")
    members = members_of(manifest.members)
    if members is None:
        key = records.members_key(manifest.members)
        raise Unreadable("names a membership that does not exist", [key])
    if not (members.admits(sealer) and members.table[sealer].seals):
        raise Invalid("its signer may not seal")
    peers = [c.offer.peer for c in manifest.contributions]
    if peers != sorted(set(peers)) or not all(map(members.admits, peers)):
        raise Invalid("counts a peer twice, or one that is not admitted")
    if not rules.settings.quorum <= len(peers) <= rules.settings.cap:
        raise Invalid("below the quorum or above the cap")
    for contribution in manifest.contributions:
        offer = contribution.offer
        if (offer.run, offer.round, offer.parent) != (terms.id, round, manifest.parent):
            raise Invalid("counts a payload of another round or state")
        # So a revoked sealer cannot hold on to the membership that admitted it.
        if offer.members > manifest.members:
            raise Invalid("names an outdated membership")
        if not offer.signed_with(contribution.signature):
            raise Invalid("counts a forged payload")
        _require_version(terms, offer)
    return manifest


def _require_version(terms: Terms, offer: Offer) -> None:
    """What some of a swarm's peers cannot read must count for none of them."""
    if offer.read is not UNSET and not terms.portions:
        raise Invalid("another version of the protocol")


def open_payload(terms: Terms, round: int, key: str, data: bytes) -> tuple[Header, bytes]:
    """The header and the first part of a payload, if they are as its peer signed them."""
    line, _, part = data.partition(b"\n")
    if records.format_of(line) not in (None, records.FORMAT):
        raise Invalid("another version of the protocol")
    header = records.parse(line, Header)
    if (header.offer.run, header.offer.round) != (terms.id, round):
        raise Invalid("replayed from another round or run")
    if header.offer.key != key or not header.offer.signed_with(header.signature):
        raise Invalid("bad signature")
    if not header.parts or records.root(header.parts) != header.offer.content:
        raise Invalid("not the content that was signed")
    if records.sha256(part) != header.parts[0]:
        raise Invalid("truncated or altered")
    _require_version(terms, header.offer)
    return header, part


def deliveries(
    rules: Rules, members: Members, manifest: Manifest, verdicts: Sequence[Delivery | Rejection]
) -> list[Delivery]:
    """The manifest's payloads, if all are valid and it weighs them by the rules."""
    rejections = [verdict for verdict in verdicts if isinstance(verdict, Rejection)]
    if signed := [r for r in rejections if not r.unreadable]:
        raise Invalid(f"counts a payload that is {signed[0].reason}")
    if rejections:
        keys = [key for rejection in rejections for key in rejection.unreadable]
        raise Unreadable(f"counts a payload that is {rejections[0].reason}", keys)
    valid = [verdict for verdict in verdicts if isinstance(verdict, Delivery)]
    contributions = manifest.contributions
    tokens, measures = [c.offer.tokens for c in contributions], [d.measure for d in valid]
    weights, clips = zip(*((c.weight, c.clip) for c in contributions), strict=True)
    trusted = {c.offer.peer: n for n, c in enumerate(contributions)}.get(manifest.trusted or "")
    if trusted is None if rules.portions else manifest.trusted:
        raise Invalid("names the wrong peer as trusted")
    usable = weighing.weigh(rules, tokens, measures, (), trusted).weights
    dropped = [n for n, weight in enumerate(weights) if usable[n] and not weight]
    expected = weighing.weigh(rules, tokens, measures, dropped, trusted)
    allowed = weighing.most_dropped(rules, [members.table[c.offer.peer] for c in contributions])
    if len(dropped) > allowed or (weights, clips, manifest.exponents) != expected:
        raise Invalid("wrong weights, clip factors or exponents")
    return valid


def after(
    rules: Rules, before: Agreement, manifest: Manifest, state: str, deals: Sequence[Deal] = ()
) -> Agreement:
    """The agreement once `manifest` is applied, and has given `state` and `deals`."""
    turns = dict(before.turns)
    for c in manifest.contributions:
        last = turns.get(c.offer.peer)
        each = [last.of_fragment(f) if last else (-1, 0) for f in range(rules.fragments)]
        each[rules.fragment] = before.round, each[rules.fragment][1] + 1
        count, by_fragment = sum(n for _, n in each), tuple(each) if len(each) > 1 else UNSET
        turn = before.round, c.offer.content, c.weight > 0, count, by_fragment
        turns[c.offer.peer] = Turn(*turn, c.clip if rules.portions else UNSET)
    most = 2**32 if rules.round_tokens is None else rules.round_tokens
    # Each token is claimed once for every fragment.
    new = sum(min(c.offer.tokens, most) for c in manifest.contributions) // rules.fragments
    data = before.tokens + new, tuple(deals) or UNSET
    return Agreement(before.round + 1, state, manifest.hash, manifest.members, turns, *data)


def after_rollback(amendment: Amendment) -> Agreement:
    """It follows from the founder's record alone, so it is reached without the rounds before."""
    back = amendment.rollback
    assert back
    start, name = amendment.start, amendment.hash
    return Agreement(start, back.state, name, back.members, {}, back.tokens, back.deals)


class Evidence(NamedTuple):
    """What later rounds show of an earlier one."""

    decided: bool
    """It is proved that an honest peer has left the round."""
    manifests: frozenset[str]
    """The hashes of those by which it may have done so. Empty if they are not known."""
    hints: int
    """Members with an object in the next round's folder. Anyone may have put it there."""


def followed(
    rules: Rules,
    members: Members,
    manifests: Iterable[Manifest],
    presences: Mapping[str, Presence],
    trusted: Collection[str | None],
) -> set[str]:
    """The manifests that a round follows, on the word of a quorum or of a trusted key.

    Fewer keys than a quorum are dishonest, so they cannot make an open round look decided.
    """
    here, quorum, found = (members.run, rules.round), rules.settings.quorum, set()
    for manifest in manifests:
        signers = {
            c.offer.peer
            for c in manifest.contributions[: rules.settings.cap]
            if (c.offer.run, c.offer.round) == here and c.offer.signed_with(c.signature)
        }
        if len(signers & members.table.keys()) >= quorum:
            found.add(manifest.previous)
    votes = collections.Counter[str]()
    for signer, presence in presences.items():
        votes[presence.previous] += quorum if signer in trusted else 1
    return found | {previous for previous, count in votes.items() if count >= quorum}


def may_be_decided(quorum: int, found: Evidence, *, unreadable: bool, writes: bool) -> bool:
    """For a swarm whose peers signed no presences, so that its last round has no proof.

    Someone who only reads holds nobody up by refusing, and so needs no hint at all.
    """
    return found.hints >= quorum or (unreadable and (found.hints > 0 or not writes))
