"""`step_ahead` and `fragments`, against a restatement that works on masks of whole leaves."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

import sparseloco_jax as sl
from sparseloco_jax import models
from sparseloco_jax.training.presets import load_config
from sparseloco_jax.transforms.fragments import Fragments
from tests import restatement
from tests.transforms.test_local_steps import assert_agree, descend, under_vmap

R, H = 2, 5
RNG = np.random.default_rng(0)
START = {"w": np.float32(RNG.normal(size=(128, 64))), "b": np.ones(70, np.float32)}
TARGETS = jax.tree.map(lambda p: np.float32(RNG.normal(size=(R, 3 * H, *p.shape))), START)


def owners(params, count):
    """For each entry, the fragment that it belongs to."""
    fragments, owner = Fragments(params, count), jax.tree.map(np.zeros_like, params)

    def mark(owner):
        for n in range(count):
            pieces = jax.tree.map(lambda x, n=n: x + n + 1, fragments[n].take(owner))
            owner = fragments[n].put(owner, pieces)
        return owner

    return jax.tree.map(lambda x: np.asarray(x) - 1, jax.jit(mark)(owner))


@pytest.mark.parametrize("count", [2, 3, 8])
def test_fragments_share_out_whole_tiles_evenly(count):
    shapes = [(5, 128, 192), (700, 130), (3, 96, 64), (7, 200), (1000,), (), (0, 64)]
    owner = owners([np.zeros(shape, np.float32) for shape in shapes], count)
    for leaf in owner:
        assert all(len(np.unique(tile)) == 1 for tile in restatement.tiles(leaf, 4096))
    sizes = np.bincount(np.concatenate([leaf.ravel() for leaf in owner]).astype(int))
    assert len(sizes) == count
    assert sizes.max() - sizes.min() <= 128 * 192


def test_fragments_written_in_place_make_up_the_whole():
    shapes = [(5, 128, 192), (700, 130), (7, 200), (1000,), (), (0, 64)]
    whole = [np.float32(np.arange(math.prod(shape)) + 1).reshape(shape) for shape in shapes]
    fragments, found = Fragments(whole, 3), [np.zeros(shape, np.float32) for shape in shapes]
    taken = jax.jit(lambda x: [fragments[n].take(x) for n in range(3)])(whole)
    for n, pieces in enumerate(taken):
        fragments[n].write(found, jax.device_get(pieces))
    jax.tree.map(np.testing.assert_array_equal, found, whole)


@pytest.mark.parametrize("preset", ["llama-8b", "llama-70b"])
def test_the_fragments_of_large_models_have_equal_shapes(preset):
    shapes = models.build(load_config(preset).model).shapes
    fragments = Fragments(shapes, 8)
    assert {fragments[n].like for n in range(8)} == {0}


def restated(name, count, gamma, outer):
    """The anchor and each replica's weights after every step of SGD at rate 0.5."""
    owner, anchor = owners(START, count)[name], START[name]
    weights, errors, history = np.stack([anchor] * R), np.zeros((R, *anchor.shape), "f"), []
    due = {math.ceil((n + 1) * H / count): n for n in range(count)}
    for step in range(3 * H):
        weights = weights - np.float32(0.5) * (weights - TARGETS[name][:, step])
        if step % H + 1 in due:
            ours = owner == due[step % H + 1]
            move, left = outer(anchor - gamma * errors - weights, errors, ours, step // H)
            anchor, errors = np.where(ours, anchor - move, anchor), np.where(ours, left, errors)
            weights = np.where(ours, anchor - gamma * errors, weights)
        history.append((anchor, weights))
    return [np.stack(x) for x in zip(*history, strict=True)]


def sparse(deltas, errors, ours, cycle):
    errors = np.float32(0.9) * errors + deltas
    sent = np.stack([restatement.lloyd(restatement.top_k(error, 512)) for error in errors])
    return 0.5**cycle * restatement.average(sent), errors - sent


def halving(count):
    return 0.5 ** count.astype(jnp.float32)


def assert_follows(history, count, gamma, outer):
    params, state = history
    assert_agree(state.anchor)
    for name in START:
        anchor, weights = restated(name, count, np.float32(gamma), outer())
        np.testing.assert_allclose(state.anchor[name][0], anchor, atol=1e-5)
        np.testing.assert_allclose(np.swapaxes(params[name], 0, 1), weights, atol=1e-5)


def sparseloco(**options):
    rest = {"k": 512, "decay": 0.9, "outer_learning_rate": halving}
    return sl.sparseloco(optax.sgd(0.5), H, "replica", **rest, **options)


@pytest.mark.parametrize(("count", "gamma"), [(1, 0.6), (3, 0.6)])
def test_sparseloco_follows_the_restatement_at_every_step(count, gamma):
    history = under_vmap(sparseloco(step_ahead=gamma, fragments=count), TARGETS, START)
    assert_follows(history, count, gamma, lambda: sparse)


@pytest.mark.slow
@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_a_sharded_replica_follows_it_too(kind):
    specs = {"w": P("fsdp"), "b": P()}
    tx = sparseloco(step_ahead=0.6, fragments=2, param_specs=specs)

    def replica(params, targets):
        params = jax.lax.pcast(params, "replica", to="varying")
        history = descend(tx, params, jax.tree.map(lambda t: t[0], targets))
        return jax.tree.map(lambda x: x[None], history)

    placed = {"in_specs": (P(), P("replica")), "out_specs": P("replica"), "axis_names": {"replica"}}
    with jax.set_mesh(jax.make_mesh((R, 2), ("replica", "fsdp"), (kind,) * 2)):
        inputs = jax.device_put(START, specs), jax.device_put(TARGETS, P("replica"))
        history = jax.device_get(jax.jit(jax.shard_map(replica, **placed))(*inputs))
    assert_follows(history, 2, 0.6, lambda: sparse)


def test_each_fragment_has_its_own_momentum():
    def outer():
        velocity = 0

        def nesterov(deltas, errors, ours, cycle):
            nonlocal velocity
            velocity = np.where(ours, 0.9 * velocity + deltas.mean(0), velocity)
            return 0.6 * (deltas.mean(0) + 0.9 * velocity), errors

        return nesterov

    tx = sl.diloco(optax.sgd(0.5), H, "replica", fragments=H)
    assert_follows(under_vmap(tx, TARGETS, START), H, 0, outer)


def test_an_idle_bfloat16_replica_adds_nothing_to_its_buffer():
    inner = optax.sgd(lambda step: jnp.where(step < H, 0.5, 0))
    tx = sl.sparseloco(inner, H, "replica", decay=1.0, step_ahead=0.6, fragments=2, stride=0)
    start = {"w": jnp.bfloat16(START["w"])}
    with jax.numpy_dtype_promotion("standard"):
        _, state = under_vmap(tx, {"w": TARGETS["w"][:1]}, start)
    anchor, error = state.anchor["w"][0], state.outer[0].error["w"][0]
    assert (anchor[-1] != anchor[2 * H - 1]).any()
    np.testing.assert_allclose((anchor - error)[-1], (anchor - error)[2 * H - 1], atol=1e-6)


def test_a_bad_step_costs_each_fragment_one_round():
    targets = jax.tree.map(np.copy, TARGETS)
    targets["b"][1, H + 3, 0] = np.nan
    _, state = under_vmap(sl.diloco(optax.sgd(0.5), H, "replica", fragments=2), targets, START)
    assert np.diff(state.missed_rounds[1]).nonzero()[0].tolist() == [2 * H - 2, 2 * H + 1]
    assert not state.missed_rounds[0].any()
    with pytest.warns(RuntimeWarning, match="nothing in 2 of its rounds"):
        sl.synced_params(state)


@pytest.mark.parametrize(
    ("outer", "options", "cause"),
    [
        (optax.sgd(1.0), {"step_ahead": 0.5}, "needs an error buffer"),
        (optax.sgd(1.0), {"step_ahead": 1.5}, "from 0 to 1"),
        (optax.sgd(1.0), {"fragments": H + 1}, "from 1 to 5"),
        (optax.adafactor(1.0, min_dim_size_to_factor=8), {"fragments": 2}, "copies of the param"),
    ],
)
def test_what_cannot_work_is_refused(outer, options, cause):
    with pytest.raises(ValueError, match=cause):
        sl.local_steps(optax.sgd(0.1), outer, H, **options).init(START)
