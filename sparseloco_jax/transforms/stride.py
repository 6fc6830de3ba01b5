"""An outer step whose length follows that of the replicas' own steps."""

from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import lax

from sparseloco_jax.compress.varying import varying_axes
from sparseloco_jax.transforms import arguments, rule
from sparseloco_jax.transforms.context import context
from sparseloco_jax.transforms.gather import AxisName, from_each, is_tracked, replica_axes

MOST_RATE = 8.0
"""An average that is next to nothing is not stretched beyond this."""


def rate(stride: Any, typical: Any, average_norm: Any) -> jax.Array:
    """The factor that makes an average `stride` times as long as the `typical` pseudo-gradient.

    It has eight bits, so that the order in which a norm was summed hardly ever shows.
    """
    wanted = jnp.minimum(stride * typical / average_norm, MOST_RATE).astype(jnp.float32)
    return lax.reduce_precision(jnp.where(wanted > 0, wanted, 0), 8, 7)


def norm(tree: Any, axes: tuple[Any, ...] = ()) -> jax.Array:
    """Of a replica's whole tree, also where a `shard_map` shows each device only its part."""
    squares = (jnp.sum(jnp.square(x.astype(jnp.float32))) for x in jax.tree.leaves(tree))
    total = jnp.asarray(sum(squares), jnp.float32)
    for axis in jax.sharding.get_abstract_mesh().manual_axes:
        if axis not in axes and (axis in varying_axes(total) or not is_tracked(axis)):
            total = lax.psum(total, axis)
    return jnp.sqrt(total)


def strided(
    exchange: optax.GradientTransformation, stride: float = rule.STRIDE, axis_name: AxisName = None
) -> optax.GradientTransformationExtraArgs:
    """Scales the average that `exchange` gives to `stride` times the length of a pseudo-gradient.

    That length is the median over the replicas that sent something. An average grows with the
    replicas, with k and with the buffer's decay, and this takes all three out of the outer rate.

    >>> tx = sl.strided(sl.all_gather_average("replica"), 1.0, "replica")
    >>> step = lambda x: tx.update(x, tx.init(x))[0]
    >>> jax.vmap(step, axis_name="replica")(jnp.array([[4.0, 3.0], [4.0, -3.0]]))[0].tolist()
    [5.0, 0.0]

    Args:
      exchange: from a replica's pseudo-gradient to the dense average. `per_shard` goes inside.
      stride: the multiple.
      axis_name: as for `all_gather_average`.
    """
    arguments.check_transformation("exchange", exchange, "optax.chain(compressor, gather)")
    arguments.check_positive("stride", stride)
    inner = optax.with_extra_args_support(exchange)

    def update(updates: Any, state: Any, params: Any = None, **extra_args: Any) -> tuple[Any, Any]:
        told = context(extra_args)
        if told.shard_chunk or told.defer:
            raise TypeError("sl.strided goes around sl.per_shard and sl.error_feedback.")
        average, state = inner.update(updates, state, params, **extra_args)
        arguments.check_dense(average, "sl.strided", "End its chain with sl.all_gather_average.")
        axes = replica_axes(axis_name)
        own = jnp.where(told.sends(updates), norm(updates, axes), 0)
        # Replicas may round the norm of the same average differently, so that is agreed on too.
        lengths_Rx2 = from_each(jnp.stack([own, norm(average, axes)]), axes)
        typical = jnp.nanmedian(jnp.where(lengths_Rx2[:, 0] > 0, lengths_Rx2[:, 0], jnp.nan))
        factor = rate(stride, typical, lengths_Rx2[:, 1].max())
        return jax.tree.map(lambda x: x * factor.astype(x.dtype), average), state

    return optax.GradientTransformationExtraArgs(inner.init, update)
