"""A swarm's rounds, as its manifests tell them. Each is read once, the newest first."""

import enum
import itertools
import statistics
import sys
from collections.abc import Iterator
from typing import NamedTuple

from sparseloco_jax.swarm.protocol import evidence, ratings, walk
from sparseloco_jax.swarm.protocol.records import NOT_ITS_TURN, Contribution, Manifest
from sparseloco_jax.swarm.store.store import Store

_BATCH = 128
_MOST_EXCLUSIONS = 256
"""Kept of a round. Anyone who can write to the store can cause more."""
UNREADABLE = "outbox:"
"""Begins the reason of a peer that may have sent nothing at all."""
_CHEATS = "copy:", "concentrated:"


class Mark(enum.IntEnum):
    """A peer's part in a round."""

    ABSENT = 0
    LATE = 1
    NOT_ITS_TURN = 2
    USED = 3
    LEFT_OUT = 4
    UNKNOWN = 5
    """The round has no manifest, or it has not been read."""


_HARMLESS = {"late": Mark.LATE, NOT_ITS_TURN: Mark.NOT_ITS_TURN}


class PastRound(NamedTuple):
    """What is kept of a manifest."""

    hash: str
    previous: str
    marks: bytes
    """By `Timeline.columns`. Those beyond its end were absent."""
    tokens: dict[str, int]
    """Of each contributor, by its own account."""
    used: frozenset[str]
    scores: dict[str, float]
    """The merits by which peers are rated."""
    exclusions: tuple[tuple[str | None, str], ...]
    """All but those of peers whose turn it was not."""
    seconds: float
    """What the contributors say that a round takes."""


class Timeline:
    def __init__(self, store: Store) -> None:
        self.store, self.snapshot = store, store.run(evidence.newest_agreement(store.log))
        found = store.run(walk.Walk(store.log, self.snapshot.round).to_open_round())
        self.round, self.listing = found.number, found.listing
        """The open one."""
        self.rounds: dict[int, PastRound] = {}
        self.unreadable: set[int] = set()
        self.columns: dict[str, int] = {}
        self.last_turn: dict[str, Contribution] = {}
        self.last_delivery = {peer: turn.round for peer, turn in self.snapshot.turns.items()}
        self.read_back(self.round - self.snapshot.round)

    def refresh(self) -> None:
        """Moves on to the open round. Unless the swarm has, it takes a few listings."""
        store, before = self.store, self.round
        found = store.run(walk.Walk(store.log, before).to_open_round(afresh=False))
        self.round, self.listing = found.number, found.listing
        self.read_back(self.round - before)

    def _unread(self) -> Iterator[int]:
        history = self.store.log.history
        for round in range(self.round - 1, -1, -1):
            if not (round in self.rounds or round in self.unreadable or history.skips(round)):
                yield round

    @property
    def whole(self) -> bool:
        return next(self._unread(), None) is None

    def read_back(self, count: int) -> None:
        """Reads up to `count` more rounds."""
        self._read(list(itertools.islice(self._unread(), count)))

    def read_last(self, count: int) -> None:
        """Sees that the last `count` rounds are read."""
        self._read(list(itertools.takewhile(lambda n: n >= self.round - count, self._unread())))

    def _read(self, rounds: list[int]) -> None:
        named = {n: {self.rounds[n + 1].previous} for n in rounds if n + 1 in self.rounds}
        for (store, _), batch in itertools.groupby(
            rounds, lambda n: (self.store.at(n), n // _BATCH)
        ):
            for found in store.run(walk.looking_back(store.log, list(batch), named)):
                if found.manifests:
                    self._note(found.manifests[-1])
                else:
                    self.unreadable.add(found.round)

    def _note(self, manifest: Manifest) -> None:
        round, table = manifest.round, self.store.log.members.table
        if len(self.columns) < len(table):
            self.columns |= zip(table.keys() - self.columns, itertools.count(len(self.columns)))
        marks, exclusions = bytearray(len(self.columns)), []
        tokens, scores, rules = {}, ratings.merits(manifest), self.store.log.rules(round)
        most = 2**32 if rules.round_tokens is None else rules.round_tokens
        for contribution in manifest.contributions:
            peer = sys.intern(contribution.offer.peer)
            tokens[peer] = min(contribution.offer.tokens, most)
            if peer in self.columns:
                marks[self.columns[peer]] = Mark.USED if contribution.weight else Mark.LEFT_OUT
            if peer not in self.last_turn or self.last_turn[peer].offer.round <= round:
                self.last_turn[peer] = contribution
        for entry in manifest.exclusions:
            mark, who = _HARMLESS.get(entry.reason, Mark.LEFT_OUT), entry.peer
            if mark != Mark.NOT_ITS_TURN:
                exclusions.append((who and sys.intern(who), sys.intern(entry.reason)))
            cheats = mark == Mark.LEFT_OUT and entry.reason.startswith(_CHEATS)
            # Junk under a peer's name does not undo its contribution.
            if who in self.columns and (cheats or who not in tokens):
                column = self.columns[who]
                marks[column] = max(marks[column], mark) if cheats else marks[column] or mark
        silent = {peer for peer, reason in exclusions if reason.startswith(UNREADABLE)} - {*tokens}
        for peer, column in self.columns.items():
            heard = marks[column] > Mark.LATE and peer not in silent
            if heard and self.last_delivery.get(peer, -1) < round:
                self.last_delivery[peer] = round
        offers = [c.offer for c in manifest.contributions]
        seconds = statistics.median(o.training_ms + o.exchange_ms for o in offers) / 1000
        used = frozenset(sys.intern(c.offer.peer) for c in manifest.contributions if c.weight)
        kept = tuple(exclusions[:_MOST_EXCLUSIONS])
        self.rounds[round] = PastRound(
            manifest.hash, manifest.previous, bytes(marks), tokens, used, scores, kept, seconds
        )
        # Without its payloads, an attempt that peers passed over may have looked valid.
        if round - 1 in self.rounds and self.rounds[round - 1].hash != manifest.previous:
            del self.rounds[round - 1]
            self._read([round - 1])

    def last(self, count: int) -> dict[int, PastRound]:
        """Those of the last `count` rounds that are read, oldest first."""
        numbers = range(max(self.round - count, 0), self.round)
        return {round: self.rounds[round] for round in numbers if round in self.rounds}

    def mark(self, round: PastRound, peer: str) -> Mark:
        column = self.columns.get(peer, len(round.marks))
        return Mark(round.marks[column]) if column < len(round.marks) else Mark.ABSENT

    def tokens(self) -> dict[int, int]:
        """The swarm's total at the start of each round, where the rounds that are read show it."""
        history = self.store.log.history
        totals = {0: 0, self.snapshot.round: self.snapshot.tokens}
        starts = {a.start: a.rollback.tokens for a in history.amendments if a.rollback}
        totals |= starts
        added = {
            n: sum(r.tokens.values()) // history.terms.fragments for n, r in self.rounds.items()
        }
        for round in (rounds := sorted(added)):
            if round in totals:
                totals.setdefault(round + 1, totals[round] + added[round])
        for round in reversed(rounds):
            if round + 1 in totals and round + 1 not in starts:
                totals.setdefault(round, totals[round + 1] - added[round])
        return totals
