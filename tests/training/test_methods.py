"""Each method's sender and receiver against a NumPy restatement, and whether it learns."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import sparseloco_jax as sl
from sparseloco_jax.cli.settings import parse_config
from sparseloco_jax.training.methods import build_method
from tests import restatement
from tests.transforms.test_outer import run

DELTAS = np.random.default_rng(0).normal(size=(3, 2, 64, 64)).astype(np.float32)


def trained(flags):
    """The weights after each round, and the bytes of one."""
    method = build_method(parse_config(flags.split(), "train"))
    gather = sl.all_gather_average("replica", method.over)
    weights = run(optax.chain(method.sender, gather, method.receiver), DELTAS)
    return np.asarray(weights), sl.payload_bytes(method.payloads(DELTAS[0, 0]))


def nesterov(steps):
    velocity, out = 0, []
    for step in steps:
        velocity = np.float32(0.9) * velocity + step
        out.append(step + np.float32(0.9) * velocity)
    return np.stack(out)


def sparse(x):
    return restatement.lloyd(restatement.top_k(x))


def moves(**options):
    return -np.diff(restatement.outer_rounds(DELTAS, sparse, **options), axis=0, prepend=0)


def bfloat16(x):
    return x.astype(jnp.bfloat16).astype(np.float32)


@pytest.mark.parametrize(
    ("flags", "steps", "size"),
    [
        ("--method diloco", lambda: 0.6 * nesterov(DELTAS.mean(1)), 4 * 4096),
        (
            "--method diloco --compress.bits 16",
            lambda: 0.6 * nesterov(bfloat16(DELTAS).mean(1)),
            2 * 4096,
        ),
        (
            "--method diloco --compress.bits 8 --compress.scheme published",
            lambda: (
                0.6
                * nesterov([np.mean([restatement.published(x, 8) for x in d], 0) for d in DELTAS])
            ),
            4096 + 4 * 256,
        ),
        (
            "--method diloco --outer.local-momentum --compress.bits 16",
            lambda: 0.6 * bfloat16(nesterov(DELTAS)).mean(1),
            2 * 4096,
        ),
        ("--outer.momentum 0.9", lambda: nesterov(moves()), 148),
        ("--compress.decay 0 --outer.stride 0", lambda: moves(decay=0), 148),
    ],
)
def test_a_method_matches_its_restatement(flags, steps, size):
    weights, sent = trained(flags)
    # A value on the edge of a bin may round either way.
    assert np.mean(np.abs(weights + steps().cumsum(0)) > 1e-5) < 2e-3
    assert sent == size


def test_eight_bit_diloco_stays_near_the_dense_one():
    weights, sent = trained("--method diloco --compress.bits 8")
    dense = -0.6 * nesterov(DELTAS.mean(1)).cumsum(0)
    assert 0 < np.linalg.norm(weights - dense) < 0.02 * np.linalg.norm(dense)
    assert sent == 4096 + 4


def test_random_k_sends_the_buffers_mean_at_shared_entries_and_no_indices():
    weights, sent = trained("--compress.selection random_k --compress.bits 32")
    errors = 0
    for delta, step in zip(DELTAS, -np.diff(weights, axis=0, prepend=0), strict=True):
        errors, drawn = 0.95 * errors + delta, step != 0
        assert drawn.sum() == 128
        np.testing.assert_allclose(step, errors.mean(0) * drawn, atol=1e-5)
        errors = errors * ~drawn
    assert sent == 4 * 128


def test_the_default_chain_converges_and_the_papers_only_with_error_feedback():
    target = jax.random.normal(jax.random.key(0), (64, 64)) / 8

    @functools.partial(jax.jit, static_argnums=1)
    def final_loss(decay, stride=0):
        tx = sl.sparseloco(optax.adamw(1e-3), 5, "replica", decay=decay, stride=stride)

        def step(carry, key):
            grads = carry[0] - target + 0.1 * jax.random.normal(key, target.shape)
            updates, state = tx.update(grads, carry[1], carry[0])
            return (optax.apply_updates(carry[0], updates), state), None

        def replica(keys):
            return jax.lax.scan(step, (0 * target, tx.init(0 * target)), keys)[0][1].anchor

        anchor = jax.vmap(replica, axis_name="replica")(
            jax.random.split(jax.random.key(1), (4, 400))
        )
        return jnp.mean((anchor - target[None]) ** 2) / jnp.mean(target**2)

    assert max(final_loss(None, None), final_loss(0.95)) < 0.1
    assert final_loss(0.0) > 0.3
