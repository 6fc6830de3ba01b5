"""Token batches on the mesh. Each host reads only what its own devices train on."""

import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future, wait
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from sparseloco_jax import data
from sparseloco_jax.data.rows import Row, Shape
from sparseloco_jax.data.sequences import Course, Stream, course_at, row_shape, validation_rows
from sparseloco_jax.models import Batch
from sparseloco_jax.models.sharding import batch_axes
from sparseloco_jax.training.config import Config
from sparseloco_jax.training.engine import PRIVATE, Engine

_FETCHERS = 8
_Wanted = tuple[int, int]
"""A replica of this process, and a row's number among those of one reading."""


def batch_layout(config: Config, mesh: Mesh, steps: int, masked: bool = False) -> Batch:
    """The shapes and sharding of all replicas' batches for `steps` steps."""
    rows = config.replicas, steps, config.inner.accumulate, config.microbatch
    length = config.data.sequence_length
    sharding = NamedSharding(mesh, P("replica", None, None, batch_axes(mesh)))

    def array(size: int, dtype: type) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct((*rows, size), dtype, sharding=sharding)

    return Batch(
        array(length + 1, np.int32),
        array(length, np.bool_) if masked else None,
        array(length, np.int32) if config.data.isolate_documents else None,
    )


def _in_background(work: Callable[..., Any], *arguments: Any) -> Future[Any]:
    """Not an executor's thread, which would hold up the exit for as long as a store is down."""
    outcome: Future[Any] = Future()

    def run() -> None:
        try:
            outcome.set_result(work(*arguments))
        except BaseException as error:
            outcome.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return outcome


class Batches:
    """The batches of replicas `first` onward, out of `slots` that divide the corpus."""

    def __init__(
        self, corpus: data.Corpus, config: Config, mesh: Mesh, first: int = 0, slots: int = 0
    ) -> None:
        self.given_up: Callable[[], object] = bool
        """Asked while a store is waited for. If true, `read` raises `InterruptedError`."""
        self._corpus, self._config, self._mesh = corpus, config, mesh
        self._streams = [
            Stream(
                corpus, config.data, seed=config.seed, replica=r, replicas=slots or config.replicas
            )
            for r in range(first, first + config.replicas)
        ]
        self._early: dict[tuple[int, int, Course], list[Future[Any]]] = {}

    def blank(self, steps: int) -> Batch:
        """Zeros in the shape of `read`'s, to compile with."""
        layout = batch_layout(self._config, self._mesh, steps, self._corpus.masked)
        return jax.tree.map(lambda x: jax.numpy.zeros(x.shape, x.dtype, device=x.sharding), layout)

    def _course(self, start: int, resizes: Any, step: int | None, changes: Sequence[int]) -> Course:
        config = self._config.data
        step = start // config.batch_size if step is None else step
        return course_at(config, start, step, changes, resizes)

    def epochs(
        self,
        start: int,
        resizes: Sequence[Sequence[int]] = (),
        step: int | None = None,
        changes: Sequence[int] = (),
    ) -> dict[str, float]:
        """How often the data has been read by then: `epoch`, and `epoch/NAME` in a mixture."""
        each = self._streams[0].epochs(start, self._course(start, resizes, step, changes))
        return {"epoch": max(each.values())} | {f"epoch/{n}": x for n, x in each.items() if n}

    def read(
        self,
        start: int,
        steps: int,
        resizes: Sequence[Sequence[int]] = (),
        step: int | None = None,
        changes: Sequence[int] = (),
    ) -> Batch:
        """The batches of `steps` steps, for replicas that have each read `start` sequences.

        The other arguments are those of the run's `Position`. `step` decides a mixture's weights,
        and is by default that of replicas which have read a batch at every step.
        """
        layout = batch_layout(self._config, self._mesh, steps, self._corpus.masked)
        size, shape = self._config.data.batch_size, layout.tokens.shape
        numbers = np.arange(steps * size).reshape(shape[1:-1])

        def rows_of(index: Any) -> list[_Wanted]:
            replicas = range(len(self._streams))[index[0]]
            return [(r, n) for r in replicas for n in numbers[index[1:4]].ravel().tolist()]

        places = layout.tokens.sharding.addressable_devices_indices_map(shape).values()
        wanted = sorted({row for index in places for row in rows_of(index)})
        course = self._course(start, resizes, step, changes)
        if self._corpus.remote:
            rows = self._fetched(wanted, start, steps, course)
        else:
            rows = self._rows(wanted, start, course)

        def placed(field: int, array: jax.ShapeDtypeStruct) -> jax.Array:
            def shard(index: Any) -> np.ndarray:
                values = np.array([rows[row][field] for row in rows_of(index)])
                return values.reshape(array.sharding.shard_shape(array.shape))

            return jax.make_array_from_callback(array.shape, array.sharding, shard)

        return Batch(*(None if x is None else placed(i, x) for i, x in enumerate(layout)))

    def _rows(self, wanted: list[_Wanted], start: int, course: Course) -> dict[_Wanted, Row]:
        return {(r, n): self._streams[r].row(start + n, course) for r, n in wanted}

    def _fetched(
        self, wanted: list[_Wanted], start: int, steps: int, course: Course
    ) -> dict[_Wanted, Row]:
        """Several at a time, since each may wait for the network. Starts on the next ones too."""

        def begin(start: int) -> list[Future[Any]]:
            shares = filter(None, (wanted[i::_FETCHERS] for i in range(_FETCHERS)))
            return [_in_background(self._rows, share, start, course) for share in shares]

        futures = self._early.get((start, steps, course)) or begin(start)
        while wait(futures, timeout=1).not_done:
            if self.given_up():
                raise InterruptedError("Stopped while waiting for data.")
        rows = {key: row for future in futures for key, row in future.result().items()}
        following = start + steps * self._config.data.batch_size
        self._early = {(following, steps, course): begin(following)}
        # Of a streamed corpus, only the beginning could be checked before the run.
        model = self._config.model
        if model.factory is None and model.vocab_size < self._corpus.tokenizer.vocab_size:
            largest = max(int(row.tokens.max()) for row in rows.values())
            self._corpus.check_token(largest, model.vocab_size, self._config.init is not None)
        return rows


class HeldOut:
    """The loss of weights on data that no replica trains on."""

    def __init__(self, corpus: data.Corpus, engine: Engine) -> None:
        self._engine, config = engine, engine.config
        shape, parts = row_shape(corpus, config.data), corpus.parts
        self._dealt = {
            name: _dealt(part, shape, config, engine.mesh) for name, part in parts.items()
        }
        schedule = np.array([weights for _, weights in config.data.schedule()] or [(1.0,)])
        self._weights = schedule / schedule.sum(axis=1, keepdims=True)
        self._pick = engine.jit(
            lambda batches, numbers: jax.tree.map(lambda x: x[:, numbers], batches)
        )

    def _loss(self, weights: Any, batches: Batch, shares: Any) -> float:
        return float(self._engine.evaluate(weights, batches, shares))

    def metrics(self, anchor: Any) -> dict[str, float]:
        """`val_loss`, and for a mixture `val_loss/NAME` of each corpus too.

        The first weights make the mean, so that a change of weights makes no jump in it.
        """
        losses = {}
        for name, (batches, counts) in self._dealt.items():
            shares = _placed(np.float32(counts / max(counts.sum(), 1)), self._engine.mesh, PRIVATE)
            losses[name] = self._loss(anchor, batches, shares)
        each = {f"val_loss/{name}": loss for name, loss in losses.items() if name}
        return {"val_loss": float(self._weights[0] @ [*losses.values()]), **each}

    def loss_on(self, weights: Any, turn: int, batches: int) -> float:
        """The loss of one replica on a few batches, which change with `turn`."""
        count = max(batches // len(self._dealt), 1) * self._engine.config.inner.accumulate
        losses = []
        for all_batches, counts in self._dealt.values():
            numbers = (count * turn + np.arange(count)) % counts.shape[1]
            shares = np.float32(counts[:, numbers] / max(counts[:, numbers].sum(), 1))
            picked = self._pick(all_batches, numbers)
            losses.append(self._loss(weights, picked, shares))
        return float(self._weights.mean(axis=0) @ losses)


def _placed(array: Any, mesh: Mesh, spec: P) -> jax.Array:
    return jax.make_array_from_callback(array.shape, NamedSharding(mesh, spec), array.__getitem__)


def _dealt(corpus: data.Corpus, shape: Shape, config: Config, mesh: Mesh) -> tuple[Batch, Any]:
    """Held-out batches dealt out to the replicas, and how many predictions of each count."""
    size = config.data.batch_size
    rows = validation_rows(corpus, shape, max(config.log.eval_sequences // size, 1) * size)
    batches = -(-len(rows.tokens) // size) * config.inner.accumulate
    dealt = (config.replicas, -(-batches // config.replicas), config.microbatch)
    # `resize` repeats rows, to fill the last batch and the last deal. Those do not count.
    batch = jax.tree.map(lambda x: np.resize(x, (*dealt, x.shape[1])), Batch(*rows))
    counted = np.arange(np.prod(dealt)).reshape(*dealt, 1) < len(rows.tokens)
    counted = counted & (np.ones(shape.length, bool) if batch.counted is None else batch.counted)
    if batch.counted is not None or len(rows.tokens) % config.microbatch:
        batch = batch._replace(counted=counted)
    placed = jax.tree.map(lambda x: _placed(x, mesh, P("replica", None, batch_axes(mesh))), batch)
    return placed, counted.sum(axis=(2, 3))
