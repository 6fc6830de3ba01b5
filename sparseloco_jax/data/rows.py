"""Cuts tokens into sequences of one length: the rows of a batch."""

import bisect
import functools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from sparseloco_jax.data.tokens import UNCOUNTED, Tokens


class Row(NamedTuple):
    """One sequence, or several stacked. The fields are those of `models.Batch`."""

    tokens: np.ndarray
    counted: np.ndarray | None
    documents: np.ndarray | None


class Shape(NamedTuple):
    """What every row of a run has."""

    length: int
    masked: bool = False
    isolated: bool = False
    end_token: int | None = None


class Rows:
    """The rows of some tokens, by number."""

    def __init__(self, tokens: Tokens, shape: Shape) -> None:
        self._tokens, self._shape = tokens, shape
        self._packed = None if tokens.starts is None else _pack(tokens, shape.length)

    def __len__(self) -> int:
        if self._packed is not None:
            return len(self._packed)
        return max(len(self._tokens) - 1, 0) // self._shape.length

    def __getitem__(self, number: int) -> Row:
        length, masked, isolated, end_token = self._shape
        if self._packed is None:
            # Neighbours share one token, the last target of one and the first input of the next.
            start, first, stop = number * length, 0, (number + 1) * length + 1
        else:
            start, first, stop = map(int, self._packed[number])
        tokens, counted, documents = self._tokens.stored(start, stop), None, None
        if missing := length + 1 - len(tokens):
            tokens = np.concatenate([tokens, np.full(missing, UNCOUNTED, np.int32)])
        if masked:
            tokens, counted = tokens & (UNCOUNTED - 1), tokens[1:] < UNCOUNTED
            counted[: max(first - start - 1, 0)] = False  # An earlier row has predicted these.
        if isolated:
            begins = np.zeros(length + 1, np.int32)
            if (starts := self._tokens.starts) is None:
                begins[1:] = tokens[:-1] == end_token
            else:
                low, high = np.searchsorted(starts, [start + 1, stop])
                begins[starts[low:high] - start] = 1
            documents = np.cumsum(begins[:-1], dtype=np.int32)
        return Row(tokens, counted, documents)


@functools.lru_cache(maxsize=32)
def _pack(tokens: Tokens, length: int) -> np.ndarray:
    """Each row's start, the first token that it predicts, and its stop.

    A row takes the next documents while they fit whole. A longer one has rows to itself.
    """
    assert tokens.starts is not None
    bounds, rows, at = [*tokens.starts.tolist(), len(tokens)], [], 0
    while at < len(tokens) - 1:
        stop = bounds[bisect.bisect_right(bounds, at + length + 1) - 1]
        if stop > at:
            rows.append((at, at + 1, stop))
        else:
            stop = bounds[bisect.bisect_right(bounds, at)]
            rows += _windows(tokens, at, stop, length)
        at = stop
    return np.array(rows, np.int64).reshape(-1, 3)


def _windows(tokens: Tokens, start: int, stop: int, length: int) -> Iterator[tuple[int, int, int]]:
    """Rows that predict each token of a long document's answers once, after what leads up to it.

    An answer that was cut from its question would teach the model to speak unasked.
    """
    is_record = tokens.stored(start, start + 1)[0] >= UNCOUNTED
    counts = tokens.stored(start + 1, stop) < UNCOUNTED if is_record else np.ones(1, bool)
    if counts.all():
        yield from ((a, a + 1, min(a + length + 1, stop)) for a in range(start, stop - 1, length))
        return
    edges = np.flatnonzero(np.diff(counts, prepend=False, append=False)) + start + 1
    begins, ends = edges[::2].tolist(), edges[1::2].tolist()
    done = start
    while (turn := bisect.bisect_right(ends, done)) < len(ends):
        first, asked = max(begins[turn], done), ends[turn - 1] if turn else start
        if ends[turn] - asked <= length + 1:
            done = ends[bisect.bisect_right(ends, asked + length + 1) - 1]
        else:
            # A short question stays whole. Of a long one, or of the answer so far, the end stays.
            before = first - asked if first - asked <= length // 2 else max(length // 4, 1)
            done = min(ends[turn], first - before + length + 1)
        yield max(start, done - length - 1), first, done


def stacked(rows: list[Row]) -> Row:
    tokens, *others = zip(*rows, strict=True)
    return Row(np.array(tokens), *(None if x[0] is None else np.array(x) for x in others))
