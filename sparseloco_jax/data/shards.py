"""The folder that `prepare` writes: flat token files, a tokenizer, and an index of both."""

import dataclasses
import json
from pathlib import Path

import numpy as np

from sparseloco_jax.atomic import write_atomically
from sparseloco_jax.errors import UserError
from sparseloco_jax.hub import read_json

INDEX = "shards.json"
VERSION = 1


@dataclasses.dataclass
class Index:
    """The content of `shards.json`. Shard i is the file `shard_path(folder, i)`."""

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

    def write(self, folder: Path) -> None:
        content = {"version": VERSION, **dataclasses.asdict(self)}
        write_atomically(folder / INDEX, json.dumps(content, indent=1).encode() + b"\n")

    @classmethod
    def read(cls, folder: Path) -> "Index":
        content = read_json(folder / INDEX)
        if (version := content.pop("version", None)) != VERSION:
            raise UserError(
                f"{folder / INDEX} has format version {version!r}, and this sparseloco-jax reads "
                f"version {VERSION}. Upgrade it, or prepare the data again."
            )
        try:
            index = cls(**content)
            if (
                index.dtype in ("uint8", "uint16", "uint32")
                and 0 < index.validation_fraction < 1
                and len(index.shard_tokens) == len(index.shard_sha256)
                and all(type(count) is int and count > 0 for count in index.shard_tokens)
            ):
                return index
        except TypeError:
            pass
        raise UserError(f"{folder / INDEX} is damaged. Copy it again, or prepare the data again.")


def shard_path(folder: Path, number: int) -> Path:
    return folder / f"tokens-{number:05d}.bin"


def map_shards(folder: Path, index: Index) -> list[np.ndarray]:
    """The shards that the index lists, memory-mapped."""
    dtype = np.dtype(index.dtype).newbyteorder("<")
    shards: list[np.ndarray] = []
    for number, count in enumerate(index.shard_tokens):
        path = shard_path(folder, number)
        if not path.is_file() or path.stat().st_size != count * dtype.itemsize:
            raise UserError(
                f"{path} is missing or does not hold its {count:,} tokens. Copy it again, or "
                f"delete {folder} and prepare the data again."
            )
        shards.append(map_file(path, dtype))
    return shards


def map_file(path: Path, dtype: np.dtype) -> np.ndarray:
    """A flat file of tokens, read-only."""
    try:
        return np.memmap(path, dtype, mode="r")
    except OSError as error:
        raise UserError(
            f"Cannot map {path}: {error}. Each token file stays open, so many need a higher "
            "`ulimit -n`."
        ) from error
