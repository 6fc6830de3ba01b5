"""The text field of each record in JSON Lines, a JSON array or Parquet."""

import json
import re
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from sparseloco_jax.data.text import byte_blocks, text_blocks
from sparseloco_jax.errors import UserError, require

MAX_RECORD = 2**26
"""Characters in one record: 64 Mi, some twenty times War and Peace."""

# A byte-order mark counts as space: joining files with `cat` leaves them between records.
_CONTENT = re.compile(r"[^ \t\n\ufeff]")
_SURROGATE = re.compile(r"[\ud800-\udfff]")


class _JsonStream:
    """Reads JSON values one by one, holding little more than the current one."""

    def __init__(self, path: Path) -> None:
        self.path, self.line = path, 1
        self._blocks, self._decoder = text_blocks(path), json.JSONDecoder()
        self._buffer, self._at = "", 0

    def where(self) -> str:
        return f"{self.path}, line {self.line}"

    def _advance(self, to: int) -> None:
        self.line += self._buffer.count("\n", self._at, to)
        self._at = to

    def _read_more(self) -> bool:
        # Doubling keeps the repeated parsing of one long record linear in its length.
        held, more = len(self._buffer) - self._at, []
        wanted = min(held, MAX_RECORD - held)
        for block in self._blocks:
            more.append(block)
            if (wanted := wanted - len(block)) < 0:
                break
        if more:
            self._buffer, self._at = "".join([self._buffer[self._at :], *more]), 0
        return bool(more)

    def peek(self) -> str:
        """The next character that is not space, or "" at the end of the file."""
        while not (match := _CONTENT.search(self._buffer, self._at)):
            self._advance(len(self._buffer))
            if not self._read_more():
                return ""
        self._advance(match.start())
        return match.group()

    def take(self, character: str) -> bool:
        if found := self.peek() == character:
            self._at += 1
        return found

    def value(self) -> Any:
        while True:
            try:
                value, end = self._decoder.raw_decode(self._buffer, self._at)
            except json.JSONDecodeError as error:
                # No JSON token spans lines, so more text cannot mend an error before a line end.
                mendable = self._buffer.find("\n", error.pos) < 0
                if mendable and len(self._buffer) - self._at > MAX_RECORD:
                    raise _too_long(self.where()) from None
                if not (mendable and self._read_more()):
                    raise UserError(
                        f"{self.where()}: the record that starts here is not valid JSON "
                        f"({error.msg.removesuffix(' at')}). Mend or remove it."
                    ) from error
            except (ValueError, RecursionError) as error:
                raise UserError(f"{self.where()}: cannot read this record: {error}") from error
            else:
                if end - self._at > MAX_RECORD:
                    raise _too_long(self.where())
                self._advance(end)
                return value


def json_texts(path: Path, field: str) -> Iterator[str]:
    """Texts from records that follow one another, or that stand in one array."""
    stream = _JsonStream(path)
    in_array = stream.take("[")
    while stream.peek() not in ("", "]" if in_array else ""):
        where, record = stream.where(), stream.value()
        if isinstance(record, dict):
            _check_field(field, record, where)
            record = record[field]
        text = _checked(record, where)
        if not text.isascii() and _SURROGATE.search(text):
            raise UserError(
                f"{where}: the text has half of a \\u surrogate pair. Mend or remove it."
            )
        yield text
        if in_array and not stream.take(",") and stream.peek() not in ("]", ""):
            raise UserError(f"{stream.where()}: a comma is missing between two records.")
    if in_array and not stream.take("]"):
        raise UserError(f"{stream.where()}: the file ends inside its array. Was it cut short?")
    if stream.peek():
        raise UserError(f"{stream.where()}: more follows the array. Give one object per line.")


def parquet_texts(path: Path, field: str) -> Iterator[str]:
    """Texts from one column, a few rows at a time."""
    arrow, parquet = require("pyarrow", "data"), require("pyarrow.parquet", "data")
    row = 0
    try:
        with open(path, "rb") as file, tempfile.TemporaryFile() as unpacked:
            if (
                packed := file.read(4) != b"PAR1"
            ):  # Parquet is read from its end, so not as a stream.
                unpacked.writelines(byte_blocks(path))
            table = parquet.ParquetFile(
                unpacked if packed else file, buffer_size=2**20, pre_buffer=False
            )
            _check_field(field, table.schema_arrow.names, str(path))
            for batch in table.iter_batches(batch_size=64, columns=[field], use_threads=False):
                for text in batch.column(0).to_pylist():
                    row += 1
                    yield _checked(text, f"{path}, row {row}")
    except (arrow.ArrowException, OSError, UnicodeDecodeError) as error:
        raise UserError(f"Cannot read {path} as Parquet, after {row} rows: {error}") from error


def _check_field(field: str, found: Iterable[str], where: str) -> None:
    if field not in found:
        names = ", ".join(repr(name[:60]) for name in list(found)[:50]) or "none"
        raise UserError(
            f"{where}: no field {field!r}. Fields found: {names}. Choose one with --text-field "
            "(in `train`, --data.text-field)."
        )


def _checked(text: Any, where: str) -> str:
    if not isinstance(text, str):
        raise UserError(f"{where}: the text must be a string, not {text!r:.60}.")
    if len(text) > MAX_RECORD:
        raise _too_long(where)
    return text


def _too_long(where: str) -> UserError:
    return UserError(
        f"{where}: this record is over the limit of {MAX_RECORD:,} characters. Split it, or save "
        "it as a plain text file, which may have any size."
    )
