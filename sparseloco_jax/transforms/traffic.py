"""What a compiled program moves between replicas, read from its text."""

import math
import re
from typing import Any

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


def _bytes(shapes: str) -> int:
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
    mesh = rf"replica_groups=mesh\[([^\]]*)\](?:, device_ids=\(?({counted})\)?)? \{{([^}}:]*)\}}"
    if match := re.search(mesh, line):
        axes = {name: int(size) for name, size in re.findall(r"'([^']+)'=(\d+)", match[1])}
        ids = (_counted(match[2]) if match[2] else np.arange(devices)).reshape([*axes.values()])
        inside = [list(axes).index(name) for name in re.findall(r"'([^']+)'", match[3])]
        ids = np.moveaxis(ids, inside, range(-len(inside), 0))
        return ids.reshape(-1, math.prod(ids.shape[-len(inside) :])).tolist()
    if "replica_groups={}" not in line:
        raise ValueError(f"The devices of this collective cannot be read: {line[:300]}")
    return [list(range(devices))]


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
    computations = _COMPUTATION.findall(compiled.as_text())
    bodies = {name: body for _, name, body in computations}

    def moved(computation: str) -> int:
        instructions, total = _INSTRUCTION.findall(bodies[computation]), 0
        sizes = {name: _bytes(shape) for name, shape, *_ in instructions}
        for _, _, kind, operands, rest in instructions:
            if _COLLECTIVE.fullmatch(kind):
                groups = [g for g in device_groups(rest, mesh.size) if len(set(place[g])) > 1]
                senders = sum(1 if "permute" in kind else len(group) for group in groups)
                total += senders * sum(sizes[name] for name in _names(operands))
            elif not kind.endswith(("-done", "-update")):
                inner = [moved(name) for name in _names(" ".join(_CALLED.findall(rest)))]
                trips = re.search(r'known_trip_count":\{"n":"(\d+)', rest)
                choose = (max if sync else min) if kind == "conditional" else sum
                total += choose(inner) * (int(trips[1]) if trips else 1)
        return total

    entry = next(name for is_entry, name, _ in computations if is_entry)
    return moved(entry) // mesh.shape[axis_name]
