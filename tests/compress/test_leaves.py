import jax
import numpy as np
import optax
import pytest
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P

import sparseloco_jax as sl
from sparseloco_jax.compress import leaves
from tests import restatement


def exchange(*compressor, axis=None):
    sender = sl.error_feedback(optax.chain(*compressor), decay=0.5)
    return optax.chain(sender, sl.all_gather_average(axis, "replicas"))


@pytest.mark.parametrize("mapping", ["vmap", "shard_map"])
def test_stacked_leaves_each_get_their_own_result(mapping):
    rng = np.random.default_rng(0)
    deltas = [rng.standard_normal((2, 8 if n == 3 else 4, 4), np.float32) for n in range(7)]
    tx = exchange(sl.chunked_top_k(3, 16), axis="r")

    def twice(deltas):
        averages, state = tx.update(deltas, tx.update(deltas, tx.init(deltas))[1])
        return averages, state[0].error

    mapped = jax.vmap(twice, axis_name="r", out_axes=(None, 0))
    if mapping == "shard_map":
        mesh = Mesh(jax.devices()[:2], "r")
        mapped = jax.shard_map(twice, mesh=mesh, in_specs=P("r"), out_specs=(P(), P("r")))
    for delta, average, error in zip(deltas, *jax.jit(mapped)(deltas), strict=True):
        totals = [(x - restatement.top_k(x, 3, 16)) / 2 + x for x in delta]
        sent = np.stack([restatement.top_k(x, 3, 16) for x in totals])
        np.testing.assert_array_equal(error, totals - sent)
        np.testing.assert_array_equal(np.squeeze(average), sent.mean(0))


@pytest.mark.slow
def test_stacked_leaves_keep_their_seeds_and_tables(monkeypatch):
    deltas = list(np.random.default_rng(0).standard_normal((2, 4, 4), np.float32))
    deltas.append(np.ones((4, 32), np.float32))
    tx, results = exchange(sl.random_k(5, 16), sl.quantize(2, "published")), []
    for few in (1, 2):
        monkeypatch.setattr(leaves, "FEW", few)
        results.append(jax.jit(lambda x: tx.update(x, tx.init(x)))(deltas))
    jax.tree.map(np.testing.assert_array_equal, *results)


def test_the_loops_in_a_program_do_not_grow_with_its_leaves():
    def loops(count):
        tx = exchange(sl.chunked_top_k(), sl.quantize())
        shapes = [jax.ShapeDtypeStruct((64, 64 * (1 + n % 3)), "float32") for n in range(count)]
        jaxpr = jax.make_jaxpr(lambda x: tx.update(x, tx.init(x)))(shapes).jaxpr
        return sum("scan" in str(equation) for equation in jaxpr.eqns)

    assert 0 < loops(60) == loops(24)


@pytest.mark.slow
def test_the_outer_chain_holds_less_than_a_copy_of_the_model():
    tx = optax.chain(exchange(sl.chunked_top_k()), optax.sgd(1.0))
    params = [jax.ShapeDtypeStruct((8192, 1024 * (1 + n % 2)), "float32") for n in range(6)]

    def sync(deltas, anchor, state):
        updates, state = tx.update(deltas, state)
        return optax.apply_updates(anchor, updates), state

    state = jax.eval_shape(tx.init, params)
    compiled = jax.jit(sync, donate_argnums=(1, 2)).lower(params, params, state).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 0.8 * sl.payload_bytes(params)
