"""A swarm of strangers on an S3 server that enforces who may write where.

python -m scripts.swarm_strangers hostile [--seed 0]     four bad outboxes among twelve
python -m scripts.swarm_strangers riders [--seeds 0 1]   five ways to ride free
python -m scripts.swarm_strangers sealer [--peers 200]   a sealer's time and requests

Each peer is an `Exchange` in this process, and trains a byte Llama of 43K weights. A contributor
reads the store at its public address, and has keys for its own bucket alone.
"""

import collections
import contextlib
import copy
import functools
import http.server
import os
import statistics
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, ClassVar

import jax
import numpy as np
import optax
import rich.progress
import tyro

import sparseloco_jax as sl
from scripts.benchmarking.open_swarm import OpenSeaweed
from scripts.swarm_bad_peers import Training
from sparseloco_jax import swarm
from sparseloco_jax.settings import updated
from sparseloco_jax.swarm.anchor.anchor import Anchor, method_of
from sparseloco_jax.swarm.anchor.cells import Spread
from sparseloco_jax.swarm.founder import admit_all
from sparseloco_jax.swarm.opening import open_store
from sparseloco_jax.swarm.protocol import evidence, outboxes, ratings, records, tickets
from sparseloco_jax.swarm.protocol.keys import Key
from sparseloco_jax.swarm.store import public
from sparseloco_jax.swarm.store.bucket import Bucket
from sparseloco_jax.swarm.trainer.transport import SCORE_BATCHES
from sparseloco_jax.training.presets import load_config

HONEST = [f"honest-{n}" for n in range(8)]
HOSTILE = [f"hostile-{n}" for n in range(4)]
HARMS = "deletes", "swaps", "floods", "stalls", "equivocates"
RIDERS = "noise", "average", "copy", "blend", "tenth"
STEPS = 10
_PROGRAMS: dict[int, Any] = {}


class Run:
    """One swarm, whose peers take their turns in this thread."""

    def __init__(self, training: Training, server: OpenSeaweed, name: str, **rules: Any) -> None:
        self.training, self.server, self.name = training, server, name
        self.url, self.folder, self.peers = f"s3://swarm/{name}", server.folder / name, {}
        self.founder, self.rounds = self.folder / "founder.pem", training.config.steps // STEPS
        settings = swarm.Settings(private_outboxes=True, **rules)
        swarm.create(
            self.url, training.first, key=self.founder, settings=settings, rounds=self.rounds
        )
        self.store = open_store(self.url)

    def add(self, name: str, ride: Any = None, address: str | None = None) -> "Peer":
        """With a bucket of its name, a contributor; or else a sealer."""
        key, place, options = swarm.keygen(self.folder / f"{name}.pem"), self.url, {}
        if name in self.server.strangers:
            address = f"{address or self.server.endpoint}/{name}/{self.name}"
            place = f"{self.server.endpoint}/swarm/{self.name}"
            options = {"outbox": f"s3://{name}/{self.name}", "outbox_public": address}
            os.environ.update(self.server.keys_of(name))
        swarm.admit(self.url, key, key=self.founder, name=name, seals=not options, outbox=address)
        self.peers[name] = Peer(self, name, place, ride, options)
        self.peers[name].key = key
        return self.peers[name]

    def play(self) -> float:
        """Gives the final loss, if all peers agreed on every round."""
        for _ in rich.progress.track(range(self.rounds), self.name, transient=True):
            for stage in Peer.train, Peer.send, Peer.receive:
                for peer in self.peers.values():  # Sealers first: they score while they wait.
                    stage(peer)
            states = collections.defaultdict(set)
            for peer in self.peers.values():
                states[peer.exchange.round].add(peer.exchange.checksum)
            assert all(len(checksums) == 1 for checksums in states.values()), states
        assert len(states) == 1, states
        anchor = self.peers["founder"].exchange.anchor
        for peer in self.peers.values():
            peer.exchange.close()
        return self.training.held_out_loss(anchor, seed=self.rounds, batches=256)

    def fates(self) -> dict[str, collections.Counter[str]]:
        store, found = open_store(self.url), collections.defaultdict(collections.Counter)
        for round in range(self.rounds):
            [manifest] = store.run(evidence.attempts(store.log, round)).manifests
            for c in manifest.contributions:
                found[store.log.members.name(c.offer.peer)]["counted"] += c.weight > 0
            for e in (e for e in manifest.exclusions if e.peer):
                kind = e.reason if e.reason.startswith("outbox") else e.reason.partition(":")[0]
                found[store.log.members.name(e.peer)][kind] += 1
        return found


class Peer:
    """One that rides on others has no error buffer, which would give its lies back to it."""

    key: str

    def __init__(self, run: Run, name: str, store: str, ride: Any, options: Any) -> None:
        self.run, self._ride, training = run, ride, run.training
        chains = {"compressor": training.method.sender, "step_ahead": training.method.step_ahead}
        if ride not in (None, _tenth):
            chains = {"compressor": optax.chain(sl.chunked_top_k(), sl.quantize())}
        self.exchange = swarm.Exchange(
            store,
            training.first,
            directory=run.folder / name,
            key=run.folder / f"{name}.pem",
            loss=lambda params: training.held_out_loss(params, self.exchange.round, SCORE_BATCHES),
            part_loss=self._part_loss,
            **chains,
            **options,
        )
        # Tracing them anew for each peer would be most of this script's time.
        self.exchange._compiled = _PROGRAMS.setdefault(len(chains), self.exchange._compiled)
        self.start, self.inner = self.exchange.join()[0], training.method.inner.init(training.first)
        self.average, self.random = optax.tree.zeros_like(self.start), np.random.default_rng(0)

    def batches(self, part: int) -> np.ndarray:
        training = self.run.training
        random = np.random.default_rng([training.config.seed, part])
        return training.draw(training.text, random, STEPS)

    def _part_loss(self, params: Any, part: int) -> float:
        order = np.random.default_rng([self.exchange.round, part]).permutation(STEPS)
        batches = self.batches(part)[order[:SCORE_BATCHES]]
        return float(np.mean([self.run.training.loss(params, batch) for batch in batches]))

    def train(self) -> None:
        self.before, self.state = self.inner, jax.tree.map(np.array, self.exchange.state)
        batches = self.batches(self.exchange.part)
        self.weights, self.inner = self.run.training.steps(self.start, self.inner, batches)

    def payload(self) -> Any:
        """As anyone can read it, once it is in the store."""
        store, folder = self.run.store, f"rounds/{self.exchange.round}/payloads"
        while not any(self.key in key for key in store.keys(folder)):
            time.sleep(0.1)
        return self.run.training.compress(self.start, self.weights, self.state)[0]

    def send(self) -> None:
        if not self.exchange.finished:
            self.anchor = jax.tree.map(np.array, self.exchange.anchor)
            self.sent = optax.tree.sub(self.start, self._ride(self)) if self._ride else self.weights
            self.exchange.send(self.sent, tokens=1, overlap=False)

    def receive(self) -> None:
        if not self.exchange.finished:
            self.start = self.exchange.receive(self.sent)
            self.average = optax.tree.sub(self.anchor, self.exchange.anchor)


def _noise(peer: Peer) -> Any:
    honest = peer.run.peers[HONEST[0]].payload()
    signs = functools.partial(peer.random.choice, np.float32([-1, 1]))
    return jax.tree.map(lambda x: peer.random.permuted(np.array(x)) * signs(x.shape), honest)


def _blend(peer: Peer) -> Any:
    pair = (peer.run.peers[name].payload() for name in peer.random.choice(HONEST, 2, False))
    return jax.tree.map(lambda x, y: (x + y) / 2**0.5, *pair)


def _tenth(peer: Peer) -> Any:
    """One step of the ten, blown up to the norm that all of them give."""
    first = peer.batches(peer.exchange.part)[:1]
    weights, peer.inner = peer.run.training.steps(peer.start, peer.before, first)
    one, ten = (optax.tree.sub(peer.start, x) for x in (weights, peer.weights))
    return optax.tree.scale(optax.tree.norm(ten) / (optax.tree.norm(one) + 1e-12), one)


RIDES: dict[str, Callable[[Peer], Any]] = {
    "noise": _noise,
    "average": lambda peer: peer.average,
    "copy": lambda peer: peer.run.peers[peer.random.choice(HONEST)].payload(),
    "blend": _blend,
    "tenth": _tenth,
}


class Front(http.server.BaseHTTPRequestHandler):
    """Before the hostile buckets. Each does another harm in each round."""

    run: Run
    requests: ClassVar = collections.Counter[str]()

    def do_GET(self) -> None:
        _, name, key = self.path.split("/", 2)
        bucket, exchange = _bucket(name), self.run.peers["founder"].exchange
        harm = HARMS[(HOSTILE.index(name) + exchange.round) % 5] if "/parts/" in key else None
        self.requests[self.path] += 1
        if harm == "deletes":
            for found in bucket.keys(self.run.name):
                bucket.delete(found)
        if harm == "swaps":
            bucket.replace(key, os.urandom(len(bucket.get(key, 2**20) or b"")))
        data = bucket.get(key, 2**20)
        if harm == "equivocates" and data and self.requests[self.path] % 2:
            data = data[::-1]
        with contextlib.suppress(OSError):
            self.send_response(404 if data is None else 200)
            self.send_header("Content-Length", str(2**40 if harm == "floods" else len(data or b"")))
            self.end_headers()
            while harm in ("floods", "stalls"):
                self.wfile.write(bytes(2**20 if harm == "floods" else 1))
                time.sleep(harm == "stalls")
            self.wfile.write(data or b"")

    def log_message(self, *_: Any) -> None:
        pass


@functools.cache
def _bucket(name: str) -> Bucket:
    return Bucket(f"s3://{name}")


@contextlib.contextmanager
def _serving(strangers: Sequence[str]) -> Iterator[OpenSeaweed]:
    with tempfile.TemporaryDirectory() as scratch, OpenSeaweed(Path(scratch), strangers) as server:
        os.environ.update(server.environment)
        if not jax.config.jax_compilation_cache_dir:
            jax.config.update("jax_compilation_cache_dir", f"{scratch}/compiled")
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
        yield server


def _training(seed: int, rounds: int) -> Training:
    training = copy.copy(_compiled(rounds))
    training.config = updated(training.config, {"seed": seed})
    training.first = training.init(jax.random.key(seed))
    return training


@functools.cache
def _compiled(rounds: int) -> Training:
    small = {"model": {"width": 32, "layers": 2, "ffn": 96}, "data": {"sequence_length": 32}}
    length = {"steps": rounds * STEPS, "sync_every": STEPS, "inner": {"warmup_steps": 20}}
    config = updated(load_config("quickstart"), small | length | {"replicas": 8})
    return Training(updated(config, {"compress": {"decay": 0.9}, "outer": {"step_ahead": 0.4}}))


def hostile(seed: int = 0, rounds: int = 30) -> None:
    """Two sealers and eight honest contributors: alone, and with four hostile ones."""
    training, losses = _training(seed, rounds), []
    with (
        _serving([*HONEST, *HOSTILE]) as server,
        http.server.ThreadingHTTPServer(("127.0.0.1", 0), Front) as front,
    ):
        threading.Thread(target=front.serve_forever, daemon=True).start()
        for name, bad in ("alone", []), ("hostile", HOSTILE):
            Front.run = run = Run(training, server, name, quorum=9, grace=4)
            for peer in "founder", "sealer", *HONEST:
                run.add(peer)
            for peer in bad:
                run.add(peer, address=f"http://127.0.0.1:{front.server_port}")
            losses.append(run.play())
            print(f"{name}: all agree on {rounds} rounds; loss {losses[-1]:.4f}", flush=True)
            for peer, fates in sorted(run.fates().items()):
                print(f"  {peer:10} {dict(fates)}")
        front.shutdown()
    print(f"With the hostile outboxes, the loss changes by {losses[1] / losses[0] - 1:+.2%}.")


def riders(seeds: tuple[int, ...] = (0, 1, 2, 3, 4), rounds: int = 30) -> None:
    """A sealer, eight honest contributors, and five that claim a round's work for less."""
    with _serving([*HONEST, *RIDERS]) as server:
        for seed in seeds:
            run = Run(_training(seed, rounds), server, f"riders-{seed}", quorum=11, grace=60)
            for name in "founder", *HONEST, *RIDERS:
                run.add(name, RIDES.get(name))
            loss, fates = run.play(), run.fates()
            rated = swarm.ratings(run.url)
            rated = {name: rated[peer.key] for name, peer in run.peers.items()}
            for name, rating in sorted(rated.items(), key=lambda pair: -pair[1].value):
                print(f"  {name:10} {rating.value:6.1f} in {rating.scored}: {dict(fates[name])}")
            out = ratings.beyond(rated, rated, keep=1 + len(HONEST))
            print(f"Seed {seed}: loss {loss:.4f}; `choose` would revoke {sorted(out)}", flush=True)


class Crowd:
    """Outboxes in one bucket, whose payloads are noise. They keep to the protocol."""

    def __init__(self, run: Run, size: int) -> None:
        self._run, self._keys, self._bucket = run, [Key() for _ in range(size)], _bucket("crowd")
        names = dict.fromkeys(key.public for key in self._keys)
        admit_all(run.url, names, run.founder, False, f"{run.server.endpoint}/crowd")
        like, sender = run.training.first, run.training.method.sender
        anchor = Anchor.for_founding(like, method_of(sender, None), {}, Spread([None], 0), None)
        compress = jax.jit(lambda x: sender.update(x, sender.init(x), x)[0])
        noise = functools.partial(np.random.default_rng(0).standard_normal, dtype=np.float32)

        def parts() -> Sequence[bytes]:
            delta = jax.tree.map(lambda x: 0.01 * noise(x.shape), like)
            return anchor.dumps(anchor.collect(compress(delta)))

        self._parts = [[parts() for _ in self._keys] for _ in range(run.rounds)]

    def _post(self, key: Key, name: str, data: bytes) -> None:
        folder = outboxes.folder(self._run.store.log.terms.id, key.public)
        self._bucket.replace(f"{folder}/{name}", data)

    def play(self, round: int, ends: float, over: threading.Event) -> None:
        store, offers = self._run.store, {}
        while not (present := store.keys(f"rounds/{round}/present")):
            time.sleep(0.05)
        at = records.open_signed(store.get(present[0]), records.Presence)[0]
        for key in self._keys:
            self._post(key, outboxes.PRESENT, records.sign(at, key))
        time.sleep(max(ends - time.monotonic(), 0))
        for key, parts in zip(self._keys, self._parts[round], strict=True):
            hashes, head = tuple(map(records.sha256, parts)), (at.run, round, at.parent, 1)
            offer = records.Offer(*head, key.public, records.root(hashes), 1, 0, 0, 0, (1,))
            header = records.Header(*offer.signed(key), hashes).data
            offers[tickets.receipt(offer)] = key, header, parts
            self._post(key, outboxes.OFFER, header)
        while not over.wait(0.2):
            for receipt in offers.keys() & store.keys(f"rounds/{round}/tickets"):
                key, header, parts = offers.pop(receipt)
                for n, part in enumerate(parts):
                    self._post(key, outboxes.part(n), part)
                self._post(key, outboxes.OFFER, header + outboxes.SENT)


def sealer(peers: tuple[int, ...] = (20, 200), rounds: int = 4, seconds: float = 20) -> None:
    """One real sealer under the default rules, whose rounds train for `seconds`."""
    counts = collections.Counter[str]()

    def counted(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
        def call(*arguments: Any) -> Any:
            started = time.monotonic()
            try:
                return function(*arguments)
            finally:
                counts.update({name: 1, f"{name} seconds": time.monotonic() - started})

        return call

    with _serving(["crowd"]) as server:
        public.read, training = counted("outbox", public.read), _training(0, rounds)
        for size in peers:
            run, rows = Run(training, server, f"sealer-{size}", slots=size), []
            crowd, peer = Crowd(run, size - 1), run.add("founder")
            exchange, backend = peer.exchange, peer.exchange._store.backend
            for name in "get", "keys", "create", "replace", "delete":
                setattr(backend, name, counted("store", getattr(backend, name)))
            for name in "_loss", "_rows_loss":
                setattr(exchange, name, counted("loss", getattr(exchange, name)))
            for round in range(rounds):
                counts.clear()
                ends, over = time.monotonic() + seconds, threading.Event()
                threading.Thread(target=crowd.play, args=(round, ends - 3, over)).start()
                peer.train()
                time.sleep(max(ends - time.monotonic(), 0))
                peer.send()
                peer.receive()
                over.set()
                more = {
                    "seconds": time.monotonic() - ends,
                    "counted": exchange.outcome.contributors,
                }
                rows.append(dict(counts) | more)
            exchange.close()
            names = "seconds", "loss", "loss seconds", "outbox", "store", "counted"
            usual = {name: statistics.median(row[name] for row in rows[1:-1]) for name in names}
            print(f"{size} peers:", ", ".join(f"{n} {x:.4g}" for n, x in usual.items()), flush=True)


if __name__ == "__main__":
    tyro.extras.subcommand_cli_from_dict({f.__name__: f for f in (hostile, riders, sealer)})
