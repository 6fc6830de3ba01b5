"""RMSNorm."""

import jax
import jax.numpy as jnp

from sparseloco_jax.models.blocks.weights import Weight
from sparseloco_jax.models.config import ModelConfig
from sparseloco_jax.models.sharding import gather


def weight(config: ModelConfig, size: int) -> Weight:
    return Weight.vector(size, start=0 if config.traits.norms_add_one else 1)


def rms_norm(config: ModelConfig, x: jax.Array, scale: jax.Array) -> jax.Array:
    """Along the last axis, in float32."""
    wide = x.astype(jnp.float32)
    wide = wide * jax.lax.rsqrt(jnp.mean(wide * wide, axis=-1, keepdims=True) + config.norm_eps)
    scale = jnp.expand_dims(gather(scale, jnp.float32), range(x.ndim - 1))
    return (wide * (1 + scale if config.traits.norms_add_one else scale)).astype(x.dtype)
