"""Tests and choices over whole trees, for keeping NaN and infinity out of state."""

from typing import Any

import jax
import jax.numpy as jnp


def _every(flags: list[jax.Array]) -> jax.Array:
    # A CPU's compiler would copy an `all` of these into each of its users, which is quadratic.
    failed = ~jnp.stack([jnp.asarray(True), *map(jnp.all, flags)])
    return jnp.sum(failed, dtype=jnp.int32) == 0


def all_finite(tree: Any) -> jax.Array:
    return _every([jnp.isfinite(leaf) for leaf in jax.tree.leaves(tree)])


def stayed_finite(new: Any, old: Any) -> jax.Array:
    """Whether nothing turned non-finite. Some optimizers start with an infinite best value."""
    pairs = zip(jax.tree.leaves(new), jax.tree.leaves(old), strict=True)
    return _every(
        [
            jnp.isfinite(after) | ~jnp.isfinite(before)
            for after, before in pairs
            if jnp.issubdtype(jnp.result_type(after), jnp.inexact)
        ]
    )


def choose(condition: jax.Array, new: Any, old: Any) -> Any:
    """`new` where the condition holds, else `old`, in the dtypes of `new`."""

    def pick(after: Any, before: Any) -> jax.Array:
        if jnp.result_type(before) != jnp.result_type(after):
            before = jnp.asarray(before, jnp.result_type(after))
        return jnp.where(condition, after, before)

    return jax.tree.map(pick, new, old)
