"""Opens whatever `data.path` names as training and validation tokens."""

import dataclasses
import hashlib
import json
import logging
import os
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from sparseloco_jax.data import flat
from sparseloco_jax.data.config import DEFAULT_VALIDATION_FRACTION, DataConfig
from sparseloco_jax.data.documents import token_batches
from sparseloco_jax.data.files import expand, find_files, kind, standard_library
from sparseloco_jax.data.prepare import job_digest, write_shards
from sparseloco_jax.data.shards import INDEX, Index, map_shards
from sparseloco_jax.data.tokenizer import Tokenizer, load_tokenizer
from sparseloco_jax.data.tokens import Tokens
from sparseloco_jax.errors import UserError
from sparseloco_jax.hub import model_file

IN_MEMORY_BYTES = 2**25
"""Raw files up to this total are tokenized at each start; more only once, into the cache."""

_log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Corpus:
    """Tokens to train on, and others that are held out."""

    train: Tokens
    validation: Tokens
    tokenizer: Tokenizer
    fingerprint: str
    """Depends on the tokens and the split, and not on where the files are."""

    def check_model(self, vocab_size: int, pretrained: str | None = None) -> None:
        """Refuses a model that these tokens do not fit. `pretrained` names where it came from."""
        if pretrained is not None and model_file(pretrained, "tokenizer.json"):
            own = load_tokenizer(pretrained)
            if own.fingerprint != self.tokenizer.fingerprint:
                raise UserError(
                    f"The data uses the tokenizer {self.tokenizer.name!r}, which is not that of "
                    f"the model. Prepare it with --tokenizer {pretrained}, or give raw files with "
                    f"--data.tokenizer {pretrained}."
                )
        if vocab_size < self.tokenizer.vocab_size:
            raise UserError(
                f"The tokenizer {self.tokenizer.name!r} has {self.tokenizer.vocab_size} tokens, "
                f"and the model only {vocab_size}. Set --model.vocab-size "
                f"{self.tokenizer.vocab_size}."
            )


class _Source(NamedTuple):
    parts: list[np.ndarray]
    digests: list[str]
    tokenizer: Tokenizer
    validation_fraction: float = DEFAULT_VALIDATION_FRACTION


def open_corpus(
    config: DataConfig, *, tokenizer: Tokenizer | None = None, hold_out_all: bool = False
) -> Corpus:
    """Reads, or memory-maps, the corpus. It writes to the cache folder only.

    For evaluating a model, `tokenizer` replaces the config's, and `hold_out_all` makes every token
    a validation token.
    """
    if tokenizer is None and config.tokenizer != "bytes":
        tokenizer = load_tokenizer(config.tokenizer)
    paths = expand(config.path)
    if any(os.path.isfile(path / INDEX) for path in paths):
        source = _open_prepared(paths, tokenizer)
    else:
        files = find_files(config.path) if paths else standard_library()
        tokenizer = tokenizer or load_tokenizer("bytes")
        if files and all(kind(file) == "tokens" for file in files):
            source = _open_flat(files, tokenizer, config.token_dtype)
        else:
            source = _open_raw(files, tokenizer, config)

    fraction = config.validation_fraction or source.validation_fraction
    tokens, name = Tokens(source.parts), ", ".join(config.path) or "The standard library's source"
    if not len(tokens):
        raise UserError(f"{name} is empty. Give some text.")
    if len(tokens) <= config.sequence_length:
        raise UserError(
            f"{name} is too short: its {len(tokens):,} tokens do not fill one sequence of "
            f"{config.sequence_length}. Give more text, or a shorter sequence length."
        )
    train, validation = (Tokens([]), tokens) if hold_out_all else tokens.split(fraction)
    if not hold_out_all and min(len(train), len(validation)) <= config.sequence_length:
        raise UserError(
            f"{name} is too short: {len(train):,} training and {len(validation):,} validation "
            f"tokens, where each needs more than data.sequence_length ({config.sequence_length}). "
            "Give more text, or change data.sequence_length or data.validation_fraction."
        )
    identity = json.dumps([source.digests, len(validation)]).encode()
    return Corpus(train, validation, source.tokenizer, hashlib.sha256(identity).hexdigest())


def cache_folder() -> Path:
    """`$SPARSELOCO_CACHE`, or `sparseloco` in the user's cache folder."""
    user_cache = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache")
    return Path(os.environ.get("SPARSELOCO_CACHE") or user_cache / "sparseloco").expanduser()


def _open_prepared(folders: Sequence[Path], tokenizer: Tokenizer | None) -> _Source:
    parts, digests, indexes = [], [], []
    for folder in folders:
        if not (folder / INDEX).is_file():
            raise UserError(f"{folder} is not prepared, and other paths are. Prepare it too.")
        indexes.append(index := Index.read(folder))
        if index.next_piece is not None:
            raise UserError(f"{folder} is unfinished. Run the same `sparseloco prepare` again.")
        parts += map_shards(folder, index)
        digests += index.shard_sha256
    if tokenizer is None:
        tokenizer = load_tokenizer(folders[0])
        tokenizer.name = indexes[0].tokenizer
    for folder, index in zip(folders, indexes, strict=True):
        if index.tokenizer_fingerprint != tokenizer.fingerprint:
            raise UserError(
                f"{folder} was prepared with the tokenizer {index.tokenizer!r}, which differs from "
                f"{tokenizer.name!r}. Prepare it again with --tokenizer {tokenizer.name}."
            )
    return _Source(parts, digests, tokenizer, indexes[0].validation_fraction)


def _open_flat(files: Sequence[Path], tokenizer: Tokenizer, token_dtype: str) -> _Source:
    parts = [flat.map_tokens(file, tokenizer, token_dtype) for file in files]
    digests = [
        flat.checked_digest(file, part, tokenizer, cache_folder() / "digests")
        for file, part in zip(files, parts, strict=True)
    ]
    return _Source(parts, digests, tokenizer)


def _open_raw(files: Sequence[Path], tokenizer: Tokenizer, config: DataConfig) -> _Source:
    text_field = config.text_field
    if sum(file.stat().st_size for file in files) <= IN_MEMORY_BYTES:
        parts, digest, size, empty = [], hashlib.sha256(), 0, 0
        for batch in token_batches(files, tokenizer, text_field):
            parts.append(batch.tokens)
            digest.update(batch.tokens.data)
            empty += batch.empty_documents
            if (size := size + len(batch.tokens)) > 4 * IN_MEMORY_BYTES:
                break  # The files were small only because they are compressed.
        else:
            if empty and size and config.path:
                _log.info("Empty documents in the data: %d.", empty)
            return _Source(parts, [digest.hexdigest()], tokenizer)
    folder = cache_folder() / "shards" / job_digest(files, tokenizer, text_field)[:32]
    if not (folder / INDEX).exists():
        _log.warning("Tokenizing into %s, once. `sparseloco prepare` does this ahead.", folder)
    index = write_shards(files, folder, tokenizer, text_field, wait=True)
    return _Source(map_shards(folder, index), index.shard_sha256, tokenizer)
