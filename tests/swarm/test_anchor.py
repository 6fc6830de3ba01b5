"""The anchor: its integer average, its outer step, and what it checks."""

import shutil
import tracemalloc
import types
from fractions import Fraction

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import sparseloco_jax as sl
from sparseloco_jax.compress.payload import Format, is_compressed, template
from sparseloco_jax.errors import UserError
from sparseloco_jax.swarm.anchor import exact, norms, packed, programs, summing
from sparseloco_jax.swarm.anchor import outer as outer_steps
from sparseloco_jax.swarm.anchor.anchor import Anchor, Unshardable
from sparseloco_jax.swarm.anchor.cells import Spread
from sparseloco_jax.swarm.anchor.on_disk import AnchorOnDisk
from sparseloco_jax.swarm.protocol import records, weighing
from sparseloco_jax.swarm.protocol.records import ONE
from sparseloco_jax.swarm.protocol.rules import History
from sparseloco_jax.swarm.protocol.settings import Settings
from sparseloco_jax.swarm.protocol.verdicts import Measure, norm_of
from sparseloco_jax.swarm.store.parts import Summand
from sparseloco_jax.transforms import stride
from sparseloco_jax.transforms.method import Method
from tests.swarm.histories import terms_of
from tests.swarm.version_1 import patterned, short
from tests.wire.test_message import FORMATS, assert_same, random_payload

pytestmark = pytest.mark.xdist_group("cells")
SHAPES = {"rows": (512, 130), "columns": (2, 64, 512)}
RULES = History(terms_of()).rules(0)
TWO_BITS = optax.chain(sl.chunked_top_k(64), sl.quantize(2))
SENDERS = {
    "lloyd": TWO_BITS,
    "published": optax.chain(sl.chunked_top_k(64), sl.quantize(2, scheme="published")),
    "unquantized": sl.chunked_top_k(64),
    "dense": optax.identity(),
}
SGD = optax.sgd(1.0)
USABLE = [f for f in FORMATS if f.indices != "seeded" and f.basis == "plain" and f.k != 5]
USABLE.append(Format((40, 9), 30, 64, code="lloyd", bits=6))


def noise(seed, shapes=SHAPES):
    rng = np.random.default_rng(seed)
    return {name: np.float32(rng.normal(size=shape)) for name, shape in shapes.items()}


def started(params, sender=TWO_BITS, outer=SGD, over="senders", devices=1, cells=8, **settings):
    method = Method(optax.identity(), sender, outer, over)
    anchor = Anchor(params, lambda _: method, {}, Spread(jax.devices()[:devices], 0), cells)
    anchor.enter(types.SimpleNamespace(config={}, fragment=0, settings=Settings(**settings)))
    anchor.start(params)
    return anchor


def payloads_of(sender, deltas):
    encode = jax.jit(lambda delta: sender.update(delta, sender.init(delta), delta)[0])
    return [jax.device_get(encode(delta)) for delta in deltas]


def measured(anchor, parts):
    return Measure.joined([anchor.measure(n, data) for n, data in enumerate(parts)])


def apply(anchor, payloads, tokens, trusted=0):
    parts = [anchor.dumps(anchor.collect(payload)) for payload in payloads]
    result = weighing.weigh(RULES, tokens, [measured(anchor, one) for one in parts], (), trusted)
    shares = zip(parts, result.weights, result.clips, strict=True)
    anchor.apply([Summand(p.__getitem__, w, c) for p, w, c in shares if w], result.exponents)
    return result


def params_of(anchor):
    return jax.device_get(anchor.by_fragment[0].params()())


@pytest.mark.slow
def test_an_anchor_on_disk_follows_one_on_devices_to_the_bit(tmp_path):
    shapes, outer = SHAPES | {"scalar": (), "empty": (0, 3)}, optax.sgd(0.7, 0.9, nesterov=True)
    anchor = started(start := noise(0, shapes), outer=outer, devices=2)
    filed = AnchorOnDisk(
        start, lambda _: Method(optax.identity(), TWO_BITS, outer), {}, 8, tmp_path
    )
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
        AnchorOnDisk(noise(0), lambda _: Method(optax.identity(), TWO_BITS, SGD), {}, 8, tmp_path)


def test_an_anchor_that_cannot_be_written_names_its_folder(tmp_path):
    (folder := tmp_path / "gone").mkdir()
    anchor = AnchorOnDisk(
        noise(0), lambda _: Method(optax.identity(), TWO_BITS, SGD), {}, 8, folder
    )
    folder.rmdir()
    with pytest.raises(UserError, match=r"Cannot write the anchor to .*gone: No such file"):
        anchor.by_fragment[0].clear()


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
            apply(anchor, payloads[::order], [3, 2, 1][::order], trusted=1 - order)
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


def test_quotients_and_roots_are_numpys_to_the_bit_whatever_the_devices_first_guess(monkeypatch):
    rng = np.random.default_rng(0)
    x, y = np.float32(rng.normal(size=(2, 10**5)) * 2.0 ** rng.integers(-90, 120, (2, 10**5)))
    edges = np.float32(
        [0, 1, -1, 2, 4, 3, np.inf, 2.0**-100, 3.4e38, *np.nextafter([1, 4], 0, dtype="f4")]
    )
    x, y = np.append(x, np.repeat(edges, len(edges))), np.append(y, np.tile(edges, len(edges)))
    x, y = map(outer_steps.cleaned, (x, y))
    whole = exact._whole
    for error in 0, 9, -9:
        monkeypatch.setattr(exact, "_whole", lambda v, e=error: whole(v) + e * (v >= 2**22))
        found = jax.jit(
            lambda x, y: [exact.cleaned(z) for z in (exact.quotient(x, y), exact.root(x))]
        )
        with np.errstate(all="ignore"):
            for ours, theirs in zip(found(x, y), (x / y, np.sqrt(x)), strict=True):
                np.testing.assert_array_equal(ours, outer_steps.cleaned(theirs))


def test_an_outer_adam_takes_numpys_step_on_any_devices():
    shapes, f = {"w": (512, 128)}, np.float32
    start, delta = noise(0, shapes), noise(1, shapes)
    plain = started(jax.tree.map(np.zeros_like, start), optax.identity())
    apply(plain, [delta], [1])
    average, weights, mean, square = -params_of(plain)["w"], start["w"], 0, 0
    anchors = [started(start, optax.identity(), optax.adam(0.1), devices=n) for n in (1, 4)]
    for count in 1, 2, 3:
        mean = f(1 - 0.9) * average + f(0.9) * mean
        square = f(1 - 0.999) * average**2 + f(0.999) * square
        first, second = (1 - f(float(f(decay)) ** count) for decay in (0.9, 0.999))
        weights = weights + f(-0.1) * (mean / first / (np.sqrt(square / second) + f(1e-8)))
        for anchor in anchors:
            apply(anchor, [delta], [1])
            np.testing.assert_array_equal(params_of(anchor)["w"], weights)


def test_an_outer_optimizer_with_no_exact_formula_steps_on_the_host_and_is_never_sharded():
    outer = optax.chain(optax.clip_by_global_norm(1.0), optax.sgd(0.5, 0.9))
    with pytest.raises(Unshardable, match="each weight on its own"):
        started(noise(0), outer=outer)
    shapes = {"w": (64, 64), "scalar": (), "empty": (0, 3)}
    params, delta = noise(0, shapes), noise(1, shapes)
    first, second = (started(params, optax.identity(), outer, devices=n, cells=1) for n in (1, 2))
    state = outer.init(params)
    for _ in range(2):
        second.restore(first.freeze())
        for anchor in first, second:
            apply(anchor, [delta], [1])
        updates, state = outer.update(delta, state)
        params = optax.apply_updates(params, updates)
    assert first.hashes() == second.hashes()
    np.testing.assert_allclose(params_of(second)["w"], params["w"], atol=1e-6)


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
            result = weighing.weigh(RULES, [1], [measured(anchor, own)])
        except records.Invalid as error:
            reasons.add(str(error))
        else:
            anchor.apply([Summand(own.__getitem__, ONE, ONE)], result.exponents)
    assert {"invalid: a part has the wrong length"} < reasons
    assert "invalid: a chunk's indices are repeated or out of order" in reasons
    assert all(jnp.isfinite(leaf).all() for leaf in params_of(anchor).values())


def test_the_layout_keeps_its_name_its_parts_and_its_average():
    params = {name: jax.ShapeDtypeStruct(shape, np.float32) for name, shape in SHAPES.items()}
    sender = optax.chain(sl.chunked_top_k(16), sl.quantize(2))
    anchor = started(jax.tree.map(patterned, params), sender, optax.sgd(0.7, 0.9))
    payload = jax.tree.map(patterned, Method(None, sender).payloads(params))
    before = records.root(anchor.hashes())
    apply(anchor, [payload], [1])
    parts = records.root(map(records.sha256, anchor.dumps(anchor.collect(payload))))
    found = short([anchor.model, before, parts, records.root(anchor.hashes())])
    assert found == ["28f0a53c16327b17", "21780c8f934f4dd2", "1ea9b54062703a28", "d6ac06c8cc3b980e"]


def zero_anchor(formats, outer=SGD, over="senders"):
    payloads = jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), list(map(template, formats)))
    params = [np.zeros(f.shape, np.float32) for f in formats]
    return started(params, optax.stateless(lambda *_: payloads), outer, over, cells=1)


@pytest.mark.slow
@pytest.mark.parametrize("form", [True, False], ids=["packed", "coded"])
def test_parts_decode_to_what_the_library_decodes(form):
    anchor, payloads = zero_anchor(USABLE), list(map(random_payload, USABLE))
    anchor.enter(RULES._replace(settings=Settings(packed=form)))
    parts = anchor.dumps(anchor.collect(payloads))
    assert all(len(p) <= limit for p, limit in zip(parts, anchor.payload_limits, strict=True))
    measured(anchor, parts)
    leaf = anchor.decoded(parts.__getitem__, {}, 0).leaf
    for n, expected in enumerate(sl.decode(payloads)):
        np.testing.assert_array_equal(leaf(n), expected)


@pytest.mark.parametrize("over", ["senders", "replicas"])
def test_the_average_is_the_stated_integer_arithmetic(over):
    format = Format((6, 8), 24, 48)
    anchor = zero_anchor([format], over=over)
    payloads = [random_payload(format, seed, full=True) for seed in range(4)]
    payloads[3].regions[0].values[:] *= 50
    weights, clips, [exponent] = apply(anchor, [[p] for p in payloads], [300, 100, 211, 300])
    assert weights == (ONE, ONE // 3, ONE * 211 // 300, ONE)
    assert clips[:3] == (ONE,) * 3

    dense = [np.asarray(sl.decode(p)).ravel() for p in payloads]
    norms = [np.linalg.norm(d) for d in dense]
    scaled = sorted(norm * ONE / weight for norm, weight in zip(norms, weights, strict=True))
    assert clips[3] / ONE * norms[3] == pytest.approx(2 * scaled[1], rel=1e-3)
    unit = Fraction(2) ** (exponent - 23)
    for place, values in enumerate(zip(*dense, strict=True)):
        rows = list(zip(values, weights, clips, strict=True))
        total = ONE * sum(round(v * np.float32(w * c / ONE**2 / unit)) for v, w, c in rows)
        divisor = sum(w for v, w, _ in rows if v or over == "replicas") or 1
        mean = np.sign(total) * int(abs(Fraction(total, divisor)) + Fraction(1, 2))
        assert -params_of(anchor)[0].flat[place] == mean * unit


def test_equal_peers_end_where_the_collective_does_in_any_order():
    formats = USABLE[:1]
    payloads = [[random_payload(formats[0], seed, full=True)] for seed in range(3)]
    outer = optax.sgd(0.6, 0.9, nesterov=True)
    forward, backward = zero_anchor(formats, outer), zero_anchor(formats, outer)
    stacked = jax.tree.map(lambda *x: np.stack(x), *payloads)
    gather = jax.vmap(lambda p: sl.all_gather_average("r").update(p, ())[0], axis_name="r")
    params = [np.zeros(formats[0].shape, np.float32)]
    state, average = outer.init(params), [gather(stacked)[0][0]]
    for _ in range(2):
        apply(forward, payloads, [1] * 3)
        apply(backward, payloads[::-1], [1] * 3)
        updates, state = outer.update(average, state)
        params = optax.apply_updates(params, updates)
    assert forward.hashes() == backward.hashes()
    np.testing.assert_allclose(params_of(forward)[0], params[0], rtol=1e-5, atol=1e-10)


def test_a_snapshot_holds_the_outer_state_and_does_not_change_with_later_rounds():
    outer, payloads = optax.sgd(0.6, 0.9), [[random_payload(USABLE[0])]]
    first, second = zero_anchor(USABLE[:1], outer), zero_anchor(USABLE[:1], outer)
    apply(first, payloads, [1])
    frozen = first.freeze()
    apply(first, payloads, [1])
    second.restore(frozen)
    assert second.hashes() != first.hashes()
    apply(second, payloads, [1])
    assert second.hashes() == first.hashes()
    assert_same(params_of(second), params_of(first))


def test_the_model_name_tells_compressors_and_outer_optimizers_apart():
    names = [
        zero_anchor(USABLE[:1]).model,
        zero_anchor([Format((130, 70), 64, 4096, code="lloyd", bits=2)]).model,
        zero_anchor(USABLE[:1], optax.sgd(0.9)).model,
        zero_anchor(USABLE[:1], optax.sgd(1.0, 0.9)).model,
        zero_anchor(USABLE[:1], optax.sgd(1.0, 0.8)).model,
        zero_anchor(USABLE[:1], over="replicas").model,
    ]
    assert len(set(names)) == len(names)
    assert zero_anchor(USABLE[:1], optax.scale(-1)).model == names[0]
    with pytest.raises(UserError, match="random-k"):
        zero_anchor([FORMATS[7]])


def test_huge_and_empty_payloads_and_boasts_change_little():
    anchor = zero_anchor([format := Format((4,), 4, 4, "dense")])
    huge = random_payload(format)
    huge.regions[0].values[:] = 1e30
    with pytest.raises(records.Invalid, match="above 2"):
        measured(anchor, anchor.dumps(anchor.collect([huge])))
    measures = [Measure(s, (1.0,)) for s in (100, 100, 100, 0, 10**22)]
    weights, clips, _ = weighing.weigh(RULES, [10, 10, 10**15, 10, 10], measures)
    assert weights == (ONE, ONE, ONE, 0, 0)
    assert clips == (ONE, ONE, ONE, ONE, 0)


def test_a_slow_peer_does_not_clip_a_fast_one():
    measures = [Measure(steps**2, (1.0,)) for steps in (30, 2)]
    for trusted in 0, 1:
        result = weighing.weigh(RULES._replace(round_tokens=30), [30, 2], measures, (), trusted)
        assert result[:2] == ((ONE, ONE // 15), (ONE, ONE))


def rate_of(claims, norm=1.0, weights=None, sealers=(0,)):
    """With a stride of 1, for payloads of norm 1. The first is the trusted one."""
    rules, peers = RULES._replace(config={"outer_stride": 1}), [f"{n:064}" for n in range(9)]
    table = {peer: records.Member("", n, n in sealers) for n, peer in enumerate(peers)}
    counted = []
    for peer, claim, weight in zip(peers, claims, weights or [ONE] * 9, strict=False):
        offer = records.Offer(peer, 0, peer, 0, peer, peer, 1, 0, 0, 0, length=claim)
        length = weighing.length(rules, offer, Measure(4**norms.UNIT, ()))
        counted.append(records.Contribution(offer.data, "", weight, ONE, length=length))
    manifest = records.Manifest("", 0, 0, "", "", 0, counted, (), (), trusted=peers[0], norm=norm)
    return weighing.rate(rules, records.Members(0, table), manifest)


@pytest.mark.parametrize("lie", [None, 0.0, 1e300])
def test_no_claim_of_length_takes_the_rate_beyond_the_honest_ones(lie):
    assert rate_of([lie, 2.0, 3.0]) in (2, 3)
    assert rate_of([lie, 2.0, 3.0, 3.0]) in (2.5, 3)
    assert rate_of([2.0, lie]) == rate_of([2.0, lie, lie], weights=[ONE, ONE, 0]) == 2
    assert rate_of([lie, 2.0], sealers=()) <= 2
    assert rate_of([2.0, lie], sealers=(0, 1)) in (1, 2 * RULES.settings.clip)
    assert rate_of([lie], norm=64.0) <= weighing.MOST_LENGTH / 64


def test_the_rate_is_the_library_s_and_a_sealer_s_short_round_does_not_lower_it():
    for length, norm in [*np.random.default_rng(0).uniform(0.1, 4, (20, 2)), (1, 1e-30), (0, 1)]:
        assert rate_of([float(length)], float(norm)) == stride.rate(1.0, length, norm)
    assert rate_of([1.0], norm=0.0) == rate_of([1.0], weights=[0]) == 0
    assert rate_of([0.5, 3.0], weights=[ONE // 8, ONE]) == 3
    assert rate_of([3.0, 3.0, 0.5, 0.5, 0.5], weights=[ONE] * 2 + [ONE // 8] * 3) == 3
    assert rate_of([0.5, 1e9], weights=[ONE // 8, ONE]) == 4


def test_a_norm_is_the_same_under_any_sharding_and_overflows_nowhere():
    _, _, tree, placed = sharded_tree()
    whole, cut = (jax.jit(lambda x: jax.tree.map(norms.squares, x))(x) for x in (tree, placed))
    assert norms.total(whole) == norms.total(cut)
    assert norm_of(norms.total(whole)) == pytest.approx(float(optax.tree.norm(tree)), 1e-4)
    for value in 0, 2.0**-120, np.nextafter(np.float32(2), 0), 3e38:
        found = norms.squares(np.full((300, 300), value, np.float32))
        assert norm_of(norms.total(found)) == pytest.approx(300 * float(value), 1e-4, abs=0)


def test_memory_grows_with_the_contributors_only_by_one_packed_part_of_each():
    format = Format((512, 512), 256, 4096, code="lloyd", bits=2)
    anchor, peaks = zero_anchor([format]), []
    parts = anchor.dumps(anchor.collect([random_payload(format, full=True)]))
    for contributors in 2, 40, 2, 40:  # The first two compile.
        tracemalloc.start()
        anchor.apply([Summand(parts.__getitem__, ONE, ONE)] * contributors, [0])
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[3] - peaks[2] < 1.1 * 40 * len(parts[1])


SHAPES_AND_SPECS = {
    "columns": ((5, 16), jax.P(None, "x")),
    "rows": ((16, 5), jax.P("x")),
    "both": ((2, 16, 8), jax.P(None, "x", "y")),
    "layers": ((2, 8, 4), jax.P("y", "x")),
    "split tiles": ((4, 4), jax.P("x")),
    "vector": ((16,), jax.P("x")),
    "scalar": ((), jax.P()),
}


def sharded_tree():
    mesh = jax.sharding.Mesh(np.reshape(jax.devices()[:4], (2, 2)), ("x", "y"))
    rng = np.random.default_rng(0)
    tree = {n: np.asarray(rng.normal(size=s), np.float32) for n, (s, _) in SHAPES_AND_SPECS.items()}
    specs = {n: spec for n, (_, spec) in SHAPES_AND_SPECS.items()}
    placed = jax.device_put(tree, jax.tree.map(lambda s: jax.NamedSharding(mesh, s), specs))
    return mesh, specs, tree, placed


def test_shards_give_the_payloads_of_whole_leaves_and_gather_no_dense_buffer():
    mesh, specs, tree, placed = sharded_tree()
    sender = sl.error_feedback(optax.chain(sl.chunked_top_k(k=1, chunk_size=16), sl.quantize(1)))
    expected, expected_state = jax.jit(sender.update)(tree, sender.init(tree))
    arguments = placed, sender.init(placed), placed, jnp.array(True)
    with jax.set_mesh(mesh):
        compiled = (
            jax.jit(programs.on_shards(Method(SGD, sender), specs).send).lower(*arguments).compile()
        )
    payloads, state = compiled(*arguments)
    assert_same(jax.tree.map(lambda x, e: np.reshape(x, e.shape), payloads, expected), expected)
    assert_same(state, expected_state)
    assert all(map(is_compressed, payloads.values()))
    gathers = [line for line in compiled.as_text().splitlines() if " all-gather(" in line]
    assert all("f32[4,4]" in line for line in gathers)
