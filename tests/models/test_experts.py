import re

import chex
import jax
import numpy as np
import pytest
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from sparseloco_jax.models import Batch, Label, build
from sparseloco_jax.models.blocks.experts import Experts, Load, imbalance
from tests.models.weights import random_params, small

CONFIG = small("qwen3_moe", layers=1)
PARAMS = random_params(CONFIG)
BATCH = Batch(np.random.default_rng(0).integers(0, 256, (4, 25), np.int32))
mixed = jax.jit(lambda layer, x: Experts(CONFIG, layer)(x))


@pytest.mark.parametrize("favoured", [[], [7], [0, 3]])
def test_no_token_is_dropped_however_uneven_the_routing(favoured):
    layer = jax.tree.map(lambda x: x[0].copy(), PARAMS["blocks"])
    x = np.random.default_rng(1).normal(size=(3, 37, 32)).astype(np.float32)
    x[..., 0], layer["router"][0, favoured] = 1, 9
    out, load = mixed(layer, x)

    scores = np.exp(x @ layer["router"])
    shares = np.where(scores >= np.sort(scores)[..., -2:-1], scores, 0)
    gate, up = (np.einsum("btd,edf->btef", x, layer[name]) for name in ("gate", "up"))
    each = np.einsum("btef,efd->bted", gate / (1 + np.exp(-gate)) * up, layer["down"])
    expected = np.einsum("bted,bte->btd", each, shares / shares.sum(-1, keepdims=True))
    np.testing.assert_allclose(out, expected, atol=1e-4)
    np.testing.assert_allclose(load.chosen_E, (shares > 0).mean(axis=(0, 1)), atol=1e-6)
    assert all(load.chosen_E[expert] == pytest.approx(1) for expert in favoured)


def test_imbalance_runs_from_the_active_experts_to_all_of_them():
    even, lopsided = np.full((3, 8), 1 / 8), np.tile([0.5, 0.5, 0, 0, 0, 0, 0, 0], (3, 1))
    assert imbalance(Load(2 * even, even)) == 2
    assert imbalance(Load(2 * lopsided, lopsided)) == 8


def test_experts_cost_about_what_their_active_weights_cost():
    shape = {"width": 256, "layers": 1, "head_dim": 8, "vocab_size": 8}
    sparse = build(small("qwen3_moe", experts=64, active_experts=2, ffn=512, **shape))
    dense = build(small("qwen3", ffn=1024, **shape))

    def compiled_flops(model):
        batch = Batch(jax.ShapeDtypeStruct((64, 257), np.int32))
        program = jax.jit(jax.grad(model.loss, has_aux=True)).lower(model.shapes, batch)
        return program.compile().cost_analysis()["flops"] / (64 * 256)

    router = 6 * 256 * 64
    assert sparse.flops_per_token(256) == dense.flops_per_token(256) + router
    assert 1 < compiled_flops(sparse) / compiled_flops(dense) < 1.35


def test_muon_takes_each_experts_matrix_and_leaves_the_router():
    labels = build(CONFIG).labels["blocks"]
    assert (labels["up"], labels["query"]) == (Label(True, (2, 3)), Label(True, (1, 2)))
    assert (labels["router"], labels["key_norm"]) == (Label(True, None), Label(False, None))


@pytest.mark.slow
@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-5), ("bfloat16", 0.05)])
def test_sharded_experts_get_the_plain_gradient_and_route_their_own_tokens(dtype, tolerance):
    model = build(small("qwen3_moe", layers=1, dtype=dtype))
    both = jax.value_and_grad(model.loss, has_aux=True)
    (total, scalars), _ = plain = jax.jit(both)(PARAMS, BATCH)
    assert total == pytest.approx(scalars["loss"] + 0.1 * scalars["imbalance"])

    mesh = Mesh(np.reshape(jax.devices()[:4], (2, 2)), ("replica", "fsdp"))
    specs = jax.tree.map(lambda spec: P("replica", *spec), model.specs(2)), P("replica", "fsdp")
    assert specs[0]["blocks"]["up"] == P("replica", None, "fsdp", None, None)
    inputs = jax.device_put(
        jax.tree.map(lambda x: np.stack([x, x]), (PARAMS, BATCH)),
        jax.tree.map(lambda spec: NamedSharding(mesh, spec), specs),
    )
    with jax.set_mesh(mesh):
        each = {"in_specs": P("replica"), "out_specs": P("replica"), "check_vma": False}
        step = jax.shard_map(jax.vmap(both), axis_names={"replica"}, **each)
        compiled = jax.jit(step).lower(*inputs).compile()
        got = jax.tree.map(lambda x: x[1], jax.device_get(compiled(*inputs)))
    chex.assert_trees_all_close(got, plain, atol=tolerance)
    assert not re.search(r"f32\[(1,)*(96|4,24),8\]", compiled.as_text())


def test_padding_has_no_part_in_the_imbalance():
    loss = jax.jit(build(CONFIG).loss)
    padded = BATCH._replace(counted=np.broadcast_to(np.arange(24) < 10, (4, 24)))
    chex.assert_trees_all_close(
        loss(PARAMS, padded), loss(PARAMS, Batch(BATCH.tokens[:, :11])), rtol=1e-5
    )
    assert loss(PARAMS, BATCH._replace(counted=np.zeros((4, 24), bool)))[0] == 0
