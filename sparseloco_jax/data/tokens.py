"""Several arrays of tokens read as one, and its division into training and validation."""

import bisect
import itertools
from collections.abc import Iterable, Sequence
from typing import Protocol

import numpy as np

UNCOUNTED = 2**30
"""Added to a stored token that is not to be predicted, such as one of a prompt."""
MASKED = np.dtype("<u4")
"""The type of stored tokens that may have it."""


class Part(Protocol):
    """An array, or anything else that gives one for a slice."""

    def __len__(self) -> int: ...

    def __getitem__(self, span: slice, /) -> np.ndarray: ...


class View:
    """A stretch of a part, which is not read until it is sliced."""

    def __init__(self, part: Part, start: int, stop: int) -> None:
        self._part, self._start, self._size = part, start, min(stop, len(part)) - start

    def __len__(self) -> int:
        return self._size

    def __getitem__(self, span: slice) -> np.ndarray:
        start, stop, _ = span.indices(self._size)
        return self._part[self._start + start : self._start + stop]


class Tokens:
    """Parts in a row, often memory-mapped. A slice is a copy, as int32.

    Args:
      masked: some tokens may have `UNCOUNTED` added. A slice has not, and `stored` has.
      starts: where each document begins, for documents that are to be kept whole.
    """

    def __init__(
        self, parts: Sequence[Part], masked: bool = False, starts: np.ndarray | None = None
    ) -> None:
        # Slices of a plain array are several times quicker than those of a `memmap`.
        self._parts = [np.asarray(p) if isinstance(p, np.ndarray) else p for p in parts if len(p)]
        self._offsets = [0, *itertools.accumulate(map(len, self._parts))]
        self.masked, self.starts = masked, starts

    @classmethod
    def joined(cls, pieces: Iterable["Tokens"]) -> "Tokens":
        """One after the other. If any keeps its documents whole, the others count as one each."""
        pieces = [piece for piece in pieces if len(piece)]
        starts = None
        if any(piece.starts is not None for piece in pieces):
            offsets = itertools.accumulate(map(len, pieces), initial=0)
            pairs = zip(offsets, pieces, strict=False)
            starts = np.concatenate(
                [[at] if p.starts is None else p.starts + at for at, p in pairs]
            )
        parts = [part for piece in pieces for part in piece._parts]
        return cls(parts, any(piece.masked for piece in pieces), starts)

    def __len__(self) -> int:
        return self._offsets[-1]

    def __getitem__(self, span: slice) -> np.ndarray:
        start, stop, step = span.indices(len(self))
        if step != 1:
            raise ValueError("Tokens are read in consecutive runs, with no step.")
        tokens = self.stored(start, stop)
        return tokens & (UNCOUNTED - 1) if self.masked else tokens

    def stored(self, start: int, stop: int) -> np.ndarray:
        arrays = [part[a:b] for part, a, b in self._spans(start, stop)] or [np.empty(0, np.int32)]
        return np.concatenate(arrays, dtype=np.int32, casting="unsafe")

    def _spans(self, start: int, stop: int) -> list[tuple[Part, int, int]]:
        offsets = self._offsets
        return [
            (self._parts[i], max(start - offsets[i], 0), stop - offsets[i])
            for i in range(
                bisect.bisect_right(offsets, start) - 1, bisect.bisect_left(offsets, stop)
            )
        ]

    def stretch(self, start: int, stop: int) -> "Tokens":
        """These tokens alone, still unread."""
        parts: list[Part] = [
            part[a:b] if isinstance(part, np.ndarray) else View(part, a, b)
            for part, a, b in self._spans(start, stop)
        ]
        if self.starts is None:
            return Tokens(parts, self.masked)
        first, last = np.searchsorted(self.starts, [start, stop])
        return Tokens(parts, self.masked, self.starts[first:last] - start)

    def _document_start(self, at: int) -> int:
        if self.starts is None or at >= len(self):
            return at
        return int(self.starts[np.searchsorted(self.starts, at, "right") - 1])

    def split(self, validation_fraction: float) -> tuple["Tokens", "Tokens"]:
        """Training and validation tokens, which share none.

        A few long stretches are held out, evenly spaced: the end alone would test only the last
        file, and single sequences would each have their neighbours in the training set.
        """
        held = round(len(self) * validation_fraction)
        stretches = min(max(held // 4096, 1), 32)
        train, validation = [], []
        for i in range(stretches):
            start, stop = (self._document_start(len(self) * n // stretches) for n in (i, i + 1))
            cut = self._document_start(max(start, stop - held // stretches))
            train.append(self.stretch(start, cut))
            validation.append(self.stretch(cut, stop))
        return Tokens.joined(train), Tokens.joined(validation)
