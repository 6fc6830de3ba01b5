"""Kills a real S3 server in mid-run, and starts it again a minute later.

python -m scripts.swarm_outage [--seconds 60]

Three peers must end on the checksums of a run without the outage. It needs SeaweedFS's `weed`.
"""

import os
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import tyro

from scripts.benchmarking.seaweed import Seaweed
from sparseloco_jax import swarm

START = {"w": np.zeros((64, 128), np.float32)}


def run(folder: Path, server: Seaweed, seconds: float) -> list[str]:
    url, keys = f"s3://swarm/{folder.name}", [folder / f"{n}.pem" for n in range(3)]
    swarm.create(url, START, key=keys[0], rounds=12, settings=swarm.Settings(quorum=3))
    for key in keys:
        swarm.admit(url, swarm.keygen(key), key=keys[0], seals=True)

    def train(key: Path) -> list[str]:
        with swarm.Exchange(url, START, directory=key.with_suffix(""), key=key) as peer:
            params, checksums = peer.join()[0], []
            while not peer.finished:
                noise = np.random.default_rng([peer.slot, peer.round]).normal(size=(64, 128))
                peer.send(params := {"w": params["w"] - np.float32(noise)}, tokens=1)
                if seconds and (peer.slot, peer.round) == (0, 5):  # Its upload is under way.
                    server.stop()
                    time.sleep(seconds)
                    server.start()
                params = peer.receive(params)
                checksums.append(peer.checksum)
            return checksums

    with ThreadPoolExecutor(len(keys)) as pool:
        first, *others = pool.map(train, keys)
    if others != [first] * len(others):
        raise SystemExit("The peers disagree.")
    return first


def main(seconds: float = 60) -> None:
    with tempfile.TemporaryDirectory() as scratch, Seaweed(Path(scratch)) as server:
        os.environ.update(server.environment)
        unbroken = run(Path(scratch, "unbroken"), server, 0)
        if run(Path(scratch, "outage"), server, seconds) != unbroken:
            raise SystemExit("The outage changed the result.")
    print(f"Down for over {seconds:g} s: all {len(unbroken)} checksums are the unbroken run's.")


if __name__ == "__main__":
    tyro.cli(main)
