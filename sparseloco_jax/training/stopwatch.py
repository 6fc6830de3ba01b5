"""How long the devices spend in each of a round's programs, while the host does other work."""

import time
from collections import defaultdict
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import jax


def _ready_at(arrays: Any) -> float:
    jax.block_until_ready(arrays)
    return time.perf_counter()


class Stopwatch:
    """Waits for each program's results on a thread of its own. Programs run in their order."""

    def __init__(self) -> None:
        self._start, self._waiter = time.perf_counter(), ThreadPoolExecutor(1)
        self._laps: list[tuple[str, Future[float]]] = []

    def lap(self, name: str, arrays: Any) -> None:
        self._laps.append((name, self._waiter.submit(_ready_at, arrays)))

    def stop(self) -> dict[str, float]:
        """The seconds from the end of each lap before, summed by name."""
        seconds, before = defaultdict[str, float](float), self._start
        self._waiter.shutdown()
        for name, lap in self._laps:
            seconds[name] += lap.result() - before
            before = lap.result()
        return seconds
