"""SparseLoCo against dense DiLoCo over one S3 server and shaped links, with and without overlap.

unshare --net python -m scripts.swarm_slow_link [--kbit 2000] [--width 128] [--seeds 0 1 2]

It needs root, iproute2 and SeaweedFS's `weed`. Each peer gets a network namespace of its own,
joined to the server's by a veth pair that is shaped in both directions.
"""

import contextlib
import itertools
import os
import statistics
import sys
import tempfile
from pathlib import Path
from typing import Any

import tyro

from scripts.benchmarking import links
from sparseloco_jax import models, swarm
from sparseloco_jax.settings import updated
from sparseloco_jax.swarm.peer import runs
from sparseloco_jax.training.config import Config
from sparseloco_jax.training.methods import count
from sparseloco_jax.training.presets import load_config
from sparseloco_jax.training.storage.folder import read_metrics
from tests.swarm.seaweed import Seaweed


def run(folder: Path, config: Config, peers: int, kbit: int, *flags: str) -> list[list[dict]]:
    """Each peer's metrics, without the first round, in which the peers wait for each other."""
    url, first = f"s3://swarm/{folder.name}", int(folder.name) * peers + 1
    settings = swarm.Settings(quorum=peers, grace=600, slots=peers, snapshot_every=10**6)
    runs.init(url, config, settings, folder / "0.pem")
    with contextlib.ExitStack() as stack:
        log, processes = stack.enter_context((folder / "log").open("w")), []
        for n in range(peers):
            swarm.admit(url, swarm.keygen(folder / f"{n}.pem"), key=folder / "0.pem")
            command = [sys.executable, "-m", "sparseloco_jax", "swarm", "join", url, *flags]
            command += [f"--key={folder}/{n}.pem", f"--out={folder}/{n}"]
            command += ["--log.eval-every=0", "--log.sample-tokens=0"]
            processes.append(links.behind(first + n, kbit, kbit, command, stdout=log, stderr=log))
            stack.callback(processes[-1].kill)
        for process in processes:
            assert process.wait() == 0, (folder / "log").read_text()
    return [read_metrics(folder / str(n))[1:] for n in range(peers)]


def describe(name: str, metrics: list[list[dict]]) -> float:
    """Prints a row, and gives the final loss."""
    rounds = [record for records in metrics for record in records]
    exchange = statistics.mean(record["exchange_seconds"] for record in rounds)
    training = sum(r["compute_seconds"] for r in rounds) / sum(r["seconds"] for r in rounds)
    stalled = sum(r["stall_seconds"] for r in rounds) / sum(r["seconds"] for r in rounds)
    print(
        f"{name:20} {rounds[0]['bytes_sent']:>9,} bytes sent, exchange {exchange:.3f} s, round "
        f"{statistics.mean(r['seconds'] for r in rounds):.2f} s, {training:.1%} of it training, "
        f"{stalled:.1%} stalled, loss {metrics[0][-1]['val_loss']:.4f}",
        flush=True,
    )
    return metrics[0][-1]["val_loss"]


def main(
    kbit: int = 2000,
    width: int = 128,
    steps: int = 900,
    sync_every: int = 50,
    fragments: int = 1,
    peers: int = 2,
    seeds: tuple[int, ...] = (0,),
) -> None:
    """Trains the quickstart's Llama at this width. With no fragments, DiLoCo runs three rounds."""
    links.start_network()
    model = {"width": width, "ffn": 3 * width}
    base = updated(load_config("quickstart"), {"model": model, "sync_every": sync_every})
    with tempfile.TemporaryDirectory() as scratch, Seaweed(Path(scratch), links.SERVER) as server:
        os.environ.update(server.environment)
        os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", f"{scratch}/compiled")
        numbers = itertools.count()

        def measure(name: str, changes: dict[str, Any], *flags: str) -> float:
            folder = Path(scratch, str(next(numbers)))
            return describe(name, run(folder, updated(base, changes), peers, kbit, *flags))

        print(
            f"{count(models.build(base.model).shapes):,} weights, {peers} peers, "
            f"each on {kbit} kbit/s "
            f"each way, {sync_every} steps a round"
        )
        if fragments == 1:
            measure("DiLoCo, float32", {"method": "diloco", "steps": 3 * sync_every})
        for seed in seeds:
            changes = {"steps": steps, "seed": seed, "fragments": fragments}
            loss = measure("SparseLoCo", changes)
            late = measure("SparseLoCo, overlap", changes, "--overlap")
            print(f"Seed {seed}: overlap changes the loss by {late / loss - 1:+.2%}")


if __name__ == "__main__":
    tyro.cli(main)
