"""Amendments, rollbacks, milestones and handovers, in the simulation."""

import collections
import fnmatch
import functools
import itertools
import json

import msgspec
import pytest

from scripts.benchmarking.made_up import key_of
from sparseloco_jax.errors import UserError
from sparseloco_jax.swarm import founder, opening
from sparseloco_jax.swarm.founder import revision
from sparseloco_jax.swarm.protocol import amending, evidence, membership, records, repairs
from sparseloco_jax.swarm.protocol.records import Damaged, Rollback
from sparseloco_jax.swarm.protocol.rules import History
from sparseloco_jax.swarm.protocol.settings import Settings
from sparseloco_jax.swarm.store import snapshots
from sparseloco_jax.swarm.store.policies import policy
from sparseloco_jax.swarm.store.store import Store
from sparseloco_jax.swarm.views.verify import verify
from tests.swarm.histories import terms_of
from tests.swarm.simulation import HARMS, Crash, Node, World, follow, harm, store_of


def amend(world, back_to=None, key=None, **changes):
    store, key = store_of(world.objects, writes=True), key or world.founder
    return founder.steer(store, key, revision(**changes), back_to)


def state_at(objects, round=None):
    return follow(store_of(objects), until=round)[1].updates


def do(store, command, *arguments):
    return store.run(command(store.log, *arguments))


def swarm(peers=2, **options):
    world = World(**options)
    for n in range(peers):
        world.add(f"p{n}", step=0.2)
    return world


def again(world, until=10**5):
    """Starts the peers anew, with their journals."""
    for node in world.nodes:
        node.finished, node.starts = False, world.now
    world.over = False
    return world.run(world.now + until)


def check(world):
    """All agree, and since the last rollback each update is applied once or is in a buffer."""
    peers = [node for node in world.nodes if type(node) is Node]
    history, applied = store_of(world.objects).log.history, state_at(world.objects)
    assert [(node.name, node.refused) for node in peers if not node.finished] == []
    assert {round for round, seen in world.states.items() if len(seen) > 1} == set()
    last = history.rollback()
    start, before = (last.start, state_at(world.objects, last.rollback.round)) if last else (0, [])
    assert applied[: len(before)] == before
    assert [m.round for m in world.manifests()] == list(range(start, history.rules(10**6).rounds))
    for node in peers:
        assert node.shared.updates == applied
        ours = [update for update in applied[len(before) :] if update.startswith(node.name + "/")]
        assert sorted(ours + node.buffer) == sorted(
            u for u in node.made if node.made_in[u] >= start
        )
    return applied


class Founder(Node):
    """Gives its commands over the same bad connection as a peer's, and may die in any of them."""

    def _process(self):
        while self.plan:
            pause, back_to, changes = self.plan.pop(0)
            self.sleep(pause)
            try:
                store = opening.opened(Store(self, self), writes=True)
                founder.steer(store, self.key, revision(**changes), back_to=back_to)
            except Damaged:
                raise
            except UserError as error:
                self.said.append(str(error))
        self.finished = True


def steered(seed):
    faults = {"failures": 0.05, "stalls": 0.002, "crashes": 0.004}
    terms = {"config": {"k": 1}, "fragments": 1 + seed % 2}
    world = World(seed, rounds=6, quorum=2, cap=3, milestone_every=2, terms=terms, **faults)
    pick, sealing = world.random, set()

    def meet(node, operation, key):
        """One founder holds its amendment back until a sealer is about to write the same object."""
        if operation == "create" and "/manifest." in key:
            if type(node) is Node:
                sealing.add(key)
                node.sleep(pick.uniform(0, 0.2))
            deadline = world.now + 20
            while node.name == "a" and key not in sealing and world.now < deadline:
                node.sleep(0.1)

    for n in range(pick.randint(2, 3)):
        starts, step = pick.choice([0, 0, 30]), pick.choice([0.2, 0.25, 1])
        world.add(f"p{n}", starts=starts, step=step, hook=meet)
    for name in "ab":  # Two commands at a time race with each other too.
        world.nodes.append(founder := Founder(world, name, world.founder, hook=meet))
        choices = [
            (None, {"k": pick.randint(2, 4096)}),
            (None, {"rounds": 8, "outer_learning_rate": pick.random()}),
            (None, {"settings": {"quorum": pick.randint(1, 2), "clip": 1 + pick.random()}}),
            (pick.choice([0, 2]), {}),
        ]
        founder.plan = [(pick.uniform(0, 20), *pick.choice(choices)) for _ in range(2)]
    return again(world.run())  # For those that ended before the last amendment.


@pytest.mark.parametrize("first", [0, *(pytest.param(n, marks=pytest.mark.slow) for n in (8, 16))])
def test_amendments_and_rollbacks_race_with_sealing(first):
    seen = collections.Counter()
    for seed in range(first, first + 8):
        try:
            check(world := steered(seed))
            assert verify(store_of(world.objects)).damaged == {}
        except AssertionError as error:
            raise AssertionError(f"seed {seed}") from error
        seen.update(bool(a.rollback) for a in store_of(world.objects).log.amendments)
        writers = collections.defaultdict(set)
        for key, data in world.objects.written:
            writers[key].add(b'"log/amendment"' in data)
        seen["races"] += sum(len(kinds) > 1 for kinds in writers.values())
    assert min(seen[True], seen[False], seen["races"]) > 0, seen


@pytest.fixture(scope="module")
def storied():
    """A swarm that was amended, rolled back from its end, handed over and extended."""
    world = swarm(rounds=7, milestone_every=3, terms={"config": {"k": 1}})
    world.at(3, lambda: amend(world, k=2))
    world.run()
    world.left = state_at(world.objects), dict(world.objects)
    assert amend(world, back_to=3).start == 8
    world.rolled = state_at(world.objects), dict(world.objects)
    do(again(world).store, membership.offer, world.founder, key_of("heir").public)
    do(world.store, membership.accept, key_of("heir"))
    assert amend(world, key=key_of("heir"), rounds=15, k=3).start == 12
    return again(world)


def test_history_replays_under_the_rules_of_its_day(storied):
    first = store_of(storied.objects).log.amendments[0].start
    ks = {0: 1, 1: 1, 2: 1} | dict.fromkeys(range(first, 3), 2)
    ks |= dict.fromkeys(range(8, 12), 2) | dict.fromkeys(range(12, 15), 3)
    assert 0 < first < 3
    assert [u for u in check(storied) if " under " in u] == [
        f"{round} under [('k', {k})]" for round, k in ks.items()
    ]


def test_a_rollback_destroys_nothing_and_pruning_keeps_what_it_left(storied):
    (left, before), (rolled, after) = storied.left, storied.rolled
    assert before.items() <= after.items()
    assert rolled == state_at(storied.objects, 3) == state_at(storied.objects, 8) != left
    assert state_at(storied.objects, 7) == left
    assert list(storied.store.run(evidence.stored_snapshots())) == [0, 3, 6, 9, 12, 14]
    payloads = {int(key.split("/")[1]) for key in storied.objects if "/payloads/" in key}
    assert payloads == {6, 12, 13, 14}
    for round, why in (4, "no longer kept.*0, 3, 6, 9, 12"), (16, "it is at round 15"):
        with pytest.raises(UserError, match=why):
            state_at(storied.objects, round)


@pytest.mark.parametrize(
    ("changes", "why"),
    [
        ({"k": 3}, "change nothing"),
        ({"k": 5000}, "from 1 to 4096"),
        ({"outer_learning_rate": -1}, "above 0"),
        ({"outer_learning_rate": float("nan")}, "plain JSON"),
        ({"rounds": 14}, "at least 15"),
        ({"settings": {"slots": 64}}, "slots cannot change"),
        ({"settings": {"quorum": 21}}, "never be met"),
        ({"settings": {"qourum": 1}}, "Did you mean quorum"),
        ({"config": {"trainer": {}}}, "uses it itself"),
        ({"back_to": 14}, "not a milestone.*0, 3, 6, 9, 12"),
        ({"k": 4, "key": key_of("p0")}, "Only the founder"),
    ],
)
def test_a_refused_amendment_changes_nothing_and_says_why(storied, changes, why):
    before = dict(storied.objects)
    with pytest.raises((UserError, ValueError), match=why):
        amend(storied, **{"key": key_of("heir")} | changes)
    assert storied.objects == before


@pytest.mark.parametrize("how", HARMS)
def test_any_one_object_of_the_founders_may_be_harmed_and_verify_names_it(storied, how):
    store, whole = store_of(storied.objects), state_at(storied.objects)
    assert vars(verify(store)) == {"round": 15, "damaged": {}, "ignored": {}, "joinable": True}
    places = [records.manifest_key(a.round, a.attempt) for a in store.log.amendments]
    for key in *places[1:], "log/8", "copies/log/5", "log/6", "log/7", "run.json":
        harm(objects := dict(storied.objects), key, how)
        assert state_at(objects) == whole
        assert list(verify(store_of(objects)).damaged) == [key]


def test_a_log_that_is_damaged_twice_or_a_rotten_milestone_is_named(storied):
    for name in "log/3", "log/5", "log/6", "log/7":
        objects = dict(storied.objects)
        for key in name, f"copies/{name}":
            harm(objects, key, "flip")
        with pytest.raises(Damaged, match=name):
            store_of(objects)
    objects = dict(storied.objects)
    harm(objects, key := storied.store.run(evidence.stored_snapshots())[9][0], "lose")
    assert list(verify(store_of(objects)).damaged) == [key]
    with pytest.raises(Damaged, match=key):
        founder.steer(store_of(objects), key_of("heir"), revision(), back_to=9)


@pytest.mark.parametrize("signer", ["p0", "p1"])
def test_neither_a_peer_nor_the_former_founder_can_amend_or_admit(storied, signer):
    log, objects, key = store_of(storied.objects).log, dict(storied.objects), key_of(signer)
    forged = records.sign(amending.draft(log.history, log.head, 15, 0, revision(rounds=99)), key)
    revoked = {p: msgspec.structs.replace(m, revoked=True) for p, m in log.members.table.items()}
    objects |= dict.fromkeys(["log/9", "rounds/15/manifest.0"], forged)
    objects["log/10"] = records.sign(
        records.Membership(*log.following(records.Membership), revoked), key
    )
    assert state_at(objects) == state_at(storied.objects)
    heirs = store_of(objects, writes=True)
    assert (heirs.log.rules(15).finished, heirs.log.members) == (True, log.members)
    made = founder.steer(heirs, key_of("heir"), revision(rounds=16))
    assert (made.number, made.attempt, store_of(objects).log.rules(15).rounds) == (4, 1, 16)


def test_nothing_else_that_the_founder_has_signed_passes_for_an_entry_of_its_log():
    world = swarm(rounds=2).run()
    world.revoke("p1")
    before = store_of(world.objects).log
    signed = [data for data in world.objects.values() if world.founder.public.encode() in data]
    world.objects |= {f"log/{5 + n}": data for n, data in enumerate(signed) if b"\n" not in data}
    after = store_of(world.objects).log
    assert (after.members, after.held) == (before.members, before.held)
    world.admit(key_of("new").public)
    assert store_of(world.objects).log.members.admits(key_of("new").public)


def test_an_admission_that_overtakes_an_amendment_on_its_way_to_the_log_loses_neither():
    world = swarm(rounds=2)
    amend(world, rounds=3)
    del world.objects["log/4"], world.objects["copies/log/4"]
    early = store_of(world.objects)
    early.run(evidence.attempts(early.log, 0))
    world.admit(key_of("guest").public)
    check(world.run())
    world.revoke("p1")
    early.run(early.log.refresh())
    for log in early.log, store_of(world.objects).log:
        assert (log.rules(2).rounds, log.members) == (3, world.log.members)
        assert log.members.version == 5


def test_a_hand_over_holds_only_once_the_new_key_has_accepted_it():
    world, heir, other = swarm(), key_of("heir"), key_of("other")

    def afresh():
        return store_of(world.objects, writes=True)

    do(afresh(), membership.offer, world.founder, other.public)
    do(afresh(), membership.revoke, world.founder, "p1")
    amend(world, rounds=9)
    stale = afresh()
    do(afresh(), membership.offer, world.founder, world.founder.public)
    with pytest.raises(UserError, match="not offered"):
        do(stale, membership.accept, other)

    do(afresh(), membership.offer, world.founder, heir.public)
    amend(world, rounds=10)
    with pytest.raises(UserError, match="not by"):
        store_of(world.objects, heir.public)
    with pytest.raises(UserError, match="not offered"):
        do(afresh(), membership.accept, other)
    do(afresh(), membership.accept, heir)
    with pytest.raises(UserError, match="Only the founder"):
        do(afresh(), membership.offer, world.founder, other.public)

    do(afresh(), membership.offer, heir, other.public)
    do(afresh(), membership.accept, other)
    for key in world.founder, heir, other:
        log = store_of(world.objects, key.public).log
        assert log.founders == [world.founder.public, heir.public, other.public]
        assert (log.rules(9).rounds, log.members.admits(key_of("p1").public)) == (10, False)
    assert vars(verify(afresh())) == {"round": 0, "damaged": {}, "ignored": {}, "joinable": True}


def test_a_key_that_was_offered_nothing_cannot_take_the_swarm():
    world, thief = swarm(), key_of("p1")
    do(world.store, membership.offer, world.founder, key_of("heir").public)
    taken = records.Handover(*world.log.following(records.Handover), thief.public)
    world.objects["log/5"] = records.sign(taken, thief)
    assert store_of(world.objects).log.founder == world.founder.public
    do(store_of(world.objects, writes=True), membership.accept, key_of("heir"))
    assert store_of(world.objects).log.founder == key_of("heir").public


def as_written(record, key, change):
    """Signed, as a later release might have it."""
    change(body := json.loads(record.data))
    return records.sign(records.parse(json.dumps(body, indent=1).encode(), records.Record), key)


@pytest.mark.parametrize(
    ("place", "change"),
    [
        ("rounds/0/manifest.0", lambda body: body["settings"].update(novelty=1)),
        ("rounds/0/manifest.0", lambda body: body.update(novelty=1)),
        ("log/4", lambda body: body.update(kind="log/novelty")),
    ],
)
def test_a_record_of_the_founders_that_this_release_does_not_understand_is_refused(place, change):
    world = swarm()
    amendment = amending.draft(world.log.history, world.log.head, 0, 0, revision(rounds=9))
    world.objects[place] = as_written(amendment, world.founder, change)
    assert all("Install a newer one" in node.refused for node in world.run().nodes)


def test_a_peers_records_count_as_they_are_stored_whatever_fields_they_gain(monkeypatch):
    def data(record):
        return b'{ "novelty": 1, ' + msgspec.json.encode(record)[1:]

    for kind in records.Offer, records.Manifest, records.Presence:
        monkeypatch.setattr(kind, "data", functools.cached_property(data), raising=False)
        kind.data.__set_name__(kind, "data")
    world = swarm(rounds=3, snapshot_every=100).run().check()
    monkeypatch.undo()
    assert b"novelty" in world.objects["rounds/1/manifest.0"]
    assert state_at(world.objects) == world.nodes[0].shared.updates
    assert verify(store_of(world.objects)).damaged == {}


def test_a_lower_quorum_frees_a_swarm_that_is_stuck():
    world = swarm(rounds=2, quorum=3)
    world.at(500, lambda: amend(world, settings={"quorum": 2}))
    check(world.run(until=600))
    assert world.now > 500


def test_an_amendment_holds_though_its_founder_dies_after_the_first_write():
    world = swarm(rounds=2)
    amend(world, rounds=3)
    del world.objects["log/4"], world.objects["copies/log/4"]
    check(world.run())
    assert len(world.manifests()) == 3
    assert verify(store_of(world.objects)).damaged == {}


def test_a_milestone_is_written_though_its_sealer_never_does():
    world, skipped = swarm(rounds=8, milestone_every=3, snapshot_every=100), []
    write = snapshots.Frozen.write

    def failing_once(frozen, store):
        skipped.append(frozen.snapshot.position.round)
        return len(skipped) > 1 and write(frozen, store)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(snapshots.Frozen, "write", failing_once)
        world.add("p2", step=0.2)
        world.run()
    assert skipped[:2] == [3, 3]
    assert do(world.store, evidence.milestones) == [0, 3, 6]


@pytest.mark.parametrize(("rounds", "quorum"), [(4, 2), (12, 2), (12, 3)])
def test_a_milestone_outlives_the_death_of_every_peer_that_held_it(rounds, quorum):
    """In the last round, ahead of later snapshots, and in a swarm that then stands still."""
    world = World(rounds=rounds, milestone_every=3, snapshot_every=1, quorum=quorum)
    deaths = []

    def power_cut(node, operation, key):
        if node.name not in deaths and (
            deaths or (operation, key[:12]) == ("create", "snapshots/3/")
        ):
            deaths.append(node.name)
            raise SystemExit if node.name == "p2" else Crash

    for n in range(quorum):
        world.add(f"p{n}", step=0.2, hook=power_cut, seals=n == 0)
    world.run(until=600)
    assert len(deaths) == quorum
    assert do(world.store, evidence.milestones) == [*range(0, rounds if quorum == 2 else 4, 3)]
    assert state_at(world.objects, 3)


def test_a_later_snapshot_waits_for_a_milestone_that_is_missing(monkeypatch):
    """Or joiners would start after it, and what leads to it would be pruned."""

    def dying(_, operation, key):
        if operation == "create" and key.startswith("snapshots/3/"):
            raise SystemExit

    monkeypatch.setattr(snapshots.Publisher, "stall", lambda *_: None)
    world = World(rounds=6, milestone_every=3, snapshot_every=1)
    world.add("p0", step=0.2, hook=dying)
    others = [world.add(name, step=0.2, seals=False) for name in ("p1", "p2")]
    world.at(300, lambda: world.admit(others[0].key.public, seals=True))
    world.run()
    indexes = [key for key, _ in world.objects.written if key.endswith("/index")]
    assert list(dict.fromkeys(indexes)) == list(map(records.snapshot_key, range(6)))


def test_by_default_a_few_snapshots_are_milestones_however_long_the_swarm_runs():
    kept = [round for round in range(10**4) if Settings().keeps(round)]
    assert kept[:14] == [0, 10, 20, 30, 40, 50, 60, 70, 80, 100, 120, 140, 160, 200]
    assert len(kept) == 36
    assert all(Settings(snapshot_every=7).keeps(n) == (n in (0, 14, 28)) for n in range(30))
    world = swarm(rounds=15, milestone_every=None).run()
    assert do(world.store, evidence.milestones) == [0, 10]
    assert amend(world, back_to=10).start == 16
    check(again(world))


def test_a_milestone_that_is_gone_without_a_trace_is_named():
    objects = swarm(rounds=8, milestone_every=3).run().objects
    for key in [key for key in objects if key.startswith("snapshots/3/")]:
        del objects[key]
    assert set(verify(store_of(objects)).damaged) == {"snapshots/3/index"}


def test_peers_need_no_right_to_delete_and_a_pruner_makes_up_for_it():
    def refuse(_, operation, key):
        if operation == "delete":
            raise UserError("403")

    world = World(rounds=24, snapshot_every=1)
    nodes = [world.add(f"p{n}", step=0.01, hook=refuse) for n in range(2)]
    world.run().check()
    assert len((store := world.store).run(evidence.stored_snapshots())) == 24
    assert snapshots.prune(world.store, 23, store.delete) > 100
    assert list(store.run(evidence.stored_snapshots())) == [22, 23]
    assert state_at(world.objects) == nodes[0].shared.updates


def test_peers_under_their_policy_outlast_what_only_the_founder_may_write():
    [writable] = (s["Resource"] for s in policy("s3://b", "peer")["Statement"][2:])

    def enforce(_, operation, key):
        may = any(fnmatch.fnmatch(f"arn:aws:s3:::b/{key}", pattern) for pattern in writable)
        if operation == "delete" or (operation in ("create", "replace") and not may):
            raise UserError("403")

    def strike():
        del world.objects["log/2"]
        assert do(store_of(world.objects), repairs.post_to_all, ["run.json", "log/2"])

    world = World(rounds=2, snapshot_every=100)
    nodes = [world.add(f"p{n}", step=0.2, hook=enforce) for n in range(2)]
    amend(world, rounds=9)
    del world.objects["log/4"], world.objects["copies/log/4"]
    world.at(3, strike)
    world.run()
    assert [(node.finished, node.refused) for node in nodes] == [(True, None)] * 2
    assert len(world.manifests()) == 9
    assert state_at(world.objects) == nodes[0].shared.updates


def test_every_peer_takes_its_turn_at_every_fragment():
    world = swarm(4, rounds=8, cap=2, terms={"fragments": 2}).run().check()
    turns = [(m.round % 2, c.offer.peer) for m in world.manifests() for c in m.contributions]
    assert list(collections.Counter(turns).values()) == [2] * 8
    assert world.nodes[0].round.agreement.tokens == 16 * 10 // 2


def trainers(steps, sync_every, fragments):
    config = {"trainer": {"steps": steps, "sync_every": sync_every, "fragments": fragments}}
    rounds = (-(-steps // sync_every) + (fragments > 1)) * fragments
    return History(
        terms_of(rounds=rounds, round_tokens=100 * sync_every, config=config, fragments=fragments)
    )


def amended(history, round, rollback=None, **trainer):
    made = amending.draft(history, "0" * 64, round, 0, revision(config=trainer), rollback)
    return History(history.terms, [*history.amendments, made])


@pytest.mark.parametrize("fragments", [1, 2, 3])
def test_each_step_is_taken_once_and_sent_once_in_each_fragment(fragments):
    history = amended(trainers(23, 5, fragments), fragments, sync_every=7)
    history = amended(history, history.rules(99).rounds, steps=40, sync_every=4)
    all_rules = list(itertools.takewhile(lambda r: not r.finished, map(history.rules, range(99))))
    assert [step for rules in all_rules for step in range(*rules.steps)] == list(range(40))
    assert len(all_rules) % fragments == 0
    for fragment in range(fragments) if fragments > 1 else ():
        assert sum(rules.round_tokens for rules in all_rules[fragment::fragments]) == 4000
    ends = {1: [5], 2: [3, 5], 3: [2, 4, 5]}[fragments]
    assert [rules.steps[1] for rules in all_rules[:fragments]] == ends
    later = amended(history, len(all_rules), inner={"learning_rate": 0.5})
    assert later.rules(len(all_rules)).finished


def test_a_rollback_takes_the_schedule_back_too():
    history = amended(trainers(20, 4, 2), 8, Rollback(4, "0" * 64, 0, 1, 4))
    first = history.rules(10)
    assert [history.skips(round) for round in range(7, 11)] == [False, True, True, False]
    assert (first.steps, first.round_tokens, first.rolled_back, first.rounds) == (
        (8, 10),
        200,
        10,
        18,
    )
    assert amending.describe(history, history.amendments[0]) == [
        "back to round 4",
        "rounds 12 → 18",
    ]


@pytest.mark.parametrize(
    ("changes", "why"),
    [
        ({"steps": 11}, "at least 12"),
        ({"sync_every": 1}, "at most sync_every"),
        ({"compress": {"k": 5000}}, "at most compress.chunk_size"),
        ({"outer": {"momentum": 0.9}}, "outer.momentum cannot be amended"),
        ({"data": {"weights": [1, 2]}}, "mixes no corpora"),
        ({"inner": {"decay_steps": 3}}, "no effect"),
    ],
)
def test_a_trainers_swarm_refuses_what_its_peers_could_not_follow(changes, why):
    with pytest.raises(UserError, match=why):
        amended(trainers(20, 4, 2), 4, **changes)


def test_a_new_mixture_begins_at_the_step_that_its_round_does():
    history = trainers(20, 4, 2)
    history.terms.config["trainer"]["data"] = {"path": ["a", "b"], "weights": [1, 1]}
    history = amended(history, 3, data={"weights": [0, 3]})
    assert history.rules(4).config["trainer"]["data"]["reweight"] == ["8:0.0,3.0"]
