"""A folder from `prepare` that lies elsewhere. Only the blocks that are read are fetched."""

import dataclasses
import hashlib
import logging
import os
import threading
from collections.abc import Sequence
from pathlib import Path

from sparseloco_jax.data.remote.cache import Blocks
from sparseloco_jax.data.remote.files import TRIES, RemoteFile
from sparseloco_jax.data.shards import BLOCK, INDEX, Index, in_blocks, shard_name
from sparseloco_jax.data.tokenizer import Tokenizer, from_files
from sparseloco_jax.data.tokens import Tokens
from sparseloco_jax.errors import UserError
from sparseloco_jax.hub import read_json

_log = logging.getLogger(__name__)


class RemoteFolder:
    """`files` are all that are in the folder at `url`."""

    def __init__(self, url: str, files: Sequence[RemoteFile]) -> None:
        self.name, self._files = url, {str(file)[len(url) + 1 :]: file for file in files}
        self.index = Index.parse(read_json(self._copy(INDEX)), f"{url}/{INDEX}")

    def _copy(self, name: str) -> Path | None:
        return Path(os.fspath(self._files[name])) if name in self._files else None

    def _read(self, name: str) -> bytes:
        if (file := self._files.get(name)) is None:
            raise UserError(f"{self.name}/{name} is missing. Upload all of the prepared folder.")
        wanted = self.index.other_sha256.get(name)
        entry = file.entry._replace(sha256=wanted or "unlisted")
        return Path(os.fspath(dataclasses.replace(file, entry=entry))).read_bytes()

    def tokenizer(self) -> Tokenizer:
        return from_files(self.name, self._copy("tokenizer.json"), self._copy, self.index.version)

    def tokens(self) -> Tokens:
        if self.index.version == 1:
            _log.warning(
                "%s has only a checksum for each whole shard, so each is fetched whole at first. "
                "Preparing it again would save that.",
                self.name,
            )
        shards = map(self._shard, range(len(self.index.shard_tokens)))
        return self.index.tokens(shards, self._read, self.name)

    def _shard(self, number: int) -> Blocks:
        count, dtype = self.index.shard_tokens[number], self.index.stored_dtype
        file = self._files.get(shard_name(number))
        if file is None or file.entry.size != count * dtype.itemsize:
            raise UserError(
                f"{self.name}/{shard_name(number)} is missing or does not hold its {count:,} "
                "tokens. Upload it again."
            )
        lock, known = threading.Lock(), list[bytes]()

        def sums() -> bytes:
            if not known:
                with lock:
                    known[:] = known or [self._sums(number, file)]
            return known[0]

        def fetch(block: int, name: str) -> bytes:
            for _ in range(TRIES):
                content = file.read(block * BLOCK, min((block + 1) * BLOCK, file.entry.size))
                if hashlib.sha256(content).hexdigest() == name:
                    file.cache.put(name, len(content), [content], file)
                    return content
            raise file.damaged()

        return Blocks(file.cache, count, dtype, sums, fetch)

    def _sums(self, number: int, file: RemoteFile) -> bytes:
        if self.index.version > 1:
            return self._read(shard_name(number, "sums"))
        whole = self.index.shard_sha256[number]
        name = hashlib.sha256(f"sums of {whole}".encode()).hexdigest()
        if (sums := file.cache.recall(name)) is not None:
            return sums
        for _ in range(TRIES):
            digest, found = hashlib.sha256(), []
            for block in in_blocks(file.chunks()):
                digest.update(block)
                found.append(hashlib.sha256(block).digest())
            if digest.hexdigest() == whole:
                file.cache.note(name, sums := b"".join(found))
                return sums
        raise file.damaged()
