"""A folder from `prepare` that lies elsewhere. Only the blocks that are read are fetched."""

import dataclasses
import hashlib
import os
import threading
from collections.abc import Sequence
from pathlib import Path

from sparseloco_jax.data.remote.cache import CachedTokens
from sparseloco_jax.data.remote.files import TRIES, RemoteFile
from sparseloco_jax.data.shards import BLOCK, INDEX, Index, block_sums, in_blocks, shard_name
from sparseloco_jax.data.tokenizer import Tokenizer, from_files
from sparseloco_jax.data.tokens import Tokens
from sparseloco_jax.errors import UserError
from sparseloco_jax.hub import read_json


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
        return from_files(self.name, self._copy("tokenizer.json"), self._copy)

    def tokens(self) -> Tokens:
        shards = map(self._shard, range(len(self.index.shard_tokens)))
        return self.index.tokens(shards, self._read, self.name)

    def _shard(self, number: int) -> CachedTokens:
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

        # A small cache would drop the blocks that were fetched ahead before they are read.
        together = max(min(file.store.least_request, file.cache.limit // 256) // BLOCK, 1)

        def fetch(block: int, name: str) -> bytes:
            first, wanted = block - block % together, None
            for _ in range(TRIES):
                content = file.read(first * BLOCK, min((first + together) * BLOCK, file.entry.size))
                for number, piece in enumerate(in_blocks([content]), first):
                    if (found := hashlib.sha256(piece).digest()) == sums()[32 * number :][:32]:
                        file.cache.put(found.hex(), len(piece), [piece], file)
                        wanted = piece if number == block else wanted
                if wanted is not None:
                    return wanted
            raise file.damaged()

        return CachedTokens(file.cache, count, dtype, sums, fetch, together)

    def _sums(self, number: int, file: RemoteFile) -> bytes:
        if (name := shard_name(number, "sums")) in self.index.other_sha256:
            return self._read(name)
        whole = self.index.shard_sha256[number]
        name = hashlib.sha256(f"sums of {whole}".encode()).hexdigest()
        if (sums := file.cache.recall(name)) is not None:
            return sums
        for _ in range(TRIES):
            if (sums := block_sums(file.chunks(), whole)) is not None:
                file.cache.note(name, sums)
                return sums
        raise file.damaged()
