"""The compiler's cost of each operation in a program, times the trips of the loops around it.

`cost_analysis()` of a whole program counts a loop's body once, and a kernel not at all.
"""

import math
from collections import Counter
from collections.abc import Callable
from typing import Any

import jax
from jax.extend import core

# Reading and writing a kernel's blocks, whose bytes count once for the whole kernel.
_BLOCK_ACCESS = {"get", "swap", "program_id"}
_COLLECTIVES = {"all_gather", "psum"}
_known: dict[str, dict[str, float]] = {}


def _bytes(variables: list[Any]) -> int:
    return sum(math.prod(v.aval.shape) * v.aval.dtype.itemsize for v in variables)


def _compiler_cost(equation: Any) -> dict[str, float]:
    if equation.primitive.name == "axis_index":  # A constant, and unbound outside its mesh.
        return {}
    shapes = [jax.ShapeDtypeStruct(v.aval.shape, v.aval.dtype) for v in equation.invars]
    params = {name: None if "sharding" in name else x for name, x in equation.params.items()}
    key = repr((equation.primitive, shapes, params))
    if key not in _known:
        alone = jax.jit(lambda *operands: equation.primitive.bind(*operands, **params))
        _known[key] = alone.lower(*shapes).cost_analysis() or {}
    return _known[key]


def _walk(jaxpr: Any, trips: int, while_trips: int, in_kernel: bool, total: Counter[str]) -> None:
    for equation in jaxpr.eqns:
        name, params = equation.primitive.name, equation.params
        if name == "pallas_call":
            total["kernels"] += 1
            total["bytes"] += trips * _bytes([*equation.invars, *equation.outvars])
            steps = math.prod(params["grid_mapping"].grid)
            _walk(params["jaxpr"], trips * steps, while_trips, True, total)
        elif name != "reduce" and "scatter" not in name and any(core.jaxprs_in_params(params)):
            repeats = while_trips if name == "while" else params.get("length", 1)
            for inner in core.jaxprs_in_params(params):
                _walk(inner, trips * repeats, while_trips, in_kernel, total)
        elif name in _COLLECTIVES:
            total["bytes"] += trips * _bytes(equation.outvars)
        elif name not in _BLOCK_ACCESS and name != "sharding_constraint":
            cost = _compiler_cost(equation)
            unit = "matrix" if name == "dot_general" else "vector"
            total[unit] += trips * int(max(cost.get("flops", 0), 0))
            if not in_kernel:
                total["bytes"] += trips * int(max(cost.get("bytes accessed", 0), 0))


def of(function: Callable[..., Any], *args: Any, mesh: Any, while_trips: int) -> Counter[str]:
    """One device's "matrix" and "vector" operations, "bytes" moved if nothing fused, "kernels".

    A loop whose length depends on the data counts `while_trips` times.
    """
    with jax.sharding.use_abstract_mesh(mesh):
        jaxpr = jax.jit(function).trace(*args).jaxpr.jaxpr
    total: Counter[str] = Counter()
    _walk(jaxpr, 1, while_trips, False, total)
    return total
