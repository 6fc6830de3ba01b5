"""Kills a real S3 server in mid-run, and starts it again a minute later.

python -m scripts.swarm_outage [--seconds 60]

Three peers must end on the checksums of a run without the outage. It needs SeaweedFS's `weed`.
"""

import os
import tempfile
import time
from pathlib import Path

import tyro

from sparseloco_jax.swarm.state import strips
from tests.swarm import processes
from tests.swarm.seaweed import Seaweed


def run(folder: Path, server: Seaweed, seconds: float) -> list[str]:
    folder.mkdir()
    with processes.Swarm(f"s3://swarm/{folder.name}", folder) as swarm:
        swarm.create("abc", rounds=12, quorum=3)
        pause = {("before create", "rounds/5/payloads"): "mark uploading;await killed"}
        peers = [swarm.start("a", pause), swarm.start("b"), swarm.start("c")]
        swarm.await_mark("uploading")
        if seconds:
            server.stop()
        (folder / "killed").touch()
        if seconds:
            time.sleep(seconds)
            server.start()
        return swarm.checksums(*peers)


def main(seconds: float = 60) -> None:
    strips.PART_VALUES = processes.PART_VALUES
    with tempfile.TemporaryDirectory() as scratch, Seaweed(Path(scratch)) as server:
        os.environ.update(server.environment)
        unbroken = run(Path(scratch, "unbroken"), server, 0)
        if run(Path(scratch, "outage"), server, seconds) != unbroken:
            raise SystemExit("The outage changed the result.")
    print(f"Down for over {seconds:g} s: all {len(unbroken)} checksums are the unbroken run's.")


if __name__ == "__main__":
    tyro.cli(main)
