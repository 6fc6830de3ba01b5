"""One situation at a time, in simulated time."""

import collections
import json

import pytest
from msgspec.structs import replace

from scripts.benchmarking.made_up import Tally, key_of, write_snapshot
from sparseloco_jax.swarm.protocol import judging, membership, records, weighing
from sparseloco_jax.swarm.protocol.round import Round
from sparseloco_jax.swarm.protocol.sealing import OpenRound
from sparseloco_jax.swarm.store import snapshots
from sparseloco_jax.swarm.store.store import Store
from sparseloco_jax.swarm.views import status, verify
from tests.swarm.simulation import STRIDED, THINNED, Crash, World, store_of


def swarm(peers=3, **settings):
    world = World(**settings)
    return world, [world.add(f"p{n}", step=0.2) for n in range(peers)]


def once(operation, fragment, action):
    """A hook that acts before the first request that matches."""
    done = []

    def hook(node, this, key):
        if this == operation and fragment in key and not done:
            done.append(key)
            action(node)

    return hook


def contributors(world):
    name = world.log.members.name
    return [{name(c.offer.peer) for c in m.contributions if c.weight} for m in world.manifests()]


def test_a_healthy_swarm_uses_everyone_and_waits_out_no_grace():
    world, _ = swarm(grace=1000)
    for node in world.nodes:
        node.step = 0.01
    world.run().check()
    assert contributors(world) == [{"p0", "p1", "p2"}] * 6
    assert world.now < 1000


def test_a_swarm_below_quorum_waits_and_says_why():
    world, (first, second) = swarm(2)
    second.starts = 500
    world.run().check()
    assert first.said[:1] == [
        "Round 0 waits for a quorum: 1 of 2 payloads have arrived. "
        "Away, or their payloads were invalid: p1."
    ]


def test_a_peer_waits_for_admission_and_says_how_to_get_it():
    world, _ = swarm(1)
    guest = world.add("guest", admit=False)
    world.at(100, lambda: world.admit(guest.key.public))
    world.run().check()
    assert f"swarm admit STORE {guest.key.public}" in guest.said[0]


def test_a_slower_peer_takes_fewer_steps_and_is_weighted_by_them():
    world, nodes = swarm()
    nodes[2].step = 4
    world.run().check()
    assert nodes[0].steps == [10] * 6
    assert max(nodes[2].steps) <= 4
    for manifest in world.manifests():
        assert len(manifest.contributions) == 3
        assert all(c.weight == 2**16 * c.offer.tokens // 10 for c in manifest.contributions)


def test_a_peer_that_cuts_its_own_round_short_hurries_nobody():
    world, (steady, brief) = swarm(2)
    steady.step, brief.tamper = 3, lambda pending: pending._replace(tokens=1)
    world.run().check()
    assert steady.steps == [10] * 6


@pytest.mark.parametrize(("peers", "rusher"), [(2, 0), (2, 1), (3, 0), (5, 4)])
def test_a_peer_that_sends_at_once_hurries_nobody(peers, rusher):
    world = World(rounds=3)
    nodes = [world.add(f"p{n}", step=0.001 if n == rusher else 30) for n in range(peers)]
    world.run().check()
    assert [node.steps for node in nodes] == [[10] * 3] * peers
    assert all(len(names) == peers for names in contributors(world))


def test_with_a_quorum_of_one_a_slower_cluster_is_hurried_and_never_late():
    world, (fast, slow) = swarm(2, quorum=1)
    slow.step = 4
    world.run().check()
    assert contributors(world) == [{"p0", "p1"}] * 6
    assert (fast.steps, max(slow.steps) < 10) == ([10] * 6, True)


def test_a_sealer_that_cuts_its_rounds_short_waits_as_long_as_a_full_one_takes():
    world = World(rounds=3)
    brief, _ = world.add("p0", step=3), world.add("rusher", step=0.001, seals=False)
    steady = world.add("steady", step=28, seals=False)
    brief.tamper = lambda pending: pending._replace(tokens=1, training_ms=30_000)
    world.run().check()
    assert steady.steps == [10] * 3
    assert all("steady" in names for names in contributors(world))


def test_peers_say_that_the_only_sealer_is_away_and_go_on_when_it_comes():
    world = World(rounds=3)
    world.add("p0", starts=500)
    guests = [world.add(name, seals=False) for name in "ab"]
    world.run().check()
    for guest in guests:
        assert "waits for a peer that may seal it: p0 (away)." in "".join(guest.said)


def test_20_sealers_learn_the_winner_at_once_from_a_store_that_takes_one_write_a_second():
    world, seen = World(), set()
    world.write_gap = 1.0
    for node in (world.add(f"p{n}", admit=False) for n in range(20)):
        node.live = lambda n=node: seen.add(Store(n, n).create("manifest", n.name.encode(), 9))
    assert world.run().now < 1
    assert len(seen) == 1


def test_renaming_a_peer_keeps_its_rights():
    world, _ = swarm(1)
    guest = world.add("guest", seals=False).key.public
    assert not world.admit(guest, "renamed").seals


def test_the_grace_period_grows_with_the_rounds():
    world, nodes = swarm(grace=8)
    for node in nodes:
        node.step = 20
    nodes[2].hook = lambda n, op, key: op == "create" and "/payloads/" in key and n.sleep(25)
    world.run().check()
    assert contributors(world)[0] == {"p0", "p1"}
    assert contributors(world)[-1] == {"p0", "p1", "p2"}
    assert world.reasons("p2") == {"late"}


def test_32_peers_take_fair_turns_and_requests_grow_only_with_the_cap():
    requests = {}
    for cap in (5, 10, 20):
        world, nodes = swarm(32, rounds=4, cap=cap, grace=60, snapshot_every=100)
        for node in nodes:
            node.hook = once("create", "rounds/0/present", lambda node: node.requests.clear())
        world.run().check()
        turns = collections.Counter(name for names in contributors(world) for name in names)
        assert turns.total() == 4 * cap
        assert {turns[node.name] for node in nodes} == {4 * cap // 32, 4 * cap // 32 + 1}
        requests[cap] = max(node.requests.total() for node in nodes) / 4
    # A payload here has two parts, and its ticket takes up to 7 requests.
    assert all(count <= 2 * cap + 30 for cap, count in requests.items()), requests


def test_two_peers_sealing_at_once_follow_the_winner():
    world, nodes = swarm(2)
    tried = collections.Counter()

    def meet(node, operation, key):
        if operation == "create" and "manifest" in key:
            tried[key] += 1
            while tried[key] < 2:
                node.sleep(0.1)

    nodes[0].hook = nodes[1].hook = meet
    world.run().check()
    assert list(tried.values()) == [2] * 6


def test_a_peer_that_wakes_after_its_round_was_pruned_learns_what_became_of_its_payload():
    for moment, used in (("create", "payloads/"), False), (("get", "rounds/1/payloads"), True):
        world, nodes = swarm(rounds=10)
        nodes[2].step = 0.01
        nodes[2].hook = once(*moment, lambda node: node.sleep(5000))
        world.run().check()
        assert "was pruned" in nodes[2].said[-1]
        assert (nodes[2].buffer == []) == used


def test_pruning_keeps_two_snapshots_their_payloads_and_every_manifest():
    world, _ = swarm(rounds=9)
    keys = [key.split("/") for key in world.run().check().objects]
    assert {k[1] for k in keys if k[0] == "snapshots"} == {"6", "8", "hint"}
    assert {k[1] for k in keys if k[0] == "parts" or "payloads" in k} == {"6", "7", "8"}
    assert {k[1] for k in keys if k[-1] == "manifest.0"} == set(map(str, range(9)))


@pytest.mark.parametrize(("rounds", "kept"), [(12, True), (2 * snapshots.LEASE + 4, False)])
def test_what_a_joiner_is_downloading_is_kept_until_its_lease_runs_out(rounds, kept):
    world, nodes = swarm(rounds=rounds)
    first_part = f"snapshots/0/{Tally().hashes()[0]}"
    nodes[2].hook = once("get", first_part, lambda node: node.sleep(5000))
    world.run().check()
    assert ("snapshots/0/index" in world.objects) == kept
    assert not [key for key in world.objects if key.startswith("leases/")]


def changed(manifest, **changes):
    first, *rest = manifest.contributions
    return replace(manifest, contributions=(replace(first, **changes), *rest))


def signed(offer, name):
    return dict(zip(("body", "signature"), offer.signed(key_of(name)), strict=True))


def spoil_round_1(monkeypatch, spoil):
    draft = OpenRound.draft

    def spoiled(*arguments):
        manifest = yield from draft(*arguments)
        return spoil(manifest) if (manifest.round, manifest.attempt) == (1, 0) else manifest

    monkeypatch.setattr(OpenRound, "draft", spoiled)


def never_uploaded(manifest):
    def fake(contribution):
        name = next(n for n in ("p0", "p1", "p2") if key_of(n).public == contribution.offer.peer)
        offer = replace(contribution.offer, content="a" * 64)
        return replace(contribution, **signed(offer, name))

    return replace(manifest, contributions=tuple(map(fake, manifest.contributions)))


@pytest.mark.parametrize(
    ("spoil", "reason"),
    [
        (lambda m: changed(m, weight=2**20), "wrong weights"),
        (lambda m: changed(m, weight=0), "wrong weights"),
        (lambda m: changed(m, clip=1), "wrong weights"),
        (lambda m: replace(m, trusted="b" * 64), "as trusted"),
        (lambda m: replace(m, trusted=None), "as trusted"),
        (lambda m: replace(m, exponents=(5, 5)), "wrong weights"),
        (lambda m: changed(m, signature="00" * 64), "forged payload"),
        (lambda m: replace(m, contributions=m.contributions[:1]), "below the quorum"),
        (lambda m: replace(m, contributions=m.contributions * 2), "twice"),
        (lambda m: replace(m, parent="b" * 64), "another round or state"),
        (lambda m: replace(m, previous="b" * 64), "follows another"),
        (lambda m: replace(m, round=m.round - 1), "another run, round"),
        (lambda m: replace(m, members=99), "does not exist"),
        (lambda m: replace(m, members=m.members - 1), "not admitted|outdated|may not seal"),
        (lambda m: replace(m, membership="b" * 64), "does not exist"),
        (lambda m: replace(m, amendments="b" * 64), "does not exist"),
        (never_uploaded, "missing"),
    ],
)
def test_an_invalid_manifest_passes_the_decision_to_the_next_attempt(monkeypatch, spoil, reason):
    spoil_round_1(monkeypatch, spoil)
    world, nodes = swarm(rounds=3, snapshot_every=100)
    nodes[2].starts = 1000 if reason == "missing" else 0
    world.run().check()
    assert [m.attempt for m in world.manifests()] == [0, 1, 0]
    [note] = world.reasons(None)
    assert any(part in note for part in reason.split("|"))


def seal_round_1_with(monkeypatch, spoil):
    seal = Round._seal

    def spoiled(round, manifest, signatures):
        first = (manifest.round, manifest.attempt) == (1, 0)
        return seal(
            round, *(spoil(round, manifest) if first else manifest, {} if first else signatures)
        )

    monkeypatch.setattr(Round, "_seal", spoiled)


def at_its_rate(round, manifest):
    return replace(manifest, rate=weighing.rate(round.rules, round.log.members, manifest))


@pytest.mark.parametrize("terms", [STRIDED, THINNED], ids=["strided", "thinned"])
@pytest.mark.parametrize(
    ("spoil", "without_a_model"),
    [
        (lambda _, m: replace(m, rate=2 * m.rate), True),
        (lambda _, m: replace(m, rate=None), True),
        (lambda r, m: at_its_rate(r, changed(m, length=2.0)), True),
        (lambda r, m: at_its_rate(r, replace(m, norm=2 * m.norm)), False),
    ],
)
def test_a_false_rate_is_passed_over(monkeypatch, terms, spoil, without_a_model):
    seal_round_1_with(monkeypatch, spoil)
    world = World(rounds=3, snapshot_every=100, terms=terms)
    for n in range(3):
        world.add(f"p{n}", step=0.2, seals=n == 0)
    world.run().check()
    assert world.reasons(None) == {"manifest 0 was invalid: wrong rate"}
    ignored = verify.verify(store_of(world.objects)).ignored
    assert ignored == ({"rounds/1/manifest.0": "wrong rate"} if without_a_model else {})


def test_with_keep_contributors_download_only_the_average_and_verify_needs_only_that():
    world, asked = World(terms=THINNED, rounds=3, snapshot_every=100), set()
    world.add("p0")
    for name in "ab":
        world.add(name, seals=False).hook = lambda _, how, key: how == "get" and asked.add(key)
    world.run().check()
    assert {key.split("/")[2].split("-")[0] for key in asked if "parts/" in key} == {"average.0"}
    parts = [key for key in world.objects if key.startswith("parts/1/")]
    for key in parts:
        del world.objects[key]
    assert set(verify.verify(store_of(world.objects)).damaged) == {
        k for k in parts if "average" in k
    }


def test_without_the_founder_an_average_needs_most_sealers_and_each_recomputes_it(monkeypatch):
    class Lying(Tally):
        def thin(self, *_):
            return enumerate(self.parts_of(["poison"]))

    world = World(terms=THINNED, rounds=3, snapshot_every=100)
    liar, *honest = (world.add(name, step=0.2) for name in ("liar", "s1", "s2", "s3"))
    liar.step, honest[2].starts = 0.01, 500
    liar.hook = lambda node, *_: setattr(node.shared, "__class__", Lying)
    seen = []
    world.at(
        499, lambda: seen.append((status.report(store_of(world.objects))["round"], *honest[0].said))
    )
    # In round 1, whoever seals leaves the others' signatures out.
    seal_round_1_with(monkeypatch, lambda _, manifest: manifest)
    world.run().check()
    assert "poison" not in liar.shared.updates
    assert any(liar.key.public in key for key in world.objects if "0/proposals/" in key)
    assert seen[0][0] == 0
    assert "waits for the founder or most of the peers that may seal it" in seen[0][-1]
    [reason] = world.reasons(None)
    assert reason.endswith("signed by neither the founder nor most of the sealers")

    signed = records.parse(world.objects["rounds/0/manifest.0"], records.Signed)
    assert {signed.signer, *dict(signed.cosigned)} == {node.key.public for node in honest}
    (first, signature), (second, _) = signed.cosigned
    [heir] = (node.key for node in honest if node.key.public == signed.signer)
    world.store.run(membership.offer(world.log, world.founder, heir.public))
    world.store.run(membership.accept(world.log, heir))  # It makes no earlier signature enough.
    for cosigned in [(first, signature)] * 2, [(first, signature), (second, signature)]:
        data = replace(signed, cosigned=cosigned).data
        with pytest.raises(records.Invalid):
            world.store.run(judging.attested(world.log, data, 0, 0))


def test_junk_and_manifests_by_peers_that_may_not_seal_are_passed_over():
    world, _ = swarm(2)
    world.add("guest", seals=False)
    empty = records.Manifest(world.log.terms.id, 0, 2, "0" * 64, "0" * 64, 4, (), (), ())
    junk = [b"", b"[" * 10**5, records.sign(empty, key_of("guest"))]
    world.objects |= {records.manifest_key(0, n): data for n, data in enumerate(junk)}
    world.objects |= {"log/5": b"junk", "log/99": b"", "snapshots/7/index": b"{}"}
    world.run().check()
    assert world.manifests()[0].attempt == 3
    assert "manifest 2 was invalid: its signer may not seal" in world.reasons(None)


def test_forged_and_replayed_payloads_neither_count_nor_crowd_out_their_victim():
    world, nodes = swarm(snapshot_every=100)
    victim = nodes[2].key.public

    def plant(_):
        [(key, old)] = [i for i in world.objects.items() if f"0/payloads/{victim}" in i[0]]
        line, _, part = old.partition(b"\n")
        header = records.parse(line, records.Header)
        offer = replace(header.offer, round=1)
        forged = replace(header, **signed(offer, "outsider"))
        world.objects[key.replace("rounds/0", "rounds/1")] = old
        world.objects[offer.key] = forged.data + b"\n" + part
        world.objects[offer.key.replace(victim, key_of("outsider").public)] = old
        nodes[2].sleep(3)

    nodes[2].hook = once("create", "rounds/1/present", plant)
    world.run().check()
    assert contributors(world)[1] == {"p0", "p1", "p2"}
    assert world.reasons("p2") == set()
    assert world.reasons(None) == {
        f"an object under p2's name: {reason}"
        for reason in ("replayed from another round or run", "bad signature")
    }
    assert world.reasons("outsider") == {"not admitted"}


def test_a_revoked_peer_is_told_and_counts_no_more_even_if_it_ignores_that():
    for obeys in True, False:
        world, nodes = swarm()
        revoke = once("create", "rounds/2/present", lambda _, w=world: w.revoke("p2"))

        def hook(node, *request, obeys=obeys, revoke=revoke):
            revoke(node, *request)
            if not obeys and hasattr(node, "round"):
                node.round._admitted = lambda: node.key

        nodes[2].hook, nodes[2].step = hook, 0.01
        world.run().check(but=[nodes[2]] if obeys else [])
        assert contributors(world)[2:] == [{"p0", "p1"}] * 4
        assert "revoked" in (nodes[2].refused if obeys else world.reasons("p2"))


def test_of_two_processes_with_one_key_one_is_stopped():
    world, nodes = swarm(2, rounds=8)
    nodes[0].step = 0.4  # So that both twins deliver before a round can be sealed.
    twins = [nodes[1], world.add("twin", key="p1", step=0.2)]
    [stopped] = [node for node in world.run().nodes if node.refused]
    world.check(but=[stopped])
    assert stopped in twins
    assert "Another process is training with this key" in stopped.refused
    assert world.reasons("p1") == {"a second payload under one key"}


@pytest.mark.parametrize("peers", [2, 3])
def test_a_peer_whose_state_was_damaged_reloads(peers):
    world, nodes = swarm(peers)

    def damage(node):
        node.shared.updates = [*node.shared.updates, "flipped bit"]

    nodes[1].hook = once("create", "rounds/2/payloads", damage)
    world.run()
    assert len(world.states.pop(3)) == 2
    world.check()
    assert "flipped bit" not in nodes[1].shared.updates
    assert any("reloading" in line for line in nodes[1].said)


def test_a_snapshot_that_no_quorum_signed_or_that_is_damaged_is_not_loaded():
    world, _ = swarm(2, rounds=5)
    late = world.add("late", starts=1000)

    def spoil():
        fake = Tally()
        fake.updates = ["poison"]
        real = records.parse(world.objects["snapshots/4/index"], records.Snapshot)
        position = replace(real.position, round=3, state=records.root(fake.hashes()))
        write_snapshot(world.store, fake, position)
        world.objects[f"snapshots/4/{real.parts[1]}"] = json.dumps(["poison"]).encode()

    world.at(999, spoil)
    world.run().check()
    assert "poison" not in late.shared.updates


def test_a_crash_before_any_request_of_a_round_loses_nothing():
    for nth in range(45):
        world, nodes = swarm(2, rounds=4)

        def crash(node, *_, nth=nth):
            if node.requests.total() == 25 + nth:
                node.requests["crash"] += 1
                raise Crash

        nodes[0].hook = crash
        world.run().check()
        assert nodes[0].requests["crash"] == 1


def test_a_peer_with_another_model_or_protocol_is_refused():
    world, nodes = swarm()
    nodes[2].hook = lambda node, *_: setattr(node.shared, "model", "f" * 64)
    world.run().check(but=[nodes[2]])
    assert "are not the swarm's" in nodes[2].refused

    world, nodes = swarm(1)
    world.objects |= dict.fromkeys(["run.json", "copies/run.json"], b'{"format": 3, "new": true}')
    assert "version 3 of the protocol" in world.run().nodes[0].refused
