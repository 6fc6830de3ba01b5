"""Rot and loss in the store, in simulated time."""

import functools
import re
import tracemalloc

import pytest
from msgspec.structs import replace

from scripts.benchmarking.made_up import Direct, Tally, key_of
from sparseloco_jax.errors import UserError
from sparseloco_jax.swarm import founder
from sparseloco_jax.swarm.protocol import records, repairs
from sparseloco_jax.swarm.protocol.records import Damaged
from sparseloco_jax.swarm.store.store import Store
from sparseloco_jax.swarm.views import status
from sparseloco_jax.swarm.views.verify import verify
from tests.swarm import simulation
from tests.swarm.simulation import HARMS, Crash, harm, store_of
from tests.swarm.test_protocol import (
    changed,
    contributors,
    never_uploaded,
    once,
    spoil_round_1,
    swarm,
)


def follow(objects, key=None):
    round, _ = simulation.follow(store_of(objects, writes=bool(key)), key)
    return round.agreement.hash, round.log.members


@functools.cache
def _finished(snapshot_every):
    world, _ = swarm(2, rounds=3, snapshot_every=snapshot_every)
    world.add("gone", starts=10**6)
    world.run(until=1000).revoke("gone")
    return world.objects


def finished(snapshot_every=100):
    return dict(_finished(snapshot_every))


def attempt(function, objects):
    try:
        return function(objects)
    except UserError as error:
        return str(error)


def first(objects, fragment):
    return min((key for key in objects if fragment in key), key=lambda key: (len(key), key))


@pytest.mark.parametrize(
    "how",
    [
        "flip",
        "lose",
        pytest.param("cut", marks=pytest.mark.slow),
        pytest.param("empty", marks=pytest.mark.slow),
    ],
)
@pytest.mark.parametrize("every", [100, 2])
def test_damage_to_any_object_is_made_up_for_or_named(how, every):
    whole = finished(every)
    truth, recovered = follow(whole), 0
    assert (verify(store_of(whole)).damaged, verify(store_of(whole)).ignored) == ({}, {})
    history = [key for key in whole if not re.search("/(present/|tickets/|hint)", key)]
    for key in history:
        harm(objects := dict(whole), key, how)
        before = dict(objects)
        found, named = attempt(follow, objects), f"(?s)damaged.*{key}|{key} is damaged"
        assert found == truth or re.search(named, str(found)), (key, found)
        recovered += found == truth
        found = attempt(lambda o: status.report(store_of(o))["round"], objects)
        assert found == 3 or re.search(named, str(found)), (key, found)
        found = attempt(lambda o: verify(store_of(o)).damaged, objects)
        assert key in str(found)
        assert objects == before
    assert recovered >= (12 if every == 100 else 19)


@pytest.mark.parametrize("how", HARMS)
def test_a_joiner_writes_nothing_into_a_round_that_was_decided(how):
    for fragment in (
        "1/manifest",
        "1/payloads",
        "parts/1",
        "2/manifest",
    ):
        objects = finished()
        harm(objects, key := first(objects, fragment), how)
        before = dict(objects)
        with pytest.raises(Damaged, match=key):
            follow(objects, key_of("p1"))
        assert objects == before


def test_whole_rounds_that_are_lost_are_noticed():
    objects = {k: v for k, v in finished().items() if not re.match("rounds/[12]/", k)}
    with pytest.raises(Damaged, match=r"rounds/1/manifest\.0"):
        follow(objects)
    assert list(verify(store_of(objects)).damaged) == [f"rounds/{n}/manifest.0" for n in (2, 1)]


def test_no_flipped_bit_undoes_a_revocation_or_passes_for_another_release():
    whole = finished()
    for key in "log/5", "run.json":
        for place in [*range(0, 100), *range(100, len(whole[key]), 13)]:
            data = bytearray(whole[key])
            data[place] ^= 1
            objects = whole | {key: bytes(data)}
            with pytest.raises(UserError, match=f"damaged.*{key}|{key} is damaged"):
                store_of(objects | {f"copies/{key}": b""})
            assert not store_of(objects, writes=True).log.members.admits(key_of("gone").public)
            assert objects == whole


@pytest.mark.parametrize("how", HARMS)
@pytest.mark.parametrize(
    "fragment", ["1/manifest", "2/manifest", "1/payloads", "parts/2", "run.json", "log/3"]
)
def test_a_running_peer_puts_back_what_a_restarted_one_needs(how, fragment):
    world, nodes = swarm(2, rounds=5, snapshot_every=100)
    good = {}

    def strike(node):
        node.sleep(20)
        key = first(world.objects, fragment)
        good[key] = world.objects[key]
        harm(world.objects, key, how)
        if fragment == "run.json":  # Without it nobody can even ask, so it is checked unasked.
            node.sleep(300)
        raise Crash

    nodes[1].hook = once("create", "rounds/3/payloads", strike)
    world.run().check()
    assert len(good) == 1
    assert good.items() <= world.objects.items()
    assert [m.attempt for m in world.manifests()] == [0] * 5


@pytest.mark.parametrize("starts", [10, 100])
def test_a_running_peer_makes_up_for_a_damaged_snapshot(starts):
    world, (steady, late) = swarm(2, rounds=30, quorum=1, snapshot_every=100)
    steady.step, late.starts = 2, starts
    world.at(starts - 1, lambda: harm(world.objects, first(world.objects, "snapshots/0"), "flip"))
    world.run().check()
    assert "p1" in contributors(world)[10]


def test_a_swarm_that_waits_for_a_peer_gives_it_a_snapshot():
    world, nodes = swarm(2, snapshot_every=100)

    def strike(_):
        del world.objects["snapshots/0/index"]
        raise Crash

    nodes[1].hook = once("create", "rounds/3/payloads", strike)
    assert "snapshots/3/index" in world.run(until=1000).check().objects


def test_verify_can_ask_for_repairs():
    world, _ = swarm(2, rounds=15, snapshot_every=100)

    def strike():
        for fragment in "0/manifest", "parts/1", "copies/log/2":
            harm(world.objects, first(world.objects, fragment), "flip")
        assert len(damaged := verify(world.store).damaged) == 3
        assert world.store.run(repairs.post_to_all(world.log, list(damaged)))

    world.at(20, strike)
    assert verify(world.run().check().store).damaged == {}


@pytest.mark.parametrize("how", HARMS)
@pytest.mark.parametrize("fragment", ["1/payloads", "parts/1"])
def test_a_payload_that_is_harmed_before_its_round_ends_is_sent_again(how, fragment):
    world, nodes = swarm(2, rounds=3)

    def strike(node):
        node.sleep(30)
        harm(world.objects, first(world.objects, fragment), how)

    nodes[1].hook = once("create", "rounds/1/present", strike)
    world.run(until=200).check()
    assert contributors(world) == [{"p0", "p1"}] * 3


@pytest.mark.parametrize("quorum", [1, 2])
@pytest.mark.parametrize("anew", [False, True])
def test_peers_stop_when_their_store_is_emptied(quorum, anew):
    world, nodes = swarm(2, rounds=1000, quorum=quorum)

    def empty():
        world.objects.clear()
        if anew:
            founder.found(
                Store(Direct(world.objects)), world.founder, Tally(), world.log.terms.settings
            )

    world.at(11, empty)
    world.run(until=150)
    assert all(("another swarm" if anew else "emptied") in node.refused for node in nodes)


def test_a_store_that_went_back_in_time_is_refused_by_a_peer_that_knows_better():
    world, [node] = swarm(1, quorum=1, snapshot_every=100)

    def restore(_):
        for key in [key for key in world.objects if re.match("rounds/[2-9]", key)]:
            del world.objects[key]
        raise Crash

    node.hook = once("create", "rounds/4/payloads", restore)
    world.run()
    assert re.search(r"rounds/2/manifest\.0.*reached round 4", node.refused)


def test_a_bad_peer_cannot_make_an_open_round_look_damaged():
    world, _ = swarm(2, snapshot_every=100)
    bad = world.add("bad", starts=10**6).key
    run, late = world.log.terms.id, world.add("late", starts=3, step=0.2)
    for round in 2, 3, 50:
        claim = records.sign(records.Presence(run, round, "a" * 64, "a" * 64), bad)
        world.objects[records.manifest_key(round - 1, 0)] = b"junk"
        world.objects |= {records.present_key(round, n.key.public): claim for n in world.nodes[2:]}
    world.objects["log/5"] = world.objects["log/4"].replace(b'"number":4', b'"number":5')
    world.run(until=1000).check(but=[world.nodes[2]])
    assert [m.attempt for m in world.manifests()] == [0, 1, 1, 0, 0, 0]
    assert follow(world.objects)[0] == late.round.agreement.hash


@pytest.mark.parametrize("spoil", [lambda m: changed(m, clip=1), never_uploaded])
def test_an_invalid_manifest_in_the_history_is_no_damage(monkeypatch, spoil):
    spoil_round_1(monkeypatch, spoil)
    world, nodes = swarm(2, rounds=3, snapshot_every=100)
    world.objects["rounds/2/manifest.0"] = b"junk"
    objects = world.run().check().objects
    assert follow(objects)[0] == nodes[0].round.agreement.hash
    assert verify(store_of(objects)).damaged == {}
    del objects["rounds/2/manifest.0"]  # Nobody needs it.
    assert follow(objects)[0] == nodes[0].round.agreement.hash
    harm(objects, "rounds/1/manifest.1", "flip")
    with pytest.raises(Damaged, match=r"rounds/1/manifest\.1"):
        follow(objects)


def test_a_second_valid_manifest_does_not_stand_in_for_a_damaged_one():
    objects = finished()
    manifest = records.open_signed(objects["rounds/2/manifest.0"], records.Manifest)[0]
    objects["rounds/2/manifest.1"] = records.sign(replace(manifest, attempt=1), key_of("p1"))
    harm(objects, "rounds/2/manifest.0", "flip")
    with pytest.raises(Damaged, match=r"rounds/2/manifest\.0"):
        follow(objects)


def test_pruning_removes_only_names_that_a_swarm_writes():
    world, _ = swarm(2, rounds=9)
    others = ["leases/flat.pdf", "parts/0/bolt", "rounds/0/notes", "snapshots/0/a.jpg", "probes/x"]
    others += ["rounds/1/payloads/list.csv", "rounds/1/present/list.csv"]
    world.objects |= dict.fromkeys(others, b"mine")
    objects = world.run().check().objects
    assert "snapshots/0/index" not in objects
    assert sorted(key for key in objects if objects[key] == b"mine") == sorted(others)
    with pytest.raises(UserError, match="snapshots/7/index looks like the remains"):
        founder.require_empty(Store(Direct({"snapshots/7/index": b"mine"})))


@pytest.mark.parametrize(
    "bomb", [b"[" + b"[]," * 10**6 + b"[]]", b"[" * 900 + b"]" * 900], ids=["wide", "deep"]
)
def test_json_that_is_built_to_hurt_is_refused_before_it_is_parsed(bomb):
    objects, founder = finished(), key_of("p0")
    body = store_of(objects).log.terms.data.replace(b'"config":{}', b'"config":{"a":%b}' % bomb)
    signature = founder.sign(b"sparseloco 2\n" + body)
    head = f'{{"format":2,"signer":"{founder.public}","signature":"{signature}","body":'
    objects["run.json"] = objects["copies/run.json"] = head.encode() + body + b"}"
    tracemalloc.start()
    with pytest.raises(UserError, match=r"run\.json.*too many lists"):
        store_of(objects)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 3 * len(bomb) + 10**5


@pytest.mark.parametrize(("step", "most"), [(0.2, 450), (120, 300)])
def test_a_peer_that_waits_or_trains_for_an_hour_lists_a_few_hundred_times(step, most):
    world, nodes = swarm(2, rounds=10**4)
    nodes[0].step = nodes[1].step = step
    if step < 1:
        nodes[1].hook = once("create", "rounds/2/present", lambda node: node.sleep(10**4))
    assert world.run(until=3600).nodes[0].requests["keys"] < most, nodes[0].requests
