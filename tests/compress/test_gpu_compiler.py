"""The real GPU compiler, with no GPU."""

import dataclasses
import importlib

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import sparseloco_jax as sl
from sparseloco_jax.compress import aggregate, choice, encode, packing
from sparseloco_jax.compress.kernels import slots
from sparseloco_jax.compress.payload import Format
from tests.compress import ptx
from tests.compress.buffers import assert_same, awkward
from tests.conftest import ROOT

pytestmark = pytest.mark.gpu_compiler

DEFAULT = Format((4096, 4096), 128, 4096, code="lloyd", bits=2)


@pytest.fixture
def script(monkeypatch):
    monkeypatch.delenv(choice.VARIABLE, raising=False)
    monkeypatch.syspath_prepend(ROOT / "scripts")
    return importlib.import_module


@pytest.mark.parametrize(
    ("k", "bits", "dtype", "over"),
    [
        (128, 2, "float32", "senders"),
        (41, 1, "bfloat16", "replicas"),
        (1024, 3, "float32", "senders"),
    ],
)
def test_the_compiled_kernels_give_the_bits_of_the_xla_path(script, k, bits, dtype, over):
    """Mosaic's interpreter sees neither the inlined operations nor the compiler's mistakes."""
    kernels = script("compiling.kernels")
    format = Format((64 * 3, 64 * 3 + 1), k, 4096, code="lloyd", bits=bits)
    full, compress = np.s_[:, :-1], kernels.compress(format, dtype)
    payloads = []
    for seed, send in enumerate([True, True, False]):
        delta = np.asarray(jnp.asarray(awkward(format.shape, 4 * seed), dtype))
        error = awkward(format.shape, 7) * np.float32(seed > 0)
        payload, left = encode.encode_with(None, format, delta, error, np.float32(0.5), send, None)
        edge, kept = error[:, -1].copy(), np.zeros((9, -(-k // 128) * 128), np.int32)
        ptx.run(compress.ptx, 9, np.float32([0.5, send]), delta, error, kept)
        assert_same(slots.split(kept, format), payload.regions[0])
        assert_same((error[full], error[:, -1]), (left[full], edge))
        payloads.append(payload)

    words = np.stack([aggregate.to_words(payload) for payload in (*payloads, payloads[0])])
    expected = aggregate.average_with(None, format, over, words, 3.0, None)
    words = words[:, : 9 * packing.layout(format, format.regions[0]).words].copy()
    average, result = kernels.average(format, 4, over == "senders"), np.zeros_like(error)
    ptx.run(average.ptx, 9, words, *[np.float32([3])] * (over == "replicas"), result)
    assert_same(result[full], expected[full])
    assert compress.spilled == average.spilled == 0


def test_compress_works_in_place_and_is_bound_by_memory(script):
    compiled, _, instructions, memory = script("gpu_kernel_bounds").bounds(DEFAULT)
    assert compiled.spilled == 0
    assert compiled.temporary < 0.05 * 4 * 4096**2
    assert memory / 4 < instructions < 2 * memory
    assert script("compiling.kernels").compress(dataclasses.replace(DEFAULT, k=256)).spilled == 0


def test_xla_alone_makes_few_passes_over_a_leaf(script):
    # Reading two leaves and writing one is the least that any path needs.
    assert 3 < script("compiling.kernels").without_kernels(DEFAULT)[1] <= 15


@pytest.mark.parametrize("check_vma", [True, False])
def test_a_chain_compiles_for_sharded_and_for_batched_replicas(script, check_vma):
    mesh = Mesh(np.reshape(script("compiling.cards").h100s(4), (2, 2)), ("replica", "fsdp"))
    axes = ("replica",) if check_vma else ("replica", "local")
    tx = sl.sparseloco(optax.sgd(1.0), 2, axes, param_specs=P("fsdp"), bits=1)

    def step(grads, steps):
        return tx.update(grads, tx.init(grads)._replace(steps_since_sync=steps), grads)[0]

    if not check_vma:
        step = jax.vmap(step, (0, None), axis_name="local")
    specs = {"in_specs": (P("replica"), P()), "out_specs": P("replica"), "axis_names": {"replica"}}
    grads = jax.ShapeDtypeStruct(
        (4, 128, 128), "float32", sharding=NamedSharding(mesh, P("replica"))
    )
    with jax.set_mesh(mesh):
        mapped = jax.jit(jax.shard_map(step, check_vma=check_vma, **specs))
        text = mapped.lower(grads, np.int32(1)).compile().as_text()
    assert text.count('custom_call_target="mosaic_gpu') == 2
