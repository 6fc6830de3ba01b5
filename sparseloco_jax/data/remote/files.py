"""Files elsewhere, which are fetched with retries and checked."""

import contextlib
import dataclasses
import fnmatch
import hashlib
import logging
import os
import re
import time
from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

from sparseloco_jax import buckets
from sparseloco_jax.data.remote.cache import DiskCache
from sparseloco_jax.data.remote.listing import CorpusBucket, Entry, Hub, open_store
from sparseloco_jax.errors import UserError

T = TypeVar("T")
FIRST_PATIENCE = 90.0
"""Seconds of failure before a listing is given up, since its address may simply be wrong."""
PATIENCE = 1800.0
TRIES = 3
"""Of fetching something that arrives with the wrong checksum."""
_RANGE = 2**24
_log = logging.getLogger(__name__)
_last_warning = -float("inf")


def is_remote(path: object) -> bool:
    return isinstance(path, str) and "://" in path


def _insist(request: Callable[[], T], patience: float) -> T:
    def failed(error: OSError, seconds: float) -> None:
        global _last_warning  # Many threads wait for one store.
        if seconds > 5 and time.monotonic() > _last_warning + 60:
            _last_warning = time.monotonic()
            _log.warning("Waiting for the data, for up to %d s: %s", patience - seconds, error)

    return buckets.insist(request, patience, failed)


@dataclasses.dataclass(eq=False)
class RemoteFile:
    """`open` brings it into the cache whole. `read` fetches a part, and keeps nothing."""

    store: CorpusBucket | Hub
    entry: Entry
    cache: DiskCache
    _checked: bool = False

    def __str__(self) -> str:
        return f"{self.store.root}/{self.entry.key}"

    @property
    def name(self) -> str:
        return self.entry.key.rpartition("/")[2]

    @property
    def _cached(self) -> str:
        return hashlib.sha256(f"{self} {self.entry.version}".encode()).hexdigest()

    def read(self, start: int, stop: int) -> bytes:
        def request() -> bytes:
            if len(content := self.store.read(self.entry, start, stop)) != stop - start:
                raise buckets.StoreDown(f"{self} came cut short")
            return content

        return _insist(request, PATIENCE)

    def chunks(self) -> Iterator[bytes]:
        """All of it. An outage costs only the chunk that it interrupts."""
        for at in range(0, self.entry.size, _RANGE):
            yield self.read(at, min(at + _RANGE, self.entry.size))

    def damaged(self) -> UserError:
        return UserError(f"{self} does not match its checksum, {TRIES} times. Upload it again.")

    def __fspath__(self) -> str:
        path = self.cache.path(self._cached)
        if self._checked and self.cache.get(self._cached, 0, 1) is not None:
            return path
        version = f"sha256:{self.entry.sha256}" if self.entry.sha256 else self.entry.version
        kind, _, wanted = version.rpartition(":")
        is_md5 = not kind and re.fullmatch("[0-9a-f]{32}", wanted)
        good = {wanted} if kind in ("sha256", "git") or is_md5 else None
        for tries in range(TRIES + 1):
            if (found := self._checksum(path, kind)) and (good is None or found in good):
                self._checked = True
                return path
            # The ETag of an encrypted object only looks like an MD5. Two equal copies will do.
            if is_md5 and good and found and tries:
                good.add(found)
            if tries < TRIES:
                self.forget()
                self.cache.put(self._cached, self.entry.size, self.chunks(), self)
        self.forget()
        raise self.damaged()

    def _checksum(self, path: str, kind: str) -> str | None:
        digest = hashlib.new(
            {"sha256": "sha256", "git": "sha1"}.get(kind, "md5"), usedforsecurity=False
        )
        digest.update(b"blob %d\0" % self.entry.size if kind == "git" else b"")
        with contextlib.suppress(FileNotFoundError), open(path, "rb") as file:
            if os.fstat(file.fileno()).st_size == self.entry.size:
                os.utime(path)
                return hashlib.file_digest(file, lambda: digest).hexdigest()
        return None

    def forget(self) -> None:
        """Frees its place in the cache."""
        self.cache.remove(self._cached)


def _matches(pattern: Sequence[str], parts: Sequence[str]) -> bool:
    """Whether the pattern names this file, or a folder that it is in."""
    if not pattern or not parts:
        return not pattern
    if pattern[0] == "**":
        return _matches(pattern[1:], parts) or _matches(pattern, parts[1:])
    same = parts[0] == pattern[0] or fnmatch.fnmatchcase(parts[0], pattern[0])
    return same and _matches(pattern[1:], parts[1:])


def list_files(url: str, cache: DiskCache) -> list[RemoteFile]:
    """The files that a URL names, as a file, a folder or a pattern, but for hidden ones."""
    store = open_store(url)
    pattern = [part for part in url[len(store.root) :].split("/") if part]
    plain = next((i for i, part in enumerate(pattern) if re.search(r"[*\[]", part)), len(pattern))
    entries = _insist(lambda: store.entries("/".join(pattern[:plain])), FIRST_PATIENCE)
    files = [
        RemoteFile(store, entry, cache)
        for parts, entry in sorted((entry.key.split("/"), entry) for entry in entries)
        # Some programs write an empty object for each folder.
        if entry.size and _matches(pattern, parts) and not any(p[:1] == "." for p in parts[plain:])
    ]
    if not files:
        raise UserError(f"{url} does not exist, or is empty. Give a file, a folder or a pattern.")
    return files
