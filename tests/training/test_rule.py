import pytest

from sparseloco_jax import settings
from sparseloco_jax.errors import UserError
from sparseloco_jax.training import advice, origin
from sparseloco_jax.training.config import Config
from sparseloco_jax.training.methods import build_method, with_defaults

MEASURED = Config(replicas=8, steps=1500, sync_every=15)
OURS, PAPERS = (1.8, 30, 0.85, 0.3), (0, 0, 0.95, 0)


def outer_step(config=MEASURED, **changes):
    config = with_defaults(settings.updated(config, changes))
    assert with_defaults(config) == config
    outer = config.outer
    return outer.stride, outer.warmup_rounds, config.compress.decay, outer.step_ahead


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"inner": {"optimizer": "muon"}},
        {"init": "a/model"},
        {"steps": 10**7},
        {"replicas": 1},
        {"replicas": 500},
        {"outer": {"keep": 512}},
    ],
)
def test_the_rule_has_no_range(changes):
    assert outer_step(**changes) == OURS


def test_the_decay_falls_as_rounds_grow_longer_and_payloads_fuller():
    assert outer_step(sync_every=50, steps=5000) == (1.8, 17, 0.82, 0.3)
    assert outer_step(sync_every=250, steps=15_000) == (1.8, 8, 0.78, 0.3)
    assert outer_step(compress={"k": 24}) == (1.8, 30, 0.93, 0.3)
    assert outer_step(compress={"k": 32, "chunk_size": 1024}) == OURS
    assert outer_step(compress={"k": 4096}) == OURS


def test_a_short_run_warms_up_for_a_third_of_its_rounds():
    assert [outer_step(steps=15 * rounds)[1] for rounds in (1, 2, 3, 30)] == [0, 0, 1, 10]


@pytest.mark.parametrize(
    "changes",
    [
        {"compress": {"scheme": "published"}},
        {"compress": {"selection": "random_k"}},
        {"outer": {"momentum": 0.9}},
        {"outer": {"learning_rate": 1}},
        {"outer": {"stride": 0}},
    ],
)
def test_an_outer_step_that_is_given_in_the_papers_terms_keeps_its_meaning(changes):
    assert outer_step(**changes) == PAPERS


def test_given_values_stay_and_other_methods_take_no_stride():
    assert outer_step(compress={"decay": 0}) == (1.8, 30, 0, 0)
    assert outer_step(outer={"step_ahead": 0}) == (*OURS[:3], 0)
    assert outer_step(outer={"stride": 3, "learning_rate": 0.5}) == (3, *OURS[1:])
    assert outer_step(method="diloco") == (0, 0, None, 0)
    assert outer_step(method="demo") == (0, 0, 0.999, 0)


def test_a_stored_run_keeps_its_own_values():
    released = MEASURED.to_dict() | {"outer": {"learning_rate": None}}
    assert outer_step(MEASURED.inheriting(Config.from_stored(released))) == PAPERS
    short = with_defaults(settings.updated(MEASURED, {"steps": 45}))
    assert outer_step(MEASURED.inheriting(short))[1] == 1


def test_asking_for_the_papers_rate_does_not_resume_a_run_with_a_stride():
    stored, asked = (
        with_defaults(MEASURED),
        settings.updated(MEASURED, {"outer": {"learning_rate": 1}}),
    )
    assert origin._resumed(MEASURED, stored).differences(stored) == []
    assert origin._resumed(asked, stored).differences(stored) == [
        "outer.stride is 1.8 there and 0.0 here"
    ]


@pytest.mark.parametrize(
    "compress", [{"chunk_size": 256}, {"scheme": "published"}, {"selection": "random_k"}]
)
def test_an_average_that_cannot_be_thinned_is_refused(compress):
    with pytest.raises(UserError, match=r"outer\.keep"):
        build_method(settings.updated(MEASURED, {"compress": compress, "outer": {"keep": 512}}))


@pytest.mark.parametrize(("replicas", "rounds", "k"), [(4, 30, 128), (8, 30, 64), (1, 1, 4096)])
def test_fewer_payloads_need_a_larger_k(replicas, rounds, k):
    assert advice.least_k(Config(replicas=replicas, steps=15 * rounds)) == k
