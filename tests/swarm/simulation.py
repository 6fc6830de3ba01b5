"""The real protocol on a toy model, in simulated time, over a store that misbehaves.

Each peer is a thread, but only one runs at a time and a seeded queue picks which. So a seed
replays exactly, and an hour of waiting costs nothing.
"""

import collections
import contextlib
import dataclasses
import heapq
import itertools
import json
import math
import random
import re
import threading

from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from sparseloco_jax.buckets import StoreDown
from sparseloco_jax.errors import UserError
from sparseloco_jax.swarm.peer.rounds import Peer
from sparseloco_jax.swarm.protocol import dealing, records
from sparseloco_jax.swarm.protocol.keys import Key
from sparseloco_jax.swarm.protocol.settings import Settings
from sparseloco_jax.swarm.protocol.shared_state import Measure, OnOneHost
from sparseloco_jax.swarm.protocol.verdicts import Pending
from sparseloco_jax.swarm.store import founding
from sparseloco_jax.swarm.store.charter import Charter
from sparseloco_jax.swarm.store.depot import Depot
from sparseloco_jax.swarm.store.depots import Depots
from sparseloco_jax.swarm.store.ledger import Ledger
from sparseloco_jax.swarm.store.retries import Store


def key_of(name):
    return Key(Ed25519PrivateKey.from_private_bytes(name.encode().ljust(32)))


class Tally(OnOneHost):
    """A model whose state is the list of every update that was applied, so none can hide."""

    model = "0" * 64
    payload_limits = snapshot_limits = (10**6, 10**6)

    def __init__(self):
        self.updates = []

    def enter(self, rules):
        self.rules = rules

    def freeze(self):
        return [b"[]", json.dumps(self.updates).encode()].__getitem__

    def hashes(self):
        return [records.sha256(self.freeze()(n)) for n in (0, 1)]

    def restore(self, read):
        self.updates = json.loads(read(0)) + json.loads(read(1))

    def measure(self, part, data):
        if not data.startswith(b"["):
            raise records.Invalid("invalid: not a list")
        return Measure(1, (1.0,))

    def apply(self, shares, exponents):
        new = [u for share in shares for n in (0, 1) for u in json.loads(share.read(n))]
        if self.rules.config:  # So that a peer under other rules ends in another state.
            new.append(f"{self.rules.round} under {sorted(self.rules.config.items())}")
        self.updates = self.updates + new


def depots(store, shared=None, rounds=0):
    return Depots(Depot(store, shared or Tally(), {}, rounds))


def ledger_of(charter, me=None):
    return Ledger(charter, depots(charter.store), me)


HARMS = "flip", "cut", "empty", "lose"


def harm(objects, key, how, place=0.6):
    data = objects.pop(key)
    at = int(place * len(data))
    if how != "lose":
        flipped = data[:at] + bytes(byte ^ 1 for byte in data[at : at + 1]) + data[at + 1 :]
        objects[key] = {"flip": flipped, "cut": data[:at], "empty": b""}[how]


class Crash(BaseException):
    pass


class Objects(dict):
    """It remembers what peers wrote, for the checks, whatever happens to it later."""

    def __init__(self):
        self.written = []

    def setdefault(self, key, data):
        self.written.append((key, data))
        return super().setdefault(key, data)


class World:
    """The scheduler, and the objects in the store."""

    def __init__(
        self, seed=0, *, rounds=6, failures=0.0, stalls=0.0, crashes=0.0, terms=(), **settings
    ):
        self.random, self.rounds = random.Random(seed), rounds
        self.failures, self.stalls, self.crashes = failures, stalls, crashes
        self.now, self.objects, self.outage, self.over = 0.0, Objects(), (0, 0), False
        self._queue, self._order, self._idle = [], itertools.count(), threading.Semaphore(0)
        self.errors, self.nodes, self.states = [], [], collections.defaultdict(set)
        self.write_gap, self.last_write = 0.0, {}
        """The seconds that the store wants between two writes to one key."""
        self.founder, self.harmed, self.unproven = key_of("p0"), set(), set()
        store = Store(Direct(self.objects), Serial())
        settings = Settings(**{"grace": 10, "snapshot_every": 2, "milestone_every": 0} | settings)
        terms = {"rounds": rounds, "round_tokens": 10, "id": "1" * 64} | dict(terms)
        self.charter = founding.found(store, self.founder, Tally(), settings, **terms)

    def at(self, time, action):
        heapq.heappush(self._queue, (time, next(self._order), action))

    def decay(self):
        """Harms any one object."""
        key = self.random.choice(sorted(self.objects))
        harm(self.objects, key, self.random.choice(HARMS), self.random.random())
        self.harmed.add(key)
        if match := re.match(r"(?:rounds|parts)/(\d+)/", key):
            following = f"rounds/{int(match[1]) + 1}/present/"
            proofs = {key for key, _ in self.objects.written if key.startswith(following)}
            if len(proofs) < self.charter.terms.settings.quorum:
                self.unproven.add(int(match[1]))

    def add(self, name, *, key=None, seals=True, admit=True, **options):
        node = Node(self, name, key_of(key or name), **options)
        if admit:
            self.charter.admit(self.founder, node.key.public, key or name, seals=seals)
        self.nodes.append(node)
        return node

    def wait(self, seconds):
        """Called by a peer's thread, which then hands the baton on."""
        baton = threading.Lock()
        baton.acquire()
        self.at(self.now + seconds, baton)
        self._hand_on()
        baton.acquire()
        if self.over:
            raise SystemExit

    def _hand_on(self):
        while self._queue:
            self.now, _, action = heapq.heappop(self._queue)
            self.over = self.over or self.now > self._until
            if not callable(action):
                return action.release()
            if not self.over and action() == "handed on":
                return None
        return self._idle.release()

    def run(self, until=10**5):
        def launch(node):
            def live():
                try:
                    node.live()
                except SystemExit:
                    pass
                except BaseException as error:
                    self.errors.append(error)
                self._hand_on()

            threading.Thread(target=live, daemon=True).start()
            return "handed on"

        self._until = until
        for node in self.nodes:
            self.at(node.starts, lambda node=node: launch(node))
        self._hand_on()
        self._idle.acquire()
        if self.errors:
            raise self.errors[0]
        return self

    def manifests(self):
        """Those that were applied, found by following the hashes back from the last round."""
        ledger = next(node for node in self.nodes if node.finished).peer.ledger
        signed = {}
        for key, data in self.objects.written:
            if "/manifest." in key and data.startswith(b'{"format"') and b'"start":' not in data:
                manifest = records.parse(records.parse(data, records.Signed).body, records.Manifest)
                signed[manifest.hash] = manifest
        chain = [signed[ledger.agreement.manifest]]
        while chain[0].round > ledger.rules.rolled_back:
            chain.insert(0, signed[chain[0].previous])
        return chain

    def reasons(self, name):
        peer = key_of(name).public if name else None
        return {e.reason for m in self.manifests() for e in m.exclusions if e.peer == peer}

    def check(self, *, but=()):
        """All finish, in agreement, and each saved update is applied once or still in a buffer."""
        honest = [node for node in self.nodes if node not in but]
        assert [node.name for node in honest if not node.finished] == []
        assert {round: len(seen) for round, seen in self.states.items() if len(seen) > 1} == {}
        assert [m.round for m in self.manifests()] == list(range(self.rounds))
        applied = honest[0].shared.updates
        assert len(applied) >= self.rounds
        for node in honest:
            assert node.shared.updates == applied
            ours = [update for update in applied if update.startswith(node.name + "/")]
            assert sorted(ours + node.buffer) == sorted(node.made)
        return self

    def check_despite_damage(self):
        """Nobody takes damage for history. Whoever stops names an object that was harmed.

        Says whether all finished as if nothing had happened.
        """
        stopped = [node for node in self.nodes if node.refused]
        for node in stopped:
            assert any(key in node.refused for key in self.harmed), node.refused
        # Until a quorum has signed that it left a round, the others may decide it anew.
        split = {round + 1 for round in self.unproven if len(self.states[round + 1]) > 1}
        assert {round for round, seen in self.states.items() if len(seen) > 1} == split
        if finished := [node for node in self.nodes if node.finished]:
            assert len({node.peer.ledger.agreement.hash for node in finished}) == 1
        if (finished or not stopped) and not split:
            self.check(but=stopped)
        return not split and len(finished) == len(self.nodes)


class Direct:
    def __init__(self, objects):
        self.objects = objects

    def create(self, key, data):
        absent = key not in self.objects
        self.objects.setdefault(key, data)
        return absent

    def replace(self, key, data):
        self.objects[key] = data

    def get(self, key, limit):
        data = self.objects.get(key)
        return data if data is None or len(data) <= limit else b""

    def keys(self, prefix):
        return [key for key in self.objects if key.startswith(prefix + "/")]

    def delete(self, key):
        self.objects.pop(key, None)


class Serial:
    def stopped(self):
        return False

    def meanwhile(self, chore):
        return contextlib.nullcontext()

    slept = 0.0

    def now(self):
        return self.slept

    jitter = None

    def sleep(self, seconds):
        self.slept += seconds

    def parallel(self, function, items):
        return list(map(function, items))

    def background(self, function):
        function()
        return lambda: None


@dataclasses.dataclass(eq=False)
class Node(Serial):
    """One process: its clock, its unreliable view of the store, and its training loop."""

    world: World
    name: str
    key: Key
    starts: float = 0.0
    step: float = 1.0
    """Seconds for each of the 10 steps of a round."""
    offset: float = 0.0
    hook: object = None
    """Called with (node, operation, key) before each request."""
    tamper: object = None
    """Changes a payload before it is sent."""

    def __post_init__(self):
        self.journal, self.made, self.buffer, self.said, self.steps = None, [], [], [], []
        self.requests, self.finished, self.refused = collections.Counter(), False, None
        self.made_in, self.rows_in = {}, {}
        """For each update, its round, and the row of the data that it was trained on."""
        self._names = (f"{self.name}/{n}" for n in itertools.count())

    def now(self):
        return self.world.now + self.offset

    def sleep(self, seconds):
        self.world.wait(seconds)

    def jitter(self, low, high):
        return self.world.random.uniform(low, high)

    def _request(self, operation, key, *arguments):
        world, chance = self.world, self.world.random.random

        def act():
            return getattr(Direct(world.objects), operation)(key, *arguments)

        if self.hook:
            self.hook(self, operation, key)
        self.requests[operation] += 1
        stalled = chance() < world.stalls
        world.wait(world.random.expovariate(1 / 100 if stalled else 20))
        if world.outage[0] <= world.now < world.outage[1]:
            raise StoreDown("outage")
        if operation in ("create", "replace"):
            if world.now < world.last_write.get(key, -math.inf) + world.write_gap:
                raise StoreDown("429")
            world.last_write[key] = world.now
        if (crashed := chance() < world.crashes) or chance() < world.failures:
            if chance() < 0.7:  # The request takes effect all the same, perhaps much later.
                world.at(world.now + world.random.choice([0, 0, 1, 60]), act)
            raise Crash if crashed else StoreDown("timed out")
        result = act()
        if operation == "get" and result and chance() < world.failures / 100:
            result = result if key == "run.json" else result[:-1]
        return result

    def create(self, key, data):
        return self._request("create", key, data)

    def replace(self, key, data):
        return self._request("replace", key, data)

    def get(self, key, limit):
        return self._request("get", key, limit)

    def keys(self, prefix):
        return self._request("keys", prefix)

    def delete(self, key):
        return self._request("delete", key)

    def live(self):
        while not self.finished:
            try:
                self._process()
            except Crash:
                self.sleep(self.world.random.choice([0.1, 5, 100]))
            except UserError as error:
                self.refused = str(error)
                return

    def _process(self):
        store = Store(self, self, self.said.append)
        self.shared = Tally()
        charter = Charter(store)
        kept = 2 * charter.terms.settings.snapshot_every
        self.peer = peer = Peer(charter, self.key, depots(store, self.shared, kept))
        peer.join()
        pending, self.buffer = self.journal or (None, [])
        while True:
            applied = peer.exchange(pending) if pending else None
            if pending and not applied:
                self.buffer = self.buffer + [u for p in pending.parts for u in _updates(p)]
            if pending and pending.round < peer.ledger.rules.rolled_back:
                self.buffer = []
            agreement = peer.ledger.agreement
            self.world.states[agreement.round].add(agreement.hash)
            peer.begin()
            if peer.ledger.finished:
                self.finished = True
                return
            # As the worker does it.
            slot, rules = charter.members.table[self.key.public].slot, peer.ledger.rules
            row, read = None, 0
            for deal in dealing.deals(rules, agreement):
                if pending and applied is None and dealing.reserved(deal, slot):
                    read = pending.read[0]
                rows = dealing.rows_of(deal, rules.portions[0], slot, rules.settings.slots)
                [(row, _)] = dealing.cut(rows, read, 1)
            steps = self._train()
            update = next(self._names)
            # As with TOP-k, part of the buffer stays behind.
            first, *rest = [*self.buffer, update]
            parts = [json.dumps(part).encode() for part in ([first], rest[:1])]
            pending, self.buffer = Pending(agreement.round, steps, parts, read=[read + 1]), rest[1:]
            pending = self.tamper(pending) if self.tamper else pending
            self.journal = pending, self.buffer
            self.made.append(update)
            self.made_in[update], self.rows_in[update] = agreement.round, row

    def _train(self):
        started = self.world.now
        while self.world.now - started < 10 * self.step:
            self.sleep(min(self.peer.watch_interval * 2, 10 * self.step))
            if self.peer.hurried():
                break
        steps = min(10, math.ceil((self.world.now - started) / self.step))
        self.steps.append(steps)
        return steps


def _updates(part):
    return json.loads(part) if part.startswith(b"[") else []
