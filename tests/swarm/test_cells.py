"""The sharded anchor: its integer average, its outer step, and what it checks."""

import shutil
import types
from fractions import Fraction

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import sparseloco_jax as sl
from sparseloco_jax.errors import UserError
from sparseloco_jax.swarm.protocol import records, weighing
from sparseloco_jax.swarm.protocol.settings import Settings
from sparseloco_jax.swarm.protocol.shared_state import ONE, Measure, Share
from sparseloco_jax.swarm.state import packed, summing
from sparseloco_jax.swarm.state.on_disk import AnchorOnDisk
from sparseloco_jax.swarm.state.sharded import ShardedAnchor, Unsuited
from sparseloco_jax.swarm.state.spread import Spread
from sparseloco_jax.transforms.method import Method
from tests.swarm.test_version_1 import patterned, short

pytestmark = pytest.mark.xdist_group("cells")
SHAPES = {"rows": (512, 130), "columns": (2, 64, 512)}
TERMS = records.Terms("", Settings(), "senders", None, None, "", "", {})
TWO_BITS = optax.chain(sl.chunked_top_k(64), sl.quantize(2))
SENDERS = {
    "lloyd": TWO_BITS,
    "published": optax.chain(sl.chunked_top_k(64), sl.quantize(2, scheme="published")),
    "unquantized": sl.chunked_top_k(64),
    "dense": optax.identity(),
}
SGD = optax.sgd(1.0)


def noise(seed, shapes=SHAPES):
    rng = np.random.default_rng(seed)
    return {name: np.float32(rng.normal(size=shape)) for name, shape in shapes.items()}


def started(params, sender=TWO_BITS, outer=SGD, over="senders", devices=1, **settings):
    method = Method(optax.identity(), sender, outer, over)
    anchor = ShardedAnchor(params, lambda _: method, {}, Spread(jax.devices()[:devices], 0))
    anchor.enter(types.SimpleNamespace(config={}, fragment=0, settings=Settings(**settings)))
    anchor.start(params)
    return anchor


def payloads_of(sender, deltas):
    encode = jax.jit(lambda delta: sender.update(delta, sender.init(delta), delta)[0])
    return [jax.device_get(encode(delta)) for delta in deltas]


def measured(anchor, parts):
    return Measure.joined([anchor.measure(n, data) for n, data in enumerate(parts)])


def apply(anchor, payloads, tokens):
    parts = [anchor.dumps(anchor.collect(payload)) for payload in payloads]
    result = weighing.weigh(TERMS, tokens, [measured(anchor, one) for one in parts])
    shares = zip(parts, result.weights, result.clips, strict=True)
    anchor.apply([Share(p.__getitem__, w, c) for p, w, c in shares if w], result.exponents)
    return result


def params_of(anchor):
    return jax.device_get(anchor.pieces[0].params()())


@pytest.mark.slow
def test_an_anchor_on_disk_follows_one_on_devices_to_the_bit(tmp_path):
    shapes, outer = SHAPES | {"scalar": (), "empty": (0, 3)}, optax.sgd(0.7, 0.9, nesterov=True)
    anchor = started(start := noise(0, shapes), outer=outer, devices=2)
    filed = AnchorOnDisk(start, lambda _: Method(optax.identity(), TWO_BITS, outer), {}, tmp_path)
    filed.enter(types.SimpleNamespace(config={}, fragment=0, settings=Settings()))
    payloads = payloads_of(TWO_BITS, [noise(n, shapes) for n in (1, 2)])
    apply(anchor, payloads, [1, 2])
    filed.restore(anchor.freeze())
    for one in anchor, filed:
        apply(one, payloads, [2, 1])
    assert filed.hashes() == anchor.hashes()
    jax.tree.map(np.testing.assert_array_equal, filed.params, params_of(anchor))
    assert isinstance(filed.params["rows"], np.memmap)
    assert not list(tmp_path.iterdir())


def test_an_anchor_with_no_room_on_disk_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: types.SimpleNamespace(free=1_000_000))
    with pytest.raises(UserError, match=r"need 0.00106 GB in .*0.001 GB are free"):
        AnchorOnDisk(noise(0), lambda _: Method(optax.identity(), TWO_BITS, SGD), {}, tmp_path)


def test_an_anchor_that_cannot_be_written_names_its_folder(tmp_path):
    (folder := tmp_path / "gone").mkdir()
    anchor = AnchorOnDisk(noise(0), lambda _: Method(optax.identity(), TWO_BITS, SGD), {}, folder)
    folder.rmdir()
    with pytest.raises(UserError, match=r"Cannot write the anchor to .*gone: No such file"):
        anchor.pieces[0].clear()


@pytest.mark.parametrize(("peers", "precision"), [(20, 23), (127, 23), (1024, 19)])
def test_the_division_is_exact(peers, precision):
    rng, most = np.random.default_rng(0), 2**precision / ONE
    weights = np.concatenate([rng.integers(1, peers * ONE, 3000), [1, 2, 3, ONE, 2 * ONE] * 200])
    totals = (weights * rng.uniform(-most, most, len(weights))).astype(np.int64)
    totals[-1000:-500] |= 1  # Ties, for the weight of 2 · ONE.
    halves = (
        Fraction(abs(t) * ONE, w) + Fraction(1, 2)
        for t, w in zip(totals.tolist(), weights.tolist(), strict=True)
    )
    expected = np.sign(totals) * np.array(list(map(int, halves)))
    np.testing.assert_array_equal(
        jax.jit(summing._mean)(np.int32(totals), np.int32(weights)), expected
    )


@pytest.mark.parametrize(
    ("sender", "over"),
    [
        ("lloyd", "senders"),
        *(pytest.param(name, "replicas", marks=pytest.mark.slow) for name in list(SENDERS)[1:]),
    ],
)
def test_the_average_and_the_norms_are_those_of_the_decoded_payloads(sender, over):
    shapes = SHAPES | {"bias": (100,), "scalar": (), "empty": (0, 3)}
    deltas = [jax.tree.map(lambda x, n=n: x * 8**n, noise(n, shapes)) for n in range(3)]
    payloads = payloads_of(SENDERS[sender], deltas)
    anchor = started(jax.tree.map(np.zeros_like, deltas[0]), SENDERS[sender], over=over)
    result, dense = apply(anchor, payloads, [3, 2, 1]), list(map(jax.jit(sl.decode), payloads))
    assert result.clips[2] < ONE
    for name, found in params_of(anchor).items():
        values = np.float64([tree[name] for tree in dense]).reshape(3, -1)
        weights, clips = np.float64(result.weights)[:, None], np.float64(result.clips)[:, None]
        counted = (weights * ((values != 0) | (over == "replicas"))).sum(0)
        expected = (weights * clips / ONE * values).sum(0) / np.maximum(counted, 1)
        np.testing.assert_allclose(-found.ravel(), expected, atol=2e-4)
    squares = [measured(anchor, anchor.dumps(anchor.collect(p))).squares for p in payloads]
    norms = np.float64([optax.tree.norm(tree) for tree in dense])
    np.testing.assert_allclose(np.sqrt([s / squares[0] for s in squares]), norms / norms[0], 0.01)


@pytest.mark.slow
def test_the_bits_are_the_same_on_any_devices_in_any_order_and_in_either_form():
    start, *deltas = (noise(n, {"w": (2, 4096, 320)}) for n in range(4))
    payloads, hashes = payloads_of(TWO_BITS, deltas), []
    for devices, order, form in (1, 1, True), (4, -1, True), (6, 1, False):
        outer = optax.sgd(0.7, 0.9, nesterov=True)
        anchor = started(start, outer=outer, devices=devices, packed=form)
        for _ in range(2):
            apply(anchor, payloads[::order], [3, 2, 1][::order])
        parts = anchor.dumps(anchor.collect(payloads[0]))
        assert parts[1].startswith(packed.MAGIC) == form
        hashes.append(anchor.hashes())
    fresh = started(deltas[0], outer=outer, devices=2)
    fresh.restore(anchor.freeze())
    assert hashes == [fresh.hashes()] * 3


def test_the_outer_step_rounds_each_operation_as_numpy_does():
    shapes, rates = {"w": (512, 128)}, optax.linear_schedule(0.7, 0.3, 2)
    start, delta = noise(0, shapes), noise(1, shapes)
    plain = started(jax.tree.map(np.zeros_like, start), optax.identity())
    apply(plain, [delta], [1])
    average, weights, trace = -params_of(plain)["w"], start["w"], 0
    anchor = started(start, optax.identity(), optax.sgd(rates, 0.9, nesterov=True))
    for round in range(3):
        apply(anchor, [delta], [1])
        trace = average + np.float32(0.9) * trace
        weights = weights + -np.float32(rates(round)) * (average + np.float32(0.9) * trace)
        np.testing.assert_array_equal(params_of(anchor)["w"], weights)


@pytest.mark.parametrize("outer", [optax.adam(1.0), optax.clip_by_global_norm(1.0)])
def test_an_outer_optimizer_with_no_exact_formula_is_refused(outer):
    with pytest.raises(Unsuited, match="can only add and scale"):
        started(noise(0), outer=outer)


def test_a_part_is_refused_or_harmless_whatever_its_bytes():
    anchor, rng, reasons = started(noise(0)), np.random.default_rng(0), set()
    [payload] = payloads_of(TWO_BITS, [noise(1)])
    parts = anchor.dumps(anchor.collect(payload))
    spoilt = [parts[1][:-4], b"SLW" + parts[1][3:], packed.MAGIC.ljust(len(parts[1]), b"\xff")]
    for at in rng.integers(4, len(parts[1]) - 4, 60):
        spoilt.append(parts[1][:at] + rng.bytes(2) + parts[1][at + 2 :])
    for data in spoilt:
        own = [parts[0], data, *parts[2:]]
        try:
            result = weighing.weigh(TERMS, [1], [measured(anchor, own)])
        except records.Invalid as error:
            reasons.add(str(error))
        else:
            anchor.apply([Share(own.__getitem__, ONE, ONE)], result.exponents)
    assert {"invalid: a part has the wrong length"} < reasons
    assert "invalid: a chunk's indices are repeated or out of order" in reasons
    assert all(jnp.isfinite(leaf).all() for leaf in params_of(anchor).values())


def test_layout_2_keeps_its_name_its_parts_and_its_average():
    params = {name: jax.ShapeDtypeStruct(shape, np.float32) for name, shape in SHAPES.items()}
    sender = optax.chain(sl.chunked_top_k(16), sl.quantize(2))
    anchor = started(jax.tree.map(patterned, params), sender, optax.sgd(0.7, 0.9))
    payload = jax.tree.map(patterned, Method(None, sender).payloads(params))
    before = records.root(anchor.hashes())
    apply(anchor, [payload], [1])
    parts = records.root(map(records.sha256, anchor.dumps(anchor.collect(payload))))
    found = short([anchor.model, before, parts, records.root(anchor.hashes())])
    assert found == ["28f0a53c16327b17", "21780c8f934f4dd2", "1ea9b54062703a28", "d6ac06c8cc3b980e"]
