"""A preset's whole round, compiled for devices that are only described, as a row of a table."""

import os
import re
import sys
import time
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

from sparseloco_jax.training.batches import batch_layout
from sparseloco_jax.training.config import Config
from sparseloco_jax.training.engine import Engine
from sparseloco_jax.training.mesh import build_mesh
from sparseloco_jax.training.methods import count
from sparseloco_jax.training.state import laid_out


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


def _row(job: Job) -> tuple[str, bool]:
    """The row, and whether the round fits and its sync has no sort."""
    config = job.config
    engine = Engine(config, build_mesh(config, job.devices))
    state = laid_out(engine.shapes, engine.shardings)
    batches = batch_layout(config, engine.mesh, config.sync_every)
    steps = jax.ShapeDtypeStruct((), "int32", sharding=NamedSharding(engine.mesh, P()))

    start = time.perf_counter()
    compiled = engine.round.lower(state, batches, steps).compile()
    seconds = time.perf_counter() - start
    use, hlo = compiled.memory_analysis(), compiled.as_text()
    if folder := os.environ.get("SPARSELOCO_HLO"):
        Path(folder, f"{Path(job.preset).stem}.txt").write_text(hlo)
    held = use.argument_size_in_bytes + use.output_size_in_bytes - use.alias_size_in_bytes
    temporary = use.temp_size_in_bytes + use.generated_code_size_in_bytes
    host = use.host_argument_size_in_bytes
    on_host = f", {host / 2**30:.1f} on the host" if host else ""
    row = (
        f"| `{job.preset}` | {count(engine.shapes.anchor):,} | {job.hardware} "
        f"| {engine.mesh.shape['replica']} × {engine.mesh.shape['fsdp']} "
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
