"""A model cut into fragments, which are synced in turn.

Each leaf is cut along one axis into strips of whole 64×64 tiles, and the strips are dealt out to
the fragments in turn. So every fragment draws on every shard, and fragments mostly have equal
shapes and can share one program. Stored runs and swarms depend on this rule.

The idea is from "Streaming DiLoCo with overlapping communication" (Douillard and others, 2025).
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import PartitionSpec as P

from sparseloco_jax.compress.varying import varying_like

_SIDE = 64


def last_step(number: Any, count: int, sync_every: int) -> Any:
    """The step of a cycle, from 1, after which a fragment is synced: ⌈(number + 1)·H/P⌉."""
    return ((number + 1) * sync_every + count - 1) // count


class _Slicing(NamedTuple):
    """Along `axis`, a fragment gets `turns` strips of `strip` entries, and then a leftover."""

    axis: int
    strip: int
    turns: int
    leftovers: np.ndarray
    """[fragments, 2]: where each one's leftover starts, and its length, which may be 0."""


def _cut(shape: tuple[int, ...], loads: list[int]) -> _Slicing:
    """Adds to `loads`, the entries of each fragment so far."""
    count, last = len(loads), len(shape) - 1
    strips = {last: _SIDE}
    if last:
        strips = {0: _SIDE // math.gcd(_SIDE, math.prod(shape[1:-1])), **strips}
    even = [axis for axis, strip in strips.items() if shape[axis] % (strip * count) == 0]
    axis = even[0] if even else max(strips, key=lambda axis: shape[axis] // strips[axis])
    strip, length = strips[axis], shape[axis]
    turns, leftovers = length // (strip * count), np.zeros((count, 2), np.int32)
    lightest = sorted(range(count), key=loads.__getitem__)
    for number, start in zip(lightest, range(turns * count * strip, length, strip), strict=False):
        leftovers[number] = start, min(strip, length - start)
        loads[number] += min(strip, length - start) * math.prod(shape) // length
    return _Slicing(axis, strip, turns, leftovers)


class Fragments:
    """The fragments of a tree of parameters. They follow from its shapes alone."""

    def __init__(self, params: Any, count: int) -> None:
        self.count, loads = count, [0] * count
        leaves = jax.tree.leaves_with_path(params) if count > 1 else []
        self.cuts = {(path, jnp.shape(x)): _cut(jnp.shape(x) or (1,), loads) for path, x in leaves}
        shapes = [[cut.leftovers[n, 1] for cut in self.cuts.values()] for n in range(count)]
        self._alike = [shapes.index(shape) for shape in shapes]

    def __getitem__(self, number: int) -> "Fragment":
        return Fragment(self, self._alike[number], number)

    def switch(self, number: Any, function: Callable[..., Any], *operands: Any) -> Any:
        """`function(fragment, *operands)`. Fragments of equal shapes share one traced branch."""
        if not isinstance(number, jax.core.Tracer):
            return function(self[int(number)], *operands)
        kinds = sorted(set(self._alike))
        branches = [lambda *xs, k=k: function(Fragment(self, k, number), *xs) for k in kinds]
        branch = jnp.array([kinds.index(kind) for kind in self._alike])[number]
        return lax.switch(branch, branches, *operands) if len(kinds) > 1 else branches[0](*operands)


class Fragment(NamedTuple):
    """A view of the parameters, and of any optimizer's state that holds copies of them."""

    of: Fragments
    like: int
    """A fragment with the same shapes."""
    number: Any
    """It may be traced."""

    def _find(self, path: Any, leaf: Any) -> _Slicing | None:
        if not jnp.issubdtype(jnp.result_type(leaf), jnp.inexact):
            return None
        endings = ((path[n:], jnp.shape(leaf)) for n in range(len(path) + 1))
        return next((self.of.cuts[key] for key in endings if key in self.of.cuts), None)

    def _dealt(self, x: jax.Array, cut: _Slicing, hands: int) -> jax.Array:
        """The strips that go round evenly, with axes for turn, fragment and place in a strip."""
        axis, strip, turns, _ = cut
        shape = *x.shape[:axis], turns, hands, strip, *x.shape[axis + 1 :]
        return lax.slice_in_dim(x, 0, turns * hands * strip, axis=axis).reshape(shape)

    def _leftover(self, cut: _Slicing) -> tuple[jax.Array, int]:
        return jnp.asarray(cut.leftovers)[self.number, 0], int(cut.leftovers[self.like, 1])

    def take(self, tree: Any) -> Any:
        """The tree with this fragment of each parameter. Other leaves, such as counts, stay."""

        def piece(path: Any, leaf: Any) -> Any:
            if (cut := self._find(path, leaf)) is None:
                return leaf
            x, axis = _whole_along(jnp.atleast_1d(leaf), cut.axis), cut.axis
            strips = lax.dynamic_slice_in_dim(
                self._dealt(x, cut, self.of.count), self.number, 1, axis + 1
            ).reshape(*x.shape[:axis], cut.turns * cut.strip, *x.shape[axis + 1 :])
            leftover = lax.dynamic_slice_in_dim(x, *self._leftover(cut), axis)
            return jnp.concatenate([strips, leftover], axis)

        return jax.tree.map_with_path(piece, tree) if self.of.count > 1 else tree

    def put(self, tree: Any, pieces: Any) -> Any:
        """The inverse of `take`. Counts advance with the last fragment, so once for each."""

        def whole(path: Any, leaf: Any, piece: Any) -> Any:
            if (cut := self._find(path, leaf)) is None:
                return jnp.where(self.number == self.of.count - 1, piece, leaf)
            x, axis = _whole_along(jnp.atleast_1d(leaf), cut.axis), cut.axis
            x, piece = varying_like((x, piece.astype(x.dtype)), x, piece)
            if cut.turns:
                strips = lax.dynamic_update_slice_in_dim(
                    self._dealt(x, cut, self.of.count),
                    self._dealt(piece, cut, 1),
                    self.number,
                    axis + 1,
                ).reshape(*x.shape[:axis], -1, *x.shape[axis + 1 :])
                x = lax.dynamic_update_slice_in_dim(x, strips, 0, axis)
            leftover = lax.slice_in_dim(piece, cut.turns * cut.strip, None, axis=axis)
            x = lax.dynamic_update_slice_in_dim(x, leftover, self._leftover(cut)[0], axis)
            spec = jax.typeof(leaf).sharding.spec
            return (jax.reshard(x, spec) if any(spec) else x).reshape(jnp.shape(leaf))

        return jax.tree.map_with_path(whole, tree, pieces) if self.of.count > 1 else pieces

    def write(self, params: Any, pieces: Any) -> None:
        """`put`, in place, for one of several fragments in NumPy arrays."""

        def one(path: Any, leaf: np.ndarray, piece: np.ndarray) -> None:
            axis, strip, turns, leftovers = self.of.cuts[path, leaf.shape]
            dealt = np.arange(turns * self.of.count * strip).reshape(turns, self.of.count, strip)
            start, length = leftovers[self.number]
            places = np.append(dealt[:, self.number], np.arange(start, start + length))
            np.atleast_1d(leaf)[(slice(None),) * axis + (places,)] = piece

        jax.tree.map_with_path(one, params, pieces)


def _whole_along(x: jax.Array, axis: int) -> jax.Array:
    """On a mesh with explicit axes, only an axis that is not sharded can be sliced."""
    spec = list(jax.typeof(x).sharding.spec)
    if len(spec) <= axis or spec[axis] is None:
        return x
    return jax.reshard(x, P(*spec[:axis], None, *spec[axis + 1 :]))


WHOLE = Fragments(None, 1)[0]
