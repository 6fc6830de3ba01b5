"""Swarms in memory whose history is written record by record: nobody trains."""

import contextlib
import json
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from sparseloco_jax.swarm import founder, opening
from sparseloco_jax.swarm.protocol import judging, membership, records
from sparseloco_jax.swarm.protocol.keys import Key
from sparseloco_jax.swarm.protocol.records import ONE, Contribution, Exclusion, Manifest, Offer
from sparseloco_jax.swarm.protocol.rules import Rules
from sparseloco_jax.swarm.protocol.settings import Settings
from sparseloco_jax.swarm.protocol.verdicts import Measure
from sparseloco_jax.swarm.store import reports
from sparseloco_jax.swarm.store.calls import AllHosts
from sparseloco_jax.swarm.store.parts import Duties, Parts, Read, Summand
from sparseloco_jax.swarm.store.snapshots import Publisher
from sparseloco_jax.swarm.store.store import Store

NOT_ITS_TURN = "over the cap: another peer's turn"
START = 1.7e9


def key_of(name: str) -> Key:
    return Key(Ed25519PrivateKey.from_private_bytes(name.encode().ljust(32)))


class Tally:
    """In the anchor's place, the list of every update that was applied, so that none can hide."""

    model = "0" * 64
    payload_limits = snapshot_limits = (10**6, 10**6)
    payload_duties = snapshot_duties = Duties((0, 1), (0, 1))

    def __init__(self) -> None:
        self.updates = []

    def parts_of(self, updates: list[str]) -> list[bytes]:
        return [json.dumps(part).encode() for part in (updates[:1], updates[1:])]

    def enter(self, rules: Rules) -> None:
        self.rules = rules

    def freeze(self) -> Read:
        return [b"[]", json.dumps(self.updates).encode()].__getitem__

    def hashes(self) -> list[str]:
        return [records.sha256(self.freeze()(n)) for n in (0, 1)]

    def restore(self, read: Read) -> None:
        self.updates = json.loads(read(0)) + json.loads(read(1))

    def plain(self, part: int, data: bytes) -> bytes:
        return data

    def measure(self, part: int, data: bytes) -> Measure:
        if not data.startswith(b"["):
            raise records.Invalid("invalid: not a list")
        return Measure(1, (1.0,))

    measure_thinned = measure

    def _all(self, summands: Sequence[Summand]) -> list[str]:
        return [u for summand in summands for n in (0, 1) for u in json.loads(summand.read(n))]

    def thin(self, summands: Sequence[Summand], exponents: Sequence[int]) -> Any:
        return enumerate(self.parts_of(self._all(summands)[: self.rules.keep]))

    def thinned_limits(self, rules: Rules) -> dict[int, int]:
        return dict(enumerate(self.payload_limits))

    def squares(self, summands: Sequence[Summand], exponents: Sequence[int]) -> dict[int, int]:
        return {0: len(self._all(summands))}

    def apply(self, summands: Sequence[Summand], exponents: Sequence[int], rate: Any) -> None:
        new = self._all(summands) + [f"at the rate {rate}"] * (rate is not None)
        if self.rules.config:  # So that a peer under other rules ends in another state.
            new.append(f"{self.rules.round} under {sorted(self.rules.config.items())}")
        self.updates = self.updates + new


def write_snapshot(
    store: Store, state: Any, agreement: records.Agreement, attempt: int = 0
) -> None:
    Publisher(Parts(store, state, {}), AllHosts()).freeze(agreement, attempt).write(store)


def admit(
    store: Store, key: Key, peer: str, name: str | None = None, seals: bool | None = None
) -> records.Member:
    store.run(membership.admit(store.log, key, {peer: name}, seals))
    return store.log.members.table[peer]


class Direct:
    def __init__(self, objects: dict[str, bytes]) -> None:
        self.objects = objects

    def create(self, key: str, data: bytes) -> bool:
        absent = key not in self.objects
        self.objects.setdefault(key, data)
        return absent

    def replace(self, key: str, data: bytes) -> None:
        self.objects[key] = data

    def get(self, key: str, limit: int) -> bytes | None:
        data = self.objects.get(key)
        return data if data is None or len(data) <= limit else b""

    def keys(self, prefix: str) -> list[str]:
        return [key for key in self.objects if key.startswith(prefix + "/")]

    def delete(self, key: str) -> None:
        self.objects.pop(key, None)


class Serial:
    def stopped(self) -> bool:
        return False

    def meanwhile(self, chore: Callable[[], float]) -> Any:
        return contextlib.nullcontext()

    slept = 0.0

    def now(self) -> float:
        return self.slept

    jitter = None

    def sleep(self, seconds: float) -> None:
        self.slept += seconds

    def parallel(self, function: Callable[..., Any], items: Iterable[Any]) -> list[Any]:
        return list(map(function, items))

    def background(self, function: Callable[..., Any]) -> Callable[[], None]:
        function()
        return lambda: None


class Scribe:
    def __init__(
        self,
        names: Sequence[str],
        rounds: int | None = None,
        backend: Any = None,
        tokens: int = 100,
        config: Any = None,
        **settings: Any,
    ) -> None:
        self.objects, self.keys, self.tally = {}, {name: key_of(name) for name in names}, Tally()
        self.store = Store(backend or Direct(self.objects), Serial())
        self.founder, self.tokens = self.keys[names[0]], tokens
        rules = Settings(**{"slots": max(len(names), 2)} | settings)
        self.store = founder.found(
            self.store, self.founder, self.tally, rules, rounds=rounds, config=config
        )
        for name, key in self.keys.items():
            admit(self.store, self.founder, key.public, name, seals=True)
        self.log, self.at = self.store.log, self.store.log.terms.start

    def reader(self) -> Store:
        return opening.opened(Store(self.store.backend, Serial()), writes=False)

    def seal(
        self,
        used: Iterable[str],
        left_out: Iterable[tuple[str, str]] = (),
        scores: dict[str, float] | None = None,
    ) -> None:
        at, log, scores = self.at, self.log, scores or {}
        run, version, contributions = log.terms.id, log.members.version, []
        for name in sorted(used, key=lambda name: self.keys[name].public):
            key = self.keys[name]
            offer = Offer(
                run, at.round, at.hash, version, key.public, run, self.tokens, 1000, 50_000, 10_000
            )
            contributions.append(Contribution(*offer.signed(key), ONE, ONE, scores.get(name)))
        exclusions = tuple(Exclusion(self.keys[name].public, why) for name, why in left_out)
        attempt = sum(a.round == at.round for a in log.amendments)
        head, pins = (
            (run, at.round, attempt, at.hash, at.manifest, version),
            (log.members.hash, log.history.pin),
        )
        manifest = Manifest(*head, tuple(contributions), (0,), exclusions, *pins)
        data = records.sign(manifest, self.founder)
        self.store.create(records.manifest_key(at.round, attempt), data)
        rules = log.rules(at.round)
        if at.round % rules.settings.snapshot_every == 0 or log.history.is_milestone(at.round):
            write_snapshot(self.store, self.tally, at, attempt)
        self.at = judging.after(rules, log.members, at, manifest, at.state)

    def report(self, name: str, **figures: Any) -> None:
        figures = {"time": START + 60 * self.at.round} | figures
        reports.post(self.store, self.keys[name], self.at.round, figures)

    def present(self, *names: str) -> None:
        for name in names:
            self.store.create(records.present_key(self.at.round, self.keys[name].public), b"")

    def amend(self, back_to: int | None = None, **config: Any) -> None:
        amendment = founder.steer(
            self.store,
            self.founder,
            lambda period: period._replace(config=period.config | config),
            back_to=back_to,
        )
        if back_to is not None:
            self.at = judging.after_rollback(amendment)
