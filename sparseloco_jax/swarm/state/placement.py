"""Between a peer's first host, which alone talks to the store, and all of its devices.

On several hosts these are collectives: every host calls them, in the same order.
"""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

from sparseloco_jax.hosts import is_first

_PIECE = 2**26


def host_device() -> Any:
    try:
        return jax.local_devices(backend="cpu")[0]
    except RuntimeError:  # JAX_PLATFORMS leaves the CPU out.
        return jax.local_devices()[0]


def _broadcast(data: np.ndarray) -> np.ndarray:
    """Bytes, as words: sums of integers are exact on every backend."""
    words = np.pad(data, (0, -len(data) % 4)).view(np.uint32)
    return np.asarray(multihost_utils.broadcast_one_to_all(words)).view(np.uint8)[: len(data)]


def shapes(tree: Any) -> Any:
    """What `place` needs to know of a tree. Unlike the tree, it survives donation."""

    def shape(x: Any) -> jax.ShapeDtypeStruct:
        x = x if hasattr(x, "dtype") else jnp.asarray(x)
        # An array that was never put on a device of its own must stay free to follow others.
        sharding = getattr(x, "sharding", None) if getattr(x, "committed", True) else None
        return jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding)

    return jax.tree.map(shape, tree)


def place(tree: Any, like: Any) -> Any:
    """The first host's arrays, laid out as `like` is. Other hosts pass None."""
    layouts, structure = jax.tree.flatten(like)

    def one(layout: jax.ShapeDtypeStruct, x: Any) -> jax.Array:
        x = np.zeros(layout.shape, layout.dtype) if x is None else x.reshape(layout.shape)
        # A copy, since the CPU backend would share this memory, and donation would then alter it.
        x = np.array(x, layout.dtype, order="C")
        if jax.process_count() > 1:
            data = x.reshape(-1).view(np.uint8)
            for start in range(0, len(data), _PIECE):
                data[start : start + _PIECE] = _broadcast(data[start : start + _PIECE])
        if layout.sharding is None:
            return jnp.asarray(x)
        return jax.make_array_from_callback(layout.shape, layout.sharding, x.__getitem__)

    leaves = [None] * len(layouts) if tree is None else jax.tree.leaves(tree)
    return jax.tree.unflatten(structure, map(one, layouts, leaves))


@functools.cache
def _slicer(sharding: NamedSharding) -> Any:
    return jax.jit(jax.lax.dynamic_slice_in_dim, static_argnums=(2, 3), out_shardings=sharding)


def fetch(tree: Any) -> Any:
    """A copy of the tree in the first host's memory; None on the others."""

    def one(x: Any) -> np.ndarray | None:
        if not isinstance(x, jax.Array) or x.is_fully_addressable or x.is_fully_replicated:
            return np.array(x) if is_first() else None
        assert isinstance(x.sharding, NamedSharding)
        whole = NamedSharding(x.sharding.mesh, P())
        # In slices along an axis that is not sharded, as a whole leaf may not fit on a device.
        shard = x.sharding.shard_shape(x.shape)
        axis = max(range(x.ndim), key=lambda n: (shard[n] == x.shape[n], x.shape[n]))
        length = x.shape[axis]
        size = min(length, math.ceil(length * _PIECE / max(x.nbytes, 1)))
        out = np.empty(x.shape, x.dtype)
        for start in (min(start, length - size) for start in range(0, length, size)):
            piece = np.asarray(_slicer(whole)(x, start, size, axis))
            out.swapaxes(0, axis)[start : start + size] = piece.swapaxes(0, axis)
        return out if is_first() else None

    fetched = jax.tree.map(one, tree)
    return fetched if is_first() else None


def _mix(words: Any, places: Any) -> Any:
    """The sum, modulo 2**32, of a hash of each word and its place. Sums have no order."""
    mixed = words ^ places * np.uint32(0x9E3779B1)
    for multiplier in (0x85EBCA6B, 0xC2B2AE35):
        mixed = (mixed ^ mixed >> 15) * np.uint32(multiplier)
    return mixed.sum(dtype=np.uint32)


@jax.jit
def _device_sums(leaves: list[jax.Array]) -> list[jax.Array]:
    def one(x: jax.Array) -> jax.Array:
        places = jnp.zeros(x.shape, jnp.uint32)
        for axis, length in enumerate(x.shape):
            places = places * np.uint32(length) + jax.lax.broadcasted_iota("uint32", x.shape, axis)
        return _mix(jax.lax.bitcast_convert_type(x, jnp.uint32), places)

    return list(map(one, leaves))


def _host_sum(x: np.ndarray, piece: int = 2**16) -> int:
    words, places = x.reshape(-1).view(np.uint32), np.arange(piece, dtype=np.uint32)
    pieces = ((start, words[start : start + piece]) for start in range(0, len(words), piece))
    return sum(int(_mix(w, places[: len(w)] + np.uint32(s % 2**32))) for s, w in pieces) % 2**32


def checksum(tree: Any) -> int:
    """Of float32 leaves, where they lie: the same on the host, and under any sharding."""
    leaves = jax.tree.leaves(tree)
    on_host = all(isinstance(leaf, np.ndarray) for leaf in leaves)
    total = 0
    for value in map(_host_sum, leaves) if on_host else _device_sums(leaves):
        total = (total * 1_000_003 + int(value)) % (2**61 - 1)
    return total
