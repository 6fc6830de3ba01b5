"""Token files that other tools made."""

import functools
import hashlib
from pathlib import Path

import numpy as np

from sparseloco_jax.data.files import stamps
from sparseloco_jax.data.formats import token_files
from sparseloco_jax.data.remote.cache import remembered
from sparseloco_jax.data.shards import TokenFile
from sparseloco_jax.data.tokenizer import Tokenizer
from sparseloco_jax.data.tokens import UNCOUNTED, Part, Tokens
from sparseloco_jax.errors import UserError

_STEP = 2**22


class _Masked:
    """Tokens, and a flag for each in another file."""

    def __init__(self, tokens: Part, counted: Part) -> None:
        self._tokens, self._counted = tokens, counted

    def __len__(self) -> int:
        return len(self._tokens)

    def __getitem__(self, span: slice) -> np.ndarray:
        return self._tokens[span] + np.where(self._counted[span], 0, UNCOUNTED)


def open_tokens(path: Path, tokenizer: Tokenizer, token_dtype: str) -> tuple[Tokens, str]:
    """The tokens of one file, and their digest. The rows of a matrix follow one another."""
    if path.suffix.lower() not in (".bin", ".npy", ".ds"):
        raise UserError(f"Unpack {path} first: token files are read at random places.")
    stored, counted = None, None
    if _has_numpy_header(path):
        tokens = _open_array(path)
    elif stored := token_files.describe(path):
        if token_dtype != "auto" and np.dtype(token_dtype).itemsize != stored.dtype.itemsize:
            raise UserError(
                f"{path} states its type, {stored.dtype}. Leave out --data.token-dtype."
            )
        tokens = TokenFile(path, stored.dtype, stored.offset)
        counted = TokenFile(stored.counted, np.dtype("u1")) if stored.counted else None
    else:
        tokens = open_headerless(path, tokenizer, token_dtype)
    try:
        digest = checked_digest(path, tokens, tokenizer)
    except UserError as error:
        if stored and stored.tokenizer:
            raise UserError(f"{error} Its metadata names {stored.tokenizer[:200]!r}.") from None
        raise
    if counted is None:
        return Tokens([tokens]), digest
    with open(counted.path, "rb") as file:
        digest += hashlib.file_digest(file, "sha256").hexdigest()
    return Tokens([_Masked(tokens, counted)], True), digest


def _has_numpy_header(path: Path) -> bool:
    try:
        with open(path, "rb") as file:
            return file.read(6) == np.lib.format.MAGIC_PREFIX
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error}") from error


def _open_array(path: Path) -> TokenFile | np.ndarray:
    try:
        tokens = np.lib.format.open_memmap(path, mode="r")
    except (OSError, ValueError) as error:
        raise UserError(f"Cannot read {path} as an array of tokens: {error}") from error
    if tokens.dtype.kind not in "iu":
        raise UserError(f"{path} holds {tokens.dtype}, and tokens must be integers.")
    if tokens.flags.c_contiguous and tokens.offset + tokens.nbytes == path.stat().st_size:
        return TokenFile(path, tokens.dtype, tokens.offset)
    return np.array(tokens).reshape(-1)


def open_headerless(path: Path, tokenizer: Tokenizer, token_dtype: str) -> TokenFile:
    guess = "uint16" if tokenizer.vocab_size <= 2**16 else "uint32"
    dtype = np.dtype(guess if token_dtype == "auto" else token_dtype).newbyteorder("<")
    if not (size := path.stat().st_size) or size % dtype.itemsize:
        raise UserError(
            f"{path} has {size} bytes, which is no list of {dtype.name} tokens. Check the file, "
            "and --data.token-dtype."
        )
    tokens = TokenFile(path, dtype)
    if token_dtype == "auto" and len(tokens) > 16 and not tokens[:4096][1::2].any():
        raise UserError(
            f"Read as {dtype.name}, every second token of {path} is zero, so it seems to hold a "
            "wider type. Give the type with --data.token-dtype."
        )
    return tokens


def checked_digest(path: Path, tokens: TokenFile | np.ndarray, tokenizer: Tokenizer) -> str:
    """A digest of the tokens, all of which are in the vocabulary. A large file is read once."""
    facts = [stamps([path]), tokens.dtype.str, tokenizer.vocab_size, tokenizer.dtype.str]
    read = functools.partial(_digest, path, tokens, tokenizer)
    return remembered(facts, read, b"[0-9a-f]{64}") if len(tokens) > _STEP else read()


def _digest(path: Path, tokens: TokenFile | np.ndarray, tokenizer: Tokenizer) -> str:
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
    return digest.hexdigest()
