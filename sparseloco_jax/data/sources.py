"""The tokens of whatever some paths name: prepared folders, token files or raw files."""

import contextlib
import functools
import hashlib
import logging
import os
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from sparseloco_jax.data import flat
from sparseloco_jax.data.config import DEFAULT_VALIDATION_FRACTION, DataConfig
from sparseloco_jax.data.documents import Job, token_batches
from sparseloco_jax.data.files import (
    by_split,
    expand,
    find_files,
    kind,
    size_of,
    standard_library,
)
from sparseloco_jax.data.formats import characters
from sparseloco_jax.data.prepare import write_shards
from sparseloco_jax.data.remote.cache import Cache, cache_folder
from sparseloco_jax.data.remote.files import RemoteFile
from sparseloco_jax.data.remote.prepared import RemoteFolder
from sparseloco_jax.data.remote.streamed import Streamed
from sparseloco_jax.data.shards import INDEX, Index, map_shards
from sparseloco_jax.data.text import File
from sparseloco_jax.data.tokenizer import Tokenizer, load_tokenizer
from sparseloco_jax.data.tokens import Tokens
from sparseloco_jax.errors import UserError

IN_MEMORY_BYTES = 2**25
"""Raw files up to this total are tokenized at each start; more only once, into the cache."""

_log = logging.getLogger(__name__)


class Opened(NamedTuple):
    """Tokens before any share of them is held out."""

    tokens: Tokens
    held_out: Tokens
    """The data set's own validation split, if it has one."""
    digests: list[str]
    validation_fraction: float = DEFAULT_VALIDATION_FRACTION
    largest_token: int | None = None
    streamed: Streamed | None = None


class _Folder:
    """A prepared folder on this machine."""

    def __init__(self, path: Path) -> None:
        self.name, self.index = path, Index.read(path)

    def tokenizer(self) -> Tokenizer:
        return load_tokenizer(self.name, self.index.version)

    def tokens(self) -> Tokens:
        return map_shards(self.name, self.index)


class Source:
    """The paths of one corpus, found but not yet read. None stand for the standard library."""

    def __init__(self, paths: Sequence[str], config: DataConfig) -> None:
        self.name = ", ".join(paths) or "The standard library's source"
        self._paths, self._config, self._cache = paths, config, Cache(config.cache_gb)
        self._found = expand(paths, self._cache)
        self.remote = any(isinstance(found, list) for found in self._found)
        self.prepared: list[_Folder | RemoteFolder] = []
        others: list[object] = []
        for found in self._found:
            if isinstance(found, list):
                others += self._add_remote_folders(found)
            elif os.path.isfile(found / INDEX):
                self.prepared.append(_Folder(found))
            else:
                others.append(found)
        if self.prepared and others:
            raise UserError(
                f"{others[0]} is not prepared, and other paths are. Prepare it too, or make it a "
                "corpus of its own with --data.weights."
            )

    def _add_remote_folders(self, files: list[RemoteFile]) -> list[RemoteFile]:
        """Gives the files that are in none."""
        for url in [str(file).rpartition("/")[0] for file in files if file.name == INDEX]:
            inside = [file for file in files if str(file).startswith(f"{url}/")]
            self.prepared.append(RemoteFolder(url, inside))
            files = [file for file in files if not str(file).startswith(f"{url}/")]
        return files

    @functools.cached_property
    def _files(self) -> list[File]:
        if not self._paths:
            return [*standard_library()]
        return find_files(self._paths, rules=self._config.rules, found=self._found)

    @functools.cached_property
    def _holds_tokens(self) -> bool:
        return {kind(file, self._config.rules) for file in self._files} == {"tokens"}

    def own_tokenizer(self) -> Tokenizer | None:
        """The one that the data brings with it."""
        if self.prepared:
            tokenizer = self.prepared[0].tokenizer()
            tokenizer.name = self.prepared[0].index.tokenizer
            return tokenizer
        return next(map(characters.character_tokenizer, self._vocabularies()), None)

    def _vocabularies(self) -> list[Path]:
        if self._config.rules == 1 or self.remote or not self._holds_tokens:
            return []
        beside = (Path(file).with_name(characters.META) for file in self._files)
        return [path for path in dict.fromkeys(beside) if path.is_file()]

    def open(self, tokenizer: Tokenizer) -> Opened:
        if self.prepared:
            return self._open_prepared(tokenizer)
        config, tokenizer = self._config, tokenizer.by_rules(self._config.rules)
        train, held_out = by_split(self._files, config.rules) if self._paths else (self._files, [])
        if self._holds_tokens:
            return self._open_flat(train, held_out, tokenizer)
        job = Job(
            train + held_out, tokenizer, config.text_field, config.special_tokens, len(held_out)
        )
        small = sum(map(size_of, job.files)) <= IN_MEMORY_BYTES
        if small and (opened := _in_memory(job, tell=bool(self._paths))):
            return opened
        if self.remote:
            fraction = config.validation_fraction or (
                None if held_out else DEFAULT_VALIDATION_FRACTION
            )
            streamed = Streamed(job, self._cache, fraction)
            return Opened(
                streamed.sample, streamed.validation, [streamed.digest], streamed=streamed
            )
        folder = cache_folder() / "shards" / job.digest()[:32]
        if not (folder / INDEX).exists():
            _log.warning("Tokenizing into %s, once. `sparseloco prepare` does this ahead.", folder)
        write_shards(job, folder, wait=True)
        return _joined([_Folder(folder)])

    def _open_prepared(self, tokenizer: Tokenizer) -> Opened:
        for folder in self.prepared:
            index = folder.index
            if index.next_piece is not None:
                raise UserError(
                    f"{folder.name} is unfinished. Run the same `sparseloco prepare` again."
                )
            if index.tokenizer_fingerprint != tokenizer.by_rules(index.version).fingerprint:
                raise UserError(
                    f"{folder.name} was prepared with the tokenizer {index.tokenizer!r}, which "
                    f"differs from {tokenizer.name!r}. Prepare it again with --tokenizer "
                    f"{tokenizer.name}."
                )
            if index.masked != self.prepared[0].index.masked:
                raise UserError(
                    f"Of {self.prepared[0].name} and {folder.name}, only one is plain text. Mix "
                    "them with --data.weights."
                )
        return _joined(self.prepared)

    def _open_flat(self, train: list[File], held_out: list[File], tokenizer: Tokenizer) -> Opened:
        if self.remote:
            raise UserError(
                f"{self.name} holds another tool's token files, which are memory-mapped. Copy them "
                "to a disk, or mount the bucket."
            )
        for path in self._vocabularies():
            own = tokenizer  # Other programs keep other things under this name.
            with contextlib.suppress(UserError):
                own = characters.character_tokenizer(path)
            if not own.agrees_with(tokenizer):
                raise UserError(
                    f"The tokens beside {path} are its characters, not those of "
                    f"{tokenizer.name!r}. Give the text itself, or train a new model with no "
                    "--data.tokenizer."
                )
        dtype, notes = self._config.token_dtype, cache_folder() / "digests"
        pairs = [flat.open_tokens(Path(f), tokenizer, dtype, notes) for f in train + held_out]
        parts, cut = [tokens for tokens, _ in pairs], len(train)
        return Opened(Tokens.joined(parts[:cut]), Tokens.joined(parts[cut:]), [d for _, d in pairs])


def _apart(tokens: Tokens, held_out: int) -> tuple[Tokens, Tokens]:
    cut = len(tokens) - held_out
    return (
        (tokens.stretch(0, cut), tokens.stretch(cut, len(tokens)))
        if held_out
        else (tokens, Tokens([]))
    )


def _joined(folders: Sequence[_Folder | RemoteFolder]) -> Opened:
    indexes = [folder.index for folder in folders]
    pairs = [_apart(folder.tokens(), folder.index.held_out_tokens) for folder in folders]
    tokens, held_out = map(Tokens.joined, zip(*pairs, strict=True))
    digests = [digest for index in indexes for digest in index.shard_sha256]
    known = [index.largest_token for index in indexes if index.largest_token is not None]
    largest = max(known) if len(known) == len(indexes) else None
    return Opened(tokens, held_out, digests, indexes[0].validation_fraction, largest)


def _in_memory(job: Job, tell: bool) -> Opened | None:
    """None if the files were small only because they are compressed."""
    parts, starts, digest, size, held_out, empty = [], [], hashlib.sha256(), 0, 0, 0
    for batch in token_batches(job):
        parts.append(batch.tokens)
        starts.append(batch.starts + size)
        digest.update(batch.tokens.data)
        held_out, empty = held_out + batch.held_out, empty + batch.empty_documents
        if (size := size + len(batch.tokens)) > 4 * IN_MEMORY_BYTES:
            return None
    if empty and size and tell:
        _log.info("Empty documents in the data: %d.", empty)
    tokens = Tokens(parts, job.masked, np.concatenate(starts) if job.masked else None)
    return Opened(*_apart(tokens, held_out), [digest.hexdigest()])
