"""A run's directory: which run it holds, who writes to it, and its metrics."""

import contextlib
import dataclasses
import json
import logging
import operator
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import filelock

from sparseloco_jax.atomic import naming, write_atomically
from sparseloco_jax.data import Corpus
from sparseloco_jax.data.usage import Usage
from sparseloco_jax.errors import UserError
from sparseloco_jax.hub import read_json
from sparseloco_jax.legacy import runs as legacy
from sparseloco_jax.training.config import Config
from sparseloco_jax.training.state import Position

_log = logging.getLogger(__name__)
VERSION = 3
RUN, METRICS, USAGE, _LOCK = "run.json", "metrics.jsonl", "usage.json", ".lock"
FROZEN = "frozen"
"""The folder of frozen weights, among the checkpoints."""


def identity(config: Config, fingerprint: str, notes: Mapping[str, Any]) -> dict[str, Any]:
    """What names a run, in its directory and in each of its checkpoints."""
    return {"version": VERSION, "config": config.to_dict(), "corpus": fingerprint, "notes": notes}


def upgraded(stored: Mapping[str, Any], place: object) -> dict[str, Any]:
    """A stored identity in today's format."""
    if (stored := legacy.identity(stored))["version"] != VERSION:
        raise UserError(
            f"{place} has format version {stored['version']}, and this release reads up to "
            f"{VERSION}. Upgrade sparseloco-jax."
        )
    return {key: stored[key] for key in ("version", "config", "corpus", "notes")}


def stored_config(stored: dict[str, Any], place: object) -> Config:
    return Config.from_stored(upgraded(stored, place)["config"])


def check_same_run(
    stored: dict[str, Any], config: Config, fingerprint: str, place: object
) -> Config:
    """Gives the stored settings. A run that has only become longer is the same run."""
    before = stored_config(stored, place)
    found = config.differences(dataclasses.replace(before, steps=max(before.steps, config.steps)))
    if stored["corpus"] != fingerprint:
        found.append("it trained on other data")
    if found:
        outside = config.checkpoint.directory and str(place) != config.out
        flag = "--checkpoint.directory" if outside else "--out"
        raise UserError(
            f"{place} holds a different run: {'; '.join(found)}. Choose another {flag}, or "
            "repeat that run's settings to resume it."
        )
    return before


def is_swarm(location: str) -> bool:
    """Whether this names a swarm's store, rather than a run's directory or a model."""
    # A run's directory has a run.json too, and a store's may be damaged or lost.
    path = Path(location).expanduser()
    signs = (path / RUN, path / "log", path / "rounds", path / "snapshots")
    return "://" in location or sum(sign.exists() for sign in signs) >= 2


def read_identity(out: Path) -> dict[str, Any]:
    try:
        return upgraded(json.loads((out / RUN).read_bytes()), out)
    except (FileNotFoundError, NotADirectoryError) as error:
        raise UserError(f"{out} holds no run: it has no {RUN}.") from error
    except UserError:
        raise
    except (ValueError, KeyError, TypeError, OverflowError, RecursionError) as error:
        raise UserError(f"{out / RUN} is damaged, or not from sparseloco train.") from error


def read_config(out: Path) -> Config:
    """The settings of the run in `out`, with `out` as they are found now."""
    return dataclasses.replace(stored_config(read_identity(out), out), out=str(out))


def read_usage(path: Path) -> Usage:
    """What a run and its parents train on and hold out."""
    return Usage.from_stored(read_json(path).get("files"), path) if path.is_file() else Usage()


def read_metrics(out: Path) -> list[dict[str, Any]]:
    """The records so far, without a last line that a crash cut short."""
    path, records = out / METRICS, []
    lines = path.read_bytes().split(b"\n")[:-1] if path.exists() else []
    for number, line in enumerate(lines, 1):
        try:
            if line.strip():
                records.append(json.loads(line))
                operator.index(records[-1]["round"])
        except (ValueError, KeyError, TypeError, OverflowError, RecursionError) as error:
            raise UserError(f"{path}, line {number}, is damaged. Mend or remove it.") from error
    return records


@contextlib.contextmanager
def locked(folder: Path, name: str = _LOCK) -> Iterator[None]:
    """Holds a lock that ends with this process, however it ends."""
    lock = filelock.FileLock(folder / name, blocking=False)
    try:
        lock.acquire()
    except filelock.Timeout as error:
        raise UserError(f"Another process is training in {folder}. Stop it first.") from error
    try:
        yield
    finally:
        lock.release()


def _has_results(out: Path) -> bool:
    """False for a run that failed before its first round, whose place a retry may take."""
    files = (p for p in out.rglob("*") if p.is_file() and p.stat().st_size)
    files = (p for p in files if p.parent != out / "checkpoints" / FROZEN)
    return any(p.relative_to(out).parts[0] not in (RUN, USAGE, "tokenizer", _LOCK) for p in files)


def started_run(place: str) -> Config | None:
    """The settings of the run in this folder, if there is one that has got anywhere."""
    out = Path(place).expanduser()
    return read_config(out) if (out / RUN).is_file() and _has_results(out) else None


@contextlib.contextmanager
def claim(config: Config, corpus: Corpus) -> Iterator[None]:
    """Holds `config.out` for this run, after checking that it is new or this run's own."""
    out = Path(config.out)

    def resumes() -> bool:
        if not (out / RUN).exists():
            if any(not p.name.startswith((_LOCK, f".{RUN}")) for p in out.iterdir()):
                raise UserError(f"{out} holds other files, and no run. Choose another --out.")
            return False
        stored = read_identity(out)
        if started := _has_results(out):
            # A length counts only once a checkpoint has it, so that a mistyped one can be undone.
            stored["config"]["steps"] = config.steps
            check_same_run(stored, config, corpus.fingerprint, out)
        return started

    with contextlib.ExitStack() as stack:
        try:
            out.mkdir(parents=True, exist_ok=True)
            resumes()  # Before the lock too, so that no lock file is left among a stranger's files.
            stack.enter_context(locked(out))
        except OSError as error:
            raise UserError(f"{out} cannot be used as a directory: {error.strerror}.") from error
        if not resumes():
            (out / USAGE).unlink(missing_ok=True)  # Left by an attempt that failed.
            describe(config, corpus)
        yield


def describe(config: Config, corpus: Corpus) -> None:
    """Records the settings in force, the use of the data, and the tokenizer."""
    text = json.dumps(identity(config, corpus.fingerprint, corpus.notes), indent=2) + "\n"
    write_atomically(Path(config.out, RUN), text.encode())
    usage = read_usage(path := Path(config.out, USAGE)) | corpus.usage
    write_atomically(path, json.dumps({"files": usage.stored()}).encode())
    corpus.tokenizer.save(Path(config.out, "tokenizer"), alone=True)


def _line(record: Mapping[str, Any]) -> bytes:
    return json.dumps(dict(record)).encode() + b"\n"


def write_metrics(out: Path, records: list[dict[str, Any]], last: int) -> list[dict[str, Any]]:
    """Keeps the records up to round `last`, and gives them."""
    kept = [record for record in records if record["round"] <= last]
    write_atomically(out / METRICS, b"".join(map(_line, kept)))
    return kept


class MetricsFile:
    """`metrics.jsonl`, as a tracker. Opening it drops the rounds that will be run again."""

    def __init__(self, out: Path, position: Position) -> None:
        kept = write_metrics(out, read_metrics(out), position.round)
        if sum(record.get("bytes_sent", 0) for record in kept) < position.bytes_sent:
            _log.warning(
                "%s holds only %d of the %d rounds so far. Its plots and sums will lack the rest.",
                *(out / METRICS, len(kept), position.round),
            )
        self._path = out / METRICS

    def log(self, record: Mapping[str, Any]) -> None:
        with naming(self._path), self._path.open("ab") as file:
            file.write(_line(record))
            file.flush()
            os.fsync(file.fileno())  # A checkpoint must never be ahead of its metrics.

    def close(self) -> None:
        """Nothing is left open."""
