"""Bytes on disk to text: compression, encodings and line ends."""

import bz2
import contextlib
import gzip
import io
import json
import lzma
import re
import sys
import zlib
from collections.abc import Iterator
from typing import Any, Protocol

from sparseloco_jax.errors import UserError, require

BLOCK = 2**18
_ZSTD = "compression.zstd" if sys.version_info >= (3, 14) else "backports.zstd"
_UNREADABLE = (OSError, EOFError, UnicodeDecodeError, zlib.error, lzma.LZMAError)
# `surrogateescape` leaves each byte that it cannot decode as one of these.
_NOT_TEXT = re.compile("[\\0\udc80-\udcff]")


class File(Protocol):
    """A `Path`, or a file elsewhere that `open` fetches. `str` gives the user's name for it."""

    @property
    def name(self) -> str: ...

    def __fspath__(self) -> str: ...


@contextlib.contextmanager
def _unpacked(path: File) -> Iterator[io.BufferedReader]:
    """A file's content, unpacked if it is compressed, whatever its name says."""
    errors: tuple[type[Exception], ...] = _UNREADABLE
    try:
        with open(path, "rb") as file:
            magic = file.peek(10)[:10]
            stream: Any = file
            if magic[:4] == b"\x28\xb5\x2f\xfd" or magic[1:4] == b"\x2a\x4d\x18":
                zstd = require(_ZSTD, "data")
                errors += (zstd.ZstdError,)
                stream = zstd.open(file, options={zstd.DecompressionParameter.window_log_max: 31})
            elif magic.startswith(b"\x1f\x8b"):
                stream = gzip.GzipFile(fileobj=file)
            elif magic.startswith(b"\xfd7zXZ"):
                stream = lzma.LZMAFile(file)  # noqa: SIM115 (`file` owns the descriptor)
            elif magic.startswith(b"BZh") and magic.endswith(b"1AY&SY"):
                stream = bz2.BZ2File(file)
            with io.BufferedReader(stream) as buffered:
                yield buffered
    except errors as error:
        raise UserError(f"Cannot read {path}: {error}") from error


def _decoded(file: io.BufferedReader, errors: str) -> io.TextIOWrapper:
    return io.TextIOWrapper(file, json.detect_encoding(file.peek(4)[:4]), errors)


def byte_blocks(path: File) -> Iterator[bytes]:
    """The content of a file, unpacked."""
    with _unpacked(path) as file:
        while block := file.read(BLOCK):
            yield block


def head(path: File) -> str:
    """The start of a file as text, whether or not it is text."""
    with _unpacked(path) as file:
        return _decoded(file, "replace").read(8192)


def is_binary(path: File) -> bool:
    """Whether a file starts with something that no text does."""
    start = head(path)
    return start.startswith("%PDF-") or "\0" in start


def text_blocks(path: File) -> Iterator[str]:
    """The text of a UTF-8, UTF-16 or UTF-32 file, with no byte-order mark and with LF line ends."""
    with _unpacked(path) as file:
        text, line = _decoded(file, "surrogateescape"), 1
        while block := text.read(BLOCK):
            if ("\0" in block or not block.isascii()) and (bad := _NOT_TEXT.search(block)):
                line += block.count("\n", 0, bad.start())
                if byte := ord(bad.group()) % 256:
                    raise UserError(
                        f"{path}, line {line}: byte 0x{byte:02X} is not valid "
                        f"{text.encoding.upper()}. Save the file as UTF-8, for example with iconv."
                    )
                raise UserError(f"{path}, line {line}: a zero byte. This is binary data, not text.")
            line += block.count("\n")
            yield block
