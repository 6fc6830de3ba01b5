"""One fragment of the anchor and of the outer state, in shards on a host's devices."""

import functools
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from sparseloco_jax.swarm.anchor import cells, exact, summing
from sparseloco_jax.swarm.anchor.cells import Cut, Group, Spread
from sparseloco_jax.swarm.anchor.exact import Term

SNAPSHOT_PART = 2**24
_RUN_BYTES = 2**20
Shards = dict[Any, jax.Array]
"""Of one array, by device."""


def _runs(x: np.ndarray) -> Iterator[np.ndarray]:
    """An array's bytes in order, without a copy of more than a little of it."""
    if x.flags.c_contiguous or x.nbytes <= _RUN_BYTES:
        yield np.ascontiguousarray(x).reshape(-1).view(np.uint8)
    else:
        for half in [x[0]] if len(x) == 1 else np.array_split(x, 2):
            yield from _runs(half)


def _copied(shards: Shards) -> Shards:
    return {device: jnp.copy(x) for device, x in shards.items()}


@functools.cache
def _starter(sharding: Any) -> Any:
    def start(params: jax.Array, terms: list[Term], zero: jax.Array) -> list[jax.Array]:
        params = exact.cleaned(params.astype(jnp.float32))
        return [params, *(exact.evaluate(term, [params], zero) for term in terms)]

    return jax.jit(start, out_shardings=sharding)


class CellArrays:
    """Only `start` and `params` involve other hosts, so the rest can run in any thread."""

    def __init__(
        self, spread: Spread, shapes: Any, cuts: Sequence[Cut], copies: Sequence[int]
    ) -> None:
        """`copies` is the number of arrays that the outer state has of each leaf."""
        leaves, self._structure = jax.tree.flatten(shapes)
        self.spread, self.cuts, self.shapes = spread, cuts, [x.shape for x in leaves]
        self.counts = [1 + n for n in copies]
        self._bytes = [4 * math.prod(cut.of(s)) for cut, s in zip(cuts, self.shapes, strict=True)]
        sizes = [size * count for size, count in zip(self._bytes, self.counts, strict=True)]
        self.groups = cells.groups(cuts, sizes, sum(sizes))
        self.limits = [
            [min(SNAPSHOT_PART, total - start) for start in range(0, total, SNAPSHOT_PART)]
            for total in (sum(sizes[leaf] for leaf in group.leaves) for group in self.groups)
        ]
        """For each group, the sizes of its parts of a snapshot."""
        self.arrays: list[list[Shards]] = []
        """For each leaf, its parameters and then the outer state's copies."""
        self.lent = False
        """Whether someone else holds the arrays, so that a step must not write into them."""

    def zeros(self, leaf: int) -> Shards:
        shape = self.spread.shard_shape(self.shapes[leaf], self.cuts[leaf])
        return {d: jnp.zeros(shape, jnp.float32, device=d) for d in self.spread.local}

    def clear(self) -> None:
        self.arrays, self.lent = [], False
        self.arrays = [[self.zeros(n) for _ in range(c)] for n, c in enumerate(self.counts)]

    def start(self, params: Iterable[Any], terms: Sequence[list[Term]]) -> None:
        for leaf, cut, own in zip(params, self.cuts, terms, strict=True):
            arrays = _starter(self.spread.sharding(cut))(leaf, own, np.int32(0))
            self.arrays.append(list(map(self.spread.shards, jax.block_until_ready(arrays))))

    def assign(self, arrays: Sequence[Sequence[np.ndarray]]) -> None:
        """From whole arrays on the host."""
        self.clear()
        for group in (g for g in self.groups if self.spread.holders(*g[:2])):
            for leaf in group.leaves:
                axis, count = self.cuts[leaf]
                for shards, x in zip(self.arrays[leaf], arrays[leaf], strict=True):
                    cell = np.split(x, count, axis)[group.number] if count > 1 else x
                    self.write(shards, leaf, group, np.array(cell, np.float32))

    def on_host(self) -> list[list[np.ndarray]]:
        """For leaves of one cell, which every device has whole."""
        return [[np.asarray(x[self.spread.local[0]]) for x in own] for own in self.arrays]

    def joined(self, leaf: int, shards: Shards) -> jax.Array:
        return self.spread.joined(shards, self.shapes[leaf], self.cuts[leaf])

    def params(self) -> Callable[[], Any]:
        """Gives them as they are now, for as long as they are lent or no step is taken."""
        now = [arrays[0] for arrays in self.arrays]
        return lambda: jax.tree.unflatten(
            self._structure, itertools.starmap(self.joined, enumerate(now))
        )

    def write(self, shards: Shards, leaf: int, group: Group, cell: Any) -> None:
        place = np.int32(self.spread.place(*group[:2]))
        for device in self.spread.holders(*group[:2]):
            own = jax.device_put(cell, device)
            shards[device] = summing.write_cell(shards[device], own, self.cuts[leaf].axis, place)
            shards[device].block_until_ready()

    def step(self, leaf: int, group: Group, format: Any, over: str, *arguments: Any) -> jax.Array:
        """`summing.step_cell`, on each device that holds the cell."""
        if self.lent:
            self.arrays = [[_copied(shards) for shards in arrays] for arrays in self.arrays]
            self.lent = False
        terms, addends = arguments
        place, arrays = np.int32(self.spread.place(*group[:2])), self.arrays[leaf]
        for device in self.spread.holders(*group[:2]):
            old = [shards[device] for shards in arrays]
            own = jax.device_put(addends, device) if isinstance(addends, jax.Array) else addends
            new, moved = summing.step_cell(
                format, over, self.cuts[leaf].axis, old, place, terms, np.int32(0), own
            )
            for shards, array in zip(arrays, new, strict=True):
                shards[device] = array
        return moved

    def _cell(self, shards: Shards, leaf: int, group: Group) -> np.ndarray:
        shard, (axis, _) = shards[self.spread.holders(*group[:2])[0]], self.cuts[leaf]
        shape, place = self.cuts[leaf].of(self.shapes[leaf]), self.spread.place(*group[:2])
        if isinstance(shard, jax.Array) and next(iter(shard.devices())).platform != "cpu":
            return np.asarray(summing.read_cell(shard, shape, axis, np.int32(place)))
        view = np.asarray(shard)
        return np.split(view, view.shape[axis] // shape[axis], axis)[place] if shape else view

    def runs(self, number: int) -> Iterator[tuple[int, np.ndarray]]:
        """A group's bytes, each run with the number of its part in the group."""
        group, done = self.groups[number], 0
        for leaf, shards in ((n, shards) for n in group.leaves for shards in self.arrays[n]):
            for run in _runs(self._cell(shards, leaf, group)):
                while len(run):
                    part, filled = divmod(done, SNAPSHOT_PART)
                    taken, run = run[: SNAPSHOT_PART - filled], run[SNAPSHOT_PART - filled :]
                    done += len(taken)
                    yield part, taken

    def fill(self, number: int, parts: Iterator[bytes]) -> None:
        """The inverse of `runs`."""
        group, rest = self.groups[number], np.zeros(0, np.uint8)
        for leaf, shards in ((n, shards) for n in group.leaves for shards in self.arrays[n]):
            cell = np.empty(self.cuts[leaf].of(self.shapes[leaf]), np.float32)
            empty = cell.reshape(-1).view(np.uint8)
            while len(empty):
                rest = rest if len(rest) else np.frombuffer(next(parts), np.uint8)
                size = min(len(rest), len(empty))
                empty[:size] = rest[:size]
                empty, rest = empty[size:], rest[size:]
            self.write(shards, leaf, group, cell)
