"""The real TPU compiler, with no TPU. It is told where it is, so that it asks no server."""

import dataclasses

import jax
import numpy as np
import optax
import pytest
from jax.experimental import topologies
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import sparseloco_jax as sl
from sparseloco_jax.compress import aggregate, choice, encode
from sparseloco_jax.compress.payload import Format

pytestmark = pytest.mark.tpu_compiler

ENVIRONMENT = {
    "TPU_SKIP_MDS_QUERY": "1",
    "TPU_WORKER_HOSTNAMES": "localhost",
    "TPU_WORKER_ID": "0",
    "TPU_ACCELERATOR_TYPE": "v5litepod-16",
}
DEFAULT = Format((64 * 9, 64 * 3), 128, 4096, code="lloyd", bits=2)


@pytest.fixture(autouse=True)
def environment(monkeypatch):
    monkeypatch.delenv(choice.VARIABLE, raising=False)
    for name, value in ENVIRONMENT.items():
        monkeypatch.setenv(name, value)


def chips(topology="v5e:4x4"):
    return topologies.get_topology_desc(
        platform="tpu",
        topology_name=topology,
        chip_config_name="default",
        chips_per_host_bounds=(2, 2, 1),
        num_slices=1,
    ).devices


def compiled_sync(format, devices, spec=P(), dtype="float32", replicas=2):  # noqa: B008
    def sync(delta, error, send):
        path = choice.choose(format), format
        payload, error = encode.encode_with(*path, delta, error, np.float32(0.95), send, None)
        words = jax.lax.all_gather(aggregate.to_words(payload), "replica")
        return aggregate.average_with(*path, "senders", words, 1.0, None), error

    mesh = Mesh(devices, "x")
    leaves = (
        jax.ShapeDtypeStruct((replicas, *format.shape), each, sharding=NamedSharding(mesh, spec))
        for each in (dtype, "float32")
    )
    with jax.set_mesh(mesh):
        each_replica = jax.jit(jax.vmap(sync, axis_name="replica"), donate_argnums=1)
        return each_replica.lower(*leaves, np.ones(replicas, bool)).compile()


def kernels_and_sorts(compiled):
    text = compiled.as_text()
    return text.count('custom_call_target="tpu_custom_call"'), text.count(" sort(")


@pytest.mark.parametrize(
    ("topology", "shape", "k", "bits", "dtype"),
    [
        ("v5e:4x4", (130, 70), 32, 3, "bfloat16"),
        ("v4:2x2x1", (512, 128), 128, 2, "float32"),
        ("v5p:2x2x1", (512, 128), 256, 1, "float32"),
        ("v6e:2x2", (512, 128), 41, 2, "float32"),
    ],
)
def test_kernels_compile_for_each_generation(topology, shape, k, bits, dtype):
    format = Format(shape, k, 4096, code="lloyd", bits=bits)
    assert kernels_and_sorts(compiled_sync(format, chips(topology)[:1], dtype=dtype)) == (2, 0)


def test_the_error_is_overwritten_in_place():
    format = dataclasses.replace(DEFAULT, shape=(16384, 4096))
    memory = compiled_sync(format, chips()[:1], replicas=1).memory_analysis()
    assert memory.temp_size_in_bytes < 0.25 * memory.alias_size_in_bytes


def test_an_automatically_sharded_leaf_falls_back_and_still_does_not_sort():
    assert kernels_and_sorts(compiled_sync(DEFAULT, chips()[:2], P("x"))) == (0, 0)


@pytest.mark.parametrize(
    ("sizes", "param_specs"),
    [((2, 2), P("fsdp")), ((2, 1), None), ((2,), None)],
    ids=["nested", "partly manual", "wholly manual"],
)
def test_a_chain_with_vectors_and_norms_compiles_without_a_sort(sizes, param_specs):
    mesh = Mesh(np.reshape(chips()[: np.prod(sizes)], sizes), ("replica", "fsdp")[: len(sizes)])
    tx = sl.sparseloco(optax.sgd(1.0), 2, "replica", param_specs=param_specs)

    def step(grads, steps):
        return tx.update(grads, tx.init(grads)._replace(steps_since_sync=steps), grads)[0]

    sharding = NamedSharding(mesh, P("replica"))
    shapes = (2 * 256, 128), (2 * 12, 256), (2 * 256,)
    grads = [jax.ShapeDtypeStruct(shape, "float32", sharding=sharding) for shape in shapes]
    mapped = jax.shard_map(
        step, in_specs=(P("replica"), P()), out_specs=P("replica"), axis_names={"replica"}
    )
    with jax.set_mesh(mesh):
        assert kernels_and_sorts(jax.jit(mapped).lower(grads, np.int32(1)).compile()) == (2, 0)
