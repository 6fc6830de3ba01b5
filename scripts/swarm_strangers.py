"""A swarm of strangers on an S3 server that enforces who may write where.

python -m scripts.swarm_strangers hostile [--seeds 0]     four bad outboxes among twelve
python -m scripts.swarm_strangers riders [--seeds 0 1]    five ways to ride free
python -m scripts.swarm_strangers sealer [--peers 200]    a sealer's time and requests

All train a byte Llama of 30K weights, and a contributor has keys for its own bucket alone. Sealers,
and two contributors of `hostile`, are whole `Exchange`s. The others are light: they train, keep an
error buffer and use their outboxes as those do, but take each round's anchor from the founder.
"""

import collections
import contextlib
import functools
import http.server
import os
import statistics
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, ClassVar

import jax
import numpy as np
import optax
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
from sparseloco_jax.swarm.protocol import dealing, evidence, outboxes, ratings, records, tickets
from sparseloco_jax.swarm.protocol.keys import Key
from sparseloco_jax.swarm.store import outbox, public
from sparseloco_jax.swarm.store.bucket import Bucket
from sparseloco_jax.swarm.trainer.transport import SCORE_BATCHES
from sparseloco_jax.training.presets import load_config

HONEST = [f"honest-{n}" for n in range(8)]
HOSTILE = [f"hostile-{n}" for n in range(4)]
HARMS = "deletes", "swaps", "floods", "stalls", "equivocates"
STEPS = 10


class Model(Training):
    """What all runs share."""

    def __init__(self, rounds: int) -> None:
        sizes = {"model": {"width": 32, "layers": 1, "ffn": 96}, "replicas": 8}
        sizes |= {"data": {"sequence_length": 32, "batch_size": 4}, "compress": {"decay": 0.9}}
        length = {"steps": rounds * STEPS, "sync_every": STEPS, "inner": {"warmup_steps": 20}}
        super().__init__(updated(load_config("quickstart"), sizes | length))
        self.rounds, self.programs, sender = rounds, None, self.method.sender
        methods, plain = method_of(sender, None), optax.chain(sl.chunked_top_k(), sl.quantize())
        self._anchor = Anchor.for_founding(self.first, methods, {}, Spread([None], 0), None)
        self.feed_back, self.decode = jax.jit(sender.update), jax.jit(sl.decode)
        self.plainly = jax.jit(lambda delta: plain.update(delta, plain.init(delta))[0])
        self.losses = jax.jit(lambda params, x: jax.vmap(self._loss, (None, 0))(params, x).mean())

    def parts(self, payloads: Any) -> Sequence[bytes]:
        return self._anchor.dumps(self._anchor.collect(payloads))


def _host(function: Callable[..., Any], *trees: Any) -> Any:
    return jax.tree.map(function, *jax.device_get(trees))


def _norm(tree: Any) -> float:
    return sum(float(np.sum(np.square(x))) for x in jax.tree.leaves(tree)) ** 0.5


class Run:
    """One swarm. Its peers take their turns in one thread."""

    def __init__(
        self, model: Model, server: OpenSeaweed, name: str, seed: int, **rules: Any
    ) -> None:
        self.model, self.server, self.name, self.seed = model, server, name, seed
        self.url, self.folder = f"s3://swarm/{name}", server.folder / name
        self.key, self.first = self.folder / "founder.pem", model.init(jax.random.key(seed))
        settings = swarm.Settings(private_outboxes=True, **rules)
        terms = {"settings": settings, "rounds": model.rounds, "stride": 0}
        swarm.create(self.url, self.first, key=self.key, **terms)
        self.store, self.whole, self.light = open_store(self.url), [], list[Light]()
        self.anchor = self.before = jax.device_get(self.first)

    def batches(self, part: int) -> np.ndarray:
        return self.model.draw(self.model.text, np.random.default_rng([self.seed, part]), STEPS)

    @property
    def at(self) -> records.Agreement:
        return self.whole[0].exchange._worker.round.agreement

    def send(self) -> None:
        self.before, self.anchor = self.anchor, _host(np.array, self.whole[0].exchange.anchor)
        for peer in self.light:
            peer.begin(self.at)
        for peer in self.whole:
            peer.send()

    def receive(self) -> None:
        waiting, founder = list(self.light), self.whole[0].exchange
        while waiting and not founder.ready():
            listed = self.store.keys(f"rounds/{founder.round}/tickets")
            waiting = [peer for peer in waiting if not peer.go_on(listed)]
            time.sleep(0.2 * bool(waiting))
        for peer in self.whole:  # Sealers first: they score while they wait.
            peer.receive()
        states = {(peer.exchange.round, peer.exchange.checksum) for peer in self.whole}
        assert len(states) == 1, states

    def play(self) -> float:
        """Gives the final loss."""
        for round in range(self.model.rounds):
            self.send()
            self.receive()
            print(f"{self.name}: round {round}", end="\r", flush=True)
        loss = self.model.held_out_loss(self.whole[0].exchange.anchor, seed=0, batches=256)
        for peer in self.whole:
            peer.exchange.close()
        return loss

    def fates(self) -> dict[str, collections.Counter[str]]:
        store, found = open_store(self.url), collections.defaultdict(collections.Counter)
        for round in range(self.model.rounds):
            [manifest] = store.run(evidence.attempts(store.log, round)).manifests
            for c in manifest.contributions:
                found[store.log.members.name(c.offer.peer)]["counted"] += c.weight > 0
            for e in (e for e in manifest.exclusions if e.peer):
                kind = e.reason if e.reason.startswith("outbox") else e.reason.partition(":")[0]
                found[store.log.members.name(e.peer)][kind] += 1
        return found


class Whole:
    """With a bucket of its name, a contributor; or else a sealer."""

    def __init__(self, run: Run, name: str) -> None:
        self._run, model, key = run, run.model, run.folder / f"{name}.pem"
        place, box, address = run.url, None, None
        if name in run.server.strangers:
            place, box = f"{run.server.endpoint}/swarm/{run.name}", f"s3://{name}/{run.name}"
            address = f"{run.server.endpoint}/{name}/{run.name}"
            os.environ.update(run.server.keys_of(name))
        swarm.admit(
            run.url, swarm.keygen(key), key=run.key, name=name, seals=not box, outbox=address
        )
        self.exchange = swarm.Exchange(
            place,
            run.first,
            directory=run.folder / name,
            key=key,
            outbox=box,
            compressor=model.method.sender,
            loss=self._loss,
            part_loss=self._loss,
        )
        # Tracing them anew for each peer would take longer than its training.
        self.exchange._compiled = model.programs = model.programs or self.exchange._compiled
        self._weights, self._inner = self.exchange.join()[0], model.method.inner.init(run.first)
        run.whole.append(self)

    def _loss(self, params: Any, part: int | None = None) -> float:
        run, model = self._run, self._run.model
        random = np.random.default_rng([run.seed, self.exchange.round, part or 0])
        batches = model.draw(model._held_out, random, STEPS) if part is None else run.batches(part)
        return float(model.losses(params, batches[random.permutation(STEPS)[:SCORE_BATCHES]]))

    def send(self) -> None:
        batches = self._run.batches(self.exchange.part)
        self._weights, self._inner = self._run.model.steps(self._weights, self._inner, batches)
        self.exchange.send(self._weights, tokens=1, overlap=False)

    def receive(self) -> None:
        self._weights = self.exchange.receive(self._weights)


class Light:
    """`ride` gives what it sends in the place of its work, or None while it waits for others'."""

    def __init__(self, run: Run, bucket: str, ride: Any = None) -> None:
        self.run, self.key, self._ride, method = run, Key(), ride, run.model.method
        os.environ.update(run.server.keys_of(bucket))
        place = (
            f"s3://{bucket}/{run.name}/{outboxes.folder(run.store.log.terms.id, self.key.public)}"
        )
        self._post = Bucket(place, **outbox._own_options(place)).replace
        self.inner, self._error = method.inner.init(run.first), method.sender.init(run.first)
        self.random = np.random.default_rng([run.seed, len(run.light)])
        run.light.append(self)

    def admit(self, name: str, host: str) -> None:
        run = self.run
        swarm.admit(
            run.url, self.key.public, key=run.key, name=name, outbox=f"{host}/{name}/{run.name}"
        )

    def begin(self, at: records.Agreement) -> None:
        log = self.run.store.log
        presence = records.Presence(log.terms.id, at.round, at.manifest, at.hash)
        self._post(outboxes.PRESENT, records.sign(presence, self.key))
        self._at, self._header, self.public = at, None, None

    def batches(self) -> np.ndarray:
        log = self.run.store.log
        if self.key.public not in log.members.table:
            self.run.store.run(log.refresh())
        rules, slot = log.rules(self._at.round), log.members.table[self.key.public].slot
        return self.run.batches(dealing.just_read(rules, self._at, slot, [1])[0][0][0])

    def train(self, batches: np.ndarray) -> Any:
        weights, self.inner = self.run.model.steps(self.run.anchor, self.inner, batches)
        return _host(np.subtract, self.run.anchor, weights)

    def compress(self, delta: Any) -> Any:
        payloads, self._error = self.run.model.feed_back(delta, self._error, self.run.anchor)
        return payloads

    def go_on(self, listed: Sequence[str]) -> bool:
        """Says whether its payload is in its outbox."""
        at, run = self._at, self.run
        if not self._header:
            self._payloads = (
                self._ride(self) if self._ride else self.compress(self.train(self.batches()))
            )
            if self._payloads is None:
                return False
            self._parts = run.model.parts(self._payloads)
            hashes, head = tuple(map(records.sha256, self._parts)), (at.round, at.hash, 1)
            facts = self.key.public, records.root(hashes), 1, sum(map(len, self._parts)), 0, 0, (1,)
            offer = records.Offer(run.store.log.terms.id, *head, *facts)
            self._header = records.Header(*offer.signed(self.key), hashes)
            self._post(outboxes.OFFER, self._header.data)
        if tickets.receipt(self._header.offer) not in listed:
            return False
        for n, part in list(enumerate(self._parts))[1:]:
            self._post(outboxes.part(n), part)
        self._post(outboxes.OFFER, self._header.data + outboxes.SENT)
        self.public = self._payloads
        return True


def _of_others(count: int, make: Callable[..., Any]) -> Callable[[Light], Any]:
    """From honest payloads of this round, once those are public."""

    def ride(peer: Light) -> Any:
        if len(ready := [x.public for x in peer.run.light[:8] if x.public is not None]) < count:
            return None
        return make(peer, *(ready[n] for n in peer.random.permutation(len(ready))[:count]))

    return ride


def _dense(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda peer, *payloads: peer.run.model.plainly(
        _host(functools.partial(function, peer.random), *map(peer.run.model.decode, payloads))
    )


def _tenth(peer: Light) -> Any:
    """One step of the ten, blown up to the norm that all of them give."""
    inner, batches = peer.inner, peer.batches()
    norm, peer.inner = _norm(peer.train(batches)), inner
    factor = np.float32(norm / (_norm(one := peer.train(batches[:1])) + 1e-12))
    return peer.compress(_host(lambda x: factor * x, one))


RIDES: dict[str, Callable[[Light], Any]] = {
    "noise": _of_others(
        1,
        _dense(lambda random, x: random.permuted(x) * random.choice(np.float32([-1, 1]), x.shape)),
    ),
    "average": lambda peer: peer.run.model.plainly(
        _host(np.subtract, peer.run.before, peer.run.anchor)
    ),
    "copy": _of_others(1, lambda _, payloads: payloads),
    "blend": _of_others(2, _dense(lambda _, x, y: (x + y) / 2**0.5)),
    "tenth": _tenth,
}


class Front(http.server.BaseHTTPRequestHandler):
    """Before the hostile buckets. Each does another harm in each round."""

    runs: ClassVar[dict[str, Run]] = {}
    requests: ClassVar = collections.Counter[str]()

    def do_GET(self) -> None:
        _, name, key = self.path.split("/", 2)
        bucket, run = _bucket(name), self.runs[key.partition("/")[0]]
        harm = HARMS[(HOSTILE.index(name) + run.at.round) % 5] if "/parts/" in key else None
        self.requests[self.path] += 1
        if harm == "deletes":
            for found in bucket.keys(run.name):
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


def _side_by_side(runs: Sequence[Run]) -> list[float]:
    """As a round is mostly spent waiting."""
    with ThreadPoolExecutor(len(runs)) as pool:
        return list(pool.map(Run.play, runs))


def hostile(seeds: tuple[int, ...] = (0,), rounds: int = 30) -> None:
    """Two sealers and eight honest contributors: alone, and with four hostile ones."""
    with (
        _serving([*HONEST, *HOSTILE]) as server,
        http.server.ThreadingHTTPServer(("127.0.0.1", 0), Front) as front,
    ):
        threading.Thread(target=front.serve_forever, daemon=True).start()
        model = Model(rounds)
        for seed in seeds:
            runs = [
                Run(model, server, f"{n}-{seed}", seed, quorum=10, grace=4)
                for n in ("alone", "hostile")
            ]
            for run in runs:
                Front.runs[run.name] = run
                for name in "founder", "sealer", *HONEST[:2]:
                    Whole(run, name)
                for name in HONEST[2:]:
                    Light(run, name).admit(name, server.endpoint)
            for name in HOSTILE:
                Light(runs[1], name).admit(name, f"http://127.0.0.1:{front.server_port}")
            for run, loss in zip(runs, losses := _side_by_side(runs), strict=True):
                print(f"{run.name}: all agree on {rounds} rounds; loss {loss:.4f}")
                for peer, fates in sorted(run.fates().items()):
                    print(f"  {peer:10} {dict(fates)}")
            print(f"The hostile outboxes change the loss by {losses[1] / losses[0] - 1:+.2%}.")
        front.shutdown()


def riders(seeds: tuple[int, ...] = (0, 1, 2, 3, 4), rounds: int = 30) -> None:
    """A sealer, eight honest contributors, and five that claim a round's work for less."""
    with _serving([*HONEST, *RIDES]) as server:
        model = Model(rounds)
        runs = [Run(model, server, f"riders-{seed}", seed, quorum=11, grace=120) for seed in seeds]
        for run in runs:
            for name in *HONEST, *RIDES:
                Light(run, name, RIDES.get(name)).admit(name, server.endpoint)
            Whole(run, "founder")
        for run, loss in zip(runs, _side_by_side(runs), strict=True):
            members, fates = swarm.members(run.url), run.fates()
            rated = {members[key].name: x for key, x in swarm.ratings(run.url).items()}
            out = ratings.beyond(rated, rated, keep=1 + len(HONEST))
            print(f"Seed {run.seed}: loss {loss:.4f}; `choose --keep 9` revokes {sorted(out)}")
            for name, rating in sorted(rated.items(), key=lambda pair: -pair[1].value):
                print(f"  {name:10} {rating.value:6.1f} in {rating.scored}: {dict(fates[name])}")


def sealer(peers: tuple[int, ...] = (20, 200), rounds: int = 4, seconds: float = 20) -> None:
    """One sealer under the default rules. The others send noise after `seconds` of "training"."""
    counts = collections.Counter[str]()

    def counted(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
        def call(*arguments: Any) -> Any:
            counts[name] += 1
            return function(*arguments)

        return call

    with _serving(["crowd"]) as server:
        public.read, model = counted("outboxes", public.read), Model(rounds)
        noise = functools.partial(np.random.default_rng(0).standard_normal, dtype=np.float32)
        made = [
            model.plainly(_host(lambda x: noise(x.shape) / 100, model.first))
            for _ in range(max(peers) * rounds)
        ]
        for size in peers:
            run, rows, unsent = Run(model, server, f"sealer-{size}", 0, slots=size), [], iter(made)
            crowd = [Light(run, "crowd", lambda _, x=unsent: next(x)) for _ in range(size - 1)]
            names = dict.fromkeys(peer.key.public for peer in crowd)
            admit_all(run.url, names, run.key, False, f"{server.endpoint}/crowd/{run.name}")
            exchange = (founder := Whole(run, "founder")).exchange
            for name in "get", "keys", "create", "replace", "delete":
                setattr(
                    backend := exchange._store.backend,
                    name,
                    counted("store", getattr(backend, name)),
                )
            for name in "_loss", "_rows_loss":
                setattr(exchange, name, counted("losses", getattr(exchange, name)))
            for _ in range(rounds - 1):
                counts.clear()
                ends = time.monotonic() + seconds
                for peer in crowd:
                    peer.begin(run.at)
                time.sleep(max(ends - time.monotonic(), 0))
                for peer in crowd:
                    peer.go_on([])
                sent, spent = time.monotonic(), time.process_time()
                founder.send()
                run.receive()
                times = {
                    "seconds": time.monotonic() - sent,
                    "CPU seconds": time.process_time() - spent,
                }
                rows.append(
                    times
                    | dict(counts)
                    | {
                        "contributors": len(
                            [t for t in run.at.turns.values() if t.round == run.at.round - 1]
                        )
                    }
                )
            exchange.close()
            usual = {name: statistics.median(row[name] for row in rows[1:]) for name in rows[0]}
            print(f"{size} peers:", ", ".join(f"{x:.4g} {n}" for n, x in usual.items()), flush=True)


if __name__ == "__main__":
    tyro.extras.subcommand_cli_from_dict({f.__name__: f for f in (hostile, riders, sealer)})
