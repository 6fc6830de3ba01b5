"""What packing, the wire and the swarm need to know of a value code."""

import abc
import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

LEVEL_BITS = 12


@dataclasses.dataclass(frozen=True)
class Code(abc.ABC):
    """Each kept value becomes `bits` bits, whose meaning comes from levels or from a table."""

    bits: int

    @property
    def dtype(self) -> jnp.dtype:
        return jnp.dtype("uint8")

    @property
    def levels(self) -> int:
        """How many numbers of `LEVEL_BITS` bits go with each chunk, as uint16."""
        return 0

    @property
    def table(self) -> int:
        """How many float32 numbers, at most 256, go with the whole leaf."""
        return 0

    @abc.abstractmethod
    def fit(self, values: jax.Array) -> tuple[jax.Array, jax.Array | None]:
        """The codes of values [chunks, keep], and the levels [chunks, levels] or None.

        A code with a table gets all of a leaf's values as one vector, and returns the table in
        place of levels. A zero is an unused slot, and its code must be 0.
        """

    @abc.abstractmethod
    def decode(self, codes: jax.Array, fitted: Any) -> jax.Array:
        """The float32 values that the two results of `fit` stand for."""

    def decode_on_host(self, codes: np.ndarray, fitted: Any) -> np.ndarray:
        """The same in NumPy. A swarm's peers must get the same bits from it on any machine."""
        with jax.default_device(jax.local_devices(backend="cpu")[0]):
            return np.asarray(self.decode(jnp.asarray(codes), jax.tree.map(jnp.asarray, fitted)))

    def fault(self, levels_NxL: np.ndarray) -> str | None:
        """Why the wire must refuse these levels, such as that they decode to infinity."""
        return None
