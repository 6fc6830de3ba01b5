"""Reads the collectives out of a compiled program's text."""

import math
import re
from typing import NamedTuple

from sparseloco_jax.transforms.traffic import device_groups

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


def across_replicas(text, replicas, fsdp=1):
    """The collectives that join devices of different replicas, on a (replicas, fsdp) mesh."""
    found = []
    for line in text.splitlines():
        if match := re.search(rf" = (.*?) ({KINDS})(?:-start)?\(", line):
            shapes = re.findall(r"(\w+)\[([\d,]*)\]", match[1])
            sizes = [(dtype, math.prod(_numbers(dims))) for dtype, dims in shapes]
            name = re.search(r'op_name="([^"]*)"', line)
            groups = device_groups(line, replicas * fsdp)
            if any(len({device // fsdp for device in group}) > 1 for group in groups):
                found.append(Collective(match[2], sizes, groups, name[1] if name else ""))
    return found


def is_of_lengths(collective):
    """A stride gathers two numbers from each replica, of which no test has more than eight."""
    small = all(dtype == "f32" and size <= 2 * 8 for dtype, size in collective.shapes)
    return collective.kind == "all-gather" and small


def assert_only_payloads_cross(text, replicas, fsdp=1, scalars=0, gathers=1):
    """Returns the gather of payloads, after checking that all else is at most a few scalars."""
    large = [
        collective
        for collective in across_replicas(text, replicas, fsdp)
        if sum(size for _, size in collective.shapes) > scalars and not is_of_lengths(collective)
    ]
    assert 1 <= len(large) <= gathers
    assert {(c.kind, dtype) for c in large for dtype, _ in c.shapes} == {("all-gather", "u32")}
    return large[0]
