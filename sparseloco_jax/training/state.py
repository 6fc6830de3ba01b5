"""What a run carries from round to round."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from sparseloco_jax.data import DataConfig
from sparseloco_jax.data.sequences import course_at
from sparseloco_jax.transforms.method import Method


class Progress(NamedTuple):
    """What a replica has done since each fragment's last sync."""

    weights: Any
    healthy: Any
    """bool[fragments]: whether all of those steps were finite."""


class TrainState(NamedTuple):
    """The arrays. All but `anchor` and `receiver` have a leading replica axis."""

    anchor: Any
    inner: Any
    sender: Any
    """It holds the error buffers."""
    receiver: Any
    progress: Progress | None = None
    """Only with fragments. Otherwise every round starts from the anchor and the buffer."""


@dataclasses.dataclass(frozen=True)
class Position:
    """How far a run has come."""

    round: int = 0
    step: int = 0
    sequences: int = 0
    """That each replica has read."""
    tokens: int = 0
    """That all replicas together have trained on."""
    bytes_sent: int = 0
    """By one replica. 0 where it is not kept."""
    resizes: Sequence[Sequence[int]] = ()
    """For each change of the number of replicas, `sequences` then, and their number before."""
    changes: Sequence[int] = ()
    """`sequences` at each change of a mixture's weights so far."""

    def __post_init__(self) -> None:
        object.__setattr__(self, "resizes", tuple(map(tuple, self.resizes)))  # JSON has lists.
        object.__setattr__(self, "changes", tuple(self.changes))

    def after(self, steps: int, data: DataConfig) -> "Position":
        """The place in the data, so many steps later."""
        step, sequences = self.step + steps, self.sequences + steps * data.batch_size
        passed = sum(at < step for at, _ in data.schedule()[1:])
        changes = course_at(data, self.sequences, self.step, self.changes).changes[:passed]
        return dataclasses.replace(self, step=step, sequences=sequences, changes=changes)


def per_replica(tree: Any, replicas: int) -> Any:
    return jax.tree.map(lambda x: jnp.broadcast_to(x, (replicas, *jnp.shape(x))), tree)


def started(method: Method, state: TrainState, replicas: int) -> Progress:
    """Replicas that begin every fragment anew."""
    start = jax.vmap(method.start, (None, 0), axis_size=replicas)(state.anchor, state.sender)
    return Progress(start, jnp.ones((replicas, method.fragments), bool))


def _with_progress(method: Method, state: TrainState, replicas: int) -> TrainState:
    if method.fragments == 1:
        return state
    return state._replace(progress=started(method, state, replicas))


def new_state(method: Method, anchor: Any, replicas: int) -> TrainState:
    inner, sender = per_replica((method.inner.init(anchor), method.sender.init(anchor)), replicas)
    state = TrainState(anchor, inner, sender, method.receiver.init(anchor))
    return _with_progress(method, state, replicas)


def state_shapes(method: Method, params: Any, replicas: int) -> TrainState:
    return jax.eval_shape(lambda anchor: new_state(method, anchor, replicas), params)


def laid_out(shapes: Any, shardings: Any) -> Any:
    """Shapes that name their shardings, to restore into or to compile for."""
    return jax.tree.map(
        lambda x, s: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=s), shapes, shardings
    )


def resized(method: Method, state: TrainState, replicas: int) -> TrainState:
    """The state for another number of replicas.

    Replica r continues old replica r, counted round and round. Then all error buffers are shifted
    alike, so that their mean, which is the update still owed to the anchor, is what it was.
    Fragments that are under way begin anew.
    """

    def carried(old: jax.Array) -> jax.Array:
        return jnp.concatenate([old] * -(-replicas // len(old)))[:replicas]

    def same_mean(old: jax.Array) -> jax.Array:
        new = carried(old)
        if not jnp.issubdtype(old.dtype, jnp.floating):
            return new
        return new + (old.mean(0, keepdims=True) - new.mean(0, keepdims=True))

    state = state._replace(
        inner=jax.tree.map(carried, state.inner), sender=jax.tree.map(same_mean, state.sender)
    )
    return _with_progress(method, state, replicas)
