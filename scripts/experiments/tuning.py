"""One search for learning rates, with one budget, for every method."""

import itertools
import math
from collections.abc import Callable

from sparseloco_jax.training.methods import Rates

TRIALS = 6
"""Every tuned row gets this many runs, no more and no fewer."""
_FIRST_STEPS = {"inner": 2.0, "outer": 1 / 1.5}


def tuned(start: Rates, loss: Callable[[Rates], float | None]) -> Rates | None:
    """The best of `TRIALS` pairs of rates; None if the loss of one is not known yet.

    It multiplies each rate in turn by a step. A step that helps is taken again, and one that does
    not is reversed. Once both ways are known to be worse, the step shrinks to its square root.
    """
    steps = {name: step for name, step in _FIRST_STEPS.items() if getattr(start, name) is not None}
    turns, failures = itertools.cycle(steps), dict.fromkeys(steps, 0)
    if (first := loss(start)) is None:
        return None
    best, tried = start, {start: first}
    while len(tried) < TRIALS:
        name = next(turns)
        trial = best._replace(**{name: float(f"{getattr(best, name) * steps[name]:.3g}")})
        if (found := tried[trial] if trial in tried else loss(trial)) is None:
            return None
        tried[trial] = found
        if found == tried[best] == math.inf:  # Nothing to compare, but lower rates are safer.
            best, steps[name] = min(best, trial), min(steps[name], 1 / steps[name])
        elif found < tried[best]:
            best, failures[name] = trial, 1  # The way back is known to be worse.
        elif failures[name]:
            steps[name], failures[name] = steps[name] ** 0.5, 0
        else:
            steps[name], failures[name] = 1 / steps[name], 1
    return best
