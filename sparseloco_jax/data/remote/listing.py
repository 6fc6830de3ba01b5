"""The objects below a path in a bucket or on the hub, and one attempt at reading part of one."""

import functools
import re
import urllib.parse
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

from sparseloco_jax import buckets
from sparseloco_jax.errors import UserError, require

T = TypeVar("T")
_HUB = re.compile(r"hf://(datasets/)?([\w.-]+/[\w.-]+)(?:@(refs/\w+/\w+|[^/]+))?(?=/|$)")


class Entry(NamedTuple):
    key: str
    size: int
    version: str
    """Changes with the content. "sha256:…" and "git:…" are its checksum, and an ETag may be."""
    sha256: str | None = None
    """If something other than the store has told it."""


class CorpusBucket:
    """S3, GCS or Azure."""

    least_request = 0

    def __init__(self, url: str) -> None:
        self.root = "/".join(url.split("/")[:3])
        self._store = buckets.open_bucket(self.root, "data")

    def entries(self, path: str) -> list[Entry]:
        def request() -> list[Any]:
            found = self._store.list(path or None).collect()
            return found or ([self._store.head(path)] if path else [])

        try:
            found = buckets.attempt(self.root, request)
        except FileNotFoundError:
            return []
        return [Entry(item["path"], item["size"], _version(item)) for item in found]

    def read(self, entry: Entry, start: int, stop: int) -> bytes:
        def request() -> tuple[str, bytes]:
            result = self._store.get(entry.key, options={"range": (start, stop)})
            return _version(result.meta), bytes(result.bytes())

        try:
            version, content = buckets.attempt(self.root, request)
        except FileNotFoundError:
            version = None
        if version != entry.version:
            raise UserError(f"{self.root}/{entry.key} was changed or removed while it was in use.")
        return content


def _version(item: Any) -> str:
    return (item["e_tag"] or str(item["last_modified"].replace(microsecond=0))).strip('"')


class Hub:
    """One commit of a data set or a model, so that a push changes nothing under a run."""

    least_request = 2**22
    """Bytes. The hub limits the number of requests, and not their size."""

    def __init__(self, url: str) -> None:
        if not (match := _HUB.match(url)):
            raise UserError(
                f"A path on the hub is hf://datasets/OWNER/NAME[@REVISION]/…, not {url}."
            )
        self.root, self._name = match[0], match[2]
        self._kind = "dataset" if match[1] else "model"
        self._revision = match[3] and urllib.parse.unquote(match[3])
        self._hub = require("huggingface_hub", "hf")
        self._api = self._hub.HfApi()
        self._redirects: dict[str, str] = {}

    def _attempt(self, request: Callable[[], T]) -> T:
        try:
            return request()
        except Exception as error:  # The client passes on those of whichever HTTP library it uses.
            status = getattr(getattr(error, "response", None), "status_code", None)
            reason = f"{type(error).__name__}, status {status}" if status else type(error).__name__
            refused = status and status < 500 and status not in (408, 425, 429)
            if refused or isinstance(error, ValueError | self._hub.errors.OfflineModeIsEnabled):
                raise UserError(
                    f"The Hugging Face hub did not give {self.root} ({reason}). Check the name, "
                    "the revision and, if it is private or gated, HF_TOKEN."
                ) from None
            raise buckets.StoreDown(f"{self.root}: {reason}") from None

    @functools.cached_property
    def _commit(self) -> dict[str, str]:
        facts = self._api.repo_info(
            self._name, revision=self._revision, repo_type=self._kind, timeout=60, expand=["sha"]
        )
        return {"revision": facts.sha, "repo_type": self._kind}

    def entries(self, path: str) -> list[Entry]:
        def request() -> list[Any]:
            named = self._api.get_paths_info(self._name, [path], **self._commit) if path else []
            if path and all(hasattr(item, "size") for item in named):
                return named
            return [*self._api.list_repo_tree(self._name, path, recursive=True, **self._commit)]

        return [
            Entry(f.path, f.size, f"sha256:{f.lfs.sha256}" if f.lfs else f"git:{f.blob_id}")
            for f in self._attempt(request)
            if hasattr(f, "size")
        ]

    def read(self, entry: Entry, start: int, stop: int) -> bytes:
        wanted = {"Range": f"bytes={start}-{stop - 1}", "Accept-Encoding": "identity"}

        def get(url: str, headers: dict[str, str]) -> Any:
            return self._hub.get_session().get(
                url, headers=headers | wanted, follow_redirects=True, timeout=buckets.SILENCE
            )

        def request() -> bytes:
            # The hub sends a reader on to a signed address, where requests do not count against
            # the quota, until it expires. `HfFileSystem` would ask the hub again for each range.
            signed = self._redirects.get(entry.key)
            if not signed or 400 <= (reply := get(signed, {})).status_code < 429:
                url = self._hub.hf_hub_url(self._name, entry.key, **self._commit)
                reply = get(url, self._hub.utils.build_hf_headers())
                public = reply.history and "authorization" not in reply.request.headers
                self._redirects[entry.key] = str(reply.url) if public else ""
            reply.raise_for_status()
            return reply.content if reply.status_code == 206 else reply.content[start:stop]

        return self._attempt(request)


def open_store(url: str) -> CorpusBucket | Hub:
    buckets.refuse_credentials(url)
    if (scheme := url.partition("://")[0]) not in (*buckets.SCHEMES, "hf"):
        raise UserError(
            f"Data is read from a path, s3://…, gs://…, az://… or hf://…, not {url!r}. For an "
            "S3-compatible server, put its address in AWS_ENDPOINT_URL."
        )
    return Hub(url) if scheme == "hf" else CorpusBucket(url)
