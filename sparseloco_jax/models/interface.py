"""All that the trainer knows of a model."""

import dataclasses
import functools
import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

Params = Any


class Batch(NamedTuple):
    """Sequences to learn from. The token at position t + 1 is predicted from those up to t."""

    tokens: Any
    """int32[sequences, length + 1]."""
    counted: Any = None
    """bool[sequences, length]: the predictions that count in the loss. None: all of them."""
    documents: Any = None
    """int32[sequences, length]: inputs attend only to those with the same number. None: to all."""

    @property
    def predictions(self) -> jax.Array:
        """How many predictions count."""
        if self.counted is None:
            return jnp.float32(math.prod(self.tokens.shape[:-1]) * (self.tokens.shape[-1] - 1))
        return jnp.sum(self.counted, dtype=jnp.float32)


@dataclasses.dataclass(frozen=True)
class Label:
    """How the inner optimizer treats one parameter."""

    decays: bool = True
    """Whether weight decay applies."""
    matrix_axes: tuple[int, int] | None = None
    """The input and output axes of a matrix that Muon takes. None leaves it to AdamW."""


@dataclasses.dataclass(frozen=True, eq=False)
class Model:
    """Pure functions of a tree of float32 parameters."""

    vocab_size: int
    init: Callable[[jax.Array], Params]
    """From a random key to the first parameters."""
    loss: Callable[[Params, Batch], tuple[jax.Array, Mapping[str, jax.Array]]]
    """The mean over the predictions that count, and scalars to log by name. If the first includes
    a penalty, a scalar named "loss" gives the plain loss, which is then the one reported."""
    specs: Callable[[int], Any]
    """From the size of the mesh's axis "fsdp" to a `PartitionSpec` for each parameter."""
    labels: Any
    """A `Label` for each parameter."""
    flops_per_token: Callable[[int], float]
    """From a sequence's length to the operations of both passes, without recomputation."""

    @functools.cached_property
    def shapes(self) -> Params:
        return jax.eval_shape(lambda: self.init(jax.random.key(0)))
