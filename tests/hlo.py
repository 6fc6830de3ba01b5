"""Reads the collectives out of a compiled program's text."""

import math
import re
from typing import NamedTuple

import numpy as np

KINDS = "all-gather|all-reduce|reduce-scatter|all-to-all|collective-permute|collective-broadcast"


class Collective(NamedTuple):
    kind: str
    shapes: list[tuple[str, int]]
    """The dtype and size of each result."""
    groups: list[list[int]]
    name: str
    """The traced operation, with the loops and branches around it."""


def _numbers(text):
    return [int(n) for n in re.findall(r"\d+", text)]


def _groups(line, devices):
    if match := re.search(r"(?:replica_groups|source_target_pairs)=\{(\{[\d,{}]*\})\}", line):
        return [_numbers(group) for group in re.findall(r"\{([\d,]*)\}", match[1])]
    if match := re.search(r"replica_groups=\[([\d,]+)\]<=\[([\d,]+)\](?:T\(([\d,]+)\))?", line):
        ids = np.arange(devices).reshape(_numbers(match[2]))
        return (
            ids.transpose(_numbers(match[3] or "") or range(ids.ndim))
            .reshape(_numbers(match[1]))
            .tolist()
        )
    if match := re.search(r"replica_groups=mesh\[([^\]]*)\](, device_ids=\S+)? \{([^}]*)\}", line):
        axes = {name: int(size) for name, size in re.findall(r"'(\w+)'=(\d+)", match[1])}
        ids = np.arange(devices)
        if match[2]:
            order = re.search(r"\[([\d,]+)\](?:T\(([\d,]+)\))?", match[2])
            assert order, line
            ids = ids.reshape(_numbers(order[1]))
            ids = ids.transpose(_numbers(order[2] or "") or range(ids.ndim))
        assert ":" not in match[3], line
        inside = [list(axes).index(name) for name in re.findall(r"'(\w+)'", match[3])]
        ids = np.moveaxis(ids.reshape(list(axes.values())), inside, range(-len(inside), 0))
        return ids.reshape(-1, math.prod(ids.shape[-len(inside) :])).tolist()
    assert "replica_groups={}" in line, f"unknown group syntax: {line}"
    return [list(range(devices))]


def across_replicas(text, replicas, fsdp=1):
    """The collectives that join devices of different replicas, on a (replicas, fsdp) mesh."""
    found = []
    for line in text.splitlines():
        if match := re.search(rf" = (.*?) ({KINDS})(?:-start)?\(", line):
            shapes = re.findall(r"(\w+)\[([\d,]*)\]", match[1])
            sizes = [(dtype, math.prod(_numbers(dims))) for dtype, dims in shapes]
            name = re.search(r'op_name="([^"]*)"', line)
            groups = _groups(line, replicas * fsdp)
            if any(len({device // fsdp for device in group}) > 1 for group in groups):
                found.append(Collective(match[2], sizes, groups, name[1] if name else ""))
    return found


def assert_only_payloads_cross(text, replicas, fsdp=1, scalars=0, gathers=1):
    """Returns the gather of payloads, after checking that all else is at most a few scalars."""
    large = [
        collective
        for collective in across_replicas(text, replicas, fsdp)
        if sum(size for _, size in collective.shapes) > scalars
    ]
    assert 1 <= len(large) <= gathers
    assert {(c.kind, dtype) for c in large for dtype, _ in c.shapes} == {("all-gather", "u32")}
    return large[0]
