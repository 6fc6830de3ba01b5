"""A folder of fetched data that stays within a size, however many processes share it."""

import contextlib
import hashlib
import json
import os
import re
import threading
import uuid
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

import filelock
import numpy as np

from sparseloco_jax.atomic import write_atomically
from sparseloco_jax.data.config import DEFAULT_CACHE_GB
from sparseloco_jax.data.shards import BLOCK
from sparseloco_jax.errors import UserError

# Nothing else in the folder is counted or removed.
_OURS = re.compile(r"[0-9a-f]{64}(\.[0-9a-f]{32})?\.fetched")
_PAGE = 4096


def cache_folder() -> Path:
    """`$SPARSELOCO_CACHE`, or `sparseloco` in the user's cache folder."""
    user_cache = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache")
    return Path(os.environ.get("SPARSELOCO_CACHE") or user_cache / "sparseloco").expanduser()


def remembered(facts: object, compute: Callable[[], str], form: bytes) -> str:
    """A costly text that follows from `facts`, kept for good. `form` is a pattern that it fits."""
    note = cache_folder() / "notes" / hashlib.sha256(json.dumps(facts).encode()).hexdigest()
    if note.is_file() and re.fullmatch(form, known := note.read_bytes()):
        return known.decode()
    value = compute()
    with contextlib.suppress(OSError):  # Without the note, the next start is only slower.
        note.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(note, value.encode())
    return value


def _on_disk(size: int) -> int:
    return size + -size % _PAGE


class DiskCache:
    """Entries are named by a SHA-256. Those that were used longest ago make room for new ones."""

    def __init__(self, gigabytes: float = DEFAULT_CACHE_GB) -> None:
        self.folder, self.limit = cache_folder() / "fetched", int(gigabytes * 1e9)
        self._threads = threading.Lock()

    def path(self, name: str) -> str:
        return f"{self.folder}/{name}.fetched"

    def too_small(self, what: object) -> UserError:
        return UserError(
            f"The cache of {self.limit / 1e9:g} GB is too small for {what}. Raise --data.cache-gb "
            "(in `prepare` and `eval`, --cache-gb)."
        )

    def get(self, name: str, start: int = 0, size: int | None = None) -> bytes | None:
        try:
            descriptor = os.open(self.path(name), os.O_RDONLY)
        except FileNotFoundError:
            return None
        try:
            os.utime(descriptor)
            return os.pread(descriptor, size or os.fstat(descriptor).st_size, start)
        finally:
            os.close(descriptor)

    def put(self, name: str, size: int, chunks: Iterable[bytes], what: object) -> None:
        """Stores `size` bytes. Readers check them, so nothing is synced to the disk."""
        partial = Path(self.path(f"{name}.{uuid.uuid4().hex}"))
        try:
            with self._locked():
                self._make_room(_on_disk(size), what)
                with open(partial, "xb") as file:
                    file.truncate(size)  # From now on, others count all of it.
            with open(partial, "r+b") as file:
                file.writelines(chunks)
            with self._locked():
                os.replace(partial, self.path(name))
        except FileNotFoundError:
            raise self.too_small(f"{what} beside all else that is being read") from None
        except OSError as error:
            raise UserError(
                f"Cannot write {self.folder}: {error.strerror or error}. Make room there, lower "
                "--data.cache-gb, or set SPARSELOCO_CACHE to another folder."
            ) from error
        finally:
            with contextlib.suppress(OSError):
                partial.unlink()

    def note(self, name: str, content: bytes) -> None:
        """Stores something that its name cannot check, with a checksum of its own."""
        self.put(name, 32 + len(content), [hashlib.sha256(content).digest(), content], "a note")

    def recall(self, name: str) -> bytes | None:
        stored = self.get(name) or b""
        return stored[32:] if hashlib.sha256(stored[32:]).digest() == stored[:32] else None

    def remove(self, name: str) -> None:
        Path(self.path(name)).unlink(missing_ok=True)

    @contextlib.contextmanager
    def _locked(self) -> Iterator[None]:
        with self._threads:
            self.folder.mkdir(parents=True, exist_ok=True)
            with filelock.FileLock(self.folder / ".lock").acquire(poll_interval=0.002):
                yield

    def _make_room(self, size: int, what: object) -> None:
        """A note holds an upper bound of the bytes in use, so the folder is seldom listed."""
        if size > self.limit:
            raise self.too_small(what)
        with open(os.open(self.folder / ".used", os.O_RDWR | os.O_CREAT, 0o666), "r+b") as note:
            used = int(text) if (text := note.read(20)).isdigit() else self.limit
            if used + size > self.limit:
                used = self._shrink_to(max(self.limit * 19 // 20 - size, 0))
            note.seek(0)
            note.write(b"%020d" % (used + size))

    def _shrink_to(self, goal: int) -> int:
        """What is still being written goes last. What a crash has left waits for an hour."""
        entries = []
        for entry in os.scandir(self.folder):
            if (ours := _OURS.fullmatch(entry.name)) and entry.is_file(follow_symlinks=False):
                with contextlib.suppress(FileNotFoundError):
                    facts = entry.stat()
                    used_at = facts.st_mtime_ns + 3600 * 10**9 * bool(ours[1])
                    entries.append((used_at, _on_disk(facts.st_size), entry.path))
        used = sum(size for _, size, _ in entries)
        for _, size, path in sorted(entries):
            if used <= goal:
                break
            Path(path).unlink(missing_ok=True)
            used -= size
        return used


class CachedTokens:
    """Tokens whose blocks are entries of the cache, each named by its content.

    Args:
      sums: gives the blocks' SHA-256, one after the other.
      fetch: gives a block that the cache lacks, by its number, and puts it there.
      together: `fetch` brings runs of so many blocks.
    """

    def __init__(
        self,
        cache: DiskCache,
        count: int,
        dtype: np.dtype,
        sums: Callable[[], bytes],
        fetch: Callable[[int, str], bytes],
        together: int = 1,
    ) -> None:
        self._cache, self._count, self._dtype = cache, count, dtype
        self._sums, self._fetch, self._together = sums, fetch, together
        self._checked: set[int] = set()
        # Threads that want one block wait for each other, and seldom for others.
        self._locks = [threading.Lock() for _ in range(31)]

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, span: slice) -> np.ndarray:
        start, stop = (n * self._dtype.itemsize for n in span.indices(self._count)[:2])
        pieces = [
            self._read(at // BLOCK, max(start - at, 0), min(stop - at, BLOCK))
            for at in range(start - start % BLOCK, stop, BLOCK)
        ]
        return np.frombuffer(b"".join(pieces), self._dtype)

    def _read(self, number: int, start: int, stop: int) -> bytes:
        name = self._sums()[32 * number : 32 * number + 32].hex()
        if number in self._checked:
            piece = self._cache.get(name, start, stop - start)
            if piece is not None and len(piece) == stop - start:
                return piece
        with self._locks[number // self._together % len(self._locks)]:
            block = self._cache.get(name)
            if block is None or hashlib.sha256(block).hexdigest() != name:
                block = self._fetch(number, name)
            self._checked.add(number)
        return block[start:stop]
