"""The tokens of whatever some paths name: prepared folders, token files or raw files."""

import contextlib
import functools
import hashlib
import itertools
import logging
import os
from collections.abc import Sequence
from pathlib import Path, PurePath
from typing import NamedTuple

import numpy as np

from sparseloco_jax.data import flat
from sparseloco_jax.data.config import DEFAULT_VALIDATION_FRACTION, DataConfig
from sparseloco_jax.data.documents import Job, token_batches
from sparseloco_jax.data.files import (
    by_split,
    expand,
    find_files,
    has_records,
    kind,
    places,
    size_of,
    standard_library,
)
from sparseloco_jax.data.formats import characters, layouts
from sparseloco_jax.data.prepare import write_shards
from sparseloco_jax.data.remote.cache import DiskCache, cache_folder
from sparseloco_jax.data.remote.files import RemoteFile
from sparseloco_jax.data.remote.prepared import RemoteFolder
from sparseloco_jax.data.remote.streamed import Streamed
from sparseloco_jax.data.shards import INDEX, VERSION, Index, open_shards
from sparseloco_jax.data.text import File
from sparseloco_jax.data.tokenizer import Tokenizer, load_tokenizer
from sparseloco_jax.data.tokens import Tokens
from sparseloco_jax.data.usage import Origin, origins
from sparseloco_jax.errors import UserError

READING = ("text_field", "special_tokens", "token_dtype")
"""The settings that apply only to some kinds of file."""
IN_MEMORY_BYTES = 2**25
"""Raw files up to this total are tokenized at each start; more only once, into the cache."""

_log = logging.getLogger(__name__)


class Opened(NamedTuple):
    """Tokens before any share of them is held out."""

    tokens: Tokens
    origins: list[Origin]
    held_out: int
    """So many tokens at the end are the data set's own validation split."""
    digests: list[str]
    validation_fraction: float = DEFAULT_VALIDATION_FRACTION
    largest_token: int | None = None
    streamed: Streamed | None = None


class _Folder:
    """A prepared folder on this machine."""

    def __init__(self, path: Path) -> None:
        self.name, self.index = path, Index.read(path)

    def tokenizer(self) -> Tokenizer:
        return load_tokenizer(self.name)

    def tokens(self) -> Tokens:
        return open_shards(self.name, self.index)


class Source:
    """The paths of one corpus, found but not yet read. None stand for the standard library."""

    def __init__(self, paths: Sequence[str], config: DataConfig) -> None:
        self.name = ", ".join(paths) or "The standard library's source"
        self.paths, self.config, self._cache = paths, config, DiskCache(config.cache_gb)
        self.found = expand(paths, self._cache)
        self.remote = any(isinstance(found, list) for found in self.found)
        self.prepared: list[_Folder | RemoteFolder] = []
        others: list[object] = []
        for found in self.found:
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
    def files(self) -> list[File]:
        if not self.paths:
            return [*standard_library()]
        return find_files(self.paths, found=self.found)

    @functools.cached_property
    def _holds_tokens(self) -> bool:
        return {kind(file) for file in self.files} == {"tokens"}

    def heeds(self, name: str) -> bool:
        """Whether the tokens are as this setting asks, one of `READING`."""
        value, default = getattr(self.config, name), getattr(DataConfig(), name)
        if self.prepared and name == "token_dtype":
            return all(value in (default, folder.index.dtype) for folder in self.prepared)
        if self.prepared:
            return all(value == f.index.settings.get(name, default) for f in self.prepared)
        applies = {
            "text_field": has_records(self.files),
            "special_tokens": not self._holds_tokens,
            "token_dtype": self._holds_tokens,
        }
        return applies[name] or value == default

    def own_tokenizer(self) -> Tokenizer | None:
        """The one that the data brings with it."""
        if self.prepared:
            tokenizer = self.prepared[0].tokenizer()
            tokenizer.name = self.prepared[0].index.tokenizer
            return tokenizer
        return next(map(characters.character_tokenizer, self._vocabularies()), None)

    def _vocabularies(self) -> list[Path]:
        if self.remote or not self._holds_tokens:
            return []
        beside = (Path(file).with_name(characters.META) for file in self.files)
        return [path for path in dict.fromkeys(beside) if path.is_file()]

    def files_by_split(self) -> tuple[list[File], list[File]]:
        """The files to train on, and those that the data set holds out."""
        return by_split(self.files) if self.paths else (self.files, [])

    def folder_splits(self) -> list[str]:
        """What the name of each prepared folder says that it is for."""
        named = layouts.splits([PurePath(folder.name) for folder in self.prepared])
        return named if "train" in named else ["train"] * len(named)

    def job(self, train: list[File], held_out: list[File], tokenizer: Tokenizer) -> Job:
        field, special = self.config.text_field, self.config.special_tokens
        return Job(train + held_out, tokenizer, field, special, len(held_out))

    def flat_file(self, path: Path, tokenizer: Tokenizer) -> tuple[Tokens, str]:
        return flat.open_tokens(path, tokenizer, self.config.token_dtype)

    def open(self, tokenizer: Tokenizer) -> Opened:
        if self.prepared:
            return self._open_prepared(tokenizer)
        config, (train, held_out) = self.config, self.files_by_split()
        if self._holds_tokens:
            return self._open_flat(train, held_out, tokenizer)
        job = self.job(train, held_out, tokenizer)
        small = sum(map(size_of, job.files)) <= IN_MEMORY_BYTES
        if small and (opened := _in_memory(job, tell=bool(self.paths))):
            return opened
        if self.remote:
            own_split = bool(held_out) and not config.validation_fraction
            streamed = Streamed(job, self._cache, own_split)
            sample, own = streamed.sample, len(streamed.sample) * own_split
            return Opened(sample, streamed.origins, own, [streamed.digest], streamed=streamed)
        folder = cache_folder() / "shards" / f"{VERSION}-{job.digest()[:32]}"
        if not (folder / INDEX).exists():
            _log.warning("Tokenizing into %s, once. `sparseloco prepare` does this ahead.", folder)
        write_shards(job, folder, wait=True)
        return _joined([_Folder(folder)], ["train"])

    def _open_prepared(self, tokenizer: Tokenizer) -> Opened:
        for folder in self.prepared:
            index = folder.index
            if index.next_piece is not None:
                raise UserError(
                    f"{folder.name} is unfinished. Run the same `sparseloco prepare` again."
                )
            if (
                index.tokenizer_fingerprint or folder.tokenizer().fingerprint
            ) != tokenizer.fingerprint:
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
        return _joined(self.prepared, self.folder_splits())

    def _open_flat(self, train: list[File], held_out: list[File], tokenizer: Tokenizer) -> Opened:
        if self.remote:
            raise UserError(
                f"{self.name} holds another tool's token files, which are read only from a disk. "
                "Copy them there, or mount the bucket."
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
        pairs = [self.flat_file(Path(file), tokenizer) for file in train + held_out]
        tokens, counts = Tokens.joined(t for t, _ in pairs), [len(t) for t, _ in pairs]
        files = origins(tokens, places(train + held_out), counts)
        return Opened(tokens, files, sum(counts[len(train) :]), [digest for _, digest in pairs])


def _joined(folders: Sequence[_Folder | RemoteFolder], splits: Sequence[str]) -> Opened:
    """What each has to train on, and then what each holds out."""
    unused = "test" if "validation" in splits else None
    train: list[tuple[Tokens, list[Origin]]] = []
    held_out, indexes = train.copy(), []
    for folder, split in zip(folders, splits, strict=True):
        if split == unused:
            _log.warning("The test split is left out: %r", str(folder.name))
            continue
        indexes.append(index := folder.index)
        tokens = folder.tokens()
        cut = len(tokens) - index.held_out_tokens
        files = index.origins() or origins(tokens, ["", ""], [cut, index.held_out_tokens])
        first = sum(end <= cut for end in itertools.accumulate(file.tokens for file in files))
        (train if split == "train" else held_out).append((tokens.stretch(0, cut), files[:first]))
        held_out.append((tokens.stretch(cut, len(tokens)), files[first:]))
    known = [index.largest_token for index in indexes if index.largest_token is not None]
    return Opened(
        Tokens.joined(tokens for tokens, _ in train + held_out),
        [file for _, files in train + held_out for file in files],
        sum(len(tokens) for tokens, _ in held_out),
        [digest for index in indexes for digest in index.shard_sha256],
        indexes[0].validation_fraction,
        max(known) if len(known) == len(indexes) else None,
    )


def _in_memory(job: Job, tell: bool) -> Opened | None:
    """None if the files were small only because they are compressed."""
    parts, starts, digest, size, held_out, empty = [], [], hashlib.sha256(), 0, 0, 0
    file_tokens: list[int] = []
    for batch in token_batches(job):
        batch.count_into(file_tokens)
        parts.append(batch.tokens)
        starts.append(batch.starts + size)
        digest.update(batch.tokens.data)
        held_out, empty = held_out + batch.held_out, empty + batch.empty_documents
        if (size := size + len(batch.tokens)) > 4 * IN_MEMORY_BYTES:
            return None
    if empty and size and tell:
        _log.info("Empty documents in the data: %d.", empty)
    tokens = Tokens(parts, job.masked, np.concatenate(starts) if job.masked else None)
    return Opened(
        tokens, origins(tokens, places(job.files), file_tokens), held_out, [digest.hexdigest()]
    )
