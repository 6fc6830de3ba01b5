"""Registers, spills and time bounds of the Mosaic GPU kernels on an H100, with no GPU.

    pip install ".[cuda]" nvidia-cuda-nvdisasm
    unshare -rn python scripts/gpu_kernel_bounds.py [--k 128 256] [--bits 2] [--bisection]

Nothing is run. Each bound is the time that one of the card's cores needs for one tile, at best:
to issue the instructions at four a cycle, or to move the bytes at its share of the bandwidth.
"""

import contextlib
import re
from collections.abc import Callable
from typing import Any
from unittest import mock

import tyro
from compiling import cards, kernels

from sparseloco_jax.compress import aggregate, selection
from sparseloco_jax.compress.codes.lloyd import LLOYD_STEPS
from sparseloco_jax.compress.kernels import gpu
from sparseloco_jax.compress.payload import Format

REPLICAS = 8


def _bisection(threads: Any, ref: Any, magnitude: Any, keep: int) -> Any:
    return selection.bisection(magnitude, keep, lambda mask: gpu.block_sums(threads, ref, mask)[0])


def _longest(bisection: bool, ties: bool) -> Callable[[str], int]:
    """The most trips of each loop of the compress kernel, which is known by its instructions."""
    searches = iter([31] * bisection + [13 * ties])

    def trips(body: str) -> int:
        if "ATOMS" in body:
            return 5
        return 1 + LLOYD_STEPS if re.search("MUFU|CALL", body) else next(searches)

    return trips


def bounds(format: Format, bisection: bool = False) -> tuple[kernels.Compiled, float, float, float]:
    """Of compress, in µs: from instructions, the same if the k-th is tied, and from memory."""
    with mock.patch.object(gpu, "radix", _bisection) if bisection else contextlib.nullcontext():
        compiled = kernels.compress(format)
    untied, tied = (_issue(compiled, _longest(bisection, ties)) for ties in (False, True))
    return compiled, untied, tied, _move(4 * (3 * 4096 + format.k))


def _issue(compiled: kernels.Compiled, trips: Callable[[str], int]) -> float:
    if not compiled.sass:
        raise SystemExit("Counting instructions needs `pip install nvidia-cuda-nvdisasm`.")
    return 1e6 * compiled.instructions(trips) / cards.HERTZ  # Four warps, and four a cycle.


def _move(size: float) -> float:
    return 1e6 * size * cards.CORES / cards.BYTES_PER_SECOND


def main(k: tuple[int, ...] = (32, 128, 256, 1024), bits: int = 2, bisection: bool = False) -> None:
    """Prints a Markdown table.

    Args:
      k: entries kept of a tile's 4096.
      bits: of each value.
      bisection: select as the other kernels do, rather than by radix.
    """
    print("| Kernel | k | Registers | Bytes spilled | Bound from instructions | From memory |")
    print("| --- " * 6 + "|")
    for keep in k:
        format = Format((4096, 4096), keep, 4096, code="lloyd", bits=bits)
        compress, untied, tied, memory = bounds(format, bisection)
        average, words = kernels.average(format, REPLICAS), aggregate.word_count(format) / 4096
        for name, compiled, issue, move in [
            ("compress", compress, f"{untied:.1f} µs; {tied:.1f} with ties", memory),
            (
                f"average of {REPLICAS}",
                average,
                f"{_issue(average, lambda _: REPLICAS):.1f} µs",
                _move(4 * (4096 + REPLICAS * words)),
            ),
        ]:
            cells = name, keep, compiled.registers, compiled.spilled, issue, f"{move:.1f} µs"
            print(f"| {' | '.join(map(str, cells))} |", flush=True)
        launches, passes = kernels.without_kernels(format)
        print(f"| XLA alone | {keep} | | | {launches} launches | {passes:.1f} passes |", flush=True)


if __name__ == "__main__":
    tyro.cli(main, description=__doc__)
