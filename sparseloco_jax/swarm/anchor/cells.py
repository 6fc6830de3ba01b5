"""Leaves cut into equal cells of whole tiles. A cell is what one device holds and one host moves.

The cuts follow from the shapes alone, never from a peer's devices. Stored swarms depend on them.
"""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from sparseloco_jax.compress import tiling
from sparseloco_jax.compress.payload import Format, is_compressed

SHARDED_FROM = 2**24
"""Weights. A smaller model has one cell for each leaf, which makes a round much cheaper."""
FEWEST, MOST = 8, 64
"""Cells of a leaf that can be cut freely."""
CELL_ENTRIES = 2**26
"""Of all leaves together, between those bounds."""
SMALL = 2**16
"""A leaf with fewer entries is one cell."""
_DENSE_CHUNK = 4096


class Cut(NamedTuple):
    axis: int
    cells: int

    def of(self, shape: tuple[int, ...], ways: int | None = None) -> tuple[int, ...]:
        """The shape of a cell, or of one of fewer `ways`."""
        return tuple(
            n // (ways or self.cells) if i == self.axis else n for i, n in enumerate(shape)
        )


class Group(NamedTuple):
    """Cell `number` of some leaves that have `cells` cells each. These lie on the same devices."""

    cells: int
    number: int
    leaves: tuple[int, ...]


def format_of(leaf: Any) -> Format:
    """A dense leaf travels as a payload that keeps every entry."""
    if is_compressed(leaf):
        return leaf.format
    code, bits = ("bfloat16", 16) if np.dtype(leaf.dtype).name == "bfloat16" else ("float32", 32)
    return Format(tuple(leaf.shape), _DENSE_CHUNK, _DENSE_CHUNK, "dense", code=code, bits=bits)


def cell_format(format: Format, cut: Cut) -> Format:
    return dataclasses.replace(format, shape=cut.of(format.shape))


def most_cells(weights: int) -> int:
    return min(max(1 << (max(weights - 1, 0) // CELL_ENTRIES).bit_length(), FEWEST), MOST)


def cut_of(format: Format, most: int) -> Cut:
    """Into as many cells as a power of two allows, along the first axis that gives them."""
    shape, cells = format.shape, most
    while cells > 1 and math.prod(shape) >= SMALL:
        for axis in range(len(shape)):
            if tiling.cuts_on_tiles(shape, axis, cells, format.chunk_size):
                return Cut(axis, cells)
        cells //= 2
    return Cut(0, 1)


def groups(cuts: Sequence[Cut], sizes: Sequence[int], largest: int) -> list[Group]:
    """Every cell once. `sizes` are those of a cell of each leaf, and bound a group's leaves."""
    found = []
    for cells in sorted({cut.cells for cut in cuts}):
        bundles: list[list[int]] = []
        total = largest
        for leaf in (n for n, cut in enumerate(cuts) if cut.cells == cells and sizes[n]):
            if (total := total + sizes[leaf]) > largest:
                bundles.append([])
                total = sizes[leaf]
            bundles[-1].append(leaf)
        found += [Group(cells, n, tuple(bundle)) for bundle in bundles for n in range(cells)]
    return found


def host_device() -> Any:
    try:
        return jax.local_devices(backend="cpu")[0]
    except RuntimeError:  # JAX_PLATFORMS leaves the CPU out.
        return jax.local_devices()[0]


class Spread:
    """A leaf is shared out among as many devices as divide its cells. The others hold copies."""

    def __init__(self, devices: Sequence[Any], host: int, *, sends: bool = True) -> None:
        """A lone device may be None: JAX's default. Without `sends`, this host is only a copy."""
        self.devices, self._sends = list(devices), sends
        self.local = [d for d in self.devices if d is None or d.process_index == host]
        self.mesh: Mesh | None = None
        if (count := len(self.devices)) > 1:
            halvings = (count & -count).bit_length() - 1
            names = (*(f"cut{n}" for n in range(halvings)), "copy")
            self.mesh = Mesh(np.array(self.devices).reshape(*[2] * halvings, -1), names)

    @classmethod
    def of(cls, like: Any, *, sends: bool = True) -> "Spread":
        """Over the devices of these parameters, in their order.

        `sends` matters only if every host has its own whole copy of them.
        """
        shardings = [x.sharding for x in jax.tree.leaves(like) if x.sharding is not None]
        devices: Sequence[Any] = [None]
        if shardings:
            widest = max(shardings, key=lambda sharding: len(sharding.device_set))
            named = isinstance(widest, NamedSharding)
            devices = list(widest.mesh.devices.flat if named else widest.device_set)
            sends = sends or not widest.is_fully_addressable
        return cls(devices, jax.process_index(), sends=sends)

    def ways(self, cells: int) -> int:
        return math.gcd(cells, len(self.devices))

    def _holders(self, cells: int, number: int) -> list[Any]:
        copies, shard = len(self.devices) // self.ways(cells), number * self.ways(cells) // cells
        return self.devices[shard * copies : (shard + 1) * copies]

    def holders(self, cells: int, number: int) -> list[Any]:
        """This host's devices that hold a cell."""
        return [device for device in self._holders(cells, number) if device in self.local]

    def place(self, cells: int, number: int) -> int:
        """A cell's position in its devices' shard."""
        return number % (cells // self.ways(cells))

    def sends(self, cells: int, number: int) -> bool:
        """Whether this is the one host that uploads a cell."""
        return self._sends and self._holders(cells, number)[0] in self.local

    def sharding(self, cut: Cut) -> Any:
        if self.mesh is None:
            return self.devices[0] and jax.sharding.SingleDeviceSharding(self.devices[0])
        names = self.mesh.axis_names[: self.ways(cut.cells).bit_length() - 1]
        return NamedSharding(self.mesh, P(*[None] * cut.axis, names) if names else P())

    def shard_shape(self, shape: tuple[int, ...], cut: Cut) -> tuple[int, ...]:
        return cut.of(shape, self.ways(cut.cells))

    def joined(self, shards: dict[Any, jax.Array], shape: tuple[int, ...], cut: Cut) -> jax.Array:
        """The array that these shards make up, with the other hosts'. Nothing is copied."""
        if self.mesh is None:
            return shards[self.devices[0]]
        arrays = [shards[device] for device in self.local]
        return jax.make_array_from_single_device_arrays(shape, self.sharding(cut), arrays)

    def shards(self, array: jax.Array) -> dict[Any, jax.Array]:
        """The inverse of `joined`."""
        if self.mesh is None:
            return {self.devices[0]: array}
        return {shard.device: shard.data for shard in array.addressable_shards}

    def admitted(self, x: Any) -> Any:
        """An array as a program on these devices can take it: with axes that XLA is free to cut."""
        sharding = getattr(x, "sharding", None)
        if not isinstance(sharding, NamedSharding) or not sharding.mesh.explicit_axes:
            return x
        free = Mesh(sharding.mesh.devices, sharding.mesh.axis_names)
        return jax.device_put(x, NamedSharding(free, sharding.spec))
