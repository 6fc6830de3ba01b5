import dataclasses
import functools
import struct
import tracemalloc
import zlib
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import sparseloco_jax as sl
from sparseloco_jax import wire
from sparseloco_jax.compress.payload import Chunks, Format, Payload, is_compressed, template
from sparseloco_jax.wire import entropy, fields, message
from tests.wire import specification

FORMATS = [
    Format((130, 70), 128, 4096, code="lloyd", bits=2),
    Format((3, 5, 7), 3, 16, code="lloyd", bits=1),
    Format((100,), 128, 4096, code="lloyd", bits=3),
    Format((40, 40), 30, 256, basis="dct", code="lloyd", bits=8),
    Format((70, 9), 64, 4096, code="published", bits=2),
    Format((20, 20), 10, 100),
    Format((20, 20), 10, 100, code="bfloat16", bits=16),
    Format((20, 20), 10, 100, indices="seeded", code="lloyd", bits=2),
    Format((9, 9), 4096, 4096, indices="dense", code="lloyd", bits=5),
    Format((1024, 1024), 5, 2**20, code="lloyd", bits=2),
    Format((), 128, 4096, code="lloyd", bits=2),
    Format((0, 4), 128, 4096, code="published", bits=2),
]


def random_payload(format, seed=0, *, full=False):
    """Any valid payload, with some chunks partly or wholly unused unless `full`."""
    rng, like = np.random.default_rng(seed), template(format)

    def chunks(region):
        shape = region.chunks, region.keep
        if format.value_dtype == np.uint8:
            values = rng.integers(0, 2**format.bits, shape, np.uint8)
        else:
            values = rng.normal(size=shape).astype(format.value_dtype)
        indices = levels = None
        if format.indices == "explicit":
            draws = [rng.choice(region.size, region.keep, replace=False) for _ in range(shape[0])]
            indices = np.sort(draws).astype(np.int32)
            used = rng.integers(region.keep if full else 0, 2 * region.keep + 1, (shape[0], 1))
            unused = np.arange(region.keep) >= used
            indices[unused], values[unused] = region.size, 0
        if format.levels:
            levels = np.sort(rng.integers(0x700, 0x740, (shape[0], format.levels), np.uint16))
        return Chunks(indices, values, levels)

    table = like.table and rng.normal(size=like.table.shape).astype(np.float32)
    seed = like.seed and np.array([seed, 7], np.uint32)
    return Payload(format, tuple(map(chunks, format.regions)), table, seed)


@functools.cache
def mixed():
    dense = np.linspace(-1, 1, 6, dtype=np.float32).reshape(2, 3)
    return {
        "payloads": list(map(random_payload, FORMATS)),
        "dense": (dense, dense.astype("bfloat16")),
    }


def assert_same(a, b):
    assert jax.tree.structure(a) == jax.tree.structure(b)
    for x, y in zip(jax.tree.leaves(a), jax.tree.leaves(b), strict=True):
        assert (x.dtype, x.shape, x.tobytes()) == (y.dtype, y.shape, y.tobytes())


def with_checksum(body):
    return bytes(body) + struct.pack("<I", zlib.crc32(body))


@pytest.mark.parametrize("format", FORMATS, ids=str)
def test_every_format_comes_back_bit_for_bit(format):
    for seed in range(4):
        payload = random_payload(format, seed)
        assert_same(wire.loads(wire.dumps(payload), template(format)), payload)


@pytest.mark.parametrize("tree", [mixed(), {}, {"masked": optax.MaskedNode()}])
def test_trees_come_back(tree):
    assert_same(wire.loads(wire.dumps(tree), tree), tree)


def test_a_compressors_payloads_come_back_given_only_their_eval_shape():
    compressor = optax.chain(sl.chunked_top_k(), sl.quantize())
    leaf = np.random.default_rng(0).normal(size=(64, 128)).astype(np.float32)
    leaf[1:, 64:] = 0
    payloads, state = compressor.update({"w": leaf}, compressor.init(leaf))
    like, _ = jax.eval_shape(compressor.update, {"w": leaf}, state)
    assert_same(sl.wire.loads(sl.wire.dumps(payloads), like), payloads)


@pytest.mark.parametrize(
    ("shape", "k", "chunk_size", "line"),
    [
        ((256, 192), 128, 4096, "256x192 lloyd 3 explicit 128 4096 plain\n"),
        ((1024, 1024), 3, 2**18, "1024x1024 lloyd 3 explicit 3 262144 plain\n"),
    ],
)
def test_a_decoder_written_from_the_specification_agrees(shape, k, chunk_size, line):
    payload = random_payload(Format(shape, k, chunk_size, code="lloyd", bits=3))
    [(indices, codes, levels)] = payload.regions
    expected = [
        (i[i < chunk_size].tolist(), c[i < chunk_size].tolist(), level.tolist())
        for i, c, level in zip(indices, codes, levels, strict=True)
    ]
    assert list(specification.decode(wire.dumps(payload), line, len(indices), k, 4)) == expected


def test_a_message_of_version_1_still_opens():
    format = Format((2, 4), 3, 4, code="lloyd", bits=2)
    data = (Path(__file__).parent / "version-1.bin").read_bytes()
    assert sl.decode(wire.loads(data, template(format))).tolist() == [
        [1, -4, 0, 0],
        [0, 4, 0, -0.5],
    ]


@pytest.mark.parametrize(
    ("k", "total", "indices"), [(32, 10.9, 8.9), (128, 8.6, 6.6), (256, 7.6, 5.6)]
)
def test_it_takes_fewer_bits_than_the_paper_even_with_uniform_positions(k, total, indices):
    compressor = optax.chain(sl.chunked_top_k(k), sl.quantize())
    leaf = np.random.default_rng(0).normal(size=(1024, 1024)).astype(np.float32)
    payload, _ = compressor.update(leaf, compressor.init(leaf))
    gaps = fields.to_gaps(np.asarray(payload.regions[0].indices), payload.format.regions[0])
    assert 8 * len(wire.dumps(payload)) / (256 * k) < total
    assert 8 * len(entropy.write(gaps)) / (256 * k) < indices


def test_every_truncation_and_every_altered_byte_is_refused():
    payload = random_payload(FORMATS[0])
    data = wire.dumps(payload)
    for n in range(len(data)):
        for bad in data[:n], data[:n] + bytes([data[n] ^ 1 << n % 8]) + data[n + 1 :]:
            with pytest.raises(wire.WireError):
                wire.loads(bad, payload)


def test_fuzzed_messages_with_a_good_checksum_are_refused_or_valid():
    rng, tree = np.random.default_rng(0), mixed()
    body, refused = wire.dumps(tree)[:-4], 0
    for _ in range(1500):
        bad = bytearray(body)
        for _ in range(rng.integers(1, 4)):
            at, length = rng.integers(8, len(bad)), rng.choice([1, 1, 4, 40])
            bad[at : at + length] = rng.bytes(rng.choice([0, length, length, length, 2 * length]))
        try:
            back = wire.loads(with_checksum(bad), tree)
        except wire.WireError:
            refused += 1
            continue
        for leaf in filter(is_compressed, jax.tree.leaves(back, is_leaf=is_compressed)):
            for (indices, values, levels), r in zip(leaf.regions, leaf.format.regions, strict=True):
                assert np.isfinite(values.astype(np.float32)).all()
                assert levels is None or levels.max() < 0xFF0
                if indices is not None:
                    assert 0 <= indices.min() <= indices.max() <= r.size
                    assert ((np.diff(indices) > 0) | (indices[:, 1:] == r.size)).all()
    assert 300 < refused < 1500


SMALL = Format((4, 4), 3, 16, code="lloyd", bits=2)
GOOD = {"unused": [0], "gaps": [0, 1, 2], "codes": [0, 3, 1], "firsts": [0], "rises": [2]}


def forged(**streams):
    streams = [np.array(numbers, np.int32) for numbers in (GOOD | streams).values()]
    return with_checksum(wire.dumps(random_payload(SMALL))[:8] + entropy.write(streams))


@pytest.mark.parametrize(
    ("streams", "complaint"),
    [
        ({"gaps": [0, 1, 13]}, "index is out of range"),
        ({"gaps": [2**31 - 1, 2**31 - 1, 4]}, "index is out of range"),
        ({"unused": [4]}, "more unused slots"),
        ({"codes": [0, 4, 1]}, "does not fit"),
        ({"firsts": [2 * (0xFF0 - 0x780)]}, "not finite"),
        ({"rises": [2**30]}, "not finite"),
        ({"firsts": [2 * 0x781 - 1]}, "negative"),
        ({"rises": [2, 1, 7]}, "holds more"),
    ],
)
def test_forged_streams_are_refused(streams, complaint):
    assert wire.loads(forged(), template(SMALL)).regions[0].indices.tolist() == [[0, 2, 5]]
    with pytest.raises(wire.WireError, match=complaint):
        wire.loads(forged(**streams), template(SMALL))


@pytest.mark.parametrize("format", [FORMATS[4], FORMATS[5], FORMATS[6]], ids=str)
def test_a_forged_nan_is_refused(format):
    body = bytearray(wire.dumps(random_payload(format))[:-4])
    body[8:12] = b"\xff\x7f\xff\x7f"
    with pytest.raises(wire.WireError, match="not finite"):
        wire.loads(with_checksum(body), template(format))


def test_oversized_data_is_refused_before_anything_is_allocated():
    data = with_checksum(forged()[:-4] + bytes([1]) * 2**24)
    tracemalloc.start()
    with pytest.raises(wire.WireError, match="larger"):
        wire.loads(data, template(SMALL))
    assert tracemalloc.get_traced_memory()[1] < 2**20
    tracemalloc.stop()
    assert len(wire.dumps(mixed())) <= message.largest_size(mixed())


def test_another_version_or_template_is_named():
    with pytest.raises(wire.WireError, match="version 2"):
        wire.loads(with_checksum(b"SLW\x02" + forged()[4:-4]), template(SMALL))
    with pytest.raises(ValueError, match="other shapes or another compressor"):
        wire.loads(forged(), template(dataclasses.replace(SMALL, k=4)))


@pytest.mark.parametrize(
    ("field", "value", "complaint"),
    [
        ("indices", [[2, 2, 5]], "repeated"),
        ("indices", [[2, 16, 5]], "out of order"),
        ("indices", [[2, 3, 17]], "out of range"),
        ("levels", [[0x700, 0xFF0]], "not finite"),
        ("values", [[[0, 1, 2]], [[0, 1, 2]]], "one replica"),
    ],
)
def test_bad_payloads_are_not_written(field, value, complaint):
    [kept] = random_payload(SMALL, full=True).regions
    kept = kept._replace(**{field: np.array(value, getattr(kept, field).dtype)})
    with pytest.raises(wire.WireError, match=complaint):
        wire.dumps(Payload(SMALL, (kept,)))


def test_other_leaves_are_not_written():
    with pytest.raises(TypeError, match="not int32"):
        wire.dumps({"step": jnp.zeros((), jnp.int32)})
    with pytest.raises(wire.WireError, match="not finite"):
        wire.dumps(np.array([np.inf], np.float32))
