"""The authors' code: even bins over six standard deviations, which decode to their means."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from sparseloco_jax.compress.codes.interface import Code
from sparseloco_jax.compress.selection import magnitudes


class Published(Code):
    @property
    def table(self) -> int:
        return 2**self.bits

    def fit(self, values: jax.Array) -> tuple[jax.Array, jax.Array]:
        count = self.table
        used = magnitudes(values) > 0
        # An exact power of two that keeps the squares below from overflowing or vanishing.
        exponent = jnp.clip(jnp.max(magnitudes(values), initial=0) >> 23, 1, 253)
        unit = lax.bitcast_convert_type(exponent << 23, jnp.float32)
        per_unit = lax.bitcast_convert_type((254 - exponent) << 23, jnp.float32)
        scaled = jnp.where(used, values * per_unit, 0)

        total = jnp.sum(used.astype(jnp.float32))
        mean = jnp.sum(scaled) / jnp.maximum(total, 1)
        variance = jnp.sum(jnp.where(used, scaled - mean, 0) ** 2) / jnp.maximum(total - 1, 1)
        bin_width = jnp.where(variance > 0, 6 * jnp.sqrt(variance) / count, 1)
        codes = jnp.clip(jnp.round((scaled - mean) / bin_width + count // 2), 0, count - 1)
        codes = jnp.where(used, codes, 0).astype(jnp.uint8)

        def bin_mean(code: jax.Array) -> jax.Array:
            members = used & (codes == code)
            size = jnp.sum(members.astype(jnp.float32))
            return jnp.sum(jnp.where(members, scaled, 0)) / jnp.maximum(size, 1) * unit

        return codes, lax.map(bin_mean, jnp.arange(count).astype(jnp.uint8))

    def decode(self, codes: jax.Array, fitted: jax.Array) -> jax.Array:
        return fitted[codes]

    def decode_on_host(self, codes: np.ndarray, fitted: np.ndarray) -> np.ndarray:
        return np.asarray(fitted)[codes]
