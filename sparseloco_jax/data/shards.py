"""The folder that `prepare` writes: flat token files, a tokenizer, and an index of both."""

import dataclasses
import hashlib
import json
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from sparseloco_jax.atomic import write_atomically
from sparseloco_jax.data.tokens import Part, Tokens
from sparseloco_jax.errors import UserError
from sparseloco_jax.hub import read_json

INDEX = "shards.json"
VERSION = 2
"""A folder's version is also that of the reading rules by which it was made."""
BLOCK = 2**18
"""Bytes of a shard that have one checksum, so that they can be fetched alone."""
_SINCE_VERSION_2 = ("masked", "largest_token", "held_out_tokens", "other_sha256")


@dataclasses.dataclass
class Index:
    """The content of `shards.json`. Shard i is the file `shard_name(i)`."""

    tokenizer: str
    tokenizer_fingerprint: str
    dtype: str
    validation_fraction: float
    inputs: str
    """A digest of the input files' stamps and the settings, so that only the same job resumes."""
    next_piece: list[int] | None
    """Where reading goes on, as file and piece. None once the folder is complete."""
    documents: int = 0
    empty_documents: int = 0
    shard_tokens: list[int] = dataclasses.field(default_factory=list)
    shard_sha256: list[str] = dataclasses.field(default_factory=list)
    version: int = VERSION
    masked: bool = False
    """The tokens may have `UNCOUNTED` added, and each shard has a file of its documents' starts."""
    largest_token: int | None = None
    held_out_tokens: int = 0
    """So many tokens at the end are the data set's own validation split."""
    other_sha256: dict[str, str] = dataclasses.field(default_factory=dict)
    """Of the files that go with the shards, by name."""

    def write(self, folder: Path) -> None:
        content = {"version": self.version, **dataclasses.asdict(self)}
        if self.version == 1:
            content = {key: value for key, value in content.items() if key not in _SINCE_VERSION_2}
        write_atomically(folder / INDEX, json.dumps(content, indent=1).encode() + b"\n")

    @classmethod
    def read(cls, folder: Path) -> "Index":
        return cls.parse(read_json(folder / INDEX), folder / INDEX)

    @classmethod
    def parse(cls, content: dict[str, Any], place: object) -> "Index":
        if (version := content.get("version")) not in (1, VERSION):
            raise UserError(
                f"{place} has format version {version!r}, and this sparseloco-jax reads versions "
                f"1 to {VERSION}. Upgrade it, or prepare the data again."
            )
        try:
            index = cls(**content)
            numbers = [
                *index.shard_tokens,
                index.held_out_tokens + 1,
                (index.largest_token or 0) + 1,
            ]
            if (
                index.dtype in ("uint8", "uint16", "uint32")
                and 0 < index.validation_fraction < 1
                and len(index.shard_tokens) == len(index.shard_sha256)
                and all(type(count) is int and count > 0 for count in numbers)
                and index.held_out_tokens <= sum(index.shard_tokens)
                and isinstance(index.other_sha256, dict)
            ):
                return index
        except TypeError:
            pass
        raise UserError(f"{place} is damaged. Copy it again, or prepare the data again.")

    @property
    def stored_dtype(self) -> np.dtype:
        return np.dtype(self.dtype).newbyteorder("<")

    def checked(self, name: str, content: bytes, folder: object) -> bytes:
        """The content of one of the files that go with the shards."""
        if hashlib.sha256(content).hexdigest() != self.other_sha256.get(name):
            raise UserError(
                f"{folder}/{name} is damaged. Copy it again, or prepare the data again."
            )
        return content

    def tokens(
        self, shards: Iterable[Part], read: Callable[[str], bytes], folder: object
    ) -> Tokens:
        """The shards as one. `read` gives the content of another file of the folder."""

        def starts(number: int) -> np.ndarray | None:
            if not self.masked:
                return None
            name = shard_name(number, "starts")
            return np.frombuffer(self.checked(name, read(name), folder), "<i8")

        return Tokens.joined(Tokens([s], self.masked, starts(n)) for n, s in enumerate(shards))


def shard_name(number: int, extension: str = "bin") -> str:
    return f"tokens-{number:05d}.{extension}"


def in_blocks(chunks: Iterable[bytes | memoryview]) -> Iterator[bytes]:
    """The same bytes, `BLOCK` at a time."""
    held = bytearray()
    for chunk in chunks:
        held += chunk
        while len(held) >= BLOCK:
            yield bytes(held[:BLOCK])
            del held[:BLOCK]
    if held:
        yield bytes(held)


def map_shards(folder: Path, index: Index) -> Tokens:
    """The shards that the index lists, memory-mapped."""
    dtype, shards = index.stored_dtype, []
    for number, count in enumerate(index.shard_tokens):
        path = folder / shard_name(number)
        if not path.is_file() or path.stat().st_size != count * dtype.itemsize:
            raise UserError(
                f"{path} is missing or does not hold its {count:,} tokens. Copy it again, or "
                f"delete {folder} and prepare the data again."
            )
        shards.append(map_file(path, dtype))

    def read(name: str) -> bytes:
        return (folder / name).read_bytes() if (folder / name).is_file() else b"absent"

    return index.tokens(shards, read, folder)


def map_file(path: Path, dtype: np.dtype, offset: int = 0) -> np.ndarray:
    """A flat file of tokens, read-only."""
    try:
        if path.stat().st_size == offset:
            return np.empty(0, dtype)
        return np.memmap(path, dtype, mode="r", offset=offset)
    except OSError as error:
        raise UserError(
            f"Cannot map {path}: {error}. Each token file stays open, so many need a higher "
            "`ulimit -n`."
        ) from error
