"""A trainer's batches, from the rows that its swarm deals it."""

import dataclasses
import functools
import math
from collections.abc import Callable, Collection, Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from sparseloco_jax import data
from sparseloco_jax.data.order import Turns
from sparseloco_jax.data.rows import Row, Rows
from sparseloco_jax.data.sequences import Stream, row_shape
from sparseloco_jax.models import Batch
from sparseloco_jax.models.sharding import batch_axes
from sparseloco_jax.swarm.protocol import dealing
from sparseloco_jax.swarm.protocol.records import Deal, Portion, Span
from sparseloco_jax.training.batches import Batches, batch_layout
from sparseloco_jax.training.config import Config
from sparseloco_jax.training.engine import PRIVATE, Engine

STINT_TOKENS = 2**25
"""If a remote corpus has this many for each slot, a peer takes a slot's worth at a time. In one
shuffle of it all, every peer would have to fetch what the others read too."""


def _sizes(corpus: data.Corpus, config: Config) -> dict[str, float]:
    """The rows of each corpus; of a streamed one, an estimate."""
    shape = row_shape(corpus, config.data)
    return {
        name: len(Rows(part.train, shape)) * part.train_tokens / len(part.train)
        for name, part in corpus.parts.items()
    }


def portions(corpus: data.Corpus, config: Config, slots: int) -> tuple[Portion, ...]:
    """For a swarm that is being founded."""
    rows = -(-config.sync_every // config.fragments) * config.data.batch_size
    weights = np.array([weights for _, weights in config.data.schedule()] or [(1.0,)])
    shares = (weights / weights.sum(axis=1, keepdims=True)).max(axis=0)
    parts, sizes = corpus.parts.values(), _sizes(corpus, config).values()
    return tuple(
        Portion(
            max(math.ceil(rows * share), 1),
            int(size // slots) if part.remote and part.train_tokens >= STINT_TOKENS * slots else 1,
        )
        for part, size, share in zip(parts, sizes, shares, strict=True)
    )


class DealtBatches(Batches):
    """A mixture's turns follow the swarm's step, and each corpus goes on where it was."""

    def __init__(
        self,
        corpus: data.Corpus,
        config: Config,
        mesh: Mesh,
        slot: int,
        slots: int,
        stints: Sequence[int],
    ) -> None:
        super().__init__(corpus, config, mesh)
        self._size, self._slots, self._stints = config.data.batch_size, slots, stints
        self._sizes, parts = _sizes(corpus, config), [*corpus.parts.values()]
        schedule = [(step * self._size, weights) for step, weights in config.data.schedule()]
        self._turns = Turns(schedule or [(0, (1.0,))], config.seed, slot)
        alone = dataclasses.replace(config.data, weights=(), reweight=(), names=())
        self._stream = functools.lru_cache(2 * len(parts))(
            lambda n, lane, lanes: Stream(
                parts[n], alone, seed=config.seed, replica=lane, replicas=lanes
            )
        )
        self._place: tuple[Sequence[Sequence[Span]], list[int]] = (), []

    def take(
        self, step: int, rows: Sequence[Sequence[Span]], read: np.ndarray
    ) -> tuple[Batch, np.ndarray]:
        """This step's batch, once so many of each corpus's `rows` are `read`; and the new count."""
        before, after = (self._turns.counts(n * self._size) for n in (step, step + 1))
        if (place := (rows, (read - before).tolist())) != self._place:
            self._place, self._early = place, {}
        return self.read(step * self._size, 1), read + after - before

    def _rows(self, wanted: list[tuple[int, int]], start: int, course: Any) -> dict[Any, Row]:
        rows, offsets = self._place

        def row(turn: int) -> Row:
            n, had = self._turns[turn]
            return self.row(n, dealing.cut(rows[n], had + offsets[n], 1)[0][0])

        return {key: row(start + key[1]) for key in wanted}

    def row(self, corpus: int, number: int) -> Row:
        stint, lanes = self._stints[corpus], self._slots if self._stints[corpus] > 1 else 1
        (lap, lane), place = divmod(number // stint, lanes), number % stint
        return self._stream(corpus, lane, lanes).row(lap * stint + place)

    def swarm_epochs(self, read: Sequence[int]) -> dict[str, float]:
        """As `epochs`, from the rows of each corpus that all peers together have read."""
        each = {name: n / size for n, (name, size) in zip(read, self._sizes.items(), strict=True)}
        return {"epoch": max(each.values())} | {f"epoch/{n}": x for n, x in each.items() if n}


class RowsLoss:
    """The loss on a few batches of another peer's rows: a sealer's check of that peer's work."""

    def __init__(
        self, corpus: data.Corpus, engine: Engine, dealt: Callable[[], DealtBatches], batches: int
    ) -> None:
        self._engine, self._dealt = engine, dealt
        self._layout = batch_layout(engine.config, engine.mesh, 1, corpus.masked)
        self._shape = 1, batches * engine.config.inner.accumulate, engine.config.microbatch

    def __call__(self, weights: Any, rows: list[list[Span]], seed: int) -> float:
        theirs = [(n, x) for n, spans in enumerate(rows) for span in spans for x in range(*span)]
        order = np.resize(np.random.default_rng(seed).permutation(len(theirs)), self._shape)
        picked = [self._dealt().row(*theirs[n]) for n in order.ravel()]

        def stacked(field: int, kind: Any) -> np.ndarray:
            return np.array([row[field] for row in picked], kind.dtype).reshape(*self._shape, -1)

        def placed(x: Any, spec: P) -> jax.Array:
            sharding = NamedSharding(self._engine.mesh, spec)
            return jax.make_array_from_callback(x.shape, sharding, x.__getitem__)

        batch = Batch(*(None if x is None else stacked(n, x) for n, x in enumerate(self._layout)))
        counts = np.ones(self._shape) if batch.counted is None else batch.counted.sum(axis=3)
        shares = placed(np.float32(counts.sum(axis=2) / max(counts.sum(), 1)), PRIVATE)
        spec = P("replica", None, batch_axes(self._engine.mesh))
        batch = jax.tree.map(lambda x: placed(x, spec), batch)
        return float(self._engine.evaluate(weights, batch, shares))


def continued(
    corpus: data.Corpus, config: Config, slots: int, step: int, readers: Collection[int]
) -> tuple[tuple[Portion, Deal], ...]:
    """For a swarm in which each slot has had a share of its own, that `readers` read to `step`."""
    size, found = config.data.batch_size, []
    schedule = [(step * size, weights) for step, weights in config.data.schedule()]
    counts = {
        slot: Turns(schedule or [(0, (1.0,))], config.seed, slot).counts(step * size)
        for slot in readers
    }
    pairs = zip(portions(corpus, config, slots), _sizes(corpus, config).values(), strict=True)
    for n, (portion, rows) in enumerate(pairs):
        portion = Portion(portion.rows, max(int(rows // slots), 1))
        found.append(
            (portion, dealing.in_shares(portion, slots, {s: int(c[n]) for s, c in counts.items()}))
        )
    return tuple(found)
