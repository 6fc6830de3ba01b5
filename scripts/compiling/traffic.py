"""The launches and the memory traffic of a compiled GPU program, read from its text."""

import math
import re
from collections import Counter

_INSTRUCTION = re.compile(
    r"^\s+(?:ROOT )?%(\S+) = (.*?) ([a-z-]+)\((.*?)\)(?:, (.*))?$", re.MULTILINE
)
_LAUNCHES = ("fusion", "copy", "custom-call", "sort")
_SECTOR = 32


def _bytes(shapes: str) -> int:
    return sum(
        math.prod(map(int, re.findall(r"\d+", sizes))) * int(bits or 8) // 8
        for bits, sizes in re.findall(r"[a-z]+(\d*)\[([\d,]*)\]", shapes)
    )


def of(text: str, while_trips: int) -> Counter[str]:
    """ "launches", and "bytes" if each launch reads its operands and writes its results once.

    A gather or scatter is charged no more than a sector of 32 bytes for each place, each way. A
    loop whose length depends on the data counts `while_trips` times.
    """
    bodies = dict(re.findall(r"^(ENTRY|%\S+) [^\n]*\{\n(.*?)^\}", text, re.MULTILINE | re.DOTALL))

    def walk(name: str) -> Counter[str]:
        total: Counter[str] = Counter()
        instructions = _INSTRUCTION.findall(bodies[name])
        sizes = {name: _bytes(shape) for name, shape, *_ in instructions}
        for name, _, kind, operands, rest in instructions:
            if kind == "while":
                known = re.search(r'known_trip_count":\{"n":"(\d+)', rest)
                for part in re.findall(r"(?:body|condition)=(%[^,\s]+)", rest):
                    for unit, count in walk(part).items():
                        total[unit] += count * (int(known[1]) if known else while_trips)
            elif kind in _LAUNCHES:
                moved = [sizes[x] for x in (name, *re.findall(r"%([^,\s]+)", operands))]
                if calls := re.search(r"calls=(%[^,\s]+)", rest):
                    moved = _sparse(moved, bodies[calls[1]])
                total.update(launches=1, bytes=sum(moved))
        return total

    return walk("ENTRY")


def _sparse(moved: list[int], fusion: str) -> list[int]:
    """Caps the largest operand of a gather, and that and the result of a scatter."""
    instructions = _INSTRUCTION.findall(fusion)
    shapes = {name: shape for name, shape, *_ in instructions}
    for _, _, kind, operands, _ in instructions:
        if kind in ("gather", "scatter"):
            indices = shapes[re.findall(r"%([^,\s]+)", operands)[1]]
            places = int(re.findall(r"\[(\d+)", indices)[0])
            largest = max(moved[1:])
            return [min(x, _SECTOR * places) if x == largest else x for x in moved]
    return moved
