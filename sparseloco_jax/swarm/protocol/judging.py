"""Whether a payload or a manifest is valid, and what follows from one that is."""

from collections.abc import Collection, Sequence

from sparseloco_jax.swarm.protocol import dealing, keys, records, weighing
from sparseloco_jax.swarm.protocol.actions import Steps
from sparseloco_jax.swarm.protocol.log import Log
from sparseloco_jax.swarm.protocol.records import (
    ONE,
    Agreement,
    Amendment,
    Header,
    Invalid,
    Manifest,
    Members,
    Signed,
    Turn,
    Unreadable,
)
from sparseloco_jax.swarm.protocol.rules import Rules
from sparseloco_jax.swarm.protocol.verdicts import Delivery, Measure, Rejection


def open_header(log: Log, round: int, line: bytes) -> Header:
    header = records.parse(line, Header)
    if (header.offer.run, header.offer.round) != (log.terms.id, round):
        raise Invalid("replayed from another round or run")
    if not log.verifies(header):
        raise Invalid("bad signature")
    if not header.parts or records.root(header.parts) != header.offer.content:
        raise Invalid("not the content that was signed")
    return header


def open_payload(log: Log, round: int, key: str, data: bytes) -> Header:
    """The header of a payload, if it and the first part are as its peer signed them."""
    line, _, part = data.partition(b"\n")
    if (header := open_header(log, round, line)).offer.key != key:
        raise Invalid("bad signature")
    if records.sha256(part) != header.parts[0]:
        raise Invalid("truncated or altered")
    return header


def may_publish(log: Log, signers: Collection[str], manifest: Manifest | None = None) -> bool:
    """Whether peers take an average on their word: a founder's, or that of most of the sealers.

    Who those are is as the manifest names it, or else as it is now.
    """
    sealers = (log.versions[manifest.members] if manifest else log.members).sealers
    founders = log.founders[: manifest.handovers + 1] if manifest else log.founders
    signed = sealers.intersection(signers)
    return bool(signed.intersection(founders)) or 2 * len(signed) > len(sealers)


def attested(log: Log, data: bytes, round: int, attempt: int) -> Steps[Manifest]:
    """A manifest whose signatures hold: its sealers', and a quorum's over its parent.

    This needs no payload, so it can be checked for ever.
    """
    manifest = yield from proposed(log, data, round, attempt)
    if manifest.average:
        signed, message = records.parse(data, Signed), records.message(manifest.data)
        signers = [peer for peer, mark in signed.cosigned if keys.verifies(peer, message, mark)]
        if len(signers) < len(signed.cosigned):
            raise Unreadable("bad signature", [records.manifest_key(round, attempt)])
        if manifest.handovers >= len(log.founders):
            yield from log.refresh(copies=True)
        if not may_publish(log, [signed.signer, *signers], manifest):
            raise Invalid("its average is signed by neither the founder nor most of the sealers")
    return manifest


def proposed(log: Log, data: bytes, round: int, attempt: int) -> Steps[Manifest]:
    """As `attested`, though its average may still lack signatures."""
    try:
        manifest, sealer = log.open(data, Manifest)
    except Invalid as error:
        raise Unreadable(str(error), [records.manifest_key(round, attempt)]) from None
    if (manifest.run, manifest.round, manifest.attempt) != (log.terms.id, round, attempt):
        raise Invalid("made for another run, round or attempt")
    pin = log.history.before(round, attempt).pin
    if manifest.amendments != pin or manifest.members not in log.versions:
        yield from log.refresh(copies=True)
    if manifest.amendments not in (None, *(amendment.hash for amendment in log.amendments)):
        raise Unreadable("names an amendment that does not exist", [log.next_key])
    if manifest.amendments != (history := log.history.before(round, attempt)).pin:
        raise Invalid("names other amendments than those before it")
    if (rules := history.rules(round)).finished or history.skips(round):
        raise Invalid("made after the swarm's end, or for a round that a rollback has ended")
    if (members := log.versions.get(manifest.members)) is None:
        raise Unreadable("names a membership that does not exist", [log.next_key])
    if not (members.admits(sealer) and members.table[sealer].seals):
        raise Invalid("its signer may not seal")
    peers = [c.offer.peer for c in manifest.contributions]
    if peers != sorted(set(peers)) or not all(map(members.admits, peers)):
        raise Invalid("counts a peer twice, or one that is not admitted")
    if not rules.settings.quorum <= len(peers) <= rules.settings.cap:
        raise Invalid("below the quorum or above the cap")
    for contribution in manifest.contributions:
        offer = contribution.offer
        if (offer.run, offer.round, offer.parent) != (manifest.run, round, manifest.parent):
            raise Invalid("counts a payload of another round or state")
        # So a revoked sealer cannot hold on to the membership that admitted it.
        if offer.members > manifest.members:
            raise Invalid("names an outdated membership")
        if not log.verifies(contribution):
            raise Invalid("counts a forged payload")
    if members.hash != manifest.membership:
        raise Invalid("names a membership that does not exist")
    if bool(manifest.average) != bool(rules.keep):
        raise Invalid("names an average that the rules do not ask for, or lacks one")
    inflated = any((c.length or 0) > (c.offer.length or 0) for c in manifest.contributions)
    if inflated or manifest.rate != weighing.rate(rules, members, manifest):
        raise Invalid("wrong rate")
    return manifest


def measures(verdicts: Sequence[Delivery | Rejection]) -> list[Measure]:
    """Of a manifest's payloads, if all are valid."""
    rejections = [verdict for verdict in verdicts if isinstance(verdict, Rejection)]
    if signed := [r for r in rejections if not r.unreadable]:
        raise Invalid(f"counts a payload that is {signed[0].reason}")
    if rejections:
        keys = [key for rejection in rejections for key in rejection.unreadable]
        raise Unreadable(f"counts a payload that is {rejections[0].reason}", keys)
    return [verdict.measure for verdict in verdicts if isinstance(verdict, Delivery)]


def is_weighed(rules: Rules, members: Members, manifest: Manifest, found: list[Measure]) -> bool:
    """Whether a manifest has the weights, clips, exponents and lengths that the rules give."""
    counted = manifest.contributions
    tokens, peers = [c.offer.tokens for c in counted], [c.offer.peer for c in counted]
    if manifest.trusted not in peers:
        raise Invalid("names the wrong peer as trusted")
    pairs = zip(counted, found, strict=True)
    if any(c.length != weighing.length(rules, c.offer, measure) for c, measure in pairs):
        return False
    weights, clips = tuple(c.weight for c in counted), tuple(c.clip for c in counted)
    trusted = peers.index(manifest.trusted)
    usable = weighing.weigh(rules, tokens, found, (), trusted).weights
    dropped = [n for n, weight in enumerate(weights) if usable[n] and not weight]
    expected = weighing.weigh(rules, tokens, found, dropped, trusted)
    allowed = weighing.most_dropped(rules, [members.table[peer] for peer in peers])
    return len(dropped) <= allowed and (weights, clips, manifest.exponents) == expected


def after(
    rules: Rules, members: Members, before: Agreement, manifest: Manifest, state: str
) -> Agreement:
    """The agreement once `manifest` is applied, and has given `state`."""
    turns, round = dict(before.turns), before.round
    for c in manifest.contributions:
        last = turns.get(c.offer.peer)
        each = [last.of_fragment(f) if last else (-1, 0) for f in range(rules.fragments)]
        each[rules.fragment] = round, each[rules.fragment][1] + 1
        counts = sum(n for _, n in each), tuple(each) if len(each) > 1 else ()
        turns[c.offer.peer] = Turn(round, c.offer.content, c.weight > 0, *counts, ONE - c.clip)
    most = 2**32 if rules.round_tokens is None else rules.round_tokens
    # Each token is claimed once for every fragment.
    new = sum(min(c.offer.tokens, most) for c in manifest.contributions) // rules.fragments
    data = before.tokens + new, dealing.after(rules, before, manifest, members)
    return Agreement(round + 1, state, manifest.hash, manifest.members, turns, *data)


def after_rollback(amendment: Amendment) -> Agreement:
    """It follows from the founder's record alone, so it is reached without the rounds before."""
    back = amendment.rollback
    assert back
    start, name = amendment.start, amendment.hash
    return Agreement(start, back.state, name, back.members, {}, back.tokens, back.deals)
