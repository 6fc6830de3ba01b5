"""The learning rate of a run whose length or schedule changes on the way."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sparseloco_jax.settings import updated
from sparseloco_jax.swarm.founder import revision
from sparseloco_jax.swarm.protocol.rules import Period
from sparseloco_jax.swarm.protocol.settings import Settings
from sparseloco_jax.training.config import Config
from sparseloco_jax.training.schedule import continuing, schedule


def run(steps, **inner):
    inner = {"learning_rate": 1.0, "warmup_steps": 20, **inner}
    return updated(Config(), {"steps": steps, "inner": inner})


def rates(config):
    return np.asarray(schedule(config)(np.arange(6400)))[: config.steps]  # One compiled shape.


changes = st.tuples(
    st.floats(0.1, 1),
    st.integers(200, 2000),
    st.sampled_from(["cosine", "wsd"]),
    st.floats(0.05, 1),
)


@settings(max_examples=15)
@given(st.lists(changes, min_size=1, max_size=3))
def test_no_change_makes_the_rate_jump_or_rewrites_its_past(changes):
    config, step = run(400), 0
    for share, more, kind, final in changes:
        step += int(share * (config.steps - step))
        new = run(step + more, schedule=kind, final_fraction=final, decay_steps=200)
        before, config = rates(config), continuing(new, config, step)
        after = rates(config)
        np.testing.assert_allclose(after[:step], before[:step], rtol=1e-5)  # In float32.
        assert np.abs(np.diff(after[step - 1 :])).max() < 0.02
        assert after[-1] == pytest.approx(final, rel=1e-5)


def test_a_longer_cosine_falls_from_where_it_was():
    longer = rates(continuing(run(1000), run(100), 60))
    assert longer[59] == pytest.approx(0.55)
    assert (np.diff(longer[59:]) <= 0).all()
    assert longer[509] == pytest.approx(0.1 + 0.45 * 0.5 / np.cos(np.pi / 2 * 40 / 980) ** 2)


def test_a_rate_that_had_fallen_to_nothing_warms_up_again():
    ended, new = run(100, final_fraction=0.0), run(1000, final_fraction=0.0)
    longer = rates(continuing(new, ended, 100))
    np.testing.assert_allclose(longer[100:120], rates(new)[100:120] * np.arange(1, 21) / 20, 1e-5)
    np.testing.assert_allclose(longer[120:], rates(new)[120:], 1e-5, 1e-7)


def test_a_length_that_was_never_trained_to_leaves_no_trace():
    mistyped = continuing(run(20_000), run(100), 60)
    assert continuing(run(200), mistyped, 60) == continuing(run(200), run(100), 60)
    assert continuing(run(100), mistyped, 60) == run(100)
    assert continuing(run(20_000), mistyped, 500) == mistyped


def test_an_amended_length_goes_on_from_the_swarms_rate():
    fields = dict.fromkeys(Period._fields)
    known = {"settings": Settings(), "config": {"trainer": run(100).to_dict()}, "progress": 60}
    amended = revision(config={"steps": 1000})(Period(**fields | known))
    assert rates(Config.from_dict(amended.config["trainer"]))[60] == pytest.approx(0.55, 0.01)
