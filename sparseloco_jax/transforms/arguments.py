"""Checks on users' arguments."""

import math
import numbers
from typing import Any

import jax
import jax.numpy as jnp

from sparseloco_jax.compress.payload import is_compressed


def check_integer(name: str, value: Any, low: int, high: int | None = None) -> None:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(f"{name} must be a Python integer, not {value!r}.")
    if int(value) < low or (high is not None and int(value) > high):
        allowed = f"at least {low}" if high is None else f"from {low} to {high}"
        raise ValueError(f"{name} must be {allowed}, not {value}.")


def check_share(name: str, value: Any) -> None:
    """A number from 0 to 1. It may be traced, as in a sweep, and is then taken on trust."""
    if not isinstance(value, numbers.Real | jax.Array):
        raise TypeError(f"{name} must be a number from 0 to 1, not {value!r}.")
    if isinstance(value, numbers.Real) and not 0 <= float(value) <= 1:
        raise ValueError(f"{name} must be from 0 to 1, not {value}.")


def check_positive(name: str, value: Any) -> None:
    """A finite number above 0, or a traced one."""
    if isinstance(value, bool) or not isinstance(value, numbers.Real | jax.Array):
        raise TypeError(f"{name} must be a number above 0, not {value!r}.")
    if isinstance(value, numbers.Real) and not 0 < float(value) < math.inf:
        raise ValueError(f"{name} must be a finite number above 0, not {value}.")


def check_choice(name: str, value: Any, choices: tuple[str, ...]) -> None:
    if value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r}.")


def check_transformation(name: str, value: Any, example: str) -> None:
    if not (hasattr(value, "init") and hasattr(value, "update")):
        raise TypeError(f"{name} must be an optax transformation such as {example}, not {value!r}.")


def check_dense(tree: Any, caller: str, fix: str) -> None:
    """Raises unless every leaf is a floating-point array."""
    for path, leaf in jax.tree.leaves_with_path(tree, is_leaf=is_compressed):
        if is_compressed(leaf):
            raise TypeError(f"{caller} takes dense arrays, but got payloads. {fix}")
        if not jnp.issubdtype(jnp.result_type(leaf), jnp.floating):
            raise TypeError(
                f"{caller} takes floating-point leaves, but {jax.tree_util.keystr(path)} is "
                f"{jnp.result_type(leaf)}. Leave it out with optax.masked or optax.partition."
            )
