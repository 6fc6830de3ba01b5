"""The outer chain alone, against the authors' optimizer and a restatement."""

from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import sparseloco_jax as sl
from sparseloco_jax.transforms.method import Method
from tests import restatement


def outer_chain(compressor, decay=0.95, over="senders", rate=1.0):
    gather = sl.all_gather_average("replica", over)
    return optax.chain(sl.error_feedback(compressor, decay), gather, optax.sgd(rate))


def run(outer, deltas):
    """The weights of shape (round, ...) for deltas of shape (round, replica, ...)."""

    def replica(deltas):
        def one_round(carry, delta):
            updates, state = outer.update(delta, carry[1], carry[0])
            weights = optax.apply_updates(carry[0], updates)
            return (weights, state), weights

        weights = jax.tree.map(lambda d: jnp.zeros_like(d[0]), deltas)
        return jax.lax.scan(one_round, (weights, outer.init(weights)), deltas)[1]

    # out_axes=None fails unless the weights are the same on all replicas by construction.
    return jax.jit(jax.vmap(replica, in_axes=1, out_axes=None, axis_name="replica"))(deltas)


def test_the_authors_optimizer_is_reproduced():
    # Three rounds of the PyTorch optimizer in QErywan/RobustDiLoCo at 276fa59, three replicas.
    recorded = np.load(Path(__file__).with_name("authors_k128_2bit.npz"))
    compressor = optax.chain(sl.chunked_top_k(int(recorded["k"])), sl.quantize(2, "published"))
    deltas = {name: recorded[f"delta/{name}"] for name in ("kernel", "scale")}
    for name, weights in run(outer_chain(compressor, float(recorded["decay"])), deltas).items():
        np.testing.assert_allclose(weights, recorded[f"params/{name}"], rtol=0, atol=1e-6)


@pytest.mark.parametrize(
    ("k", "chunk_size", "bits", "decay", "over", "rate"),
    [(128, 4096, 2, 0.95, "senders", 1.0), (20, 256, None, 0.5, "replicas", 0.7)],
)
def test_other_settings_match_the_restatement(k, chunk_size, bits, decay, over, rate):
    deltas = np.random.default_rng(0).normal(size=(3, 4, 80, 64)).astype(np.float32)
    coder = sl.quantize(bits) if bits else optax.identity()
    outer = outer_chain(optax.chain(sl.chunked_top_k(k, chunk_size), coder), decay, over, rate)

    def compress(x):
        kept = restatement.top_k(x, k, chunk_size)
        return restatement.lloyd(kept, bits, chunk_size) if bits else kept

    expected = restatement.outer_rounds(deltas, compress, decay, over, rate)
    np.testing.assert_allclose(run(outer, deltas), expected, atol=1e-5)


@pytest.mark.parametrize("over", ["senders", "replicas"])
def test_a_replica_with_a_nan_is_left_out_of_the_chain_alone(over):
    deltas = np.random.default_rng(0).normal(size=(1, 3, 64, 64)).astype(np.float32)
    expected = restatement.outer_rounds(deltas[:, :2], restatement.top_k, over=over)
    deltas[0, 2, 5, 5] = np.nan
    got = run(outer_chain(sl.chunked_top_k(), over=over), deltas)
    # Only `local_steps` can tell the gather that a replica sat the round out.
    np.testing.assert_allclose(got, expected * (1 if over == "senders" else 2 / 3), atol=1e-6)


@pytest.mark.parametrize(
    "compressor",
    [
        optax.masked(sl.chunked_top_k(), {"w": True, "b": False}),
        optax.partition({"s": sl.chunked_top_k(), "d": optax.identity()}, {"w": "s", "b": "d"}),
    ],
)
def test_a_masked_compressor_sends_the_other_leaves_dense(compressor):
    rng = np.random.default_rng(0)
    deltas = {"w": rng.normal(size=(2, 3, 64, 64)), "b": rng.normal(size=(2, 3, 64))}
    deltas = jax.tree.map(np.float32, deltas)
    got = run(outer_chain(compressor), deltas)
    expected = restatement.outer_rounds(deltas["w"], restatement.top_k)
    np.testing.assert_allclose(got["w"], expected, atol=1e-5)
    np.testing.assert_allclose(got["b"], -deltas["b"].mean(1).cumsum(0), atol=1e-5)


def test_a_nan_in_a_dense_leaf_reaches_no_other_replica():
    deltas = np.float32([[[1, 2], [3, 6], [np.nan, 9]]])
    got = run(optax.chain(sl.all_gather_average("replica"), optax.sgd(1.0)), deltas)
    np.testing.assert_array_equal(got, [[-2, -4]])


def test_a_step_before_the_selection_still_conserves():
    x = np.random.default_rng(0).normal(size=(64, 64)).astype(np.float32)
    tx = sl.error_feedback(optax.chain(optax.scale(0.5), sl.chunked_top_k()))
    payload, state = tx.update(x, tx.init(x))
    np.testing.assert_array_equal(sl.decode(payload), restatement.top_k(x / 2))
    np.testing.assert_array_equal(sl.decode(payload) + state.error, x)


def test_a_refund_restores_the_accumulated_buffer():
    x = np.random.default_rng(0).normal(size=(64, 64)).astype(np.float32)
    tx = optax.chain(sl.error_feedback(optax.chain(sl.chunked_top_k(), sl.quantize())))
    payload, state = tx.update(x, tx.init(x))
    refunded = Method(optax.identity(), tx).refund(state, payload)
    np.testing.assert_allclose(refunded[0].error, x, rtol=1e-6)
