"""An outer step whose length follows that of the replicas' own steps."""

from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import lax

from sparseloco_jax.compress.varying import varying_axes
from sparseloco_jax.transforms import arguments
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


def _norm(tree: Any, cut_as: Any, axes: tuple[Any, ...]) -> jax.Array:
    """Of a replica's whole tree, also where a `shard_map` shows each device only its part.

    One that does not check what varies counts a leaf that it has not cut once for each device.
    """
    inside = [name for name in jax.sharding.get_abstract_mesh().manual_axes if name not in axes]

    def squares(x: jax.Array, like: jax.Array) -> jax.Array:
        cut = tuple(name for name in inside if name in varying_axes(like) or not is_tracked(name))
        own = jnp.sum(jnp.square(x.astype(jnp.float32)))
        return lax.psum(own, cut) if cut else own

    each = jax.tree.map(squares, tree, cut_as)
    return jnp.sqrt(jnp.asarray(optax.tree.sum(each), jnp.float32))


def strided(
    exchange: optax.GradientTransformation, stride: float, axis_name: AxisName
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
        own = jnp.where(told.sends(updates), _norm(updates, updates, axes), 0)
        # Replicas may round the norm of the same average differently, so that is agreed on too.
        lengths_Rx2 = from_each(jnp.stack([own, _norm(average, updates, axes)]), axes)
        typical = jnp.nanmedian(jnp.where(lengths_Rx2[:, 0] > 0, lengths_Rx2[:, 0], jnp.nan))
        factor = rate(stride, typical, lengths_Rx2[:, 1].max())
        return jax.tree.map(lambda x: x * factor.astype(x.dtype), average), state

    return optax.GradientTransformationExtraArgs(inner.init, update)
