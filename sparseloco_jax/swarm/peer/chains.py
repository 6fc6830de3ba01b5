"""The method of a swarm that trains with a loop of its founder's own."""

from collections.abc import Callable
from typing import Any, TypeAlias

import optax

from sparseloco_jax.swarm.state.anchor import MethodOf
from sparseloco_jax.transforms import arguments
from sparseloco_jax.transforms.compressors import chunked_top_k, quantize
from sparseloco_jax.transforms.error_feedback import error_feedback
from sparseloco_jax.transforms.method import Method

Config: TypeAlias = dict[str, Any]
Chain: TypeAlias = optax.GradientTransformation | Callable[[Config], optax.GradientTransformation]
"""A chain, or a function that makes one from the swarm's config, which may be amended."""


def _compressor(config: Config) -> optax.GradientTransformation:
    return error_feedback(optax.chain(chunked_top_k(config.get("k", 128)), quantize()))


def _outer(config: Config) -> optax.GradientTransformation:
    return optax.sgd(config.get("outer_learning_rate", 1.0))


def method_of(compressor: Chain | None, outer: Chain | None, **fields: Any) -> MethodOf:
    """With SparseLoCo's chains as defaults. The inner optimizer stays with the user."""

    def made(name: str, chain: Any, config: Config) -> optax.GradientTransformation:
        chain = chain(config) if callable(chain) else chain
        arguments.check_transformation(name, chain, "optax.sgd(1.0)")
        return chain

    return lambda config: Method(
        optax.identity(),
        made("compressor", compressor or _compressor, config),
        made("outer", outer or _outer, config),
        **fields,
    )
