"""The transport of one host or one cluster: payloads travel by a collective."""

import dataclasses
import math
import time
from typing import Any

import jax

from sparseloco_jax import hosts
from sparseloco_jax.errors import RunFailed, UserError
from sparseloco_jax.models import Batch
from sparseloco_jax.training import origin
from sparseloco_jax.training.batches import Batches
from sparseloco_jax.training.state import Position
from sparseloco_jax.training.stopwatch import Stopwatch
from sparseloco_jax.training.storage.checkpoints import Checkpoints
from sparseloco_jax.training.transport import Run, Transport
from sparseloco_jax.transforms.payloads import overlap, selected


class Collective(Transport):
    """Exchanges payloads through a gather over the mesh."""

    def __init__(self, run: Run) -> None:
        self.config, self._engine = run.config, run.engine
        self._batches = Batches(run.corpus, run.config, run.engine.mesh)
        self._checkpoints = Checkpoints(run.engine, run.corpus.fingerprint, run.corpus.notes)
        self._bytes = list(map(run.engine.traffic, range(run.engine.method.fragments)))
        method = run.engine.method  # A thinned average does not show what the replicas chose.
        self._selected = 0 if method.keep else selected(method.payloads(run.engine.shapes.anchor))
        self._compile()
        found = self._checkpoints.restore() or origin.first_state(run.engine, run.corpus)
        self.state, self.position = found
        self._saved = self.position
        self._next: Batch | Exception | None = self._read(self.position)
        self._batches.given_up = run.stop_requested

    @property
    def anchor(self) -> Any:
        return self.state.anchor

    def _read(self, at: Position) -> Batch:
        steps = min(self.config.sync_every, self.config.steps)
        return self._batches.read(at.sequences, steps, at.resizes, at.step, at.changes)

    def _take(self) -> Batch:
        """The next batches. If any host has none, all save what they have trained, and stop."""
        own = str(self._next) if isinstance(self._next, Exception) else None
        failures = hosts.from_all(own)
        if failed := [host for host, failure in enumerate(failures) if failure is not None]:
            self.save()
            if isinstance(self._next, Exception):
                raise self._next
            raise RunFailed(f"On host {failed[0]}: {failures[failed[0]]}")
        assert isinstance(self._next, Batch)
        return self._next

    def _compile(self) -> None:
        """On a state that is then dropped, so that the first round's times are like the others'."""
        engine, steps = self._engine, min(self.config.sync_every, self.config.steps)
        state = engine.random_state(self.config.seed)
        jax.block_until_ready(engine.round(state, self._batches.blank(steps), 1))

    def round(self) -> dict[str, Any]:
        config, before = self.config, self.position
        steps = min(config.sync_every, config.steps - before.step)
        start = time.perf_counter()
        last, after = before.step + steps == config.steps, before.after(steps, config.data)
        watch = Stopwatch()
        self.state, totals = self._engine.round(self.state, self._take(), steps, last, watch.lap)
        try:  # While the devices work. A failure waits until this round can be saved.
            self._next = None if last else self._read(after)
        except (UserError, RunFailed, OSError) as error:
            self._next = error
        totals, laps = jax.tree.map(float, jax.device_get(totals)), watch.stop()
        seconds = time.perf_counter() - start

        tokens = steps * config.data.batch_size * config.data.sequence_length * config.replicas
        exchanges = steps if self._engine.method.every_step else self._engine.syncs(steps, last)
        moved = [self._bytes[n % len(self._bytes)] for n in range(exchanges)]
        sent = sum(each.sent for each in moved)
        self.position = dataclasses.replace(
            after,
            round=before.round + 1,
            tokens=before.tokens + tokens,
            bytes_sent=before.bytes_sent + sent,
        )
        senders = round(totals["tally"].healthy)
        metrics = totals["tally"].means() | ({} if senders else {"train_loss": math.nan})
        metrics |= self._batches.epochs(after.sequences, after.resizes, after.step, after.changes)
        metrics |= {
            "bytes_sent": sent,
            "bytes_received": sum(each.received for each in moved),
            "seconds": seconds,
            "unhealthy_replicas": config.replicas - senders,
        }
        if (sync := laps.get("sync")) is not None:
            metrics |= {"compute_seconds": seconds - sync, "sync_seconds": sync}
        if "error_norm" in totals:
            metrics["error_norm"] = totals["error_norm"] / config.replicas
        if (shared := overlap(sum(totals.get("moved", ())), self._selected, senders)) is not None:
            metrics["overlap"] = shared
        return metrics

    def save(self) -> None:
        if self.position != self._saved:
            self._checkpoints.save(self.state, self.position)
            self._saved = self.position

    def close(self) -> None:
        self._checkpoints.close()
