"""The sequences that each replica trains on, and those that are held out."""

import dataclasses
import functools
import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from sparseloco_jax.data import order
from sparseloco_jax.data.config import DataConfig
from sparseloco_jax.data.corpus import Corpus
from sparseloco_jax.data.passes import Dealer, Lane, Passes, Stretch
from sparseloco_jax.data.rows import Row, Rows, Shape, stacked
from sparseloco_jax.errors import UserError


class Course(NamedTuple):
    """What happens in a run, each at the number of sequences that a replica has read by then."""

    changes: tuple[int, ...] = ()
    """One for each entry of `data.reweight`."""
    resizes: tuple[tuple[int, ...], ...] = ()
    """For each change of the number of replicas, also their number before it."""


def course_at(
    config: DataConfig,
    read: int,
    step: int,
    changes: Sequence[int] = (),
    resizes: Sequence[Sequence[int]] = (),
) -> Course:
    """For a replica that has read `read` sequences when it takes `step`, and goes on from there.

    `changes` are those that have passed. Any that it lacks are placed as if the pace had been even.
    """
    steps = [at for at, _ in config.schedule()[1:]]
    known = list(changes[: sum(at < step for at in steps)])
    for at in steps[len(known) :]:
        even = read * at // step if at < step else read + (at - step) * config.batch_size
        known.append(max([even, *known]))
    return Course(tuple(known), tuple(map(tuple, resizes)))


def row_shape(corpus: Corpus, config: DataConfig) -> Shape:
    if not config.isolate_documents:
        return Shape(config.sequence_length, corpus.masked)
    return Shape(config.sequence_length, corpus.masked, True, corpus.tokenizer.end_token)


class Stream:
    """One replica's endless rows, at random access. The replicas read all before any repeats."""

    def __init__(
        self, corpus: Corpus, config: DataConfig, *, seed: int, replica: int, replicas: int
    ) -> None:
        if not 0 <= replica < replicas:
            raise ValueError(f"replica must be from 0 to {replicas - 1}, not {replica}.")
        self._seed, self._replica, self._replicas = seed, replica, replicas
        self._shape, self._corpora = row_shape(corpus, config), corpus.parts
        self._dealers = [
            _dealer(f"The corpus {name}".strip(), part, config, self._shape, seed, replicas)
            for name, part in self._corpora.items()
        ]
        self._weights = [weights for _, weights in config.schedule()] or [(1.0,)]
        self._steady = course_at(config, 0, 0)
        self._turns = functools.lru_cache(4)(self._turns_of)
        self._earlier = functools.lru_cache(4)(self._read_before)
        self._passes = functools.lru_cache(len(self._dealers))(
            lambda number, earlier: Passes(self._dealers[number], replicas, earlier)
        )

    def __len__(self) -> int:
        return sys.maxsize

    def __getitem__(self, index: int) -> np.ndarray:
        return self.row(index).tokens

    def row(self, index: int, course: Course | None = None) -> Row:
        """The row after `index` others. By default the run has kept its replicas and its pace."""
        course = course or self._steady
        number, had = self._turns(course.changes, self._replica)[index]
        before, earlier = self._earlier(course)[number]
        return self._passes(number, earlier).row(self._replica, had - before)

    def epochs(self, index: int, course: Course) -> dict[str, float]:
        """How often each corpus has been read, once every replica has read `index` rows."""
        stages = self._stages(course.changes, (*course.resizes, (index, self._replicas)))
        read, epochs = np.hstack(stages).sum(axis=1), {}
        for number, (name, part) in enumerate(self._corpora.items()):
            rows = len(Rows(part.train, self._shape)) * part.train_tokens / len(part.train)
            epochs[name] = float(read[number] / max(rows, 1))
        return epochs

    def _turns_of(self, changes: tuple[int, ...], replica: int) -> order.Turns:
        schedule = list(zip((0, *changes), self._weights, strict=True))
        return order.Turns(schedule, self._seed, replica)

    def _stages(self, changes: tuple[int, ...], ends: Sequence[Sequence[int]]) -> list[Any]:
        """For each number of replicas, the rows that they read: int[corpora, replicas]."""
        stages, start = [], 0
        for stop, replicas in ends:
            turns = [self._turns_of(changes, replica) for replica in range(replicas)]
            stages.append(
                np.transpose([np.subtract(t.counts(stop), t.counts(start)) for t in turns])
            )
            start = stop
        return stages

    def _read_before(self, course: Course) -> list[tuple[int, tuple[tuple[int, ...], ...]]]:
        """For each corpus, this replica's turns up to the last resize, and what all then read."""
        start = course.resizes[-1][0] if course.resizes else 0
        stages = self._stages(*course)
        return [
            (had, tuple(tuple(stage[number].tolist()) for stage in stages))
            for number, had in enumerate(self._turns(course.changes, self._replica).counts(start))
        ]


@dataclasses.dataclass(frozen=True)
class _Owned:
    """One epoch of a replica's share."""

    rows: Rows
    share: order.Share
    epoch: int

    def __len__(self) -> int:
        return len(self.share)

    def __getitem__(self, index: int) -> Row:
        return self.rows[self.share[self.epoch * len(self.share) + index]]

    def expect(self) -> None:
        """Nothing has to be made ready."""


def _dealer(
    name: str, corpus: Corpus, config: DataConfig, shape: Shape, seed: int, replicas: int
) -> Dealer:
    if corpus.streamed:
        return corpus.streamed.dealer(shape, seed)
    rows = Rows(corpus.train, shape)
    if len(rows) // replicas < config.batch_size:
        raise UserError(
            f"{name} is too short: its {len(rows)} training sequences of {shape.length} tokens do "
            f"not give each of {replicas} replicas one batch of {config.batch_size}. Give more "
            "text, or lower data.batch_size, data.sequence_length or the number of replicas."
        )

    def lanes(epoch: int, count: int) -> list[Lane]:
        shares = (corpus.share(len(rows), shape.length, seed, r, count) for r in range(count))
        return [Lane([Stretch(_Owned(rows, share, epoch))]) for share in shares]

    return Dealer(lanes)


def replica_sequences(
    corpus: Corpus, config: DataConfig, *, seed: int, replica: int, replicas: int
) -> Any:
    """One replica's `Stream`, as a `grain.MapDataset`. Item i is int32[sequence_length + 1]."""
    import grain  # It has no build for the newest Python, on which the trainer must still run.

    return grain.MapDataset.source(
        Stream(corpus, config, seed=seed, replica=replica, replicas=replicas)
    )


def validation_rows(corpus: Corpus, shape: Shape, count: int) -> Row:
    """Up to `count` held-out rows, evenly spaced, and at least one."""
    rows = Rows(corpus.validation, shape)
    count = max(min(count, len(rows)), 1)
    chosen = stacked([rows[i * len(rows) // count] for i in range(count)])
    if chosen.counted is not None and not chosen.counted.any():
        raise UserError(
            "No token counts in the loss of the held-out sequences. Hold out more with "
            "--data.validation-fraction, or measure on more sequences."
        )
    return chosen


def validation_sequences(corpus: Corpus, config: DataConfig, count: int) -> np.ndarray:
    """Up to `count` held-out sequences, evenly spaced: int32[n, sequence_length + 1]."""
    return validation_rows(corpus, row_shape(corpus, config), count).tokens[:count]
