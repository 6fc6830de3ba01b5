"""The page, in Chromium."""

import pytest

from scripts.benchmarking.made_up import Scribe
from sparseloco_jax.swarm.views import page
from sparseloco_jax.swarm.views.server import Watcher
from tests.swarm.histories import story

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("browser")]
MARKUP = "</script><img src=x onerror=alert(1)><!--"


def test_the_file_shows_a_story_on_a_phone_and_text_stays_text(tab, tmp_path):
    scribe = story()
    scribe.amend(**{MARKUP: MARKUP})
    scribe.seal(["oslo", "lima", "kyoto"], [("accra", MARKUP)])
    (file := tmp_path / "page.html").write_text(page.report(scribe.reader()), encoding="utf-8")
    tab.goto(file.as_uri())
    tab.wait_for_selector("body[data-round='152']")
    assert tab.evaluate("document.documentElement.scrollWidth") == 360
    assert MARKUP in tab.inner_text("#events")
    assert MARKUP in tab.inner_text("#exclusions")
    assert tab.locator("img").count() == 0
    for chart in "#by-tokens", "#by-time":
        assert tab.locator(f"{chart} .event").count() == 3
        assert tab.locator(f"{chart} .train.undone").count() == 1
    tab.select_option("#span", "50")
    tab.click("#marks", position={"x": 2, "y": 6 * 18 + 9})
    assert tab.inner_text("#pointed").startswith("Round 102, tunis: left out.")


def test_the_live_page_follows_a_swarm_from_its_start_and_shows_an_absence_as_a_gap(tab):
    scribe = Scribe(["a", "b"])
    watcher = Watcher(scribe.reader(), "127.0.0.1", 0, every=0.1)
    with watcher.serving():
        tab.goto(watcher.url)
        tab.wait_for_selector("body[data-round='0']")
        assert "waits for a quorum: 0 of 2" in tab.inner_text("#doing")
        for n in range(12):
            scribe.seal(["a", "b"])
            if not 4 <= n < 8:
                scribe.report("a", train_loss=5 - n / 10)
        watcher.update()
        tab.wait_for_selector("body[data-round='12']")
        assert tab.locator("#by-tokens .train").count() == 2
    tab.wait_for_selector("#trouble:has-text('does not answer')")
