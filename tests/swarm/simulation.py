"""The real protocol in simulated time, over a store that misbehaves.

Each peer is a thread, but only one runs at a time and a seeded queue picks which. So a seed
replays exactly, and an hour of waiting costs nothing.
"""

import collections
import copy
import dataclasses
import functools
import heapq
import itertools
import json
import math
import random
import re
import threading

import jax
import numpy as np
import optax

import sparseloco_jax as sl
from scripts.benchmarking.made_up import Direct, Serial, Tally, admit, key_of
from sparseloco_jax.buckets import StoreDown
from sparseloco_jax.errors import UserError
from sparseloco_jax.swarm import founder, opening
from sparseloco_jax.swarm.anchor.anchor import Anchor, method_of
from sparseloco_jax.swarm.anchor.cells import Spread
from sparseloco_jax.swarm.peer import Peer
from sparseloco_jax.swarm.protocol import dealing, membership, records
from sparseloco_jax.swarm.protocol.keys import Key
from sparseloco_jax.swarm.protocol.round import Round
from sparseloco_jax.swarm.protocol.settings import Settings
from sparseloco_jax.swarm.protocol.verdicts import Pending
from sparseloco_jax.swarm.store.parts import Parts
from sparseloco_jax.swarm.store.store import Store


class Counter(Anchor):
    """The real anchor, with a weight for each update of peers p0 to p3 that counts its uses."""

    NAMES = tuple(f"p{peer}/{n}" for peer in range(4) for n in range(64))
    TOP_2 = sl.chunked_top_k(k=2, chunk_size=256)

    @classmethod
    @functools.cache
    def _first(cls):
        methods = method_of(cls.TOP_2, optax.scale(1.0))
        return cls(np.zeros((16, 16), np.float32), methods, {}, Spread([None], 0), 1)

    @classmethod
    def fresh(cls):
        """Tracing is most of what a new anchor costs, so all share the first one's."""
        anchor = copy.copy(cls._first())
        anchor.by_fragment = list(map(copy.copy, anchor.by_fragment))
        anchor.assign(np.zeros((16, 16), np.float32), ())
        return anchor

    def parts_of(self, updates):
        return self._parts_of(tuple(updates))

    @classmethod
    @functools.cache
    def _parts_of(cls, updates):
        delta = np.isin(cls.NAMES, updates).reshape(16, 16).astype(np.float32)
        return cls._first().dumps(cls._first().collect(_compressed(delta)))

    @property
    def updates(self):
        counts = self.by_fragment[0].on_host()[0][0].ravel()
        np.testing.assert_allclose(counts, np.rint(counts), atol=1e-4)
        return np.repeat(self.NAMES, np.rint(counts).astype(int)).tolist()


@jax.jit
def _compressed(delta):
    return Counter.TOP_2.update(delta, Counter.TOP_2.init(delta))[0]


def store_of(objects, founder=None, writes=False):
    return opening.opened(Store(Direct(objects), Serial()), founder, writes=writes)


def follow(store, key=None, until=None, kind=Round):
    """A round that has reached the open one, or that one; and its state."""
    round, peer = kind(store.log, key), Peer(Parts(store, Tally(), {}), key and key.public)
    peer.run(round.reload() if until is None else round.go_to(until))
    return round, peer.parts.anchor


STRIDED = {"config": {"outer_stride": 1.5}}
THINNED = {"config": {"outer_stride": 1.5, "outer_keep": 3}}
"""Terms for a world of `Tally`s."""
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
        self,
        seed=0,
        *,
        real=False,
        rounds=6,
        failures=0.0,
        stalls=0.0,
        crashes=0.0,
        terms=(),
        state=Tally,
        **settings,
    ):
        self.random, self.rounds = random.Random(seed), rounds
        self.failures, self.stalls, self.crashes = failures, stalls, crashes
        self.now, self.objects, self.outage, self.over = 0.0, Objects(), (0, 0), False
        self._queue, self._order, self._idle = [], itertools.count(), threading.Semaphore(0)
        self.errors, self.nodes, self.states = [], [], collections.defaultdict(set)
        self.write_gap, self.last_write = 0.0, {}
        """The seconds that the store wants between two writes to one key."""
        self.founder, self.harmed, self.unproven = key_of("p0"), set(), set()
        store, self.state = Store(Direct(self.objects), Serial()), Counter.fresh if real else state
        settings = Settings(**{"grace": 10, "snapshot_every": 2, "milestone_every": 0} | settings)
        terms = {"rounds": rounds, "round_tokens": 10, "id": "1" * 64} | dict(terms)
        self.store = founder.found(store, self.founder, self.state(), settings, **terms)
        self.log = self.store.log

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
            if len(proofs) < self.log.terms.settings.quorum:
                self.unproven.add(int(match[1]))

    def add(self, name, *, key=None, seals=True, admit=True, kind=None, **options):
        node = (kind or Node)(self, name, key_of(key or name), **options)
        if admit:
            self.admit(node.key.public, key or name, seals=seals)
        self.nodes.append(node)
        return node

    def admit(self, peer, name=None, seals=None):
        return admit(self.store, self.founder, peer, name, seals)

    def revoke(self, name):
        self.store.run(membership.revoke(self.log, self.founder, name))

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
            try:
                if not self.over and action() == "handed on":
                    return None
            except Exception as error:  # Raised in a peer's thread, it would leave all waiting.
                self.errors.append(error)
        return self._idle.release()

    def start(self, time, function):
        """In a thread of its own."""

        def live():
            try:
                function()
            except SystemExit:
                pass
            except BaseException as error:
                self.errors.append(error)
            self._hand_on()

        self.at(time, lambda: threading.Thread(target=live, daemon=True).start() or "handed on")

    def run(self, until=10**5):
        self._until = until
        for node in self.nodes:
            self.start(node.starts, node.live)
        self._hand_on()
        self._idle.acquire()
        if self.errors:
            raise self.errors[0]
        return self

    def manifests(self):
        """Those that were applied, found by following the hashes back from the last round."""
        round = next(node for node in self.nodes if node.finished).round
        signed = {}
        for key, data in self.objects.written:
            if "/manifest." in key and data.startswith(b'{"format"') and b'"log/' not in data:
                manifest = records.parse(records.parse(data, records.Signed).body, records.Manifest)
                signed[manifest.hash] = manifest
        chain = [signed[round.agreement.manifest]]
        while chain[0].round > round.rules.rolled_back:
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
            assert sorted({*ours, *node.given_up} | set(node.buffer)) == sorted(node.made)
            assert len(ours + node.buffer) == len({*ours, *node.buffer})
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
            assert len({node.round.agreement.hash for node in finished}) == 1
        if (finished or not stopped) and not split:
            self.check(but=stopped)
        return not split and len(finished) == len(self.nodes)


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
        self.given_up = []
        """Updates that counted in a thinned average which was gone when this peer asked for it."""
        self._names = (f"{self.name}/{n}" for n in itertools.count())

    def now(self):
        return self.world.now + self.offset

    def sleep(self, seconds):
        self.world.wait(seconds)

    def jitter(self, low, high):
        return self.world.random.uniform(low, high)

    def travel(self, rate):
        self.world.wait(self.world.random.expovariate(rate))

    def _request(self, operation, key, *arguments):
        world, chance = self.world, self.world.random.random

        def act():
            return getattr(Direct(world.objects), operation)(key, *arguments)

        if self.hook:
            self.hook(self, operation, key)
        self.requests[operation] += 1
        stalled = chance() < world.stalls
        self.travel(1 / 100 if stalled else 20)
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

    def _connect(self):
        store = opening.opened(Store(self, self, self.said.append), writes=True)
        parts = Parts(store, self.shared, {}, 2 * store.log.terms.settings.snapshot_every)
        self.run, self.round = Peer(parts, self.key.public).run, Round(store.log, self.key)
        return parts

    def _process(self):
        """As the worker does it."""
        self.shared = self.world.state()
        parts = self._connect()
        self.run(self.round.join())
        pending, sent, self.buffer = self.journal or (None, [], [])
        while True:
            parts.own = self.shared.parts_of(sent)
            applied = self.run(self.round.exchange(pending)) if pending else None
            outcome = self.round.outcome(pending, applied)
            left = sent * (not outcome.used)
            if outcome.thinned:
                kept = [u for part in parts.recalled.values() for u in json.loads(part)]
                left = [update for update in sent if update not in kept]
            elif outcome.used and self.round.log.rules(pending.round).keep:
                assert self.world.harmed or outcome.round > pending.round + 2
                self.given_up += sent
            self.buffer = [] if outcome.rolled_back else self.buffer + left
            self.world.states[outcome.round].add(self.round.agreement.hash)
            self.run(self.round.begin())
            if outcome.finished:
                self.finished = True
                return
            [(row, _)] = dealing.cut(outcome.rows[0], outcome.read[0], 1)
            steps, update = self._train(), next(self._names)
            # As with TOP-k, part of the buffer stays behind.
            sent, self.buffer = [*self.buffer, update][:2], [*self.buffer, update][2:]
            own = self.shared.parts_of(sent)
            facts = list(map(records.sha256, own)), sum(map(len, own))
            pending = Pending(outcome.round, steps, *facts, read=[outcome.read[0] + 1], length=1.0)
            pending = self.tamper(pending) if self.tamper else pending
            self.journal = pending, sent, self.buffer
            self.made.append(update)
            self.made_in[update], self.rows_in[update] = outcome.round, row

    def _train(self):
        started = self.world.now
        while self.world.now - started < 10 * self.step:
            self.sleep(min(self.round.watch_interval(self.now()) * 2, 10 * self.step))
            if self.run(self.round.hurried()):
                break
        steps = min(10, math.ceil((self.world.now - started) / self.step))
        self.steps.append(steps)
        return steps
