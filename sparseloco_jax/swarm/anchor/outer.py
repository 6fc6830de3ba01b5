"""The outer step, to the same bits on every peer.

An optimizer that treats each weight on its own becomes exact formulas, which the devices run. Any
other, such as one that clips by a norm, runs on the host in NumPy, and so needs whole leaves.
"""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np
import optax

from sparseloco_jax.swarm.anchor import exact
from sparseloco_jax.swarm.anchor.cells import host_device
from sparseloco_jax.swarm.anchor.exact import Inexact, Symbol, Term

Arrays = list[list[np.ndarray]]
"""For each leaf, its parameters, and then its copies in the order of the state."""


def cleaned(x: Any) -> np.ndarray:
    """A host array with no -0 and nothing near a denormal, which some backends would flush."""
    x = np.asarray(x)
    return np.where(np.abs(x) >= exact.TINY, x, x.dtype.type(0)) if x.dtype.kind == "f" else x


def init(chain: optax.GradientTransformation, params: Any) -> Any:
    with jax.default_device(host_device()):
        return jax.tree.map(np.asarray, chain.init(params))


def step(chain: optax.GradientTransformation, params: Any, state: Any, average: Any) -> Any:
    """The next parameters and state. NumPy neither fuses nor flushes behind our back."""
    with jax.disable_jit(), jax.default_device(host_device()), np.errstate(all="ignore"):
        updates, state = chain.update(average, state, params)

        def move(old: np.ndarray, update: Any) -> np.ndarray:
            new = old + np.asarray(update, np.float32)
            return cleaned(np.where(np.isfinite(new), new, old))

        return jax.tree.map(move, params, updates), jax.tree.map(cleaned, state)


def probe(chain: optax.GradientTransformation, like: Any) -> list[float]:
    """Tells outer optimizers apart by what they do to a tree with one entry in each leaf."""
    tiny = jax.tree.map(lambda p: np.ones((1,) * len(p.shape), np.float32), like)
    params, state = tiny, init(chain, tiny)
    for size in (0.5, -0.25):
        params, state = step(chain, params, state, jax.tree.map(np.float32(size).__mul__, tiny))
    return [leaf.item() for leaf in jax.tree.leaves(params)]


class Outer:
    """For parameters of these shapes."""

    def __init__(self, chain: optax.GradientTransformation, params: Any, portable: bool) -> None:
        self._chain, state = chain, jax.eval_shape(chain.init, params)
        self._structures = jax.tree.structure(params), jax.tree.structure(state)
        paths = jax.tree.leaves_with_path(params)
        numbers = {(path, x.shape): n for n, (path, x) in enumerate(paths)}
        self.copies: list[list[int]] = [[] for _ in paths]
        """For each leaf, the positions of its copies among the state's leaves."""
        self.scalars: dict[int, jax.ShapeDtypeStruct] = {}
        """The rest of the state, such as counts, which every host holds."""
        self._narrow: dict[int, Any] = {}
        """The types of copies with fewer bits, which are held in float32 between steps."""
        for place, (path, x) in enumerate(jax.tree.leaves_with_path(state)):
            endings = ((path[n:], x.shape) for n in range(len(path) + 1))
            leaf = next((numbers[key] for key in endings if key in numbers), None)
            if leaf is not None and x.dtype.name in ("float32", "bfloat16", "float16"):
                self.copies[leaf].append(place)
                self._narrow |= {} if x.dtype == np.float32 else {place: x.dtype}
            else:
                self.scalars[place] = x
        self.inexact = ""
        """What the chain does that has no exact formula, if anything."""
        try:
            odd = (x.shape or x.dtype.kind not in "iuf" for x in self.scalars.values())
            if self._narrow or any(odd):
                raise Inexact("a state that is neither a scalar nor a float32 copy")
            self._update = exact.traced(chain.update, portable, params, state, params)
            first = exact.traced(chain.init, portable, params)(self._inputs(0))
            self.first_terms, self.first_scalars = self._state(first)
            self.step(self.first_scalars)
        except Inexact as error:
            self.inexact, self.first_terms = str(error), [[Term(0)] * len(c) for c in self.copies]
            self.first_scalars = [np.zeros(x.shape, x.dtype) for x in self.scalars.values()]

    def _inputs(self, position: int) -> list[Symbol]:
        return [Symbol(leaf, Term(position)) for leaf in range(len(self.copies))]

    def _state(self, results: Sequence[Any]) -> tuple[list[list[Term]], list[np.ndarray]]:
        if any(isinstance(results[place], Symbol) for place in self.scalars):
            raise Inexact("a scalar that depends on the parameters")
        terms = [[exact.term_of(results[p], n) for p in own] for n, own in enumerate(self.copies)]
        return terms, [np.asarray(results[p], like.dtype) for p, like in self.scalars.items()]

    def _flat(self, copies: Sequence[Sequence[Any]], scalars: Sequence[Any]) -> list[Any]:
        """The state's leaves."""
        state = dict(zip(self.scalars, scalars, strict=True))
        for places, own in zip(self.copies, copies, strict=True):
            state.update(zip(places, own, strict=True))
        return [state[place] for place in sorted(state)]

    def step(
        self, scalars: Sequence[np.ndarray], rate: float | None = None
    ) -> tuple[list[list[Term]], list[np.ndarray]]:
        """Each leaf's update and next copies, as terms of the average and its arrays."""
        means = self._inputs(0)
        if rate is not None:
            scaled = Term("mul", (Term(0), Term("number", (np.float32(rate),))))
            means = [Symbol(mean.leaf, scaled) for mean in means]
        counts = enumerate(map(len, self.copies))
        own = [[Symbol(leaf, Term(2 + n)) for n in range(count)] for leaf, count in counts]
        results = self._update([*means, *self._flat(own, scalars), *self._inputs(1)])
        copies, after = self._state(results[len(own) :])
        return [[exact.term_of(results[n], n), *copies[n]] for n in range(len(own))], after

    def split(self, params: Any, state: Any) -> tuple[Arrays, list[np.ndarray]]:
        flat, pairs = jax.tree.leaves(state), zip(jax.tree.leaves(params), self.copies, strict=True)
        for place in self._narrow:
            flat[place] = cleaned(np.asarray(flat[place], np.float32))
        arrays = [[np.asarray(x) for x in (leaf, *(flat[p] for p in own))] for leaf, own in pairs]
        return arrays, [np.asarray(flat[p], like.dtype) for p, like in self.scalars.items()]

    def start_on_host(self, arrays: Arrays) -> tuple[Arrays, list[np.ndarray]]:
        params = jax.tree.unflatten(self._structures[0], [own[0] for own in arrays])
        return self.split(params, init(self._chain, params))

    def step_on_host(
        self, means: Mapping[int, np.ndarray], arrays: Arrays, scalars: Sequence[np.ndarray]
    ) -> tuple[Arrays, list[np.ndarray]]:
        """`means` lacks the leaves that are empty."""
        leaves, (tree, states) = [own[0] for own in arrays], self._structures
        average = jax.tree.unflatten(tree, itertools.starmap(means.get, enumerate(leaves)))
        flat = self._flat([own[1:] for own in arrays], scalars)
        for place, dtype in self._narrow.items():
            flat[place] = flat[place].astype(dtype)
        state = jax.tree.unflatten(states, flat)
        return self.split(*step(self._chain, jax.tree.unflatten(tree, leaves), state, average))
