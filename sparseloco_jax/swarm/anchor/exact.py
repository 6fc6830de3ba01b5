"""The outer optimizer as a formula for each leaf, which every device computes to the same bits.

Sums and products of float32 numbers are the same everywhere, as long as a compiler does not fuse
them and none is denormal. So the chain is traced, its scalars are computed on the host, and its
operations on arrays are replayed one at a time. Devices differ in the last bit of a quotient or a
root, so those are corrected in integers. A norm has no such formula.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend import core

from sparseloco_jax.swarm.anchor.cells import host_device

TINY = np.float32(2.0**-100)
"""Smaller numbers become 0, since some backends would flush those near a denormal."""
_IN_DOUBLE = {"pow": np.power, "exp": np.exp, "log": np.log, "cos": np.cos, "sin": np.sin}
_IN_DOUBLE |= {"div": np.divide, "sqrt": np.sqrt}
_MOVES = {"convert_element_type", "copy", "broadcast_in_dim", "stop_gradient"}
_CALLS = {"jit": "jaxpr", "closed_call": "call_jaxpr", "custom_jvp_call": "call_jaxpr"}


def _fields(x: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The biased exponent, and the 24 bits of the significand."""
    bits = lax.bitcast_convert_type(x, jnp.int32)
    return bits >> 23 & 0xFF, bits & 0x7F_FFFF | 0x80_0000


def _whole(x: jax.Array) -> jax.Array:
    return jnp.rint(x).astype(jnp.int32)


def _number(exponent: jax.Array, significand: jax.Array) -> jax.Array:
    """A significand of 2**24 carries into the exponent."""
    bits = (jnp.clip(exponent, 1, 254) - 1 << 23) + significand
    found = lax.bitcast_convert_type(bits, jnp.float32)
    return jnp.where(exponent > 254, jnp.inf, jnp.where(exponent < 1, 0, found))


def quotient(x: jax.Array, y: jax.Array) -> jax.Array:
    """Rounded as IEEE 754 says, of cleaned arrays. The device's own is only a first guess."""
    (high, top), (low, bottom) = _fields(x), _fields(y)
    doubled = (top < bottom).astype(jnp.int32)
    top, divisor = top << doubled, bottom.astype(jnp.float32)
    guess = _whole(top.astype(jnp.float32) / divisor * 2**23)
    # Both terms of a remainder overflow, and their difference does not.
    guess += _whole(((top << 23) - guess * bottom).astype(jnp.float32) / divisor)
    twice = 2 * ((top << 23) - guess * bottom)
    guess += (twice > bottom).astype(jnp.int32) - (twice < -bottom).astype(jnp.int32)
    size = _number(high - low - doubled + 127, guess)
    size = jnp.where(low == 0, jnp.inf, jnp.where(high == 255, jnp.inf, size))
    size = jnp.where((high == 0) | (low == 255), 0, size)
    return jnp.where((x < 0) != (y < 0), -size, size)


def root(x: jax.Array) -> jax.Array:
    """The square root, as `quotient` is. That of a negative number is 0."""
    exponent, square = _fields(x)
    square <<= ~exponent & 1
    guess = _whole(jnp.sqrt(square.astype(jnp.float32) * 2**23))
    rest = ((square << 23) - guess * guess).astype(jnp.float32)
    guess += _whole(rest / (2 * guess).astype(jnp.float32))
    rest = (square << 23) - guess * guess
    guess += (rest > guess).astype(jnp.int32) - (rest <= -guess).astype(jnp.int32)
    found = jnp.where(exponent == 255, jnp.inf, _number(exponent + 127 >> 1, guess))
    return jnp.where(x > 0, found, 0)


_OPERATIONS: dict[str, Any] = {"add": lax.add, "add_any": lax.add, "sub": lax.sub, "mul": lax.mul}
_OPERATIONS |= {"neg": lax.neg, "abs": lax.abs, "sign": lax.sign, "max": lax.max, "min": lax.min}
_OPERATIONS |= {"div": quotient, "sqrt": root}
_OPERATIONS["rsqrt"] = lambda x: quotient(jnp.ones_like(x), root(x))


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
class Symbol:
    """Stands for an array that is computed from those of one leaf."""

    leaf: int | None
    term: Term


def _as_array(x: Any) -> Symbol:
    if isinstance(x, Symbol):
        return x
    if np.size(x) != 1:
        raise Inexact("an array of constants")
    return Symbol(None, Term("number", (np.float32(np.asarray(x).item()),)))


def _on_arrays(equation: Any, operands: list[Any]) -> Symbol:
    name, result = equation.primitive.name, equation.outvars[0].aval
    if name == "select_n" and not isinstance(operands[0], Symbol) and np.size(operands[0]) == 1:
        return _as_array(operands[1 + int(np.asarray(operands[0]).item())])
    arrays = list(map(_as_array, operands))
    if name in ("square", "integer_pow") and (power := equation.params.get("y", 2)) in (1, 2):
        name, arrays = "mul" if power == 2 else "copy", arrays * power
    leaves = {array.leaf for array in arrays} - {None}
    if name not in {*_OPERATIONS, *_MOVES} or result.dtype != np.float32 or len(leaves) > 1:
        raise Inexact(name)
    if name in _MOVES:
        if leaves and equation.invars[0].aval.shape != result.shape:
            raise Inexact(name)
        return arrays[0]
    return Symbol(next(iter(leaves), None), Term(name, tuple(array.term for array in arrays)))


def _follow(closed: Any, inputs: Sequence[Any], portable: bool) -> list[Any]:
    jaxpr = closed.jaxpr
    known = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*closed.consts, *inputs], strict=True))

    def read(atom: Any) -> Any:
        return atom.val if isinstance(atom, core.Literal) else known[atom]

    for equation in jaxpr.eqns:
        name, operands = equation.primitive.name, list(map(read, equation.invars))
        results: Any
        if name in _CALLS:
            results = _follow(equation.params[_CALLS[name]], operands, portable)
        elif any(isinstance(x, Symbol) for x in operands):
            results = [_on_arrays(equation, operands)]
        elif name == "broadcast_in_dim" and np.size(operands[0]) == 1:
            is_float = equation.outvars[0].aval.dtype == np.float32
            results = [_as_array(operands[0]) if is_float else operands[0]]
        elif portable and name in _IN_DOUBLE and equation.outvars[0].aval.dtype == np.float32:
            pairs = zip(operands, equation.invars, strict=True)
            wide = [np.asarray(x, atom.aval.dtype).astype(np.float64) for x, atom in pairs]
            with np.errstate(all="ignore"):
                results = [np.float32(_IN_DOUBLE[name](*wide))]
        else:
            results = equation.primitive.bind(*operands, **equation.params)
            results = results if equation.primitive.multiple_results else [results]
        known.update(zip(equation.outvars, results, strict=True))
    return list(map(read, jaxpr.outvars))


def traced(
    function: Callable[..., Any], portable: bool, *shapes: Any
) -> Callable[[Sequence[Any]], list[Any]]:
    """From flat inputs, each an `Symbol` or a host's scalar, to the flat results.

    If `portable`, no scalar depends on the host's library of functions.
    """
    closed = jax.make_jaxpr(function)(*shapes)

    def run(inputs: Sequence[Any]) -> list[Any]:
        with jax.default_device(host_device()):
            return _follow(closed, inputs, portable)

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
    operation: Any = _OPERATIONS[term.operation]
    return _fenced(cleaned(operation(*operands)), zero)
