"""The swarm's page and a run's report, in Chromium. The stores are made up, and nobody trains."""

import contextlib
import itertools
import json
import re
import shlex
import threading
import time
import types

import pytest

from scripts.benchmarking.made_up import NOT_ITS_TURN, Scribe
from sparseloco_jax.errors import UserError
from sparseloco_jax.swarm.views import activity, page, status
from sparseloco_jax.swarm.views.server import Watcher
from sparseloco_jax.training.config import Config
from sparseloco_jax.training.reporting import report
from sparseloco_jax.training.storage import folder
from tests.swarm.histories import Dated, at_work, deliver, story

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("browser")]
MARKUP = "</script><img src=x onerror=alert(1)><!--"
DESKTOP = {"width": 1200, "height": 900}


@pytest.fixture
def watch(tab):
    """Opens the live page. What it returns reads the store again, and waits until that shows."""
    with contextlib.ExitStack() as stack:

        def open_page(scribe, url="s3://bucket/run"):
            watcher = Watcher(scribe.reader(), url, "127.0.0.1", 0, every=0.1)
            stack.enter_context(watcher.serving())
            tab.goto(watcher.url)

            def refresh():
                watcher.update()
                while watcher.data["rounds_read"]:
                    watcher.update()
                read_at = watcher.data["read_at"]
                while tab.evaluate("link.readAt") != read_at:
                    tab.wait_for_timeout(20)

            refresh()
            refresh.watcher = watcher
            return refresh

        yield open_page


def column(tab, number):
    return tab.locator(f"#peers td:nth-child({number})").all_inner_texts()


def tile(tab, name):
    return tab.inner_text(f"#tiles div:has(dt:text-is('{name}')) dd").splitlines()[0]


def test_a_dead_peer_that_the_quorum_needs_is_waited_for_by_name(tab, watch, monkeypatch):
    scribe = at_work(["oslo", "lima", "kyoto"], quorum=3)
    scribe.present("kyoto")
    deliver(scribe, "oslo", "lima")
    refresh = watch(scribe)
    assert (tab.inner_text("#state"), tile(tab, "Time left")) == ("Training", "94 min")
    monkeypatch.setattr(activity, "time", types.SimpleNamespace(time=lambda: time.time() + 600))
    refresh()
    assert (tab.inner_text("#state"), tile(tab, "Time left")) == ("Waiting", "–")
    assert column(tab, 2) == ["delivered", "delivered", "overdue"]
    doing = tab.inner_text("#doing")
    assert re.fullmatch("Round 6 waits for kyoto: .* open for 10 min, and rounds take 60 s.", doing)
    assert status.report(scribe.reader())["doing"] == doing


def test_a_store_that_hangs_or_fails_makes_the_page_stale_until_it_answers(tab, watch):
    scribe, (asked, answers, stop) = at_work("ab"), (threading.Event() for _ in range(3))
    tab.clock.install()
    refresh, backend = watch(scribe), scribe.store.backend
    assert tab.inner_text("#freshness") == "Live"
    keys = backend.keys
    backend.keys = lambda prefix: (asked.set(), answers.wait(30), keys(prefix))[-1]
    (follower := threading.Thread(target=refresh.watcher.follow, args=(stop,))).start()
    try:
        assert asked.wait(30)
        tab.clock.fast_forward(1_200_000)
        tab.wait_for_selector("#trouble:has-text('20 min old. The store does not answer')")
        assert tab.inner_text("#freshness") == "Stale: last read 20 min ago"
        assert (tab.inner_text("#state"), tile(tab, "Time left")) == ("Stale", "–")
        answers.set()
        tab.wait_for_selector("#freshness:text-is('Live')")
    finally:
        stop.set(), answers.set(), follower.join()

    def refuse(prefix):
        raise UserError(MARKUP)

    backend.keys = refuse
    refresh()
    tab.wait_for_selector("[data-state=stale]")
    assert tab.inner_text("#trouble").endswith(MARKUP)


def test_a_server_that_hangs_or_ends_makes_the_page_stale(tab, watch):
    tab.clock.install()
    watcher = watch(at_work("ab")).watcher
    watcher.shutdown()  # Its socket still takes connections, and nothing answers them.
    tab.clock.fast_forward(20_000)
    tab.wait_for_selector("#trouble:has-text('swarm watch does not answer')")
    assert re.fullmatch(r"Stale: last read \d\d s ago", tab.inner_text("#freshness"))


def test_a_peer_that_was_killed_before_the_end_is_lost(tab, watch):
    scribe = at_work(["oslo", "lima", "kyoto"], rounds=8)
    refresh = watch(scribe)
    scribe.seal(["oslo", "lima"], [("kyoto", "late")])
    scribe.seal(["oslo", "lima"])
    scribe.present("oslo")
    refresh()
    assert (tab.inner_text("#state"), column(tab, 2)) == ("Finished", ["done", "done", "lost"])
    assert tab.inner_text("#doing").endswith("Lost before the end: kyoto.")


def test_healthy_peers_are_steady_at_every_moment_of_a_round(tab, watch):
    scribe = at_work("abc")
    refresh, seen = watch(scribe), set()
    for waits in "ca":
        for step in (
            *(lambda name=name: scribe.present(name) for name in "abc"),
            lambda: deliver(scribe, "b"),
            lambda waits=waits: scribe.seal(set("abc") - {waits}, [(waits, NOT_ITS_TURN)]),
        ):
            step()
            refresh()
            seen |= {tab.inner_text("#state"), tile(tab, "Peers"), *column(tab, 2)}
    assert seen == {"Training", "3 of 3", "training", "delivered"}


def test_a_new_swarm_shows_its_store_and_commands_that_a_shell_reads_as_meant(tab, watch):
    scribe = Scribe("ab", config={"trainer": {"data": {"path": ["(the founder's)"]}}})
    watch(scribe, store := f"/swarms/it's $(a) {MARKUP}".replace("</", "<"))
    assert tab.inner_text("#store") == store
    join, outbox, admit = map(shlex.split, tab.locator("#commands code").all_inner_texts())
    flags = ["--data.path", "YOUR_COPY", "--founder", scribe.founder.public]
    assert join == ["sparseloco", "swarm", "join", store, *flags]
    assert outbox == [*join, "--outbox", "ITS_BUCKET"]
    assert admit[:5] == ["sparseloco", "swarm", "admit", store, "PUBLIC_KEY"]
    assert tab.locator("#commands").is_visible()
    assert tab.locator("img").count() == 0


def test_a_long_history_has_every_spike_and_values_and_a_zoom_that_lasts(tab, watch):
    scribe, spikes = Scribe("ab", snapshot_every=1000), {3: 9.0, 501: 7.5, 777: 6.25}
    for round in range(1, 1001):
        scribe.seal("ab")
        if not 600 <= round < 620:
            scribe.report("a", train_loss=spikes.get(round, 3 - round / 1000))
    tab.set_viewport_size(DESKTOP)
    refresh = watch(scribe)
    box = tab.locator(".u-over").bounding_box()

    def place(round, loss):
        script = "([x, y]) => [curve.plot.valToPos(x, 'x'), curve.plot.valToPos(y, 'y')]"
        x, y = tab.evaluate(script, [round, loss])
        return box["x"] + x, box["y"] + y

    def inked(round, loss):
        script = """([x, y]) => curve.plot.ctx.getImageData(curve.plot.valToPos(x, 'x', true) - 2,
            curve.plot.valToPos(y, 'y', true) - 2, 4, 4).data.some((v, n, all) =>
            n % 4 == 2 && v > all[n - 2] + 100)"""
        return tab.evaluate(script, [round, loss])

    for round, loss in spikes.items():
        assert inked(round, loss - 0.2)
        x, y = place(round, loss)
        tab.mouse.move(x + 2, y + 4)
        assert tab.inner_text("#value").startswith(f"Round {round}: training {loss:.3f}")
    assert [inked(round, 3 - round / 1000) for round in (590, 610, 630)] == [True, False, True]
    tab.mouse.move(*place(450, 5))
    tab.mouse.down()
    tab.mouse.move(*place(550, 5), steps=3)
    tab.mouse.up()
    zoomed = tab.inner_text("#rounds")
    assert list(map(int, re.findall(r"\d+", zoomed))) == pytest.approx([450, 550], abs=2)
    scribe.seal("ab")
    refresh()
    assert tab.inner_text("#rounds") == zoomed
    assert tab.evaluate("curve.plot.scales.x.max") == pytest.approx(550, abs=2)
    for axis, end in ("tokens", 200 * 550), ("time", 1.7e9 + 60 * 550):
        tab.select_option("#axis", axis)
        assert tab.evaluate("curve.plot.scales.x.max") == pytest.approx(end, abs=400)
    tab.click("#all")
    assert tab.inner_text("#rounds") == "Rounds 0 to 1,001"


def test_one_peer_and_the_slowest_are_found_among_200_and_stay_found(tab, watch):
    names = [f"peer-{n}" for n in range(200)]
    scribe = Scribe(names, backend=Dated(), cap=200)
    scribe.seal([name for name in names if name != "peer-137"], [("peer-137", "late")])
    scribe.tokens = 5
    scribe.seal(["peer-0", "peer-137"], [("peer-42", "copy: of peer-0")], {"peer-137": 1.0})
    scribe.tokens = 100
    refresh = watch(scribe)
    tab.click("[data-sort=speed]")
    assert set(column(tab, 1)[:2]) == {"peer-0", "peer-137"}
    tab.click("[data-sort=speed]")
    assert set(column(tab, 1)[-2:]) == {"peer-0", "peer-137"}
    tab.click("[data-sort=rating]")
    assert column(tab, 1)[:2] == ["peer-42", "peer-137"]
    tab.fill("#search", "PEER-4")
    tab.click("#peers button:text-is('peer-42')")
    tab.evaluate("getSelection().selectAllChildren(document.querySelector('#chosen code'))")
    scribe.seal(["peer-0", "peer-4", "peer-42"], scores={"peer-4": 1.0, "peer-42": 2.0})
    refresh()
    assert tab.evaluate("getSelection().toString()") == scribe.keys["peer-42"].public
    for _ in "refreshed", "reloaded":
        assert len(column(tab, 1)) == tab.locator("#names div").count() == 11
        assert column(tab, 1)[:2] == ["peer-4", "peer-42"]
        assert tab.inner_text("tr.chosen button") == "peer-42"
        assert "1 × copy: of peer-0" in tab.inner_text("#chosen")
        assert "from 2 scored rounds" in tab.inner_text("#chosen")
        tab.reload()
        tab.wait_for_selector("body[data-round='3']")


def test_close_amendments_each_have_a_mark_and_a_phone_shows_whole_names(tab, watch):
    names = ["W" * 31 + "1", "a-contributor-with-a-long-name-2"]
    scribe = at_work(names, 40, config={"rate": 0})
    refresh = watch(scribe)
    for count in range(1, 21):
        scribe.amend(rate=count)
        if count in (2, 20):
            refresh()
            boxes = [mark.bounding_box() for mark in tab.locator(".event circle").all()]
            assert len(boxes) == count
            assert all(0 <= box["x"] <= 360 - box["width"] for box in boxes)
            for a, b in itertools.combinations(boxes, 2):
                assert max(abs(a["x"] - b["x"]), abs(a["y"] - b["y"])) >= a["width"]
            scribe.seal(names)
    assert tab.evaluate("document.documentElement.scrollWidth") == 360
    assert column(tab, 1) == tab.locator("#names div").all_inner_texts() == names
    cut = "all => all.filter((node) => node.scrollWidth > node.clientWidth).length"
    assert tab.eval_on_selector_all("#names div, #grid, .scroll, td", cut) == 0


def test_the_file_shows_a_story_on_a_phone_and_text_stays_text(tab, tmp_path):
    scribe = story()
    scribe.amend(**{MARKUP: MARKUP})
    scribe.seal(["oslo", "lima", "kyoto"], [("accra", MARKUP)])
    text, requests = page.report(scribe.reader(), "store"), []
    assert "Permission is hereby granted" in text
    (file := tmp_path / "page.html").write_text(text, encoding="utf-8")
    tab.on("request", lambda request: requests.append(request.url))
    tab.goto(file.as_uri())
    tab.wait_for_selector("body[data-round='152']")
    assert requests == [file.as_uri()]
    assert tab.evaluate("document.documentElement.scrollWidth") == 360
    assert MARKUP in tab.inner_text("#events")
    assert MARKUP in tab.inner_text("#exclusions")
    assert tab.locator("img").count() == 0
    for axis, undone in ("round", 12), ("time", 12), ("tokens", 0):
        tab.select_option("#axis", axis)
        assert tab.locator(".event").count() == 3
        assert tab.evaluate("curve.plot.data[1].filter(known).length") == undone
    tab.click("#closer")
    tab.click("#later")
    assert tab.inner_text("#span") == "Rounds 77 to 127"
    width = tab.locator("#marks").bounding_box()["width"]
    tab.click("#marks", position={"x": width * 25.5 / 51, "y": 6 * 28 + 20})
    assert tab.inner_text("#pointed").startswith("Round 102, tunis: left out.")


@pytest.mark.parametrize("scheme", ["light", "dark"])
def test_a_runs_report_follows_the_readers_theme(tab, monkeypatch, tmp_path, scheme):
    records = [{"round": n, "tokens": n, "train_loss": 1 / n} for n in range(1, 9)]
    monkeypatch.setattr(folder, "read_config", lambda _: Config())
    monkeypatch.setattr(folder, "read_metrics", lambda _: records)
    tab.emulate_media(color_scheme=scheme)
    tab.set_content(report.render([tmp_path]))

    def brightness(selector, name):
        colour = tab.eval_on_selector(selector, f"node => getComputedStyle(node).{name}")
        return sum(json.loads(f"[{colour[4:-1]}]")) / 765

    paper = brightness("body", "backgroundColor")
    assert (paper < 0.2) if scheme == "dark" else (paper > 0.9)
    inks = ("h1", "color"), ("small", "color"), ("label span", "color"), ("svg text", "fill")
    for ink in *inks, ("g[id^=run0-] path", "stroke"):
        assert abs(brightness(*ink) - paper) > 0.5, ink
    assert "#ffffff" not in tab.inner_html("svg")
