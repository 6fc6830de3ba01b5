"""Compiles a preset's whole round for a TPU topology, on a machine that has no TPU.

    pip install ".[tpu]"
    unshare -rn python scripts/compile_for_tpu.py llama-512m llama-8b llama-70b

Nothing is run: every figure is the compiler's. `unshare -n` keeps the TPU library off the network,
where it would look for cloud metadata. Flags after the presets are those of `sparseloco train`.
Set SPARSELOCO_HLO to a directory to keep the compiled programs' text.
"""

import itertools
import os
import sys
from typing import NamedTuple

os.environ.update(
    JAX_PLATFORMS="cpu",
    TPU_SKIP_MDS_QUERY="1",
    TPU_WORKER_HOSTNAMES="localhost",
    TPU_WORKER_ID="0",
    TPU_ACCELERATOR_TYPE="v5litepod-16",
    ALLOW_MULTIPLE_LIBTPU_LOAD="1",
)

from compiling import rounds
from jax.experimental import topologies

from sparseloco_jax.cli.settings import parse_config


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


def _job(preset: str, flags: list[str]) -> rounds.Job:
    target = TARGETS[preset]
    topology = topologies.get_topology_desc(
        platform="tpu",
        topology_name=target.topology,
        chip_config_name="megacore" if target.topology.startswith("v5p") else "default",
        chips_per_host_bounds=(2, 2, 1),
        num_slices=target.slices,
    )
    config, hardware = (
        parse_config([preset, *flags], "train"),
        f"{target.slices} × {target.topology}",
    )
    return rounds.Job(preset, config, hardware, topology.devices, target.gibibytes * 2**30)


def main(argv: list[str]) -> None:
    names = list(itertools.takewhile(lambda word: not word.startswith("-"), argv))
    if not names or set(names) - set(TARGETS):
        sys.exit(f"{__doc__}\nPresets: {', '.join(TARGETS)}")
    rounds.print_table(_job(name, argv[len(names) :]) for name in names)


if __name__ == "__main__":
    main(sys.argv[1:])
