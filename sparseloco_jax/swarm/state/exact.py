"""The outer optimizer as a formula for each leaf, which every device computes to the same bits.

Sums and products of float32 numbers are the same everywhere, as long as a compiler does not fuse
them and none is denormal. So the chain is traced, its scalars are computed on the host, and its
operations on arrays are replayed one at a time. Divisions, roots and norms have no such formula.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend import core

from sparseloco_jax.swarm.state.placement import host_device

TINY = np.float32(2.0**-100)
"""Smaller numbers become 0, since some backends would flush those near a denormal."""
_ROUNDED = {"add": lax.add, "add_any": lax.add, "sub": lax.sub, "mul": lax.mul}
_EXACT = {"neg": lax.neg, "abs": lax.abs, "sign": lax.sign, "max": lax.max, "min": lax.min}
_MOVES = {"convert_element_type", "copy", "broadcast_in_dim", "stop_gradient"}
_CALLS = {"jit": "jaxpr", "closed_call": "call_jaxpr", "custom_jvp_call": "call_jaxpr"}


class Inexact(Exception):
    """The chain does something to arrays that has no such formula."""


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Term:
    """A pytree whose leaves are the scalars, so that other scalars need no other program."""

    operation: str | int = dataclasses.field(metadata={"static": True})
    """A primitive's name, "number", or the position of an input."""
    operands: tuple[Any, ...] = ()


@dataclasses.dataclass(frozen=True)
class Array:
    """Stands for an array that is computed from those of one leaf."""

    leaf: int | None
    term: Term


def _as_array(x: Any) -> Array:
    if isinstance(x, Array):
        return x
    if np.size(x) != 1:
        raise Inexact("an array of constants")
    return Array(None, Term("number", (np.float32(np.asarray(x).item()),)))


def _on_arrays(equation: Any, operands: list[Any]) -> Array:
    name, result = equation.primitive.name, equation.outvars[0].aval
    if name == "select_n" and not isinstance(operands[0], Array) and np.size(operands[0]) == 1:
        return _as_array(operands[1 + int(np.asarray(operands[0]).item())])
    arrays = list(map(_as_array, operands))
    leaves = {array.leaf for array in arrays} - {None}
    if name not in {*_ROUNDED, *_EXACT, *_MOVES} or result.dtype != np.float32 or len(leaves) > 1:
        raise Inexact(name)
    if name in _MOVES:
        if leaves and equation.invars[0].aval.shape != result.shape:
            raise Inexact(name)
        return arrays[0]
    return Array(next(iter(leaves), None), Term(name, tuple(array.term for array in arrays)))


def _follow(closed: Any, inputs: Sequence[Any]) -> list[Any]:
    jaxpr = closed.jaxpr
    known = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*closed.consts, *inputs], strict=True))

    def read(atom: Any) -> Any:
        return atom.val if isinstance(atom, core.Literal) else known[atom]

    for equation in jaxpr.eqns:
        name, operands = equation.primitive.name, list(map(read, equation.invars))
        results: Any
        if name in _CALLS:
            results = _follow(equation.params[_CALLS[name]], operands)
        elif any(isinstance(x, Array) for x in operands):
            results = [_on_arrays(equation, operands)]
        elif name == "broadcast_in_dim" and np.size(operands[0]) == 1:
            is_float = equation.outvars[0].aval.dtype == np.float32
            results = [_as_array(operands[0]) if is_float else operands[0]]
        else:
            results = equation.primitive.bind(*operands, **equation.params)
            results = results if equation.primitive.multiple_results else [results]
        known.update(zip(equation.outvars, results, strict=True))
    return list(map(read, jaxpr.outvars))


def traced(function: Callable[..., Any], *shapes: Any) -> Callable[[Sequence[Any]], list[Any]]:
    """From flat inputs, each an `Array` or a host's scalar, to the flat results."""
    closed = jax.make_jaxpr(function)(*shapes)

    def run(inputs: Sequence[Any]) -> list[Any]:
        with jax.default_device(host_device()):
            return _follow(closed, inputs)

    return run


def term_of(result: Any, leaf: int) -> Term:
    array = _as_array(result)
    if array.leaf not in (None, leaf):
        raise Inexact("mixing leaves")
    return array.term


def cleaned(x: jax.Array) -> jax.Array:
    """With no NaN, no -0 and nothing tiny."""
    return jnp.where(jnp.abs(x) >= TINY, x, np.float32(0))


def _fenced(x: jax.Array, zero: jax.Array) -> jax.Array:
    """A compiler that does not know `zero` cannot fuse a product with the sum that follows."""
    return lax.bitcast_convert_type(lax.bitcast_convert_type(x, jnp.int32) ^ zero, jnp.float32)


def evaluate(term: Term, inputs: Sequence[jax.Array], zero: jax.Array) -> jax.Array:
    """`inputs` are cleaned arrays of one shape, and `zero` is an int32 argument of the program."""
    if isinstance(term.operation, int):
        return inputs[term.operation]
    if term.operation == "number":
        return jnp.broadcast_to(cleaned(term.operands[0]), inputs[0].shape)
    operands = [evaluate(operand, inputs, zero) for operand in term.operands]
    operation: Any = (_ROUNDED | _EXACT)[term.operation]
    return _fenced(cleaned(operation(*operands)), zero)
