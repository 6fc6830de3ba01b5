"""Runs the layers in their order, where each kind of block is a stack of its own."""

from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp

from sparseloco_jax.models.config import BLOCKS, LINEAR_BLOCKS, ModelConfig

Layer = Callable[[jax.Array, Any], tuple[jax.Array, Any]]


def scan_layers(
    config: ModelConfig,
    layers: Mapping[str, Layer],
    x: jax.Array,
    inputs: Mapping[str, Any],
    unroll: bool,
) -> tuple[jax.Array, dict[str, Any]]:
    """As `jax.lax.scan`, with a function, inputs and outputs for each of `config.stacks`."""

    def scan(function: Layer, x: jax.Array, own: Any) -> tuple[jax.Array, Any]:
        return jax.lax.scan(function, x, own, unroll=unroll)

    if LINEAR_BLOCKS not in config.stacks:
        x, outputs = scan(layers[BLOCKS], x, inputs[BLOCKS])
        return x, {BLOCKS: outputs}

    def group(x: jax.Array, own: tuple) -> tuple[jax.Array, tuple]:
        x, of_linear = scan(layers[LINEAR_BLOCKS], x, own[0])
        x, of_attention = layers[BLOCKS](x, own[1])
        return x, (of_linear, of_attention)

    groups, left = divmod(config.layers, config.period)
    each, linear = config.period - 1, inputs[LINEAR_BLOCKS]
    grouped = jax.tree.map(lambda a: a[: groups * each].reshape(groups, each, *a.shape[1:]), linear)
    x, (of_linear, of_attention) = scan(group, x, (grouped, inputs[BLOCKS]))
    of_linear = jax.tree.map(lambda a: a.reshape(groups * each, *a.shape[2:]), of_linear)
    if left:
        x, last = scan(layers[LINEAR_BLOCKS], x, jax.tree.map(lambda a: a[-left:], linear))
        of_linear = jax.tree.map(lambda *parts: jnp.concatenate(parts), of_linear, last)
    return x, {BLOCKS: of_attention, LINEAR_BLOCKS: of_linear}
