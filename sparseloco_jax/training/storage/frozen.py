"""Frozen weights, stored once, in files that are named by their SHA-256.

A file holds a box of one array: little-endian float32, or bfloat16 where that loses nothing. One
more file, the index, is JSON: for each array its `shape`, and its `boxes`, each as the first index
along every axis, the sizes, and the hash. So the index's hash, `Config.frozen_hash`, vouches for
every weight. Runs and swarms hold the same files. Each host moves only those of its own shards.
"""

import hashlib
import json
import math
import re
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

from sparseloco_jax import hosts
from sparseloco_jax.atomic import write_atomically
from sparseloco_jax.errors import RunFailed, UserError
from sparseloco_jax.training.config import Config
from sparseloco_jax.training.storage import arrays, folder, place
from sparseloco_jax.training.storage.damage import first_line

Get = Callable[[str], bytes]
"""From a hash to the bytes that have it. It refuses any others."""
Put = Callable[[str, bytes], object]
BOX_ENTRIES = 2**24
_TRANSFERS = 4


def sha256(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


class _Box(NamedTuple):
    start: Sequence[int]
    shape: Sequence[int]

    @classmethod
    def of(cls, index: Any, whole: Sequence[int]) -> "_Box":
        spans = [range(size)[span] for span, size in zip(index, whole, strict=True)]
        return cls(tuple(span.start for span in spans), tuple(map(len, spans)))

    def shared(self, other: "_Box") -> tuple[Any, ...]:
        """The index, within this box, of what it shares with the other."""
        starts = np.subtract(other.start, self.start)
        ends = np.clip([starts, starts + other.shape], 0, self.shape).T.tolist()
        return (*(slice(*pair) for pair in ends), ...)

    def cut(self) -> Iterator["_Box"]:
        """Into boxes of at most `BOX_ENTRIES`."""
        if (entries := math.prod(self.shape)) <= BOX_ENTRIES:
            yield self
            return
        axis = next(axis for axis, size in enumerate(self.shape) if size > 1)
        step = max(BOX_ENTRIES // (entries // self.shape[axis]), 1)
        for offset in range(0, self.shape[axis], step):
            start, shape = list(self.start), list(self.shape)
            start[axis], shape[axis] = start[axis] + offset, min(step, shape[axis] - offset)
            yield from _Box(start, shape).cut()


def _encoded(values: np.ndarray) -> bytes:
    halves = np.ascontiguousarray(values, "<f4").reshape(-1).view("<u2")
    return (halves if halves[::2].any() else halves[1::2]).tobytes()


def _decoded(data: bytes, shape: Sequence[int]) -> np.ndarray:
    if len(data) == 2 * math.prod(shape):
        return (np.frombuffer(data, "<u2").astype(np.uint32) << 16).view(np.float32).reshape(shape)
    return np.frombuffer(data, "<f4").reshape(shape)


def write(tree: Any, put: Put) -> str:
    """Gives the hash of the index. All hosts call it."""

    def stored(data: bytes) -> str:
        put(hash := sha256(data), data)
        return hash

    def entry(values: np.ndarray, shard: _Box, box: _Box) -> list[Any]:
        return [*box, stored(_encoded(values[shard.shared(box)]))]

    named, own = arrays.named(tree), dict[str, list[Any]]()
    with hosts.together(), ThreadPoolExecutor(_TRANSFERS) as pool:
        for name, array in named.items():
            own[name] = []
            for shard in (shard for shard in array.addressable_shards if shard.replica_id == 0):
                box = _Box.of(shard.index, array.shape)
                own[name] += pool.map(partial(entry, np.asarray(shard.data), box), box.cut())
    by_host = hosts.from_all(own)
    index = {
        name: {"shape": array.shape, "boxes": sorted(x for host in by_host for x in host[name])}
        for name, array in named.items()
    }
    data = json.dumps(index, sort_keys=True).encode()
    with hosts.together():
        return stored(data) if hosts.is_first() else sha256(data)


def _read_array(wanted: Any, stored: dict[str, Any], get: Get, pool: Any) -> jax.Array:
    if tuple(stored["shape"]) != wanted.shape:
        raise ValueError("another shape")
    places = wanted.sharding.addressable_devices_indices_map(wanted.shape).values()
    boxes = {_Box.of(index, wanted.shape) for index in places}
    shards, filled = {box: np.zeros(box.shape, np.float32) for box in boxes}, 0

    def fetch(entry: list[Any]) -> np.ndarray:
        return _decoded(get(entry[2]), entry[1])

    def is_needed(entry: list[Any]) -> bool:
        return any(shards[own][own.shared(_Box(*entry[:2]))].size for own in shards)

    needed = list(filter(is_needed, stored["boxes"]))
    for some in (needed[n : n + _TRANSFERS] for n in range(0, len(needed), _TRANSFERS)):
        for entry, values in zip(some, pool.map(fetch, some), strict=True):
            for own, shard in shards.items():
                if (part := values[(box := _Box(*entry[:2])).shared(own)]).size:
                    shard[own.shared(box)], filled = part, filled + part.size
    if filled != sum(shard.size for shard in shards.values()):
        raise ValueError("its boxes do not make up the array")
    return jax.make_array_from_callback(
        wanted.shape, wanted.sharding, lambda index: shards[_Box.of(index, wanted.shape)]
    )


def read(hash: str | None, wanted: Any, get: Get) -> Any:
    """The arrays that `wanted` gives the shapes and shardings of."""

    def checked(hash: Any) -> bytes:
        if not re.fullmatch("[0-9a-f]{64}", hash):  # It becomes part of a path.
            raise ValueError("no hash")
        return get(hash)

    with hosts.together(), ThreadPoolExecutor(_TRANSFERS) as pool:
        try:
            index, names = json.loads(checked(hash)), arrays.named(wanted)
            found = iter([_read_array(x, index[n], checked, pool) for n, x in names.items()])
        except UserError:
            raise
        except (ValueError, LookupError, TypeError, OverflowError, RecursionError):
            raise UserError(
                "The stored frozen weights are not those of this model, --freeze and --lora.rank."
            ) from None
    return jax.tree.map(
        lambda x: next(found) if x.size else jax.numpy.zeros(x.shape, device=x.sharding), wanted
    )


class FrozenFiles:
    """Those of one run, beside its checkpoints. What it lacks, it copies from `source`."""

    def __init__(self, config: Config, source: Get | None = None) -> None:
        self._root, self._source = place.directory(config) / folder.FROZEN, source

    def put(self, hash: str, data: bytes) -> None:
        try:
            if "://" in str(self._root):
                (self._root / hash).write_bytes(data)
            else:
                (root := Path(str(self._root))).mkdir(exist_ok=True)
                write_atomically(root / hash, data)
        except Exception as error:  # A bucket's client has exceptions of its own.
            raise RunFailed(f"{self._root} could not be written ({first_line(error)}).") from error

    def get(self, hash: str) -> bytes:
        try:
            if sha256(data := (self._root / hash).read_bytes()) == hash:
                return data
        except FileNotFoundError:
            pass
        except Exception as error:
            raise RunFailed(f"{self._root} could not be read ({first_line(error)}).") from error
        if self._source is None:
            raise UserError(
                f"{self._root / hash}, with frozen weights, is missing or altered. Restore "
                "it from a backup, or from a new run of the same command on as many devices."
            )
        self.put(hash, data := self._source(hash))
        return data
