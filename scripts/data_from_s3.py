"""Trains on prepared shards in a real S3 server, against the same shards on the disk.

python -m scripts.data_from_s3 [--cache-gb 0.1] [--outage 60] [--pairs 15]

It measures the speed with a warm cache, reads a corpus ten times the size of the cache, and kills
the server in mid-run. It needs SeaweedFS's `weed`.
"""

import contextlib
import os
import statistics
import tempfile
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np
import tyro

from scripts.benchmarking.seaweed import Seaweed
from sparseloco_jax import buckets, data, settings
from sparseloco_jax.data.remote.cache import cache_folder
from sparseloco_jax.data.sequences import Stream
from sparseloco_jax.training.batches import Batches
from sparseloco_jax.training.engine import Engine
from sparseloco_jax.training.mesh import build_mesh, set_up_cpu_devices
from sparseloco_jax.training.origin import resolved
from sparseloco_jax.training.presets import load_config

URL = "s3://swarm/shards"


def upload_corpus(scratch: Path, size: int) -> Path:
    text, shards, random = scratch / "letters.txt", scratch / "shards", np.random.default_rng(0)
    with open(text, "wb") as file:
        for _ in range(0, size, 10**7):
            file.write(random.integers(97, 123, 10**7, np.uint8).data)
    data.prepare([text], shards)
    text.unlink()
    store = buckets.open_bucket(URL, "data")
    for path in shards.glob("[!.]*"):
        store.put(path.name, path)
    return shards


def rounds(engine: Engine, path: object, cache_gb: float) -> Iterator[Any]:
    """The anchor after each round. As in the trainer, data is read while the devices work."""
    config = settings.updated(engine.config, {"data": {"path": str(path), "cache_gb": cache_gb}})
    batches, steps = Batches(data.open_corpus(config.data), config, engine.mesh), config.sync_every
    state, batch, start = engine.random_state(0), batches.read(0, steps), 0
    while True:
        state, _ = engine.round(state, batch, steps)
        batch = batches.read(start := start + steps * config.data.batch_size, steps)
        yield jax.device_get(state.anchor)


def speed(engine: Engine, shards: Path, pairs: int) -> None:
    here, there = rounds(engine, shards, 20), rounds(engine, URL, 20)
    for _ in range(10):  # By now, nearly every block that is being read from has been fetched.
        next(here), next(there)

    def seconds(run: Iterator[Any]) -> np.ndarray:
        start = np.array([time.perf_counter(), time.process_time()])
        next(run), next(run)
        return [time.perf_counter(), time.process_time()] - start

    ratios = np.array([seconds(here) / seconds(there) for _ in range(pairs)])
    for name, column in zip(("by the clock", "per CPU second"), ratios.T, strict=True):
        spread = f"{column.min():.0%} to {column.max():.0%}"
        print(f"Warm speed, of the disk's, {name}: {statistics.median(column):.1%} ({spread})")


def cache_bytes() -> int:
    total = 0
    for path in (cache_folder() / "fetched").glob("*.fetched"):
        with contextlib.suppress(FileNotFoundError):
            total += path.stat().st_size
    return total


def bound(shards: Path, cache_gb: float) -> None:
    def stream(path: object) -> tuple[Stream, int]:
        config = data.DataConfig((str(path),), sequence_length=2**15, cache_gb=cache_gb)
        corpus = data.open_corpus(config)
        return Stream(corpus, config, seed=0, replica=0, replicas=1), len(corpus.train)

    (here, tokens), (there, _), largest = stream(shards), stream(URL), 0
    for row in range(tokens // 2**15):
        if not np.array_equal(here[row], there[row]):
            raise SystemExit(f"Row {row} differs from the disk's.")
        largest = max(largest, cache_bytes() if row % 50 == 0 else 0)
    print(
        f"Read {tokens / 1e9:.2f} GB through a cache of {cache_gb} GB: at most {largest / 1e9:.4f}"
    )
    if largest > cache_gb * 1e9:
        raise SystemExit("The cache passed its bound.")


def survival(engine: Engine, shards: Path, server: Seaweed, outage: float) -> None:
    # So small a cache that every round needs the server.
    here, there = rounds(engine, shards, 0.01), rounds(engine, URL, 0.01)
    next(here), next(there)
    server.stop()
    (restart := threading.Timer(outage, server.start)).start()
    start = time.monotonic()
    anchors = [[next(run) for _ in range(3)][-1] for run in (there, here)]
    waited = time.monotonic() - start
    restart.join()
    if waited < outage or not jax.tree.all(jax.tree.map(np.array_equal, *anchors)):
        raise SystemExit("The run did not need the server, or the outage changed its weights.")
    print(f"Down for over {outage:g} s: the run went on, to the same bits as from the disk.")


def main(cache_gb: float = 0.1, outage: float = 60, pairs: int = 15) -> None:
    with tempfile.TemporaryDirectory() as name, Seaweed(scratch := Path(name)) as server:
        config = resolved(settings.updated(load_config("quickstart"), {"out": f"{name}/run"}))
        set_up_cpu_devices(config)
        os.environ.update(server.environment)
        shards = upload_corpus(scratch, round(10.3 * cache_gb * 1e9))
        engine = Engine(config, build_mesh(config))
        os.environ["SPARSELOCO_CACHE"] = f"{name}/warm"
        speed(engine, shards, pairs)
        os.environ["SPARSELOCO_CACHE"] = f"{name}/bounded"
        bound(shards, cache_gb)
        os.environ["SPARSELOCO_CACHE"] = f"{name}/tiny"
        survival(engine, shards, server, outage)


if __name__ == "__main__":
    tyro.cli(main)
