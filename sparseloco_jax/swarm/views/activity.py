"""Who is at work in the open round, and for whom it waits.

A peer that dies says nothing, so it is known by the time that it has taken: the store's own record
of when the round began, or else the peers' clocks, or else this view's first sight of the round.
"""

import heapq
import itertools
import statistics
import time
from collections.abc import Iterable
from typing import Literal, NamedTuple

from sparseloco_jax.swarm.protocol import judging, records, sealing
from sparseloco_jax.swarm.views.claims import Claims
from sparseloco_jax.swarm.views.timeline import UNREADABLE, Mark, Timeline

PeerState = (
    Literal["training", "delivered", "late", "overdue", "unreadable", "unseen"]
    | Literal["lost", "away", "done", "revoked"]
)
ROUNDS = 5
"""The last rounds, which must have been read."""
_AT_WORK = "training", "delivered", "late"
_LEAST_SLACK = 10
_MOST_NAMED = 6


class Situation(NamedTuple):
    state: Literal["training", "waiting", "finished"]
    doing: str
    waiting_for: list[str]
    """The names of peers, any of whom may be the one that is needed."""
    peers: dict[str, PeerState]
    round_seconds: float | None
    open_seconds: float


def span(seconds: float) -> str:
    units = (86400, "d"), (3600, "h"), (60, "min")
    size, unit = next(((size, unit) for size, unit in units if seconds >= 2 * size), (1, "s"))
    return f"{max(seconds, 0) / size:,.{int(seconds < 10)}f} {unit}"


class Activity:
    def __init__(self, timeline: Timeline, claims: Claims) -> None:
        self._timeline, self._claims, self._store = timeline, claims, timeline.store
        self._round, self._first_sight = -1, 0.0
        self._times: dict[str, float | None] = {}
        self._asked_again = 0.0

    @property
    def _blind(self) -> bool:
        """Whether the store has no listing, and no sealer has left a hint of this round."""
        lists = getattr(self._store.backend, "lists", True)
        return not lists and not self._timeline.listing.present

    def _written(self, key: str) -> float | None:
        if key not in self._times:
            self._times[key] = self._store.written(key)
        return self._times[key]

    def _joined(self, peer: str) -> float | None:
        present = self._blind or peer in self._timeline.listing.present
        return self._written(records.present_key(self._round, peer)) if present else None

    def _began(self) -> float:
        round = self._timeline.round
        if round:
            times = [self._written(records.manifest_key(round - 1, 0))]
        else:
            times = self._store.clock.parallel(self._joined, self._store.log.members.table)
        reported = self._claims.points([round]).get(round, {}).get("time")
        return min(filter(None, times), default=reported or self._first_sight)

    def _pace(self) -> float | None:
        """By the peers' clocks, or else by what their payloads say that they took."""
        round = self._timeline.round
        points = self._claims.points(range(round - ROUNDS, round + 1))
        times = [(round, point["time"]) for round, point in points.items() if "time" in point]
        paces = [(t - s) / (n - m) for (m, s), (n, t) in itertools.pairwise(times) if t > s]
        paces = paces or [past.seconds for past in self._timeline.last(ROUNDS).values()]
        return statistics.median(paces) if any(paces) else None

    def _allowed(self, pace: float | None) -> float:
        """The seconds after which a peer is overdue."""
        round, rules = self._timeline.round, self._store.log.rules
        if pace is None:  # As in the first round. Those who have delivered show what it takes.
            payloads = self._timeline.listing.payloads
            ends = (
                (self._joined(peer), self._written(payloads[peer][0]))
                for peer in payloads.keys() & self._store.log.members.table.keys()
            )
            pace = max((b - a for a, b in ends if a and b), default=float("inf"))
        # An amendment may have made the rounds longer than those that were timed.
        now, then = (rules(n).round_tokens or 1 for n in (round, max(round - ROUNDS, 0)))
        return 2 * pace * max(now / then, 1) + max(rules(round).settings.grace, _LEAST_SLACK)

    def _by_sight(self, peer: str, last_two: list[int], unreadable: set[str | None]) -> PeerState:
        """Between two rounds a peer is in neither's folder, so the last manifests speak for it."""
        timeline, members = self._timeline, self._store.log.members
        finished = self._store.log.rules(timeline.round).finished
        recent = [timeline.mark(timeline.rounds[n], peer) for n in last_two]
        if not members.admits(peer):
            return "revoked"
        if peer in timeline.listing.payloads and not finished:
            return "delivered"
        if peer in unreadable:
            return "lost" if finished and peer not in timeline.listing.present else "unreadable"
        here = peer in timeline.listing.present or (recent and recent[0] > Mark.LATE)
        if here or (self._blind and self._joined(peer)):
            return "done" if finished else "training"
        if any(recent) and not finished:
            return "late"
        marks = (timeline.mark(past, peer) for past in timeline.rounds.values())
        return "lost" if peer in timeline.last_delivery or any(marks) else "away"

    def _some(self, peers: Iterable[str]) -> str:
        names = sorted(map(self._store.log.members.name, peers))
        more = len(names) - _MOST_NAMED
        return ", ".join(names[:_MOST_NAMED]) + (f" and {more} more" if more > 0 else "")

    def now(self) -> Situation:
        timeline, table, now = self._timeline, self._store.log.members.table, time.time()
        if self._round != (round := timeline.round):
            self._round, self._first_sight, self._times = round, now, {}
        if now - self._asked_again > _LEAST_SLACK:  # What was absent may have been written since.
            self._asked_again, self._times = now, {k: t for k, t in self._times.items() if t}
        last_two = heapq.nlargest(2, timeline.rounds)
        faults = timeline.rounds[last_two[0]].exclusions if last_two else ()
        unreadable = {peer for peer, reason in faults if reason.startswith(UNREADABLE)}
        peers = {peer: self._by_sight(peer, last_two, unreadable) for peer in table}
        pace = self._pace()
        if self._store.log.rules(round).finished:
            text = f"The swarm has finished its {round:,} rounds."
            if lost := [peer for peer in peers if peers[peer] == "lost"]:
                text += f" Lost before the end: {self._some(lost)}."
            return Situation("finished", text, [], peers, pace, 0.0)

        age, allowed = max(now - self._began(), 0), self._allowed(pace)
        if long := age > allowed:
            expected = [peer for peer in peers if peers[peer] in ("training", "late")]
            # One that has only just joined the round is given its full time.
            times = self._store.clock.parallel(self._joined, expected)
            for peer, joined in zip(expected, times, strict=True):
                if joined is None or now - joined > allowed:
                    peers[peer] = "unseen" if self._blind else "overdue"
        if not any(peers[peer] in _AT_WORK for peer in peers if table[peer].seals):
            hidden = (p for p in peers if table[p].outbox and peers[p] in ("overdue", "late"))
            peers |= dict.fromkeys(hidden, "unseen")
        text, needed = self._explained(peers, long)
        if needed is None:
            return Situation("training", text, [], peers, pace, age)
        if long and pace:
            text += f" It has been open for {span(age)}, and rounds take {span(pace)}."
        names = sorted(map(self._store.log.members.name, needed))
        return Situation("waiting", text, names, peers, pace, age)

    def _explained(self, peers: dict[str, PeerState], long: bool) -> tuple[str, list[str] | None]:
        """With the peers that it needs, unless the round will end as things are."""

        def that_are(*states: str) -> list[str]:
            return [peer for peer in peers if peers[peer] in states]

        table, round = self._store.log.members.table, f"Round {self._round:,}"
        quorum = self._store.log.rules(self._round).settings.quorum
        arrived, coming = that_are("delivered"), that_are("training", "late")
        overdue, gone = that_are("overdue"), that_are("lost", "away", "unreadable")
        sealers = [peer for peer in peers if table[peer].seals and peers[peer] != "revoked"]
        count = f"{len(arrived)} of the {quorum} payloads that it needs have arrived"
        if len(peers) - len(that_are("revoked")) < quorum:
            return f"{round} needs {quorum} peers. Admit more, or amend the quorum.", []
        if self._blind and (unseen := that_are("unseen")) and len(coming) < quorum:
            return f"{round} is overdue. This address does not show who has delivered.", unseen
        short = quorum - len(arrived) - len(coming) - len(that_are("unseen"))
        if short > 0:
            needed = overdue if len(overdue) >= short else overdue + gone
            some = f"{short} of " * (len(needed) > short)
            text = f"{round} waits for {some}{self._some(needed)}: {count}."
            if any(table[peer].outbox for peer in needed):
                text += f" Outboxes are seen through a running sealer: {self._some(sealers)}."
            return text, needed
        if not sealers:
            return f"{round} cannot end, as no peer may seal. Admit one with --seals True.", []
        log, idle = self._store.log, [peer for peer in sealers if peers[peer] not in _AT_WORK]
        rules, working = log.rules(self._round), set(sealers) - set(idle)
        if not (judging.may_publish(log, working) if rules.keep else working):
            return f"{round} waits for {sealing.needed(rules)} seal it: {self._some(idle)}.", idle
        if len(arrived) < quorum:
            return f"{round}: {count}. Still training: {self._some(coming)}.", None
        if coming:
            return f"{round} has its quorum. Still training: {self._some(coming)}.", None
        if not (long and self._unsealed(arrived)):
            return f"{round} has its payloads, and is being sealed.", None
        return (
            f"{round} has its payloads, and waits for a peer to seal it: {self._some(sealers)}. "
            "If one of those is running, too few of the payloads are valid."
        ), sealers

    def _unsealed(self, arrived: list[str]) -> bool:
        """Whether the sealers have had their time since the last payload came."""
        keys = (self._timeline.listing.payloads[peer][0] for peer in arrived)
        last = max(filter(None, self._store.clock.parallel(self._written, keys)), default=0.0)
        grace = self._store.log.rules(self._round).settings.grace
        return time.time() - last > max(grace, _LEAST_SLACK) + (self._pace() or 0) / 2
