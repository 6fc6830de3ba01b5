"""A swarm reads all of its data before it repeats any, with whichever peers it has."""

import collections
import dataclasses
import random

import jax
import msgspec
import numpy as np
import pytest

from sparseloco_jax import data
from sparseloco_jax.settings import updated
from sparseloco_jax.swarm.protocol import dealing, records
from sparseloco_jax.swarm.protocol.records import Portion
from sparseloco_jax.swarm.protocol.rules import History
from sparseloco_jax.swarm.trainer import batches as reading
from sparseloco_jax.training import origin
from sparseloco_jax.training.config import Config
from sparseloco_jax.training.mesh import build_mesh
from tests.swarm.histories import terms_of

SLOTS, H, H0 = 32, 6, "0" * 64
peer = "{:064x}".format
MEMBERS = records.Members(1, {peer(n): records.Member("p", n, False) for n in range(SLOTS)})


class Swarm:
    def __init__(self, *portions):
        terms = terms_of(portions=portions)
        self.rules, self.at = History(terms).rules(0), records.Agreement(0, "", "", 0, {}, 0)

    def rows(self, slot):
        pairs = zip(dealing.deals(self.rules, self.at), self.rules.portions, strict=True)
        return [dealing.rows_of(deal, portion, slot, SLOTS) for deal, portion in pairs]

    def seal(self, read, late=()):
        offers = (records.Offer(H0, 0, H0, 0, peer(s), H0, 1, 0, 0, 0, r) for s, r in read.items())
        counted = tuple(records.Contribution(msgspec.Raw(offer.data), "", 1, 1) for offer in offers)
        left_out = tuple(records.Exclusion(peer(slot), "late") for slot in late)
        manifest = records.Manifest("", 0, 0, "", "", 0, counted, (), left_out)
        deals = dealing.after(self.rules, self.at, manifest, MEMBERS)
        self.at = records.Agreement(0, "", "", 0, {}, 0, deals)


def numbers(spans, first, count):
    return [n for span in dealing.cut(spans, first, count) for n in range(*span)]


@pytest.mark.parametrize("seed", range(20))
def test_rows_count_once_and_none_is_left_behind_as_peers_come_go_lag_and_overlap(seed):
    chance, swarm, counted = random.Random(seed), Swarm(Portion(H)), []
    slots = chance.sample(range(SLOTS), 6)
    held, ahead = collections.defaultdict(list), collections.defaultdict(list)
    """Rows that a peer has read since its last turn, and those of them that are not sent yet."""
    for round in range(60):
        here = slots[:2] if round > 40 else [s for s in slots if chance.random() < 0.85]
        late = [slot for slot in here[1:] if round <= 40 and chance.random() < 0.3]
        for slot in set(slots) - set(here):
            held[slot], ahead[slot] = [], []
        for slot in here:
            steps, [rows] = chance.choice([H, H, chance.randint(1, H)]), swarm.rows(slot)
            assert numbers(rows, 0, len(held[slot] + ahead[slot])) == held[slot] + ahead[slot]
            held[slot] += numbers(rows, len(held[slot]), max(steps, len(ahead[slot])))
            ahead[slot] = numbers(rows, len(held[slot]), chance.choice([0, H]))
        in_hand = [row for slot in here for row in held[slot] + ahead[slot]]
        assert len({*in_hand, *counted}) == len(in_hand) + len(counted)
        swarm.seal({slot: (len(held[slot]),) for slot in here if slot not in late}, late)
        counted += [row for slot in here if slot not in late for row in held.pop(slot)]
    [deal] = swarm.at.deals
    assert dealing.rows_read(deal) == len(counted)
    unread = set(range(len(counted))) - set(counted)
    assert min(unread, default=len(counted)) > len(counted) - 3 * len(slots) * H


@pytest.mark.parametrize(("steps", "most"), [((0, H), 2), (None, 64)], ids=["trainer", "own loop"])
def test_a_false_count_skips_little_and_leaves_the_others_their_rows(steps, most):
    swarm = Swarm(Portion(H))
    swarm.rules = swarm.rules._replace(steps=steps)
    for round in range(50):
        following = numbers(swarm.rows(0)[0], H, H)
        swarm.seal({0: (H,), 1: (2**52, 7)})
        assert numbers(swarm.rows(0)[0], 0, H) == following
        assert dealing.rows_read(swarm.at.deals[0]) == (most + 1) * H * (round + 1)
    assert len(swarm.at.data) < 2000


def test_a_trainer_that_was_late_has_all_its_rows_struck_out():
    swarm = Swarm(Portion(H))
    swarm.rules = swarm.rules._replace(steps=(0, H))
    for _ in range(9):
        swarm.seal({0: (H,)}, late=[1])
    swarm.seal({0: (H,), 1: (10 * H,)})
    assert dealing.rows_read(swarm.at.deals[0]) == 20 * H


def test_a_peer_keeps_to_one_stint_at_a_time():
    swarm, read = Swarm(Portion(H, 1000)), collections.defaultdict(list)
    for _ in range(500):
        for slot in range(3):
            read[slot] += numbers(swarm.rows(slot)[0], 0, H)
        swarm.seal(dict.fromkeys(range(3), (H,)))
    readers = collections.Counter(n for rows in read.values() for n in {r // 1000 for r in rows})
    assert [readers[stint] for stint in range(1, 9)] == [1] * 8


@pytest.fixture
def config(tmp_path):
    """Two corpora, in which a row's first token names its corpus, and the rest the row."""
    for name, size in ("a", 4000), ("b", 1500):
        letters = random.Random(size).choices(name * 4 + "cdefghijklmnopqrstuvwxyz", k=size)
        (tmp_path / f"{name}.txt").write_text(
            "".join(letters).upper() if name == "b" else "".join(letters)
        )
    settings = {"sequence_length": 16, "batch_size": 2, "weights": [3, 1], "reweight": ["9:0,1"]}
    settings["path"] = [str(tmp_path / f"{name}.txt") for name in "ab"]
    values = {"replicas": 1, "sync_every": 3, "data": settings, "out": str(tmp_path / "out")}
    return origin.resolved(updated(Config(), values))


@pytest.mark.parametrize("remote", [False, True])
def test_a_mixture_keeps_its_schedule_and_each_corpus_is_read_through(config, remote, monkeypatch):
    monkeypatch.setattr(reading, "STINT_TOKENS", 1)
    corpus, mesh = data.open_corpus(config.data), build_mesh(config, jax.devices()[:1])
    mixed = {name: dataclasses.replace(part, remote=remote) for name, part in corpus.mixed.items()}
    corpus = dataclasses.replace(corpus, mixed=mixed, remote=remote)
    swarm, seen = Swarm(*(portions := reading.portions(corpus, config, SLOTS))), []
    stints = [portion.stint for portion in portions]
    assert all(stint > 1 for stint in stints) == remote
    peers = [reading.DealtBatches(corpus, config, mesh, slot, SLOTS, stints) for slot in (0, 1)]
    for round in range(9):
        counts = {}
        for slot, batches in enumerate(peers):
            rows, read = swarm.rows(slot), np.zeros(2, np.int64)
            for step in range(3 * round, 3 * round + 3 - 2 * slot):  # One of them is slow.
                batch, read = batches.take(step, rows, read)
                seen += [(step, bytes(row.tolist())) for row in batch.tokens.reshape(2, -1)]
            counts[slot] = tuple(read.tolist())
        swarm.seal(counts)
    assert len({row for _, row in seen}) == len(seen) == 72
    early = sum(row.isupper() for step, row in seen if step < 9)
    assert early == pytest.approx(24 / 4, abs=2)
    assert all(row.isupper() for step, row in seen if step >= 9)
    epochs = peers[0].swarm_epochs(list(map(dealing.rows_read, swarm.at.deals)))
    assert epochs["epoch"] == pytest.approx((48 + early) * 16 / mixed["b"].train_tokens, rel=0.02)
