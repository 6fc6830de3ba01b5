"""One search for every method: a setting at a time, until it is worse on both sides."""

import math
from collections.abc import Callable, Mapping

Point = dict[str, float]

_SIXTHS = (1, 1.5, 2.2, 3.3, 4.7, 6.8)
LADDERS: dict[str, tuple[float, ...]] = {
    "inner.learning_rate": tuple(float(f"{x}e{n}") for n in range(-7, 1) for x in _SIXTHS),
    "outer.learning_rate": tuple(float(f"{2 ** (n / 3):.2g}") for n in range(-24, 16)),
    "outer.stride": (0.5, 0.7, 1, 1.2, 1.5, 1.8, 2.2, 2.7, 3.3, 4, 5),
    "outer.momentum": (0, 0.3, 0.5, 0.7, 0.8, 0.9, 0.95, 0.98, 0.99),
    "compress.decay": (0, 0.3, 0.5, 0.65, 0.75, 0.85, 0.9, 0.95, 0.98, 0.99, 0.999, 1),
    "outer.step_ahead": (0, 0.2, 0.4, 0.6, 0.8, 1),
}
"""The values that a search steps through, in the order in which it takes the settings."""


def _beside(name: str, value: float, up: bool) -> float | None:
    if up:
        return next((rung for rung in LADDERS[name] if rung > value), None)
    return next((rung for rung in reversed(LADDERS[name]) if rung < value), None)


def tuned(start: Mapping[str, float], loss: Callable[[Point], float | None]) -> Point | None:
    """The best values found for the settings in `start`; None if a loss is not known yet."""
    best, searched_at = dict(start), dict[str, float]()
    if (least := loss(best)) is None:
        return None
    while stale := [n for n in best if n not in searched_at or searched_at[n] > least]:
        name = min(stale, key=lambda n: -searched_at.get(n, math.inf))
        for up in (False, True):
            while (rung := _beside(name, best[name], up)) is not None:
                if (found := loss(trial := best | {name: rung})) is None:
                    return None
                # Where all diverges there is nothing to compare, but a lower value is safer.
                if not (found < least or (found == least == math.inf and not up)):
                    break
                best, least = trial, found
        searched_at[name] = least
    return best
