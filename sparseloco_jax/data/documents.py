"""Files to one stream of tokens, in pieces of bounded size."""

import collections
import itertools
import logging
import re
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import numpy as np

from sparseloco_jax.data.files import kind
from sparseloco_jax.data.records import json_texts, parquet_texts
from sparseloco_jax.data.text import text_blocks
from sparseloco_jax.data.tokenizer import Tokenizer
from sparseloco_jax.errors import UserError

_log = logging.getLogger(__name__)

PIECE = 2**16
"""A tokenizer needs about a hundred bytes per character, so long documents are cut to this."""
BATCH = 2**21
"""Characters handed to the tokenizer at once, which spreads them over the cores."""

# Where tokenizers split anyway: after a lone line end between words, or else before a space.
_CUTS = (re.compile(r"(?s).*\S\n(?=\w)"), re.compile(r"(?s).*\S(?= \S)"))
_BLANK_LINES = re.compile(r"\A\s*\n")


class Piece(NamedTuple):
    """Part of a document, with its place in the input."""

    text: str
    first: bool
    last: bool
    file: int
    number: int


class Batch(NamedTuple):
    """The tokens of some pieces, and the place in the input where the next piece is."""

    tokens: np.ndarray
    documents: int
    empty_documents: int
    next_piece: tuple[int, int]


def _cut(blocks: Iterable[str]) -> Iterator[tuple[str, bool]]:
    """Pieces of one document, and whether each is the last. Cuts depend on the text alone."""
    held = ""
    for block in blocks:
        held, at = held + block, 0
        while len(held) - at > PIECE:
            found = (cut.match(held, at, at + PIECE) for cut in _CUTS)
            end = next((match.end() for match in found if match), at + PIECE)
            yield held[at:end], False
            at = end
        held = held[at:]
    yield held, True


def _tidy(blocks: Iterable[str]) -> Iterator[str]:
    """A text file without blank lines at either end, and with one final line end."""
    started, space = False, ""
    for block in blocks:
        text = space + block
        if not started:
            text = _BLANK_LINES.sub("", text)
        body = text.rstrip()
        if len(text) - len(body) > PIECE:  # Not a few blank lines, and too much to hold back.
            body = text
        started, space = started or bool(body), text[len(body) :]
        yield body
    if started:
        yield "\n"


def _documents(path: Path, text_field: str) -> Iterator[Iterable[str]]:
    match kind(path):
        case "json":
            return ([text] for text in json_texts(path, text_field))
        case "parquet":
            return ([text] for text in parquet_texts(path, text_field))
        case "tokens":
            raise UserError(
                f"{path} is named like a file of tokens. Those go straight to `train --data.path`, "
                "and cannot be mixed with text."
            )
    return iter([_tidy(text_blocks(path))])


def _pieces(files: Sequence[Path], text_field: str, start: tuple[int, int]) -> Iterator[Piece]:
    for file in range(start[0], len(files)):
        numbers = itertools.count()
        for document in _documents(files[file], text_field):
            for index, (text, last) in enumerate(_cut(document)):
                if (file, number := next(numbers)) >= start:
                    yield Piece(text, index == 0, last, file, number)


def _encode(tokenizer: Tokenizer, pieces: list[Piece]) -> Batch:
    start = np.array(tokenizer.start_tokens, tokenizer.dtype)
    end = np.array([] if tokenizer.end_token is None else [tokenizer.end_token], tokenizer.dtype)
    kept = [piece for piece in pieces if piece.text]
    parts = [start[:0]]
    for piece, tokens in zip(kept, tokenizer.encode_batch([p.text for p in kept]), strict=True):
        parts += [start] * piece.first + [tokens] + [end] * piece.last
    documents, following = sum(p.last for p in kept), (pieces[-1].file, pieces[-1].number + 1)
    return Batch(np.concatenate(parts), documents, len(pieces) - len(kept), following)


def _grouped(pieces: Iterable[Piece]) -> Iterator[list[Piece]]:
    group, size = [], 0
    for piece in pieces:
        group.append(piece)
        # A record costs memory however short it is.
        if (size := size + len(piece.text) + 64) >= BATCH:
            yield group
            group, size = [], 0
    if group:
        yield group


def token_batches(
    files: Sequence[Path], tokenizer: Tokenizer, text_field: str, start: tuple[int, int] = (0, 0)
) -> Iterator[Batch]:
    """The tokens of all documents in order, from a batch's `next_piece` on."""
    if tokenizer.end_token is None:
        _log.warning("%s names no end token, so nothing separates documents.", tokenizer.name)
    # Two batches in flight keep the tokenizer's own threads busy while Python reads and writes.
    with ThreadPoolExecutor(2) as pool:
        waiting: collections.deque[Future[Batch]] = collections.deque()
        for group in _grouped(_pieces(files, text_field, start)):
            waiting.append(pool.submit(_encode, tokenizer, group))
            if len(waiting) > 2:
                yield waiting.popleft().result()
        yield from (future.result() for future in waiting)
