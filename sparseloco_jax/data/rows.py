"""Cuts tokens into sequences of one length: the rows of a batch."""

import bisect
import functools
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
            start, stop = number * length, (number + 1) * length + 1
        else:
            start, stop = map(int, self._packed[number])
        tokens, counted, documents = self._tokens.stored(start, stop), None, None
        if missing := length + 1 - len(tokens):
            tokens = np.concatenate([tokens, np.full(missing, UNCOUNTED, np.int32)])
        if masked:
            tokens, counted = tokens & (UNCOUNTED - 1), tokens[1:] < UNCOUNTED
        if isolated:
            begins = np.zeros(length + 1, np.int32)
            if (starts := self._tokens.starts) is None:
                begins[1:] = tokens[:-1] == end_token
            else:
                first, last = np.searchsorted(starts, [start + 1, stop])
                begins[starts[first:last] - start] = 1
            documents = np.cumsum(begins[:-1], dtype=np.int32)
        return Row(tokens, counted, documents)


@functools.lru_cache(maxsize=32)
def _pack(tokens: Tokens, length: int) -> np.ndarray:
    """The start and stop of each row, which takes the next documents while they fit whole.

    An answer that was cut from its prompt would teach the model to speak unasked.
    """
    assert tokens.starts is not None
    bounds, rows, at = [*tokens.starts.tolist(), len(tokens)], [], 0
    while at < len(tokens) - 1:
        stop = bounds[bisect.bisect_right(bounds, at + length + 1) - 1]
        rows.append((at, stop if stop > at else at + length + 1))
        at = stop if stop > at else at + length
    return np.array(rows, np.int64).reshape(-1, 2)


def stacked(rows: list[Row]) -> Row:
    tokens, *others = zip(*rows, strict=True)
    return Row(np.array(tokens), *(None if x[0] is None else np.array(x) for x in others))
