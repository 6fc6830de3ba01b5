"""Streams of unsigned integers, each under its own histogram, through one ANS coder.

A histogram is sent as one byte per bucket, and buckets widen with the numbers in them. So a table
takes tens of bytes, yet follows the peaks that the rows and columns of real gradients produce.
"""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
from constriction import stream

from sparseloco_jax.wire.reader import Reader, WireError

ESCAPE = 4096
"""The symbol of every number from here on. The number follows in two halves of 16 bits."""
MOST_BYTES = 7
"""What one number can cost: 24 bits as a symbol, and 32 after an escape."""
TABLE_BYTES = 2 + 81
_TOTAL = 2**24
_HALF = stream.model.Uniform(2**16)


@functools.cache
def _edges(resolution: int) -> np.ndarray:
    """Where each bucket starts, and the last ends. There are 2**resolution to an octave."""
    edges = [0]
    while edges[-1] < ESCAPE:
        edges.append(edges[-1] + (1 << max(edges[-1].bit_length() - 1 - resolution, 0)))
    return np.array([*edges, ESCAPE + 1])


def _mass(weights: np.ndarray) -> np.ndarray:
    """A byte as a number with 5 bits of exponent and 3 of mantissa; 0 stands for 0."""
    weights = weights.astype(np.int64)
    return np.where(weights > 0, (8 + (weights & 7)) << (weights >> 3), 0)


def _model(resolution: int, weights: np.ndarray) -> Any:
    widths = np.diff(_edges(resolution))[: len(weights)]
    spare = _TOTAL - int(widths.sum())
    mass = _mass(weights)
    shares = np.repeat(mass * spare // mass.sum() // widths, widths)
    shares[np.argmax(shares)] += spare - shares.sum()
    # constriction adds 1 to each share, and has nothing to round when they sum to `spare`.
    return stream.model.Categorical(shares.astype(np.float64), perfect=False)


def _fit(symbols: np.ndarray) -> tuple[int, np.ndarray]:
    """The table that makes the stream and itself shortest."""
    histogram = np.bincount(symbols, minlength=ESCAPE + 1)

    def candidate(resolution: int) -> tuple[float, int, np.ndarray]:
        edges = _edges(resolution)
        counts = np.add.reduceat(histogram, edges[:-1])
        counts = counts[: np.flatnonzero(counts)[-1] + 1]
        each = np.maximum(counts, 1) / np.diff(edges)[: len(counts)] / len(symbols)
        return 8 * len(counts) - float(counts @ np.log2(each)), resolution, counts

    _, resolution, counts = min(map(candidate, range(4)), key=lambda c: c[0])
    masses = _mass(np.arange(256))
    wanted = counts * (masses[-1] / counts.max())
    weights = np.searchsorted((masses[:-1] + masses[1:]) / 2, wanted)
    return resolution, np.where(counts > 0, np.maximum(weights, 1), 0).astype(np.uint8)


def write(streams: Sequence[np.ndarray]) -> bytes:
    """A table for each stream, and then the coder's words."""
    coder, tables = stream.stack.AnsCoder(), []
    for numbers in reversed(streams):
        largest = numbers.max(initial=0)
        if largest == 0:
            tables.append(bytes([0, 0]))
            continue
        symbols = numbers.astype(np.int32, copy=False)
        if largest >= ESCAPE:
            escaped = symbols[symbols >= ESCAPE]
            coder.encode_reverse(np.stack([escaped & 0xFFFF, escaped >> 16], 1).ravel(), _HALF)
            symbols = np.minimum(symbols, ESCAPE)
        resolution, weights = _fit(symbols)
        coder.encode_reverse(symbols, _model(resolution, weights))
        tables.append(bytes([resolution, len(weights)]) + weights.tobytes())
    return b"".join(reversed(tables)) + coder.get_compressed().astype("<u4").tobytes()


class StreamDecoder:
    """The streams of a message, in order. A stream's length may depend on an earlier stream."""

    def __init__(self, reader: Reader, streams: int) -> None:
        self._models = [self._read_model(reader) for _ in range(streams)]
        words = reader.words()
        if len(words) and words[-1] == 0:
            raise WireError("The coded words end with a zero.")
        self._coder = stream.stack.AnsCoder(words)

    @staticmethod
    def _read_model(reader: Reader) -> Any:
        resolution, buckets = reader.byte(), reader.byte()
        if (resolution, buckets) == (0, 0):
            return None
        if resolution > 3 or not 2 <= buckets < len(_edges(resolution)):
            raise WireError("A histogram has an impossible size.")
        weights = reader.array(np.uint8, buckets)
        if weights[-1] == 0:
            raise WireError("A histogram ends with an empty bucket.")
        return _model(resolution, weights)

    def read(self, count: int) -> np.ndarray:
        """The next stream, as int32 from 0 to 2**31 - 1."""
        model = self._models.pop(0)
        if model is None or count == 0:
            return np.zeros(count, np.int32)
        numbers = self._coder.decode(model, count)
        if numbers.max() == ESCAPE:
            escaped = np.flatnonzero(numbers == ESCAPE)
            low, high = self._coder.decode(_HALF, 2 * len(escaped)).reshape(-1, 2).T
            if high.max() >= 2**15:
                raise WireError("A number is out of range.")
            numbers[escaped] = low | high << 16
        return numbers

    def finish(self) -> None:
        if not self._coder.is_empty():
            raise WireError("The message holds more than the template has room for.")
