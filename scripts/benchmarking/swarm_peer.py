"""One host of a peer whose training is noise. It takes orders on stdin, and answers in JSON."""

import collections
import functools
import json
import re
import sys
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from sparseloco_jax import swarm
from sparseloco_jax.swarm.store.bucket import Bucket
from sparseloco_jax.swarm.store.parts import Parts
from sparseloco_jax.swarm.worker import Saver

Shapes = list[tuple[int, int]]
CONFIG = {"k": 64}
STAGES = {
    "load snapshot": (Parts, "load"),
    "pack": (Saver, "encode"),
    "save": (Saver, "prepare"),
    "upload": (Parts, "upload"),
    "download and check": (Parts, "check"),
    "download and check the average": (Parts, "check_thinned"),
    "thin": (Parts, "thin"),
    "norm": (Parts, "squares"),
    "average": (Parts, "apply"),
    "hash": (Parts, "hashes"),
    "snapshot": (Parts, "publish"),
}


def shapes_of(millions: int) -> Shapes:
    """Matrices of 16M weights, or of 1M for a small model."""
    rows = 2048 if millions > 32 else 512
    count = max(round(millions * 1e6 / (4 * rows**2)), 2)
    return [(4 * rows, rows) if n % 2 else (rows, 4 * rows) for n in range(count)]


def model(shapes: Shapes) -> list[jax.ShapeDtypeStruct]:
    return [jax.ShapeDtypeStruct(tuple(shape), np.float32) for shape in shapes]


@functools.partial(jax.jit, donate_argnums=0)
def nudged(x: jax.Array, seed: jax.Array) -> jax.Array:
    """By bell-shaped noise that is cheap, and the same under any sharding."""
    rows, columns = (jax.lax.broadcasted_iota(jnp.uint32, x.shape, axis) for axis in (0, 1))
    bits = rows * x.shape[1] + columns + seed * np.uint32(0x9E3779B9)
    for factor in 0x85EBCA6B, 0xC2B2AE35:
        bits = (bits ^ bits >> 15) * np.uint32(factor)
    return x + (((bits >> 16) + (bits & 0xFFFF)).astype(jnp.float32) - 65535) * 2**-26


def trained(params: list[jax.Array], round: int) -> list[jax.Array]:
    seeds = (np.uint32(1000 * round + n) for n in range(len(params)))
    return jax.block_until_ready(list(map(nudged, params, seeds)))


class Meter:
    """Counts what the peer does between two readings."""

    def __init__(self) -> None:
        self._counts: dict[str, float] = collections.defaultdict(float)
        self._lock, self._cpu = threading.Lock(), time.process_time()
        for name, (owner, method) in STAGES.items():
            self._watch(owner, method, lambda seconds, _, name=name: {name: seconds})
        self._watch(Bucket, "get", lambda _, data: {"requests": 1, "bytes": len(data or b"")})
        for method in "create", "keys", "delete":
            self._watch(Bucket, method, lambda *_: {"requests": 1})

    def _watch(self, owner: type, method: str, count: Callable[..., dict[str, float]]) -> None:
        @functools.wraps(real := getattr(owner, method))
        def watched(*arguments: Any) -> Any:
            start, result = time.perf_counter(), real(*arguments)
            with self._lock:
                for name, more in count(time.perf_counter() - start, result).items():
                    self._counts[name] += more
            return result

        setattr(owner, method, watched)

    def read(self) -> dict[str, float]:
        with self._lock:
            counts, self._counts = self._counts, collections.defaultdict(float)
        before, self._cpu = self._cpu, time.process_time()
        return counts | {"cpu": self._cpu - before}


def _peak() -> int:
    """Not `ru_maxrss`, which starts from the parent's."""
    return 1024 * int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0])


def serve(url: str, folder: str, shapes: Shapes, host: int, hosts: int, port: int) -> None:
    sharding = None
    if hosts > 1:
        address = f"127.0.0.1:{port}"
        jax.config.update("jax_cpu_collectives_implementation", "gloo")
        options = {"cluster_detection_method": "deactivate", "coordinator_bind_address": address}
        jax.distributed.initialize(address, hosts, host, **options)
        sharding = jax.NamedSharding(jax.sharding.Mesh(jax.devices(), "fsdp"), jax.P("fsdp"))
    like = [x.update(sharding=sharding) for x in model(shapes)]
    jnp.zeros(1).block_until_ready()
    meter, idle, key, params = Meter(), _peak(), Path(folder, "key.pem"), []
    for line in sys.stdin:
        order, *arguments = json.loads(line)
        start, facts = time.perf_counter(), {}
        if order == "create":
            first = trained([jnp.zeros(x.shape, device=sharding) for x in like], 999)
            rules, stride = arguments
            settings = swarm.Settings(**rules)
            swarm.create(url, first, key=key, config=CONFIG, settings=settings, stride=stride)
        elif order == "join":
            places = {"directory": Path(folder, "peer"), "key": key} | dict(arguments)
            exchange = swarm.Exchange(url, like, **places)
            params, _ = exchange.join()
        else:
            before = time.process_time()
            params = trained(params, exchange.slots * exchange.round + exchange.slot)
            facts["training_cpu"], start = time.process_time() - before, time.perf_counter()
            exchange.send(params, 1)
            facts["compress"] = time.perf_counter() - start
            params = exchange.receive(params)
            facts["contributors"] = exchange.outcome.contributors
            facts["received"] = exchange.metrics()["bytes_received"]
        jax.block_until_ready(params)
        facts |= meter.read() | {"seconds": time.perf_counter() - start, "memory": _peak() - idle}
        print("=" + json.dumps(facts | {"checksum": params and exchange.checksum}), flush=True)


if __name__ == "__main__":
    serve(*json.loads(sys.argv[1]))
