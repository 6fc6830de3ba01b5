"""Several arrays of tokens read as one, and its division into training and validation."""

import bisect
import itertools
from collections.abc import Sequence

import numpy as np


class Tokens:
    """Arrays in a row, often memory-mapped. A slice is a copy, as int32."""

    def __init__(self, parts: Sequence[np.ndarray]) -> None:
        self._parts = [np.asarray(part) for part in parts if len(part)]
        self._starts = [0, *itertools.accumulate(map(len, self._parts))]

    def __len__(self) -> int:
        return self._starts[-1]

    def __getitem__(self, span: slice) -> np.ndarray:
        start, stop, step = span.indices(len(self))
        if step != 1:
            raise ValueError("Tokens are read in consecutive runs, with no step.")
        views = self._views(start, stop) or [np.empty(0, np.int32)]
        return np.concatenate(views, dtype=np.int32, casting="unsafe")

    def _views(self, start: int, stop: int) -> list[np.ndarray]:
        first = bisect.bisect_right(self._starts, start) - 1
        return [
            self._parts[i][max(start - self._starts[i], 0) : stop - self._starts[i]]
            for i in range(first, bisect.bisect_left(self._starts, stop))
        ]

    def split(self, validation_fraction: float) -> tuple["Tokens", "Tokens"]:
        """Training and validation tokens, which share none.

        A few long stretches are held out, evenly spaced: the end alone would test only the last
        file, and single sequences would each have their neighbours in the training set.
        """
        held = round(len(self) * validation_fraction)
        stretches = min(max(held // 4096, 1), 32)
        train, validation = [], []
        for i in range(stretches):
            start, stop = len(self) * i // stretches, len(self) * (i + 1) // stretches
            cut = max(start, stop - held // stretches)
            train += self._views(start, cut)
            validation += self._views(cut, stop)
        return Tokens(train), Tokens(validation)
