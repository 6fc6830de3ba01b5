"""Default swarms of a founder and strangers, through the public class, sharded or not."""

import contextlib

import jax
import numpy as np
import pytest

import sparseloco_jax as sl
from sparseloco_jax import swarm
from sparseloco_jax.swarm.opening import open_store
from sparseloco_jax.swarm.views import status

pytestmark = pytest.mark.xdist_group("swarm")
ANCHORS = pytest.mark.parametrize("sharded", [False, pytest.param(True, marks=pytest.mark.slow)])
START = {"w": np.zeros((64, 64), np.float32)}
EXACT = sl.error_feedback(sl.chunked_top_k(512), decay=1.0)


@pytest.fixture
def pair(tmp_path):
    """Gives a function that founds a swarm of two, and one that opens peer 0 or 1."""

    def found(**terms):
        swarm.create(tmp_path / "store", START, key=tmp_path / "0.pem", compressor=EXACT, **terms)
        swarm.admit(tmp_path / "store", swarm.keygen(tmp_path / "1.pem"), key=tmp_path / "0.pem")

    def join(n, **options):
        places = {"key": tmp_path / f"{n}.pem", "directory": tmp_path / str(n)}
        peer = swarm.Exchange(tmp_path / "store", START, compressor=EXACT, **places, **options)
        stack.enter_context(peer).join()
        return peer

    with contextlib.ExitStack() as stack:
        yield found, join


def send(peer, delta, tokens=1):
    peer.send(params := {"w": peer.anchor["w"] - np.float32(delta)}, tokens)
    return params


def play(peers, deltas):
    sent = list(map(send, peers, deltas))
    for peer, params in zip(peers, sent, strict=True):
        peer.receive(params)


def in_rows(first, seed):
    delta = np.zeros((64, 64), np.float32)
    delta[first : first + 8] = np.random.default_rng(seed).normal(size=(8, 64))
    return delta


def reasons(tmp_path):
    return [e["reason"] for e in status.report(open_store(tmp_path / "store"))["exclusions"]]


@ANCHORS
def test_what_is_clipped_is_sent_later_even_across_a_restart(pair, sharded):
    found, join = pair
    found(sharded=sharded)
    founder, other, small, large = join(0), join(1), in_rows(0, 0), 7 * in_rows(8, 1)
    sent, _ = send(founder, small), send(other, large)
    founder.receive(sent)
    norm = np.linalg.norm
    assert norm(founder.anchor["w"][8:]) == pytest.approx(2 * norm(small), rel=1e-3)
    other.close()
    other = join(1)
    for _ in range(4):
        play([founder, other], [small, 0])
    np.testing.assert_allclose(-founder.anchor["w"], 5 * small + large, atol=1e-3)


def test_with_keep_what_is_dropped_or_clipped_is_refunded_once_across_restarts(pair, tmp_path):
    found, join = pair
    found(keep=512, stride=2.0, config={"outer_warmup_rounds": 0})
    founder, other, own = join(0), join(1), np.sign(in_rows(0, 0))
    large = np.sign(in_rows(8, 1)) * np.repeat([8, 1 / 8], 32)
    sent, _ = send(founder, own), send(other, large)
    founder.receive(sent)
    # The average has the large entries, clipped, and as many of the founder's.
    step, norm = -np.asarray(founder.anchor["w"]), np.linalg.norm
    assert [np.count_nonzero(x) for x in (step[:8], step[8:, :32], step)] == [256, 256, 512]
    assert norm(step) == pytest.approx(2 * norm(own), rel=5e-3)
    np.testing.assert_array_equal(founder.state.error["w"], np.where(step, 0, own))
    left = np.where(step, 1 - 2 * norm(own) / norm(large), 1) * large
    for _ in range(2):
        other.close()
        other = join(1)
        np.testing.assert_allclose(other.state.error["w"], left, rtol=2e-3)
    [average] = (tmp_path / "store/parts/0").glob("average.*")
    assert other.metrics()["bytes_received"] == average.stat().st_size

    swarm.amend(tmp_path / "store", key=tmp_path / "0.pem", keep=0, outer_learning_rate=1.0)
    play([founder, other], [own, own * 0])
    before, rest = founder.anchor["w"], founder.state.error["w"] + other.state.error["w"]
    assert (founder.config["outer_keep"], founder.config["outer_stride"]) == (0, 0)
    play([founder, other], [0, 0])
    rest -= founder.state.error["w"] + other.state.error["w"]
    np.testing.assert_allclose(before - founder.anchor["w"], rest, atol=1e-4)
    assert founder.checksum == other.checksum


@ANCHORS
def test_a_tiny_update_at_the_same_indices_with_a_false_claim_does_no_harm(pair, sharded, tmp_path):
    found, join = pair
    found(sharded=sharded)
    founder, other = join(0), join(1)
    sent = send(founder, delta := in_rows(0, 0)), send(other, in_rows(0, 1) / 1000, tokens=10**12)
    founder.receive(sent[0])
    np.testing.assert_allclose(-founder.anchor["w"], delta, rtol=3e-3, atol=1e-4)
    assert reasons(tmp_path) == []


@ANCHORS
def test_by_default_a_copy_is_named_and_a_harmful_payload_left_out(pair, sharded, tmp_path):
    found, join = pair
    found(sharded=sharded)
    goal = in_rows(0, 0)
    founder, other = join(0, loss=lambda p: jax.numpy.sum((p["w"] + 9 * goal) ** 2)), join(1)
    play([founder, other], [goal, in_rows(0, 1) - goal])
    np.testing.assert_allclose(-founder.anchor["w"], goal, atol=1e-4)
    other.close()
    (tmp_path / "1/journal.npz").unlink()
    play([founder, join(1)], [in_rows(8, 2), -1.5 * goal])
    assert [reason.partition(":")[0] for reason in reasons(tmp_path)] == ["copy", "low score"]


def test_parts_are_handed_out_once_each_through_overlap_restarts_and_a_rollback(pair, tmp_path):
    found, join = pair
    found(settings=swarm.Settings(milestone_every=4), rounds=20)
    peers, parts = [join(0), join(1)], []
    for round in range(6):
        if round == 2:
            peers[1].close()
            peers[1] = join(1)
        parts.append([peer.part for peer in peers])
        sent = [send(peer, in_rows(8 * n, round)) for n, peer in enumerate(peers)]
        ahead = [peer.part for peer in peers]
        for peer, params in zip(peers, sent, strict=True):
            peer.receive(params)
        assert [peer.part for peer in peers] == ahead
    assert sorted(np.ravel(parts)) == list(range(12))
    assert [(peer.slot, peer.slots) for peer in peers] == [(0, 32), (1, 32)]
    swarm.rollback(tmp_path / "store", 4, key=tmp_path / "0.pem")
    play(peers, [0, 0])
    assert [peer.part for peer in peers] == parts[4]
