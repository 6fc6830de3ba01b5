"""The Mosaic GPU kernels as the compiler leaves them: PTX, registers, spills and instructions."""

import math
import os
import re
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import jax
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from compiling import cards, traffic
from sparseloco_jax.compress import aggregate, encode, packing
from sparseloco_jax.compress.kernels import gpu
from sparseloco_jax.compress.kernels.dispatch import Kernels
from sparseloco_jax.compress.payload import Format

KERNELS = Kernels("mosaic_gpu")


class Compiled(NamedTuple):
    ptx: str
    registers: int
    spilled: int
    """Bytes that a thread stores for want of registers."""
    sass: str
    """Empty unless `nvidia-cuda-nvdisasm` is installed."""
    temporary: int
    """Bytes of device memory, beside arguments and results."""

    def instructions(self, trips: Callable[[str], int]) -> int:
        """How many a warp runs, if it runs a loop `trips(its text)` times and skips nothing."""
        lines = re.findall(r"^(\.L_x_\d+):|/\*[0-9a-f]{4,}\*/ +(.*)", self.sass, re.MULTILINE)
        end = max(n for n, (_, text) in enumerate(lines) if "EXIT" in text)
        lines = lines[: end + 1]
        times, labels = [int(bool(text)) for _, text in lines], [label for label, _ in lines]
        for last, (_, text) in enumerate(lines):
            if (jump := re.search(r"BRA.*(\.L_x_\d+)", text)) and jump[1] in labels[:last]:
                body = range(labels.index(jump[1]), last + 1)
                repeats = trips("\n".join(lines[n][1] for n in body))
                for n in body:
                    times[n] *= repeats
        return sum(times)


def _program(function: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
    mesh = Mesh(cards.h100s(1), "x")
    shapes = [jax.ShapeDtypeStruct(*each, sharding=NamedSharding(mesh, P())) for each in arguments]
    with jax.set_mesh(mesh):
        return jax.jit(function, **options).lower(*shapes).compile()


def _compile(function: Callable[..., Any], *arguments: Any, **options: Any) -> Compiled:
    # Only a kernel that is really compiled is dumped, not one that a cache holds.
    jax.config.update("jax_enable_compilation_cache", False)
    with tempfile.TemporaryDirectory() as folder:
        with mock.patch.dict(os.environ, MOSAIC_GPU_DUMP_TO=folder):
            program = _program(function, *arguments, **options)
        dumps = {path.suffix: path.read_text() for path in Path(folder).iterdir()}
    (spilled,), (registers,) = (
        re.findall(rf"(\d+) {what}", dumps[".ptxas"])
        for what in ("bytes spill stores", "registers")
    )
    temporary = program.memory_analysis().temp_size_in_bytes
    return Compiled(
        dumps[".ptx"], int(registers), int(spilled), dumps.get(".sass_ctrl", ""), temporary
    )


def compress(format: Format, dtype: str = "float32") -> Compiled:
    """Its parameters are the two scalars, the pseudo-gradient, the error and the slots."""
    arguments = (format.shape, dtype), (format.shape, "float32"), ((), "float32"), ((), "bool")
    return _compile(lambda *xs: gpu.compress(KERNELS, format, *xs), *arguments, donate_argnums=1)


def average(format: Format, replicas: int, by_senders: bool = True) -> Compiled:
    """Its parameters are the words, the divisor if it is not the senders, and the average."""
    region = format.regions[0]
    words = (replicas, region.chunks * packing.layout(format, region).words), "uint32"
    return _compile(
        lambda *xs: gpu.average(KERNELS, format, by_senders, *xs), words, ((), "float32")
    )


def without_kernels(format: Format) -> tuple[int, float]:
    """The launches with which XLA encodes and packs a leaf, and its passes over the leaf."""

    def encoded(*args: Any) -> Any:
        payload, error = encode.encode_with(None, format, *args, None)
        return aggregate.to_words(payload), error

    leaf = format.shape, "float32"
    program = _program(encoded, leaf, leaf, ((), "float32"), ((), "bool"), donate_argnums=1)
    total = traffic.of(program.as_text(), while_trips=31)
    return total["launches"], total["bytes"] / (4 * math.prod(format.shape))
