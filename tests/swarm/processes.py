"""Peers with a tiny model in real processes, with faults at chosen requests."""

import contextlib
import dataclasses
import json
import multiprocessing
import os
import signal
import socket
import sys
import time
import zlib
from pathlib import Path
from unittest import mock

import jax
import numpy as np
import obstore
import optax

import sparseloco_jax as sl
from sparseloco_jax import swarm, wire
from sparseloco_jax.errors import UserError
from sparseloco_jax.swarm.anchor import cells, weights
from sparseloco_jax.swarm.anchor.cells import Spread
from sparseloco_jax.swarm.opening import open_store
from sparseloco_jax.swarm.protocol import records
from sparseloco_jax.swarm.protocol.actions import Create, Get, Keys
from sparseloco_jax.swarm.store.bucket import Bucket
from sparseloco_jax.swarm.store.store import Store

PATIENCE = 400
START = {"a": np.zeros((64, 128), np.float32), "b": np.ones((64, 128), np.float32)}
SMALL = 2**12
"""Small enough to cut each leaf into two cells."""

# Children are forked from a process that has done the imports, which saves seconds on each.
CONTEXT = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload([__name__, "sparseloco_jax.cli.swarm", "matplotlib.figure"])


def wait_until(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.02)


def start(function, *arguments):
    process = CONTEXT.Process(target=_child, args=(dict(os.environ), function, arguments))
    process.start()
    return process


def _child(environment, function, arguments):
    os.environ.clear()
    os.environ.update(environment)
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    jax.config.update("jax_disable_most_optimizations", True)
    function(*arguments)
    # A forked child runs no exit handlers, and a host that outlives the coordinator is aborted.
    jax.distributed.shutdown()


def inner_steps(params, momentum, slot, round):
    """Stands in for training. It depends on the weights, the inner state and the data position."""
    rng = np.random.default_rng([slot, round])
    momentum = {n: m / 2 + rng.normal(size=m.shape).astype("f4") for n, m in momentum.items()}
    return {n: 0.9 * params[n] - momentum[n] / 8 for n in params}, momentum


@dataclasses.dataclass
class Tiny:
    """What one process does."""

    url: str
    folder: Path
    name: str
    key: str
    faults: dict = dataclasses.field(default_factory=dict)
    """From (moment, part of a key) to an action, done once. A moment is "train" (with "round N"),
    or "before" or "after" and then "create", "get" or "delete"."""
    clock_offset: float = 0
    k: int = 128
    noise: int = 0
    """Makes two processes with one slot differ, as two kinds of hardware would."""
    spoil: object = None
    """Is given the exchange at the start of each round."""
    hosts: tuple | None = None
    """The coordinator's port, and this host's number of two."""

    def _at(self, moment, key):
        for when in [w for w in list(self.faults) if w[0] == moment and w[1] in key]:
            for action in self.faults.pop(when, "").split(";"):
                verb, _, name = action.partition(" ")
                if verb == "mark":
                    (self.folder / name).touch()
                elif verb == "await":
                    wait_until((self.folder / name).exists)
                elif verb.startswith("SIG"):
                    os.kill(os.getpid(), getattr(signal, verb))
                elif verb == "garble":
                    return True
        return False

    def _instrument(self):
        refusing = socket.socket()
        refusing.bind(("127.0.0.1", 0))
        unreachable = obstore.store.S3Store(
            "swarm",
            endpoint=f"http://127.0.0.1:{refusing.getsockname()[1]}",
            access_key_id="none",
            secret_access_key="none",
            client_options={"allow_http": True},
            retry_config={"max_retries": 0},
        )

        def wrap(operation, request):
            def wrapped(bucket, key, *arguments, _held=refusing):
                self._at(f"before {operation}", key)
                if (self.folder / "down").exists():
                    (self.folder / f"{self.name} met the outage").touch()
                    bucket._request(lambda: unreachable.get(key))
                result = request(bucket, key, *arguments)
                return result[:-1] + b"?" if self._at(f"after {operation}", key) else result

            setattr(Bucket, operation, wrapped)

        for operation in "create", "get", "keys", "delete":
            wrap(operation, getattr(Bucket, operation))
        for name in "time", "monotonic":
            setattr(time, name, lambda real=getattr(time, name): real() + self.clock_offset)  # noqa: B008
        cells.SMALL = SMALL

    def _sharded(self):
        port, host = self.hosts
        jax.config.update("jax_num_cpu_devices", 2)
        jax.config.update("jax_cpu_collectives_implementation", "gloo")
        jax.distributed.initialize(
            f"127.0.0.1:{port}",
            2,
            host,
            cluster_detection_method="deactivate",
            coordinator_bind_address=f"127.0.0.1:{port}",
        )
        mesh = jax.sharding.Mesh(np.array(jax.devices()), ("fsdp",))
        sharding = jax.NamedSharding(mesh, jax.P(None, "fsdp"))
        return {
            n: jax.make_array_from_callback(x.shape, sharding, x.__getitem__)
            for n, x in START.items()
        }

    def __call__(self):
        self._instrument()
        try:
            self._train(self._sharded() if self.hosts else START)
        except UserError as error:
            (self.folder / f"{self.name}.error").write_text(str(error))
            sys.exit(2)

    def _train(self, like):
        compressor = sl.error_feedback(optax.chain(sl.chunked_top_k(self.k), sl.quantize()))
        places = {"directory": self.folder / self.name, "key": self.folder / f"{self.key}.pem"}
        with swarm.Exchange(self.url, like, compressor=compressor, **places) as exchange:
            params, momentum = exchange.join(jax.tree.map(lambda x: 0 * x, like))
            while True:
                with (self.folder / f"{self.name}.log").open("a") as log:
                    print(json.dumps([exchange.round, exchange.checksum]), file=log)
                if exchange.finished:
                    return
                self._at("train", f"round {exchange.round}.")
                if self.spoil:
                    self.spoil(exchange)
                params, momentum = inner_steps(params, momentum, exchange.slot, exchange.round)
                params = {n: p + self.noise for n, p in params.items()}
                exchange.send(params, 100, keep=momentum)
                params = exchange.receive(params)


def lend_cells(port, host):
    """On one of two hosts. It fails if cells are copied on their way to the weights' layout."""
    x = Tiny("", Path(), "", "", hosts=(port, host))._sharded()["a"]
    spread = Spread.of(x)
    lent = weights.moved(spread.joined(spread.shards(x), x.shape, cells.Cut(1, 4)), x)
    assert lent.sharding == x.sharding
    for ours, theirs in zip(lent.addressable_shards, x.addressable_shards, strict=True):
        assert ours.data.unsafe_buffer_pointer() == theirs.data.unsafe_buffer_pointer()


class Swarm(contextlib.AbstractContextManager):
    """A swarm of `Tiny` peers. Those that still run at the end are killed."""

    def __init__(self, url, folder):
        self.url, self.folder, self._processes = url, folder, []

    def create(self, names, rounds, sealers=None, sharded=True, keep=None, config=None, **settings):
        founder = self.folder / f"{names[0]}.pem"
        settings = swarm.Settings(
            **{"grace": 0.3, "snapshot_every": 2, "milestone_every": 0} | settings
        )
        with mock.patch.object(cells, "SMALL", SMALL):
            terms = {"rounds": rounds, "settings": settings, "sharded": sharded, "keep": keep}
            swarm.create(self.url, START, key=founder, config=config, **terms)
        for name in names:
            public = swarm.keygen(self.folder / f"{name}.pem")
            swarm.admit(self.url, public, key=founder, name=name, seals=name in (sealers or names))
        self.rounds, self.store = rounds, Store(Bucket(self.url))
        return self

    def start(self, name, faults=None, *, key=None, **options):
        peer = Tiny(self.url, self.folder, name, key or name, faults or {}, **options)
        return self.run(peer)

    def run(self, function, *arguments):
        self._processes.append(start(function, *arguments))
        return self._processes[-1]

    def await_mark(self, name):
        wait_until((self.folder / name).exists)

    def checksums(self, *processes):
        """Waits for these to finish; every process that ever ran must agree in every round."""
        assert [ended(process) for process in processes] == [0] * len(processes)
        seen = {}
        for log in self.folder.glob("*.log"):
            for round, checksum in map(json.loads, log.read_text().splitlines()):
                assert seen.setdefault(round, checksum) == checksum, (log.name, round)
        assert sorted(seen) == list(range(self.rounds + 1))
        assert len(set(seen.values())) == len(seen)
        return [seen[round] for round in sorted(seen)]

    def manifest(self, round, attempt=0):
        data = self.store.get(records.manifest_key(round, attempt), records.LARGEST)
        return records.open_signed(data, records.Manifest)[0]

    def outcome(self, round):
        """The names that counted, and the reasons for leaving out the others."""
        name, manifest = open_store(self.url).log.members.name, self.manifest(round)
        used = "".join(sorted(name(c.offer.peer) for c in manifest.contributions if c.weight))
        return used, {(e.peer and name(e.peer), e.reason) for e in manifest.exclusions}

    def __exit__(self, *_):
        for process in self._processes:
            process.kill()
            process.join()


def ended(process):
    process.join(PATIENCE)
    return process.exitcode


def cheat(exchange):
    """Spoils this peer's payload in another way in each round."""
    saver, current, round = exchange._saver, exchange._worker.round, exchange.round
    anchor, key = saver.anchor, current._signer
    dumps, upload = type(anchor).dumps, type(current)._upload

    def with_levels(change):
        def spoilt(cells):
            return dumps(anchor, jax.tree.map(lambda x: change(x) if x.dtype == "u2" else x, cells))

        return spoilt

    def newer(cells):
        body = b"SLW\x02" + wire.dumps([np.zeros(1, "f4")])[4:-4]
        return [
            part and body + zlib.crc32(body).to_bytes(4, "little") for part in dumps(anchor, cells)
        ]

    def forge(pending):
        real, key.sign = key.sign, type(key)().sign
        yield from upload(current, pending)
        key.sign = real

    def replay(pending):
        [old] = [name for name in (yield Keys("rounds/0/payloads")) if key.public in name]
        yield Create(old.replace("rounds/0", f"rounds/{round}"), (yield Get(old)))

    anchor.dumps = {
        0: lambda cells: [part[:-9] for part in dumps(anchor, cells)],
        1: with_levels(lambda x: x | 0xFF8),
        2: newer,
        5: with_levels(lambda x: x + np.uint16(10 * 16)),  # Times 2**10.
    }.get(round, lambda cells: dumps(anchor, cells))
    saver.check, exchange._programs.refund = lambda parts: None, lambda _, state, *__: state
    exchange._weights.decoded = lambda *_: None
    current._upload = {3: forge, 4: replay}.get(round, lambda pending: upload(current, pending))
