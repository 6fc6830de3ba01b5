import jax
import jax.numpy as jnp
import optax
import pytest

import sparseloco_jax as sl

TOP, CODE, GATHER = sl.chunked_top_k(), sl.quantize(), sl.all_gather_average(None)
FEEDBACK = sl.error_feedback(TOP)


@pytest.mark.parametrize(
    ("parts", "fix"),
    [
        ((CODE, TOP, GATHER), "before sl.quantize"),
        ((sl.error_feedback(optax.chain(CODE, TOP)), GATHER), "before sl.quantize"),
        ((TOP, CODE, CODE, GATHER), "sl.quantize once"),
        ((TOP, FEEDBACK, GATHER), "compressor inside"),
        ((sl.error_feedback(optax.chain(TOP, GATHER)),), "not inside"),
        ((FEEDBACK, optax.scale(-1), GATHER), "directly after the compressor"),
        ((FEEDBACK, optax.scale_by_schedule(lambda _: 2), GATHER), "directly after"),
        ((sl.error_feedback(optax.chain(TOP, optax.scale(2.0))), GATHER), "directly after"),
        ((FEEDBACK, optax.sgd(1.0)), "sl.all_gather_average"),
        ((FEEDBACK, optax.sgd(1.0, momentum=0.9)), "sl.all_gather_average"),
        ((FEEDBACK,), "sl.all_gather_average"),
        ((FEEDBACK, sl.all_gather_average("replica")), "axis_name=None"),
    ],
)
def test_a_wrong_order_names_the_fix(parts, fix):
    params = {"w": jnp.ones((64, 64))}
    tx = sl.local_steps(optax.sgd(0.1), optax.chain(*parts), 3)
    with pytest.raises((TypeError, NameError), match=fix):
        jax.eval_shape(tx.update, params, tx.init(params), params)


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda: sl.chunked_top_k(0), "k .* from 1 to 4096"),
        (lambda: sl.chunked_top_k(128, 64), "from 1 to 64"),
        (lambda: sl.chunked_top_k(0.03), "integer"),
        (lambda: sl.quantize(9), "bits .* must be from 1 to 8"),
        (lambda: sl.quantize(2, "uniform"), "'lloyd', 'published'"),
        (lambda: sl.error_feedback(TOP, 1.5), "from 0 to 1"),
        (lambda: sl.error_feedback(sl.chunked_top_k), r"sl.chunked_top_k\(\)"),
        (lambda: sl.all_gather_average("replica", "all"), "'senders', 'replicas'"),
        (lambda: sl.sparseloco(optax.sgd(1.0), 0), "sync_every must be at least 1"),
        (lambda: sl.sparseloco(optax.adamw), r"optax.adamw\(1e-3\)"),
        (lambda: sl.sparseloco(optax.sgd(1.0)).update({}, None), "needs the parameters"),
        (lambda: sl.sparseloco(optax.sgd(1.0)).init({"ids": jnp.arange(3)}), "optax.masked"),
        (lambda: sl.synced_params(optax.adam(1.0).init({})), "holds no state"),
    ],
)
def test_a_wrong_argument_is_named(call, cause):
    with pytest.raises((TypeError, ValueError), match=cause):
        call()


def test_payloads_scaled_by_hand_are_refused():
    def scaled(x):
        return sl.decode(jax.tree.map(lambda leaf: 0.5 * leaf, TOP.update(x, ())[0]))

    with pytest.raises(TypeError, match="all_gather_average"):
        jax.eval_shape(scaled, jnp.ones(64))
