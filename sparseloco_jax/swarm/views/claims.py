"""What peers report. A long run has millions of reports, so a few of each round are read."""

import functools
import itertools
import statistics
from collections.abc import Iterable, Iterator, Mapping

from sparseloco_jax.swarm.protocol import records
from sparseloco_jax.swarm.store import reports
from sparseloco_jax.swarm.views.timeline import Timeline

Figures = dict[str, float]
VOICES = 3
"""Reports behind each point, which is their median. So one liar does not move it."""
SHOWN = "train_loss", "val_loss", "tokens", "time"
_MOST_TRIED = 12
_PROBED = 100
"""With no listing, the last rounds in which a held-out loss is looked for at once."""
_RECENT = 3
"""Rounds whose reports may still be arriving."""


def thinned(rounds: Iterable[int], most: int) -> list[int]:
    """The first in each stretch, and the last. Stretches double, so a longer run keeps most."""
    rounds, stride = sorted(rounds), 1
    while len(kept := {round // stride: round for round in reversed(rounds)}) > most:
        stride *= 2
    return sorted({*kept.values(), *rounds[-1:]})


class Claims:
    """The reports that tell a swarm's figures. Those of past rounds are read once."""

    def __init__(self, timeline: Timeline) -> None:
        self._timeline, self._store = timeline, timeline.store
        self._parallel = self._store.clock.parallel
        self._lists: bool = getattr(self._store.backend, "lists", True)
        self._open, self._looks = -1, 0
        self._validated: set[int] = set()
        self._probed: set[int] = set()
        self._points: dict[int, Figures] = {}
        self._reporters: dict[int, set[str]] = {}
        self._reports: dict[tuple[int, str], Figures | None] = {}
        self._asked: dict[str, int] = {}
        self._last: dict[str, tuple[int, Figures]] = {}
        self.refresh()

    def refresh(self) -> None:
        """Forgets what was missing in the newest rounds, as it may have come since."""
        before, self._open = self._open, self._timeline.round
        self._looks = self._looks + 1 if before == self._open else 0
        # With no listing each look costs a request for each peer, so the looks thin out.
        if not self._lists and self._looks & (self._looks - 1):
            return
        earlier, self._reporters = self._reporters, {}
        self._reports = {key: figures for key, figures in self._reports.items() if figures}
        for round in range(before - _RECENT + 1, before + 1):
            self._points.pop(round, None)
            self._probed.discard(round)
        if self._lists:
            recent = range(max(self._open - _RECENT + 1, 1), self._open + 1)
            now = self._parallel(self._reporters_of, recent)
            # This listing grows with the run, so it waits until something has been reported.
            if before != self._open or now != list(map(earlier.get, recent)):
                self._validated = {n for n in reports.validated(self._store) if n <= self._open}
        else:
            self._parallel(self._is_validated, range(self._open, self._open - _PROBED, -1))

    def _is_validated(self, round: int) -> bool:
        if not self._lists and round > 0 and round not in self._probed:
            if self._store.get(f"{reports.VALIDATED}/{round}", 0) is not None:
                self._validated.add(round)
            self._probed.add(round)
        return round in self._validated

    def _reporters_of(self, round: int) -> set[str]:
        if round not in self._reporters:
            self._reporters[round] = set(reports.reporters(self._store, round))
        return self._reporters[round]

    def _voices(self, round: int) -> Iterator[str]:
        """In an order that changes with the round, so that no peer always speaks for it.

        The contributors of the round before come first: they usually make a listing needless.
        """

        def shuffled(peers: Iterable[str]) -> list[str]:
            return sorted(peers, key=lambda peer: records.sha256(f"{round}{peer}".encode()))

        past, table = self._timeline.rounds.get(round - 1), self._store.log.members.table
        contributors = shuffled(past.used if past else ())
        yield from contributors[:VOICES]
        if self._lists:
            others = shuffled(self._reporters_of(round))
        else:
            sealers = (peer for peer in table if table[peer].seals)
            others = [*shuffled(sealers)[:VOICES], *(contributors or shuffled(table))]
        yield from (peer for peer in dict.fromkeys(others) if peer not in contributors[:VOICES])

    def _report(self, round: int, peer: str) -> Figures | None:
        if round in self._reporters and peer not in self._reporters[round]:
            return None
        if (round, peer) not in self._reports:
            self._reports[round, peer] = reports.read(self._store, round, peer)
        return self._reports[round, peer]

    def _point(self, round: int) -> Figures:
        if round in self._points:
            return self._points[round]
        heard: dict[str, Figures] = {}
        needed = "val_loss" if self._is_validated(round) else "time"
        for peer in itertools.islice(self._voices(round), _MOST_TRIED):
            if figures := self._report(round, peer):
                heard[peer] = figures
            if sum(needed in figures for figures in heard.values()) == VOICES:
                break
        # Of fewer voices, a liar's would be half the median or all of it. A sealer is trusted.
        table, point = self._store.log.members.table, dict[str, float]()
        sealers = sorted((p for p in heard if table[p].seals), key=lambda p: table[p].slot)
        for name in SHOWN:
            values = [figures[name] for figures in heard.values() if name in figures]
            if sealers and len(values) < VOICES:
                values = [heard[peer][name] for peer in sealers if name in heard[peer]][:1]
            point |= {name: statistics.median(values)} if values else {}
        return self._points.setdefault(round, point)

    def points(self, rounds: Iterable[int]) -> dict[int, Figures]:
        """The medians after each of these rounds; none where nobody reported."""
        rounds = sorted({round for round in rounds if 0 < round <= self._open})
        self._parallel(self._point, [round for round in rounds if round not in self._points])
        return {round: self._points[round] for round in rounds}

    def validated(self, most: int, since: int = 0) -> list[int]:
        return thinned((round for round in self._validated if round >= since), most)

    def newest(self, name: str, since: int = 0) -> tuple[int, float] | None:
        """The last value of a figure, and its round."""
        rounds = sorted({*range(self._open - _RECENT + 1, self._open + 1), *self._validated})
        for round in reversed(rounds[-2 * _RECENT :]):
            if round > since and name in (point := self._point(round)):
                return round, point[name]
        return None

    def latest(self, seen: Mapping[str, int]) -> dict[str, tuple[int, Figures]]:
        """Each peer's last report, given the last round in which it took part."""
        # One that has been gone for a while will not report again, so it is not looked for again.
        asked = [
            p for p in seen if seen[p] >= self._open - _RECENT or self._asked.get(p) != seen[p]
        ]
        found = self._parallel(functools.partial(self._latest, seen), asked)
        self._last |= {peer: last for peer, last in zip(asked, found, strict=True) if last}
        self._asked = dict(seen)
        self.forget()
        return self._last

    def _latest(self, seen: Mapping[str, int], peer: str) -> tuple[int, Figures] | None:
        for round in range(min(seen[peer] + 1, self._open), max(seen[peer] - 2, 0), -1):
            if figures := self._report(round, peer):
                return round, figures
        return None

    def forget(self) -> None:
        """A page may be open for weeks, and would gather every peer's report on every round."""
        oldest = self._open - _RECENT
        self._reporters = {n: peers for n, peers in self._reporters.items() if n > oldest}
        self._reports = {k: f for k, f in self._reports.items() if k[0] > oldest - 2}
