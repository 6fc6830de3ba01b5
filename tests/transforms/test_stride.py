import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import PartitionSpec as P

import sparseloco_jax as sl
from sparseloco_jax.transforms import rule, stride

DENSE = sl.strided(sl.all_gather_average("replica"), 1.5, "replica")


def step(deltas):
    return DENSE.update(deltas, ())[0]


stepped = jax.jit(jax.vmap(step, axis_name="replica"))


@pytest.mark.parametrize(
    ("lengths", "typical"),
    [
        ([1, 2, 3, 4], 2.5),
        ([1, 2, 3, 1e4], 2.5),
        ([1, 2, 4, np.nan], 2),
        ([0, 0, 0, 4], 4),
        ([np.nan] * 4, 0),
        ([0] * 4, 0),
    ],
)
def test_the_step_is_a_multiple_of_the_median_among_those_that_moved(lengths, typical):
    steps = stepped(np.diag(np.float32(lengths)))
    assert (steps == steps[:1]).all()
    assert np.linalg.norm(steps[0]) == pytest.approx(1.5 * typical, rel=2**-8)


def test_an_average_that_all_but_cancels_is_not_blown_up():
    deltas = np.float32([[1, 2**-10, 0, 0], [-1, 2**-10, 0, 0]] * 2)
    assert stepped(deltas)[0].tolist() == [0, stride.MOST_RATE * 2**-10, 0, 0]


@pytest.mark.parametrize("checked", [True, False])
def test_a_replica_s_shards_take_one_rate_in_a_shard_map_of_one_s_own(checked):
    deltas = {"split": np.float32([[[3, 0]], [[0, 4]]]), "whole": np.float32([[1], [1]])}
    specs = {"split": P("replica", None, "fsdp"), "whole": P("replica")}
    outputs = {"split": P(None, None, "fsdp"), "whole": P("fsdp")}
    mesh = jax.make_mesh((2, 2), ("replica", "fsdp"), (jax.sharding.AxisType.Auto,) * 2)
    options = {"mesh": mesh, "in_specs": (specs,), "out_specs": outputs, "check_vma": checked}
    steps = jax.jit(jax.shard_map(step, **options))(deltas)
    first, second = np.asarray(steps["whole"])
    whole = 1 if checked else 2
    typical = (np.sqrt(9 + whole) + np.sqrt(16 + whole)) / 2
    assert first == second == pytest.approx(1.5 * typical / np.sqrt(6.25 + whole), rel=2**-8)
    np.testing.assert_array_equal(steps["split"], first * np.float32([[[1.5, 2]]]))


def test_with_an_outer_rate_the_state_has_the_layout_that_earlier_releases_stored():
    params, sender = jnp.zeros(3), sl.error_feedback(optax.chain(sl.chunked_top_k(), sl.quantize()))
    parts = optax.chain(sender, sl.all_gather_average(None))
    released = {
        None: optax.chain(sender, sl.all_gather_average(None), optax.sgd(1.0)),
        P(): optax.chain(sl.per_shard(parts, P()), optax.sgd(1.0)),
    }
    for specs, outer in released.items():
        for options in ({}, {"keep": 4}, {"stride": 2}):
            options["outer_learning_rate"] = 1.0
            state = sl.sparseloco(optax.sgd(1.0), param_specs=specs, **options).init(params)
            assert jax.tree.structure(state.outer) == jax.tree.structure(outer.init(params))


@pytest.mark.parametrize(
    ("options", "moved"),
    [
        ({"stride": 2}, 2 / 4),  # It warms up.
        ({"outer_learning_rate": 0.5}, 0.5),
        ({"outer_learning_rate": 0.5, "stride": 3}, 1.5),
        ({"stride": 0}, 1),
    ],
)
def test_with_one_replica_and_nothing_dropped_a_stride_is_an_outer_rate(options, moved):
    tx = sl.sparseloco(optax.sgd(1.0), 1, k=1, chunk_size=1, bits=16, **options)
    assert tx.update(jnp.ones(1), tx.init(jnp.zeros(1)), jnp.zeros(1))[0] == -moved


@pytest.mark.parametrize("value", [-1, np.nan, np.inf, "1.5", True])
def test_a_bad_stride_is_refused(value):
    with pytest.raises((TypeError, ValueError), match="stride must be"):
        sl.sparseloco(optax.sgd(1.0), stride=value)


def test_a_stride_around_payloads_or_inside_the_feedback_is_refused():
    x = jnp.ones(4)
    inside = sl.error_feedback(sl.strided(optax.identity(), 1, None))
    for tx in (sl.strided(sl.chunked_top_k(), 1, None), inside):
        with pytest.raises(TypeError, match="strided"):
            jax.eval_shape(tx.update, x, tx.init(x))


def test_the_warm_up_rises_evenly_from_a_quarter_and_then_stays():
    assert rule.warmup(3, 2.0)(jnp.arange(5)).tolist() == [0.5, 1, 1.5, 2, 2]


@pytest.mark.parametrize(("steps", "second"), [(None, 0.25 + 0.75 / 117), (6, 0.625), (1, 1)])
def test_a_run_that_is_known_to_be_short_warms_up_sooner(steps, second):
    tx = sl.sparseloco(optax.sgd(1.0), 1, k=1, chunk_size=1, bits=16, stride=1, steps=steps)
    state = tx.update(jnp.ones(1), tx.init(jnp.zeros(1)), jnp.zeros(1))[1]
    assert tx.update(jnp.ones(1), state, state.anchor)[0] == pytest.approx(-second)
