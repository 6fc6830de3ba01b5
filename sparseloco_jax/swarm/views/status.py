"""What a swarm is doing, read from its store alone."""

from typing import Any

from rich.console import Console
from rich.filesize import decimal
from rich.table import Table

from sparseloco_jax.swarm.protocol.records import Manifest
from sparseloco_jax.swarm.protocol.sealing import waiting
from sparseloco_jax.swarm.protocol.shared_state import ONE
from sparseloco_jax.swarm.protocol.verdicts import Damaged, Listing
from sparseloco_jax.swarm.store import evidence, snapshots
from sparseloco_jax.swarm.store.charter import Charter


def _open_round(charter: Charter) -> tuple[int, Listing]:
    round = next((s.position.round for s in snapshots.trusted(charter)), 0)
    while True:
        found = evidence.attempts(charter, round)
        if not found.manifests:
            if not evidence.suspects_loss(charter, round, unreadable=bool(found.unreadable)):
                return round, found.listing
            found = evidence.attempts(charter, round)  # It may have been sealed meanwhile.
            if not found.manifests:
                raise Damaged(found.lost)
        round += 1


def _history(charter: Charter, rounds: int) -> tuple[int, Listing, list[Manifest]]:
    """The open round, its folder, and the manifests before it, newest first."""
    round, listing = _open_round(charter)
    chain: list[Manifest] = []
    for earlier in range(round - 1, max(round - 1 - rounds, -1), -1):
        # No payload is read here, so of several attempts the next round must name the valid one.
        attempts = evidence.attempts(charter, earlier).manifests
        chain += [m for m in attempts if not chain or m.hash == chain[-1].previous][-1:]
    return round, listing, chain


def report(charter: Charter, rounds: int = 10) -> dict[str, Any]:
    """The swarm, its peers, and the exclusions of its last `rounds` rounds, as JSON data."""
    terms, members = charter.terms, charter.members
    round, listing, history = _history(charter, rounds)
    finished = terms.rounds is not None and round >= terms.rounds

    def state(peer: str) -> str:
        if not members.admits(peer):
            return "revoked"
        if finished:
            return "done"
        if peer in listing.payloads:
            return "delivered"
        return "training" if peer in listing.present else "away"

    def describe(peer: str) -> dict[str, Any]:
        member = members.table[peer]
        facts = {"name": member.name, "key": peer, "slot": member.slot, "seals": member.seals}
        turns = [c for m in history for c in m.contributions if c.offer.peer == peer]
        last = None
        if turns:
            offer = turns[0].offer
            last = {
                "round": offer.round,
                "tokens": offer.tokens,
                "bytes": offer.size,
                "training_seconds": offer.training_ms / 1000,
                "exchange_seconds": offer.exchange_ms / 1000,
                "weight": turns[0].weight / ONE,
                "clip": turns[0].clip / ONE,
            }
        return facts | {
            "state": state(peer),
            "used": sum(c.weight > 0 for c in turns),
            "last": last,
        }

    arrived, missing = (
        [p for p in members.table if state(p) == s] for s in ("delivered", "training")
    )
    below = not finished and len(arrived) < terms.settings.quorum
    return {
        "run": terms.id,
        "founder": charter.founder,
        "round": round,
        "rounds": terms.rounds,
        "finished": finished,
        "waiting": waiting(round, terms.settings.quorum, members, arrived, missing)
        if below
        else None,
        "rounds_shown": len(history),
        "peers": sorted(map(describe, members.table), key=lambda peer: peer["slot"]),
        "exclusions": [
            {"round": m.round, "peer": e.peer and members.name(e.peer), "reason": e.reason}
            for m in history
            for e in m.exclusions
        ],
    }


def show(status: dict[str, Any]) -> None:
    console = Console(markup=False, highlight=False, emoji=False)
    progress = f"round {status['round']}" + (f" of {status['rounds']}" if status["rounds"] else "")
    console.print(f"Swarm {status['run'][:8]}: {'finished, ' * status['finished']}{progress}")
    if status["waiting"]:
        console.print(status["waiting"])
    columns = "Peer", "State", "Used", "Last", "Tokens", "Sent", "Train", "Exchange", "Clip"
    peers = Table(*columns, box=None)
    for peer in status["peers"]:
        row = [peer["name"], peer["state"], f"{peer['used']}/{status['rounds_shown']}"]
        if last := peer["last"]:
            row += [str(last["round"]), f"{last['tokens']:,}", decimal(last["bytes"])]
            row += [f"{last[name]:.1f} s" for name in ("training_seconds", "exchange_seconds")]
            row.append(f"{last['clip']:.3g}")
        peers.add_row(*row)
    console.print(peers)
    if status["exclusions"]:
        excluded = Table("Round", "Left out", "Reason", box=None)
        for entry in status["exclusions"]:
            excluded.add_row(str(entry["round"]), entry["peer"] or "", entry["reason"])
        console.print(excluded)
