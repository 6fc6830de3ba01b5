"""Who gets which name and which slot."""

import re

import msgspec

from sparseloco_jax.errors import UserError
from sparseloco_jax.swarm.protocol import records
from sparseloco_jax.swarm.protocol.records import Member, Members


def admitted(
    members: Members, slots: int, peer: str, name: str | None, seals: bool | None
) -> Members:
    """With this peer. One that is admitted keeps its slot, and what is not given here."""
    if name is not None and not re.match(records.NAME, name):
        raise UserError(
            f"A name is up to 32 letters, digits, dots, dashes or underscores, not {name!r}."
        )
    others = [m for other, m in members.table.items() if other != peer]
    if any(m.name == name and not m.revoked for m in others):
        raise UserError(f"Another peer is called {name} already.")
    slot = members.table[peer].slot if members.admits(peer) else _free_slot(slots, others)
    could_seal = members.admits(peer) and members.table[peer].seals
    member = Member(name or members.name(peer), slot, could_seal if seals is None else seals)
    return msgspec.structs.replace(members, table=members.table | {peer: member})


def _free_slot(count: int, others: list[Member]) -> int:
    """One that was never used if there is any, or else that of a revoked peer."""
    slots = set(range(count))
    free = slots - {m.slot for m in others} or slots - {m.slot for m in others if not m.revoked}
    if not free:
        raise UserError(f"All {count} slots of this swarm are taken. Revoke a peer first.")
    return min(free)
