"""Several arrays of tokens read as one, and its division into training and validation."""

import bisect
import itertools
from collections.abc import Iterable, Sequence
from typing import Protocol

import numpy as np

from sparseloco_jax.data.spans import Spans, union

UNCOUNTED = 2**30
"""Added to a stored token that is not to be predicted, such as one of a prompt."""
MASKED = np.dtype("<u4")
"""The type of stored tokens that may have it."""
SCAN = 2**22
"""So many are read at once by whatever goes through all."""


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
    """Parts in a row, often still on a disk. A slice is a copy, as int32.

    Args:
      masked: some tokens may have `UNCOUNTED` added. A slice has not, and `stored` has.
      starts: where each document begins, for documents that are to be kept whole.
    """

    def __init__(
        self, parts: Sequence[Part], masked: bool = False, starts: np.ndarray | None = None
    ) -> None:
        self._parts = [part for part in parts if len(part)]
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

    def largest(self) -> int:
        return max((int(self[at : at + SCAN].max()) for at in range(0, len(self), SCAN)), default=0)

    def only(self, spans: Spans) -> "Tokens":
        """These stretches, one after the other."""
        return Tokens.joined(self.stretch(start, stop) for start, stop in spans)

    def whole_documents(self, spans: Spans) -> Spans:
        """The part of these stretches that cuts no document that is to be kept whole."""
        if self.starts is None:
            return spans
        edges = np.append(self.starts, len(self))
        return union(
            (int(edges[np.searchsorted(edges, start)]), self._document_start(stop))
            for start, stop in spans
        )

    def spaced(self, fraction: float) -> Spans:
        """The stretches that make up a validation split.

        They are few, long and evenly spaced: the end alone would test only the last file, and
        single sequences would each have their neighbours in the training set.
        """
        held = round(len(self) * fraction)
        stretches, found = min(max(held // 4096, 1), 32), []
        for i in range(stretches):
            start, stop = (self._document_start(len(self) * n // stretches) for n in (i, i + 1))
            found.append((self._document_start(max(start, stop - held // stretches)), stop))
        return union(found)
