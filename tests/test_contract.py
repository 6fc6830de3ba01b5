"""Every kind of chain through every transport: the library, the collective and the swarm."""

import functools
import json

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import sparseloco_jax as sl
from sparseloco_jax import models, settings, swarm
from sparseloco_jax.training.config import Config
from sparseloco_jax.training.engine import Engine
from sparseloco_jax.training.mesh import build_mesh
from sparseloco_jax.transforms.method import Method, errors
from tests.transforms.test_local_steps import under_vmap

R, H, CYCLES = 2, 2, 2
RNG = np.random.default_rng(0)
START = {"w": np.float32(RNG.normal(size=(64, 128))), "b": np.float32([1, 2, -np.inf] * 22)}
TARGETS = jax.tree.map(lambda p: np.float32(RNG.normal(size=(R, CYCLES * H, *p.shape))), START)
INNER = optax.chain(optax.zero_nans(), optax.clip(9.0), optax.sgd(0.5))


def sparse(scheme="lloyd"):
    return sl.error_feedback(optax.chain(sl.chunked_top_k(512), sl.quantize(2, scheme)))


def method(sender, receiver=None, **options):
    return Method(INNER, sender, receiver or optax.sgd(1.0), **options)


GROUPS = {"matrix": sparse("published"), "rest": sl.error_feedback(sl.quantize(16))}
NESTEROV = optax.sgd(optax.linear_schedule(0.75, 0.25, 2), 0.5, nesterov=True)
METHODS = {
    "ahead": method(sparse(), step_ahead=0.6),
    "thinned": method(sparse(), NESTEROV, step_ahead=0.6, fragments=2, stride=1.5, keep=640),
    "masked": method(optax.masked(sparse(), {"w": True, "b": False}), step_ahead=0.6, stride=1.5),
    "partition": method(optax.partition(GROUPS, {"w": "matrix", "b": "rest"}), over="replicas"),
    "dense": method(optax.trace(0.5), NESTEROV, fragments=2),
}
every_method = pytest.mark.parametrize(
    "name", ["ahead", *(pytest.param(name, marks=pytest.mark.slow) for name in list(METHODS)[1:])]
)
pytestmark = pytest.mark.xdist_group("contract")


@functools.cache
def library(name):
    m = METHODS[name]
    average = optax.chain(m.sender, sl.all_gather_average("replica", m.over))
    average = sl.thinned_average(m.sender, m.keep, "replica") if m.keep else average
    average = sl.strided(average, m.stride, "replica") if m.stride else average
    outer = optax.chain(average, m.receiver)
    tx = sl.local_steps(m.inner, outer, H, step_ahead=m.step_ahead, fragments=m.fragments)
    return jax.tree.map(lambda x: x[0, -1], under_vmap(tx, TARGETS, START)[1].anchor)


def assert_reaches_the_library_s_anchor(name, anchor):
    assert np.abs(anchor["w"] - START["w"]).max() > 1
    for leaf, expected in library(name).items():
        np.testing.assert_allclose(anchor[leaf], expected, atol=5e-6)


@every_method
def test_the_collective(name):
    def loss(params, batch):
        """Its gradient is the distance to the target that the batch names."""
        target = jax.tree.map(lambda t: jnp.asarray(t)[tuple(batch.tokens[0])], TARGETS)
        away = jax.lax.stop_gradient(optax.tree.sub(params, target))
        return optax.tree.vdot(params, away), {"loss": 0.0}

    sizes = {"replicas": R, "sync_every": H, "data": {"batch_size": 1, "sequence_length": 1}}
    config = settings.updated(Config(), sizes)
    model = models.Model(2, lambda _: jax.tree.map(jnp.asarray, START), loss)
    engine = Engine(config, build_mesh(config, jax.devices()[:R]), model, METHODS[name])
    state, names = engine.random_state(0), np.int32(np.stack(np.indices((R, CYCLES * H)), -1))
    for tokens in np.split(names[:, :, None, None], CYCLES, axis=1):
        state, _ = engine.round(state, models.Batch(tokens), H)
    assert_reaches_the_library_s_anchor(name, state.anchor)


class Swarm:
    def __init__(self, folder, name, **rules):
        self.folder, self.method = folder, METHODS[name]
        self.chains = {"compressor": self.method.sender, "outer": self.method.receiver}
        founder, rules = folder / "0.pem", swarm.Settings(clip=1000, **rules)
        fixed = {"over": self.method.over, "fragments": self.method.fragments, "settings": rules}
        fixed |= {"stride": self.method.stride, "keep": self.method.keep}
        swarm.create(folder / "store", START, key=founder, **fixed, **self.chains)
        swarm.admit(folder / "store", swarm.keygen(folder / "1.pem"), key=founder, seals=True)

    def peer(self, number, params=START):
        places = {"key": self.folder / f"{number}.pem", "directory": self.folder / str(number)}
        options = places | self.chains | {"step_ahead": self.method.step_ahead}
        return swarm.Exchange(self.folder / "store", params, **options)


def stepped(params, replica, step):
    def one(p, targets):
        moved = p - 0.5 * np.clip(np.float32(p) - targets[replica, step], -9, 9)
        return jnp.asarray(moved, p.dtype)

    return jax.tree.map(one, jax.device_get(params), TARGETS)


@every_method
def test_the_swarm(name, tmp_path):
    founded = Swarm(tmp_path, name, grace=300)
    with founded.peer(0) as first, founded.peer(1) as second:
        peers, between = (first, second), H // first.fragments
        params = [peer.join()[0] for peer in peers]
        for step in range(CYCLES * H):
            params = [stepped(p, replica, step) for replica, p in enumerate(params)]
            if (step + 1) % between == 0:
                for peer, own in zip(peers, params, strict=True):
                    peer.send(own, between)
                params = [peer.receive(own) for peer, own in zip(peers, params, strict=True)]
        assert first.checksum == second.checksum
        assert_reaches_the_library_s_anchor(name, first.anchor)


@every_method
def test_a_late_bfloat16_peer_is_refunded_and_restarts(name, tmp_path):
    founded = Swarm(tmp_path, name, quorum=1, grace=0.01)
    like = jax.tree.map(jnp.bfloat16, START)
    with founded.peer(0) as quick, founded.peer(1, like) as late:
        start, _ = late.join()
        quick.send(params := stepped(quick.join()[0], 0, 0), 1)
        quick.receive(params)
        late.send(sent := stepped(start, 1, 0), 1)
        expected = late.receive(sent)
    with founded.peer(1, like) as late:
        np.testing.assert_equal(*jax.tree.map(np.float32, (late.join()[0], expected)))
        delta = np.float32(start["w"]) - np.float32(sent["w"])
        for error in errors(late.state)[:1]:
            offered = np.s_[:, :64] if late.fragments == 2 else np.s_[:]
            np.testing.assert_allclose(error["w"][offered], delta[offered], atol=1e-6)


@pytest.mark.slow
def test_an_unhealthy_peer_counts_for_nothing_even_with_momentum(tmp_path, caplog):
    founded = Swarm(tmp_path, "dense", grace=300)
    with founded.peer(0) as good, founded.peer(1) as bad:
        params = [peer.join()[0] for peer in (good, bad)]
        for round in range(3):
            params[1] = stepped(params[1], 1, round)
            if round == 2:
                params[1] = jax.tree.map(lambda p: p * np.nan, params[1])
            good.send(params[0], 0)
            bad.send(params[1], 1)
            params = [good.receive(params[0]), bad.receive(params[1])]
        manifest = json.loads((tmp_path / "store/rounds/2/manifest.0").read_bytes())["body"]
        assert [c["weight"] for c in manifest["contributions"]] == [0, 0]
        np.testing.assert_array_equal(params[1]["w"], bad.anchor["w"])
        assert "not finite" in caplog.text
