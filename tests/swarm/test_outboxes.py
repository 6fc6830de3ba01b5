"""Contributors that write only to an outbox, in the seeded simulation."""

import collections
import re

import msgspec
import numpy as np
import pytest
from msgspec.structs import replace

from scripts.benchmarking.made_up import Scribe, key_of
from sparseloco_jax.swarm.protocol import outboxes, ratings, records, tickets
from sparseloco_jax.swarm.protocol.records import NOT_ITS_TURN, Listing
from sparseloco_jax.swarm.protocol.sealing import OpenRound
from tests.swarm import strangers
from tests.swarm.simulation import THINNED, Crash, World, harm
from tests.swarm.strangers import Member, Trainer, contributor
from tests.swarm.test_protocol import never_uploaded, once, spoil_round_1

SLOW = pytest.mark.slow


def world_of(*names, seed=0, sealers=1, **options):
    world = World(seed, **{"rounds": 4} | options)
    for n in range(sealers):
        world.add(f"p{n}", kind=Member)
    for name in names:
        contributor(world, name)
    return world


def turns(world):
    names = world.log.members.name
    return collections.Counter(
        names(c.offer.peer) for m in world.manifests() for c in m.contributions if c.weight
    )


@pytest.mark.parametrize("seed", [0, *(pytest.param(n, marks=SLOW) for n in range(1, 5))])
def test_friends_and_strangers_agree_through_failures_stalls_and_crashes(seed):
    faults = {"failures": 0.05, "stalls": 0.001, "crashes": 0.001}
    world = world_of("a", "b", seed=seed, sealers=2, quorum=3, rounds=5, **faults)
    world.add("friend", seals=False)
    contributor(world, "late", starts=50)
    world.run(1500).check()


@pytest.mark.parametrize(
    ("serve", "reason"),
    [
        (strangers.deletes, "outbox: a part is missing, empty or oversized"),
        (strangers.swaps, "outbox: a part is truncated or altered"),
        (strangers.floods, "late"),
        (strangers.stalls, "late"),
        (strangers.equivocates, "a second payload under one key"),
    ],
)
def test_a_hostile_outbox_neither_stops_nor_splits_the_others(serve, reason):
    world = world_of("a", sealers=2, quorum=3)
    bad = contributor(world, "bad", serve=serve)
    world.run(until=200).check(but=[bad])
    assert reason in world.reasons("bad")
    written = {key for key, _ in world.objects.written if bad.key.public in key}
    assert len(written) < 4 * 40


def test_with_keep_a_sole_sealer_stores_only_the_average_even_across_a_crash():
    def crash(_):
        raise Crash

    world = world_of("a", "b", quorum=3, terms=THINNED)
    world.nodes[0].hook = once("create", "rounds/1/manifest", crash)
    world.run(1000).check()
    assert set(turns(world).values()) == {4}
    stored = {
        key.split("/")[2].split("-")[0] for key, _ in world.objects.written if "parts/" in key
    }
    assert stored == {"average.0", key_of("p0").public}


def test_with_keep_an_outbox_cannot_keep_the_sealers_from_signing_one_average():
    world = world_of("a", sealers=0, quorum=3, terms=THINNED)
    first, _ = (world.add(name, kind=Member) for name in ("s1", "s2"))

    def serve(node, name, data, reader, seconds):
        other = strangers.equivocates(node, name, data, reader, seconds)
        return data if reader is first else other

    bad = contributor(world, "bad", serve=serve)
    world.run(until=300).check(but=[bad])


def test_a_sealer_does_not_race_itself_for_a_list_of_tickets():
    world = world_of(*"abcdefgh", quorum=9, rounds=2).run().check()
    lists = [key for key, _ in world.objects.written if re.search(r"/tickets/\d+$", key)]
    assert len(lists) <= len(set(lists)) + 2  # Its own payload's ticket is taken apart.


def test_a_payload_is_public_only_once_its_ticket_is_listed():
    class Watched(dict):
        def __setitem__(self, name, data):
            if name.startswith("parts/"):
                line = self[outboxes.OFFER].partition(b"\n")[0]
                offer = records.parse(line, records.Header).offer
                listed.append(world.store.run(tickets.order(offer.round)).keys())
                assert (offer.peer, offer.content) in listed[-1]
            super().__setitem__(name, data)

    world, listed = world_of("a"), []
    world.nodes[1].outbox = Watched()
    world.run(1500).check()
    assert len(listed) == 2 * 4


def test_strangers_cannot_sign_that_an_open_round_is_decided():
    def lies(node, name, data, *_):
        ahead = world.nodes[0].round.number + int(world.now) % 2
        return records.sign(records.Presence(world.log.terms.id, ahead, *["a" * 64] * 2), node.key)

    world = world_of("a")
    liars = [contributor(world, name, serve=lies) for name in "xyz"]
    world.run(1000).check(but=liars)
    assert not [k for k, _ in world.objects.written if any(n.key.public in k for n in liars)]


def test_an_offer_too_deep_for_a_manifest_is_refused():
    def deep(node, name, data, *_):
        if name != outboxes.OFFER or not data:
            return data
        header = records.parse(data.partition(b"\n")[0], records.Header)
        body = header.offer.data[:-1] + b',"x":' + b"[" * 100 + b"]" * 100 + b"}"
        signature = node.key.sign(records.message(body))
        return records.Header(msgspec.Raw(body), signature, header.parts).data

    world = world_of("a", rounds=1)
    bad = contributor(world, "bad", serve=deep)
    world.run(1500).check(but=[bad])
    assert "too deeply" in "".join(world.reasons("bad"))


def test_an_outbox_that_keeps_all_waiting_is_soon_waited_for_no_more():
    world = world_of("a", rounds=12, grace=40)
    bad = contributor(world, "bad", serve=lambda _, name, x, *__: None if name == "offer" else x)
    world.run(1500).check(but=[bad])
    assert world.now < 12 * 20 + 5 * 40


def test_over_the_cap_only_those_that_are_asked_upload_and_all_get_turns():
    world = world_of(*"abcd", cap=2, rounds=5).run(1500).check()
    assert len(turns(world)) == 5
    assert turns(world)["p0"] == 5
    assert world.reasons("a") == {NOT_ITS_TURN}
    uploads = [key for key, _ in world.objects.written if "/payloads/" in key]
    assert len(set(uploads)) <= 5 * 3 + 2


def test_silent_outboxes_in_every_place_do_not_keep_the_quorum_away():
    world = world_of("a", cap=2, rounds=3)
    silent = [contributor(world, name, serve=strangers.stalls) for name in "wxyz"]
    world.run(3000).check(but=silent)


def test_a_contributor_waits_for_a_sealer_to_pass_over_a_false_manifest(monkeypatch):
    spoil_round_1(monkeypatch, never_uploaded)
    world = world_of("p1", "p2", quorum=3).run(1500).check()
    assert [m.attempt for m in world.manifests()] == [0, 1, 0, 0]


def test_a_contributor_that_meets_damage_goes_on_from_the_next_snapshot():
    world = world_of("a", rounds=6, snapshot_every=4)
    late = contributor(world, "late", starts=30)
    world.at(29, lambda: harm(world.objects, "rounds/0/manifest.0", "flip"))
    world.run(1500).check()
    assert any("keeps trying" in text for text in late.said)


def test_a_sealer_keeps_a_slow_joiners_snapshot_for_it():
    def slow(node, operation, key):
        if key.startswith("snapshots/0/") and "index" not in key:
            node.sleep(40)
            assert key in world.objects

    world = world_of("a", rounds=10, snapshot_every=1)
    late = contributor(world, "late", starts=5, hook=slow)
    world.run(1500).check()
    assert turns(world)["late"]
    assert not [key for key in world.objects if key.startswith("leases/")], late.said


def test_the_best_rated_get_most_places_and_newcomers_the_rest():
    names = [f"p{n}" for n in range(12)]
    scribe, standings = Scribe(names, cap=8), ratings.Standings()
    for _ in range(ratings.TRIAL):
        scribe.seal(names[:8], scores={name: float(n) for n, name in enumerate(names)})
    scribe.store.run(standings.read(scribe.log, scribe.at.round))
    listing = Listing.of()._replace(present={key_of(name).public for name in names})
    found = OpenRound(scribe.log, scribe.log.rules(10), scribe.at, listing, {}, standings)
    order = list(map(scribe.log.members.name, found.active))
    assert order[:5] == ["p7", "p6", "p5", "p4", "p3"]
    assert set(order[5:9]) == set(names[8:])


@pytest.mark.parametrize("signal", [0, 3])
def test_work_is_doubted_only_where_the_checks_tell_it_from_chance(signal):
    scribe, standings = Scribe([f"p{n}" for n in range(8)]), ratings.Standings()
    scribe.seal(scribe.keys)
    first = scribe.log.open(scribe.objects["rounds/0/manifest.0"], records.Manifest)[0]
    random, doubted = np.random.default_rng(0), collections.Counter()
    for _ in range(100):
        shown = (random.normal(size=8) + signal * (np.arange(8) > 0)).tolist()
        counted = [replace(c, shown=x) for c, x in zip(first.contributions, shown, strict=True)]
        standings.add(replace(first, contributions=tuple(counted)))
        works = (standings.work(c.offer.peer, bool, "") for c in counted)
        doubted.update(n > 0 for n, work in enumerate(works) if work < 0.5)
    assert doubted[True] < 7
    assert doubted[False] > 70 if signal else doubted[False] < 5


def after_rounds(shown, standings=None):
    """Standings after four rounds in which peers show so much. The first is the trusted one."""
    scribe, standings = Scribe(list(shown)), standings or ratings.Standings()
    scribe.seal(shown)
    first = scribe.log.open(scribe.objects["rounds/0/manifest.0"], records.Manifest)[0]
    by_key = {key_of(name).public: value for name, value in shown.items()}
    counted = (
        replace(c, weight=0)
        if (x := by_key[c.offer.peer]) is None
        else replace(c, score=x, shown=x)
        for c in first.contributions
    )
    empty = tuple(records.Exclusion(peer, "empty") for peer, x in by_key.items() if x is None)
    manifest = replace(
        first, contributions=tuple(counted), exclusions=empty, trusted=next(iter(by_key))
    )
    for round in range(4):
        standings.add(replace(manifest, round=round))
    return standings


@pytest.mark.parametrize("honest", [1, 2, 3, 4])
def test_a_peer_that_shows_far_more_work_puts_no_other_in_doubt(honest):
    names = [f"p{n}" for n in range(honest)]
    standings = after_rounds(dict.fromkeys(names, 1.0) | {"inflated": 50.0})
    assert {standings.work(key_of(n).public, bool, key_of("p0").public) for n in names} == {1}


def test_revoked_keys_do_not_turn_the_check_of_work_off():
    standings, (founder, rider) = None, (key_of(name).public for name in ("p0", "rider"))
    for name in *"abcdef", "rider":
        standings = after_rounds({"p0": 1.0, name: 0.0}, standings)
    assert standings.work(rider, [founder, rider].__contains__, founder) == 0


def test_an_empty_payload_ranks_last_and_counts_as_a_miss():
    standings, key = after_rounds({"p0": 2.0, "p1": 1.0, "empty": None}), key_of("empty").public
    assert standings.of(key).scored == 4
    assert standings.of(key).value < standings.of(key_of("p1").public).value
    assert standings.rests(key, 5)


def test_a_slow_outbox_is_given_longer_and_asked_for_each_part_until_it_comes():
    def slow(node, name, data, reader, seconds):
        if name == "parts/1":
            node.sleep(min(seconds, 45))
            if seconds < 45:
                raise records.Invalid("too slow")
        return data

    world = world_of(rounds=1)
    contributor(world, "slow", serve=slow)
    world.run(300).check()


@SLOW
def test_four_hostile_outboxes_among_twelve_cost_no_loss():
    def in_turn(first):
        return lambda node, *request: strangers.HOSTILE[(first + node.round.number) % 5](
            node, *request
        )

    alone, world = (strangers.training(0, 8, 2, rounds=15, quorum=9) for _ in range(2))
    for n in range(4):
        contributor(world, f"bad{n}", Trainer, serve=in_turn(n))
    for one in alone.run(1000), world.run(2000):
        assert all(node.finished for node in one.nodes[:10])
        assert all(len(seen) == 1 for seen in one.states.values())
    losses = [one.nodes[0].shared.loss for one in (alone, world)]
    assert losses[0] < 0.5 * strangers.Linear().loss
    assert losses[1] == pytest.approx(losses[0], rel=0.01)


@SLOW
@pytest.mark.parametrize("seed", range(5))
def test_free_riders_are_rated_below_every_honest_peer(seed):
    world = strangers.training(seed, 7, rounds=30, quorum=5)
    for name, rides in strangers.RIDERS.items():
        contributor(world, name, Trainer, rides=rides, seed=seed)
    rated = strangers.standings(world.run(1500))
    riders = {name: rated.pop(name) for name in strangers.RIDERS}
    assert max(x.value for x in riders.values()) < min(x.value for x in rated.values())
    assert all(turns(world)[name] >= 28 for name in rated)
    # A step that is blown up shows some work, so that rider is rated low, but often counts.
    assert all(turns(world)[name] < 25 for name in riders.keys() - {"tenth"})
