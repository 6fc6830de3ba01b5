"""Token files that other tools made: headerless .bin, and .npy."""

import contextlib
import hashlib
import json
from pathlib import Path

import numpy as np

from sparseloco_jax.atomic import write_atomically
from sparseloco_jax.data.files import stamps
from sparseloco_jax.data.shards import map_file
from sparseloco_jax.data.tokenizer import Tokenizer
from sparseloco_jax.errors import UserError

_STEP = 2**22


def map_tokens(path: Path, tokenizer: Tokenizer, token_dtype: str) -> np.ndarray:
    """The tokens of one file, memory-mapped. The rows of a matrix follow one another."""
    tokens: np.ndarray
    if path.suffix.lower() == ".npy":
        try:
            tokens = np.lib.format.open_memmap(path, mode="r")
        except (OSError, ValueError) as error:
            raise UserError(f"Cannot read {path} as an array of tokens: {error}") from error
        if tokens.dtype.kind not in "iu":
            raise UserError(f"{path} holds {tokens.dtype}, and tokens must be integers.")
        return tokens.reshape(-1)
    if path.suffix.lower() != ".bin":
        raise UserError(f"Unpack {path} first: token files are memory-mapped.")
    guess = "uint16" if tokenizer.vocab_size <= 2**16 else "uint32"
    dtype = np.dtype(guess if token_dtype == "auto" else token_dtype).newbyteorder("<")
    if not (size := path.stat().st_size) or size % dtype.itemsize:
        raise UserError(
            f"{path} has {size} bytes, which is no list of {dtype.name} tokens. Check the file, "
            "and --data.token-dtype."
        )
    tokens = map_file(path, dtype)
    if token_dtype == "auto" and len(tokens) > 16 and not tokens[1:4096:2].any():
        raise UserError(
            f"Read as {dtype.name}, every second token of {path} is zero, so it seems to hold a "
            "wider type. Give the type with --data.token-dtype."
        )
    return tokens


def checked_digest(path: Path, tokens: np.ndarray, tokenizer: Tokenizer, cache: Path) -> str:
    """A digest of the tokens, all of which are in the vocabulary. A large file is read once."""
    key = json.dumps([stamps([path]), tokens.dtype.str, tokenizer.vocab_size, tokenizer.dtype.str])
    note = cache / f"v1-{hashlib.sha256(key.encode()).hexdigest()}.sha256"
    if note.is_file():
        return note.read_text()
    digest = hashlib.sha256()
    for start in range(0, len(tokens), _STEP):
        block = tokens[start : start + _STEP]
        if block.min() < 0 or block.max() >= tokenizer.vocab_size:
            at = int(np.argmax((block < 0) | (block >= tokenizer.vocab_size)))
            raise UserError(
                f"{path}, position {start + at}: token {block[at]} is not among the "
                f"{tokenizer.vocab_size} of the tokenizer {tokenizer.name!r}. Name the file's "
                "tokenizer with --data.tokenizer, and check --data.token-dtype."
            )
        digest.update(block.astype(tokenizer.dtype).data)
    if len(tokens) > _STEP:
        with contextlib.suppress(OSError):  # Without the note, the next start is only slower.
            cache.mkdir(parents=True, exist_ok=True)
            write_atomically(note, digest.hexdigest().encode())
    return digest.hexdigest()
