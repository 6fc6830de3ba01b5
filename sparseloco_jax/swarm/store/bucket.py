"""Single requests to S3, GCS, Azure or a directory."""

import os
import re
import urllib.parse
from collections.abc import Callable
from datetime import timedelta
from pathlib import Path
from typing import Any, TypeVar

import obstore
from obstore import exceptions

from sparseloco_jax.errors import UserError
from sparseloco_jax.swarm.store.retries import StoreDown

T = TypeVar("T")
_SCHEMES = ("s3", "s3a", "gs", "az", "azure", "abfs", "abfss")
_SECRET = re.compile(r"(AWS|AZURE|GOOGLE)_.*(KEY|SECRET|TOKEN).*")
_REFUSALS = re.compile(
    "NoSuchBucket|ContainerNotFound|InvalidAccessKeyId|SignatureDoesNotMatch|AccessDenied|"
    "ExpiredToken|403 Forbidden|401 Unauthorized|Permission denied|Read-only file system|"
    "Not a directory|builder error|NotImplemented"
)


def scrub(text: str) -> str:
    """One line of a store's complaint, without query strings or credentials."""
    for name, value in os.environ.items():
        if _SECRET.fullmatch(name) and len(value) >= 4:
            text = text.replace(value, "***")
    text = re.sub(r"\?[^\s\"']+=[^\s\"']+", "", text.partition("Debug source")[0])
    return " ".join("".join(c if c.isprintable() else " " for c in text).split())[:400]


class Bucket:
    """S3, GCS, Azure or a directory. Credentials come from the environment."""

    def __init__(self, url: str, *, make: bool = False) -> None:
        if re.search(r"://([^/]*:.*@|.*\?)", url, re.DOTALL):
            raise UserError(
                "The store's URL must hold no credentials. Put them in the environment, for "
                "example in AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY."
            )
        scheme, _, place = url.partition("://") if "://" in url else ("", "", url)
        if not place or scheme not in (*_SCHEMES, "file", ""):
            raise UserError(
                f"A store is s3://BUCKET/PATH, gs://…, az://… or a directory, not {url!r}. For "
                "an S3-compatible server, put its address in AWS_ENDPOINT_URL."
            )
        self._url = url
        try:
            if scheme in _SCHEMES:
                # No limit on a whole request, which may be long on a slow link; only on silence.
                options: Any = {"timeout": timedelta(days=1), "read_timeout": timedelta(minutes=5)}
                if os.environ.get("AWS_ENDPOINT_URL", "").startswith("http://"):
                    options["allow_http"] = True
                self._store = obstore.store.from_url(
                    url, client_options=options, retry_config={"max_retries": 0}
                )
            else:
                path = Path(urllib.parse.unquote(place) if scheme else url).expanduser()
                if not make and not path.is_dir():
                    raise UserError(f"There is no swarm at {url}: no such directory.")
                self._store = obstore.store.LocalStore(path.absolute(), mkdir=make)
        except UserError:
            raise
        except (exceptions.BaseError, OSError, ValueError) as error:
            raise UserError(f"Cannot open the store {url}: {scrub(str(error))}") from None

    def _request(self, request: Callable[[], T]) -> T:
        try:
            return request()
        except (exceptions.BaseError, OSError, NotImplementedError) as error:
            reason = scrub(str(error))
            refused = exceptions.PermissionDeniedError, exceptions.UnauthenticatedError
            if isinstance(error, (*refused, NotImplementedError)) or _REFUSALS.search(str(error)):
                raise UserError(
                    f"The store {self._url} refused a request. Check the bucket's name, and the "
                    f"credentials and endpoint in the environment. It said: {reason}"
                ) from None
            raise StoreDown(reason) from None

    def create(self, key: str, data: bytes) -> bool:
        def request() -> bool:
            try:
                obstore.put(self._store, key, data, mode="create", use_multipart=False)
            except (exceptions.AlreadyExistsError, exceptions.PreconditionError):
                return False
            return True

        return self._request(request)

    def get(self, key: str, limit: int) -> bytes | None:
        def request() -> bytes | None:
            try:
                result = obstore.get(self._store, key)
                return bytes(result.bytes()) if result.meta["size"] <= limit else b""
            except (FileNotFoundError, exceptions.NotFoundError) as error:
                if _REFUSALS.search(str(error)):
                    raise
                return None

        return self._request(request)

    def keys(self, prefix: str) -> list[str]:
        return self._request(
            lambda: [found["path"] for found in obstore.list(self._store, prefix).collect()]
        )

    def delete(self, key: str) -> None:
        def request() -> None:
            try:
                obstore.delete(self._store, key)
            except (FileNotFoundError, exceptions.NotFoundError):
                return

        self._request(request)
