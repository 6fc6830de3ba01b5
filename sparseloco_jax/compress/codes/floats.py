"""Values that stay numbers: float32 for 32 bits, and bfloat16 for 16."""

import jax
import jax.numpy as jnp
import numpy as np

from sparseloco_jax.compress.codes.interface import Code


class Floats(Code):
    @property
    def dtype(self) -> jnp.dtype:
        return jnp.dtype("float32" if self.bits == 32 else "bfloat16")

    def fit(self, values: jax.Array) -> tuple[jax.Array, None]:
        largest = float(jnp.finfo(self.dtype).max)
        return jnp.clip(values, -largest, largest).astype(self.dtype), None

    def decode(self, codes: jax.Array, fitted: None) -> jax.Array:
        return codes.astype(jnp.float32)

    def decode_on_host(self, codes: np.ndarray, fitted: None) -> np.ndarray:
        return codes.astype(np.float32)
