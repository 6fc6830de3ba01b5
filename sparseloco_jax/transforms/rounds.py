"""The pure steps of a round.

    inner_step × H  →  propose  →  (exchange)  →  commit

`local_steps` puts a collective between `propose` and `commit`. The swarm puts a store there, and
calls `refund` for a payload that was not used.
"""

from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import lax

from sparseloco_jax.compress.payload import MISPLACED, is_compressed, naming_the_fix
from sparseloco_jax.transforms import arguments
from sparseloco_jax.transforms.error_feedback import ErrorFeedbackState
from sparseloco_jax.transforms.finite import all_finite, choose, stayed_finite
from sparseloco_jax.transforms.payloads import decode


def widened(x: jax.Array) -> jax.Array:
    """A copy in float32, or in its own dtype if that is wider."""
    return jnp.array(x, None if jnp.result_type(x).itemsize > 4 else jnp.float32)


def held(anchor: jax.Array, dtype: jnp.dtype) -> jax.Array:
    """The anchor as parameters of `dtype` hold it. XLA may drop a cast there and back."""
    info = jnp.finfo(dtype)
    return anchor if dtype == anchor.dtype else lax.reduce_precision(anchor, info.nexp, info.nmant)


def inner_step(
    inner: optax.GradientTransformation, grads: Any, state: Any, params: Any, **extra_args: Any
) -> tuple[Any, Any, jax.Array]:
    """Updates, state, and whether they were finite. If not, they are zeros and the old state."""
    updates, new = optax.with_extra_args_support(inner).update(grads, state, params, **extra_args)
    finite = all_finite(optax.apply_updates(params, updates)) & stayed_finite(new, state)
    updates = jax.tree.map(lambda u: jnp.where(finite, u, 0), updates)
    return updates, choose(finite, new, state), finite


def pseudo_gradient(anchor: Any, params: Any) -> Any:
    """θ − θ_r, from the weights that the replica really started with."""
    return jax.tree.map(lambda a, p: held(a, p.dtype) - p.astype(a.dtype), anchor, params)


@naming_the_fix()
def propose(
    sender: optax.GradientTransformation,
    delta: Any,
    state: Any,
    anchor: Any,
    healthy: jax.Array,
    **extra_args: Any,
) -> tuple[Any, Any]:
    """Runs a chain on a pseudo-gradient. A replica that is not `healthy` proposes nothing."""
    delta = jax.tree.map(lambda d: jnp.where(healthy, d, 0), delta)
    extra_args[arguments.SENDS] = healthy
    return optax.with_extra_args_support(sender).update(delta, state, anchor, **extra_args)


def commit(anchor: Any, updates: Any) -> Any:
    """The next anchor. An entry that would leave the finite range stays where it is."""
    if any(map(is_compressed, jax.tree.leaves(updates, is_leaf=is_compressed))):
        raise TypeError(MISPLACED)

    def move(old: jax.Array, update: jax.Array) -> jax.Array:
        new = old + update.astype(old.dtype)
        return jnp.where(jnp.isfinite(new), new, old)

    return jax.tree.map(move, anchor, updates)


def refund(state: Any, payloads: Any) -> Any:
    """Puts unused payloads back into the error buffer that `state` holds."""

    def is_buffer(node: Any) -> bool:
        return isinstance(node, ErrorFeedbackState)

    def restore(node: Any) -> Any:
        if not is_buffer(node):
            return node
        return node._replace(error=jax.tree.map(jnp.add, node.error, decode(payloads)))

    return jax.tree.map(restore, state, is_leaf=is_buffer)
