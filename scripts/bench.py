"""What a sync costs in time and memory, on whatever backend is here. Prints a Markdown table.

python scripts/bench.py [--only torch growth ...]
python scripts/bench.py --only share --preset quickstart --measure-share    # quick on a CPU
unshare -rn python scripts/bench.py --only tpu-memory
"""

import os
import platform
from collections.abc import Callable, Iterable
from typing import Any, Literal

import jax
import tyro
from benchmarking import one_leaf, whole_model
from benchmarking.timing import Row
from jax.extend.backend import clear_backends

Part = Literal[
    "torch", "accelerator", "share", "growth", "memory", "compile", "leaves", "tpu-memory"
]


def _tpu_memory(preset: str) -> Iterable[Row]:
    import compile_for_tpu  # noqa: F401  It keeps the TPU library from asking any server.
    from jax.experimental import topologies

    def slices(replicas: int) -> list[Any]:
        return topologies.get_topology_desc(
            platform="tpu",
            topology_name="v5e:2x2",
            chip_config_name="default",
            chips_per_host_bounds=(2, 2, 1),
            num_slices=replicas,
        ).devices

    return whole_model.memory(preset, slices)


def main(
    only: tuple[Part, ...] = (
        "torch",
        "accelerator",
        "share",
        "growth",
        "memory",
        "compile",
        "leaves",
    ),
    preset: str = "llama-512m",
    link_mbps: float = 500,
    measure_share: bool = False,
    cpu_time: bool = False,
) -> None:
    """Benchmarks compression and aggregation.

    Args:
      only: the rows to print. "tpu-memory" needs the `tpu` extra, and no TPU.
      preset: the model whose round is costed.
      link_mbps: each replica's bandwidth, for the link time.
      measure_share: time the round even on a CPU, which suits only a small preset.
      cpu_time: compare with PyTorch in CPU seconds, so that other work does not count.
    """
    if "tpu-memory" in only:
        jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_enable_compilation_cache", False)
    measure_share = measure_share or jax.default_backend() != "cpu"
    parts: dict[Part, Callable[[], Iterable[Row]]] = {
        "torch": lambda: one_leaf.against_torch(cpu_time),
        "accelerator": one_leaf.on_accelerator,
        "share": lambda: whole_model.share(preset, measure_share, link_mbps),
        "growth": one_leaf.growth,
        "memory": lambda: whole_model.memory(preset, lambda n: jax.devices("cpu")[:n]),
        "compile": whole_model.compile_time,
        "leaves": whole_model.many_leaves,
        "tpu-memory": lambda: _tpu_memory(preset),
    }
    cores = f"{os.cpu_count()} {platform.machine()} cores"
    print(f"JAX {jax.__version__} on {jax.devices()[0].device_kind}, {cores}\n")
    print("| | Result | Method |\n| --- | --- | --- |")
    for part in only:
        # Every CPU device adds a thread, which slows the timings of a single one.
        clear_backends()
        jax.config.update("jax_num_cpu_devices", 20 if part in ("share", "memory") else 1)
        for row in parts[part]():
            print(f"| {' | '.join(row)} |", flush=True)


if __name__ == "__main__":
    tyro.cli(main)
