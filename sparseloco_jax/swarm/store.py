"""The shared store: write-once objects, with retries."""

import dataclasses
import os
import random
import re
import threading
import time
import urllib.parse
import uuid
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from datetime import timedelta
from pathlib import Path
from typing import Any, Protocol, TypeVar

import obstore
from obstore import exceptions

from sparseloco_jax.errors import UserError

T = TypeVar("T")
U = TypeVar("U")
TRANSFERS = 8
_SCHEMES = ("s3", "s3a", "gs", "az", "azure", "abfs", "abfss")
_SECRET = re.compile(r"(AWS|AZURE|GOOGLE)_.*(KEY|SECRET|TOKEN).*")
_REFUSALS = re.compile(
    "NoSuchBucket|ContainerNotFound|InvalidAccessKeyId|SignatureDoesNotMatch|AccessDenied|"
    "ExpiredToken|403 Forbidden|401 Unauthorized|Permission denied|Read-only file system|"
    "Not a directory|builder error|NotImplemented"
)


class StoreDown(OSError):
    """A request failed in a way that may pass. A write may or may not have happened."""


class Stopped(Exception):
    """The peer was told to stop while it waited."""


class Backend(Protocol):
    """Single attempts. Each may raise `StoreDown`."""

    def create(self, key: str, data: bytes) -> bool:
        """Writes the object unless it exists, and says whether it did."""

    def get(self, key: str, limit: int) -> bytes | None:
        """The object, None if it is absent, or no bytes if it is larger than `limit`."""

    def keys(self, prefix: str) -> list[str]: ...

    def delete(self, key: str) -> None: ...


@dataclasses.dataclass
class Clock:
    """All that a peer knows of time. Only differences are used, so peers need not agree."""

    stop: threading.Event = dataclasses.field(default_factory=threading.Event)

    def now(self) -> float:
        return time.monotonic()

    def sleep(self, seconds: float) -> None:
        if self.stop.wait(seconds):
            raise Stopped

    def parallel(self, function: Callable[[T], U], items: Iterable[T]) -> list[U]:
        items = list(items)
        if len(items) < 2:
            return list(map(function, items))
        with ThreadPoolExecutor(TRANSFERS) as pool:
            return list(pool.map(function, items))

    def background(self, function: Callable[[], None]) -> Callable[[], None]:
        """Starts `function`, and returns a function that waits for it."""
        done: Future[None] = Future()

        def run() -> None:
            try:
                function()
                done.set_result(None)
            except BaseException as error:
                done.set_exception(error)

        threading.Thread(target=run, daemon=True).start()
        return done.result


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


class Store:
    """A backend whose requests are repeated, with back-off, until their outcome is known."""

    def __init__(
        self,
        backend: Backend,
        clock: Clock | None = None,
        say: Callable[[str], None] = lambda _: None,
        patience: float = float("inf"),
    ) -> None:
        self.backend, self.clock, self.say = backend, clock or Clock(), say
        self._patience = patience
        self._complained = -float("inf")

    def _insist(self, request: Callable[[], T]) -> T:
        started, pause = self.clock.now(), 0.1
        while True:
            try:
                return request()
            except StoreDown as error:
                now = self.clock.now()
                if now - started >= self._patience:
                    raise UserError(
                        f"The store does not answer: {error}. Check its URL, and the endpoint and "
                        "credentials in the environment."
                    ) from None
                if now - started >= 1 and now - self._complained >= 30:
                    self._complained = now
                    self.say(f"The store does not answer, so this peer keeps trying: {error}")
            self.clock.sleep(pause * self.jitter())
            pause = min(2 * pause, 8)

    def jitter(self) -> float:
        """Keeps peers that failed together from coming back together."""
        return random.uniform(0.5, 1)

    def create(self, key: str, data: bytes, limit: int | None = None) -> bytes:
        """Writes the object unless it exists. Returns what is stored, whoever wrote it."""

        def request() -> bytes:
            if self.backend.create(key, data):
                return data
            # Perhaps by an earlier attempt of ours, whose answer was lost.
            stored = self.backend.get(key, len(data) if limit is None else limit)
            if stored is None:
                raise StoreDown(f"Another write to {key} is in progress.")
            return stored

        return self._insist(request)

    def get(self, key: str, limit: int) -> bytes | None:
        return self._insist(lambda: self.backend.get(key, limit))

    def settle(self, key: str, limit: int) -> bytes:
        """The object. If it is absent, an empty one takes its place, so all see it as absent."""
        found = self.get(key, limit)
        return self.create(key, b"", limit) if found is None else found

    def keys(self, prefix: str) -> list[str]:
        return sorted(self._insist(lambda: self.backend.keys(prefix)))

    def delete(self, key: str) -> None:
        self._insist(lambda: self.backend.delete(key))


def probe(store: Store) -> None:
    """Refuses a store that does not pick exactly one winner among writers of one key."""
    for _ in range(3):
        key = f"probes/{uuid.uuid4().hex}"

        def race(number: int, key: str = key) -> bytes:
            return store.create(key, bytes([number]))

        seen = {*store.clock.parallel(race, range(TRANSFERS)), race(TRANSFERS), store.get(key, 1)}
        listed = key in store.keys("probes")
        store.delete(key)
        if len(seen) != 1 or not listed:
            fault = "let several writers create one object" if listed else "lists new objects late"
            raise UserError(
                f"This store {fault}, so peers could not agree through it. Use one that honours "
                "create-if-absent (If-None-Match) and is strongly consistent."
            )
