"""A peer's directory: its last payload with the state that goes with it, and its downloads."""

import json
import os
import shutil
import zipfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import filelock
import numpy as np

from sparseloco_jax.atomic import write_atomically
from sparseloco_jax.errors import UserError
from sparseloco_jax.swarm.protocol.verdicts import Pending

FORMAT = 1


class DiskSpool:
    """Implements `inbox.Spool`. What is read from it is checked again, so writes need no care."""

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
        self._path(key).write_bytes(data)

    def clear(self) -> None:
        shutil.rmtree(self._folder, ignore_errors=True)
        self._folder.mkdir(exist_ok=True)


class Journal:
    """One file holds a payload and the error buffer that it left, so they never part."""

    def __init__(self, directory: Path, run: str, peer: str) -> None:
        self._path, owner = directory / "journal.npz", directory / "peer.json"
        self.spool = DiskSpool(directory / "downloads")
        identity = json.dumps({"run": run, "peer": peer}).encode()
        try:
            directory.mkdir(parents=True, exist_ok=True)
            self._lock = filelock.FileLock(directory / "peer.lock", timeout=0, thread_local=False)
            self._lock.acquire()
            if not owner.exists():
                write_atomically(owner, identity)
            ours = owner.read_bytes() == identity
        except filelock.Timeout:
            raise UserError(f"Another peer is using {directory}. Give each its own.") from None
        except OSError as error:
            raise UserError(f"Cannot use the directory {directory}: {error.strerror}.") from None
        if not ours:
            self.close()
            raise UserError(
                f"{directory} belongs to another swarm or another key. Choose another directory."
            )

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
        with partial.open("wb") as file:
            np.savez(file, *arrays)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(self._path)
        # Or a power cut could bring back the older buffer, whose values have been sent since.
        folder = os.open(self._path.parent, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)

    def read(self, like: Sequence[Any]) -> tuple[Pending, list[np.ndarray]] | None:
        if not self._path.exists():
            return None
        fix = "Delete it to go on with an empty error buffer and a fresh inner optimizer."
        try:
            with self._path.open("rb") as file, np.load(file, allow_pickle=False) as saved:
                first, *arrays = (saved[f"arr_{n}"] for n in range(len(saved)))
            facts = json.loads(first.tobytes())
        except (OSError, ValueError, KeyError, EOFError, zipfile.BadZipFile):
            raise UserError(f"{self._path} is damaged. {fix}") from None
        if facts.pop("format") != FORMAT:
            raise UserError(f"{self._path} was written by a newer release. Upgrade. Or: {fix}")
        if facts.pop("arrays") != _describe(like):
            raise UserError(f"{self._path} holds the state of another optimizer. {fix}")
        count = facts.pop("parts")
        pending = Pending(parts=[part.tobytes() for part in arrays[:count]], **facts)
        pairs = zip(arrays[count:], like, strict=True)
        return pending, [data.view(x.dtype).reshape(x.shape) for data, x in pairs]


def _describe(arrays: Sequence[Any]) -> list[str]:
    return [f"{np.dtype(x.dtype).name}{list(x.shape)}" for x in arrays]
