"""Stores with a history, written record by record: nobody trains, and no payload exists."""

import math
import random
import tarfile
from pathlib import Path

from msgspec import UNSET

from sparseloco_jax.swarm.protocol import judging, records
from sparseloco_jax.swarm.protocol.records import Contribution, Exclusion, Manifest, Offer
from sparseloco_jax.swarm.protocol.settings import Settings
from sparseloco_jax.swarm.protocol.shared_state import ONE
from sparseloco_jax.swarm.store import founding, reports, snapshots, steering
from sparseloco_jax.swarm.store.charter import Charter
from sparseloco_jax.swarm.store.retries import Store
from tests.swarm.simulation import Direct, Serial, Tally, depots, key_of

NOT_ITS_TURN = "over the cap: another peer's turn"
START = 1.7e9


def charter_of(objects, founder=None, writes=False):
    return Charter(Store(Direct(objects), Serial()), founder, writes=writes)


def sample(name):
    """The objects of a store that is kept in this folder."""
    with tarfile.open(Path(__file__).with_name(f"{name}.tar.gz")) as archive:
        return {member.name: archive.extractfile(member).read() for member in archive}


class Scribe:
    def __init__(self, names, rounds=None, backend=None, tokens=100, config=None, **settings):
        self.objects, self.keys, self.tally = {}, {name: key_of(name) for name in names}, Tally()
        self.store = Store(backend or Direct(self.objects), Serial())
        self.founder, self.tokens = self.keys[names[0]], tokens
        rules = Settings(**{"slots": max(len(names), 2)} | settings)
        self.charter = founding.found(
            self.store, self.founder, self.tally, rules, rounds=rounds, config=config
        )
        for name, key in self.keys.items():
            self.charter.admit(self.founder, key.public, name, seals=True)
        self.at = self.charter.genesis

    def reader(self):
        return Charter(self.store, writes=False)

    def seal(self, used, left_out=(), scores=None):
        at, charter, scores = self.at, self.charter, scores or {}
        run, version, contributions = charter.terms.id, charter.members.version, []
        for name in sorted(used, key=lambda name: self.keys[name].public):
            key = self.keys[name]
            offer = Offer(
                run, at.round, at.hash, version, key.public, run, self.tokens, 1000, 50_000, 10_000
            )
            score = scores.get(name, UNSET)
            contributions.append(Contribution(offer, offer.sign(key), ONE, ONE, score))
        exclusions = tuple(Exclusion(self.keys[name].public, why) for name, why in left_out)
        attempt = sum(a.round == at.round for a in charter.history.amendments)
        head = run, at.round, attempt, at.hash, at.manifest, version
        manifest = Manifest(*head, tuple(contributions), (0,), exclusions, charter.history.pin)
        data = records.sign(manifest, self.founder)
        self.store.create(records.manifest_key(at.round, attempt), data)
        rules = charter.rules(at.round)
        if at.round % rules.settings.snapshot_every == 0 or charter.history.is_milestone(at.round):
            snapshots.write(
                self.store,
                at,
                attempt,
                self.tally.hashes(),
                depots(self.store, self.tally).freeze(),
            )
        self.at = judging.after(rules, at, manifest, at.state)

    def report(self, name, **figures):
        figures = {"time": START + 60 * self.at.round} | figures
        reports.post(self.charter, self.keys[name], self.at.round, figures)

    def present(self, *names):
        for name in names:
            self.store.create(records.present_key(self.at.round, self.keys[name].public), b"")

    def amend(self, back_to=None, **config):
        amendment = steering.amend(
            self.charter,
            self.founder,
            lambda period: period._replace(config=period.config | config),
            back_to=back_to,
        )
        if back_to is not None:
            self.at = judging.after_rollback(amendment)


def story(backend=None, start=START):
    """Made-up figures: one peer joins late, one goes away, one copies; a spike is rolled back."""
    names = ["oslo", "lima", "kyoto", "accra", "perth", "quito", "tunis", "hanoi"]
    config, chance = {"outer_learning_rate": 1.0}, random.Random(0)
    scribe = Scribe(names, 160, backend, 2**21, config, cap=6, quorum=3, milestone_every=20)
    for n in range(150):
        if n == 72:
            scribe.amend(back_to=60, outer_learning_rate=0.7)
        if n == 115:
            scribe.amend(outer_learning_rate=0.4)
        here = [
            p for p in names if not ((p == "hanoi" and n < 35) or (p == "perth" and 84 < n < 122))
        ]
        faults = [(p, "late") for p in ["quito"] if chance.random() < 0.08]
        if 96 <= n < 108:
            reason = f"copy: it shares 97% of its indices with lima's payload of round {n + 1}"
            faults.append(("tunis", reason))
        queue = [p for p in here[n % len(here) :] + here[: n % len(here)] if p not in dict(faults)]
        scores = {p: chance.gauss(1 - names.index(p) / 20, 0.2) for p in queue[:6]}
        scribe.seal(queue[:6], faults + [(p, NOT_ITS_TURN) for p in queue[6:]], scores)
        progress = n if n < 72 else n - 12
        loss = 2.3 + 3 / math.sqrt(1 + progress / 3) - 0.1 * (1 - 0.8 ** max(n - 115, 0))
        loss += 0.02 * (n - 65) ** 2 * (65 < n < 72)
        for peer in here:
            sync = 4 + 5 * (names.index(peer) * 3 % 5)
            held_out = {"val_loss": loss + 0.04} if n % 5 == 4 else {}
            timings = {"seconds": 60, "compute_seconds": 58 - sync, "sync_seconds": sync}
            when, noisy = start + 60 * n, loss + chance.gauss(0, 0.03)
            scribe.report(peer, time=when, train_loss=noisy, **timings, **held_out)
    scribe.present(*names)
    return scribe
