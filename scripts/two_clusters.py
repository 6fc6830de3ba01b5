"""Two clusters of two hosts on shaped links, of which the second is killed and started again.

unshare --net python -m scripts.two_clusters [--kbit 1000] [--step-seconds 0.5]

It needs root, iproute2 and SeaweedFS's `weed`. It runs the commands that `swarm init --clusters 2`
prints. A host waits in each step, as it would for its accelerator.
"""

import contextlib
import os
import re
import shlex
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import tyro

from scripts.benchmarking import links
from scripts.benchmarking.seaweed import Seaweed
from scripts.swarm_slow_link import training_share
from sparseloco_jax.training.storage.folder import read_metrics

_QUIET = "--log.eval-every 0 --log.sample-tokens 0 --checkpoint.every 1000000 --overlap"


def _kill(cluster: subprocess.Popen) -> None:
    with contextlib.suppress(ProcessLookupError):
        os.killpg(cluster.pid, signal.SIGKILL)
    cluster.wait()


def _start(join: str, out: Path, link: int, kbit: int, pace: float) -> subprocess.Popen:
    host = (
        f"{shlex.quote(sys.executable)} -m scripts.benchmarking.paced_peer {pace} {join} {_QUIET} "
        f"--out {out.name} --mesh.cpu-devices 1 --cluster.coordinator 127.0.0.1:7000 "
        "--cluster.processes 2 --cluster.process-id"
    )
    command = ["sh", "-c", f"ip link set lo up; {host} 1 & {host} 0 && wait $!"]
    with out.with_suffix(".log").open("a") as log:
        how = {"stdout": log, "stderr": log, "cwd": out.parent, "start_new_session": True}
        return links.behind(link, kbit, kbit, command, **how)


def main(
    kbit: int = 1000, step_seconds: float = 0.5, rounds: int = 30, sync_every: int = 15
) -> None:
    """Trains the quickstart's Llama. The second cluster is down for a fifth of the rounds."""
    links.start_network()
    with contextlib.ExitStack() as stack:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        os.environ.update(stack.enter_context(Seaweed(scratch, links.SERVER)).environment)
        os.environ["PYTHONPATH"] = str(Path(__file__).parents[1])
        init = f"swarm init s3://swarm/run --clusters 2 --key 1.pem --sync-every {sync_every}"
        init += f" --steps {rounds * sync_every}"
        command = [sys.executable, "-m", "sparseloco_jax", *init.split()]
        printed = subprocess.check_output(command, cwd=scratch, text=True)
        joins, outs = re.findall("sparseloco (swarm join .*)", printed), [scratch / n for n in "ab"]

        def start(number: int, link: int) -> subprocess.Popen:
            cluster = _start(joins[number], outs[number], link, kbit, step_seconds)
            stack.callback(_kill, cluster)
            return cluster

        def wait(until: Callable[[], bool], *clusters: subprocess.Popen) -> None:
            while not until():
                logs = "".join(out.with_suffix(".log").read_text() for out in outs)
                assert not any(cluster.poll() for cluster in clusters), logs
                time.sleep(0.2)

        def reached(number: int) -> int:
            return max((record["round"] for record in read_metrics(outs[number])), default=0)

        first, second = start(0, 1), start(1, 2)
        wait(lambda: reached(1) >= rounds // 4, first, second)
        _kill(second)
        killed = reached(1)
        wait(lambda: reached(0) >= killed + rounds // 5, first)
        second, restarted = start(1, 3), time.monotonic()
        wait(lambda: first.poll() == second.poll() == 0, first, second)
        ours, theirs = map(read_metrics, outs)

    back = next(record for record in theirs if record["round"] > killed + 1)
    print(f"Contributors to each round: {' '.join(str(r['contributors']) for r in ours)}")
    print(f"The first cluster trained {training_share([ours]):.1%} of the time.")
    print(f"Its longest pause was {max(r['sync_seconds'] for r in ours[1:]):.1f} s.")
    print(f"The second ended a round {back['clock'] - restarted:.0f} s after its restart.")
    assert ours[-1]["checksum"] == theirs[-1]["checksum"], "The clusters ended on other weights."
    print(f"Both ended on one checksum, at a validation loss of {ours[-1]['val_loss']:.3f}.")


if __name__ == "__main__":
    tyro.cli(main)
