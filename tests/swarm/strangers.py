"""The simulation, with outboxes, a store that contributors cannot list, and a real loss."""

import contextlib
import dataclasses
import functools

import numpy as np

from scripts.benchmarking.made_up import Direct, Serial, Tally
from sparseloco_jax.buckets import StoreDown
from sparseloco_jax.swarm import opening
from sparseloco_jax.swarm.anchor import measuring
from sparseloco_jax.swarm.peer import Peer
from sparseloco_jax.swarm.protocol import dealing, membership, outboxes, records
from sparseloco_jax.swarm.protocol.ratings import Standings
from sparseloco_jax.swarm.protocol.records import ONE, Invalid, Portion
from sparseloco_jax.swarm.protocol.round import Round
from sparseloco_jax.swarm.protocol.verdicts import SCORE_STEP, Measure, Pending
from sparseloco_jax.swarm.store.parts import Duties, Parts
from sparseloco_jax.swarm.store.store import Store
from tests.swarm.simulation import Crash, Node, World


@dataclasses.dataclass(eq=False)
class Member(Node):
    """A sealer; or with `outbox`, a contributor that fails the test if it writes to the store."""

    outbox: dict | None = None
    serve: object = None
    """Is given (node, name, what the outbox holds, the reader, its seconds), and answers."""
    loss = None

    @property
    def lists(self):
        return self.outbox is None

    def background(self, function):
        """A crash ends only the errand, which is as bad as any: it may come at any point."""
        done = []

        def job():
            with contextlib.suppress(Crash):
                function()
            done.append(True)

        def wait():
            while not done:
                self.sleep(0.5)

        self.world.start(self.world.now, job)
        return wait

    def _request(self, operation, key, *arguments):
        assert self.outbox is None or operation == "get", (operation, key)
        return super()._request(operation, key, *arguments)

    def _read_outbox(self, address, name, limit, seconds, private):
        [owner] = (node for node in self.world.nodes if address == f"https://{node.name}.example")
        self.requests["outbox"] += 1
        self.travel(20)
        if self.world.random.random() < self.world.failures:
            raise Invalid("it gives no whole answer in time")
        folder, _, name = name.partition("/")
        assert folder == outboxes.folder(self.world.log.terms.id, owner.key.public)
        data = owner.outbox.get(name)
        data = owner.serve(owner, name, data, self, seconds) if owner.serve else data
        return data if data is None or len(data) <= limit else b""

    def _connect(self):
        store, address = Store(self, self, self.said.append), None
        store = opening.opened(store, writes=self.outbox is None)
        store.read_outbox = self._read_outbox
        if self.outbox is not None:
            store.outbox, store.may_delete = Store(_Outbox(self), self), False
            address = f"https://{self.name}.example"
        parts = Parts(store, self.shared, {}, 2 * store.log.terms.settings.snapshot_every)
        self.run = Peer(parts, self.key.public, loss=self.loss).run
        has = {"scores": bool(self.loss), "checks": bool(self.loss)}
        self.round = Round(store.log, self.key, outbox=address, **has)
        return parts


class _Outbox:
    def __init__(self, node):
        self._node = node

    def replace(self, name, data):
        world = self._node.world
        self._node.travel(20)
        if world.random.random() < world.failures:
            raise StoreDown("timed out")
        self._node.outbox[name] = data


def contributor(world, name, kind=Member, **options):
    node = world.add(name, admit=False, kind=kind, outbox={}, **options)
    names, address = {node.key.public: name}, f"https://{name}.example"
    world.store.run(membership.admit(world.log, world.founder, names, outbox=address))
    return node


def deletes(node, name, data, reader, seconds):
    if name.startswith("parts/"):
        node.outbox.clear()
    return data


def swaps(node, name, data, reader, seconds):
    return data[::-1] if data and name.startswith("parts/") else data


def floods(node, name, data, reader, seconds):
    """A new offer at each request, well signed, and parts that are far too large."""
    if name == outboxes.OFFER and data:
        return _offered(node, data, [node.world.random.randbytes(8), b"x"]) + outboxes.SENT
    return bytes(2 * 10**6) if name.startswith("parts/") else data


def stalls(node, name, data, reader, seconds):
    if name != outboxes.PRESENT:
        node.sleep(seconds)
        raise Invalid("it gives no whole answer in time")
    return data


def equivocates(node, name, data, reader, seconds):
    """One sealer gets its payload, and the others another that is as well signed."""
    offer, node.round._displaced = node.outbox.get(outboxes.OFFER), 0  # Or it would stop.
    if reader.name == "p0" or not offer or name in (outboxes.PRESENT, outboxes.LEASE):
        return data
    parts = node.shared.other_parts() if hasattr(node.shared, "other_parts") else [b"[]", b"[ ]"]
    if name == outboxes.OFFER:
        return _offered(node, offer, parts) + outboxes.SENT
    return parts[int(name[6:])] if name.startswith("parts/") else data


def _offered(node, data, parts):
    hashes = tuple(map(records.sha256, parts))
    offer = records.parse(data.partition(b"\n")[0], records.Header).offer
    offer = records.msgspec.structs.replace(offer, content=records.root(hashes))
    return records.Header(*offer.signed(node.key), hashes).data


HOSTILE = deletes, swaps, floods, stalls, equivocates
WIDTH, STEPS, BATCH = 512, 10, 8
GOAL = np.random.default_rng(0).normal(size=WIDTH) / np.sqrt(WIDTH)


@functools.lru_cache(4096)
def batch(seed, row):
    """A row of the data: a linear model's inputs and noisy targets."""
    random = np.random.default_rng([seed, row])
    inputs = random.standard_normal((BATCH, WIDTH), np.float32)
    return inputs, inputs @ GOAL + 0.5 * random.normal(size=BATCH)


class Linear:
    """In the anchor's place, that model's weights. Payloads are dense, in two parts."""

    model = Tally.model
    payload_limits = snapshot_limits = (4 * WIDTH,) * 2
    payload_duties = snapshot_duties = Duties((0, 1), (0, 1))

    def __init__(self):
        self.weights, self.average, self.trial = np.zeros(WIDTH), np.zeros(WIDTH), 0

    def parts_of(self, values):
        return [half.tobytes() for half in np.split(np.float64(values), 2)]

    def other_parts(self):
        return self.parts_of(np.zeros(WIDTH))

    def values(self, read):
        return np.frombuffer(read(0) + read(1))

    def enter(self, rules):
        pass

    def freeze(self):
        return self.parts_of(self.weights).__getitem__

    def hashes(self):
        return list(map(records.sha256, self.parts_of(self.weights)))

    def restore(self, read):
        self.weights = self.values(read)

    def plain(self, part, data):
        return data

    def measure(self, part, data):
        if len(data) != 4 * WIDTH:
            raise Invalid("invalid: of another size")
        values = np.frombuffer(data)
        sums = [int(np.sum(values ** (2 * n)) * 2.0 ** (40 * n)) for n in (1, 2)]
        places = np.flatnonzero(values)
        sketch = measuring.sketch(places + part * len(values), values[places], 0, salt=1)
        return Measure(sums[0], (float(abs(values).max()),), sums[1], sketch)

    def apply(self, summands, exponents, rate):
        values = [self.values(s.read) * s.clip / ONE for s in summands]
        self.average = np.average(values, axis=0, weights=[s.weight for s in summands])
        self.weights = self.weights - self.average

    def try_out(self, summand):
        self.trial = summand and SCORE_STEP * summand.clip / ONE * self.values(summand.read)

    @property
    def loss(self):
        """The expected one, on data that is new."""
        return float(np.sum((self.weights - GOAL) ** 2)) + 0.25


@dataclasses.dataclass(eq=False)
class Trainer(Member):
    """It takes SGD steps on the rows that it is dealt, unless it `rides`. It never restarts."""

    seed: int = 0
    rides: object = None
    """From the node and its rows to the payload that it claims a full round for."""

    def travel(self, rate):
        """Requests take no time, since each wait costs a switch of threads."""

    def background(self, function):
        stalls = any(node.serve for node in self.world.nodes)
        return (Member if stalls else Serial).background(self, function)

    def loss(self, rows=None, seed=0):
        if rows is None:
            picked = [10**9 + 4 * self.round.number + n for n in range(4)]
        else:
            picked = np.random.default_rng(seed).permutation(self._numbers(rows[0]))[:4]
        weights = self.shared.weights - (0 if self.shared.trial is None else self.shared.trial)
        batches = (batch(self.seed, int(row)) for row in picked)
        return float(np.mean([(x @ weights - y) ** 2 for x, y in batches]))

    def _numbers(self, spans):
        return [row for span in spans for row in range(*span)]

    def descend(self, rows):
        weights = self.shared.weights
        for x, y in (batch(self.seed, row) for row in rows):
            weights = weights - 0.008 * x.T @ (x @ weights - y) / BATCH
        return self.shared.weights - weights

    def public(self, count):
        """Payloads of this round, as soon as so many lie in the outboxes of honest peers."""
        while True:
            honest = [n for n in self.world.nodes if n.outbox and not n.rides]
            now = b'"round":%d,' % self.round.number
            offers = ((node, node.outbox.get(outboxes.OFFER, b"")) for node in honest)
            sent = [node for node, data in offers if now in data and data.endswith(outboxes.SENT)]
            if len(sent) >= count:
                parts = (node.outbox["parts/0"] + node.outbox["parts/1"] for node in sent[:count])
                return list(map(np.frombuffer, parts))
            if self.run(self.round.hurried()) and not sent:
                return [self.shared.average]
            self.sleep(0.3)

    def _process(self):
        self.shared, pending = self.world.state(), None
        parts = self._connect()
        self.run(self.round.join())
        while True:
            applied = self.run(self.round.exchange(pending)) if pending else None
            outcome = self.round.outcome(pending, applied)
            self.world.states[outcome.round].add(self.round.agreement.hash)
            self.run(self.round.begin())
            if outcome.finished:
                self.finished = True
                return
            steps, read = self._train(), outcome.read[0]
            rows = self._numbers(dealing.cut(outcome.rows[0], read, steps))
            own = parts.own = self.shared.parts_of((self.rides or Trainer.descend)(self, rows))
            facts = list(map(records.sha256, own)), sum(map(len, own))
            pending = Pending(outcome.round, steps, *facts, read=[read + steps])


def _noise(node, rows):
    return np.random.default_rng(rows[0]).normal(size=WIDTH) * np.std(node.descend(rows))


def _tenth(node, rows):
    """Blown up to an honest norm, which hides it better."""
    delta = node.descend(rows[:1])
    return delta * np.linalg.norm(node.descend(rows)) / np.linalg.norm(delta)


RIDERS = {
    "noise": _noise,
    "average": lambda node, rows: node.shared.average,
    "copy": lambda node, rows: node.public(1)[0],
    "blend": lambda node, rows: np.mean(node.public(2), axis=0),
    "tenth": _tenth,
}


def training(seed, honest, sealers=1, **options):
    """A world of `Trainer`s, in which only sealers write to the store."""
    terms = {"portions": (Portion(STEPS),)}
    world = World(seed, state=Linear, terms=terms, **{"snapshot_every": 10} | options)
    for n in range(sealers):
        world.add(f"p{n}", kind=Trainer, seed=seed)
    for n in range(honest):
        contributor(world, f"honest{n}", Trainer, seed=seed)
    return world


def standings(world):
    found, store = Standings(), opening.opened(Store(Direct(world.objects), Serial()), writes=False)
    store.run(found.read(store.log, world.rounds))
    return {node.name: found.of(node.key.public) for node in world.nodes}
