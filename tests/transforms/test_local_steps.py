import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen, nnx
from flax.training.train_state import TrainState
from jax.sharding import PartitionSpec as P

import sparseloco_jax as sl
from tests import hlo, restatement

R, H = 4, 3
RNG = np.random.default_rng(0)
START = {"w": RNG.normal(size=(64, 64)).astype(np.float32), "b": np.ones(64, np.float32)}
TARGETS = jax.tree.map(lambda p: np.float32(RNG.normal(size=(R, 2 * H, *p.shape))), START)


def descend(tx, params, targets):
    """Steps toward one target after another. Gives the weights and state after each step."""

    def step(carry, target):
        params, state = carry
        grads = jax.tree.map(lambda p, t: p - t.astype(p.dtype), params, target)
        updates, state = tx.update(grads, state, params)
        return ((optax.apply_updates(params, updates), state),) * 2

    return jax.lax.scan(step, (params, tx.init(params)), targets)[1]


def under_vmap(tx, targets=TARGETS, start=START):
    run = jax.vmap(functools.partial(descend, tx), in_axes=(None, 0), axis_name="replica")
    return jax.jit(run)(start, targets)


def under_shard_map(tx, check_vma=True, private=True):
    mesh = jax.make_mesh((R, 1), ("replica", "fsdp"), (jax.sharding.AxisType.Auto,) * 2)

    def replica(params, targets):
        params = jax.lax.pcast(params, "replica", to="varying") if private else params
        history = descend(tx, params, jax.tree.map(lambda t: t[0], targets))
        return jax.tree.map(lambda x: x[None], history)

    specs = {"in_specs": (P(), P("replica")), "out_specs": P("replica"), "axis_names": {"replica"}}
    return jax.jit(jax.shard_map(replica, mesh=mesh, check_vma=check_vma, **specs))


def assert_agree(anchors):
    for leaf in map(np.asarray, jax.tree.leaves(anchors)):
        assert len({replica.tobytes() for replica in leaf}) == 1


def descended(name, anchor, first):
    local = np.stack([anchor] * R)
    for step in range(first, first + H):
        local = local - np.float32(0.5) * (local - TARGETS[name][:, step])
    return local


def restated(name, outer_step):
    """The anchor after two rounds of SGD at rate 0.5."""
    anchor = START[name]
    for first in (0, H):
        anchor = anchor - outer_step(anchor - descended(name, anchor, first))
    return anchor


def restated_sparseloco(names, stride=None):
    """Of these leaves together, with β = 0.95 and no step ahead."""
    anchor, errors = {name: START[name] for name in names}, dict.fromkeys(names, 0)
    for first in (0, H):
        averages, squares = {}, 0
        for name in names:
            delta = anchor[name] - descended(name, anchor[name], first)
            errors[name] = np.float32(0.95) * errors[name] + delta
            sent = [restatement.lloyd(restatement.top_k(error)) for error in errors[name]]
            errors[name], averages[name] = errors[name] - np.stack(sent), restatement.average(sent)
            squares += np.square(delta).reshape(R, -1).sum(1)
        length = np.sqrt(sum(np.square(x).sum() for x in averages.values()))
        rate = float(jnp.bfloat16(stride * np.median(np.sqrt(squares)) / length)) if stride else 1
        anchor = {name: anchor[name] - rate * averages[name] for name in names}
    return anchor


@pytest.mark.parametrize("placement", ["vmap", "shard_map", "unchecked"])
def test_sparseloco_matches_the_restatement_on_every_replica(placement):
    options = {"decay": 0.95, "step_ahead": 0, "stride": 1.25, "outer_learning_rate": 1.0}
    tx = sl.sparseloco(optax.sgd(0.5), H, "replica", **options)
    if placement == "vmap":
        params, state = under_vmap(tx)
    else:
        params, state = under_shard_map(tx, placement == "shard_map")(START, TARGETS)
    anchors = sl.synced_params(state)
    assert_agree(anchors)
    for name, expected in restated_sparseloco(START, 1.25).items():
        np.testing.assert_allclose(anchors[name][0, -1], expected, atol=1e-5)
        np.testing.assert_allclose(params[name][:, -1], anchors[name][:, -1], atol=1e-6)
        np.testing.assert_array_equal(anchors[name][0, H - 2], START[name])


def test_diloco_matches_the_restatement():
    velocity = 0

    def nesterov(deltas):
        nonlocal velocity
        velocity = 0.9 * velocity + deltas.mean(0)
        return 0.6 * (deltas.mean(0) + 0.9 * velocity)

    _, state = under_shard_map(sl.diloco(optax.sgd(0.5), H, "replica"))(START, TARGETS)
    assert_agree(state.anchor)
    np.testing.assert_allclose(state.anchor["w"][0, -1], restated("w", nesterov), atol=1e-5)


def test_only_packed_payloads_cross_and_only_at_the_sync():
    run = under_shard_map(sl.sparseloco(optax.adamw(0.1), H, "replica"))
    gather = hlo.assert_only_payloads_cross(run.lower(START, TARGETS).compile().as_text(), R)
    assert "/cond/" in gather.name
    assert gather.shapes == [("u32", R * (37 + 3))]


@pytest.mark.parametrize("specs", [None, P()])
def test_replicated_parameters_are_refused_rather_than_trained_data_parallel(specs):
    tx = sl.sparseloco(optax.sgd(0.5), H, "replica", param_specs=specs)
    with pytest.raises(ValueError, match="pcast"):
        under_shard_map(tx, private=False).lower(START, TARGETS)


def test_a_batched_state_does_not_sync_at_every_step():
    syncs = []

    def count(updates, state, params=None):
        jax.debug.callback(lambda: syncs.append(1))
        return updates, state

    outer = optax.chain(optax.GradientTransformation(lambda _: (), count), optax.sgd(1.0))
    tx = sl.local_steps(optax.sgd(0.5), outer, H)
    params = jnp.ones((R, 5))
    state, update = jax.vmap(tx.init)(params), jax.jit(jax.vmap(tx.update), donate_argnums=1)
    for _ in range(2 * H):
        _, state = update(params, state, params)
    jax.effects_barrier()
    assert len(syncs) == 2


INNER = {
    "muon": lambda: optax.contrib.muon(0.1),
    "schedule": lambda: optax.inject_hyperparams(optax.adamw)(optax.linear_schedule(0.1, 0, 9)),
    "multi_steps": lambda: optax.MultiSteps(optax.adamw(0.1), 2),
    "apply_if_finite": lambda: optax.apply_if_finite(optax.adamw(0.1), 3),
    "noise": lambda: optax.noisy_sgd(0.1, key=jax.random.key(0)),
}


@pytest.mark.parametrize("name", INNER)
def test_any_inner_optimizer_runs_as_it_would_alone(name):
    start, targets = {"w": START["w"]}, {"w": TARGETS["w"]}
    params, _ = under_vmap(sl.diloco(INNER[name](), H, "replica"), targets, start)
    alone, _ = under_vmap(INNER[name](), targets, start)
    np.testing.assert_allclose(params["w"][:, : H - 1], alone["w"][:, : H - 1], atol=1e-6)
    step = 0.6 * 1.9 * (start["w"] - alone["w"][:, H - 1].mean(0))
    np.testing.assert_allclose(params["w"][0, H - 1], start["w"] - step, atol=1e-5)


@functools.cache
def guarded(method):
    tx = getattr(sl, method)(optax.adamw(0.1), H, "replica")
    return jax.jit(jax.vmap(functools.partial(descend, tx, START), axis_name="replica"))


@pytest.mark.parametrize("method", ["sparseloco", "diloco"])
@pytest.mark.parametrize(("poison", "step"), [(np.nan, 0), (np.inf, H - 1), (1e30, 1)])
def test_a_replica_with_a_bad_gradient_sits_the_round_out(method, poison, step):
    targets = jax.tree.map(np.copy, TARGETS)
    targets["b"][-1, step, 7] = poison
    params, state = guarded(method)(targets)
    _, others = guarded(method)(jax.tree.map(lambda t: t[:-1], TARGETS))

    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves((params, state)))
    np.testing.assert_allclose(state.anchor["w"][0, H - 1], others.anchor["w"][0, H - 1], atol=1e-6)
    np.testing.assert_allclose(params["w"][-1, H - 1], state.anchor["w"][-1, H - 1], atol=1e-6)
    assert state.missed_rounds[:, -1].tolist() == [0, 0, 0, 1]
    assert_agree(state.anchor)
    if method == "sparseloco":
        error = state.outer[0].error["w"][-1]
        assert not error[H - 1].any()
        assert error[-1].any()


def test_an_unhealthy_replica_keeps_its_error_buffer():
    targets = jax.tree.map(np.copy, TARGETS)
    targets["w"][0, H] = np.nan
    error = guarded("sparseloco")(targets)[1].outer[0].error["w"][0]
    np.testing.assert_array_equal(error[-1], error[H - 1])


def test_bfloat16_lands_on_the_anchor_and_an_idle_replica_sends_nothing():
    start = jax.tree.map(jnp.bfloat16, START)
    inner = optax.sgd(lambda step: jnp.where(step < H, 0.5, 0))
    outer = optax.chain(sl.all_gather_average("replica"), optax.sgd(0.77))
    with jax.numpy_dtype_promotion("standard"):
        params, state = under_vmap(sl.local_steps(inner, outer, H), start=start)
    anchor = state.anchor["w"][0]
    assert (params["w"].dtype, anchor.dtype) == (jnp.bfloat16, jnp.float32)
    assert (anchor[H - 1] != anchor[H - 1].astype(jnp.bfloat16)).any()
    np.testing.assert_array_equal(params["w"][0, H - 1], anchor[H - 1].astype(jnp.bfloat16))
    np.testing.assert_array_equal(anchor[-1], anchor[H - 1])


def test_leaves_can_be_sparse_dense_or_frozen():
    start, targets = {**START, "c": START["b"]}, {**TARGETS, "c": TARGETS["b"]}
    groups = {
        "sparse": sl.sparseloco(optax.sgd(0.5), H, "replica", outer_learning_rate=1.0),
        "dense": sl.diloco(
            optax.sgd(0.5), H, "replica", outer_learning_rate=1.0, outer_momentum=0.0
        ),
        "frozen": optax.set_to_zero(),
    }
    tx = optax.partition(groups, {"w": "sparse", "b": "dense", "c": "frozen"})
    params, state = under_vmap(tx, targets, start)
    with pytest.raises(ValueError, match="state, params"):
        sl.synced_params(state)
    assert_agree(sl.synced_params(state, params))
    np.testing.assert_allclose(params["w"][0, -1], restated_sparseloco(["w"])["w"], atol=1e-5)
    np.testing.assert_allclose(params["b"][0, -1], restated("b", lambda d: d.mean(0)), atol=1e-5)
    np.testing.assert_array_equal(params["c"][0, -1], start["c"])


def test_a_leaf_frozen_by_the_inner_optimizer_keeps_its_bits():
    inner = optax.selective_transform(optax.adamw(0.1), freeze_mask={"w": True, "b": False})
    params, _ = under_vmap(sl.sparseloco(inner, H, "replica"))
    np.testing.assert_array_equal(params["w"][0, -1], START["w"])
    assert (params["b"][0, -1] != START["b"]).any()


@pytest.mark.parametrize("inner", [optax.sgd(0.5), optax.adamw(0.1, weight_decay=0.1)])
@pytest.mark.parametrize("method", [sl.sparseloco, sl.diloco])
def test_entries_that_are_not_finite_keep_their_bits_and_stop_nothing(method, inner):
    params = {"w": jnp.zeros(3), "mask": jnp.array([0, -np.inf, np.inf, np.nan])}
    tx, before = method(inner, 2), np.asarray(params["mask"]).tobytes()
    state, update = tx.init(params), jax.jit(tx.update)
    for _ in range(4):
        updates, state = update({"w": params["w"] - 1, "mask": jnp.zeros(4)}, state, params)
        params = optax.apply_updates(params, updates)
    assert (state.anchor["w"].max() > 0, state.missed_rounds) == (True, 0)
    assert {np.asarray(tree["mask"]).tobytes() for tree in (params, state.anchor)} == {before}


def test_a_missed_round_is_not_silent():
    tx, params = sl.diloco(optax.sgd(0.5), 1), jnp.ones(2)
    with pytest.warns(RuntimeWarning, match="sent nothing in 1 of its rounds"):
        _, state = tx.update(params * np.nan, tx.init(params), params)
    with pytest.warns(RuntimeWarning, match="sent nothing in 2 of its rounds"):
        sl.synced_params(jax.jit(tx.update)(params * np.nan, state, params)[1])


def test_extra_arguments_and_the_users_count_pass_through():
    tx = optax.chain(optax.clip(1.0), sl.sparseloco(optax.polyak_sgd(1.0), H))
    params = jnp.ones(2)
    updates, state = tx.update(params, tx.init(params), params, value=0.5)
    np.testing.assert_allclose(updates, [-0.25, -0.25])
    np.testing.assert_array_equal(sl.synced_params(state), params)
    assert optax.tree.get(sl.sparseloco(optax.adam(0.1)).init(params), "count") == 0


def test_flax_nnx_and_linen_train_alike():
    x = np.float32(RNG.normal(size=(16, 8)))
    tx = sl.sparseloco(optax.adamw(0.05), sync_every=2, k=2048)
    model = nnx.Linear(8, 4, rngs=nnx.Rngs(0))
    start = jax.tree.map(jnp.copy, nnx.to_pure_dict(nnx.state(model)))
    optimizer = nnx.Optimizer(model, tx, wrt=nnx.Param)
    state = TrainState.create(apply_fn=linen.Dense(4).apply, params=start, tx=tx)

    @nnx.jit
    def nnx_step(model, optimizer):
        optimizer.update(model, nnx.grad(lambda model: jnp.mean(model(x) ** 2))(model))

    @functools.partial(jax.jit, donate_argnums=0)
    def linen_step(state):
        grads = jax.grad(lambda p: jnp.mean(state.apply_fn({"params": p}, x) ** 2))(state.params)
        return state.apply_gradients(grads=grads)

    before = jnp.mean(model(x) ** 2)
    for _ in range(20):
        nnx_step(model, optimizer)
        state = linen_step(state)
    assert jnp.mean(model(x) ** 2) < before / 5
    np.testing.assert_allclose(
        sl.synced_params(optimizer.opt_state)["kernel"][...],
        sl.synced_params(state.opt_state)["kernel"],
        atol=1e-5,
    )
