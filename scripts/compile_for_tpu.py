"""Compiles a preset's whole round for a TPU topology, on a machine that has no TPU.

    pip install ".[tpu]"
    unshare -rn python scripts/compile_for_tpu.py llama-512m llama-8b llama-70b

Nothing is run: every figure is the compiler's. `unshare -n` keeps the TPU library off the network,
where it would look for cloud metadata. Flags after the presets are those of `sparseloco train`.
Set SPARSELOCO_HLO to a directory to keep the compiled programs' text.
"""

import itertools
import os
import re
import sys
import time
from pathlib import Path
from typing import NamedTuple

os.environ.update(
    JAX_PLATFORMS="cpu",
    TPU_SKIP_MDS_QUERY="1",
    TPU_WORKER_HOSTNAMES="localhost",
    TPU_WORKER_ID="0",
    TPU_ACCELERATOR_TYPE="v5litepod-16",
    ALLOW_MULTIPLE_LIBTPU_LOAD="1",
)

import jax
from jax.experimental import topologies
from jax.sharding import NamedSharding

from sparseloco_jax.cli.settings import parse_config
from sparseloco_jax.training.batches import batch_layout
from sparseloco_jax.training.config import Config
from sparseloco_jax.training.engine import SHARED, Engine
from sparseloco_jax.training.mesh import build_mesh
from sparseloco_jax.training.methods import count
from sparseloco_jax.training.state import laid_out


class Target(NamedTuple):
    topology: str
    slices: int
    gibibytes: int
    """Of one chip's memory."""


TARGETS = {
    "llama-512m": Target("v5e:4x4", 1, 16),
    "llama-8b": Target("v5p:2x2x2", 4, 95),
    "llama-70b": Target("v5p:4x4x4", 2, 95),
}


class Result(NamedTuple):
    engine: Engine
    hlo: str
    device_bytes: int
    host_bytes: int
    seconds: float

    @property
    def sorts(self) -> int:
        """Those outside the backward pass, where the embedding's gradient is a sorted scatter."""
        found = re.findall(r'(?: sort\(|custom_call_target="\w*TopK).*', self.hlo)
        return sum("transpose(jvp" not in line for line in found)


def compile_round(config: Config, target: Target) -> Result:
    topology = topologies.get_topology_desc(
        platform="tpu",
        topology_name=target.topology,
        chip_config_name="megacore" if target.topology.startswith("v5p") else "default",
        chips_per_host_bounds=(2, 2, 1),
        num_slices=target.slices,
    )
    engine = Engine(config, build_mesh(config, topology.devices))
    state = laid_out(engine.shapes, engine.shardings)
    batches = batch_layout(config, engine.mesh, config.sync_every)
    steps = jax.ShapeDtypeStruct((), "int32", sharding=NamedSharding(engine.mesh, SHARED))

    start = time.perf_counter()
    compiled = engine.round.lower(state, batches, steps).compile()
    seconds = time.perf_counter() - start
    use = compiled.memory_analysis()
    held = use.argument_size_in_bytes + use.output_size_in_bytes - use.alias_size_in_bytes
    device_bytes = held + use.temp_size_in_bytes + use.generated_code_size_in_bytes
    host_bytes = use.host_argument_size_in_bytes
    return Result(engine, compiled.as_text(), device_bytes, host_bytes, seconds)


def main(argv: list[str]) -> None:
    names = list(itertools.takewhile(lambda word: not word.startswith("-"), argv))
    if not names or set(names) - set(TARGETS):
        sys.exit(f"{__doc__}\nPresets: {', '.join(TARGETS)}")
    print("| Preset | Weights | TPU | Mesh | Per chip | Sent per round | Sorts in sync | Compile |")
    print("| --- " * 8 + "|")
    failed = []
    for name in names:
        target = TARGETS[name]
        result = compile_round(parse_config([name, *argv[len(names) :]], "train"), target)
        engine = result.engine
        if folder := os.environ.get("SPARSELOCO_HLO"):
            Path(folder, f"{name}.txt").write_text(result.hlo)
        on_host = f", {result.host_bytes / 2**30:.1f} on the host" if result.host_bytes else ""
        print(
            f"| `{name}` | {count(engine.shapes.anchor):,} | {target.slices} × {target.topology} "
            f"| {engine.mesh.shape['replica']} × {engine.mesh.shape['fsdp']} "
            f"| {result.device_bytes / 2**30:.1f} of {target.gibibytes} GiB{on_host} "
            f"| {engine.exchange_bytes() / 1e6:,.1f} MB | {result.sorts} "
            f"| {result.seconds:.0f} s |",
            flush=True,
        )
        if result.sorts or result.device_bytes > target.gibibytes * 2**30:
            failed.append(name)
    if failed:
        sys.exit(f"Over the chip's memory, or with a sort in the sync: {', '.join(failed)}")


if __name__ == "__main__":
    main(sys.argv[1:])
