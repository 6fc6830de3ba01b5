"""What a swarm is doing, read from its store alone."""

import time
from collections.abc import Iterable
from typing import Any

from rich.console import Console
from rich.filesize import decimal
from rich.table import Table

from sparseloco_jax.swarm.protocol.records import ONE
from sparseloco_jax.swarm.store.store import Store
from sparseloco_jax.swarm.views import activity
from sparseloco_jax.swarm.views.activity import Activity, PeerState, Situation
from sparseloco_jax.swarm.views.claims import Claims
from sparseloco_jax.swarm.views.timeline import Mark, Timeline

_NOT_ITS_TURN = "over the cap: another peer's turn"


def _peers(
    timeline: Timeline, claims: Claims, states: dict[str, PeerState], rounds: int
) -> list[dict[str, Any]]:
    listing, shown = timeline.listing, timeline.last(rounds)
    here = {*listing.present, *listing.payloads} & states.keys()
    seen = timeline.last_delivery | dict.fromkeys(here, timeline.round)
    latest = claims.latest(seen)

    def describe(peer: str) -> dict[str, Any]:
        member, turn = timeline.store.log.members.table[peer], timeline.last_turn.get(peer)
        round, figures = latest.get(peer, (None, {}))
        last = None
        if turn and turn.offer.round in shown:
            last = {
                "round": turn.offer.round,
                "tokens": turn.offer.tokens,
                "bytes": turn.offer.size,
                "bytes_received": turn.offer.received,
                "training_seconds": turn.offer.training_ms / 1000,
                "exchange_seconds": turn.offer.exchange_ms / 1000,
                "weight": turn.weight / ONE,
                "clip": turn.clip / ONE,
            }
        return {
            "name": member.name,
            "key": peer,
            "slot": member.slot,
            "seals": member.seals,
            "outbox": member.outbox,
            "state": states[peer],
            "used": sum(peer in past.used for past in shown.values()),
            "last": last,
            "last_seen_round": seen.get(peer),
            "last_seen": figures.get("time"),
            "reported": {"round": round, **figures} if figures else None,
        }

    return sorted(map(describe, states), key=lambda peer: (peer["slot"], peer["name"]))


def summary(timeline: Timeline, claims: Claims, now: Situation, rounds: int) -> dict[str, Any]:
    """All of `report` but the exclusions. The last `rounds` rounds must have been read."""
    store, round = timeline.store, timeline.round
    rules, pace = store.log.rules(round), now.round_seconds
    # What was reported before a rollback is of weights that the swarm has left.
    train, val = (claims.newest(name, rules.rolled_back) for name in ("train_loss", "val_loss"))
    moves = now.state == "training" and pace
    left = (rules.rounds - round) * moves if moves and rules.rounds else None
    return {
        "run": store.log.terms.id,
        "founder": store.log.founder,
        "round": round,
        "rounds": rules.rounds,
        "finished": rules.finished,
        "state": now.state,
        "doing": now.doing,
        "waiting_for": now.waiting_for,
        "tokens": timeline.tokens().get(round),
        "train_loss": train and train[1],
        "val_loss": val and val[1],
        "val_round": val and val[0],
        "round_seconds": pace,
        "seconds_left": 0.0 if rules.finished else left,
        "rounds_shown": len(timeline.last(rounds)),
        "peers": _peers(timeline, claims, now.peers, rounds),
    }


def report(store: Store, rounds: int = 10) -> dict[str, Any]:
    """The swarm, its peers, and the exclusions of its last `rounds` rounds, as JSON data."""
    timeline = Timeline(store)
    timeline.read_last(max(rounds, activity.ROUNDS + 1))
    now = Activity(timeline, claims := Claims(timeline)).now()
    exclusions = []
    for round, past in reversed(timeline.last(rounds).items()):
        queued = (p for p in timeline.columns if timeline.mark(past, p) == Mark.NOT_ITS_TURN)
        for peer, reason in (*past.exclusions, *((p, _NOT_ITS_TURN) for p in sorted(queued))):
            name = peer and store.log.members.name(peer)
            exclusions.append({"round": round, "peer": name, "reason": reason})
    return summary(timeline, claims, now, rounds) | {"exclusions": exclusions}


def _seen(peer: dict[str, Any]) -> str:
    if peer["last_seen"]:
        return f"{activity.span(time.time() - peer['last_seen'])} ago"
    return "" if peer["last_seen_round"] is None else f"round {peer['last_seen_round']}"


def show(status: dict[str, Any], commands: Iterable[tuple[str, str]] = ()) -> None:
    console = Console(markup=False, highlight=False, emoji=False)
    progress = f"round {status['round']}" + (f" of {status['rounds']}" if status["rounds"] else "")
    if status["tokens"]:
        progress += f", {status['tokens']:,} tokens"
    if status["seconds_left"]:
        progress += f", about {activity.span(status['seconds_left'])} left"
    console.print(f"Swarm {status['run'][:8]}: {status['state']}, {progress}")
    losses = {"training": "train_loss", f"held-out (round {status['val_round']})": "val_loss"}
    if said := [f"{n} {status[key]:.4f}" for n, key in losses.items() if status[key] is not None]:
        console.print(f"Loss, as peers report it: {', '.join(said)}")
    console.print(status["doing"])
    columns = "Peer", "State", "Seen", "Used", "Last", "Tokens", "Up", "Down", "Train", "Sync"
    peers = Table(*columns, "Clip", box=None, pad_edge=False, collapse_padding=True)
    peers.columns[0].overflow = "fold"
    for peer in status["peers"]:
        row = [peer["name"], peer["state"], _seen(peer), f"{peer['used']}/{status['rounds_shown']}"]
        if last := peer["last"]:
            row += [str(last["round"]), f"{last['tokens']:,}"]
            row += [decimal(last[name], separator="") for name in ("bytes", "bytes_received")]
            row += [f"{last[name]:.1f} s" for name in ("training_seconds", "exchange_seconds")]
            row.append(f"{last['clip']:.3g}")
        peers.add_row(*row)
    console.print(peers)
    if faults := [entry for entry in status["exclusions"] if entry["reason"] != _NOT_ITS_TURN]:
        excluded = Table("Round", "Left out", "Reason", box=None, pad_edge=False)
        for entry in faults:
            excluded.add_row(str(entry["round"]), entry["peer"] or "", entry["reason"])
        console.print(excluded)
    for purpose, command in commands:
        console.print(f"{purpose}:\n  {command}", soft_wrap=True)
