"""The one training loop, for every method and every transport."""

import contextlib
import logging
import math
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax

from sparseloco_jax import hosts, models
from sparseloco_jax.errors import Diverged
from sparseloco_jax.models.hugging_face.source import keep_source_files
from sparseloco_jax.training import cluster, compile_cache, layouts, lineage, origin
from sparseloco_jax.training.batches import Batches, HeldOut
from sparseloco_jax.training.collective import Collective
from sparseloco_jax.training.config import Config
from sparseloco_jax.training.engine import Engine
from sparseloco_jax.training.mesh import MeshLayout, build_mesh, device_memory, set_up_cpu_devices
from sparseloco_jax.training.methods import count
from sparseloco_jax.training.reporting.progress import ProgressBar
from sparseloco_jax.training.reporting.summary import summarize
from sparseloco_jax.training.reporting.trackers import Tracker, open_trackers
from sparseloco_jax.training.reporting.utilization import utilization
from sparseloco_jax.training.schedule import is_last_stable, schedule
from sparseloco_jax.training.signals import stop_requests
from sparseloco_jax.training.storage import folder, frozen, place
from sparseloco_jax.training.transport import Connect, Run, Transport
from sparseloco_jax.training.weights import with_frozen

_log = logging.getLogger(__name__)


def train(
    config: Config,
    connect: Connect = Collective,
    engine_type: type[Engine] = Engine,
    known: lineage.Known | None = None,
    frozen_source: frozen.Get | None = None,
    more_copies: int = 0,
) -> int:
    """Runs or resumes a run. Gives 0 when it is finished, or the signal that stopped it.

    A run that joins others splits its data as they do, which is `known`, and copies their frozen
    weights from `frozen_source`. Its transport holds `more_copies` of the weights than ours.
    """
    set_up_cpu_devices(config)
    cluster.join(config.cluster)
    compile_cache.use(config.compile_cache)
    stored, its_own = origin.stored_run(config)
    with hosts.together():
        config = origin.resolved(config, stored)
        corpus = lineage.opened(config, its_own or known, stored)
        pretrained = None if stored else origin.tokenizer_of(config)
        corpus.check_model(models.build(config.model).vocab_size, pretrained=pretrained)
    cluster.check_alike(config, corpus.fingerprint)
    # All hosts must compile one program, so they go by the smallest memory.
    room = min(hosts.from_all(device_memory(jax.devices()) or 0))
    # The estimates have been held only against a GPU's compiler. A TPU's pads more.
    room *= jax.default_backend() != "tpu"

    with contextlib.ExitStack() as stack:
        with hosts.together():
            mesh = build_mesh(config)
            config = layouts.settled(config, MeshLayout.of(mesh), room, more_copies)
            engine = engine_type(config, mesh)
            # These refuse a short corpus and a bad location before anything is written.
            batches = Batches(corpus, config, engine.mesh)
            place.directory(config)
            if hosts.is_first():
                stack.enter_context(folder.claim(config, corpus))
                if not stored:
                    keep_source_files(pretrained, Path(config.out, "tokenizer"))
        stack.enter_context(place.claim(config))
        engine = with_frozen(engine, frozen_source)
        signal = stack.enter_context(stop_requests())
        run = Run(engine.config, corpus, engine, signal)
        _introduce(run)
        transport = stack.enter_context(contextlib.closing(connect(run)))
        _warn_of_repeats(batches, transport)
        held_out = HeldOut(corpus, engine)

        def validate() -> dict[str, float]:
            return held_out.metrics(transport.anchor)

        with contextlib.ExitStack() as open_files:
            with hosts.together():
                trackers = _open_trackers(run, transport, open_files) if hosts.is_first() else []
            stopped, val_loss = _rounds(run, transport, validate, trackers, signal)
        transport.save()
        if not stopped:
            summarize(run, transport, validate()["val_loss"] if val_loss is None else val_loss)
    if stopped:
        _log.info("Stopped at step %d. The same command resumes.", transport.position.step)
    return stopped


def _introduce(run: Run) -> None:
    config, mesh, ways = run.config, run.engine.mesh, run.engine.ways
    recompute = config.model.recompute
    again = "" if recompute in ("auto", "none") else f", --model.recompute {recompute}"
    idle = f" and {count(run.engine.frozen):,} frozen" if run.engine.frozen else ""
    _log.info(
        f"{config.method}: {count(run.engine.shapes.anchor):,} weights{idle}, "
        f"{config.replicas} replicas "
        f"on {mesh.shape['replica']}×{ways.devices} {mesh.devices.flat[0].device_kind} "
        f"devices{f' ({ways})' * (ways.devices > ways.fsdp)}, "
        f"{run.corpus.train_tokens:,} training tokens{again}. Compiling…"
    )


def _warn_of_repeats(batches: Batches, transport: Transport) -> None:
    config, now = transport.config, transport.position
    end = now.after(config.steps - now.step, config.data)
    epochs = batches.epochs(end.sequences, end.resizes, end.step, end.changes)
    for key, epoch in epochs.items():
        if epoch > 1 and not transport.finished and (key != "epoch" or len(epochs) == 1):
            name = key.partition("/")[2] or "the data"
            # A swarm's peer can count only its own reading.
            _log.warning("This run will repeat %s: it reads it at least %.2f times.", name, epoch)


def _open_trackers(run: Run, transport: Transport, stack: contextlib.ExitStack) -> list[Tracker]:
    config, out, position = transport.config, Path(run.config.out), transport.position
    if position.step:
        rate = _rate(config, position.step)
        _log.info("Resuming %s from step %d, at a learning rate of %.3g.", out, position.step, rate)
    trackers = open_trackers(config.log.trackers, out, config.to_dict())
    trackers += [folder.MetricsFile(out, position), ProgressBar(transport)]
    for tracker in trackers:
        stack.callback(tracker.close)
    folder.describe(run.config, run.corpus)
    return trackers


def _rate(config: Config, step: int) -> float:
    return float(schedule(config)(step))


def _rounds(
    run: Run,
    transport: Transport,
    validate: Callable[[], dict[str, float]],
    trackers: list[Tracker],
    signal: Callable[[], int],
) -> tuple[int, float | None]:
    """Trains to the end or a signal. Gives the signal or 0, and the last round's validation."""
    config, record = run.config, dict[str, Any]()
    # The second round, when all is compiled and warm.
    profiled = min(transport.position.step + config.sync_every, config.steps - 1)
    while not transport.finished:
        before = transport.position
        if stopped := max(hosts.from_all(signal())):
            return stopped, None
        tracing = config.log.profile and before.step <= profiled < before.step + config.sync_every
        start = time.perf_counter()
        with (
            jax.profiler.trace(Path(config.out, "profile")) if tracing else contextlib.nullcontext()
        ):
            metrics = transport.round()
        if metrics is None:
            continue
        position, config = transport.position, transport.config
        record = {"step": position.step, "round": position.round, "tokens": position.tokens}
        record |= {"seconds": time.perf_counter() - start, **metrics}
        steps = record.get("steps_taken", position.step - before.step)
        record["learning_rate"] = _rate(config, position.step - 1)
        record["mfu"] = utilization(run.engine, steps, record["seconds"])
        every = config.log.eval_every
        if transport.finished or (every and position.round % every == 0):
            record |= validate()
        _check_health(config, record)
        for tracker in (*trackers, transport):
            tracker.log(record)
        if position.round % config.checkpoint.every == 0 or is_last_stable(config, position.step):
            transport.save()
    return 0, record.get("val_loss")


def _check_health(config: Config, record: dict[str, Any]) -> None:
    limit = config.log.max_loss or 3 * math.log(max(models.build(config.model).vocab_size, 3))
    for key, name in (("train_loss", "training"), ("val_loss", "validation")):
        if not (loss := record.get(key, 0)) <= limit:
            cause = f"the {name} loss is {loss:.4g}, above log.max_loss ({limit:.3g})"
            if not math.isfinite(loss):
                cause = f"the {name} loss or its gradient is not finite on any replica"
            raise Diverged(
                f"The run diverged at step {record['step']}: {cause}. Its checkpoints are kept as "
                "they were. Try a lower --inner.learning-rate, with another --out."
            )
    if unhealthy := record.get("unhealthy_replicas"):
        _log.warning(
            "Round %d: %d of the replicas met a non-finite gradient, and sent nothing.",
            record["round"],
            unhealthy,
        )
