import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AbstractDevice, AbstractMesh, AxisType

from sparseloco_jax.compress import aggregate, choice, decode, encode
from sparseloco_jax.compress.kernels.dispatch import Kernels
from sparseloco_jax.compress.payload import Format
from tests import restatement
from tests.compress.buffers import assert_same, awkward

# A decay of one half is exact, so every path accumulates the same buffer.
DECAY = np.float32(0.5)
CASES = [
    # A second, partial block in each direction, beside a right edge that it must leave alone.
    (Format((64 * 9, 64 * 3 + 8), 128, 4096, code="lloyd", bits=2), "senders", "float32"),
    (Format((2, 64 * 2 + 5, 64 * 2), 41, 4096, code="lloyd", bits=3), "replicas", "bfloat16"),
    (Format((64 * 3, 64), 256, 4096, code="lloyd", bits=1), "senders", "float32"),
]


@pytest.mark.parametrize("backend", ["tpu", "triton"])
@pytest.mark.parametrize(("format", "over", "dtype"), CASES)
def test_kernels_give_the_bits_of_the_xla_path(backend, format, over, dtype):
    kernels, payloads = Kernels(backend, interpret=True), []
    for seed, send in enumerate([True, True, False, True, True]):
        delta = jnp.asarray(awkward(format.shape, 3 * seed), dtype)
        error = awkward(format.shape, 7) if seed in (1, 2) else np.zeros(format.shape, np.float32)
        args = format, delta, error, DECAY, send, None
        payload, left = encode.encode_with(kernels, *args)
        assert_same((payload, left), encode.encode_with(None, *args))
        payloads.append(payload)

    words = jnp.stack([aggregate.to_words(payload) for payload in payloads])
    average = aggregate.average_with(kernels, format, over, words, 4.0, None)
    assert_same(average, aggregate.average_with(None, format, over, words, 4.0, None))

    sent = np.asarray(decode.decode(payload))
    assert not sent[restatement.top_k(np.asarray(delta, np.float32), format.k) == 0].any()
    assert np.count_nonzero(sent) > 0


@pytest.mark.slow
@pytest.mark.parametrize(
    ("backend", "k", "bits", "over"),
    [
        ("mosaic_gpu", 128, 2, "senders"),
        ("mosaic_gpu", 1000, 3, "replicas"),
        ("tpu", 1024, 2, "senders"),
    ],
)
def test_batched_replicas_and_a_large_k_give_the_bits_of_the_xla_path(backend, k, bits, over):
    format = Format((64 * 3, 64), k, 4096, code="lloyd", bits=bits)
    deltas = np.stack([awkward(format.shape, 3 * seed) for seed in range(4)])
    error = np.zeros(format.shape, np.float32)

    def sync(kernels):
        def replica(delta, send):
            payload, left = encode.encode_with(kernels, format, delta, error, DECAY, send, None)
            return aggregate.to_words(payload), left

        words, left = jax.jit(jax.vmap(replica))(deltas, np.arange(4) < 3)
        return words, left, aggregate.average_with(kernels, format, over, words, 3.0, None)

    assert_same(sync(Kernels(backend, interpret=True)), sync(None))


@pytest.mark.filterwarnings("ignore:The Pallas Triton backend is deprecated")
@pytest.mark.parametrize(("format", "over", "dtype"), CASES)
def test_triton_kernels_lower_for_an_older_card(format, over, dtype):
    def sync(delta, error, send):
        path = choice.choose(format), format
        payload, error = encode.encode_with(*path, delta, error, DECAY, send, None)
        words = jax.lax.all_gather(aggregate.to_words(payload), "replica")
        return aggregate.average_with(*path, over, words, 2.0, None), error

    leaves = (jax.ShapeDtypeStruct((2, *format.shape), each) for each in (dtype, "float32"))
    device = AbstractDevice("NVIDIA A100", None, "gpu")
    mesh = AbstractMesh((1,), ("x",), (AxisType.Auto,), abstract_device=device)
    with jax.sharding.use_abstract_mesh(mesh):
        traced = jax.jit(jax.vmap(sync, axis_name="replica")).trace(*leaves, np.ones(2, bool))
        text = traced.lower(lowering_platforms=("cuda",)).as_text()
    assert text.count("xla.gpu.triton") == 2
    assert "stablehlo.sort" not in text
    assert "top_k" not in text
