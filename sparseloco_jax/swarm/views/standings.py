"""Each peer's rating and work, for a founder who chooses contributors or rewards them."""

import collections
import csv
import sys
from typing import Any

from rich.console import Console
from rich.table import Table

from sparseloco_jax.swarm.protocol import ratings
from sparseloco_jax.swarm.protocol.ratings import ROUNDS, Rating
from sparseloco_jax.swarm.views.timeline import Timeline

_FAULTS = {
    "copy": "copies",
    "concentrated": "concentrated",
    "low score": "low_scores",
    "no work shown": "no_work",
    "late": "late",
}


def rated(timeline: Timeline, rounds: int = ROUNDS) -> dict[str, Rating]:
    return ratings.rate(past.scores for past in timeline.last(rounds).values())


def table(timeline: Timeline, rounds: int = ROUNDS) -> list[dict[str, Any]]:
    """A row for each member, the best first, from those of the last `rounds` that are read."""
    members, found = timeline.store.log.members, rated(timeline, rounds)
    counts: dict[str | None, collections.Counter[str]] = collections.defaultdict(
        collections.Counter
    )
    for past in timeline.last(rounds).values():
        for peer in past.used:
            counts[peer].update(used=1, tokens=past.tokens[peer])
        for who, reason in past.exclusions:
            counts[who][_FAULTS.get(reason.partition(":")[0], "other_faults")] += 1

    def row(peer: str) -> dict[str, Any]:
        rating, count = found.get(peer), counts[peer]
        return {
            "name": members.name(peer),
            "key": peer,
            "admitted": members.admits(peer),
            "rating": rating and round(rating.value, 3),
            "mu": rating and round(rating.mu, 3),
            "sigma": rating and round(rating.sigma, 3),
            "scored": rating.scored if rating else 0,
            "used": count["used"],
            # Each token is claimed once for every fragment.
            "tokens": count["tokens"] // timeline.store.log.terms.fragments,
            **{name: count[name] for name in (*_FAULTS.values(), "other_faults")},
        }

    def merit(row: dict[str, Any]) -> tuple[bool, float, int, str]:
        return row["rating"] is None, -(row["rating"] or 0), -row["tokens"], row["name"]

    return sorted(map(row, members.table), key=merit)


def write_csv(rows: list[dict[str, Any]]) -> None:
    writer = csv.DictWriter(sys.stdout, list(rows[0]), lineterminator="\n")
    writer.writeheader()
    writer.writerows(rows)


def show(rows: list[dict[str, Any]]) -> None:
    console = Console(markup=False, highlight=False, emoji=False)
    counts = "scored", "used", "tokens", *_FAULTS.values()
    heads = (name.replace("_", " ").capitalize() for name in counts)
    shown = Table("Peer", "Rating", *heads, box=None, pad_edge=False, collapse_padding=True)
    for row in rows:
        name = row["name"] + " (revoked)" * (not row["admitted"])
        rating = "" if row["rating"] is None else f"{row['rating']:.1f}"
        shown.add_row(name, rating, *(f"{row[count]:,}" for count in counts))
    console.print(shown)
    if not any(row["scored"] for row in rows):
        console.print("Ratings need scores: of a peer that may not seal, or else --score.")
