"""One small file for each finished run, named after its settings."""

import contextlib
import dataclasses
import hashlib
import json
import shutil
import signal
import time
from pathlib import Path
from typing import Any

import filelock

from scripts.experiments.cosines import WithCosines
from scripts.experiments.design import Result
from scripts.experiments.programs import SweepEngine
from sparseloco_jax import data, hosts, models, settings
from sparseloco_jax.atomic import write_atomically
from sparseloco_jax.errors import Diverged, UserError
from sparseloco_jax.training import cluster
from sparseloco_jax.training.collective import Collective
from sparseloco_jax.training.config import Config
from sparseloco_jax.training.loop import train
from sparseloco_jax.training.mesh import set_up_cpu_devices
from sparseloco_jax.training.methods import count
from sparseloco_jax.training.origin import resolved
from sparseloco_jax.training.storage import folder
from sparseloco_jax.training.transport import Run, Transport

VERSION = 1
_PLACEMENT = ("mesh.", "cluster.", "checkpoint.", "data.path")
_BASELINE = dict(settings.flatten(Config())) | json.loads(
    Path(__file__).with_name("baseline.json").read_bytes()
)
"""The defaults, frozen: neither a new setting nor a changed default renames a result."""


def _changes(config: Config) -> dict[str, Any]:
    return {
        name: value
        for name, value in settings.flatten(config)
        if name != "out"
        and not name.startswith(_PLACEMENT)
        and json.dumps(value) != json.dumps(_BASELINE[name])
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

    def check_corpus(self, config: Config) -> None:
        """Refuses to mix runs on this config's text with those on another."""
        ours = data.open_corpus(resolved(config).data).fingerprint
        for path in self.results.glob("*.json"):
            if not ours.startswith(json.loads(path.read_bytes())["corpus"]):
                raise UserError(
                    f"{self.results} holds runs on other text; the default text changes with "
                    "Python's version. Choose another --results, or pass --draw-only."
                )

    def stored(self, config: Config, cosines: bool) -> Result | None:
        path = self._path(config, cosines)
        return json.loads(path.read_bytes()) if path.exists() else None

    def measured(self, config: Config, cosines: bool) -> Result | None:
        """The stored result, after training or resuming the run if there is none."""
        set_up_cpu_devices(config)
        cluster.join(config.cluster)
        path = self._path(config, cosines)
        lock = self.work / f"{path.stem}.lock"
        with filelock.FileLock(lock) if self.take_turns else contextlib.nullcontext():
            stored = hosts.from_all(self.stored(config, cosines))[0]
            return stored or self._trained(config, cosines, path)

    def _trained(self, config: Config, cosines: bool, path: Path) -> Result:
        out, diverged, start = self.work / path.stem, False, time.process_time()
        place = config.checkpoint.directory and f"{config.checkpoint.directory}/{path.stem}"
        config = settings.updated(config, {"out": str(out), "checkpoint": {"directory": place}})
        runs: list[Run] = []

        def connect(run: Run) -> Transport:
            runs.append(run)
            return WithCosines(run) if cosines else Collective(run)

        print(f"Run {path.stem}: {json.dumps(_changes(config))}", flush=True)
        try:
            if number := train(config, connect, SweepEngine):
                raise SystemExit(128 + number)
        except Diverged:
            print(f"Run {path.stem} diverged.")
            diverged = True
        result = hosts.from_all(_result(config, diverged, start) if hosts.is_first() else None)[0]
        if hosts.is_first():
            self.results.mkdir(parents=True, exist_ok=True)
            write_atomically(path, json.dumps(result).encode() + b"\n")
            shutil.rmtree(out)
        if any(hosts.from_all(runs[0].stop_requested())):  # Too late to stop this run.
            raise SystemExit(128 + signal.SIGTERM)
        return result


def _result(config: Config, diverged: bool, start: float) -> Result:
    out = Path(config.out)
    records = folder.read_metrics(out)
    names = [name for name in (records[0] if records else ()) if name.startswith("cosine_")]
    return {
        "version": VERSION,
        "settings": _changes(config),
        "corpus": folder.read_identity(out)["corpus"][:16],
        "weights": count(models.build(config.model).shapes),
        "val_loss": None if diverged else round(records[-1]["val_loss"], 5),
        "bytes_sent": sum(record["bytes_sent"] for record in records),
        "cpu_seconds": round(time.process_time() - start),
        "cosines": {name: [round(record[name], 3) for record in records] for name in names},
    }
