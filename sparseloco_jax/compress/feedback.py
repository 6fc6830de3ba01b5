"""The first line of error feedback, shared by the XLA path and the kernels."""

import jax
import jax.numpy as jnp


def accumulate(delta: jax.Array, error: jax.Array, decay: jax.Array, send: jax.Array) -> jax.Array:
    """β·e + Δ; the old buffer for a replica that sends nothing, and wherever that overflows."""
    total = decay * error + delta.astype(jnp.float32)
    return jnp.where(send & (jnp.abs(total) < jnp.inf), total, error)
