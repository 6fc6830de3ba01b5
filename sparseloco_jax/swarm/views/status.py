"""What a swarm is doing, read from its store alone."""

import datetime
import itertools
import statistics
import time
from typing import Any

from rich.console import Console
from rich.filesize import decimal
from rich.table import Table

from sparseloco_jax.swarm.protocol.records import ONE
from sparseloco_jax.swarm.protocol.sealing import waiting
from sparseloco_jax.swarm.store.store import Store
from sparseloco_jax.swarm.views.claims import Claims
from sparseloco_jax.swarm.views.timeline import Mark, Timeline

_PACE_ROUNDS = 5
_MOST_NAMED = 6
_NOT_ITS_TURN = "over the cap: another peer's turn"


def _states(timeline: Timeline) -> dict[str, str]:
    members, listing = timeline.store.log.members, timeline.listing
    finished = timeline.store.log.rules(timeline.round).finished

    def state(peer: str) -> str:
        if not members.admits(peer):
            return "revoked"
        if finished:
            return "done"
        if peer in listing.payloads:
            return "delivered"
        return "training" if peer in listing.present else "away"

    return {peer: state(peer) for peer in members.table}


def _peers(timeline: Timeline, claims: Claims, rounds: int) -> list[dict[str, Any]]:
    listing, states, shown = timeline.listing, _states(timeline), timeline.last(rounds)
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
            "state": states[peer],
            "used": sum(peer in past.used for past in shown.values()),
            "last": last,
            "last_seen_round": seen.get(peer),
            "last_seen": figures.get("time"),
            "reported": {"round": round, **figures} if figures else None,
        }

    return sorted(map(describe, states), key=lambda peer: (peer["slot"], peer["name"]))


def _round_seconds(timeline: Timeline, claims: Claims) -> float | None:
    """By the peers' clocks, or else by what their payloads say that they took."""
    points = claims.points(range(timeline.round - _PACE_ROUNDS, timeline.round + 1))
    times = [(round, point["time"]) for round, point in points.items() if "time" in point]
    paces = [(t - s) / (n - m) for (m, s), (n, t) in itertools.pairwise(times) if t > s]
    paces = paces or [past.seconds for past in timeline.last(_PACE_ROUNDS).values()]
    return statistics.median(paces) if any(paces) else None


def _some(names: list[str]) -> str:
    names, more = sorted(names)[:_MOST_NAMED], len(names) - _MOST_NAMED
    return ", ".join(names) + (f" and {more} more" if more > 0 else "")


def _doing(timeline: Timeline) -> str:
    """What the swarm is waiting for."""
    members, round, states = timeline.store.log.members, timeline.round, _states(timeline)
    rules = timeline.store.log.rules(round)
    arrived, training, away = (
        [members.name(peer) for peer in states if states[peer] == state]
        for state in ("delivered", "training", "away")
    )
    quorum, active = rules.settings.quorum, len(arrived) + len(training)
    if rules.finished:
        return f"The swarm has finished its {round:,} rounds."
    if len(arrived) >= quorum and training:
        return f"Round {round:,} has its quorum, and gives {_some(training)} a little longer."
    if len(arrived) >= quorum:
        return (
            f"Round {round:,} has its payloads, and waits for a peer to seal it. If that lasts, "
            "too few of them are valid, or no peer that may seal is running."
        )
    text = f"Round {round:,} waits for a quorum: {len(arrived)} of {quorum} payloads have arrived."
    if training:
        text += f" Still training: {_some(training)}."
    if active + len(away) < quorum:
        return f"{text} Too few peers are admitted: admit another, or amend the quorum."
    if active < quorum:
        text += f" It cannot end until {quorum - active} more of these join: {_some(away)}."
    return text


def summary(timeline: Timeline, claims: Claims, rounds: int) -> dict[str, Any]:
    """All of `report` but the exclusions. The last `rounds` rounds must have been read."""
    store, round, states = timeline.store, timeline.round, _states(timeline)
    rules, pace = store.log.rules(round), _round_seconds(timeline, claims)
    arrived, missing = ([p for p in states if states[p] == s] for s in ("delivered", "training"))
    quorum = rules.settings.quorum
    below = not rules.finished and len(arrived) < quorum
    # What was reported before a rollback is of weights that the swarm has left.
    train, val = (claims.newest(name, rules.rolled_back) for name in ("train_loss", "val_loss"))
    left = None if rules.rounds is None or pace is None else (rules.rounds - round) * pace
    return {
        "run": store.log.terms.id,
        "founder": store.log.founder,
        "round": round,
        "rounds": rules.rounds,
        "finished": rules.finished,
        "waiting": waiting(round, quorum, store.log.members, arrived, missing) if below else None,
        "doing": _doing(timeline),
        "tokens": timeline.tokens().get(round),
        "train_loss": train and train[1],
        "val_loss": val and val[1],
        "val_round": val and val[0],
        "round_seconds": pace,
        "seconds_left": 0.0 if rules.finished else left,
        "rounds_shown": len(timeline.last(rounds)),
        "peers": _peers(timeline, claims, rounds),
    }


def report(store: Store, rounds: int = 10) -> dict[str, Any]:
    """The swarm, its peers, and the exclusions of its last `rounds` rounds, as JSON data."""
    timeline, claims = Timeline(store), Claims(store)
    timeline.read_last(rounds)
    claims.refresh(timeline.round)
    exclusions = []
    for round, past in reversed(timeline.last(rounds).items()):
        queued = (p for p in timeline.columns if timeline.mark(past, p) == Mark.NOT_ITS_TURN)
        for peer, reason in (*past.exclusions, *((p, _NOT_ITS_TURN) for p in sorted(queued))):
            name = peer and store.log.members.name(peer)
            exclusions.append({"round": round, "peer": name, "reason": reason})
    return summary(timeline, claims, rounds) | {"exclusions": exclusions}


def _span(seconds: float) -> str:
    return str(datetime.timedelta(seconds=round(min(max(seconds, 0), 1e12))))


def _seen(peer: dict[str, Any]) -> str:
    if peer["last_seen"]:
        return f"{_span(time.time() - peer['last_seen'])} ago"
    return "" if peer["last_seen_round"] is None else f"round {peer['last_seen_round']}"


def show(status: dict[str, Any]) -> None:
    console = Console(markup=False, highlight=False, emoji=False)
    progress = f"round {status['round']}" + (f" of {status['rounds']}" if status["rounds"] else "")
    if status["tokens"]:
        progress += f", {status['tokens']:,} tokens"
    if status["seconds_left"]:
        progress += f", about {_span(status['seconds_left'])} left"
    console.print(f"Swarm {status['run'][:8]}: {'finished, ' * status['finished']}{progress}")
    losses = {"training": "train_loss", f"held-out (round {status['val_round']})": "val_loss"}
    if said := [f"{n} {status[key]:.4f}" for n, key in losses.items() if status[key] is not None]:
        console.print(f"Loss, as peers report it: {', '.join(said)}")
    if not status["finished"]:
        console.print(status["doing"])
    columns = "Peer", "State", "Seen", "Used", "Last", "Tokens", "Sent", "Train", "Exchange", "Clip"
    peers = Table(*columns, box=None, pad_edge=False, collapse_padding=True)
    for peer in status["peers"]:
        row = [peer["name"], peer["state"], _seen(peer), f"{peer['used']}/{status['rounds_shown']}"]
        if last := peer["last"]:
            row += [str(last["round"]), f"{last['tokens']:,}", decimal(last["bytes"])]
            row += [f"{last[name]:.1f} s" for name in ("training_seconds", "exchange_seconds")]
            row.append(f"{last['clip']:.3g}")
        peers.add_row(*row)
    console.print(peers)
    if faults := [entry for entry in status["exclusions"] if entry["reason"] != _NOT_ITS_TURN]:
        excluded = Table("Round", "Left out", "Reason", box=None, pad_edge=False)
        for entry in faults:
            excluded.add_row(str(entry["round"]), entry["peer"] or "", entry["reason"])
        console.print(excluded)
