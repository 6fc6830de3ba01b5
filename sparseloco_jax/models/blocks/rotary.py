"""Rotary positions, pairing the two halves of a head as Hugging Face checkpoints do."""

import math

import jax
import jax.numpy as jnp
import numpy as np

from sparseloco_jax.models.config import ModelConfig

Rotation = tuple[jax.Array, jax.Array]


def _yarn(config: ModelConfig, plain: np.ndarray) -> np.ndarray:
    """From kept to fully scaled along a straight line, whose ends are whole pairs of features."""
    turns = np.array([config.rope_beta_fast, config.rope_beta_slow])
    radians = config.rope_original_context / (2 * np.pi * turns)
    fast, slow = len(plain) * np.log(radians) / np.log(config.rope_theta)
    first, last = max(np.floor(fast), 0), min(np.ceil(slow), 2 * len(plain) - 1)
    scaled = np.clip((np.arange(len(plain)) - first) / (last - first or 1), 0, 1)
    return plain * (1 - scaled + scaled / config.rope_factor)


def _scaled(config: ModelConfig, plain: np.ndarray) -> np.ndarray:
    if config.rope_scaling == "yarn":
        return _yarn(config, plain)
    if config.rope_scaling != "llama3":
        return plain / config.rope_factor
    turns = config.rope_original_context * plain / (2 * np.pi)
    kept = np.interp(turns, [config.rope_low_freq_factor, config.rope_high_freq_factor], [0, 1])
    return plain * (kept + (1 - kept) / config.rope_factor)


def _frequencies_and_length(config: ModelConfig, slides: bool) -> tuple[np.ndarray, float]:
    base = config.rope_local_theta if slides and config.traits.local_rope else config.rope_theta
    plain = base ** -(np.arange(0, config.rotary_size, 2) / config.rotary_size)
    if slides and config.traits.unscaled_windows:
        return plain, 1
    if config.rope_scaling != "yarn":
        return _scaled(config, plain), 1
    usual = 1 + math.log(max(config.rope_factor, 1)) / 10
    return _scaled(config, plain), config.rope_attention_factor or usual


def rotation(config: ModelConfig, positions_T: jax.Array | np.ndarray, slides: bool) -> Rotation:
    """Cosines and sines, each [1, T, 1, rotary_size / 2]. NumPy positions give constants."""
    xp = np if isinstance(positions_T, np.ndarray) else jnp
    frequencies, length = _frequencies_and_length(config, slides)
    angles = xp.outer(positions_T.astype("float32"), frequencies.astype("float32"))[None, :, None]
    return jnp.asarray(xp.cos(angles) * length), jnp.asarray(xp.sin(angles) * length)


def rotate(x_BxTxHxK: jax.Array, by: Rotation) -> jax.Array:
    """Turns each pair of features that has an angle, in float32."""
    cos, sin = by
    cuts = range(cos.shape[-1], x_BxTxHxK.shape[-1], cos.shape[-1])[:2]
    a, b, *rest = jnp.split(x_BxTxHxK.astype(jnp.float32), list(cuts), axis=-1)
    turned = [a * cos - b * sin, b * cos + a * sin, *rest]
    return jnp.concatenate(turned, axis=-1).astype(x_BxTxHxK.dtype)
