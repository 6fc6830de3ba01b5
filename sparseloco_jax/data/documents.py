"""Files to one stream of tokens, in pieces of bounded size."""

import collections
import contextlib
import dataclasses
import functools
import hashlib
import itertools
import json
import logging
import re
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple

import numpy as np

from sparseloco_jax.data.chat.template import ChatEncoder
from sparseloco_jax.data.config import SpecialTokens
from sparseloco_jax.data.files import RECORDS, kind, stamps
from sparseloco_jax.data.records import Conversation, Record, Tokenized, read_records
from sparseloco_jax.data.text import File, text_blocks
from sparseloco_jax.data.tokenizer import Tokenizer
from sparseloco_jax.data.tokens import MASKED, UNCOUNTED
from sparseloco_jax.errors import UserError

_log = logging.getLogger(__name__)

PIECE = 2**16
"""A tokenizer needs about a hundred bytes per character, so long documents are cut to this."""
BATCH = 2**21
"""Characters handed to the tokenizer at once, which spreads them over the cores."""

# Where tokenizers split anyway: after a lone line end between words, or else before a space.
_CUTS = (re.compile(r"(?s).*\S\n(?=\w)"), re.compile(r"(?s).*\S(?= \S)"))
_BLANK_LINES = re.compile(r"\A\s*\n")


@dataclasses.dataclass(frozen=True)
class Job:
    """Files, and all that decides their tokens."""

    files: Sequence[File]
    tokenizer: Tokenizer
    text_field: str = "text"
    special_tokens: SpecialTokens = "auto"
    held_out: int = 0
    """So many files at the end are the data set's own validation split."""

    def records(self, file: File) -> Iterator[Record] | None:
        """None for a file that is one text."""
        if (found := kind(file)) == "tokens":
            raise UserError(
                f"{file} is named like a file of tokens. Those go straight to `train --data.path`, "
                "and join text only as a corpus of their own, with --data.weights."
            )
        return read_records(file, found, self.text_field) if found in RECORDS else None

    @functools.cached_property
    def masked(self) -> bool:
        """Whether these are conversations or tokens, by the first record that is not empty."""
        records = itertools.chain.from_iterable(filter(None, map(self.records, self.files)))
        first = next(filter(None, records), "")
        return not isinstance(first, str)

    @property
    def literal(self) -> bool:
        """Whether the spelling of a special token is text wherever it stands."""
        mode = self.special_tokens
        return mode == "text" or (mode == "auto" and self.tokenizer.splits_special)

    @property
    def dtype(self) -> np.dtype:
        return MASKED if self.masked else self.tokenizer.dtype

    def digest(self, files: int | None = None) -> str:
        """Changes when the tokens of the first `files` files may have."""
        read = self.files[:files]
        held_out = max(len(read) + self.held_out - len(self.files), 0)
        # Raise a number when that kind of corpus comes to give other tokens, which caches outlive.
        reading = [3 if self.masked else 2, self.special_tokens, held_out]
        facts = [stamps(read), self.text_field, json.dumps(reading)]
        digest = hashlib.sha256(json.dumps(facts).encode())
        for name in ("tokenizer.json", "tokenizer_config.json"):
            digest.update(self.tokenizer.files()[name])
        return digest.hexdigest()


class Piece(NamedTuple):
    """A record, or part of a text, with its place in the input."""

    content: Record
    first: bool
    last: bool
    file: int
    number: int
    marked_up: bool = False
    """Its text spells special tokens on purpose."""


class TokenBatch(NamedTuple):
    """The tokens of some pieces, and the place in the input where the next piece is."""

    tokens: np.ndarray
    starts: np.ndarray
    """Where each document begins in them."""
    held_out: int
    """So many tokens at the end are from validation files."""
    empty_documents: int
    next_piece: tuple[int, int]
    notices: collections.Counter[str]
    pieces: list[tuple[int, int, int]]
    """The file and the number of the piece that each run of tokens is from, and its length."""

    def count_into(self, file_tokens: list[int]) -> None:
        """Adds its tokens to those of each file so far."""
        for file, _, count in self.pieces:
            if file >= len(file_tokens):
                file_tokens += [0] * (file + 1 - len(file_tokens))
            file_tokens[file] += count


_SPELLED = (
    "Documents that spell a special token inside them, which is read as plain text: %d. If the "
    "tokens are meant, give --special-tokens tokens (in `train`, --data.special-tokens)."
)
_UNANSWERED = "Records with nothing to learn, such as no message from the assistant, left out: %d."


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


def _pieces(job: Job, start: tuple[int, int]) -> Iterator[Piece]:
    spellings = tuple(job.tokenizer.special.values())
    initials = {spelling[:1] for spelling in spellings}

    def cut(blocks: Iterable[str]) -> Iterator[tuple[Record, bool, bool, bool]]:
        for index, (text, last) in enumerate(_cut(blocks)):
            if index == 0:
                opens = text[:1] in initials and text.startswith(spellings)
                marked_up = opens and (not last or text.rstrip().endswith(spellings))
            yield text, index == 0, last, marked_up

    for file in range(start[0], len(job.files)):
        if (records := job.records(path := job.files[file])) is None:
            parts = cut(_tidy(text_blocks(path)))
        else:
            each = (cut([r]) if isinstance(r, str) else [(r, True, True, False)] for r in records)
            parts = (part for parts_of_one in each for part in parts_of_one)
        for number, (content, first, last, marked_up) in enumerate(parts):
            if (file, number) >= start:
                yield Piece(content, first, last, file, number, marked_up)


def _encode_texts(
    job: Job, pieces: list[Piece], notices: collections.Counter[str]
) -> list[list[np.ndarray]]:
    """The tokens of each piece, between the start and end tokens that it is due."""
    tokenizer, mode = job.tokenizer, job.special_tokens
    start = np.array(tokenizer.start_tokens, tokenizer.dtype)
    end = np.array([] if tokenizer.end_token is None else [tokenizer.end_token], tokenizer.dtype)
    texts = [str(piece.content) for piece in pieces]
    encoded = tokenizer.encode_batch(texts)
    plain = job.literal
    opening, closing = ("".join(tokenizer.special.get(t, "") for t in x) for x in (start, end))
    again: dict[int, str] = {}
    for i, (piece, text) in enumerate(zip(pieces, texts, strict=True)):
        if not (spelled := tokenizer.special_in(encoded[i], text)):
            continue
        opens = bool(piece.first and opening and text.startswith(opening) and not plain)
        closes = bool(piece.last and closing and text.rstrip().endswith(closing) and not plain)
        inside = len(spelled) > opens * len(start) + closes
        if inside and (plain or (mode == "auto" and not piece.marked_up)):
            text = text.rstrip().removesuffix(closing) if closes else text
            again[i] = text.removeprefix(opening) if opens else text
            # A tokenizer that asks for plain text gets no warning, but bytes cannot spell a zero.
            notices[_SPELLED] += mode == "auto" and (not plain or "\0" in spelled)
            continue
        if closes and len(ends := np.flatnonzero(encoded[i] == end[0])):
            encoded[i] = encoded[i][: ends[-1]]
        if opens and np.array_equal(encoded[i][: len(start)], start):
            encoded[i] = encoded[i][len(start) :]
    for i, tokens in zip(again, tokenizer.encode_literally([*again.values()]), strict=True):
        encoded[i] = tokens
    pairs = zip(pieces, encoded, strict=True)
    return [[start] * piece.first + [tokens] + [end] * piece.last for piece, tokens in pairs]


def _with_mask(job: Job, record: Tokenized) -> np.ndarray:
    where, tokens, counted = record
    if not job.masked:
        raise UserError(
            f"{where} holds a conversation or tokens, and the first record a text. Give each kind "
            "a path of its own, and mix them with --data.weights."
        )
    if tokens.min() < 0 or tokens.max() >= job.tokenizer.vocab_size:
        raise UserError(
            f"{where}: its tokens are not all among the {job.tokenizer.vocab_size} of the "
            f"tokenizer {job.tokenizer.name!r}. Name the one that made them with --tokenizer (in "
            "`train`, --data.tokenizer)."
        )
    stored = tokens.astype(MASKED)
    stored[~counted] |= UNCOUNTED
    stored[0] |= UNCOUNTED  # What comes before it is another record.
    return stored


def _encode(job: Job, chat: ChatEncoder, pieces: list[Piece]) -> TokenBatch:
    notices = collections.Counter[str]()
    kept = [piece for piece in pieces if piece.content]
    texts = iter(_encode_texts(job, [p for p in kept if isinstance(p.content, str)], notices))
    talks = [p.content for p in kept if isinstance(p.content, Conversation)]
    chats = iter(chat.encode(talks, notices))
    arrays, starts, size, held_out = [np.empty(0, job.dtype)], [], 0, 0
    sizes = []
    for piece in kept:
        if isinstance(record := piece.content, str):
            documents = [next(texts)]
        else:
            own = next(chats) if isinstance(record, Conversation) else [record]
            documents = [[_with_mask(job, one)] for one in own if one.counted[1:].any()]
            notices[_UNANSWERED] += not documents
        for parts in documents:
            count = sum(map(len, parts))
            starts += [size] * (piece.first and count > 0)
            held_out += count * (piece.file >= len(job.files) - job.held_out)
            sizes.append((piece.file, piece.number, count))
            arrays += parts
            size += count
    tokens, following = np.concatenate(arrays), (pieces[-1].file, pieces[-1].number + 1)
    empty = len(pieces) - len(kept)
    return TokenBatch(
        tokens, np.array(starts, np.int64), held_out, empty, following, notices, sizes
    )


def _size(content: Record) -> int:
    if isinstance(content, str):
        return len(content)
    # A conversation costs more: its tokens come with their places in the text.
    return 4 * (content.size if isinstance(content, Conversation) else len(content.tokens))


def _grouped(pieces: Iterable[Piece]) -> Iterator[list[Piece]]:
    group, size = [], 0
    for piece in pieces:
        group.append(piece)
        # A record costs memory however short it is.
        if (size := size + _size(piece.content) + 64) >= BATCH:
            yield group
            group, size = [], 0
    if group:
        yield group


def _batches(job: Job, start: tuple[int, int]) -> Iterator[TokenBatch]:
    chat = ChatEncoder(job.tokenizer, job.special_tokens)
    # Two batches in flight keep the tokenizer's own threads busy while Python reads and writes.
    with contextlib.closing(chat), ThreadPoolExecutor(2) as pool:
        waiting: collections.deque[Future[TokenBatch]] = collections.deque()
        for group in _grouped(_pieces(job, start)):
            waiting.append(pool.submit(_encode, job, chat, group))
            if len(waiting) > 2:
                yield waiting.popleft().result()
        yield from (future.result() for future in waiting)


def token_batches(job: Job, start: tuple[int, int] = (0, 0)) -> Iterator[TokenBatch]:
    """The tokens of all documents in order, from a batch's `next_piece` on."""
    if not job.masked and job.tokenizer.end_token is None:
        _log.warning("%s names no end token, so nothing separates documents.", job.tokenizer.name)
    notices = collections.Counter[str]()
    for batch in _batches(job, start):
        notices += batch.notices
        yield batch
    for message, count in notices.items():
        _log.warning(message, count)
