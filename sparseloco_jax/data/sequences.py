"""Which tokens each replica reads, and when. There is no iterator state to save."""

import functools
import sys

import grain
import numpy as np

from sparseloco_jax.data.config import DataConfig
from sparseloco_jax.data.corpus import Corpus
from sparseloco_jax.data.tokens import Tokens
from sparseloco_jax.errors import UserError

_TABLE_LIMIT = 2**18


def _count(tokens: Tokens, length: int) -> int:
    return (len(tokens) - 1) // length


def _window(tokens: Tokens, length: int, number: int) -> np.ndarray:
    # Neighbours share one token, the last target of one and the first input of the next.
    return tokens[number * length : (number + 1) * length + 1]


@functools.lru_cache(maxsize=128)
def _table(size: int, seed: int) -> np.ndarray:
    # RandomState, because NumPy promises that its stream never changes.
    return np.random.RandomState(seed).permutation(size).astype(np.int32)


@functools.lru_cache(maxsize=128)
def _derive(*numbers: int) -> int:
    return int(np.random.SeedSequence([n % 2**64 for n in numbers]).generate_state(1)[0])


def _shuffled(index: int, size: int, seed: int) -> int:
    """Entry `index` of a seeded permutation of `range(size)`."""
    # grain's shuffle needs no table, but takes milliseconds a call on a short range.
    if size <= _TABLE_LIMIT:
        return int(_table(size, seed)[index])
    # It also repeats an entry if max_index is a power of two, so an odd size keeps its last.
    even = size - size % 2
    if index == even:
        return index
    return grain.experimental.index_shuffle(index, max_index=even - 1, seed=seed, rounds=4)


def replica_sequences(
    corpus: Corpus, config: DataConfig, *, seed: int, replica: int, replicas: int
) -> grain.MapDataset:
    """One replica's endless stream. Item i is int32[sequence_length + 1], at random access.

    The replica owns `order[replica::replicas]` of one seeded shuffle of the corpus's windows, so
    replicas never share data. It reads them in that order first, and reshuffles each later epoch.
    """
    if not 0 <= replica < replicas:
        raise ValueError(f"replica must be from 0 to {replicas - 1}, not {replica}.")
    length = config.sequence_length
    windows = _count(corpus.train, length)
    if windows // replicas < config.batch_size:
        raise UserError(
            f"The corpus is too short: its {windows} training sequences of {length} tokens do not "
            f"give each of {replicas} replicas one batch of {config.batch_size}. Give more text, "
            "or lower data.batch_size, data.sequence_length or the number of replicas."
        )
    share = len(range(replica, windows, replicas))

    def sequence(index: int) -> np.ndarray:
        epoch, place = divmod(index, share)
        if epoch:
            place = _shuffled(place, share, _derive(seed, replica, epoch))
        number = _shuffled(replica + place * replicas, windows, _derive(seed))
        return _window(corpus.train, length, number)

    return grain.MapDataset.range(sys.maxsize).map(sequence)


def validation_sequences(corpus: Corpus, config: DataConfig, count: int) -> np.ndarray:
    """Up to `count` held-out sequences, evenly spaced: int32[n, sequence_length + 1]."""
    length = config.sequence_length
    windows = _count(corpus.validation, length)
    count = min(count, windows)
    rows = [_window(corpus.validation, length, i * windows // count) for i in range(count)]
    return np.array(rows, np.int32).reshape(count, length + 1)
