"""Finished runs: one file for each experiment, with a line of JSON for each run."""

import dataclasses
import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

import filelock

from sparseloco_jax import settings
from sparseloco_jax.atomic import write_atomically
from sparseloco_jax.errors import UserError
from sparseloco_jax.training.config import Config

VERSION = 2
Result = dict[str, Any]

_PLACEMENT = ("out", "compile_cache", "mesh", "cluster", "checkpoint", "data.path", "model.remat")
_BASELINE = dict(settings.flatten(Config())) | json.loads(
    Path(__file__).with_name("baseline.json").read_bytes()
)
"""The defaults, frozen: neither a new setting nor a changed default renames a result."""


class Job(NamedTuple):
    """One run that an experiment needs."""

    config: Config
    cosines: bool = False
    late: int = 0
    native: bool = False

    @property
    def settings(self) -> dict[str, Any]:
        """All that decides its result, but for the corpus, as changes to the baseline."""
        changes = {
            name: value
            for name, value in settings.flatten(self.config)
            if not {name, name.split(".")[0]} & set(_PLACEMENT)
            and json.dumps(value) != json.dumps(_BASELINE[name])
        }
        return changes | {name: x for name in self._fields[1:] if (x := getattr(self, name))}

    @property
    def key(self) -> str:
        return _key(self.settings)


def _key(changes: dict[str, Any]) -> str:
    return json.dumps(changes, sort_keys=True)


def _read(path: Path) -> dict[str, Result]:
    try:
        results = [json.loads(line) for line in path.read_bytes().splitlines() if line.strip()]
        if versions := {result["version"] for result in results} - {VERSION}:
            raise ValueError(f"its version is {versions.pop()}, not {VERSION}")
        return {_key(result["settings"]): result for result in results}
    except (ValueError, KeyError, TypeError) as error:
        raise UserError(f"{path} is not a file of runs: {error}") from error


@dataclasses.dataclass(frozen=True)
class Store:
    """An experiment's file. The runs of the files beside it are found too, and so shared."""

    path: Path

    def all(self) -> dict[str, Result]:
        paths = sorted(self.path.parent.glob("*.jsonl"), key=lambda path: path == self.path)
        return {key: result for path in paths for key, result in _read(path).items()}

    def add(self, results: Iterable[Result], *, drop_others: bool = False) -> None:
        """Several processes may add at once."""
        self.path.parent.mkdir(parents=True, exist_ok=True)
        with filelock.FileLock(self.path.with_name(".lock")):
            before = _read(self.path) if self.path.exists() else {}
            after = ({} if drop_others else before) | {_key(r["settings"]): r for r in results}
            if after != before:
                lines = (json.dumps(result) + "\n" for result in after.values())
                write_atomically(self.path, "".join(lines).encode())
