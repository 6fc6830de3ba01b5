"""What peers report. A long run has millions of reports, so a bounded sample is read."""

import functools
import statistics
from collections.abc import Iterable, Mapping

from sparseloco_jax.swarm.protocol import records
from sparseloco_jax.swarm.store import reports
from sparseloco_jax.swarm.store.store import Store

Figures = dict[str, float]
VOICES = 3
"""Reports behind each point, which is their median. So one liar does not move it."""
_MOST_TRIED = 12
_RECENT = 3
"""Rounds whose reports may still be arriving."""


def thinned(rounds: Iterable[int], most: int) -> list[int]:
    """The first in each stretch, and the last. Stretches double, so a longer run keeps most."""
    rounds, stride = sorted(rounds), 1
    while len(kept := {round // stride: round for round in reversed(rounds)}) > most:
        stride *= 2
    return sorted({*kept.values(), *rounds[-1:]})


class Claims:
    def __init__(self, store: Store) -> None:
        self._store, self._parallel = store, store.clock.parallel
        self._open = -1
        self._validated: set[int] = set()
        self._reporters: dict[int, list[str]] = {}
        self._reports: dict[tuple[int, str], Figures | None] = {}

    def refresh(self, open_round: int) -> None:
        """Forgets who had reported on the newest rounds, as more may have since."""
        before, recent = self._open, range(max(self._open - _RECENT + 1, 0), open_round + 1)
        earlier = {round: self._reporters.pop(round, None) for round in recent}
        self._open = open_round
        now = self._parallel(self._reporters_of, recent[-_RECENT:])
        # This listing grows with the run, so it waits until something has been reported.
        if before != open_round or now != list(earlier.values()):
            self._validated = {n for n in reports.validated(self._store) if n <= open_round}

    def _reporters_of(self, round: int) -> list[str]:
        """In an order that changes with the round, so that no peer always speaks for it."""
        if round not in self._reporters:
            found = reports.reporters(self._store, round)
            self._reporters[round] = sorted(
                found, key=lambda p: records.sha256(f"{round}{p}".encode())
            )
        return self._reporters[round]

    def _report(self, round: int, peer: str) -> Figures | None:
        if round > self._open - _RECENT and peer not in self._reporters_of(round):
            return None
        if (round, peer) not in self._reports:
            self._reports[round, peer] = reports.read(self._store, round, peer)
        return self._reports[round, peer]

    def _point(self, round: int) -> Figures:
        heard: dict[str, Figures] = {}
        needed = "val_loss" if round in self._validated else "time"
        for peer in self._reporters_of(round)[:_MOST_TRIED]:
            if figures := self._report(round, peer):
                heard[peer] = figures
            if sum(needed in figures for figures in heard.values()) == VOICES:
                break
        # Of fewer voices, a liar's would be half the median or all of it. A sealer is trusted.
        table, point = self._store.log.members.table, dict[str, float]()
        sealers = sorted((p for p in heard if table[p].seals), key=lambda p: table[p].slot)
        for name in {name for figures in heard.values() for name in figures}:
            values = [figures[name] for figures in heard.values() if name in figures]
            if sealers and len(values) < VOICES:
                values = [heard[peer][name] for peer in sealers if name in heard[peer]][:1]
            point |= {name: statistics.median(values)} if values else {}
        return point

    def points(self, rounds: Iterable[int]) -> dict[int, Figures]:
        """The medians after each of these rounds; none where nobody reported."""
        rounds = sorted({round for round in rounds if 0 < round <= self._open})
        new = [round for round in rounds if round not in self._reporters]
        self._parallel(self._point, new)
        return {round: self._point(round) for round in rounds}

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
        found = self._parallel(functools.partial(self._latest, seen), seen)
        latest = {peer: last for peer, last in zip(seen, found, strict=True) if last}
        self._forget({(round, peer) for peer, (round, _) in latest.items()})
        return latest

    def _latest(self, seen: Mapping[str, int], peer: str) -> tuple[int, Figures] | None:
        for round in range(min(seen[peer] + 1, self._open), max(seen[peer] - 2, 0), -1):
            if figures := self._report(round, peer):
                return round, figures
        return None

    def _forget(self, but: set[tuple[int, str]]) -> None:
        """A page may be open for weeks, and would gather every peer's report on every round."""
        voices = {(n, p) for n, peers in self._reporters.items() for p in peers[:_MOST_TRIED]}
        for round in self._reporters:
            if round <= self._open - _RECENT:
                del self._reporters[round][_MOST_TRIED:]
        kept = but | voices
        self._reports = {key: f for key, f in self._reports.items() if key in kept or not f}
