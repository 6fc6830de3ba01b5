"""What ed5219e and 0783f1b stored. They computed every number here, and none of them may change.

trainer-version-1.tar.gz is a swarm of one peer and 8 rounds, made by `swarm init` and `swarm join`
with --snapshot-every 2. The peer was killed once it had uploaded its payload of round 5.
"""

import json
import re
import tarfile
import time
from pathlib import Path

import jax
import numpy as np
import optax
import pytest

import sparseloco_jax as sl
from scripts.benchmarking.made_up import key_of
from sparseloco_jax import cli, swarm
from sparseloco_jax.errors import UserError
from sparseloco_jax.legacy.swarm import buckets, whole
from sparseloco_jax.legacy.swarm.rounds import EarlierRound, weigh
from sparseloco_jax.swarm import key_files, opening
from sparseloco_jax.swarm.anchor import weights
from sparseloco_jax.swarm.anchor.anchor import method_of
from sparseloco_jax.swarm.opening import open_store
from sparseloco_jax.swarm.protocol import records
from sparseloco_jax.swarm.protocol.records import ONE
from sparseloco_jax.swarm.protocol.verdicts import Measure
from sparseloco_jax.swarm.store.bucket import Bucket
from sparseloco_jax.swarm.store.parts import Summand
from sparseloco_jax.swarm.trainer import runs
from sparseloco_jax.swarm.views import standings, status
from sparseloco_jax.swarm.views.timeline import Timeline
from sparseloco_jax.swarm.views.verify import verify
from sparseloco_jax.transforms.method import Method
from tests.swarm import processes
from tests.swarm.histories import sample
from tests.swarm.simulation import HARMS, Crash, follow, harm, store_of
from tests.swarm.test_anchor import RULES, USABLE, noise
from tests.swarm.version_1 import dumps, patterned, short
from tests.wire.test_message import assert_same, random_payload

pytestmark = pytest.mark.xdist_group("version-1")
SMALL = {"w": np.zeros((2, 4), np.float32)}
KEY = {"key": "key.pem"}


def anchor_of(shapes, k):
    params = {name: jax.ShapeDtypeStruct(shape, np.float32) for name, shape in shapes.items()}
    sender = sl.error_feedback(optax.chain(sl.chunked_top_k(k), sl.quantize(2)))
    method = Method(optax.identity(), sender, optax.sgd(1.0))
    (anchor := whole.WholeAnchor(params, lambda _: method, {})).enter(RULES)
    return anchor, params, method.payloads(params)


def test_a_large_model_keeps_its_name_and_its_parts():
    anchor, *_ = anchor_of({"embed": (32001, 1000), "layers": (7, 1024, 2816), "norm": (1000,)}, 64)
    found = anchor.model[:16], len(anchor.payload_limits), len(anchor.snapshot_limits)
    assert found == ("ef821a21bde1c8d1", 4, 13)


def test_payload_parts_snapshot_parts_and_the_average_keep_their_hashes():
    anchor, params, payloads = anchor_of({"a": (2112, 4096), "b": (64, 64)}, 1024)
    first = b"".join(patterned(x).tobytes() for x in jax.tree.leaves(params))
    anchor.restore(lambda part: b"" if part else first)
    parts = dumps(whole.Strips(payloads), jax.tree.map(patterned, payloads))
    assert anchor.model[:16] == "30a1dd0af0e60a4e"
    assert short(map(records.sha256, parts)) == ["567c57e3611db52f", "df49811eb4fff3ad"]
    assert short(anchor.hashes()) == ["b553f47aa8b46652", "8218090e7592f775", "01354710cba3f3e5"]
    anchor.apply([Summand(parts.__getitem__, ONE // 3, ONE // 7)], [-15] * 6)
    assert short(anchor.hashes()) == ["691397373d01b4bc", "4e5be2d39db4fe70", "e6a955fb3e264d80"]


def test_boasts_and_huge_payloads_are_weighed_as_they_were():
    measures = [Measure(s, (1.0,)) for s in (100, 100, 100, 0, 10**22)]
    weights, clips, _ = weigh(RULES, [10, 10, 10**15, 10, 10], measures)
    assert (weights, clips) == ((ONE // 4, ONE // 4, ONE, 0, 0), (ONE, ONE, ONE, ONE, 0))


def test_the_strips_of_a_journals_payload_are_put_together_again(monkeypatch):
    monkeypatch.setattr(whole, "STRIP_ENTRIES", 100)
    monkeypatch.setattr(whole, "PART_VALUES", 100)
    payloads = [random_payload(format) for format in USABLE if 0 not in format.shape]
    payloads.append(np.arange(300, dtype="f4").reshape(3, 10, 10))
    parts = dumps(strips := whole.Strips(payloads), payloads)
    assert len(parts) > 5
    assert_same(strips.joined(parts), payloads)


@pytest.fixture
def unpack(tmp_path, monkeypatch):
    def unpack(name):
        with tarfile.open(Path(__file__).with_name(f"{name}.tar.gz")) as archive:
            archive.extractall(filter="data")

    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("SPARSELOCO_CACHE", str(tmp_path / "cache"))
    Path("key.pem").write_bytes(key_of("sample").pem())
    return unpack


@pytest.fixture
def stored(unpack):
    unpack("trainer-version-1")


def files(folder="store"):
    found = (path for path in Path(folder).rglob("*") if path.is_file())
    return {str(path.relative_to(folder)): path.read_bytes() for path in found}


def printed(capsys, words):
    capsys.readouterr()
    cli.main(words.split())
    return json.loads(capsys.readouterr().out)


def refusal(capsys, words):
    with pytest.raises(SystemExit, match="2"):
        cli.main(words.split())
    return capsys.readouterr().err


def upgrade():
    cli.main(["swarm", "upgrade", "store", "--key=key.pem"])


def test_status_and_eval_read_a_trainers_bucket_before_and_after_its_upgrade(stored, capsys):
    for step in upgrade, upgrade:
        found = printed(capsys, "swarm status store --json")
        assert (found["round"], found["rounds"], found["peers"][0]["used"]) == (5, 8, 5)
        for words in "eval store", "eval store --data store":
            loss = printed(capsys, f"{words} --sequences 8 --json")["loss"]
            assert loss == pytest.approx(4.452859, abs=1e-4)
        step()


def test_until_its_upgrade_nothing_writes_to_a_bucket_and_each_refusal_names_it(stored, capsys):
    before, peer = files(), "ab" * 32
    for words in "join store", f"admit store {peer}", "amend store --steps 30", "accept store":
        assert "sparseloco swarm upgrade store" in refusal(capsys, f"swarm {words} --key key.pem")
    for words in "prune store", "verify store --repair":
        assert "sparseloco swarm upgrade store" in refusal(capsys, f"swarm {words}")
    swarm.keygen("other.pem")
    assert "Only the founder" in refusal(capsys, "swarm upgrade store --key other.pem")
    Path("other.txt").write_text("Other text. " * 999)
    words = "swarm upgrade store --key key.pem --data.path other.txt"
    assert "not the swarm's data" in refusal(capsys, words)
    assert files() == before


def test_an_upgrade_keeps_all_that_was_stored_and_stops_the_earlier_peers(stored, capsys):
    before, anchors = files(), [runs.load_anchor("store", n).params for n in (4, 5)]
    upgrade()
    after = files()
    assert after[buckets.KEPT] == before.pop("run.json")
    assert before.items() <= after.items()
    assert_same([runs.load_anchor("store", n).params for n in (4, 5)], anchors)
    assert not any(b"corpus.txt" in after[key] for key in after.keys() - {buckets.KEPT})

    def body(key):
        return json.loads(after[key])["body"]

    trainer = body("run.json")["config"]["trainer"]
    assert (trainer["outer"]["learning_rate"], trainer["compress"]["decay"]) == (1.0, 0.95)
    assert body("rounds/5/manifest.0") == body("amendments/1")
    assert body("amendments/1")["settings"] == buckets.STOP
    # ed5219e reads no version that says who founded the swarm.
    found = [(*body(f"members/{n}")["table"].values(), body(f"members/{n}")) for n in (2, 3)]
    assert [(m["revoked"], "founded_by" in b) for m, b in found] == [(True, False), (False, True)]

    Path("store/run.json").write_bytes(after[buckets.KEPT])  # As a peer of 0783f1b would mend it.
    assert "at least" in refusal(capsys, "swarm amend store --key key.pem --steps 2")
    assert "not a milestone" in refusal(capsys, "swarm rollback store --key key.pem --round 4")
    assert files() == after
    words = "swarm amend store --key key.pem --outer.learning-rate 0.5 --score --inner.schedule wsd"
    cli.main(words.split())
    said = capsys.readouterr().out
    assert all(w in said for w in ("From round 6", "learning_rate 1.0 → 0.5", "score False → True"))
    assert "own_data" not in said
    assert [open_store("store").log.rules(n).settings.score for n in (5, 6)] == [False, True]
    cli.main(["swarm", "prune", "store"])
    assert printed(capsys, "swarm verify store --json")["damaged"] == {}
    assert runs.load_anchor("store", 4).round == 4


@pytest.mark.parametrize("command", ["eval", "report"])
def test_a_store_that_has_lost_its_terms_is_still_known_for_a_swarm(stored, capsys, command):
    Path("store/run.json").unlink()
    assert "damaged or missing: run.json" in refusal(capsys, f"{command} store")


@pytest.mark.slow
def test_a_trainer_goes_on_from_its_journal_as_the_release_did(stored):
    upgrade()
    words = ["swarm", "join", "store", "--key=key.pem", "--out=peer", "--log.sample-tokens=0"]
    assert processes.ended(processes.start(cli.main, words)) == 0
    rounds = list(map(json.loads, Path("peer/metrics.jsonl").read_text().splitlines()))[-2:]
    assert [r["train_loss"] for r in rounds] == pytest.approx([4.355332, 4.159271], abs=1e-3)
    assert [peer["used"] for peer in status.report(open_store("store"))["peers"]] == [8]


def test_verify_eval_and_upgrade_name_a_payload_that_has_rotted(stored, capsys):
    assert printed(capsys, "swarm verify store --json")["damaged"] == {}
    [path] = Path("store/rounds/4/payloads").iterdir()
    path.write_bytes(path.read_bytes()[:-1] + b"?")
    for words in "swarm verify store", "eval store", "swarm upgrade store --key key.pem":
        assert f"damaged or missing: {path.relative_to('store')}." in refusal(capsys, words)


def test_a_whole_swarm_and_its_journal_go_on_wherever_the_upgrade_was_cut_short(
    unpack, monkeypatch
):
    unpack("version-1")
    before, create, left = files(), Bucket.create, [0]
    with pytest.raises(UserError, match=r"swarm\.upgrade\(store"):
        swarm.Exchange("store", SMALL, directory="0", **KEY)

    def dying(bucket, key, data):
        if created := create(bucket, key, data):
            left[0] += 1
            raise Crash
        return created

    with monkeypatch.context() as patch:
        patch.setattr(Bucket, "create", dying)
        while True:
            try:
                assert swarm.upgrade("store", SMALL, **KEY) == 3
                break
            except Crash:
                assert status.report(open_store("store"))["round"] == 3
    assert left[0] > 10
    assert before.keys() <= files().keys()
    with swarm.Exchange("store", SMALL, directory="0", **KEY) as exchange:
        params, kept = exchange.join(np.float32(0))
        assert (exchange.round, kept, params["w"].ravel().tolist()) == (3, 2, [-3] + [0] * 7)
        assert exchange.config == {"k": 128, "error_decay": 0.95, "outer_learning_rate": 1.0}
        assert len(open_store("store").log.members.table) == len(store_of(before).log.members.table)


def test_a_sharded_swarm_and_its_journal_go_on(unpack):
    """Of two rounds with save_every=2, so the second payload was recorded with no state."""
    unpack("sharded-version-2")
    like = noise(0, {"w": (512, 128), "bias": (128,)})
    assert swarm.upgrade("store", like, **KEY) == 2
    for _ in range(2):
        with swarm.Exchange("store", like, directory="peer", **KEY) as peer:
            params, kept = peer.join(np.int32(0))
            assert (peer.round, peer.checksum[:16], kept) == (2, "a48d5d4ca1d3b521", 7)
            assert np.abs(params["w"]).sum() == pytest.approx(781)
    assert verify(open_store("store")).damaged == {}


@pytest.mark.parametrize("how", HARMS)
def test_damage_to_any_object_of_ed5219e_is_made_up_for_or_named(unpack, how):
    unpack("version-1")
    objects, like, methods = files(), weights.shapes(SMALL), method_of(None, None)

    def read(objects):
        params, round = opening.read_anchor(store := store_of(objects), like, methods, None)
        return round, params["w"].tolist(), store.log.members

    truth = read(objects)
    # Nothing in such a store shows that these ever existed.
    unprovable = ("members/2", "rounds/2/manifest.0") if how == "lose" else ()
    for key in (key for key in objects if "/present/" not in key and key not in unprovable):
        harm(harmed := dict(objects), key, how)
        try:
            found = read(harmed)
        except UserError as error:
            found = re.search(f"(?s)damaged.*{key}|{key} is damaged", str(error)) and truth
        assert found == truth, key


def test_the_stored_sample_of_a_steered_swarm_still_replays():
    """Two fragments and four rounds; k amended, a rollback to round 2, and a handover."""
    store = store_of(sample("steered-version-1"), key_of("heir").public)
    round, _ = follow(store, kind=EarlierRound)
    assert (round.number, round.agreement.hash[:16]) == (8, "761f83a43942a224")
    assert (round.rules.config, round.rules.rolled_back) == ({"k": 2}, 6)
    assert follow(store, until=4, kind=EarlierRound)[1].updates[-1] == "3 under [('k', 2)]"
    assert verify(store).damaged == {}


def test_the_stored_sample_of_reports_scores_and_files_is_still_read():
    """Three rounds in which a scores above b, and c copies."""
    store = store_of(sample("watched-version-1"))
    found = status.report(store)
    assert (found["train_loss"], found["val_loss"], found["val_round"]) == (1.0, 2.5, 2)
    (timeline := Timeline(store)).read_last(3)
    rows = [(r["name"], r["scored"], r["copies"]) for r in standings.table(timeline)]
    assert rows == [("a", 3, 0), ("b", 3, 0), ("c", 3, 3)]
    assert store.file("tokenizer.json") == b"{}"
    assert store.log.terms.settings.own_data


ADAM = {
    "compressor": lambda config: sl.error_feedback(sl.chunked_top_k(config["k"], 16), 1.0),
    "outer": optax.adam(0.1),
}


@pytest.mark.parametrize("version", [1, 2])
def test_a_swarm_with_an_outer_adam_goes_on_with_its_buffers_milestones_and_history(
    unpack, version
):
    """Five rounds of two fragments, with k amended, a hand-over, and a payload that came late.

    The release that wrote each sample also saved what its peers then held. Version 2 is today's.
    """
    unpack(f"adam-version-{version}")
    for name in "sample", "late", "heir":
        Path(f"{name}.pem").write_bytes(key_of(name).pem())
    like, first = {"w": np.zeros((128, 4), np.float32)}, key_of("sample").public
    with np.load("expected.npz") as saved:
        expected = dict(saved)
    if version == 1:
        assert swarm.upgrade("store", like, key="heir.pem", **ADAM) == 5
    methods = method_of(**ADAM, fragments=2)
    for round in 0, 2, 3, 5:
        params, _ = opening.read_anchor(open_store("store"), weights.shapes(like), methods, round)
        np.testing.assert_array_equal(params["w"], expected[f"anchor{round}"])
    for name, count in ("late", 9), ("sample", 4):
        places = {"directory": name, "key": f"{name}.pem", "founder": first}
        with swarm.Exchange("store", like, **places, **ADAM) as peer:
            params, kept = peer.join(np.int32(0))
            assert (peer.round, kept, peer.config) == (5, count, {"k": 4})
            np.testing.assert_array_equal(peer.anchor["w"], expected["anchor5"])
            np.testing.assert_array_equal(peer.state.error["w"], expected[name])
            np.testing.assert_array_equal(params["w"], expected[f"{name}_weights"])
            if name == "sample":
                peer.send(params, 1, kept)
                peer.receive(params)
                assert swarm.rollback("store", 2, key="heir.pem") == 8
                peer.send(params, 1, kept)
                np.testing.assert_array_equal(peer.receive(params)["w"], expected["anchor2"])
    found = status.report(store := open_store("store"))
    used = {peer["name"]: peer["used"] for peer in found["peers"]}
    assert (found["founder"], used) == (key_of("heir").public, {"founder": 6, "late": 0, "heir": 0})
    assert verify(store).damaged == {}


def test_a_pin_holds_when_the_founder_from_before_the_upgrade_is_named(unpack):
    unpack("adam-version-1")
    Path("heir.pem").write_bytes(key_of("heir").pem())
    like, first = {"w": np.zeros((128, 4), np.float32)}, key_of("sample").public
    swarm.upgrade("store", like, key="heir.pem", **ADAM)
    with pytest.raises(UserError, match="no effect"):
        swarm.amend("store", key="heir.pem", config={"outer_learning_rate": 0.5})
    for named in first, None:
        swarm.Exchange("store", like, directory="sample", founder=named, **KEY, **ADAM).close()
    swarm.create("other", like, **KEY)
    with pytest.raises(UserError, match="tampered"):
        key_files.check_pin(Path("sample"), open_store("other").log, "store", first)


def test_an_undecided_payload_that_was_recorded_with_no_state_still_counts(unpack):
    """0783f1b wrote it in strips, with save_every=2, in a file that says version 2."""
    unpack("unusual-version-1")
    like, end = {"w": np.zeros((128, 4), np.float32)}, time.monotonic() + 30
    assert swarm.upgrade("sent", like, **KEY) == 1
    swarm.amend("sent", settings={"quorum": 1}, **KEY)
    options = {"directory": "sent-peer", "stop": lambda: time.monotonic() > end}
    with swarm.Exchange("sent", like, **options, **KEY) as peer:
        peer.join()
        assert peer.round == 2
    assert [peer["used"] for peer in status.report(open_store("sent"))["peers"]] == [2]


def test_a_swarm_with_huge_chunks_and_a_bfloat16_momentum_goes_on_as_the_release_did(unpack):
    """0783f1b ran two rounds of two fragments, and then two more for these sums."""
    unpack("unusual-version-1")
    like = {"a": np.zeros((256, 256), np.float32), "b": np.zeros((64, 64), np.float32)}
    sender = sl.error_feedback(optax.chain(sl.chunked_top_k(20000, 2**16), sl.quantize(2)))
    chains = {"compressor": sender, "outer": optax.sgd(0.7, 0.9, accumulator_dtype="bfloat16")}
    assert swarm.upgrade("odd", like, **KEY, **chains) == 2
    with swarm.Exchange("odd", like, directory="odd-peer", **KEY, **chains) as peer:
        params, _ = peer.join()
        for _ in range(2):
            peer.send(params := jax.tree.map(every_seventh_raised, params), 1)
            params = peer.receive(params)
        sums = [np.abs(x).sum() for x in peer.anchor.values()]
    assert sums == pytest.approx([31772.69, 1599.14], rel=1e-4)


def every_seventh_raised(x):
    return x + np.float32(np.arange(x.size) % 7 == 0).reshape(x.shape)
