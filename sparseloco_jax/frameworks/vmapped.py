"""An optimizer for frameworks whose replicas are a `vmap` of their whole step.

Their models constrain shardings and open `shard_map`s on the whole mesh, which JAX allows under
`vmap` and not under `replicate`. So only the optimizer leaves the `vmap`.
"""

from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax.sharding import Mesh

from sparseloco_jax.transforms.replicas import replicate


def _no_replicas() -> None:
    raise RuntimeError("SparseLoCo's optimizer ran outside the framework's vmap over replicas.")


def for_vmap(
    tx: optax.GradientTransformationExtraArgs, mesh: Mesh, axis_name: str
) -> optax.GradientTransformationExtraArgs:
    """`tx`, a chain of `local_steps`, whose update under `vmap` is that of `stacked`."""
    step = replicate(tx.update, mesh, axis_name)

    @jax.custom_batching.custom_vmap
    def update(updates: Any, state: Any, params: Any, extra_args: Any) -> Any:
        # JAX traces this for its shapes alone.
        wide = jax.tree.map(lambda p: p.astype(jnp.promote_types(p.dtype, jnp.float32)), params)
        shapes = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), (wide, state))
        return jax.pure_callback(_no_replicas, shapes)

    @update.def_vmap
    def update_all(size: int, batched: list[Any], *args: Any) -> Any:
        def stack(x: jax.Array, has_axis: bool) -> jax.Array:
            return x if has_axis else jnp.broadcast_to(x, (size, *x.shape))

        *trees, extra_args = jax.tree.map(stack, args, tuple(batched))
        result = step(*trees, **extra_args)
        return result, jax.tree.map(lambda _: True, result)

    return optax.GradientTransformationExtraArgs(
        tx.init, lambda updates, state, params=None, **extra: update(updates, state, params, extra)
    )
