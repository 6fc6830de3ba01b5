"""Tokenizes files into a folder of shards, and picks up where an interrupted job stopped."""

import hashlib
import json
import os
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import filelock

from sparseloco_jax.data.config import DEFAULT_VALIDATION_FRACTION
from sparseloco_jax.data.documents import Batch, token_batches
from sparseloco_jax.data.files import find_files, stamps
from sparseloco_jax.data.shards import INDEX, Index, map_shards, shard_path
from sparseloco_jax.data.tokenizer import Tokenizer, load_tokenizer
from sparseloco_jax.errors import UserError

SHARD_TOKENS = 2**28
_LOCK = ".prepare.lock"

OnProgress = Callable[[int, int, int], None]
"""Called with the input bytes in finished files, the input bytes in all, and the tokens so far."""


def prepare(
    inputs: Sequence[str | Path],
    out: Path,
    *,
    tokenizer: str = "bytes",
    text_field: str = "text",
    validation_fraction: float = DEFAULT_VALIDATION_FRACTION,
    shard_tokens: int = SHARD_TOKENS,
    on_progress: OnProgress | None = None,
) -> Index:
    """Writes the tokens of `inputs` to `out`, a shard each time `shard_tokens` are reached."""
    if not 0 < validation_fraction < 1:
        raise UserError(
            f"--validation-fraction must be between 0 and 1, not {validation_fraction}."
        )
    if shard_tokens < 1:
        raise UserError(f"--shard-tokens must be positive, not {shard_tokens}.")
    if out.exists() and not (out / INDEX).is_file() and _holds_other_files(out):
        raise UserError(f"{out} already holds something else. Choose a new or empty --out.")
    files, loaded = find_files(inputs, ignore=out), load_tokenizer(tokenizer)
    return write_shards(
        files, out, loaded, text_field, validation_fraction, shard_tokens, on_progress
    )


def _holds_other_files(out: Path) -> bool:
    return not out.is_dir() or any(not path.name.startswith(".") for path in out.iterdir())


def job_digest(files: Sequence[Path], tokenizer: Tokenizer, text_field: str) -> str:
    """Changes when the tokens of these files may have."""
    digest = hashlib.sha256(json.dumps([stamps(files), text_field]).encode())
    for content in tokenizer.files().values():
        digest.update(content)
    return digest.hexdigest()


def write_shards(
    files: Sequence[Path],
    out: Path,
    tokenizer: Tokenizer,
    text_field: str,
    validation_fraction: float = DEFAULT_VALIDATION_FRACTION,
    shard_tokens: int = SHARD_TOKENS,
    on_progress: OnProgress | None = None,
    *,
    wait: bool = False,
) -> Index:
    """`prepare` for a list of files. With `wait`, another process at the same job is waited for."""
    fresh = Index(
        tokenizer=tokenizer.name,
        tokenizer_fingerprint=tokenizer.fingerprint,
        dtype=tokenizer.dtype.name,
        validation_fraction=validation_fraction,
        inputs=job_digest(files, tokenizer, text_field),
        next_piece=[0, 0],
    )
    try:
        out.mkdir(parents=True, exist_ok=True)
        with filelock.FileLock(out / _LOCK, timeout=-1 if wait else 0):
            index = _resume(out, fresh, files, tokenizer, text_field)
            if index.next_piece is not None:
                index.write(out)
                tokenizer.save(out)
                _fill(out, index, files, tokenizer, text_field, shard_tokens, on_progress)
            return index
    except filelock.Timeout as error:
        raise UserError(f"Another process is preparing {out}. Wait for it.") from error
    except OSError as error:
        raise UserError(f"Cannot write {out}: {error}. The same command resumes.") from error


def _resume(
    out: Path, fresh: Index, files: Sequence[Path], tokenizer: Tokenizer, text_field: str
) -> Index:
    if not (out / INDEX).exists() or not (index := Index.read(out)).shard_tokens:
        return fresh
    # Files that were not reached may have changed: mending a broken line loses no finished work.
    read = files if index.next_piece is None else files[: index.next_piece[0] + 1]
    same = index.inputs == job_digest(read, tokenizer, text_field)
    if not same or index.validation_fraction != fresh.validation_fraction:
        raise UserError(
            f"{out} was prepared from other files or settings, or a file has changed since. "
            "Choose another --out, or delete this one."
        )
    map_shards(out, index)
    return index


def _fill(
    out: Path,
    index: Index,
    files: Sequence[Path],
    tokenizer: Tokenizer,
    text_field: str,
    shard_tokens: int,
    on_progress: OnProgress | None,
) -> None:
    assert index.next_piece is not None
    sizes = [file.stat().st_size for file in files]
    file, piece = index.next_piece

    def reported() -> Iterator[Batch]:
        tokens = sum(index.shard_tokens)
        for batch in token_batches(files, tokenizer, text_field, (file, piece)):
            yield batch
            tokens += len(batch.tokens)
            if on_progress:
                on_progress(sum(sizes[: batch.next_piece[0]]), sum(sizes), tokens)

    batches = reported()
    while index.next_piece is not None:
        _write_shard(out, index, batches, shard_tokens)
        if not index.shard_tokens:
            raise UserError(f"There is no text in {files[0]}{' or the rest' * (len(files) > 1)}.")
        read = files if index.next_piece is None else files[: index.next_piece[0] + 1]
        index.inputs = job_digest(read, tokenizer, text_field)
        index.write(out)


def _write_shard(out: Path, index: Index, batches: Iterator[Batch], size: int) -> None:
    """Writes the next shard and enters it in `index`. Until that is saved, it does not count."""
    path, digest, count = shard_path(out, len(index.shard_tokens)), hashlib.sha256(), 0
    index.next_piece = None
    with open(path, "wb") as shard:
        for batch in batches:
            shard.write(batch.tokens.data)
            digest.update(batch.tokens.data)
            index.documents += batch.documents
            index.empty_documents += batch.empty_documents
            if (count := count + len(batch.tokens)) >= size:
                index.next_piece = list(batch.next_piece)
                break
        shard.flush()
        os.fsync(shard.fileno())
    if count:
        index.shard_tokens.append(count)
        index.shard_sha256.append(digest.hexdigest())
    else:
        path.unlink()
