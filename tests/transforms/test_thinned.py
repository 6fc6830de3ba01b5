import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import PartitionSpec as P

import sparseloco_jax as sl

SENDER = sl.error_feedback(sl.chunked_top_k(4, 16))
RNG = np.random.default_rng(0)


def tiles(x):
    return (
        x.reshape(-1, len(x[0]) // 4, 4, x.shape[2] // 4, 4).swapaxes(2, 3).reshape(len(x), -1, 16)
    )


def largest(x, count):
    return np.abs(x) >= np.sort(np.abs(x))[..., -count, None]


@pytest.mark.parametrize("over", ["senders", pytest.param("replicas", marks=pytest.mark.slow)])
def test_the_sum_s_largest_entries_are_averaged_and_all_others_go_back(over):
    deltas = {
        "a": np.float32(RNG.normal(size=(4, 4, 12))),
        "b": np.float32(RNG.normal(size=(4, 8, 4))),
    }
    deltas["a"][3, 0, 0] = np.nan
    tx = sl.thinned_average(SENDER, 6, "replica", over)
    step = jax.vmap(lambda x: tx.update(x, tx.init(x)), out_axes=(None, 0), axis_name="replica")
    averages, state = jax.jit(step)(deltas)
    for name, delta in deltas.items():
        own = tiles(delta[:3])
        sent = own * largest(own, 4)
        kept = largest(sent.sum(0), 6)
        divisor = (sent != 0).sum(0).clip(1) if over == "senders" else 3
        found, errors = tiles(averages[name][None])[0], tiles(state.error[name])
        np.testing.assert_allclose(found, kept * sent.sum(0) / divisor, rtol=0.15)
        np.testing.assert_array_equal(errors[:3], own - sent * kept)
        assert not errors[3].any()


def exchange(replicas, fsdp, deltas):
    mesh = jax.make_mesh((replicas, fsdp), ("replica", "fsdp"), (jax.sharding.AxisType.Auto,) * 2)
    specs = {"w": P("fsdp"), "b": P()}
    tx = sl.sparseloco(optax.sgd(1.0), 1, "replica", keep=256, param_specs=specs)
    tx, params = sl.stacked(tx, mesh, "replica"), optax.tree.zeros_like(deltas)
    with jax.set_mesh(mesh):
        arguments = deltas, tx.init(params), params
        compiled = jax.jit(tx.update).lower(*arguments).compile()
        return sl.synced_params(compiled(*arguments)[1]), sl.link_bytes(compiled, mesh, "replica")


@pytest.mark.slow
def test_any_mesh_gives_the_same_bits_and_the_link_carries_little():
    deltas = {"w": RNG.normal(size=(8, 1024, 64)), "b": RNG.normal(size=(8, 70))}
    deltas = jax.tree.map(jnp.float32, deltas)
    (flat, crossing), (sharded, crossing_2) = exchange(8, 1, deltas), exchange(2, 2, deltas)
    np.testing.assert_equal(*jax.device_get((flat, sharded)))
    assert np.count_nonzero(flat["w"]) == 16 * 256
    # Of each chunk, a replica sends 148 bytes and its share of 324. The vector's are padded.
    each = 16 * (148 + 324 / 8)
    assert each <= crossing < 1.2 * each
    assert 4 * each <= crossing_2 < 1.2 * 4 * each


@pytest.mark.parametrize(
    ("sender", "message"),
    [
        (sl.chunked_top_k(), "needs sl.error_feedback"),
        (sl.error_feedback(sl.random_k()), "rules out"),
        (sl.error_feedback(optax.chain(sl.chunked_top_k(), sl.quantize(2, "published"))), "rules"),
        (SENDER, "at most the chunk size"),
    ],
)
def test_what_cannot_be_thinned_is_refused(sender, message):
    tx, x = sl.thinned_average(sender, 17, None), jnp.ones(4)
    with pytest.raises((TypeError, ValueError), match=message):
        jax.eval_shape(tx.update, x, tx.init(x))
