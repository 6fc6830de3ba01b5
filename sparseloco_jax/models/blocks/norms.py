"""RMSNorm."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from flax import nnx

from sparseloco_jax.models.blocks.weights import Weight
from sparseloco_jax.models.config import ModelConfig
from sparseloco_jax.models.sharding import gather


def weight(config: ModelConfig, size: int) -> Weight:
    return Weight.vector(size, start=0 if config.traits.norms_add_one else 1)


class RMSNorm(nnx.Module):
    """Along the last axis, in float32. A `plain` one multiplies by its weight in any family."""

    def __init__(self, config: ModelConfig, scale: jax.Array, *, plain: bool = False) -> None:
        self.scale = nnx.Param(scale)
        self.epsilon, self.adds_one = config.norm_eps, config.traits.norms_add_one and not plain

    def __call__(self, x: jax.Array) -> jax.Array:
        wide = x.astype(jnp.float32)
        wide = wide * jax.lax.rsqrt(jnp.mean(wide * wide, axis=-1, keepdims=True) + self.epsilon)
        scale = jnp.expand_dims(gather(self.scale[...], jnp.float32), range(x.ndim - 1))
        return (wide * (1 + scale if self.adds_one else scale)).astype(x.dtype)


def norm_if_any(config: ModelConfig, scale: jax.Array | None) -> Callable[[jax.Array], jax.Array]:
    """For the norms that only some families have."""
    return nnx.identity if scale is None else RMSNorm(config, scale)
