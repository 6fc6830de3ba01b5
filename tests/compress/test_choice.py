import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import AbstractDevice, AbstractMesh, AxisType, Mesh
from jax.sharding import PartitionSpec as P

import sparseloco_jax as sl
from sparseloco_jax import hosts
from sparseloco_jax.compress import aggregate, choice, target, trial
from sparseloco_jax.compress.kernels import dispatch, products
from sparseloco_jax.compress.kernels.dispatch import Kernels
from sparseloco_jax.compress.payload import Format
from sparseloco_jax.errors import UserError
from tests import restatement
from tests.compress.buffers import assert_same

DEFAULT = Format((128, 128), 128, 4096, code="lloyd", bits=2)


@pytest.fixture(autouse=True)
def unspoken(monkeypatch):
    monkeypatch.delenv(choice.VARIABLE, raising=False)
    dispatch.say_once.cache_clear()


def compiling_for(platform, devices=1, axis_type=AxisType.Auto, kind="NVIDIA H100"):
    device = AbstractDevice(kind, None, platform)
    mesh = AbstractMesh((devices,), ("x",), (axis_type,), abstract_device=device)
    return jax.sharding.use_abstract_mesh(mesh)


def test_the_platform_chooses_and_the_variable_overrides(monkeypatch):
    assert choice.choose(DEFAULT) is None
    for platform, kind, backend in [
        ("tpu", "TPU v5", "tpu"),
        ("gpu", "NVIDIA H100", "mosaic_gpu"),
        ("gpu", "NVIDIA A100-SXM4-80GB", "triton"),
    ]:
        with compiling_for(platform, 4, AxisType.Manual, kind):
            assert choice.choose(DEFAULT) == Kernels(backend)
            assert choice.choose(dataclasses.replace(DEFAULT, shape=(12, 1536))) is None
    monkeypatch.setenv(choice.VARIABLE, "xla")
    with compiling_for("tpu"):
        assert choice.choose(DEFAULT) is None
    monkeypatch.setenv(choice.VARIABLE, "fast")
    with pytest.raises(UserError, match="auto, xla, pallas, interpret"):
        choice.choose(DEFAULT)


@pytest.mark.parametrize(
    ("platform", "devices", "format", "reason"),
    [
        ("tpu", 1, dataclasses.replace(DEFAULT, code="published"), "lloyd"),
        ("gpu", 1, dataclasses.replace(DEFAULT, k=1025), "at most 1024"),
        ("tpu", 4, DEFAULT, "param_specs"),
        ("cpu", 1, DEFAULT, "a TPU or a GPU"),
    ],
)
def test_a_fallback_names_its_reason(platform, devices, format, reason, monkeypatch):
    monkeypatch.setenv(choice.VARIABLE, "pallas")
    with compiling_for(platform, devices):
        assert reason in choice.choose(format)


def test_a_fallback_is_explained_once_and_only_when_compiled(monkeypatch, caplog):
    monkeypatch.setattr(target, "platform", lambda: "tpu")
    tx = sl.error_feedback(optax.chain(sl.chunked_top_k(), sl.quantize()))
    leaves = [np.ones((2, 64, 64), np.float32), np.ones((2, 64, 128), np.float32)]
    update = jax.jit(jax.vmap(lambda x: tx.update(x, tx.init(x))))
    update.eval_shape(leaves)
    assert not caplog.records
    update.lower(leaves)
    (record,) = caplog.records
    assert "need shard_map" in record.getMessage()


def test_a_program_that_lands_on_the_cpu_after_all_takes_the_xla_path(monkeypatch):
    monkeypatch.setenv(choice.VARIABLE, "pallas")
    monkeypatch.setattr(target, "platform", lambda: "tpu")
    x = np.random.default_rng(0).standard_normal((64, 64), np.float32)
    tx = sl.error_feedback(optax.chain(sl.chunked_top_k(), sl.quantize()))
    traced = jax.jit(tx.update).trace(x, tx.init(x))
    assert "pallas_call" in str(traced.jaxpr)
    _, state = traced.lower().compile()(x, tx.init(x))
    np.testing.assert_array_equal(state.error, x - restatement.lloyd(restatement.top_k(x)))


def test_kernels_that_fail_their_trial_are_not_used(monkeypatch):
    # This machine's CPU stands in for a GPU, with the interpreter for its compiler.
    monkeypatch.setattr(choice, "Kernels", lambda backend, interpret: Kernels("triton", True))
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    average = products.average

    def chosen(replacement):
        monkeypatch.setattr(products, "average", replacement)
        trial.failure.cache_clear()
        aggregate.average_with.clear_cache()
        with compiling_for("gpu", 2, AxisType.Manual):
            return choice.choose(DEFAULT)

    def refuse(*args):
        raise NotImplementedError("no such instruction\nand a long listing")

    assert chosen(refuse).endswith("(on host 0: NotImplementedError: no such instruction)")
    assert chosen(lambda *args: jnp.zeros(trial.SHAPE)).endswith("(on host 0: results differ)")
    assert chosen(average) == Kernels("triton", True)
    monkeypatch.setattr(hosts, "from_all", lambda own: [own, "results differ"])
    assert chosen(average).endswith("(on host 1: results differ)")
    trial.failure.cache_clear()


def test_training_through_the_kernels_ends_where_xla_does(monkeypatch):
    """Under scan, cond and two levels of shard_map."""
    mesh = Mesh(np.reshape(jax.devices()[:4], (2, 2)), ("replica", "fsdp"))
    grads = np.random.default_rng(0).standard_normal((8, 128, 64), np.float32)
    tx = sl.sparseloco(optax.sgd(1.0), 2, "replica", decay=0.5, param_specs=P("fsdp"))

    def train(grads):
        def step(carry, grad):
            updates, state = tx.update(grad, carry[1], carry[0])
            return (carry[0] + updates, state), None

        return jax.lax.scan(step, (0 * grads[0], tx.init(0 * grads[0])), grads)[0][0]

    def run(mode):
        monkeypatch.setenv(choice.VARIABLE, mode)
        specs = {"in_specs": P("replica"), "out_specs": P("replica"), "axis_names": {"replica"}}
        with jax.set_mesh(mesh):
            traced = jax.jit(jax.shard_map(lambda g: train(g), check_vma=False, **specs)).trace(
                grads
            )
            assert ("sparseloco_average" in str(traced.jaxpr)) == (mode == "interpret")
            return traced.lower().compile()(grads)

    assert_same(run("interpret"), run("xla"))


@pytest.mark.parametrize("check_vma", [True, False])
def test_the_interpreter_steps_aside_where_shard_map_would_refuse_it(check_vma, monkeypatch):
    monkeypatch.setenv(choice.VARIABLE, "interpret")
    chosen = []
    specs = {"mesh": Mesh(jax.devices()[:2], "x"), "in_specs": (), "out_specs": None}
    look = jax.shard_map(
        lambda: chosen.append(choice.choose(DEFAULT)), check_vma=check_vma, **specs
    )
    jax.eval_shape(look)
    refusal = "check_vma=False to be interpreted"
    assert chosen == [refusal if check_vma else Kernels("tpu", interpret=True)]
