"""How much of an exchange over shaped links `--overlap` hides, and what that costs in loss.

unshare --net python -m scripts.swarm_slow_link [--kbit 30] [--step-seconds 1] [--seeds 0 1 2]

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

import tyro

from scripts.benchmarking import links
from scripts.benchmarking.seaweed import Seaweed
from sparseloco_jax import swarm
from sparseloco_jax.settings import updated
from sparseloco_jax.swarm.trainer import runs
from sparseloco_jax.training import advice
from sparseloco_jax.training.config import Config
from sparseloco_jax.training.presets import load_config
from sparseloco_jax.training.storage.folder import read_metrics

FAST = 10**6
"""kbit/s. Without overlap, a run has the same bits on any link and at any pace."""


def run(folder: Path, config: Config, kbit: int, pace: float, *flags: str) -> list[list[dict]]:
    """Each peer's metrics."""
    peers = config.replicas
    url, first = f"s3://swarm/{folder.name}", int(folder.name) * peers + 1
    settings = swarm.Settings(quorum=peers, grace=600, slots=peers, snapshot_every=10**6)
    runs.init(url, config, settings, folder / "0.pem")
    with contextlib.ExitStack() as stack:
        log, processes = stack.enter_context((folder / "log").open("w")), []
        for n in range(peers):
            swarm.admit(url, swarm.keygen(folder / f"{n}.pem"), key=folder / "0.pem", seals=True)
            command = [sys.executable, "-m", "scripts.benchmarking.paced_peer", str(pace)]
            command += ["swarm", "join", url, f"--key={folder}/{n}.pem", f"--out={folder}/{n}"]
            command += ["--log.eval-every=0", "--log.sample-tokens=0"]
            command += ["--checkpoint.every=1000000", *flags]
            processes.append(links.behind(first + n, kbit, kbit, command, stdout=log, stderr=log))
            stack.callback(processes[-1].kill)
        for process in processes:
            assert process.wait() == 0, (folder / "log").read_text()
    return [read_metrics(folder / str(n)) for n in range(peers)]


def training_share(peers: list[list[dict]]) -> float:
    """Of the time from the end of each peer's first round to that of its last."""
    training = sum(record["compute_seconds"] for records in peers for record in records[1:])
    return training / sum(records[-1]["clock"] - records[0]["clock"] for records in peers)


def describe(peers: list[list[dict]], config: Config) -> str:
    """From the end of the first cycle, which compiles."""
    peers = [records[config.fragments - 1 :] for records in peers]
    steady = [[r for r in records if r["step"] < config.steps] for records in peers]
    exchange, steps, stall, other = (
        statistics.mean(record[f"{name}_seconds"] for records in steady for record in records[1:])
        for name in ("exchange", "compute", "stall", "sync")
    )
    return (
        f"a round has {steps:.2f} s of steps, an exchange of {exchange:.2f} s, and {other:.3f} s "
        f"of pauses, {stall:.3f} of them to receive. Training: {training_share(steady):.2%} of "
        f"the time, and {training_share(peers):.2%} with the cycle that closes the run"
    )


def main(
    kbit: int = 30,
    step_seconds: float = 1,
    cycles: int = 20,
    sync_every: int = 48,
    fragments: int = 4,
    peers: int = 2,
    seeds: tuple[int, ...] = (0, 1, 2),
) -> None:
    """Trains the quickstart's Llama with and without overlap, at the k that `plan` advises."""
    links.start_network()
    changes = {"steps": cycles * sync_every, "sync_every": sync_every, "fragments": fragments}
    changes |= {"replicas": peers}
    base = updated(load_config("quickstart"), changes)
    feedback = {
        "compress": {"k": advice.least_k(base), "decay": 0.75},
        "outer": {"step_ahead": 0.6},
    }
    with tempfile.TemporaryDirectory() as scratch, Seaweed(Path(scratch), links.SERVER) as server:
        os.environ.update(server.environment)
        os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", f"{scratch}/compiled")
        folders = (Path(scratch, str(n)) for n in itertools.count())
        for seed in seeds:
            config = updated(base, feedback | {"seed": seed})
            late = run(next(folders), config, kbit, step_seconds, "--overlap")
            print(f"Seed {seed}: {describe(late, config)}.", flush=True)
            loss, prompt = (
                x[0][-1]["val_loss"] for x in (late, run(next(folders), config, FAST, 0))
            )
            print(
                f"Loss {loss:.4f}; without overlap {prompt:.4f}: {loss / prompt - 1:+.2%}",
                flush=True,
            )


if __name__ == "__main__":
    tyro.cli(main)
