import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

import sparseloco_jax as sl
from tests import hlo, restatement

SHAPES = {"rows": (256, 70), "layers": (2, 128, 64), "moved": (96, 256), "odd": (20, 12)}
SPECS = {"rows": P("fsdp"), "layers": P(None, "fsdp"), "moved": P("fsdp"), "odd": P(None, "fsdp")}
RNG = np.random.default_rng(0)
GRADS = {name: np.float32(RNG.normal(size=(2, 2, *shape))) for name, shape in SHAPES.items()}


def program(tx, fsdp, axis_type=AxisType.Auto):
    """Two steps on two replicas, each sharded `fsdp` ways: the compiled program and its result."""
    mesh = jax.make_mesh((2, fsdp), ("replica", "fsdp"), (axis_type,) * 2)

    def replica(grads):
        def step(carry, grads):
            updates, state = tx.update(grads, carry[1], carry[0])
            return (optax.apply_updates(carry[0], updates), state), None

        grads = jax.tree.map(lambda g: g[0], grads)
        params = jax.tree.map(lambda g: 0 * g[0], grads)
        _, state = jax.lax.scan(step, (params, tx.init(params)), grads)[0]
        return jax.tree.map(lambda x: x[None], (state.anchor, optax.tree.get(state, "error")))

    specs = {"in_specs": P("replica"), "out_specs": P("replica"), "axis_names": {"replica"}}
    with jax.set_mesh(mesh):
        grads = {k: jax.device_put(g, P("replica", None, *SPECS[k])) for k, g in GRADS.items()}
        compiled = jax.jit(jax.shard_map(replica, **specs)).lower(grads).compile()
        return compiled, jax.device_get(compiled(grads))


def exact(param_specs):
    """A chain whose accumulated buffers cannot depend on how products are fused."""
    halves = {"decay": 0.5, "step_ahead": 0.5}
    return sl.sparseloco(optax.sgd(1.0), 1, "replica", param_specs=param_specs, **halves)


@pytest.fixture(scope="module")
def unsharded():
    return program(exact(None), 1)[1]


@pytest.mark.parametrize(("fsdp", "axis_type"), [(4, AxisType.Auto), (2, AxisType.Explicit)])
def test_the_bits_do_not_depend_on_the_sharding(unsharded, fsdp, axis_type):
    compiled, result = program(exact(SPECS), fsdp, axis_type)
    jax.tree.map(np.testing.assert_array_equal, result, unsharded)
    gather = hlo.assert_only_payloads_cross(compiled.as_text(), 2, fsdp, gathers=2)
    assert all(len(group) == 2 for group in gather.groups)


def test_replicas_can_span_a_mesh_axis_and_a_vmap():
    tx = sl.sparseloco(optax.sgd(1.0), 1, ("replica", "local"), param_specs=P("fsdp"), stride=0)
    grads = np.float32(RNG.normal(size=(4, 128, 64)))

    def replica(grad):
        return tx.update(grad, tx.init(0 * grad), 0 * grad)[0]

    with jax.set_mesh(jax.make_mesh((2, 2), ("replica", "fsdp"), (AxisType.Auto,) * 2)):
        specs = {"in_specs": P("replica"), "out_specs": P("replica"), "axis_names": {"replica"}}
        local = jax.vmap(replica, axis_name="local")
        with pytest.raises(ValueError, match="check_vma=False"):
            jax.jit(jax.shard_map(local, **specs))(grads)
        updates = jax.jit(jax.shard_map(local, check_vma=False, **specs))(grads)
    sent = [restatement.lloyd(restatement.top_k(grad)) for grad in grads]
    np.testing.assert_allclose(np.asarray(updates)[3], -restatement.average(sent), atol=1e-6)


def test_clipping_and_muon_see_whole_leaves():
    inner = optax.chain(optax.clip_by_global_norm(1.0), optax.contrib.muon(1.0, eps=1e-3))
    keep_all = sl.error_feedback(sl.chunked_top_k(4096))
    exchange = optax.chain(keep_all, sl.all_gather_average("replica"))
    results = [
        program(sl.local_steps(inner, optax.chain(chain, optax.sgd(1.0)), 2), fsdp)[1][0]
        for chain, fsdp in ((exchange, 1), (sl.per_shard(exchange, SPECS), 2))
    ]
    for name in SHAPES:
        np.testing.assert_allclose(results[0][name], results[1][name], atol=1e-4)


@pytest.mark.parametrize(
    ("specs", "cause"),
    [({"rows": P()}, "no PartitionSpec"), (P("replica"), "only the axes"), (P("tp"), "only the")],
)
def test_wrong_specs_are_named(specs, cause):
    with pytest.raises(ValueError, match=cause):
        program(exact(specs), 2)


def test_sharded_leaves_without_specs_and_another_chunk_size_are_named():
    with pytest.raises(ValueError, match="Pass param_specs"):
        program(exact(None), 2, AxisType.Explicit)
    chain = optax.chain(sl.chunked_top_k(8, 256), sl.all_gather_average("replica"))
    with pytest.raises(ValueError, match="chunk_size=256"):
        program(sl.local_steps(optax.sgd(1.0), sl.per_shard(chain, SPECS), 1), 2)


def test_a_missing_mesh_is_named():
    tx, params = sl.sparseloco(optax.sgd(1.0), param_specs=P()), jnp.ones(3)
    with pytest.raises(ValueError, match="set_mesh"):
        jax.eval_shape(tx.update, params, tx.init(params), params)
