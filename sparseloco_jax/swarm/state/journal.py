"""A peer's directory: its last payload with the state that goes with it, and its downloads."""

import contextlib
import json
import os
import re
import zipfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import filelock
import numpy as np

from sparseloco_jax.atomic import write_atomically
from sparseloco_jax.errors import UserError
from sparseloco_jax.swarm.protocol import records
from sparseloco_jax.swarm.protocol.verdicts import Pending
from sparseloco_jax.swarm.store.directory import sync_folder

FORMAT = 1
_DOWNLOAD = re.compile(r"(rounds|parts)-\d+(-manifest\.\d+|(-payloads)?(-[0-9a-f]{64}){2})")


@contextlib.contextmanager
def _writing(path: Path) -> Iterator[None]:
    """A full disk's own error names no file."""
    try:
        yield
    except OSError as error:
        raise UserError(f"Cannot write {path}: {error.strerror}.") from None


class DiskSpool:
    """Implements `holdings.Spool`. What is read is checked again, so writes need no care."""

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


class Journal:
    """One file holds a payload and the error buffer that it left, so they never part."""

    def __init__(self, directory: Path, run: str, peer: str) -> None:
        self._path = directory / "journal.npz"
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
        self._lock.release()

    def write(self, pending: Pending, private: Sequence[np.ndarray]) -> None:
        facts = pending._asdict() | {"format": FORMAT, "parts": len(pending.parts)}
        facts["arrays"] = _describe(private)
        blobs = [json.dumps(facts).encode(), *pending.parts]
        arrays = [np.frombuffer(blob, np.uint8) for blob in blobs]
        arrays += [x.reshape(-1).view(np.uint8) for x in private]
        # Streamed, as the state may be too large to hold twice.
        partial = self._path.with_suffix(".partial")
        with _writing(self._path):
            try:
                with partial.open("wb") as file:
                    np.savez(file, *arrays)
                    file.flush()
                    os.fsync(file.fileno())
                partial.replace(self._path)
            finally:
                partial.unlink(missing_ok=True)
            # Or a power cut could bring back the older buffer, whose values have been sent since.
            sync_folder(self._path.parent)

    def read(self, like: Sequence[Any]) -> tuple[Pending, list[np.ndarray]] | None:
        if not self._path.exists():
            return None
        fix = "Delete it to go on with an empty error buffer and a fresh inner optimizer."
        try:
            file = self._path.open("rb")
        except OSError as error:
            raise UserError(f"Cannot read {self._path}: {error.strerror}.") from None
        try:
            with file, zipfile.ZipFile(file) as archive:
                # NumPy stops at an array's stated length, and so can miss the archive's checksum.
                if member := archive.testzip():
                    raise ValueError(f"{member} does not match its checksum")
                file.seek(0)
                with np.load(file, allow_pickle=False) as saved:
                    first, *arrays = (saved[f"arr_{n}"] for n in range(len(saved)))
            facts = json.loads(first.tobytes())
            if facts.pop("format") != FORMAT:
                raise UserError(f"{self._path} was written by a newer release. Upgrade. Or: {fix}")
            # Version 1 of the trainer gave its buffers a leading axis of one replica.
            if list(map(_squeezed, facts.pop("arrays"))) != list(map(_squeezed, _describe(like))):
                raise UserError(f"{self._path} holds the state of another optimizer. {fix}")
            count = facts.pop("parts")
            pending = Pending(parts=[part.tobytes() for part in arrays[:count]], **facts)
            pairs = zip(arrays[count:], like, strict=True)
            return pending, [data.view(x.dtype).reshape(x.shape) for data, x in pairs]
        except UserError:
            raise
        except Exception as error:  # zipfile and NumPy raise a dozen kinds for damaged bytes.
            raise UserError(f"{self._path} is damaged ({str(error)[:200]}). {fix}") from None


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


def _squeezed(description: str) -> str:
    return re.sub(r"\[(1(, |(?=\])))+", "[", description)


def _describe(arrays: Sequence[Any]) -> list[str]:
    return [f"{np.dtype(x.dtype).name}{list(x.shape)}" for x in arrays]
