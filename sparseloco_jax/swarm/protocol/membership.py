"""Who takes part, under which name and slot, and who the founder is."""

import re
from collections.abc import Callable, Mapping

from msgspec.structs import replace

from sparseloco_jax.errors import UserError
from sparseloco_jax.swarm.protocol import records
from sparseloco_jax.swarm.protocol.actions import Steps
from sparseloco_jax.swarm.protocol.keys import Key
from sparseloco_jax.swarm.protocol.log import Log
from sparseloco_jax.swarm.protocol.records import Handover, Member, Members, Membership


def _change(log: Log, key: Key, changed: Callable[[Members], Members]) -> Steps[None]:
    """Tries anew whenever another change by the founder comes first."""
    while True:
        yield from log.require_founder(key)
        old, new = log.members.table, changed(log.members).table
        changes = {peer: member for peer, member in new.items() if old.get(peer) != member}
        entry = Membership(*log.following(Membership), changes)
        if not changes or (yield from log.append(records.sign(entry, key))):
            return


def admit(
    log: Log,
    key: Key,
    names: Mapping[str, str | None],
    seals: bool | None = None,
    outbox: str | None = None,
) -> Steps[None]:
    """All of these public keys, or none. One that is admitted keeps what is not given.

    An `outbox` that is empty takes the one that it had away.
    """

    def changed(members: Members) -> Members:
        for peer, name in names.items():
            member = _admitted(members, log.terms.settings.slots, peer, name, seals, outbox)
            members = members._replace(table=members.table | {peer: member})
        return members

    return _change(log, key, changed)


def _admitted(
    members: Members,
    slots: int,
    peer: str,
    name: str | None,
    seals: bool | None,
    outbox: str | None,
) -> Member:
    if name is not None and not re.match(records.NAME, name):
        raise UserError(
            f"A name is up to 32 letters, digits, dots, dashes or underscores, not {name!r}."
        )
    others = [m for other, m in members.table.items() if other != peer]
    if any(m.name == name and not m.revoked for m in others):
        raise UserError(f"Another peer is called {name} already.")
    slot = members.table[peer].slot if members.admits(peer) else _free_slot(slots, others)
    old = members.table[peer] if members.admits(peer) else Member("new", slot, seals=False)
    seals, outbox = old.seals if seals is None else seals, old.outbox if outbox is None else outbox
    if seals and outbox:
        raise UserError(
            "A peer that seals writes to the store, and has no outbox. Give --seals False, or "
            "--outbox ''."
        )
    return Member(name or members.name(peer), slot, seals, outbox=outbox or None)


def _free_slot(count: int, others: list[Member]) -> int:
    """One that was never used if there is any, or else that of a revoked peer."""
    slots = set(range(count))
    free = slots - {m.slot for m in others} or slots - {m.slot for m in others if not m.revoked}
    if not free:
        raise UserError(f"All {count} slots of this swarm are taken. Revoke a peer first.")
    return min(free)


def revoke(log: Log, key: Key, who: str) -> Steps[None]:
    """By name or public key."""

    def changed(members: Members) -> Members:
        admitted = {peer: member for peer, member in members.table.items() if not member.revoked}
        for peer, member in admitted.items():
            if who.strip() in (peer, member.name):
                return members._replace(table={peer: replace(member, revoked=True)})
        names = ", ".join(sorted(member.name for member in admitted.values())) or "nobody"
        raise UserError(f"No admitted peer has that name or key. Admitted: {names}.")

    return _change(log, key, changed)


def offer(log: Log, key: Key, new: str) -> Steps[None]:
    """Lets `new` accept the founder's rights. The founder's own key withdraws an offer."""
    while True:
        yield from log.require_founder(key)
        if new == log.founder and not log.offered_to:
            raise UserError("That key is the founder's already.")
        entry = Handover(*log.following(Handover), new)
        if new == log.offered_to or (yield from log.append(records.sign(entry, key))):
            return


def accept(log: Log, key: Key) -> Steps[None]:
    """From now on, only `key` can admit, revoke, amend and hand over."""
    while key.public != log.founder:
        if key.public != log.offered_to:
            raise UserError(
                "The swarm is not offered to this key. Give --key the right file, or ask the "
                f"founder to hand over to {key.public}."
            )
        yield from log.append(records.sign(Handover(*log.following(Handover), key.public), key))
