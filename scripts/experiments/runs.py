"""Trains the runs that the store lacks."""

import contextlib
import dataclasses
import hashlib
import shutil
import signal
import time
from pathlib import Path

import filelock

from scripts.experiments.cosines import WithCosines
from scripts.experiments.late import Late
from scripts.experiments.native import rounds
from scripts.experiments.programs import SweepEngine
from scripts.experiments.store import VERSION, Job, Result, Store
from sparseloco_jax import data, hosts, models, settings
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


@dataclasses.dataclass(frozen=True)
class Runs:
    store: Store
    work: Path
    """Where runs keep their checkpoints until they finish."""
    take_turns: bool = False
    """Other processes share `work`: wait for one that is training the same run."""

    def check_corpus(self, config: Config) -> None:
        """Refuses to mix runs on this config's text with those on another."""
        ours = data.open_corpus(resolved(config).data).fingerprint
        if not all(ours.startswith(result["corpus"]) for result in self.store.all().values()):
            raise UserError(
                f"{self.store.path.parent} holds runs on other text; the default text changes "
                "with Python's version. Choose another --results, or pass --draw-only."
            )

    def measured(self, job: Job) -> Result:
        """The stored result, after training or resuming the run if there is none."""
        set_up_cpu_devices(job.config)
        cluster.join(job.config.cluster)
        place = f"{self.store.path.parent.resolve()} {job.key}"  # The key leaves out the corpus.
        name = hashlib.sha256(place.encode()).hexdigest()[:12]
        lock = self.work / f"{name}.lock"
        with filelock.FileLock(lock) if self.take_turns else contextlib.nullcontext():
            if stored := hosts.from_all(self.store.all().get(job.key))[0]:
                return stored
            print(f"Run {name}: {job.key}", flush=True)
            return self._native(job) if job.native else self._trained(job, name)

    def _native(self, job: Job) -> Result:
        config, start = job.config, time.process_time()
        loss, engine = rounds.train(config, job.late)
        sent = sum(map(engine.exchange_bytes, range(config.fragments)))
        sent *= config.steps // (1 if engine.method.every_step else config.sync_every)
        corpus = rounds.corpus_of(config.data)
        self.store.add([result := _result(job, corpus, loss if loss < 9 else None, sent, start)])
        return result

    def _trained(self, job: Job, name: str) -> Result:
        out, diverged, start = self.work / name, False, time.process_time()
        place = job.config.checkpoint.directory and f"{job.config.checkpoint.directory}/{name}"
        config = settings.updated(job.config, {"out": str(out), "checkpoint": {"directory": place}})
        runs: list[Run] = []

        def connect(run: Run) -> Transport:
            runs.append(run)
            if job.late:
                return Late(run, job.late)
            return WithCosines(run) if job.cosines else Collective(run)

        try:
            if number := train(config, connect, SweepEngine):
                raise SystemExit(128 + number)
        except Diverged:
            diverged = True
        result: Result = {}
        if hosts.is_first():
            records = folder.read_metrics(out)
            loss = None if diverged else records[-1]["val_loss"]
            result = _result(
                job, runs[0].corpus, loss, sum(r["bytes_sent"] for r in records), start
            )
            if job.cosines and records:
                names = [key for key in records[0] if key.startswith("cosine_")]
                result["cosines"] = {key: [round(r[key], 3) for r in records] for key in names}
            self.store.add([result])
            shutil.rmtree(out)
        if any(hosts.from_all(runs[0].stop_requested())):  # Too late to stop this run.
            raise SystemExit(128 + signal.SIGTERM)
        return hosts.from_all(result)[0]


def _result(job: Job, corpus: data.Corpus, loss: float | None, sent: int, start: float) -> Result:
    return {
        "version": VERSION,
        "settings": job.settings,
        "corpus": corpus.fingerprint[:16],
        "weights": count(models.build(job.config.model).shapes),
        "val_loss": None if loss is None else round(loss, 5),
        "bytes_sent": sent,
        "cpu_seconds": round(time.process_time() - start),
    }
