"""Frozen weights, stored once, in files that are named by their SHA-256.

A file holds a block of one array: little-endian float32, or bfloat16 where that loses nothing. One
more file, the index, is JSON: for each array its `shape`, and its `blocks`, each as its start and
stop along every axis, and its hash. So the index's hash, `Config.frozen_hash`, vouches for
every weight. Runs and swarms hold the same files. Each host moves only those of its own shards.
"""

import hashlib
import itertools
import json
import math
import re
from collections.abc import Callable
from concurrent.futures import Executor, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import jax
import numpy as np

from sparseloco_jax import hosts
from sparseloco_jax.atomic import write_atomically
from sparseloco_jax.errors import RunFailed, UserError
from sparseloco_jax.training.config import Config
from sparseloco_jax.training.storage import arrays, blocks, folder, place
from sparseloco_jax.training.storage.damage import first_line

Get = Callable[[str], bytes]
"""From a hash to the bytes that have it. It refuses any others."""
Put = Callable[[str, bytes], object]
_TRANSFERS = 4


def sha256(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


def _encoded(values: np.ndarray) -> bytes:
    halves = np.ascontiguousarray(values, "<f4").reshape(-1).view("<u2")
    return (halves if halves[::2].any() else halves[1::2]).tobytes()


def _decoded(data: bytes, entries: int) -> np.ndarray:
    if len(data) == 2 * entries:
        return (np.frombuffer(data, "<u2").astype(np.uint32) << 16).view(np.float32)
    return np.frombuffer(data, "<f4")


def write(tree: Any, put: Put) -> str:
    """Gives the hash of the index. All hosts call it."""

    def stored(data: bytes) -> str:
        put(hash := sha256(data), data)
        return hash

    def entry(block: tuple[blocks.Bounds, np.ndarray]) -> list[Any]:
        return [[[axis.start, axis.stop] for axis in block[0]], stored(_encoded(block[1]))]

    named = arrays.named(tree)
    with hosts.together(), ThreadPoolExecutor(_TRANSFERS) as pool:
        own = {name: list(pool.map(entry, blocks.own_blocks(x))) for name, x in named.items()}
    by_host = hosts.from_all(own)
    index = {
        name: {"shape": array.shape, "blocks": sorted(x for host in by_host for x in host[name])}
        for name, array in named.items()
    }
    data = json.dumps(index, sort_keys=True).encode()
    with hosts.together():
        return stored(data) if hosts.is_first() else sha256(data)


def _read_array(wanted: Any, stored: dict[str, Any], get: Get, pool: Executor) -> jax.Array:
    bounds = [tuple(range(start, stop) for start, stop in axes) for axes, _ in stored["blocks"]]
    sizes = [math.prod(map(len, block)) for block in bounds]
    if tuple(stored["shape"]) != wanted.shape or sum(sizes) != wanted.size:
        raise ValueError("another array")

    def load(number: int) -> np.ndarray:
        return _decoded(get(stored["blocks"][number][1]), sizes[number])

    return blocks.assembled(wanted, zip(bounds, itertools.count()), load, pool)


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
