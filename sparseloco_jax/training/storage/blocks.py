"""A checkpoint's arrays as they are written to an S3 bucket, which Orbax cannot reach.

Each host uploads its own shards, as blocks of raw bytes in C order. A block is named by its array
and its bounds, such as `state/anchor-head/0-64,128-256`, so any mesh can find the blocks it needs.
"""

import json
import math
import uuid
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp

from sparseloco_jax import hosts
from sparseloco_jax.training.storage.ownership import COMMIT, METADATA, Place
from sparseloco_jax.training.storage.s3_paths import S3Path

Bounds = tuple[range, ...]
BLOCK_BYTES = 2**26
MARK = ".blocks"
"""Among the arrays. It tells this layout from Orbax's, also in a copy on a disk."""
_REQUESTS = 8


def _bounds(index: Any, shape: tuple[int, ...]) -> Bounds:
    return tuple(range(size)[cut] for cut, size in zip(index, shape, strict=True))


def _within(part: Bounds, whole: Bounds) -> tuple[slice, ...]:
    return tuple(
        slice(p.start - w.start, p.stop - w.start) for p, w in zip(part, whole, strict=True)
    )


def _blocks(bounds: Bounds, itemsize: int) -> Iterator[Bounds]:
    """Halves along the longest axis, which keeps a block from spanning many shards of any mesh."""
    if itemsize * math.prod(map(len, bounds)) <= BLOCK_BYTES:
        yield bounds
        return
    axis = int(np.argmax(list(map(len, bounds))))
    longest = bounds[axis]
    for half in (longest[: len(longest) // 2], longest[len(longest) // 2 :]):
        yield from _blocks((*bounds[:axis], half, *bounds[axis + 1 :]), itemsize)


def own_blocks(array: jax.Array) -> Iterator[tuple[Bounds, np.ndarray]]:
    """This host's share of an array. Those of all hosts hold each entry once."""
    for shard in (shard for shard in array.addressable_shards if shard.replica_id == 0):
        bounds, values = _bounds(shard.index, array.shape), np.asarray(shard.data)
        for block in _blocks(bounds, values.itemsize):
            yield block, values[_within(block, bounds)]


def assembled(
    like: jax.ShapeDtypeStruct,
    blocks: Iterable[tuple[Bounds, Any]],
    load: Callable[[Any], np.ndarray],
    pool: Executor,
) -> jax.Array:
    """From each block's bounds and source. Only those that this host's devices need are loaded."""
    indices = like.sharding.addressable_devices_indices_map(like.shape).values()
    places = {_bounds(index, like.shape) for index in indices}
    shards = {place: np.zeros(list(map(len, place)), like.dtype) for place in places}

    def fill(block: tuple[Bounds, Any]) -> None:
        (bounds, source), values = block, None
        for place, shard in shards.items():
            pairs = zip(bounds, place, strict=True)
            both = tuple(range(max(a.start, b.start), min(a.stop, b.stop)) for a, b in pairs)
            if all(both):
                if values is None:
                    values = load(source).reshape(list(map(len, bounds)))
                shard[_within(both, place)] = values[_within(both, bounds)]

    list(pool.map(fill, blocks))
    return jax.make_array_from_callback(
        like.shape, like.sharding, lambda index: shards[_bounds(index, like.shape)]
    )


def _name(bounds: Bounds) -> str:
    return ",".join(f"{axis.start}-{axis.stop}" for axis in bounds) or "scalar"


def _parse(name: str) -> Bounds:
    return tuple(range(*map(int, axis.split("-"))) for axis in name.split(",") if axis != "scalar")


def _folder(array: str) -> str:
    """An array's name may hold any text, and a key may not."""
    return "".join(
        c if c.isascii() and (c.isalnum() or c in "-_") else f"={ord(c):x}=" for c in array
    )


def _is_key(x: Any) -> bool:
    return jnp.issubdtype(x.dtype, jax.dtypes.prng_key)


class S3Writer:
    """Writes one checkpoint at a time, in the background. All hosts call it alike."""

    def __init__(self, seconds: int) -> None:
        self._seconds, self._background = seconds, ThreadPoolExecutor(1)
        self._written: Future[None] | None = None

    def save(self, path: S3Path, arrays: dict[str, jax.Array], record: dict[str, Any]) -> None:
        self.wait_until_finished()
        if hosts.is_first():  # Before any block, so that what a crash leaves is known to be ours.
            (path / METADATA).write_bytes(b'{"items": ["record", "state"]}')
            (path / "state" / MARK).write_bytes(b"")
            (path / "record/metadata").write_bytes(json.dumps(record).encode())
        barrier, blocks = hosts.from_first(uuid.uuid4().hex), {}
        for name, array in arrays.items():
            array = jax.random.key_data(array) if _is_key(array) else array
            for block, values in own_blocks(array):
                blocks[path / f"state/{_folder(name)}/{_name(block)}"] = values.tobytes()
        self._written = self._background.submit(self._upload, path, blocks, barrier)

    def _upload(self, path: S3Path, blocks: dict[S3Path, bytes], barrier: str) -> None:
        with ThreadPoolExecutor(_REQUESTS) as pool:
            list(pool.map(lambda target: target.write_bytes(blocks.pop(target)), list(blocks)))
        meet = ocp.multihost.get_barrier_sync_fn()
        meet(key=f"{barrier}-uploaded", timeout_ms=1000 * self._seconds)
        if hosts.is_first():
            (path / COMMIT).write_bytes(b"")
        meet(key=f"{barrier}-committed", timeout_ms=1000 * self._seconds)

    def wait_until_finished(self) -> None:
        written, self._written = self._written, None
        if written:
            written.result()

    def close(self) -> None:
        with self._background:
            self.wait_until_finished()


def read(path: Place, wanted: dict[str, jax.ShapeDtypeStruct]) -> dict[str, jax.Array]:
    """Downloads only the blocks that this host's devices need. A missing one reads as zeros."""

    def array(folder: Place, like: jax.ShapeDtypeStruct) -> jax.Array:
        if _is_key(like):
            words = jax.eval_shape(jax.random.key_data, like).update(sharding=like.sharding)
            return jax.random.wrap_key_data(array(folder, words), dtype=like.dtype)
        blocks = ((_parse(block.name), block) for block in folder.iterdir())
        return assembled(like, blocks, lambda x: np.frombuffer(x.read_bytes(), like.dtype), pool)

    with ThreadPoolExecutor(_REQUESTS) as pool:
        return {name: array(path / _folder(name), like) for name, like in wanted.items()}
