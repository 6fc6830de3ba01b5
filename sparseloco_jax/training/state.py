"""What a run carries from round to round."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from sparseloco_jax.models.config import param_shapes
from sparseloco_jax.training.config import Config
from sparseloco_jax.training.methods import Method, build_method


class TrainState(NamedTuple):
    """The arrays. Weights are not among them, since every round starts from the anchor."""

    anchor: Any
    inner: Any
    """With a leading replica axis."""
    sender: Any
    """With a leading replica axis. It holds the error buffers."""
    receiver: Any


@dataclasses.dataclass(frozen=True)
class Position:
    """How far a run has come."""

    round: int = 0
    step: int = 0
    sequences: int = 0
    """That each replica has read."""
    tokens: int = 0
    """That all replicas together have trained on."""


def per_replica(tree: Any, replicas: int) -> Any:
    return jax.tree.map(lambda x: jnp.broadcast_to(x, (replicas, *jnp.shape(x))), tree)


def new_state(method: Method, anchor: Any, replicas: int) -> TrainState:
    inner, sender = per_replica((method.inner.init(anchor), method.sender.init(anchor)), replicas)
    return TrainState(anchor, inner, sender, method.receiver.init(anchor))


def state_shapes(config: Config) -> TrainState:
    method = build_method(config)
    return jax.eval_shape(
        lambda p: new_state(method, p, config.replicas), param_shapes(config.model)
    )


def laid_out(shapes: Any, shardings: Any) -> Any:
    """Shapes that name their shardings, to restore into or to compile for."""
    return jax.tree.map(
        lambda x, s: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=s), shapes, shardings
    )


def resized(state: TrainState, replicas: int) -> TrainState:
    """The state for another number of replicas.

    Replica r continues old replica r, counted round and round. Then all error buffers are shifted
    alike, so that their mean, which is the update still owed to the anchor, is what it was.
    """

    def carried(old: jax.Array) -> jax.Array:
        return jnp.concatenate([old] * -(-replicas // len(old)))[:replicas]

    def same_mean(old: jax.Array) -> jax.Array:
        new = carried(old)
        if not jnp.issubdtype(old.dtype, jnp.floating):
            return new
        return new + (old.mean(0, keepdims=True) - new.mean(0, keepdims=True))

    return state._replace(
        inner=jax.tree.map(carried, state.inner), sender=jax.tree.map(same_mean, state.sender)
    )
