"""Each way to cut a replica, and each recomputation, against one device that keeps everything."""

import dataclasses
import functools
import re

import chex
import jax
import numpy as np
import optax
import pytest

import sparseloco_jax as sl
from sparseloco_jax import models, settings
from sparseloco_jax.cli.settings import parse_config
from sparseloco_jax.errors import UserError
from sparseloco_jax.models import costs, recompute, sharding
from sparseloco_jax.models.sharding import Ways
from sparseloco_jax.models.trainable import on_mesh
from sparseloco_jax.swarm.anchor.programs import Programs
from sparseloco_jax.swarm.anchor.weights import shapes
from sparseloco_jax.training import compiler, layouts
from sparseloco_jax.training.batches import batch_layout
from sparseloco_jax.training.engine import PRIVATE, SHARED, Engine
from sparseloco_jax.training.mesh import MeshLayout, build_mesh, ways_of
from sparseloco_jax.training.methods import count
from sparseloco_jax.training.presets import load_config
from sparseloco_jax.training.state import Progress, per_replica
from sparseloco_jax.training.step import step_in_place
from sparseloco_jax.transforms.method import Method
from tests.training import tiny

SHAPE = {"width": 32, "heads": 4, "kv_heads": 2, "ffn": 64, "layers": 2, "loss_chunk": 6}
BASE = settings.updated(
    load_config(tiny.SETTINGS),
    {"replicas": 1, "model": SHAPE, "data": {"batch_size": 16}, "inner": {"accumulate": 2}},
)
MODELS = {
    "llama": {},
    "experts": {"model": {"family": "qwen3_moe", "experts": 8, "balance": 0.5}},
    "windows": {
        "model": {
            "family": "gemma3",
            "sliding_window": 4,
            "full_layers": [1],
            "tie_embeddings": True,
        }
    },
    "recurrent": {"model": {"family": "qwen3_5", "tie_embeddings": True}},
    "adapter": {"model": {"family": "olmo3"}, "lora": {"rank": 4}},
}
RANDOM = np.random.default_rng(0)
TOKENS = RANDOM.integers(0, 256, (2, 8, 17), np.int32)
# The shares of a batch count very differently, and one not at all.
COUNTED = RANDOM.random((2, 8, 16)) < np.array([0, 0, 0, 0, 0.2, 1, 0.5, 1, *[0.7] * 8]).reshape(
    2, 8, 1
)


def engine_of(*changes):
    config = functools.reduce(settings.updated, changes, BASE)
    return Engine(config, build_mesh(config, jax.devices()[: ways_of(config).devices]))


def drawn(like, shardings):
    random = np.random.default_rng(1)
    values = jax.tree.map(lambda x: random.normal(0, 0.2, x.shape).astype("float32"), like)
    return jax.device_put(values, shardings)


def gradient(engine):
    """The scalars and the gradient of one step, from the same weights on any mesh; its program."""

    def replica(params, batches, frozen):
        return (engine.gradient(params, jax.tree.map(lambda x: x[0], batches), frozen),)

    config, model = engine.config, engine.model
    batch = jax.tree.map(lambda x: np.stack([x[None]] * config.replicas), (TOKENS, COUNTED))
    batch = jax.device_put(batch, batch_layout(config, engine.mesh, 1).tokens.sharding)
    frozen = drawn(model.frozen_shapes, on_mesh(engine.mesh, model.frozen_specs(engine.ways)))
    step = engine.jit(engine.on_replicas(replica, (SHARED, PRIVATE, SHARED), (PRIVATE,)))
    arguments = drawn(model.shapes, engine.shardings.anchor), models.Batch(*batch), frozen
    compiled = step.lower(*arguments).compile()
    return *jax.tree.map(lambda x: x[-1], jax.device_get(compiled(*arguments)[0])), compiled


@functools.cache
def on_one_device(name):
    """By `jax.grad` of each part, with no mesh."""
    model = settings.updated(BASE, MODELS[name]).trainable
    params, frozen = drawn(model.shapes, None), drawn(model.frozen_shapes, None)
    of_part, total = jax.jit(jax.value_and_grad(model.loss, has_aux=True)), []
    for part in map(models.Batch, TOKENS, COUNTED):
        (objective, scalars), grads = jax.device_get(of_part(params, part, frozen))
        share = part.counted.sum() / COUNTED.sum()
        total.append(
            jax.tree.map(lambda x, share=share: share * x, ({"loss": objective, **scalars}, grads))
        )
    scalars, grads = jax.tree.map(np.add, *total)
    return scalars | {
        "grad_norm": np.sqrt(sum((x**2).sum() for x in jax.tree.leaves(grads)))
    }, grads


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "mesh", "model", "replicas"),
    [
        ("llama", {"data": 2, "fsdp": 2, "tensor": 2}, {"recompute": "ffn"}, 1),
        ("llama", {"data": 4}, {"dtype": "bfloat16"}, 2),
        ("windows", {"fsdp": 2}, {"recompute": "cheap"}, 1),
        ("experts", {"data": 2, "fsdp": 2, "expert": 2}, {"recompute": "none"}, 1),
        ("experts", {"expert": 4, "tensor": 2}, {"recompute": "products"}, 2),
        ("recurrent", {"fsdp": 2, "tensor": 2}, {"recompute": "cheap"}, 1),
        ("adapter", {"data": 2, "fsdp": 2, "tensor": 2}, {"recompute": "all"}, 1),
    ],
)
def test_losses_and_gradients_are_those_of_one_device(name, mesh, model, replicas, monkeypatch):
    if mesh.get("expert") == 4:  # By the collectives that CPUs use between hosts.
        monkeypatch.setattr(sharding, "between_cpu_hosts", lambda: True)
    engine = engine_of(MODELS[name], {"mesh": mesh, "model": model, "replicas": replicas})
    scalars, grads, compiled = gradient(engine)
    expected_scalars, expected = on_one_device(name)
    tolerance = 0.05 if "dtype" in model else 2e-5
    assert scalars == pytest.approx(expected_scalars, rel=tolerance)
    for (path, leaf), exact in zip(
        jax.tree.leaves_with_path(grads), jax.tree.leaves(expected), strict=True
    ):
        assert np.linalg.norm(leaf - exact) < tolerance * np.linalg.norm(exact), path
    if "data" in mesh and replicas == 1 and name != "adapter":
        # A shard of the weights out, and one float32 gradient back: not one for each part.
        once = 4 * count(engine.model.shapes) * (1 + 1 / mesh["data"])
        assert 0.6 * once < sl.link_bytes(compiled, engine.mesh, "data") < 1.1 * once


@pytest.mark.slow
def test_payloads_have_the_same_bits_under_every_mesh_in_the_trainer_and_the_swarm():
    def sent(mesh):
        shape = {"width": 256, "ffn": 128, "layers": 1, "experts": 2, "head_dim": 32}
        # Each other shape would only add its time to compile.
        rest = [
            "embedding",
            "head",
            "*norm",
            "*key",
            "*value",
            "*output",
            "*router",
            "*gate",
            "*up",
        ]
        engine = engine_of(MODELS["experts"], {"model": shape, "mesh": mesh, "freeze": rest})
        state = engine.state_from(
            jax.tree.map(lambda x: np.zeros(x.shape, "f4"), engine.model.shapes)
        )
        weights = drawn(engine.model.shapes, engine.shardings.anchor)
        peer = Programs(engine.method, shapes(weights), engine.jit)
        payloads = peer.propose(0, state.anchor, weights, peer.fresh(), True)[0]
        progress = Progress(per_replica(weights, 1), np.ones((1, 1), bool))
        after = engine.jit(engine.sync)(state, progress)[0]
        return [
            np.asarray(x).tobytes() for x in jax.tree.leaves((payloads, after.anchor, after.sender))
        ]

    expected = sent({})
    assert sent({"data": 2, "expert": 2, "tensor": 2}) == expected


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"mesh": {"expert": 2}}, "must divide model.experts (none)"),
        ({"mesh": {"tensor": 4}}, "mesh.tensor (4) must divide model.kv_heads (2)"),
        ({"mesh": {"data": 3}}, "mesh.data (3) must divide the number of devices"),
        (
            {"mesh": {"data": 4}, "inner": {"accumulate": 4}},
            "mesh.data × mesh.fsdp (8) must divide",
        ),
        ({"model": {"remat": True, "recompute": "ffn"}}, "Leave out one"),
    ],
)
def test_a_mesh_that_cannot_be_is_refused_with_its_cause(changes, cause):
    with pytest.raises(UserError, match=re.escape(cause)):
        build_mesh(settings.updated(BASE, changes))


def test_each_policy_keeps_less_than_the_one_before_and_as_much_as_is_estimated():
    def kept(policy, sequences):
        model = dataclasses.replace(BASE.model, layers=64, recompute=policy, dtype="bfloat16")
        loss = functools.partial(models.loss, model, tokens_BxT=np.zeros((sequences, 17), "i4"))
        found = jax.eval_shape(lambda p: jax.vjp(loss, p)[1], models.build(model).shapes)
        size = sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(found))
        return np.array([size, costs.activation_bytes(model, sequences, 16)])

    real, estimated = np.transpose([kept(p, 8) - kept(p, 4) for p in list(recompute.KEPT)[1:]])
    assert (np.diff(real) < 0).all()
    assert np.diff(real) == pytest.approx(np.diff(estimated))


def test_auto_keeps_the_most_that_fits_and_yields_to_a_choice():
    config, layout = load_config("llama-8b"), MeshLayout(4, Ways(fsdp=8))

    def chosen(room, copies=0, **model):
        given = settings.updated(config, {"model": model})
        return recompute.policy(layouts.settled(given, layout, room, copies).model, True)

    rooms = 90e9, 64e9, 50e9, 39e9, 20e9, None
    assert [*map(chosen, rooms)] == ["none", "cheap", "ffn", "products", "all", "all"]
    assert chosen(64e9, copies=2) == "ffn"  # As a swarm's peer holds.
    assert (chosen(90e9, remat=True), chosen(20e9, recompute="ffn")) == ("all", "ffn")


def test_a_users_compiler_flags_win(monkeypatch):
    hiding = "xla_gpu_enable_latency_hiding_scheduler"
    assert compiler.options("gpu")[hiding]
    monkeypatch.setenv("XLA_FLAGS", f"--xla_dump_to=x --{hiding}=false")
    assert hiding not in compiler.options("gpu")


@pytest.mark.parametrize("gradient", [0.5, 1e30, np.nan])
def test_a_step_in_place_is_the_plain_one_also_where_the_state_overflows(gradient):
    method, weights = Method(optax.adam(0.1), optax.identity()), np.ones(3, "f4")
    given = np.float32([1, gradient, -2]), method.inner.init(weights), weights
    found = jax.jit(functools.partial(step_in_place, method))(*given)
    chex.assert_trees_all_close(found, jax.jit(method.step)(*given))
    assert found[2] == (gradient < 1)


@pytest.mark.slow
def test_an_adapter_that_every_device_along_tensor_holds_crosses_the_link_once():
    changes = {"replicas": 2, "lora": {"rank": 16}, "model": {"width": 128, "ffn": 128}}
    engine, alone = (engine_of(changes, {"mesh": {"tensor": n}}) for n in (2, 1))
    mesh = build_mesh(engine.config, jax.devices()[:4])
    engine = Engine(engine.config, mesh)
    compiled = engine.lowered(batch_layout(engine.config, mesh, 1))["sync"].compile()
    assert engine.exchange_bytes() == alone.exchange_bytes()
    assert sl.link_bytes(compiled, mesh, "replica") < 1.2 * engine.exchange_bytes()


def test_a_replica_axis_of_a_users_that_is_called_data_is_left_alone():
    mesh = jax.make_mesh((2, 2), ("data", "fsdp"), (jax.sharding.AxisType.Auto,) * 2)
    model = settings.updated(BASE, MODELS["experts"]).trainable.whole
    step = sl.replicate(lambda p, tokens: model.loss(p, models.Batch(tokens))[0], mesh, "data")
    params = jax.eval_shape(functools.partial(per_replica, replicas=2), model.shapes)
    assert not re.search(r"psum\w*\[[^\]]*data", str(jax.make_jaxpr(step)(params, TOKENS)))
    with jax.set_mesh(mesh):
        assert sharding.automatic(*Ways._fields) == {"fsdp": 2}


def test_a_presets_cut_of_the_experts_yields_to_a_flag_for_the_whole_replica():
    def ways(*flags):
        return ways_of(parse_config(["qwen3-30b-a3b", *flags], "train"), 128)

    assert ways() == ways("--mesh.fsdp", "8", "--mesh.expert", "4") == Ways(fsdp=8, expert=4)
    assert ways("--mesh.fsdp", "32") == Ways(fsdp=32)
