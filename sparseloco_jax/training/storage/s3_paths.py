"""Paths in an S3 bucket, with the few methods that checkpoints use. A folder is a prefix."""

import dataclasses
import logging
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from sparseloco_jax import buckets
from sparseloco_jax.errors import UserError

T = TypeVar("T")
PATIENCE = 900.0
"""Seconds for which a request is repeated during an outage."""
_answered: set[str] = set()
_log = logging.getLogger(__name__)


class _Connection:
    def __init__(self, url: str) -> None:
        self.url = url
        self.store = buckets.open_bucket(url, "buckets")
        self.uploads = buckets.open_bucket(url, "buckets", uploads=True)

    def ask(self, request: Callable[[], T]) -> T:
        """A store that has never answered is more likely mistyped than down."""

        def failed(error: Exception, seconds: float) -> None:
            if self.url in _answered and seconds > 30:
                _log.warning("%s has not answered for %.0f s: %s", self.url, seconds, error)

        patience = PATIENCE if self.url in _answered else min(PATIENCE, 20)
        try:
            result = buckets.insist(lambda: buckets.attempt(self.url, request), patience, failed)
        except UserError as error:  # A ValueError, which would be taken for a damaged checkpoint.
            raise OSError(str(error)) from None
        _answered.add(self.url)
        return result


@dataclasses.dataclass(frozen=True)
class S3Path:
    bucket: str
    key: str
    _connection: _Connection = dataclasses.field(compare=False, repr=False)

    @classmethod
    def of(cls, url: str) -> "S3Path":
        buckets.refuse_credentials(url)
        bucket, *parts = url.removeprefix("s3://").split("/")
        return cls(bucket, "/".join(filter(None, parts)), _Connection(f"s3://{bucket}"))

    def __str__(self) -> str:
        return f"s3://{self.bucket}/{self.key}".rstrip("/")

    def __truediv__(self, name: str) -> "S3Path":
        return dataclasses.replace(self, key=f"{self.key}/{name}".lstrip("/"))

    @property
    def name(self) -> str:
        return self.key.rpartition("/")[2]

    @property
    def parent(self) -> "S3Path":
        return dataclasses.replace(self, key=self.key.rpartition("/")[0])

    def _ask(self, request: Callable[[Any], T]) -> T:
        return self._connection.ask(lambda: request(self._connection.store))

    def read_bytes(self) -> bytes:
        return self._ask(lambda store: bytes(store.get(self.key).bytes()))

    def write_bytes(self, data: bytes) -> None:
        def put() -> None:
            self._connection.uploads.put(self.key, data, use_multipart=False)

        self._connection.ask(lambda: buckets.upload(put, len(data)))

    def copy(self, target: "S3Path") -> None:
        self._ask(lambda store: store.copy(self.key, target.key))

    def unlink(self, missing_ok: bool = True) -> None:
        """S3 does not say whether there was such an object."""
        self._ask(lambda store: store.delete(self.key))

    def iterdir(self) -> Iterator["S3Path"]:
        found = self._ask(lambda store: store.list_with_delimiter(self.key or None))
        folders = (dataclasses.replace(self, key=key) for key in found["common_prefixes"])
        yield from filter(S3Path.is_dir, folders)  # Some servers go on listing an emptied one.
        keys = (item["path"] for item in found["objects"])
        yield from (dataclasses.replace(self, key=key) for key in keys if key != self.key)

    def is_dir(self) -> bool:
        return self._ask(lambda store: any(store.list(self.key or None, chunk_size=1)))

    def exists(self) -> bool:
        try:
            return bool(self._ask(lambda store: store.head(self.key)))
        except FileNotFoundError:
            return self.is_dir()

    def rmtree(self, missing_ok: bool = True) -> None:
        for item in self._ask(lambda store: store.list(self.key).collect()):
            dataclasses.replace(self, key=item["path"]).unlink()
