"""Status, the page's data, ratings and the server."""

import base64
import collections
import csv
import http.client
import json
import math
import random
import time
import zlib

import pytest

from scripts.benchmarking.made_up import START, Direct, Scribe, admit
from sparseloco_jax import cli
from sparseloco_jax.swarm.protocol import membership, ratings, records
from sparseloco_jax.swarm.store import reports
from sparseloco_jax.swarm.store.bucket import Bucket
from sparseloco_jax.swarm.views import status
from sparseloco_jax.swarm.views.overview import Overview
from sparseloco_jax.swarm.views.server import Watcher
from sparseloco_jax.swarm.views.timeline import Mark
from tests.swarm.histories import Dated, at_work, deliver, story


def whole(scribe):
    overview = Overview(scribe.reader(), "store")
    while not overview.whole:
        overview.read_more()
    return overview.data()


def test_status_gives_the_median_loss_the_tokens_the_time_left_and_the_last_sight():
    scribe = Scribe(["a", "b", "c", "gone"], 40, Dated())
    for n in range(30):
        here = ["a", "b", "c", "gone"][: 4 if n < 5 else 3]
        scribe.seal(here)
        for name, loss in zip(here, [2.0, 2.5, -900.0, 2.0], strict=False):
            scribe.report(name, train_loss=loss, **({"val_loss": loss + 1} if n == 19 else {}))
    scribe.present("a")
    found = status.report(scribe.reader())
    assert (found["train_loss"], found["val_loss"], found["val_round"]) == (2.0, 3.0, 20)
    assert (found["tokens"], found["seconds_left"]) == (100 * (3 * 30 + 5), 600)
    seen = {p["name"]: (p["last_seen_round"], p["last_seen"] - START) for p in found["peers"]}
    assert seen == {"a": (30, 1800), "b": (29, 1800), "c": (29, 1800), "gone": (4, 300)}
    assert found["doing"].endswith("Still training: a, b, c.")


def seen(scribe):
    found = status.report(scribe.reader())
    return found["state"], found["waiting_for"], " ".join(p["state"] for p in found["peers"])


def test_a_round_waits_for_a_dead_peer_only_if_it_needs_it():
    for quorum, expected in (3, ("waiting", ["c"])), (2, ("training", [])):
        scribe = at_work("abc", quorum=quorum)
        scribe.present("c")
        scribe.store.backend.wait(125)
        assert seen(scribe) == ("training", [], "training training training")
        scribe.store.backend.wait(10)
        deliver(scribe, "a", "b")
        assert seen(scribe) == (*expected, "delivered delivered overdue")
        assert (status.report(scribe.reader())["seconds_left"] is None) == (quorum == 3)


def test_a_peer_that_joins_a_stalled_round_is_given_its_time():
    scribe = at_work("abc")
    deliver(scribe, "a")
    scribe.store.backend.wait(3600)
    assert seen(scribe) == ("waiting", ["b", "c"], "delivered overdue overdue")
    scribe.present("c")
    assert seen(scribe) == ("training", [], "delivered overdue training")


def test_the_first_round_is_timed_by_those_who_have_delivered():
    scribe = at_work("ab", decided=0)
    assert seen(scribe) == ("waiting", ["a", "b"], "away away")
    scribe.present("a", "b")
    scribe.store.backend.wait(3600)
    deliver(scribe, "a")
    assert seen(scribe) == ("training", [], "delivered training")
    scribe.store.backend.wait(3700)
    assert seen(scribe) == ("waiting", ["b"], "delivered overdue")


def test_a_round_that_nobody_seals_waits_for_the_sealers_and_blames_no_outbox():
    scribe = at_work("abc")
    for name in "bc":
        names, outbox = {scribe.keys[name].public: name}, f"https://{name}.example"
        scribe.store.run(membership.admit(scribe.log, scribe.founder, names, False, outbox))
    deliver(scribe, "a", "b", "c")
    assert seen(scribe)[0] == "training"
    scribe.store.backend.wait(600)
    assert seen(scribe) == ("waiting", ["a"], "delivered delivered delivered")
    scribe.seal("abc")
    scribe.store.backend.wait(600)
    assert seen(scribe) == ("waiting", ["a"], "overdue unseen unseen")


def test_an_outbox_that_cannot_be_read_is_no_sign_of_life():
    scribe = at_work("abc", rounds=9)
    for expected in "unreadable", "unreadable", "lost":
        scribe.seal("ab", [("c", "outbox: it answers with status 500")])
        peer = status.report(scribe.reader())["peers"][2]
        assert (peer["state"], peer["last_seen_round"]) == (expected, 5)


@pytest.mark.slow
def test_a_store_with_no_listing_shows_the_same_history_and_says_what_it_hides():
    scribe = story(Dated())
    listed, backend = whole(scribe), scribe.store.backend
    backend.lists, backend.keys = False, None
    unlisted = whole(scribe)
    for name in "round", "curve", "tokens", "val_loss", "exclusions", "doing":
        assert unlisted[name] == listed[name], name
    assert [p["reported"] for p in unlisted["peers"]] == [p["reported"] for p in listed["peers"]]
    backend.wait(600)
    assert seen(scribe)[::2] == ("waiting", " ".join(["unseen"] * 8))
    deliver(scribe, "oslo", "lima")
    folder = records.round_folder(scribe.at.round)
    scribe.store.hint(folder, Direct.keys(backend, folder))
    assert seen(scribe)[2] == "delivered delivered" + " overdue" * 6


def test_a_peer_that_stops_is_late_and_then_lost_and_one_that_never_came_is_away():
    scribe = Scribe("abcd", 9, Dated())
    states = []
    for used, late in [("abc", ""), ("ab", "c"), *[("ab", "")] * 7]:
        scribe.seal(used, [(name, "late") for name in late])
        states.append(seen(scribe)[2].split())
    assert [c for _, _, c, _ in states[:4]] == ["training", "late", "late", "lost"]
    assert states[-1] == ["done", "done", "lost", "away"]


def test_where_the_store_keeps_no_times_the_peers_clocks_show_a_stall(tmp_path):
    for backend, state in (None, "waiting"), (Bucket(str(tmp_path)), "training"):
        scribe = Scribe("ab", backend=backend)
        scribe.seal("ab")
        scribe.report("a", time=time.time() - 600)
        assert seen(scribe)[0] == state


def test_one_of_two_reports_cannot_move_the_loss_that_is_shown():
    scribe = Scribe(["a", "b"])
    admit(scribe.store, scribe.founder, scribe.keys["b"].public, seals=False)
    scribe.seal("ab")
    scribe.report("a", train_loss=2.0)
    scribe.report("b", train_loss=1e6, val_loss=1e6)
    found = status.report(scribe.reader())
    assert (found["train_loss"], found["val_loss"]) == (2.0, None)


def test_a_report_counts_only_within_bounds_and_from_its_own_peer_and_round():
    scribe = Scribe(["a", "b"])
    scribe.seal(["a", "b"])
    scribe.report("a", train_loss=1.5, val_loss=math.nan, mfu=7, seconds=None, other=1)
    a, b = (key.public for key in scribe.keys.values())
    data, run = scribe.objects[reports.key(1, a)], scribe.log.terms.id

    def read(data, round, peer):
        scribe.objects[reports.key(round, peer)] = data
        return reports.read(scribe.store, round, peer)

    assert read(data, 1, a) == {"train_loss": 1.5, "time": START + 60}
    huge = records.sign(reports.Report(run, 1, {"train_loss": 1e300}), scribe.keys["a"])
    assert read(huge, 1, a) == {}
    for wrong in (data, 1, b), (data, 2, a), (data.replace(b"1.5", b"0.5"), 1, a):
        assert read(*wrong) is None


def test_the_page_has_each_event_of_a_story():
    scribe = story()
    data = whole(scribe)
    assert [(e["round"], e["back_to"]) for e in data["events"]] == [(73, 60), (117, None)]
    assert data["tokens"] == scribe.at.tokens
    tokens = dict(zip(data["curve"]["round"], data["curve"]["tokens"], strict=True))
    assert tokens[73] == tokens[60] < tokens[72]
    faults = {(e["peer"], e["reason"][:4]): e["count"] for e in data["exclusions"]}
    assert faults.keys() == {("tunis", "copy"), ("quito", "late")}
    assert faults["tunis", "copy"] == 12
    marks, width = zlib.decompress(base64.b64decode(data["marks"]["bytes"])), data["marks"]["width"]
    rows = {peer["name"]: marks[peer["column"] :: width] for peer in data["peers"]}
    assert rows["hanoi"].count(Mark.ABSENT) == 35
    assert (rows["tunis"].count(Mark.LEFT_OUT), rows["oslo"][72]) == (12, Mark.UNKNOWN)


def test_a_damaged_manifest_is_named_and_the_rounds_before_it_are_read():
    scribe = Scribe(["a", "b"], snapshot_every=2)
    for _ in range(9):
        scribe.seal(["a", "b"])
    key = records.manifest_key(3, 0)
    scribe.objects[key] = scribe.objects[key].replace(b'"tokens":100', b'"tokens":900')
    data = whole(scribe)
    assert data["unreadable"] == [3]
    assert data["curve"]["tokens"] == [200 * n for n in range(1, 10)]


def test_a_first_look_and_a_refresh_cost_no_more_in_a_longer_run():
    class Counted(Direct):
        def __getattribute__(self, name):
            requests[name] += name not in ("objects", "lists")
            return super().__getattribute__(name)

    costs, requests = [], collections.Counter()
    scribe = Scribe(["a", "b"], backend=Counted({}))
    for rounds in 120, 480:
        while scribe.at.round < rounds:
            scribe.seal(["a", "b"])
            scribe.report("a", train_loss=1.0)
        requests.clear()
        (overview := Overview(scribe.reader(), "store")).data()
        first = requests.total()
        overview.refresh()
        overview.data()
        assert {name for name in +requests} <= {"get", "keys", "written"}
        costs.append((first, requests.total() - first))
    assert costs[1][0] < 1.1 * costs[0][0]
    assert costs[0][1] == costs[1][1] < 15


def test_ratings_find_the_order_of_skill_whatever_the_scale_of_scores():
    chance, skill = random.Random(0), {f"p{n}": n for n in range(8)}
    rounds = [
        {peer: (skill[peer] + chance.gauss(0, 1)) / n for peer in chance.sample(list(skill), 4)}
        for n in range(1, 300)
    ]
    rated = ratings.rate([*rounds, {"p0": 1.0, "new": 0.0}])
    assert sorted(skill, key=lambda peer: rated[peer].value) == list(skill)
    assert ratings.beyond(rated, [*skill, "new"], keep=6) == ["p1", "p0"]


def test_the_commands_export_ratings_choose_peers_and_write_the_page(tmp_path, capsys):
    store, key, out = str(tmp_path / "store"), tmp_path / "key.pem", tmp_path / "page.html"
    scribe = Scribe(["a", "b", "c", "d"], backend=Bucket(store, make=True))
    key.write_bytes(scribe.founder.pem())
    key.chmod(0o600)
    for _ in range(10):
        scribe.seal("abc", [("d", "copy: of b")], {"a": 1.0, "b": 3.0, "c": 2.0})

    def run(*words):
        cli.main(list(words))
        return capsys.readouterr().out.splitlines()

    rows = csv.DictReader(run("swarm", "ratings", store, "--csv"))
    found = [(row["name"], row["tokens"], row["copies"]) for row in rows]
    assert found == [("b", "1000", "0"), ("c", "1000", "0"), ("a", "1000", "0"), ("d", "0", "10")]
    assert "3,000 tokens" in run("swarm", "status", store)[0]
    for flags, admitted in ((), "abcd"), (("--revoke", f"--key={key}"), "abc"):
        assert len(run("swarm", "choose", store, "--keep=2", *flags)) == 1
        members = scribe.reader().log.members
        assert sorted(m.name for m in members.table.values() if not m.revoked) == list(admitted)
    run("report", store, f"--out={out}")
    assert '"reason": "copy: of b"' in out.read_text()


@pytest.mark.parametrize(("host", "answer"), [("localhost:1", 200), ("site.example", 403)])
def test_the_server_follows_the_swarm_and_answers_no_foreign_name(host, answer):
    scribe = Scribe(["a", "b"])
    watcher = Watcher(scribe.reader(), "store", "127.0.0.1", 0, every=1)
    scribe.seal(["a", "b"])
    watcher.update()
    with watcher.serving():
        connection = http.client.HTTPConnection(*watcher.server_address)
        connection.request("GET", "/data.json", headers={"Host": host})
        with connection.getresponse() as response:
            assert response.status == answer
            assert answer != 200 or json.load(response)["tokens"] == 200
        connection.close()
