"""The records of JSON Lines or of a JSON array, in bounded memory."""

import json
import re
from collections.abc import Iterator
from typing import Any

from sparseloco_jax.data.text import File, text_blocks
from sparseloco_jax.errors import UserError

MAX_RECORD = 2**26
"""Characters in one record: 64 Mi, some twenty times War and Peace."""
MAX_VALUES = 2**21
"""Values in one record. Each becomes a Python object, many times the size of its text."""

# A byte-order mark counts as space: joining files with `cat` leaves them between records.
_CONTENT = re.compile(r"[^ \t\n\ufeff]")


def too_long(where: str) -> UserError:
    return UserError(
        f"{where}: this record is over the limit of {MAX_RECORD:,} characters. Split it, or save "
        "it as a plain text file, which may have any size."
    )


def too_many_values(where: str) -> UserError:
    return UserError(
        f"{where}: this record is over the limit of {MAX_VALUES:,} values. Give each document a "
        "record of its own, one to a line."
    )


class _ValueCounter:
    """Counts the values in JSON text that comes in blocks, without parsing it."""

    def __init__(self) -> None:
        self.values, self._in_string, self._escape = 0, False, ""

    def add(self, block: str) -> None:
        block = (self._escape + block).replace("\\\\", "").replace('\\"', "")
        self._escape = "\\" * block.endswith("\\")
        parts = block.split('"')
        self.values += sum(map("".join(parts[self._in_string :: 2]).count, ",[{"))
        self._in_string ^= len(parts) % 2 == 0


class _JsonStream:
    """Reads JSON values one by one, holding little more than the current one."""

    def __init__(self, path: File) -> None:
        self.path, self.line = path, 1
        self._blocks, self._decoder = text_blocks(path), json.JSONDecoder()
        self._buffer, self._at = "", 0

    def where(self) -> str:
        return f"{self.path}, line {self.line}"

    def _advance(self, to: int) -> None:
        self.line += self._buffer.count("\n", self._at, to)
        self._at = to

    def _read_more(self) -> bool:
        """All that is held belongs to one unfinished record."""
        held, more, tally = self._buffer[self._at :], [], _ValueCounter()
        if counting := len(held) > MAX_VALUES // 4:
            tally.add(held)
            if tally.values > MAX_VALUES:
                raise too_many_values(self.where())
        # Doubling keeps the repeated parsing of one long record linear in its length.
        wanted = min(len(held), MAX_RECORD - len(held))
        for block in self._blocks:
            more.append(block)
            if counting:
                tally.add(block)
            if (wanted := wanted - len(block)) < 0 or tally.values > MAX_VALUES:
                break
        if more:
            self._buffer, self._at = "".join([held, *more]), 0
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
                    raise too_long(self.where()) from None
                if not (mendable and self._read_more()):
                    raise UserError(
                        f"{self.where()}: the record that starts here is not valid JSON "
                        f"({error.msg.removesuffix(' at')}). Mend or remove it."
                    ) from error
            except (ValueError, RecursionError) as error:
                raise UserError(f"{self.where()}: cannot read this record: {error}") from error
            else:
                if end - self._at > MAX_RECORD:
                    raise too_long(self.where())
                self._advance(end)
                return value


def json_records(path: File) -> Iterator[tuple[str, Any]]:
    """Values that follow one another, or that stand in one array, each with its place."""
    stream = _JsonStream(path)
    in_array = stream.take("[")
    while stream.peek() not in ("", "]" if in_array else ""):
        yield stream.where(), stream.value()
        if in_array and not stream.take(",") and stream.peek() not in ("]", ""):
            raise UserError(f"{stream.where()}: a comma is missing between two records.")
    if in_array and not stream.take("]"):
        raise UserError(f"{stream.where()}: the file ends inside its array. Was it cut short?")
    if stream.peek():
        raise UserError(f"{stream.where()}: more follows the array. Give one object per line.")
