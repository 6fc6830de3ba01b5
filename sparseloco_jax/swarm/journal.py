"""A peer's directory: its last payload with the state that goes with it, and its downloads."""

import contextlib
import json
import os
import re
import zipfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import filelock
import jax
import jax.numpy as jnp
import numpy as np

from sparseloco_jax import hosts
from sparseloco_jax.atomic import write_atomically
from sparseloco_jax.errors import UserError
from sparseloco_jax.swarm.protocol import records
from sparseloco_jax.swarm.protocol.verdicts import Pending
from sparseloco_jax.swarm.store.bucket import sync_folder

FORMAT = 3
_DOWNLOAD = re.compile(
    r"(rounds|parts)-\d+(-manifest\.\d+|-average\.\d+-H|(-payloads)?-H-H(\.plain)?)".replace(
        "H", "[0-9a-f]{64}"
    )
)


@contextlib.contextmanager
def _writing(path: Path) -> Iterator[None]:
    """A full disk's own error names no file."""
    try:
        yield
    except OSError as error:
        raise UserError(f"Cannot write {path}: {error.strerror}.") from None


class DiskSpool:
    """Implements `parts.Spool`. What is read is checked again, so writes need no care."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def _path(self, key: str) -> Path:
        return self._folder / key.replace("/", "-")

    def get(self, key: str) -> bytes | None:
        try:
            return self._path(key).read_bytes()
        except FileNotFoundError:
            return None

    def __setitem__(self, key: str, data: bytes) -> None:
        with _writing(self._path(key)):
            self._path(key).write_bytes(data)

    def __delitem__(self, key: str) -> None:
        self._path(key).unlink(missing_ok=True)

    def clear(self) -> None:
        """Removes only downloads. The folder may be one that the user had already."""
        with _writing(self._folder):
            self._folder.mkdir(exist_ok=True)
            for path in self._folder.iterdir():
                if _DOWNLOAD.fullmatch(path.name):
                    path.unlink()


class Resumed(NamedTuple):
    pending: Pending
    parts: list[bytes]
    private: Any
    outdated: bool
    """Whether `private` is of an earlier payload, so that its error buffer must not be used."""


class Journal:
    """One file holds a payload and the error buffer that it left, so they never part.

    A peer that saves rarely records its later payloads in a second file, with no state.
    """

    def __init__(self, directory: Path, run: str, peer: str) -> None:
        self.path, self.sent = directory / "journal.npz", directory / "sent.npz"
        self.spool = DiskSpool(directory / "downloads")
        try:
            directory.mkdir(parents=True, exist_ok=True)
            self._lock = filelock.FileLock(directory / "peer.lock", timeout=0, thread_local=False)
            self._lock.acquire()
        except filelock.Timeout:
            raise UserError(f"Another peer is using {directory}. Give each its own.") from None
        except OSError as error:
            raise UserError(f"Cannot use the directory {directory}: {error.strerror}.") from None
        try:
            _claim(directory / "peer.json", {"run": run, "peer": peer})
        except UserError:
            self.close()
            raise

    def close(self) -> None:
        for path in (self.path, self.sent) if self._lock.is_locked else ():
            with contextlib.suppress(OSError):
                path.with_suffix(".spare").unlink()
        self._lock.release()

    def prepare(
        self, pending: Pending, parts: Sequence[bytes], private: Sequence[np.ndarray] | None
    ) -> None:
        """Writes the next file, which takes the place of the last at `commit`."""
        facts = pending._asdict() | {"format": FORMAT, "parts": len(parts)}
        facts["arrays"] = describe(private or ())
        blobs = [json.dumps(facts).encode(), *parts]
        arrays = [np.frombuffer(blob, np.uint8) for blob in blobs]
        arrays += [np.ascontiguousarray(x).reshape(-1).view(np.uint8) for x in private or ()]
        # Streamed, as the state may be too large to hold twice.
        path = self.sent if private is None else self.path
        partial, spare = path.with_suffix(".partial"), path.with_suffix(".spare")
        with _writing(path):
            try:
                # Writing over the file before last costs a fraction of filling a new one.
                if reused := spare.exists() and spare.stat().st_nlink == 1:
                    spare.replace(partial)
                with partial.open("r+b" if reused else "wb") as file:
                    np.savez(file, *arrays)
                    file.truncate()
                    os.fsync(file.fileno())
                partial.replace(path.with_suffix(".next"))
            finally:
                partial.unlink(missing_ok=True)
            sync_folder(path.parent)

    def commit(self) -> None:
        for path in self.path, self.sent:
            if (prepared := path.with_suffix(".next")).exists():
                with _writing(path):
                    if path.exists():  # After a crash here, `recover` finishes the commit.
                        path.replace(path.with_suffix(".spare"))
                    prepared.replace(path)
                    if path == self.path:  # Left alone, an older payload could be refunded again.
                        self.sent.unlink(missing_ok=True)
                    # Or a power cut could bring back a buffer whose values have been sent since.
                    sync_folder(path.parent)

    def _facts(self, name: str, suffix: str = ".npz") -> set[int]:
        """Of each of its files that can be read. `read` names damage."""
        found = set()
        for path in self.path, self.sent:
            with contextlib.suppress(Exception), path.with_suffix(suffix).open("rb") as file:
                found.add(int(json.loads(np.load(file)["arr_0"].tobytes())[name]))
        return found

    def formats(self) -> list[int]:
        return list(self._facts("format"))

    def recover(self, from_all: Callable[[Any], list[Any]]) -> None:
        """After a crash, commits what every host had prepared, and drops the rest, unsent."""
        prepared, last = (max(self._facts("round", end), default=-1) for end in (".next", ".npz"))
        if all(prepared in rounds for rounds in from_all([prepared, last])) and prepared >= 0:
            self.commit()
        for path in self.path, self.sent:
            path.with_suffix(".next").unlink(missing_ok=True)

    def read(self, like: Sequence[Any]) -> Resumed | None:
        """With this host's arrays, which must be like these."""
        whole, later = _read(self.path, like), _read(self.sent, ())
        if later and (not whole or later.pending.round > whole.pending.round):
            return later._replace(private=whole and whole.private, outdated=True)
        return whole

    def restore(self, like: Any) -> Resumed | None:
        """Every host calls it. `private` is then on the devices, laid out as `like`."""
        with hosts.together():
            saved = self.read(own_shapes(like))
        found = saved and [saved.pending.content, saved.private is not None, saved.outdated]
        if any(other != found for other in hosts.from_all(found)):
            raise UserError(
                "The journals of this peer's hosts are not of one round. Give each host its own "
                "directory back, or delete all their journal.npz and sent.npz to go on with an "
                "empty error buffer and a fresh inner optimizer."
            )
        if saved is None or saved.private is None:
            return saved
        return saved._replace(private=jax.tree.map(lambda x: _placed(saved.private, x), like))


def _fix(path: Path) -> str:
    # Without sent.npz, the other file's buffer has values which were sent since.
    both = " and journal.npz" * (path.name != "journal.npz")
    return f"Delete it{both} to go on with an empty error buffer and a fresh inner optimizer."


def mismatch(path: Path) -> UserError:
    return UserError(
        f"{path} holds the state of another optimizer, or of other hosts and devices. {_fix(path)}"
    )


def load(path: Path) -> tuple[dict[str, Any], list[np.ndarray]] | None:
    """A file's facts, and the bytes of its parts and its arrays."""
    try:
        file = path.open("rb")
    except FileNotFoundError:
        return None
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}.") from None
    try:
        with file, zipfile.ZipFile(file) as archive:
            # NumPy stops at an array's stated length, and so can miss the archive's checksum.
            if member := archive.testzip():
                raise ValueError(f"{member} does not match its checksum")
            file.seek(0)
            with np.load(file, allow_pickle=False) as saved:
                first, *blobs = (saved[f"arr_{n}"] for n in range(len(saved)))
        facts = json.loads(first.tobytes())
        if len(blobs) != facts["parts"] + len(facts["arrays"]):
            raise ValueError("some of it is missing")
    except Exception as error:  # zipfile and NumPy raise a dozen kinds for damaged bytes.
        raise UserError(f"{path} is damaged ({str(error)[:200]}). {_fix(path)}") from None
    return facts, blobs


def pending_of(facts: dict[str, Any]) -> Pending:
    values = ((Pending._field_defaults | facts)[name] for name in Pending._fields)
    return Pending._make(tuple(x) if isinstance(x, list) else x for x in values)


def _read(path: Path, like: Sequence[Any]) -> Resumed | None:
    if (found := load(path)) is None:
        return None
    facts, blobs = found
    if facts["format"] != FORMAT:
        raise UserError(f"{path} was written by another release. Install that. Or: {_fix(path)}")
    if facts["arrays"] != describe(like):
        raise mismatch(path)
    parts, pairs = blobs[: facts["parts"]], zip(blobs[facts["parts"] :], like, strict=True)
    arrays = [data.view(x.dtype).reshape(x.shape) for data, x in pairs]
    return Resumed(pending_of(facts), [part.tobytes() for part in parts], arrays, outdated=False)


class _Owner(records.Record, frozen=True):
    run: records.Hex
    peer: records.Hex


def _claim(path: Path, identity: dict[str, str]) -> None:
    if not path.exists():
        with _writing(path):
            write_atomically(path, json.dumps(identity).encode())
    try:
        owner = records.parse(path.read_bytes(), _Owner)
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}.") from None
    except records.Invalid:
        raise UserError(
            f"{path} is damaged: it does not name a swarm and a key. If this directory is this "
            "peer's, delete that file, and it will be written again."
        ) from None
    if other := [name for name, value in identity.items() if getattr(owner, name) != value]:
        raise UserError(
            f"{path.parent} belongs to another swarm or another key: {path} names another "
            f"{' and '.join(other)}. Choose another directory. If the file is damaged, delete it."
        )


def describe(arrays: Sequence[Any]) -> list[str]:
    return [f"{np.dtype(x.dtype).name}{list(x.shape)}" for x in arrays]


def _spans(index: Any, x: Any) -> tuple[tuple[int, int], ...]:
    return tuple(part.indices(n)[:2] for part, n in zip(index, x.shape, strict=True))


def own_spans(x: Any) -> list[tuple[tuple[int, int], ...]]:
    """An array that one host has all of is saved whole, and so returns under any sharding."""
    if x.sharding is None or x.sharding.is_fully_addressable:
        return [tuple((0, n) for n in x.shape)]
    indices = x.sharding.addressable_devices_indices_map(x.shape).values()
    return sorted({_spans(index, x) for index in indices})


def own_shapes(like: Any) -> list[jax.ShapeDtypeStruct]:
    """Of what `on_host` gives."""
    return [
        jax.ShapeDtypeStruct([stop - start for start, stop in spans], x.dtype)
        for x in jax.tree.leaves(like)
        for spans in own_spans(x)
    ]


def on_host(tree: Any) -> list[np.ndarray]:
    """This host's shards. On a CPU they are views, and JAX then copies rather than overwrites."""
    arrays = []
    for x in jax.tree.leaves(tree):
        if not isinstance(x, jax.Array) or x.is_fully_addressable:
            arrays.append(x)
        else:
            shards = {_spans(shard.index, x): shard.data for shard in x.addressable_shards}
            arrays += map(shards.get, own_spans(x))
    for x in arrays:
        if isinstance(x, jax.Array):
            x.copy_to_host_async()
    return [np.asarray(x) if isinstance(x, jax.Array) else np.array(x) for x in arrays]


def _placed(saved: list[np.ndarray], x: jax.ShapeDtypeStruct) -> jax.Array:
    """It empties `saved`, so that one leaf at a time is held twice."""
    shards = {spans: saved.pop(0) for spans in own_spans(x)}
    if x.sharding is None:
        return jnp.array(shards.popitem()[1])

    def shard(index: Any) -> np.ndarray:
        whole = x.sharding.is_fully_addressable
        return np.array(next(iter(shards.values()))[index] if whole else shards[_spans(index, x)])

    return jax.make_array_from_callback(x.shape, x.sharding, shard, x.dtype)
