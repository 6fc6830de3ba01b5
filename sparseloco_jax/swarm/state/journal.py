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
import numpy as np

from sparseloco_jax.atomic import write_atomically
from sparseloco_jax.errors import UserError
from sparseloco_jax.swarm.protocol import records
from sparseloco_jax.swarm.protocol.verdicts import Pending
from sparseloco_jax.swarm.store.directory import sync_folder

FORMAT = 3
_DOWNLOAD = re.compile(
    r"(rounds|parts)-\d+(-manifest\.\d+|(-payloads)?(-[0-9a-f]{64}){2}(\.plain)?)"
)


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


class Saved(NamedTuple):
    pending: Pending
    private: list[np.ndarray] | None
    outdated: bool
    """Whether `private` is of an earlier payload, so that its error buffer must not be used."""


class Journal:
    """One file holds a payload and the error buffer that it left, so they never part.

    A peer that saves rarely records its later payloads in a second file, with no state.
    """

    def __init__(self, directory: Path, run: str, peer: str) -> None:
        self._path, self._sent = directory / "journal.npz", directory / "sent.npz"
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
        for path in (self._path, self._sent) if self._lock.is_locked else ():
            with contextlib.suppress(OSError):
                path.with_suffix(".spare").unlink()
        self._lock.release()

    def prepare(self, pending: Pending, private: Sequence[np.ndarray] | None) -> None:
        """Writes the next file, which takes the place of the last at `commit`."""
        facts = pending._asdict() | {"format": FORMAT, "parts": len(pending.parts)}
        facts["arrays"] = _describe(private or ())
        blobs = [json.dumps(facts).encode(), *pending.parts]
        arrays = [np.frombuffer(blob, np.uint8) for blob in blobs]
        arrays += [x.reshape(-1).view(np.uint8) for x in private or ()]
        # Streamed, as the state may be too large to hold twice.
        path = self._sent if private is None else self._path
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
        for path in self._path, self._sent:
            if (prepared := path.with_suffix(".next")).exists():
                with _writing(path):
                    if path.exists():  # After a crash here, `recover` finishes the commit.
                        path.replace(path.with_suffix(".spare"))
                    prepared.replace(path)
                    if path == self._path:  # Left alone, an older payload could be refunded again.
                        self._sent.unlink(missing_ok=True)
                    # Or a power cut could bring back a buffer whose values have been sent since.
                    sync_folder(path.parent)

    def newest(self, suffix: str = ".npz") -> int:
        """The round of the last payload that was committed, or else -1. `read` names damage."""
        rounds = [-1]
        for path in self._path, self._sent:
            with contextlib.suppress(Exception), path.with_suffix(suffix).open("rb") as file:
                rounds.append(int(json.loads(np.load(file)["arr_0"].tobytes())["round"]))
        return max(rounds)

    def recover(self, from_all: Callable[[Any], list[Any]]) -> None:
        """After a crash, commits what every host had prepared, and drops the rest, unsent."""
        prepared = self.newest(".next")
        if (
            all(prepared in rounds for rounds in from_all([prepared, self.newest()]))
            and prepared >= 0
        ):
            self.commit()
        for path in self._path, self._sent:
            path.with_suffix(".next").unlink(missing_ok=True)

    def read(self, like: Sequence[Any]) -> Saved | None:
        whole, later = _read(self._path, like), _read(self._sent, ())
        if later and (not whole or later[0].round > whole[0].round):
            return Saved(later[0], whole[1] if whole else None, outdated=True)
        return whole and Saved(*whole, outdated=False)


def _read(path: Path, like: Sequence[Any]) -> tuple[Pending, list[np.ndarray]] | None:
    if not path.exists():
        return None
    fix = "Delete it to go on with an empty error buffer and a fresh inner optimizer."
    if path.name != "journal.npz":  # That file's buffer has values which were sent since.
        fix = fix.replace(" it ", " it and journal.npz ")
    try:
        file = path.open("rb")
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}.") from None
    try:
        with file, zipfile.ZipFile(file) as archive:
            # NumPy stops at an array's stated length, and so can miss the archive's checksum.
            if member := archive.testzip():
                raise ValueError(f"{member} does not match its checksum")
            file.seek(0)
            with np.load(file, allow_pickle=False) as saved:
                first, *arrays = (saved[f"arr_{n}"] for n in range(len(saved)))
        facts = json.loads(first.tobytes())
        if facts.pop("format") not in range(1, FORMAT + 1):
            raise UserError(f"{path} was written by a newer release. Upgrade. Or: {fix}")
        # Version 1 of the trainer gave its buffers a leading axis of one replica.
        if list(map(_squeezed, facts.pop("arrays"))) != list(map(_squeezed, _describe(like))):
            raise UserError(
                f"{path} holds the state of another optimizer, or of other hosts and devices. {fix}"
            )
        count = facts.pop("parts")
        facts = {name: tuple(x) if isinstance(x, list) else x for name, x in facts.items()}
        pending = Pending(parts=[part.tobytes() for part in arrays[:count]], **facts)
        pairs = zip(arrays[count:], like, strict=True)
        return pending, [data.view(x.dtype).reshape(x.shape) for data, x in pairs]
    except UserError:
        raise
    except Exception as error:  # zipfile and NumPy raise a dozen kinds for damaged bytes.
        raise UserError(f"{path} is damaged ({str(error)[:200]}). {fix}") from None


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
