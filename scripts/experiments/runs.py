"""One small file for each finished run, named after its settings."""

import contextlib
import dataclasses
import hashlib
import json
import shutil
import time
from pathlib import Path
from typing import Any

import filelock

from scripts.experiments.cosines import WithCosines
from scripts.experiments.design import Result
from scripts.experiments.programs import SweepEngine
from sparseloco_jax.atomic import write_atomically
from sparseloco_jax.errors import Diverged
from sparseloco_jax.models.config import param_shapes
from sparseloco_jax.training import folder, hosts, settings
from sparseloco_jax.training.collective import Collective
from sparseloco_jax.training.config import Config
from sparseloco_jax.training.loop import train
from sparseloco_jax.training.methods import count

VERSION = 1
_PLACEMENT = ("mesh.", "cluster.", "checkpoint.", "data.path")


def _changes(config: Config) -> dict[str, Any]:
    """What differs from the defaults, so that a setting added later renames no result."""
    defaults = dict(settings.flatten(Config()))
    return {
        name: value
        for name, value in settings.flatten(config)
        if value != defaults[name] and name != "out" and not name.startswith(_PLACEMENT)
    }


@dataclasses.dataclass(frozen=True)
class Runs:
    results: Path
    work: Path
    """Where runs keep their checkpoints until they finish."""
    take_turns: bool = False
    """Other processes share `work`: wait for one that is training the same run."""

    def _path(self, config: Config, cosines: bool) -> Path:
        text = json.dumps([_changes(config), cosines], sort_keys=True)
        return self.results / f"{hashlib.sha256(text.encode()).hexdigest()[:12]}.json"

    def stored(self, config: Config, cosines: bool) -> Result | None:
        path = self._path(config, cosines)
        return json.loads(path.read_bytes()) if path.exists() else None

    def measured(self, config: Config, cosines: bool) -> Result | None:
        """The stored result, after training or resuming the run if there is none."""
        path = self._path(config, cosines)
        lock = self.work / f"{path.stem}.lock"
        with filelock.FileLock(lock) if self.take_turns else contextlib.nullcontext():
            return self.stored(config, cosines) or self._trained(config, cosines, path)

    def _trained(self, config: Config, cosines: bool, path: Path) -> Result:
        out, diverged, start = self.work / path.stem, False, time.process_time()
        try:
            config = dataclasses.replace(config, out=str(out))
            if signal := train(config, WithCosines if cosines else Collective, SweepEngine):
                raise SystemExit(128 + signal)
        except Diverged:
            diverged = True
        result = hosts.from_all(_result(config, diverged, start) if hosts.is_first() else None)[0]
        self.results.mkdir(parents=True, exist_ok=True)
        write_atomically(path, json.dumps(result).encode() + b"\n")
        if hosts.is_first():
            shutil.rmtree(out)
        return result


def _result(config: Config, diverged: bool, start: float) -> Result:
    out = Path(config.out)
    records = folder.read_metrics(out)
    names = [name for name in (records[0] if records else ()) if name.startswith("cosine_")]
    return {
        "version": VERSION,
        "settings": _changes(config),
        "corpus": folder.read_identity(out)["corpus"][:16],
        "weights": count(param_shapes(config.model)),
        "val_loss": None if diverged else round(records[-1]["val_loss"], 5),
        "bytes_sent": sum(record["bytes_sent"] for record in records),
        "cpu_seconds": round(time.process_time() - start),
        "cosines": {name: [round(record[name], 3) for record in records] for name in names},
    }
