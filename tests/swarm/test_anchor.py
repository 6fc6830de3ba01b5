"""The integer average, the outer step, snapshots and checksums."""

import math
import tracemalloc
import types
from fractions import Fraction

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from msgspec.structs import replace

import sparseloco_jax as sl
from sparseloco_jax import wire
from sparseloco_jax.compress.payload import Format, is_compressed, template
from sparseloco_jax.errors import UserError
from sparseloco_jax.swarm.peer import shards
from sparseloco_jax.swarm.protocol import records, weighing
from sparseloco_jax.swarm.protocol.settings import Settings
from sparseloco_jax.swarm.protocol.shared_state import ONE, Measure, Share
from sparseloco_jax.swarm.state import anchor as anchors
from sparseloco_jax.swarm.state import placement, strips
from sparseloco_jax.swarm.state.anchor import Anchor
from sparseloco_jax.transforms.method import Method
from tests.wire.test_message import FORMATS, assert_same, random_payload

USABLE = [f for f in FORMATS if f.indices != "seeded" and f.basis == "plain" and f.k != 5]
USABLE.append(Format((40, 9), 30, 64, code="lloyd", bits=6))
RUN = records.Terms("", Settings(), "senders", None, None, "", "", {})
SGD = optax.sgd(1.0)
ROUND_0 = types.SimpleNamespace(config={}, fragment=0)


@pytest.fixture(autouse=True)
def _many_small_parts(monkeypatch):
    monkeypatch.setattr(strips, "STRIP_ENTRIES", 100)
    monkeypatch.setattr(strips, "PART_VALUES", 100)
    monkeypatch.setattr(anchors, "SNAPSHOT_PART", 10_001)


def zero_anchor(formats, outer=SGD, over="senders"):
    params = [np.zeros(f.shape, np.float32) for f in formats]
    payloads = jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), list(map(template, formats)))
    method = Method(optax.identity(), optax.stateless(lambda *_: payloads), outer, over)
    anchor = Anchor(params, lambda _: method, {})
    anchor.start(params)
    return anchor


def apply(anchor, payloads, tokens):
    """One round, as the protocol runs it."""
    parts = list(map(anchor.dumps, payloads))
    pieces = [[anchor.measure(n, data) for n, data in enumerate(one)] for one in parts]
    measures = [Measure(sum(m.squares for m in p), sum((m.peaks for m in p), ())) for p in pieces]
    result = weighing.weigh(RUN, tokens, measures)
    shares = zip(parts, result.weights, result.clips, strict=True)
    anchor.apply([Share(p.__getitem__, w, c) for p, w, c in shares if w], result.exponents)
    return result


def test_parts_decode_on_the_host_to_what_the_library_decodes():
    anchor, payloads = zero_anchor(USABLE), list(map(random_payload, USABLE))
    parts = anchor.dumps(payloads)
    assert len(parts) > 5
    assert all(len(p) <= limit for p, limit in zip(parts, anchor.payload_limits, strict=True))
    jax.tree.map(
        np.testing.assert_array_equal,
        anchor.decode(parts.__getitem__, ROUND_0.config, 0),
        sl.decode(payloads),
    )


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
    unit = Fraction(2) ** (exponent - 24)
    for place, values in enumerate(zip(*dense, strict=True)):
        rows = list(zip(values, weights, clips, strict=True))
        total = sum(w * round(Fraction(float(v)) * c / ONE / unit) for v, w, c in rows)
        divisor = sum(w for v, w, _ in rows if v or over == "replicas") or 1
        mean = math.copysign(math.floor(abs(Fraction(total, divisor)) + Fraction(1, 2)), total)
        assert -anchor.params[0].flat[place] == mean * unit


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
    np.testing.assert_allclose(forward.params[0], params[0], rtol=1e-5, atol=1e-10)


def test_a_snapshot_holds_the_outer_state_and_does_not_change_with_later_rounds():
    outer, payloads = optax.sgd(0.6, 0.9), [list(map(random_payload, USABLE))]
    first, second = zero_anchor(USABLE, outer), zero_anchor(USABLE, outer)
    apply(first, payloads, [1])
    frozen = first.freeze()
    apply(first, payloads, [1])
    second.restore(frozen)
    assert second.hashes() != first.hashes()
    apply(second, payloads, [1])
    assert second.hashes() == first.hashes()
    assert_same(second.params, first.params)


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
    anchor = zero_anchor([Format((4,), 4, 4, "dense")])
    huge = random_payload(Format((1, 4), 4, 4, "dense"))
    huge.regions[0].values[:] = 1e30
    with pytest.raises(records.Invalid, match="above 2"):
        anchor.measure(0, wire.dumps([huge]))
    measures = [Measure(s, (1.0,)) for s in (100, 100, 100, 0, 10**22)]
    weights, clips, _ = weighing.weigh(RUN, [10, 10, 10**15, 10, 10], measures)
    assert weights == (ONE // 4, ONE // 4, ONE, 0, 0)
    assert clips == (ONE, ONE, ONE, ONE, 0)


def test_a_slow_peer_does_not_clip_a_fast_one():
    measures = [Measure(steps**2, (1.0,)) for steps in (30, 2)]
    for trusted in None, 0, 1:
        result = weighing.weigh(replace(RUN, round_tokens=30), [30, 2], measures, (), trusted)
        assert result[:2] == ((ONE, ONE // 15), (ONE, ONE))


def test_memory_does_not_grow_with_the_contributors(monkeypatch, tmp_path):
    monkeypatch.undo()
    format = Format((512, 512), 256, 4096, code="lloyd", bits=2)
    anchor = zero_anchor([format])
    (tmp_path / "part").write_bytes(anchor.dumps([random_payload(format, full=True)])[0])
    peaks = []
    for contributors in 2, 40:
        tracemalloc.start()
        anchor.apply(
            [Share(lambda _: (tmp_path / "part").read_bytes(), ONE, ONE)] * contributors, [0]
        )
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < 1.05 * peaks[0]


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
            jax.jit(shards.on_shards(Method(SGD, sender), specs).send).lower(*arguments).compile()
        )
    payloads, state = compiled(*arguments)
    assert_same(jax.tree.map(lambda x, e: np.reshape(x, e.shape), payloads, expected), expected)
    assert_same(state, expected_state)
    assert all(map(is_compressed, payloads.values()))
    gathers = [line for line in compiled.as_text().splitlines() if " all-gather(" in line]
    assert all("f32[4,4]" in line for line in gathers)


def test_the_checksum_is_the_same_on_the_host_and_under_sharding_and_sees_every_change():
    _, _, tree, placed = sharded_tree()
    assert (
        placement.checksum(tree)
        == placement.checksum(placed)
        == placement.checksum(jax.device_put(tree))
    )
    seen = {placement.checksum(tree)}
    rows = tree["rows"]
    for changed in (
        rows[::-1].copy(),
        -rows,
        np.where(rows == rows[9, 3], np.nextafter(rows, 9), rows),
    ):
        seen.add(placement.checksum(tree | {"rows": changed}))
    assert len(seen) == 4
