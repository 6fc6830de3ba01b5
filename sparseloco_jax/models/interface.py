"""All that the trainer knows of a model."""

import dataclasses
import functools
import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from sparseloco_jax.errors import UserError
from sparseloco_jax.models.sharding import split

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
    def inputs(self) -> Any:
        """int32[sequences, length]."""
        return self.tokens[..., :-1]

    @property
    def targets(self) -> Any:
        """int32[sequences, length]: the token that follows each input."""
        return self.tokens[..., 1:]

    @property
    def predictions(self) -> jax.Array:
        """How many predictions count."""
        if self.counted is None:
            return jnp.float32(math.prod(self.tokens.shape[:-1]) * (self.tokens.shape[-1] - 1))
        return jnp.sum(self.counted, dtype=jnp.float32)

    def cross_entropy(self, logits: jax.Array) -> jax.Array:
        """Mean nats of the predictions that count, from logits [sequences, length, vocabulary]."""
        return total_nats(logits, self.targets, self.counted) / jnp.maximum(self.predictions, 1)


def total_nats(logits: jax.Array, targets: jax.Array, counted: jax.Array | None) -> jax.Array:
    """The cross-entropy, summed over the predictions that count."""
    logits = logits.astype(jnp.float32)
    # A masked sum fuses with the softmax; indexing would put a scatter in the backward pass.
    is_target = jax.nn.one_hot(targets, logits.shape[-1], dtype=bool)
    each = jax.nn.logsumexp(logits, axis=-1) - jnp.where(is_target, logits, 0).sum(axis=-1)
    return (each if counted is None else jnp.where(counted, each, 0)).sum()


@dataclasses.dataclass(frozen=True)
class Label:
    """How the inner optimizer treats one parameter."""

    decays: bool = True
    """Whether weight decay applies."""
    matrix_axes: tuple[int, int] | None = None
    """The input and output axes of a matrix that Muon takes. None leaves it to AdamW."""


def _checked(loss: Callable[[Params, Batch], Any], params: Params, batch: Batch) -> Any:
    match loss(params, batch):
        case (value, Mapping() as scalars) if not any(map(jnp.ndim, [value, *scalars.values()])):
            return value, scalars
    raise UserError(
        "A model's loss must return a scalar and a dict of scalars, as in "
        "`return batch.cross_entropy(logits), {}`."
    )


@dataclasses.dataclass(frozen=True, eq=False)
class Model:
    """Pure functions of a tree of float32 parameters. Only the first three fields are needed."""

    vocab_size: int
    init: Callable[[jax.Array], Params]
    """From a random key to the first parameters."""
    loss: Callable[[Params, Batch], tuple[jax.Array, Mapping[str, jax.Array]]]
    """The mean over the predictions that count, and scalars to log by name. If the first includes
    a penalty, a scalar named "loss" gives the plain loss, which is then the one reported."""
    specs: Callable[..., Any] = None  # type: ignore[assignment]
    """From the size of the mesh's axis "fsdp" to a `PartitionSpec` for each parameter. Default:
    each is split along one axis, if any divides evenly."""
    labels: Any = None
    """A `Label` for each parameter. Default: all but vectors and scalars decay, and Muon takes
    the matrices that have no side as long as the vocabulary."""
    flops_per_token: Callable[[int], float] = None  # type: ignore[assignment]
    """From a sequence's length to the operations of both passes, without recomputation. Default:
    six for each weight."""
    activation_bytes: Callable[[int, int], int] = None  # type: ignore[assignment]
    """From a device's sequences and their length to the memory that a gradient takes there,
    roughly. Default: all that the forward pass keeps for the backward pass."""

    def __post_init__(self) -> None:
        object.__setattr__(self, "loss", functools.partial(_checked, self.loss))
        defaults: dict[str, Callable[[], Any]] = {
            "specs": lambda: self._even_specs,
            "labels": lambda: jax.tree.map(self._usual_label, self.shapes),
            "flops_per_token": lambda: self._dense_flops,
            "activation_bytes": lambda: self._residual_bytes,
        }
        for name, default in defaults.items():
            if getattr(self, name) is None:
                object.__setattr__(self, name, default())

    @functools.cached_property
    def shapes(self) -> Params:
        return jax.eval_shape(lambda: self.init(jax.random.key(0)))

    def _even_specs(self, fsdp: int) -> Any:
        return jax.tree.map(lambda leaf: split(leaf.shape, fsdp), self.shapes)

    def _usual_label(self, leaf: jax.ShapeDtypeStruct) -> Label:
        is_hidden = leaf.ndim == 2 and self.vocab_size not in leaf.shape
        return Label(leaf.ndim > 1, (0, 1) if is_hidden else None)

    def _dense_flops(self, length: int) -> float:
        return 6 * sum(leaf.size for leaf in jax.tree.leaves(self.shapes))

    def _residual_bytes(self, sequences: int, length: int) -> int:
        def kept(params: Params, batch: Batch) -> Any:
            return jax.vjp(lambda params: self.loss(params, batch)[0], params)[1]

        batch = Batch(jax.ShapeDtypeStruct((sequences, length + 1), jnp.int32))
        leaves = jax.tree.leaves(jax.eval_shape(kept, self.shapes, batch))
        return sum(leaf.size * leaf.dtype.itemsize for leaf in leaves)
