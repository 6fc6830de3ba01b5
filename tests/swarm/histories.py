"""Terms, stored samples and a made-up story, for the tests that need no peers."""

import math
import random
import tarfile
import time
from pathlib import Path

from scripts.benchmarking.made_up import NOT_ITS_TURN, START, Direct, Scribe
from sparseloco_jax.swarm.protocol import records
from sparseloco_jax.swarm.protocol.settings import Settings


def terms_of(**given):
    """With no store behind them."""
    start, facts = records.Agreement(0, "", "", 0, {}, 0), {"rounds": None, "round_tokens": None}
    facts |= {"id": "1" * 64, "founder": "", "settings": Settings(), "over": "senders", "model": ""}
    facts |= {"cells": 1, "portions": (records.Portion(),), "config": {}, "start": start}
    return records.Terms(**facts | given)


def sample(name):
    """The objects of a store that is kept in this folder."""
    with tarfile.open(Path(__file__).with_name(f"{name}.tar.gz")) as archive:
        return {member.name: archive.extractfile(member).read() for member in archive}


class Dated(Direct):
    """A store that knows when each object was written, and in which time can pass."""

    def __init__(self):
        super().__init__({})
        self.times = {}
        self.written = self.times.get

    def create(self, key, data):
        self.times.setdefault(key, time.time())
        return super().create(key, data)

    def wait(self, seconds):
        self.times.update({key: when - seconds for key, when in self.times.items()})


def at_work(names, decided=6, **options):
    """Rounds of a minute in which all took part. The open one has only just begun."""
    scribe = Scribe(names, options.pop("rounds", 100), Dated(), **options)
    for _ in range(decided):
        scribe.seal(names)
        scribe.report(names[0], train_loss=3.0)
    return scribe


def deliver(scribe, *names):
    """As a listing shows it. No view opens a payload of the open round."""
    scribe.present(*names)
    for name in names:
        key = f"rounds/{scribe.at.round}/payloads/{scribe.keys[name].public}-{'0' * 64}"
        scribe.store.create(key, b"")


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
