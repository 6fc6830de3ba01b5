"""The sequences that each replica trains on, and those that are held out."""

import importlib.util
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from sparseloco_jax.data import order
from sparseloco_jax.data.config import DataConfig
from sparseloco_jax.data.corpus import Corpus
from sparseloco_jax.data.rows import Row, Rows, Shape, stacked
from sparseloco_jax.errors import UserError

Jumps = tuple[tuple[int, int], ...]
"""For each change of the number of replicas, the rows of the steps so far, and the new index."""


def row_shape(corpus: Corpus, config: DataConfig) -> Shape:
    if not config.isolate_documents:
        return Shape(config.sequence_length, corpus.masked)
    return Shape(config.sequence_length, corpus.masked, True, corpus.tokenizer.end_token)


class Stream:
    """One replica's endless rows, at random access. Replicas never share one."""

    def __init__(
        self, corpus: Corpus, config: DataConfig, *, seed: int, replica: int, replicas: int
    ) -> None:
        if not 0 <= replica < replicas:
            raise ValueError(f"replica must be from 0 to {replicas - 1}, not {replica}.")
        shape = row_shape(corpus, config)
        self._corpora = [
            _share(f"The corpus {name}".strip(), part, config, shape, seed, replica, replicas)
            for name, part in (corpus.mixed or {"": corpus}).items()
        ]
        schedule = [(step * config.batch_size, weights) for step, weights in config.schedule()]
        self._turns = order.Turns(schedule, seed, replica) if corpus.mixed else None

    def __len__(self) -> int:
        return sys.maxsize

    def __getitem__(self, index: int) -> np.ndarray:
        return self.row(index).tokens

    def row(self, index: int, jumps: Jumps = ()) -> Row:
        """The row after `index` others.

        At a jump, each corpus of a mixture moves in proportion to how much of it was read. The
        weights still change at their step.
        """
        if self._turns is None:
            return self._corpora[0](index)
        corpus, had = self._turns[index - (jumps[-1][1] - jumps[-1][0] if jumps else 0)]
        ahead = moved = 0
        for turn, landing in jumps:
            then = self._turns.counts(turn)[corpus]
            moved = -(-(then + moved) * landing // (turn + ahead)) - then
            ahead = landing - turn
        return self._corpora[corpus](had + moved)


def _share(
    name: str,
    corpus: Corpus,
    config: DataConfig,
    shape: Shape,
    seed: int,
    replica: int,
    replicas: int,
) -> Callable[[int], Row]:
    if corpus.streamed:
        return corpus.streamed.share(shape, seed, replica, replicas)
    rows = Rows(corpus.train, shape)
    if len(rows) // replicas < config.batch_size:
        raise UserError(
            f"{name} is too short: its {len(rows)} training sequences of {shape.length} tokens do "
            f"not give each of {replicas} replicas one batch of {config.batch_size}. Give more "
            "text, or lower data.batch_size, data.sequence_length or the number of replicas."
        )
    block = 1 if config.rules == 1 else order.block_rows(len(rows), shape.length, replicas)
    share = order.Share(len(rows), block, seed, replica, replicas, config.rules)
    return lambda index: rows[share[index]]


def replica_sequences(
    corpus: Corpus, config: DataConfig, *, seed: int, replica: int, replicas: int
) -> Any:
    """One replica's endless stream. Item i is int32[sequence_length + 1], at random access.

    It is a `grain.MapDataset` wherever grain is installed.
    """
    stream = Stream(corpus, config, seed=seed, replica=replica, replicas=replicas)
    if importlib.util.find_spec("grain") is None:
        return stream
    return importlib.import_module("grain").MapDataset.source(stream)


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
