"""The folder that `prepare` writes: flat token files, a tokenizer, and an index of both."""

import dataclasses
import functools
import hashlib
import json
import os
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from sparseloco_jax.atomic import write_atomically
from sparseloco_jax.data.tokens import Part, Tokens
from sparseloco_jax.data.usage import Origin
from sparseloco_jax.errors import UserError
from sparseloco_jax.hub import read_json
from sparseloco_jax.legacy import shards as legacy

INDEX = "shards.json"
VERSION = 3
BLOCK = 2**18
"""Bytes of a shard that have one checksum, so that they can be fetched alone."""
CHECKED_AT_ONCE = 2**28
"""A folder of up to so many bytes is checked as it is opened. Any block is, before it is used."""


@dataclasses.dataclass
class Index:
    """The content of `shards.json`. Shard i is the file `shard_name(i)`."""

    tokenizer: str
    tokenizer_fingerprint: str
    """Empty: that of the tokenizer in the folder."""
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
    file_tokens: list[int] = dataclasses.field(default_factory=list)
    """How many are from each input file so far."""
    file_names: list[str] = dataclasses.field(default_factory=list)
    """Once the folder is complete, each input file's `Origin`, as DIGEST:PLACE."""
    settings: dict[str, str] = dataclasses.field(default_factory=dict)
    """Those of `DataConfig` with which the input files were read."""

    def checksums(self) -> dict[str, str]:
        """That of each shard's blocks' checksums, by the shard's own."""
        names = {shard_name(n, "sums"): whole for n, whole in enumerate(self.shard_sha256)}
        return {names[name]: sums for name, sums in self.other_sha256.items() if name in names}

    def origins(self) -> list[Origin]:
        pairs = zip(self.file_names, self.file_tokens, strict=False)
        return [Origin(*name.partition(":")[::2], count) for name, count in pairs]

    def write(self, folder: Path) -> None:
        content = {"version": self.version, **dataclasses.asdict(self)}
        write_atomically(folder / INDEX, json.dumps(content, indent=1).encode() + b"\n")

    @classmethod
    def read(cls, folder: Path) -> "Index":
        return cls.parse(read_json(folder / INDEX), folder / INDEX)

    @classmethod
    def parse(cls, content: dict[str, Any], place: object) -> "Index":
        content = legacy.index(content)
        if (version := content.get("version")) != VERSION:
            raise UserError(
                f"{place} has format version {version!r}, and this sparseloco-jax reads versions "
                f"1 to {VERSION}. Upgrade it, or prepare the data again."
            )
        try:
            index = cls(**content)
            numbers = [
                *index.shard_tokens,
                *(count + 1 for count in index.file_tokens),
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
                and isinstance(index.settings, dict)
                and all(isinstance(name, str) for name in index.file_names)
                and (
                    not index.file_names
                    or sum(f.tokens for f in index.origins()) == sum(index.shard_tokens)
                )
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


def block_sums(chunks: Iterable[bytes], whole: str) -> bytes | None:
    """The SHA-256 of each block of a shard. None unless that of all its bytes is `whole`."""
    digest, sums = hashlib.sha256(), []
    for block in in_blocks(chunks):
        digest.update(block)
        sums.append(hashlib.sha256(block).digest())
    return b"".join(sums) if digest.hexdigest() == whole else None


class TokenFile:
    """A flat file of tokens. It is open only while it is read, so there may be any number."""

    def __init__(self, path: Path, dtype: np.dtype, offset: int = 0) -> None:
        self.path, self.dtype, self._offset = path.absolute(), dtype, offset
        self._size = path.stat().st_size

    def __len__(self) -> int:
        return (self._size - self._offset) // self.dtype.itemsize

    def __getitem__(self, span: slice) -> np.ndarray:
        start, stop = (self._offset + n * self.dtype.itemsize for n in span.indices(len(self))[:2])
        return np.frombuffer(self._read(start, max(start, stop))[0], self.dtype)

    def _read(self, start: int, stop: int) -> tuple[bytes, tuple[int, int]]:
        """These bytes, and what changes when the file is written or replaced."""
        try:
            with open(self.path, "rb") as file:
                file.seek(start)
                content, facts = file.read(stop - start), os.fstat(file.fileno())
        except OSError as error:
            raise UserError(f"Cannot read {self.path}: {error.strerror or error}.") from error
        if facts.st_size != self._size:
            raise UserError(f"{self.path} was changed while it was in use.")
        return content, (facts.st_ino, facts.st_ctime_ns)


class _Shard(TokenFile):
    """It gives only tokens that match the index's checksums."""

    def __init__(self, folder: Path, index: Index, number: int) -> None:
        super().__init__(folder / shard_name(number), index.stored_dtype)
        self._whole = index.shard_sha256[number]
        self._of_sums = index.other_sha256.get(shard_name(number, "sums"))
        self._checked: dict[int, tuple[int, int]] = {}

    def _damaged(self) -> UserError:
        return UserError(
            f"{self.path} is damaged or altered: it does not match its checksum. Copy it again, "
            f"or delete {self.path.parent} and prepare the data again."
        )

    def check_whole(self) -> bytes:
        """Gives its blocks' checksums."""
        read = super()._read
        blocks = (read(at, at + BLOCK)[0] for at in range(0, self._size, BLOCK))
        if (sums := block_sums(blocks, self._whole)) is None:
            raise self._damaged()
        return sums

    @functools.cached_property
    def _sums(self) -> bytes:
        path = self.path.with_suffix(".sums")
        sums = path.read_bytes() if path.is_file() else b""
        return sums if hashlib.sha256(sums).hexdigest() == self._of_sums else self.check_whole()

    def _read(self, start: int, stop: int) -> tuple[bytes, tuple[int, int]]:
        content, stamp = super()._read(start, stop)
        for number in range(start // BLOCK, -(-stop // BLOCK)):
            if self._checked.get(number) != stamp:
                block, _ = super()._read(number * BLOCK, (number + 1) * BLOCK)
                if hashlib.sha256(block).digest() != self._sums[32 * number : 32 * number + 32]:
                    raise self._damaged()
                self._checked[number] = stamp
        return content, stamp


def open_shards(folder: Path, index: Index) -> Tokens:
    """The shards that the index lists."""
    size, shards = index.stored_dtype.itemsize, []
    for number, count in enumerate(index.shard_tokens):
        path = folder / shard_name(number)
        if not path.is_file() or path.stat().st_size != count * size:
            raise UserError(
                f"{path} is missing or does not hold its {count:,} tokens. Copy it again, or "
                f"delete {folder} and prepare the data again."
            )
        shards.append(_Shard(folder, index, number))
    if sum(index.shard_tokens) * size <= CHECKED_AT_ONCE:
        for shard in shards:
            shard.check_whole()

    def read(name: str) -> bytes:
        return (folder / name).read_bytes() if (folder / name).is_file() else b"absent"

    return index.tokens(shards, read, folder)
