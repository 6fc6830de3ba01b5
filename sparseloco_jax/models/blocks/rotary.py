"""Rotary positions, pairing the two halves of a head as Hugging Face checkpoints do."""

import jax
import jax.numpy as jnp
import numpy as np

from sparseloco_jax.models.config import ModelConfig

Rotation = tuple[jax.Array, jax.Array]


def _frequencies(config: ModelConfig, slides: bool) -> np.ndarray:
    powers = -(np.arange(0, config.head_size, 2) / config.head_size)
    if slides and config.traits.local_rope:
        return config.rope_local_theta**powers
    plain = config.rope_theta**powers
    if config.rope_scaling != "llama3":
        return plain / config.rope_factor
    turns = config.rope_original_context * plain / (2 * np.pi)
    kept = np.interp(turns, [config.rope_low_freq_factor, config.rope_high_freq_factor], [0, 1])
    return plain * (kept + (1 - kept) / config.rope_factor)


def rotation(config: ModelConfig, positions_T: jax.Array | np.ndarray, slides: bool) -> Rotation:
    """Cosines and sines, each [1, T, 1, head_size / 2]. NumPy positions give constants."""
    xp = np if isinstance(positions_T, np.ndarray) else jnp
    frequencies = _frequencies(config, slides).astype("float32")
    angles = xp.outer(positions_T.astype("float32"), frequencies)[None, :, None, :]
    return jnp.asarray(xp.cos(angles)), jnp.asarray(xp.sin(angles))


def rotate(x_BxTxHxK: jax.Array, by: Rotation) -> jax.Array:
    """Turns each pair of features by its position's angle, in float32."""
    cos, sin = by
    a, b = jnp.split(x_BxTxHxK.astype(jnp.float32), 2, axis=-1)
    return jnp.concatenate([a * cos - b * sin, b * cos + a * sin], axis=-1).astype(x_BxTxHxK.dtype)
