"""Bytes on disk to text: compression, encodings and line ends."""

import bz2
import codecs
import contextlib
import gzip
import io
import lzma
import zlib
from collections.abc import Iterator
from typing import BinaryIO, Protocol

from sparseloco_jax.errors import UserError, require

BLOCK = 2**18
_MARKS = {  # UTF-32 first: its little-endian mark begins with UTF-16's.
    codecs.BOM_UTF32_LE: "utf-32-le",
    codecs.BOM_UTF32_BE: "utf-32-be",
    codecs.BOM_UTF16_LE: "utf-16-le",
    codecs.BOM_UTF16_BE: "utf-16-be",
}


class File(Protocol):
    """A `Path`, or a file elsewhere that `open` fetches. `str` gives the user's name for it."""

    @property
    def name(self) -> str: ...

    def __fspath__(self) -> str: ...


def byte_blocks(path: File) -> Iterator[bytes]:
    """The content of a file, unpacked if it is compressed, whatever its name says."""
    try:
        with open(path, "rb") as file:
            magic = file.peek(10)[:10]
            if magic[:4] == b"\x28\xb5\x2f\xfd" or magic[1:4] == b"\x2a\x4d\x18":
                yield from _zstd_blocks(file)
                return
            unpacked: io.BufferedIOBase = file
            if magic.startswith(b"\x1f\x8b"):
                unpacked = gzip.GzipFile(fileobj=file)
            elif magic.startswith(b"\xfd7zXZ"):
                unpacked = lzma.LZMAFile(file)  # noqa: SIM115 (`file` owns the descriptor)
            elif magic.startswith(b"BZh") and magic.endswith(b"1AY&SY"):
                unpacked = bz2.BZ2File(file)
            while block := unpacked.read(BLOCK):
                yield block
    except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
        raise UserError(f"Cannot read {path}: {error}") from error


def _zstd_blocks(file: BinaryIO) -> Iterator[bytes]:
    # The library's stream reader takes a truncated file for a complete one, so frames are
    # followed here. Small reads bound what one call can expand to.
    zstandard = require("zstandard", "data")
    context, frame, output = zstandard.ZstdDecompressor(max_window_size=2**31), None, bytearray()
    try:
        while packed := file.read(1024):
            while packed:
                frame = frame or context.decompressobj()
                output += frame.decompress(packed)
                packed, frame = (frame.unused_data, None) if frame.eof else (b"", frame)
            while len(output) >= BLOCK:
                yield bytes(output[:BLOCK])
                del output[:BLOCK]
    except zstandard.ZstdError as error:
        raise OSError(error) from error
    if frame is not None:
        raise EOFError("the zstd stream is cut short")
    if output:
        yield bytes(output)


def _encoding(head: bytes) -> str:
    for mark, encoding in _MARKS.items():
        if head.startswith(mark):
            return encoding
    # UTF-16 without a mark shows in the zero byte of each ASCII character.
    even, odd = head[:4096:2].count(0), head[1:4096:2].count(0)
    if max(even, odd) > 20 * min(even, odd) + min(len(head), 4096) // 20:
        return "utf-16-be" if even > odd else "utf-16-le"
    return "utf-8"


def head(path: File) -> str:
    """The start of a file as text, whether or not it is text."""
    with contextlib.closing(byte_blocks(path)) as blocks:  # type: ignore[type-var]
        start = next(blocks, b"")[:8192]
    return start.decode(_encoding(start), errors="replace").removeprefix("\ufeff")


def is_binary(path: File) -> bool:
    """Whether a file starts with something that no text does."""
    return (start := head(path)).startswith("%PDF-") or "\0" in start


def text_blocks(path: File) -> Iterator[str]:
    """The text of a UTF-8, UTF-16 or UTF-32 file, with no byte-order mark and with LF line ends."""
    blocks = byte_blocks(path)
    block = next(blocks, b"")
    decoder = codecs.getincrementaldecoder(encoding := _encoding(block))()
    newlines = io.IncrementalNewlineDecoder(None, translate=True)
    line, first = 1, True
    while True:
        try:
            text = newlines.decode(decoder.decode(block, final=not block), final=not block)
        except UnicodeDecodeError as error:
            before = error.object[: error.start].decode(encoding)
            line += newlines.decode(before, final=True).count("\n")
            raise UserError(
                f"{path}, line {line}: byte 0x{error.object[error.start]:02X} is not valid "
                f"{encoding.upper()}. Save the file as UTF-8, for example with iconv."
            ) from error
        if (zero := text.find("\0")) >= 0:
            line += text.count("\n", 0, zero)
            raise UserError(f"{path}, line {line}: a zero byte. This is binary data, not text.")
        if text := text.removeprefix("\ufeff") if first else text:
            yield text
        if not block:
            return
        line, first, block = line + text.count("\n"), False, next(blocks, b"")
