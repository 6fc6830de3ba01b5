"""A swarm's rounds, as its manifests tell them. Each is read once, the newest first."""

import contextlib
import enum
import itertools
import math
import statistics
import sys
from collections.abc import Iterator
from typing import NamedTuple

from sparseloco_jax.swarm.protocol import records
from sparseloco_jax.swarm.protocol.records import Contribution, Invalid, Manifest, Signed
from sparseloco_jax.swarm.protocol.verdicts import Listing
from sparseloco_jax.swarm.store import evidence, frontier, snapshots
from sparseloco_jax.swarm.store.charter import Charter

_BATCH = 128
_MOST_EXCLUSIONS = 256
"""Kept of a round. Anyone who can write to the store can cause more."""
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


_HARMLESS = {"late": Mark.LATE, "over the cap: another peer's turn": Mark.NOT_ITS_TURN}


class Round(NamedTuple):
    """What is kept of a manifest."""

    hash: str
    previous: str
    marks: bytes
    """By `Chronicle.columns`. Those beyond its end were absent."""
    tokens: dict[str, int]
    """Of each contributor, by its own account."""
    used: frozenset[str]
    scores: dict[str, float]
    """A peer that cheated has the lowest."""
    exclusions: tuple[tuple[str | None, str], ...]
    """All but those of peers whose turn it was not."""
    seconds: float
    """What the contributors say that a round takes."""


class Chronicle:
    def __init__(self, charter: Charter) -> None:
        self.charter, self._store = charter, charter.store
        self.snapshot = next((s.position for s in snapshots.trusted(charter)), charter.genesis)
        found = frontier.open_round(charter, self.snapshot.round)
        self.round: int = found.round
        """The open one."""
        self.listing: Listing = found.listing
        self.rounds: dict[int, Round] = {}
        self.unreadable: set[int] = set()
        self.columns: dict[str, int] = {}
        self.last_turn: dict[str, Contribution] = {}
        self.last_delivery = {peer: turn.round for peer, turn in self.snapshot.turns.items()}
        self.read_back(self.round - self.snapshot.round)

    def refresh(self) -> None:
        """Moves on to the open round. Unless the swarm has, it takes a few listings."""
        charter, before = self.charter, self.round
        charter.refresh()
        charter.amendments.refresh()
        found = evidence.attempts(charter, self.round)
        while found.manifests or charter.history.skips(found.round):
            found = evidence.attempts(charter, found.round + 1)
        if self._store.keys(records.round_folder(found.round + 1)):  # It may have been damaged.
            found = frontier.open_round(charter, found.round)
        self.round, self.listing = found.round, found.listing
        self.read_back(self.round - before)

    def _unread(self) -> Iterator[int]:
        history = self.charter.history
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
        def first_attempt(round: int) -> bytes:
            return self._store.get(records.manifest_key(round, 0), records.LARGEST) or b""

        for start in range(0, len(rounds), _BATCH):
            batch = rounds[start : start + _BATCH]
            for round, data in zip(
                batch, self._store.clock.parallel(first_attempt, batch), strict=True
            ):
                if found := self._applied(round, data):
                    self._note(*found)
                else:
                    self.unreadable.add(round)

    def _applied(self, round: int, first_attempt: bytes) -> tuple[Manifest, str] | None:
        """The next manifest names this one by its hash, which spares checking its signatures."""
        wanted = self.rounds[round + 1].previous if round + 1 in self.rounds else None
        with contextlib.suppress(Invalid):
            body = records.parse(first_attempt, Signed).body
            if wanted and records.sha256(memoryview(body)) == wanted:
                return records.parse(body, Manifest), wanted
        manifests = evidence.attempts(self.charter, round).manifests
        named = [(m, m.hash) for m in manifests if wanted in (None, m.hash)]
        return named[-1] if named else None

    def _note(self, manifest: Manifest, hash: str) -> None:
        round, table = manifest.round, self.charter.members.table
        if len(self.columns) < len(table):
            self.columns |= zip(table.keys() - self.columns, itertools.count(len(self.columns)))
        marks, exclusions = bytearray(len(self.columns)), []
        tokens, scores, rules = {}, {}, self.charter.rules(round)
        most = 2**32 if rules.round_tokens is None else rules.round_tokens
        for contribution in manifest.contributions:
            peer = sys.intern(contribution.offer.peer)
            tokens[peer] = min(contribution.offer.tokens, most)
            if isinstance(contribution.score, float):
                scores[peer] = contribution.score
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
                if cheats and scores:
                    scores[who] = -math.inf
        for peer, column in self.columns.items():
            if marks[column] > Mark.LATE and self.last_delivery.get(peer, -1) < round:
                self.last_delivery[peer] = round
        offers = [c.offer for c in manifest.contributions]
        seconds = statistics.median(o.training_ms + o.exchange_ms for o in offers) / 1000
        used = frozenset(sys.intern(c.offer.peer) for c in manifest.contributions if c.weight)
        kept = tuple(exclusions[:_MOST_EXCLUSIONS])
        self.rounds[round] = Round(
            hash, manifest.previous, bytes(marks), tokens, used, scores, kept, seconds
        )
        # Without its payloads, an attempt that peers passed over may have looked valid.
        if round - 1 in self.rounds and self.rounds[round - 1].hash != manifest.previous:
            del self.rounds[round - 1]
            self._read([round - 1])

    def last(self, count: int) -> dict[int, Round]:
        """Those of the last `count` rounds that are read, oldest first."""
        numbers = range(max(self.round - count, 0), self.round)
        return {round: self.rounds[round] for round in numbers if round in self.rounds}

    def mark(self, round: Round, peer: str) -> Mark:
        column = self.columns.get(peer, len(round.marks))
        return Mark(round.marks[column]) if column < len(round.marks) else Mark.ABSENT

    def tokens(self) -> dict[int, int]:
        """The swarm's total at the start of each round, where the rounds that are read show it."""
        history = self.charter.history
        totals = {0: 0, self.snapshot.round: self.snapshot.tokens}
        starts = {a.start: a.rollback.tokens for a in history.amendments if a.rollback}
        totals |= starts
        added = {n: sum(r.tokens.values()) // history.fragments for n, r in self.rounds.items()}
        for round in (rounds := sorted(added)):
            if round in totals:
                totals.setdefault(round + 1, totals[round] + added[round])
        for round in reversed(rounds):
            if round + 1 in totals and round + 1 not in starts:
                totals.setdefault(round, totals[round + 1] - added[round])
        return totals
