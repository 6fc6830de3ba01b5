import pytest

from sparseloco_jax import settings
from sparseloco_jax.training import rule
from sparseloco_jax.training.config import Config
from sparseloco_jax.training.methods import with_defaults

MEASURED = Config(replicas=8, steps=1500, sync_every=50)


def feedback(config=MEASURED, **changes):
    config = with_defaults(settings.updated(config, changes))
    return config.compress.decay, config.outer.step_ahead


def test_the_decay_falls_only_where_rounds_are_both_long_and_few():
    assert feedback() == (0.85, 0.4)
    assert feedback(sync_every=100) == (0.85, 0.4)
    assert feedback(steps=5000) == feedback(sync_every=15, steps=450) == (0.9, 0.4)


def test_more_replicas_take_a_lower_decay_and_less_of_a_step_ahead():
    assert feedback(replicas=4) == feedback()
    assert feedback(replicas=14) == (0.75, 0.2)
    assert feedback(replicas=20) == feedback(replicas=20, sync_every=15) == (0.65, 0)


@pytest.mark.parametrize(
    "changes",
    [
        {"compress": {"scheme": "published"}},
        {"compress": {"selection": "random_k"}},
        {"outer": {"momentum": 0.9}},
        {"inner": {"optimizer": "optax:lion"}},
        {"init": "a/model"},
        {"steps": 300},
        {"steps": 100_000},
        {"replicas": 1},
        {"replicas": 21},
    ],
)
def test_what_was_not_measured_keeps_the_papers_values(changes):
    assert feedback(**changes) == (0.95, 0)


def test_given_values_stay_and_other_methods_take_no_step_ahead():
    assert feedback(compress={"decay": 0.95}) == (0.95, 0.4)
    assert feedback(compress={"decay": 0.65}) == (0.65, 0.4)
    assert feedback(compress={"decay": 0}) == (0, 0)
    assert feedback(outer={"step_ahead": 0}) == (0.85, 0)
    assert feedback(method="diloco") == (None, 0)
    assert feedback(method="demo") == (0.999, 0)


def test_a_stored_run_keeps_its_own_values():
    released = MEASURED.to_dict()
    released["compress"]["decay"] = 0.95
    del released["outer"]["step_ahead"]
    assert feedback(MEASURED.inheriting(Config.from_stored(released))) == (0.95, 0)
    longer = settings.updated(MEASURED, {"steps": 100_000})
    assert feedback(longer.inheriting(with_defaults(MEASURED))) == (0.85, 0.4)


@pytest.mark.parametrize(("replicas", "rounds", "k"), [(4, 30, 128), (8, 30, 64), (1, 1, 4096)])
def test_fewer_payloads_need_a_larger_k(replicas, rounds, k):
    assert rule.least_k(Config(replicas=replicas, steps=15 * rounds)) == k
