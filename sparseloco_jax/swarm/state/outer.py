"""An outer optimizer whose state is scalars and copies of the parameters, as exact formulas."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
import optax

from sparseloco_jax.swarm.state import exact
from sparseloco_jax.swarm.state.exact import Array, Inexact, Term


class Outer:
    """For parameters of these shapes. Raises `Inexact` for any other kind of optimizer.

    A leaf's arrays are its parameters, and then its copies in the order of the state.
    """

    def __init__(self, chain: optax.GradientTransformation, params: Any) -> None:
        state = jax.eval_shape(chain.init, params)
        paths = jax.tree.leaves_with_path(params)
        numbers = {(path, x.shape): n for n, (path, x) in enumerate(paths)}
        self.copies: list[list[int]] = [[] for _ in paths]
        """For each leaf, the positions of its copies among the state's leaves."""
        self.scalars: dict[int, jax.ShapeDtypeStruct] = {}
        for place, (path, x) in enumerate(jax.tree.leaves_with_path(state)):
            endings = ((path[n:], x.shape) for n in range(len(path) + 1))
            leaf = next((numbers[key] for key in endings if key in numbers), None)
            if leaf is not None and x.dtype == np.float32:
                self.copies[leaf].append(place)
            elif x.shape == () and x.dtype.kind in "iuf":
                self.scalars[place] = x
            else:
                raise Inexact("a state that is neither a scalar nor a float32 copy")
        self._init = exact.traced(chain.init, params)
        self._update = exact.traced(chain.update, params, state, params)
        self.step(self.start()[1])

    def _inputs(self, position: int) -> list[Array]:
        return [Array(leaf, Term(position)) for leaf in range(len(self.copies))]

    def _state(self, results: Sequence[Any]) -> tuple[list[list[Term]], list[np.ndarray]]:
        if any(isinstance(results[place], Array) for place in self.scalars):
            raise Inexact("a scalar that depends on the parameters")
        terms = [[exact.term_of(results[p], n) for p in own] for n, own in enumerate(self.copies)]
        return terms, [np.asarray(results[p], like.dtype) for p, like in self.scalars.items()]

    def start(self) -> tuple[list[list[Term]], list[np.ndarray]]:
        """Each leaf's first copies, as terms of its parameters; and the first scalars."""
        return self._state(self._init(self._inputs(0)))

    def step(self, scalars: Sequence[np.ndarray]) -> tuple[list[list[Term]], list[np.ndarray]]:
        """Each leaf's update and next copies, as terms of the average and its arrays."""
        state: dict[int, Any] = dict(zip(self.scalars, scalars, strict=True))
        for leaf, places in enumerate(self.copies):
            state |= {place: Array(leaf, Term(2 + n)) for n, place in enumerate(places)}
        flat = [*self._inputs(0), *(state[place] for place in sorted(state)), *self._inputs(1)]
        results, count = self._update(flat), len(self.copies)
        copies, after = self._state(results[count:])
        return [[exact.term_of(results[n], n), *copies[n]] for n in range(count)], after
