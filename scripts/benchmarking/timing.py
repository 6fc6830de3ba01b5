"""Timing on a machine that does other work too, and the rows that results are printed as."""

import statistics
import time
from collections.abc import Callable, Mapping
from typing import NamedTuple, TypeVar

import jax

Name = TypeVar("Name")


class Row(NamedTuple):
    what: str
    result: str
    method: str


def medians(
    contenders: Mapping[Name, Callable[[], object]],
    turns: int,
    calls: int = 1,
    clock: Callable[[], float] = time.perf_counter,
) -> dict[Name, float]:
    """Each contender's seconds per call. They take turns, so a slow spell hits all alike.

    The first turn compiles and is not counted. Several `calls` a turn hide the launch latency.
    """
    seconds: dict[Name, list[float]] = {name: [] for name in contenders}
    for _ in range(1 + turns):
        for name, contender in contenders.items():
            start = clock()
            for _ in range(calls):
                result = contender()
            jax.block_until_ready(result)
            seconds[name].append((clock() - start) / calls)
    return {name: statistics.median(times[1:]) for name, times in seconds.items()}
