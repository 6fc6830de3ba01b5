"""The founder's local paths stay out of the store, on the machine that founded the swarm."""

import contextlib
import json
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import msgspec

from sparseloco_jax import buckets
from sparseloco_jax.atomic import write_atomically
from sparseloco_jax.data.remote.cache import cache_folder
from sparseloco_jax.settings import updated
from sparseloco_jax.swarm.protocol.records import Terms
from sparseloco_jax.training.config import Config

HIDDEN = "(a path on the founder's machine)"
_NAMES_A_PLACE = re.compile(r".*_(file|files|path|dir)")
_SENTENCEPIECE_PLACES = {2: {1: None, 2: None, 54: None}, 3: {6: None}, 5: {6: None}}
"""The trainer's input, model_prefix and seed file, and each normalizer's file of rules."""
_FIELD = re.compile(rb"([\x80-\xff]*[\0-\x7f])([\x80-\xff]*[\0-\x7f])?")


def is_url(path: str) -> bool:
    return path.startswith(tuple(f"{scheme}://" for scheme in (*buckets.SCHEMES, "hf")))


def hidden(config: Config) -> Config:
    """The settings as the store may hold them. The tokenizer's files are stored beside them."""
    data = {"path": [path if is_url(path) else HIDDEN for path in config.data.path]}
    tokenizer = {} if config.data.tokenizer == "bytes" else {"tokenizer": HIDDEN}
    model = {"generation": config.model.generation and _without_places(config.model.generation)}
    return updated(config, {"data": data | tokenizer, "model": model})


def hidden_in(files: dict[str, bytes]) -> dict[str, bytes]:
    """`transformers` notes where it loaded a tokenizer from, and SentencePiece what it learnt."""
    files = dict(files)
    for name in filter(lambda name: name.endswith("config.json"), files):
        files[name] = _without_places(files[name].decode()).encode()
    with contextlib.suppress(KeyError, ValueError):  # tiktoken's text goes by this name too.
        files["tokenizer.model"] = _without_fields(files["tokenizer.model"], _SENTENCEPIECE_PLACES)
    return files


def _without_fields(message: bytes, unwanted: dict[int, Any]) -> bytes:
    """A protocol buffer, less the fields that `unwanted` numbers, or less some fields of those."""
    kept, at = [], 0
    while at < len(message):
        if not (field := _FIELD.match(message, at)):
            raise ValueError("not a protocol buffer")
        tag, size = (sum((b & 127) << 7 * n for n, b in enumerate(x)) for x in field.groups(b""))
        ends = {0: field.end(), 1: field.end(1) + 8, 2: field.end() + size, 5: field.end(1) + 4}
        if (end := ends.get(tag & 7, len(message) + 1)) > len(message):
            raise ValueError("not a protocol buffer")
        if tag >> 3 not in unwanted:
            kept.append(message[at:end])
        elif inner := unwanted[tag >> 3]:
            rest = _without_fields(message[field.end() : end], inner)
            *first, last = (len(rest) >> n & 127 for n in range(0, len(rest).bit_length() or 1, 7))
            kept += field[1], bytes([*(b | 128 for b in first), last]), rest
        at = end
    return b"".join(kept)


def _without_places(text: str) -> str:
    def is_place(key: str, value: Any) -> bool:
        lies_here = isinstance(value, str) and re.match("/.+/", value) and os.path.exists(value)
        return bool(lies_here or _NAMES_A_PLACE.fullmatch(key))

    def kept(table: dict[str, Any]) -> dict[str, Any]:
        return {key: value for key, value in table.items() if not is_place(key, value)}

    values = json.loads(text, object_hook=kept)
    return text if values == json.loads(text) else json.dumps(values, indent=2)


def _note(terms: Terms) -> Path:
    """By the founder's key too, so that nobody else's run.json can lead to these files."""
    return cache_folder() / "swarm-data" / f"{terms.founder}-{terms.id}.json"


def remember(terms: Terms, paths: Sequence[str]) -> None:
    full = [p if is_url(p) else str(Path(os.path.expanduser(p)).absolute()) for p in paths]
    with contextlib.suppress(OSError):  # `join` then asks for them.
        _note(terms).parent.mkdir(parents=True, exist_ok=True)
        write_atomically(_note(terms), json.dumps(full).encode())


def remembered(terms: Terms) -> tuple[str, ...] | None:
    """The paths of the swarm's data, if it was founded here."""
    try:
        return msgspec.json.decode(_note(terms).read_bytes(), type=tuple[str, ...])
    except (OSError, msgspec.MsgspecError):
        return None
