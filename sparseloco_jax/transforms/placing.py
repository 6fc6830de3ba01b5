"""Puts a new state where its replica's parameters are, when the replicas are a `vmap`."""

from typing import Any

import jax
import jax.numpy as jnp

from sparseloco_jax.compress import target


@jax.custom_batching.custom_vmap
def _beside(x: jax.Array, param: jax.Array) -> jax.Array:
    return x


@_beside.def_vmap
def _beside_each(size: int, batched: list[bool], x: jax.Array, param: jax.Array) -> Any:
    if not batched[1]:
        return x, batched[0]
    # The compiler shards a result as its operands. No state is of use beside a NaN.
    return jnp.where(jnp.isnan(param), jnp.zeros((), x.dtype), x), True


def beside_params(state: Any, params: Any) -> Any:
    """`state`, with each copy of a parameter sharded as that is.

    Zeros follow no input. So every device would hold those of all replicas, and each step would
    gather dense arrays to keep them whole.
    """
    if jax.sharding.get_abstract_mesh().manual_axes or not target.open_mesh(params):
        return state
    known = {(path, jnp.shape(leaf)): leaf for path, leaf in jax.tree.leaves_with_path(params)}

    def place(path: Any, leaf: Any) -> Any:
        endings = ((path[n:], jnp.shape(leaf)) for n in range(len(path) + 1))
        return next((_beside(leaf, known[key]) for key in endings if key in known), leaf)

    return jax.tree.map_with_path(place, state)
