"""Loops that are sharded by `jit` alone: what they compute, and what crosses their links."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import sparseloco_jax as sl

SHAPE, R = (256, 128), 4
TARGETS = np.random.default_rng(0).normal(size=(R, *SHAPE)).astype(np.float32)
_CODED = optax.chain(sl.chunked_top_k(), sl.quantize())
PAYLOAD = sl.payload_bytes(
    jax.eval_shape(lambda x: _CODED.update(x, _CODED.init(x))[0], TARGETS[0])
)


def mesh_of(shape, kind=AxisType.Auto, names=("replica", "fsdp")):
    return jax.make_mesh(shape, names, (kind,) * 2, devices=jax.devices()[: np.prod(shape)])


def chain(**options):
    return sl.sparseloco(optax.sgd(0.25), 2, "replica", **options)


def step(tx, params, state, target):
    grads = jax.grad(lambda p: jnp.sum((p - target) ** 2) / 2)(params)
    updates, state = tx.update(grads, state, params)
    return optax.apply_updates(params, updates), state


def trained(run, params, state, targets):
    compiled = jax.jit(run).lower(params, state, targets).compile()
    for _ in range(4):
        inputs = jax.device_put((params, state, targets), compiled.input_shardings[0])
        params, state = compiled(*inputs)
    return compiled, state


def under_vmap(tx, targets, **options):
    run = jax.vmap(functools.partial(step, tx), axis_name="replica", **options)
    return trained(run, targets * 0, jax.vmap(tx.init)(targets * 0), targets)


@functools.cache
def on_one_device(fragments=1):
    return sl.synced_params(under_vmap(chain(fragments=fragments), TARGETS)[1])[0]


def assert_only_payloads_cross(compiled, mesh, payloads, axis="replica"):
    assert sl.link_bytes(compiled, mesh, axis) == pytest.approx(payloads * PAYLOAD, rel=0.05)
    assert sl.link_bytes(compiled, mesh, axis, sync=False) <= 16


@pytest.mark.parametrize(
    ("route", "shape", "kind", "fragments"),
    [
        ("stacked", (4, 2), AxisType.Explicit, 1),
        ("replicate", (2, 2), AxisType.Auto, 1),
        pytest.param("stacked", (4, 1), AxisType.Auto, 1, marks=pytest.mark.slow),
        pytest.param("stacked", (2, 2), AxisType.Auto, 2, marks=pytest.mark.slow),
        pytest.param("replicate", (2, 2), AxisType.Explicit, 2, marks=pytest.mark.slow),
    ],
)
def test_replicas_on_a_mesh_send_payloads_and_train_as_on_one_device(route, shape, kind, fragments):
    mesh = mesh_of(shape, kind)
    tx = chain(fragments=fragments, param_specs=P(None, "fsdp"))
    targets = jax.device_put(TARGETS, NamedSharding(mesh, P("replica", None, "fsdp")))
    with jax.set_mesh(mesh):
        if route == "stacked":
            tx = sl.stacked(tx, mesh, "replica")
            run, state = functools.partial(step, tx), tx.init(targets * 0)
            assert all(x.sharding == targets.sharding for x in jax.tree.leaves(state) if x.ndim > 2)
        else:
            run = sl.replicate(functools.partial(step, tx), mesh, "replica")
            state = sl.replicate(tx.init, mesh, "replica")(targets * 0)
        compiled, state = trained(run, targets * 0, state, targets)
        anchor = np.asarray(sl.synced_params(state))
        if route == "stacked":
            reading = jax.jit(sl.synced_params).lower(state).compile()
            assert sl.link_bytes(reading, mesh, "replica") == 0
    assert_only_payloads_cross(compiled, mesh, R // shape[0] / fragments)
    anchor = anchor if route == "stacked" else anchor[-1]
    np.testing.assert_allclose(anchor, on_one_device(fragments), atol=1e-6)


def test_vmap_over_a_sharded_axis_sends_payloads():
    mesh = mesh_of((4, 1), names=("data", "model"))
    compiled, state = under_vmap(chain(), jax.device_put(TARGETS, NamedSharding(mesh, P("data"))))
    assert_only_payloads_cross(compiled, mesh, 1, "data")
    np.testing.assert_allclose(sl.synced_params(state)[0], on_one_device(), atol=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("jitted", [False, True])
def test_a_state_made_under_vmap_lies_with_its_replica(jitted):
    mesh, tx = mesh_of((4, 1)), sl.sparseloco(optax.adam(0.25), 2, "replica")
    targets = jax.device_put(TARGETS, NamedSharding(mesh, P("replica")))
    with jax.set_mesh(mesh):
        state = (jax.jit(jax.vmap(tx.init)) if jitted else jax.vmap(tx.init))(targets)
        run = jax.vmap(functools.partial(step, tx), axis_name="replica")
        compiled = jax.jit(run).lower(targets, state, targets).compile()
    assert_only_payloads_cross(compiled, mesh, 1)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "spec", "told"),
    [
        (AxisType.Auto, P(None, "fsdp"), False),
        (AxisType.Explicit, P(), False),
        (AxisType.Auto, P(), True),
    ],
)
def test_devices_that_hold_the_same_payload_send_it_once_between_them(kind, spec, told):
    mesh, tx = mesh_of((4, 2), kind), chain(param_specs=spec if told else None)
    targets = jax.device_put(TARGETS, NamedSharding(mesh, P("replica", *spec)))
    with jax.set_mesh(mesh):
        run = sl.replicate(functools.partial(step, tx), mesh, "replica")
        state = sl.replicate(tx.init, mesh, "replica")(targets * 0)
        compiled, state = trained(run, targets * 0, state, targets)
    assert_only_payloads_cross(compiled, mesh, 1)
    np.testing.assert_allclose(np.asarray(state.anchor)[-1], on_one_device(), atol=1e-6)


@pytest.mark.parametrize(
    ("kind", "axis", "specs", "spmd"),
    [
        (AxisType.Explicit, "replica", None, False),
        (AxisType.Auto, "replica", P("fsdp"), False),
        (AxisType.Auto, "replica", P("fsdp"), True),
        (AxisType.Auto, "data", P("fsdp"), False),
    ],
)
def test_a_vmap_that_would_send_dense_arrays_is_refused(kind, axis, specs, spmd):
    mesh = mesh_of((4, 2), kind, (axis, "fsdp"))
    targets = jax.device_put(TARGETS, NamedSharding(mesh, P(axis)))
    with jax.set_mesh(mesh), pytest.raises(ValueError, match=r"sl\.stacked"):
        under_vmap(chain(param_specs=specs), targets, spmd_axis_name=axis if spmd else None)


def test_stacked_serves_nnx_in_bfloat16():
    mesh = mesh_of((2, 1))
    linear = functools.partial(nnx.Linear, 64, 64, param_dtype=jnp.bfloat16)
    model = nnx.vmap(lambda: linear(rngs=nnx.Rngs(0)), in_axes=(), axis_size=2)()
    optimizer = nnx.Optimizer(
        model, sl.stacked(chain(step_ahead=0), mesh, "replica"), wrt=nnx.Param
    )
    nnx.update(model, jax.device_put(nnx.state(model), NamedSharding(mesh, P("replica"))))
    update, first = nnx.jit(lambda m, o, g: o.update(m, g)), model.kernel[0]
    grads = jax.tree.map(lambda x: x.at[0].set(1), nnx.state(model))
    update(model, optimizer, grads)
    assert (model.kernel[0] != model.kernel[1]).any()
    update(model, optimizer, grads)
    anchor = sl.synced_params(optimizer.opt_state)["kernel"][...].astype(jnp.bfloat16)
    assert (model.kernel[...] == anchor[None]).all()
    assert (anchor != first).any()
    coded = jax.eval_shape(lambda x: _CODED.update(x, _CODED.init(x))[0], [first, first[0]])
    compiled = update.lower(model, optimizer, grads).compile()
    assert_only_payloads_cross(compiled, mesh, sl.payload_bytes(coded) / PAYLOAD)


def test_arrays_without_the_replicas_axis_are_named():
    with pytest.raises(ValueError, match=r"leading axis of replicas.*3 in .*bias"):
        sl.replicate(jnp.add, mesh_of((2, 1)), "replica")(np.ones(2), {"bias": np.ones(3)})


def test_link_bytes_counts_every_trip_of_a_loop_and_only_the_axis_asked_for():
    mesh = mesh_of((4, 2))

    @jax.shard_map(mesh=mesh, in_specs=P("replica", "fsdp"), out_specs=P("replica", "fsdp"))
    def summing(x):
        return jax.lax.fori_loop(0, 5, lambda _, x: x + jax.lax.psum(x, "replica"), x)

    compiled = jax.jit(summing).lower(np.ones((4, 100), np.float32)).compile()
    assert [sl.link_bytes(compiled, mesh, axis) for axis in mesh.axis_names] == [5 * 400, 0]


def test_a_thinned_average_under_vmap_over_a_sharded_axis_is_refused():
    targets = jax.device_put(TARGETS, NamedSharding(mesh_of((4, 1)), P("replica")))
    with pytest.raises(ValueError, match=r"sl\.stacked"):
        under_vmap(chain(keep=128), targets)
