"""Where the tokens are in a file of llm.c, Megatron, datatrove or Dolma, and of which type."""

import collections
import csv
import gzip
import os
import struct
import zlib
from pathlib import Path
from typing import NamedTuple

import numpy as np

from sparseloco_jax.errors import UserError

_LLMC_HEADER = 1024
_LLMC_TOKENS = (20240520, 20240801)
_MEGATRON_HEADER = struct.Struct("<9sQBQQ")
_MEGATRON_TYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}


class Stored(NamedTuple):
    """What a file's header, or the files beside it, say of its tokens."""

    dtype: np.dtype
    offset: int = 0
    counted: Path | None = None
    """A file with a byte for each token: whether it counts in the loss."""
    tokenizer: str | None = None


def describe(path: Path) -> Stored | None:
    """None for a file that is tokens of an unstated type and nothing else, as nanoGPT's are."""
    try:
        with open(path, "rb") as file:
            head = file.read(_LLMC_HEADER)
        if head.startswith((b"PK\x03\x04", b"\x80\x02\x8a\x0a")):
            raise ValueError("it is an archive, as from torch.save. Save its tokens as .npy")
        match path.suffix.lower():
            case ".ds":
                return _datatrove(path)
            case ".npy":
                return _dolma(path)
        index = path.with_suffix(".idx")
        return _megatron(path, index) if index.is_file() else _llmc(path, head)
    except (OSError, ValueError, EOFError, struct.error, zlib.error, csv.Error) as error:
        raise UserError(f"Cannot read {path} as tokens: {error}.") from error


def _unsigned(size: int, count: int, source: object) -> np.dtype:
    """The type with which `count` tokens take `size` bytes."""
    if count <= 0 or size % count or size // count not in (1, 2, 4, 8):
        raise ValueError(
            f"{source} gives it {count:,} tokens, which do not make its {size:,} bytes. One of "
            "them is cut short or damaged, so copy it again"
        )
    return np.dtype(f"<u{size // count}")


def _llmc(path: Path, head: bytes) -> Stored | None:
    """256 int32: a date as the mark, a version and the count, and then zeros."""
    numbers = np.frombuffer(head.ljust(_LLMC_HEADER, b"\0"), "<i4")
    if not 20240000 < numbers[0] < 20250000 or numbers[32:].any():
        return None
    if numbers[0] not in _LLMC_TOKENS:
        raise ValueError(
            f"its header ({numbers[0]}) is that of an llm.c model, tokenizer or benchmark. Give "
            "only the files of training tokens"
        )
    size = path.stat().st_size - _LLMC_HEADER
    dtype = _unsigned(size, int(numbers[2]), "its llm.c header")
    # A file cut to half its length would pass for one of a narrower type.
    if dtype.itemsize < (2 if numbers[0] == _LLMC_TOKENS[0] else 4):
        raise ValueError("it is shorter than its llm.c header says. Copy it again")
    return Stored(dtype, _LLMC_HEADER)


def _megatron(path: Path, index: Path) -> Stored:
    """After the index's header come each sequence's length, and then each one's place."""
    with open(index, "rb") as file:
        header = file.read(_MEGATRON_HEADER.size).ljust(_MEGATRON_HEADER.size, b"\0")
    mark, version, code, sequences, _ = _MEGATRON_HEADER.unpack(header)
    if (mark, version) != (b"MMIDIDX\0\0", 1) or code not in _MEGATRON_TYPES:
        raise ValueError(
            f"{index} is not Megatron's index of memory-mapped integers. Preprocess the data with "
            "a current Megatron, or give the text to `sparseloco prepare`"
        )
    if index.stat().st_size < len(header) + 12 * sequences:
        raise ValueError(f"{index} is cut short. Copy it again")
    count = int(np.memmap(index, "<i4", "r", len(header), sequences).sum(dtype=np.int64))
    dtype = np.dtype(_MEGATRON_TYPES[code])
    if path.stat().st_size != count * dtype.itemsize:
        raise ValueError(f"{index} gives it {count:,} {dtype.name} tokens. Copy both again")
    return Stored(dtype)


def _datatrove(path: Path) -> Stored | None:
    """The metadata is "TOKENIZER|WIDTH" and the count. The index is where each document ends."""
    metadata, index, loss = (Path(f"{path}.{end}") for end in ("metadata", "index", "loss"))
    size, name = path.stat().st_size, None
    if not size:
        return Stored(np.dtype("<u2"))  # A worker that was given no documents.
    if metadata.is_file():
        first, count, *_ = metadata.read_text(encoding="utf-8").splitlines()
        name, *widths = first.split("|")
        dtype = _unsigned(size, int(count), metadata)
        if dtype.itemsize != int(widths[-1] if widths else 2):
            raise ValueError(f"it is not as long as {metadata} says. Copy it again")
    elif index.is_file():
        with open(index, "rb") as file:
            file.seek(-8, os.SEEK_END)
            dtype = _unsigned(size, int.from_bytes(file.read(), "little"), index)
    elif loss.is_file():
        dtype = _unsigned(size, loss.stat().st_size, loss)
    else:
        return None
    if loss.is_file() and loss.stat().st_size != size // dtype.itemsize:
        raise ValueError(f"{loss} does not have one byte for each token. Copy both again")
    return Stored(dtype, counted=loss if loss.is_file() else None, tokenizer=name)


def _dolma(path: Path) -> Stored | None:
    """No header, for all its name. The table beside it has each document's start and end."""
    if not (table := path.with_suffix(".csv.gz")).is_file():
        return None
    with gzip.open(table, "rt", encoding="utf-8", newline="") as file:
        lines = iter(lambda: file.readline(2**20), "")
        last = collections.deque(filter(None, csv.reader(lines)), 1)
    if not last:  # Dolma leaves a file that got no document at its full size, all zeros.
        return Stored(np.dtype("u1"), offset=path.stat().st_size)
    _, end, *_ = last[0]
    return Stored(_unsigned(path.stat().st_size, int(end), table))
