"""Single requests to S3, GCS, Azure or a directory."""

import contextlib
import urllib.parse
from collections.abc import Callable
from pathlib import Path
from typing import Any, Literal, TypeVar

import obstore
from obstore import exceptions

from sparseloco_jax import buckets
from sparseloco_jax.errors import UserError
from sparseloco_jax.swarm.store import directory

T = TypeVar("T")


class Bucket:
    """Implements `retries.Backend`."""

    def __init__(self, url: str, *, make: bool = False) -> None:
        buckets.refuse_credentials(url)
        scheme, _, place = url.partition("://") if "://" in url else ("", "", url)
        if not place or scheme not in (*buckets.SCHEMES, "file", ""):
            raise UserError(
                f"A store is s3://BUCKET/PATH, gs://…, az://… or a directory, not {url!r}. For "
                "an S3-compatible server, put its address in AWS_ENDPOINT_URL."
            )
        self._url = url
        self._root: Path | None = None
        self._store: Any
        if scheme in buckets.SCHEMES:
            self._store = buckets.open_bucket(url, "swarm")
            self._uploads = buckets.open_bucket(url, "swarm", uploads=True)
            return
        self._root = Path(urllib.parse.unquote(place) if scheme else url).expanduser().absolute()
        try:
            if make:
                directory.make(self._root)
            if not self._root.is_dir():
                raise UserError(f"There is no swarm at {url}: no such directory.")
            self._store = obstore.store.LocalStore(self._root)
        except (exceptions.BaseError, OSError) as error:
            raise UserError(f"Cannot open the store {url}: {buckets.scrub(str(error))}") from None

    def _request(self, request: Callable[[], T]) -> T:
        """For requests to which "no such object" is no answer."""
        try:
            return buckets.attempt(self._url, request)
        except FileNotFoundError as error:
            raise UserError(f"The store {self._url} does not exist. It said: {error}") from None

    def _put(self, key: str, data: bytes, mode: Literal["create", "overwrite"]) -> bool:
        if self._root:
            return directory.write(self._root, key, data, replace=mode == "overwrite")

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

    def get(self, key: str, limit: int) -> bytes | None:
        def request() -> bytes:
            result = obstore.get(self._store, key)
            return bytes(result.bytes()) if result.meta["size"] <= limit else b""

        try:
            return buckets.attempt(self._url, request)
        except FileNotFoundError:
            return None

    def keys(self, prefix: str) -> list[str]:
        return self._request(
            lambda: [found["path"] for found in obstore.list(self._store, prefix).collect()]
        )

    def delete(self, key: str) -> None:
        with contextlib.suppress(FileNotFoundError):
            buckets.attempt(self._url, lambda: obstore.delete(self._store, key))
