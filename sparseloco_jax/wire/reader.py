"""Reading bytes that nobody vouches for."""

from typing import Any

import numpy as np


class WireError(ValueError):
    """The bytes are not a valid message for the template, or payloads cannot be written."""


class Reader:
    """A cursor that never runs past the end."""

    def __init__(self, data: memoryview) -> None:
        self._rest = data

    def array(self, dtype: Any, count: int) -> np.ndarray:
        size = np.dtype(dtype).itemsize * count
        if size > len(self._rest):
            raise WireError("The message ends too early.")
        taken, self._rest = self._rest[:size], self._rest[size:]
        return np.frombuffer(taken, dtype)

    def byte(self) -> int:
        return int(self.array(np.uint8, 1)[0])

    def words(self) -> np.ndarray:
        """All that is left."""
        if len(self._rest) % 4:
            raise WireError("The message does not end on a whole word.")
        return self.array("<u4", len(self._rest) // 4).astype(np.uint32)
