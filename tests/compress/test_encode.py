import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import scipy.fft
from hypothesis import given, settings
from hypothesis import strategies as st

import sparseloco_jax as sl
from sparseloco_jax.compress import aggregate, bands, encode, packing
from sparseloco_jax.compress.payload import Format, template
from tests import restatement


def normal(shape, seed=0):
    return np.asarray(np.random.default_rng(seed).normal(size=shape), np.float32)


def compress(x, *parts):
    tx = optax.chain(*parts)
    return tx.update(x, tx.init(x))[0]


@pytest.mark.parametrize(
    ("shape", "k", "chunk_size"),
    [
        ((), 128, 4096),
        ((0, 5), 128, 4096),
        ((200,), 128, 4096),
        ((130, 70), 128, 4096),
        ((3, 3, 8, 16), 5, 60),
        ((40, 13), 13, 13),
        ((96, 80), 2**15, 2**20),
    ],
)
def test_top_k_matches_a_stable_sort(shape, k, chunk_size):
    tied = np.round(normal(shape) * 2)
    sparse = normal(shape) * (normal(shape, 1) > 2.2)
    for x in (normal(shape), tied, sparse, normal(shape) * np.float32(4e-39), np.ones(shape)):
        x = np.asarray(x, np.float32)
        got = sl.decode(compress(x, sl.chunked_top_k(k, chunk_size)))
        np.testing.assert_array_equal(got, restatement.top_k(x, k, chunk_size))


@pytest.mark.parametrize("shape", [(50257, 768), (4096, 8), (3, 3, 64, 128), (12, 96, 200), (768,)])
def test_every_shape_keeps_the_asked_density(shape):
    kept = sum(r.chunks * r.keep for r in Format(shape, 128, 4096).regions)
    assert kept / np.prod(shape) == pytest.approx(1 / 32, rel=0.01)


def test_a_leaf_of_several_uneven_bands_matches_too():
    x = normal((64 * 7, bands.BAND_ENTRIES // (64 * 4)))
    tx = optax.chain(sl.error_feedback(sl.chunked_top_k()), sl.all_gather_average(None))
    sent, (state, _) = tx.update(x, tx.init(x))
    np.testing.assert_array_equal(sent, restatement.top_k(x))
    np.testing.assert_array_equal(state.error, x - restatement.top_k(x))


@pytest.mark.parametrize("bits", [1, 2, 3])
def test_lloyd_matches_its_restatement(bits):
    x = normal((128, 128))
    got = sl.decode(compress(x, sl.chunked_top_k(), sl.quantize(bits)))
    np.testing.assert_array_equal(got, restatement.lloyd(restatement.top_k(x), bits))


@pytest.mark.parametrize("bits", [1, 4])
def test_published_matches_its_restatement(bits):
    x = normal((100, 64))
    for scale in np.float32([1, 1e-30, 1e30]):
        got = sl.decode(compress(x * scale, sl.chunked_top_k(), sl.quantize(bits, "published")))
        expected = restatement.published(restatement.top_k(x * scale), bits)
        np.testing.assert_allclose(got, expected, rtol=1e-5)


@pytest.mark.parametrize("selection", [sl.chunked_top_k(), optax.identity()])
def test_each_further_bit_lowers_the_error(selection):
    x = normal((64, 256))
    kept = compress(x, selection)
    errors = [
        float(jnp.mean((sl.decode(compress(kept, sl.quantize(bits))) - sl.decode(kept)) ** 2))
        for bits in range(1, 9)
    ]
    assert errors == sorted(errors, reverse=True)
    assert errors[-1] < 3e-4 * float(jnp.mean(sl.decode(kept) ** 2))


def test_dct_selects_among_the_cosine_coefficients():
    x = normal((64, 24))
    kept = restatement.top_k(scipy.fft.dctn(x, norm="ortho"), 32)
    got = sl.decode(compress(x, sl.chunked_top_k(32, basis="dct")))
    np.testing.assert_allclose(got, scipy.fft.idctn(kept, norm="ortho"), atol=1e-5)


def test_random_k_is_fresh_uniform_and_sends_no_indices():
    x, tx = np.ones((10, 10), np.float32), sl.random_k(k=30, chunk_size=100)

    def draw(state, _):
        payload, state = tx.update(x, state)
        return state, sl.decode(payload)

    masks = np.asarray(jax.lax.scan(draw, tx.init(x), length=4000)[1])
    assert set(masks.sum((1, 2))) == {30}
    assert np.abs(masks.mean(0) - 0.3).max() < 0.03
    assert sl.payload_bytes(jax.eval_shape(tx.update, x, tx.init(x))[0]) == 4 * 30


FORMATS = [
    Format((64, 128), 128, 4096, code="lloyd", bits=2),
    Format((70,), 32, 4096, code="lloyd", bits=1),
    Format((64, 64), 1000, 4096, code="lloyd", bits=7),
    Format((9, 7), 3, 16, code="published", bits=3),
    Format((9, 7), 7, 63),
    Format((5, 7), 4096, 4096, "dense", code="bfloat16", bits=16),
]


@pytest.mark.parametrize("format", FORMATS)
def test_packing_loses_nothing(format):
    @jax.jit
    def there_and_back(x):
        payload = encode.encode(x, format)
        again = tuple(
            packing.unpack(packing.pack(kept, format, region), format, region)
            for kept, region in zip(payload.regions, format.regions, strict=True)
        )
        return payload, again, aggregate.to_words(payload)

    for share in (1, 0.01, 0):
        x = normal(format.shape) * (np.random.default_rng(1).random(format.shape) < share)
        payload, again, words = there_and_back(x)
        jax.tree.map(np.testing.assert_array_equal, payload.regions, again)
        assert words.nbytes == sl.payload_bytes(payload)
    assert jax.eval_shape(lambda: payload).regions == template(format).regions


@pytest.mark.parametrize(("k", "index_bits"), [(32, 9), (128, 7), (256, 6)])
def test_indices_cost_what_elias_fano_promises(k, index_bits):
    words = aggregate.word_count(Format((64, 64), k, 4096, code="lloyd", bits=2))
    assert 32 * words == k * (index_bits + 2) + 32


CASES = [
    ((), "float32", 128, 4096, 2, "lloyd"),
    ((0, 3), "float32", 128, 4096, 2, "published"),
    ((65, 64), "float32", 128, 4096, 2, "lloyd"),
    ((2, 3, 5), "bfloat16", 3, 15, 8, "lloyd"),
    ((33,), "bfloat16", 9, 16, 1, "lloyd"),
    ((8, 12), "float32", 4, 16, 3, "published"),
]


@functools.cache
def feedback(k, chunk_size, bits, scheme):
    compressor = optax.chain(sl.chunked_top_k(k, chunk_size), sl.quantize(bits, scheme))
    tx = sl.error_feedback(compressor, decay=0.5)
    return tx.init, jax.jit(tx.update)


@settings(max_examples=150)
@given(
    case=st.sampled_from(CASES),
    seed=st.integers(0, 2**31),
    exponent=st.integers(-80, 100),
    zeros=st.sampled_from([0, 0.5, 0.99, 1]),
    ties=st.booleans(),
)
def test_sent_plus_kept_is_accumulated(case, seed, exponent, zeros, ties):
    shape, dtype, k, chunk_size, *_ = case
    init, update = feedback(*case[2:])
    rng = np.random.default_rng(seed)
    state = init(jnp.zeros(shape, dtype))
    for _ in range(2):
        values = rng.integers(-2, 3, shape) if ties else rng.standard_cauchy(shape).clip(-1e3, 1e3)
        delta = jnp.asarray(values * (rng.random(shape) >= zeros) * 2.0**exponent, dtype)
        accumulated = np.float32(0.5) * np.asarray(state.error) + np.asarray(delta, np.float32)
        payload, state = update(delta, state)
        sent = np.asarray(sl.decode(payload))
        # One rounded subtraction is all that separates the two sides.
        np.testing.assert_array_equal(state.error, accumulated - sent)
        assert not sent[restatement.top_k(accumulated, k, chunk_size) == 0].any()
        assert sent.any() == accumulated.any() or case[-1] == "published"
