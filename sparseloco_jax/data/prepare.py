"""Tokenizes files into a folder of shards, and picks up where an interrupted job stopped."""

import hashlib
import math
import os
import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import filelock

from sparseloco_jax.atomic import write_atomically
from sparseloco_jax.data.config import (
    DEFAULT_CACHE_GB,
    DEFAULT_VALIDATION_FRACTION,
    SpecialTokens,
)
from sparseloco_jax.data.documents import Job, TokenBatch, token_batches
from sparseloco_jax.data.files import (
    by_split,
    expand,
    find_files,
    has_records,
    places,
    size_of,
    stamps,
)
from sparseloco_jax.data.remote.cache import DiskCache
from sparseloco_jax.data.shards import INDEX, Index, in_blocks, open_shards, shard_name
from sparseloco_jax.data.tokenizer import load_tokenizer
from sparseloco_jax.data.tokens import UNCOUNTED
from sparseloco_jax.data.usage import origins
from sparseloco_jax.errors import UserError
from sparseloco_jax.legacy import shards as legacy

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
    special_tokens: SpecialTokens = "auto",
    cache_gb: float = DEFAULT_CACHE_GB,
) -> Index:
    """Writes the tokens of `inputs` to `out`, a shard each time `shard_tokens` are reached."""
    if not 0 < validation_fraction < 1:
        raise UserError(
            f"--validation-fraction must be between 0 and 1, not {validation_fraction}."
        )
    if shard_tokens < 1:
        raise UserError(f"--shard-tokens must be positive, not {shard_tokens}.")
    if not 0 < cache_gb < math.inf:
        raise UserError(f"--cache-gb must be positive, not {cache_gb}.")
    if re.match(r"[a-z0-9]{2,}:/", str(out)):
        raise UserError("--out must be a folder on this machine. Copy it to the bucket afterwards.")
    ours = (out / INDEX).is_file() or not out.exists()
    if not ours and (not out.is_dir() or any(p.name[0] != "." for p in out.iterdir())):
        raise UserError(f"{out} already holds something else. Choose a new or empty --out.")
    files = find_files(inputs, ignore=out, found=expand(inputs, DiskCache(cache_gb)))
    train, held_out = by_split(files)
    if text_field != "text" and not has_records(files) and not (out / INDEX).exists():
        raise UserError(
            "--text-field cannot be honoured: these files are plain text. Leave it out."
        )
    loaded = load_tokenizer(tokenizer)
    job = Job(train + held_out, loaded, text_field, special_tokens, len(held_out))
    return write_shards(job, out, validation_fraction, shard_tokens, on_progress)


def write_shards(
    job: Job,
    out: Path,
    validation_fraction: float = DEFAULT_VALIDATION_FRACTION,
    shard_tokens: int = SHARD_TOKENS,
    on_progress: OnProgress | None = None,
    *,
    wait: bool = False,
) -> Index:
    """`prepare` for a list of files. With `wait`, another process at the same job is waited for."""
    try:
        out.mkdir(parents=True, exist_ok=True)
        with filelock.FileLock(out / _LOCK, timeout=-1 if wait else 0):
            index = _resume(out, job, validation_fraction)
            if index.next_piece is not None:
                index.write(out)
                job.tokenizer.save(out, alone=True)
                _fill(out, index, job, shard_tokens, on_progress)
            return index
    except filelock.Timeout as error:
        raise UserError(f"Another process is preparing {out}. Wait for it.") from error
    except OSError as error:
        raise UserError(
            f"Cannot write {out}: {error.strerror or error}. The same command resumes."
        ) from error


def _digest_so_far(job: Job, index: Index) -> str:
    # Files that were not reached may change: mending a broken line loses no finished work.
    return job.digest(None if index.next_piece is None else index.next_piece[0] + 1)


def _resume(out: Path, job: Job, validation_fraction: float) -> Index:
    if not (out / INDEX).exists() or not (index := Index.read(out)).shard_tokens:
        return Index(
            tokenizer=job.tokenizer.name,
            tokenizer_fingerprint=job.tokenizer.fingerprint,
            dtype=job.dtype.name,
            validation_fraction=validation_fraction,
            inputs=job.digest(),
            next_piece=[0, 0],
            masked=job.masked,
            settings={"text_field": job.text_field, "special_tokens": job.special_tokens},
        )
    read = job.files[: None if index.next_piece is None else index.next_piece[0] + 1]
    earlier = legacy.inputs_digest(stamps(read), job.text_field, job.tokenizer.files())
    same = index.inputs in (_digest_so_far(job, index), earlier)
    if not same or index.validation_fraction != validation_fraction:
        raise UserError(
            f"{out} was prepared from other files or settings, or a file has changed since. "
            "Choose another --out, or delete this one."
        )
    tokens = open_shards(out, index)
    if index.largest_token is None and index.next_piece is not None:
        index.largest_token = tokens.largest()
    return index


def _fill(
    out: Path, index: Index, job: Job, shard_tokens: int, on_progress: OnProgress | None
) -> None:
    assert index.next_piece is not None
    sizes = list(map(size_of, job.files))
    file, piece = index.next_piece

    def reported() -> Iterator[TokenBatch]:
        tokens = sum(index.shard_tokens)
        for batch in token_batches(job, (file, piece)):
            yield batch
            tokens += len(batch.tokens)
            if on_progress:
                on_progress(sum(sizes[: batch.next_piece[0]]), sum(sizes), tokens)

    batches = reported()
    while index.next_piece is not None:
        _write_shard(out, index, batches, shard_tokens)
        if not index.shard_tokens:
            raise UserError(
                f"There is no text in {job.files[0]}{' or the rest' * (len(sizes) > 1)}."
            )
        index.inputs = _digest_so_far(job, index)
        if index.next_piece is None and sum(index.file_tokens) == sum(index.shard_tokens):
            found = origins(open_shards(out, index), places(job.files), index.file_tokens)
            index.file_names = [f"{file.digest}:{file.place}" for file in found]
        index.write(out)


def _write_shard(out: Path, index: Index, batches: Iterator[TokenBatch], size: int) -> None:
    """Writes the next shard and enters it in `index`. Until that is saved, it does not count."""
    number, count, starts = len(index.shard_tokens), 0, []
    index.next_piece = None

    def content() -> Iterator[bytes]:
        nonlocal count
        for batch in batches:
            yield batch.tokens.tobytes()
            plain = batch.tokens & (UNCOUNTED - 1) if index.masked else batch.tokens
            index.largest_token = int(plain.max(initial=index.largest_token or 0))
            index.documents += len(batch.starts)
            index.empty_documents += batch.empty_documents
            index.held_out_tokens += batch.held_out
            batch.count_into(index.file_tokens)
            starts.append((batch.starts + count).astype("<i8").tobytes() * index.masked)
            if (count := count + len(batch.tokens)) >= size:
                index.next_piece = list(batch.next_piece)
                return

    path, digest, sums = out / shard_name(number), hashlib.sha256(), []
    path.unlink(missing_ok=True)  # Left by an interruption. Were it a link, its target is not ours.
    with open(path, "xb") as shard:
        for block in in_blocks(content()):
            shard.write(block)
            digest.update(block)
            sums.append(hashlib.sha256(block).digest())
        shard.flush()
        os.fsync(shard.fileno())
    if not count:
        path.unlink()
        return
    index.shard_tokens.append(count)
    index.shard_sha256.append(digest.hexdigest())
    others = {"sums": sums} | ({"starts": starts} if index.masked else {})
    for extension, parts in others.items():
        write_atomically(out / (name := shard_name(number, extension)), data := b"".join(parts))
        index.other_sha256[name] = hashlib.sha256(data).hexdigest()
