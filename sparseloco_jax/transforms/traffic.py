"""What a compiled program moves between replicas, read from its text."""

import math
import re
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from jax.sharding import Mesh

from sparseloco_jax.transforms import arguments

_COLLECTIVE = re.compile(
    r"(all-gather|all-reduce|reduce-scatter|(?:ragged-)?all-to-all|collective-permute"
    r"|collective-broadcast)(-start)?"
)
_COMPUTATION = re.compile(r"^(ENTRY )?%(\S+) [^\n]*\{\n(.*?)^\}", re.MULTILINE | re.DOTALL)
_INSTRUCTION = re.compile(r"^\s+(?:ROOT )?%(\S+) = (.*?) ([a-z-]+)\((.*?)\)(, .*)?$", re.MULTILINE)
_CALLED = re.compile(r"(?:calls|to_apply|body|condition|_computations?)=(\{[^}]*\}|%[^,\s]+)")


def _numbers(text: str) -> list[int]:
    return [int(n) for n in re.findall(r"\d+", text)]


def _names(text: str) -> list[str]:
    return re.findall(r"%([^,\s}]+)", text)


def shape_bytes(shapes: str) -> int:
    arrays = re.findall(r"\b[a-z]+(\d*)\w*\[([\d,]*)\]", shapes)
    return sum(math.prod(_numbers(sizes)) * int(bits or 8) // 8 for bits, sizes in arrays)


def _counted(text: str) -> np.ndarray:
    """The devices of `[SHAPE]T(ORDER)`: counted up, shaped and transposed."""
    shape, _, order = text.partition("T")
    ids = np.arange(math.prod(_numbers(shape))).reshape(_numbers(shape))
    return ids.transpose(_numbers(order) or range(ids.ndim))


def device_groups(line: str, devices: int) -> list[list[int]]:
    """The devices that a collective joins, in any of the compiler's notations."""
    counted = r"\[[\d,]+\](?:T\([\d,]+\))?"
    if match := re.search(r"(?:replica_groups|source_target_pairs)=\{(\{[\d,{}]*\})\}", line):
        return [_numbers(group) for group in re.findall(r"\{([\d,]*)\}", match[1])]
    if match := re.search(rf"replica_groups=(\[[\d,]+\])<=({counted})", line):
        return _counted(match[2]).reshape(_numbers(match[1])).tolist()
    mesh = rf"replica_groups=mesh\[([^\]]*)\](?:, device_ids=\(?({counted})\)?)? \{{([^}}]*)\}}"
    if match := re.search(mesh, line):
        axes = {name: int(size) for name, size in re.findall(r"'([^']+)'=(\d+)", match[1])}
        ids = (_counted(match[2]) if match[2] else np.arange(devices)).ravel()
        places = dict(zip(axes, np.indices([*axes.values()]).reshape(len(axes), -1), strict=True))
        # 'a':(2)4 is the middle one of the axes 2, 4 and the rest, into which `a` is cut.
        for name, before, size in re.findall(r"'([^']+)'(?::\((\d+)\)(\d+))?", match[3]):
            size = int(size or axes[name])
            stride = axes[name] // (int(before or 1) * size)
            places[name] -= places[name] // stride % size * stride
        firsts = np.ravel_multi_index([*places.values()], [*axes.values()])
        return [ids[firsts == first].tolist() for first in np.unique(firsts)]
    if "replica_groups={}" not in line:
        raise ValueError(f"The devices of this collective cannot be read: {line[:300]}")
    return [list(range(devices))]


class Instruction(NamedTuple):
    """One line of a compiled program. Its result and its operands are shapes, as `f32[8,64]`."""

    name: str
    kind: str
    result: str
    operands: list[str]
    details: str

    @property
    def is_collective(self) -> bool:
        return bool(_COLLECTIVE.fullmatch(self.kind))


def total(
    text: str,
    cost: Callable[[Instruction], Any],
    choose: Callable[[list[Any]], Any] = max,
    unknown_trips: Callable[[Instruction], float] = lambda loop: 1,
) -> Any:
    """The cost of all that a program runs. `choose` is given those of a `cond`'s branches."""
    computations = _COMPUTATION.findall(text)
    bodies = {name: body for _, name, body in computations}

    def of(computation: str) -> Any:
        lines, found = _INSTRUCTION.findall(bodies[computation]), 0
        shapes = {name: shape for name, shape, *_ in lines}
        for name, result, kind, operands, details in lines:
            given = [shapes.get(operand, "") for operand in _names(operands)]
            one = Instruction(name, kind, result, given, details)
            found = found + cost(one)
            if one.is_collective or kind.endswith(("-done", "-update")):
                continue
            inner = [of(called) for called in _names(" ".join(_CALLED.findall(details)))]
            known = re.search(r'known_trip_count":\{"n":"(\d+)', details)
            trips = int(known[1]) if known else unknown_trips(one) if kind == "while" else 1
            found = found + trips * (choose(inner) if kind == "conditional" else sum(inner))
        return found

    return of(next(name for is_entry, name, _ in computations if is_entry))


def link_bytes(compiled: Any, mesh: Mesh, axis_name: str, *, sync: bool = True) -> int:
    """The bytes that one place along a mesh axis puts into collectives across it, in one call.

    That is the sum over its devices. A loop counts as often as it runs, or once if the compiler
    does not know how often.

    Args:
      compiled: `jax.jit(step).lower(...).compile()`.
      mesh: the one that it was compiled for.
      axis_name: the replicas' axis.
      sync: of each `cond`, count the branch that moves most, as at a sync, or else least.
    """
    arguments.check_choice("axis_name", axis_name, mesh.axis_names)
    place = np.indices(mesh.devices.shape)[mesh.axis_names.index(axis_name)].ravel()

    def crossing(one: Instruction) -> int:
        if not one.is_collective:
            return 0
        groups = [g for g in device_groups(one.details, mesh.size) if len(set(place[g])) > 1]
        senders = sum(1 if "permute" in one.kind else len(group) for group in groups)
        return senders * sum(map(shape_bytes, one.operands))

    return total(compiled.as_text(), crossing, max if sync else min) // mesh.shape[axis_name]
