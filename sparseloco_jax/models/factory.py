"""A user's own model, checked where it enters."""

import inspect
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from sparseloco_jax.errors import UserError
from sparseloco_jax.models.config import ModelConfig
from sparseloco_jax.models.interface import Label, Model


def from_factory(factory: Callable[..., Any], config: ModelConfig) -> Model:
    """Calls the function, with the model's settings if it needs an argument."""
    parameters = inspect.signature(factory).parameters.values()
    needed = [p for p in parameters if p.default is p.empty and p.kind <= p.POSITIONAL_OR_KEYWORD]
    model = factory(config) if needed else factory()
    if fault := _fault(model):
        raise UserError(f"model.factory {config.factory} must {fault}.")
    return model


def _fault(model: Any) -> str | None:
    if not isinstance(model, Model):
        return f"return a sparseloco_jax.Model, not {type(model).__name__}"
    if type(model.vocab_size) is not int or model.vocab_size < 1:
        return f"give a positive integer as vocab_size, not {model.vocab_size!r}"
    leaves, tree = jax.tree.flatten_with_path(model.shapes)
    structure: Any  # JAX's stubs hide its operators.
    if not leaves:
        return "give an `init` that returns parameters"
    for path, leaf in leaves:
        if leaf.dtype != jnp.float32:
            return (
                f"have float32 parameters, but {jax.tree_util.keystr(path)} is {leaf.dtype}. Cast "
                "inside the loss, and keep counters and random keys out of the parameters"
            )
    for name, given, kind in (("labels", model.labels, Label), ("specs", model.specs(1), jax.P)):
        values, structure = jax.tree.flatten(given)
        if structure != tree or not all(isinstance(value, kind) for value in values):
            return f"give {name} as a tree like the parameters, with a {kind.__name__} for each"
    return None
