"""Single requests to S3, GCS, Azure or a directory."""

import contextlib
import errno
import os
import urllib.parse
import uuid
from collections.abc import Callable
from pathlib import Path
from typing import Any, Literal, TypeVar

import obstore
from obstore import exceptions

from sparseloco_jax import buckets
from sparseloco_jax.errors import UserError

T = TypeVar("T")
_PASSING = {errno.EAGAIN, errno.EBUSY, errno.EIO, errno.EMFILE, errno.ENFILE, errno.ESTALE}
_PASSING |= {errno.EHOSTDOWN, errno.EHOSTUNREACH, errno.ENOTCONN, errno.ETIMEDOUT}


def is_web(url: str) -> bool:
    return url.startswith(("https://", "http://"))


def sync_folder(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno != errno.EINVAL:  # Some network file systems sync only files.
            raise
    finally:
        os.close(descriptor)


def _make(folder: Path, inside: Path | None = None) -> None:
    """Makes a folder and its parents, but never `inside`: a store that is gone stays gone."""
    if folder != inside and not folder.is_dir():
        _make(folder.parent, inside)
        folder.mkdir(exist_ok=True)
        sync_folder(folder.parent)


def _write(root: Path, key: str, data: bytes, *, replace: bool) -> bool:
    """Says whether it wrote the object, which appears whole or not at all, even after a power cut.

    obstore's own writes are never synced.
    """
    path = root / key
    # obstore lists no name that ends in # and digits.
    partial = path.with_name(f"{path.name}#{uuid.uuid4().int % 10**18}")
    try:
        _make(path.parent, root)
        with partial.open("xb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        try:
            (os.replace if replace else os.link)(partial, path)
        except FileExistsError:
            return False
        sync_folder(path.parent)
        return True
    except OSError as error:
        kind = buckets.StoreDown if error.errno in _PASSING else UserError
        raise kind(f"Cannot write {path}: {error.strerror}.") from None
    finally:
        with contextlib.suppress(OSError):
            partial.unlink()


class Bucket:
    """Implements `store.Backend`."""

    def __init__(self, url: str, *, make: bool = False, **options: Any) -> None:
        """`options` take the place of what the environment says of an S3 store."""
        buckets.refuse_credentials(url)
        scheme, _, place = url.partition("://") if "://" in url else ("", "", url)
        if not place or scheme not in (*buckets.SCHEMES, "https", "http", "file", ""):
            raise UserError(
                f"A store is s3://BUCKET/PATH, gs://…, az://…, a directory, or to read it only, "
                f"https://…; not {url!r}. For an S3-compatible server, put its address in "
                "AWS_ENDPOINT_URL."
            )
        self._url, self.lists = url, not is_web(url)
        self._root: Path | None = None
        self._store: Any
        if make and is_web(url):
            raise self._read_only()
        if scheme in buckets.SCHEMES or is_web(url):
            self._store = buckets.open_bucket(url, "swarm", **options)
            self._uploads = buckets.open_bucket(url, "swarm", uploads=True, **options)
            return
        self._root = Path(urllib.parse.unquote(place) if scheme else url).expanduser().absolute()
        try:
            if make:
                _make(self._root)
            if not self._root.is_dir():
                raise UserError(f"There is no swarm at {url}: no such directory.")
            self._store = obstore.store.LocalStore(self._root)
        except (exceptions.BaseError, OSError) as error:
            raise UserError(f"Cannot open the store {url}: {buckets.scrub(str(error))}") from None

    def _read_only(self) -> UserError:
        return UserError(
            f"{self._url} can only be read. To write to the store, name it as s3://BUCKET/PATH, "
            "and put an S3-compatible server's address in AWS_ENDPOINT_URL."
        )

    def _request(self, request: Callable[[], T]) -> T:
        """For requests to which "no such object" is no answer."""
        try:
            return buckets.attempt(self._url, request)
        except FileNotFoundError as error:
            raise UserError(f"The store {self._url} does not exist. It said: {error}") from None

    def _put(self, key: str, data: bytes, mode: Literal["create", "overwrite"]) -> bool:
        if is_web(self._url):
            raise self._read_only()
        if self._root:
            return _write(self._root, key, data, replace=mode == "overwrite")

        def put() -> bool:
            try:
                obstore.put(self._uploads, key, data, mode=mode, use_multipart=False)
            except (exceptions.AlreadyExistsError, exceptions.PreconditionError):
                return False
            return True

        return self._request(lambda: buckets.upload(put, len(data)))

    def create(self, key: str, data: bytes) -> bool:
        return self._put(key, data, "create")

    def replace(self, key: str, data: bytes) -> None:
        self._put(key, data, "overwrite")

    def _unless_absent(self, request: Callable[[], T]) -> T | None:
        def asked() -> T | None:
            try:
                return request()
            except exceptions.PermissionDeniedError:
                if is_web(self._url):  # With no right to list, S3 says that of what is absent.
                    return None
                raise

        try:
            return buckets.attempt(self._url, asked)
        except FileNotFoundError:
            return None

    def get(self, key: str, limit: int) -> bytes | None:
        def request() -> bytes:
            result = obstore.get(self._store, key)
            return bytes(result.bytes()) if result.meta["size"] <= limit else b""

        return self._unless_absent(request)

    def written(self, key: str) -> float | None:
        found = self._unless_absent(lambda: obstore.head(self._store, key))
        return found["last_modified"].timestamp() if found else None

    def keys(self, prefix: str) -> list[str]:
        return self._request(
            lambda: [found["path"] for found in obstore.list(self._store, prefix).collect()]
        )

    def delete(self, key: str) -> None:
        if is_web(self._url):
            raise self._read_only()
        with contextlib.suppress(FileNotFoundError):
            buckets.attempt(self._url, lambda: obstore.delete(self._store, key))
