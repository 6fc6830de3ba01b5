"""A preset's whole round, compiled for devices that are only described, as a row of a table."""

import os
import re
import sys
import time
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax

from sparseloco_jax.training import layouts
from sparseloco_jax.training.batches import batch_layout
from sparseloco_jax.training.config import Config
from sparseloco_jax.training.engine import Engine
from sparseloco_jax.training.mesh import MeshLayout, build_mesh
from sparseloco_jax.training.methods import count

USABLE = 0.75
"""The share of a card that JAX takes by default, and by which `auto` then decides."""


class Job(NamedTuple):
    preset: str
    config: Config
    hardware: str
    devices: Sequence[Any]
    memory: float
    """Of one device, in bytes."""


def _sorts(hlo: str) -> int:
    """Those of the sync. The model may have its own, as in the embedding's gradient."""
    found = re.findall(r'(?: sort\(|custom_call_target="[^"]*(?:TopK|topk|Sort)).*', hlo)
    return sum("jvp(" not in line for line in found)


def _memory(program: jax.stages.Compiled) -> tuple[int, int, int]:
    """A device's arguments and results, its temporaries and code, and what lies on the host."""
    use = program.memory_analysis()
    held = use.argument_size_in_bytes + use.output_size_in_bytes - use.alias_size_in_bytes
    temporary = use.temp_size_in_bytes + use.generated_code_size_in_bytes
    return held, temporary, use.host_argument_size_in_bytes


def _row(job: Job) -> tuple[str, bool]:
    """The row, and whether the round fits and its sync has no sort."""
    mesh = build_mesh(job.config, job.devices)
    config = layouts.settled(job.config, MeshLayout.of(mesh), USABLE * job.memory)
    engine = Engine(config, mesh)
    batches = batch_layout(config, engine.mesh, config.sync_every)

    start = time.perf_counter()
    programs = [program.compile() for program in engine.lowered(batches).values()]
    seconds = time.perf_counter() - start
    hlo = "\n".join(program.as_text() for program in programs)
    if folder := os.environ.get("SPARSELOCO_HLO"):
        Path(folder, f"{Path(job.preset).stem}.txt").write_text(hlo)
    held, temporary, host = max(map(_memory, programs), key=lambda sizes: sum(sizes[:2]))
    on_host = f", {host / 2**30:.1f} on the host" if host else ""
    row = (
        f"| `{job.preset}` | {count(engine.shapes.anchor):,} | {job.hardware} "
        f"| {engine.mesh.shape['replica']} × {engine.ways.devices} "
        f"| {held / 2**30:.1f} + {temporary / 2**30:.1f} of {job.memory / 2**30:.0f} GiB{on_host} "
        f"| {engine.exchange_bytes() / 1e6:,.1f} MB | {_sorts(hlo)} | {seconds:.0f} s |"
    )
    return row, held + temporary <= job.memory and not _sorts(hlo)


def print_table(jobs: Iterable[Job]) -> None:
    """Exits with an error if a round does not fit, or sorts in its sync."""
    print(
        "| Preset | Weights | Devices | Mesh | State + temporaries of each | Sent per round "
        "| Sorts in sync | Compile |\n" + "| --- " * 8 + "|"
    )
    failed = []
    for job in jobs:
        row, good = _row(job)
        print(row, flush=True)
        failed += [] if good else [job.preset]
    if failed:
        sys.exit(f"Over a device's memory, or with a sort in the sync: {', '.join(failed)}")
