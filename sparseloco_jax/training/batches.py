"""Token batches on the mesh. Each host reads only what its own devices train on."""

from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from sparseloco_jax import data
from sparseloco_jax.models import Batch
from sparseloco_jax.training.config import Config
from sparseloco_jax.training.engine import BATCHES, PRIVATE, Engine


def batch_layout(config: Config, mesh: Mesh, steps: int) -> Batch:
    """The shape and sharding of all replicas' tokens for `steps` steps."""
    step = config.inner.accumulate, config.microbatch, config.data.sequence_length + 1
    sharding = NamedSharding(mesh, BATCHES)
    return Batch(jax.ShapeDtypeStruct((config.replicas, steps, *step), np.int32, sharding=sharding))


class Batches:
    """The batches of replicas `first` onward, out of `slots` that divide the corpus."""

    def __init__(
        self, corpus: data.Corpus, config: Config, mesh: Mesh, first: int = 0, slots: int = 0
    ) -> None:
        self._config, self._mesh = config, mesh
        slots = slots or config.replicas
        self._streams = [
            data.replica_sequences(corpus, config.data, seed=config.seed, replica=r, replicas=slots)
            for r in range(first, first + config.replicas)
        ]

    def read(self, start: int, steps: int) -> Batch:
        """The batches of `steps` steps, for replicas that have each read `start` sequences."""
        layout = batch_layout(self._config, self._mesh, steps).tokens
        flat = start + np.arange(steps * self._config.data.batch_size)
        numbers, length = flat.reshape(layout.shape[1:-1]), layout.shape[-1]

        def shard(index: tuple[slice, ...] | None) -> np.ndarray:
            assert index is not None
            wanted = numbers[index[1:4]]
            rows = [[stream[int(n)] for n in wanted.flat] for stream in self._streams[index[0]]]
            return np.array(rows, np.int32).reshape(-1, *wanted.shape, length)

        return Batch(jax.make_array_from_callback(layout.shape, layout.sharding, shard))


class HeldOut:
    """The loss of weights on data that no replica trains on."""

    def __init__(self, corpus: data.Corpus, engine: Engine) -> None:
        self._engine = engine
        self._batches, self._shares = _dealt(corpus, engine.config, engine.mesh)
        self._pick = engine.jit(
            lambda batches, numbers: jax.tree.map(lambda x: x[:, numbers], batches)
        )

    def metrics(self, anchor: Any) -> dict[str, float]:
        """At least `val_loss`."""
        return {"val_loss": float(self._engine.evaluate(anchor, self._batches, self._shares))}

    def loss_on(self, weights: Any, turn: int, batches: int) -> float:
        """The loss of one replica on a few batches, which change with `turn`."""
        count = batches * self._engine.config.inner.accumulate
        numbers = (count * turn + np.arange(count)) % self._shares.shape[1]
        shares = np.full((1, count), 1 / count, np.float32)
        return float(self._engine.evaluate(weights, self._pick(self._batches, numbers), shares))


def _dealt(corpus: data.Corpus, config: Config, mesh: Mesh) -> tuple[Batch, jax.Array]:
    """Held-out batches dealt out to the replicas, and each one's share of the mean."""
    size = config.data.batch_size
    rows = data.validation_sequences(corpus, config.data, max(config.log.eval_sequences, size))
    batches = max(1, len(rows) // size) * config.inner.accumulate
    dealt = (config.replicas, -(-batches // config.replicas))
    # `resize` repeats rows, to fill one batch from a tiny split and to pad the last deal.
    tokens = np.resize(rows, (*dealt, config.microbatch, rows.shape[1]))
    shares = np.float32(np.arange(dealt[0] * dealt[1]).reshape(dealt) < batches) / batches

    def place(array: np.ndarray, spec: P) -> jax.Array:
        return jax.make_array_from_callback(
            array.shape, NamedSharding(mesh, spec), array.__getitem__
        )

    return Batch(place(tokens, P("replica", None, "fsdp"))), place(np.asarray(shares), PRIVATE)
