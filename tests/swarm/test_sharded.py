"""Peers of a sharded swarm, through the public class and the commands."""

import json

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import AxisType

import sparseloco_jax as sl
from scripts.benchmarking import seaweed
from sparseloco_jax import cli, models, swarm
from sparseloco_jax.swarm.anchor import cells
from sparseloco_jax.swarm.opening import open_store
from sparseloco_jax.swarm.trainer import runs
from sparseloco_jax.training.storage.checkpoints import load_anchor
from sparseloco_jax.transforms.fragments import Fragments
from tests.swarm import processes
from tests.swarm.test_anchor import noise
from tests.swarm.test_exchange import Peers
from tests.training import tiny

pytestmark = pytest.mark.xdist_group("sharded")
slow = pytest.mark.slow
SHAPES = {"w": (512, 128), "bias": (128,)}
START = noise(0, SHAPES)
SENDER = sl.error_feedback(optax.chain(sl.chunked_top_k(64), sl.quantize()), decay=1.0)


@pytest.fixture
def peers(url, tmp_path):
    with Peers(url, tmp_path) as opened:
        yield opened


def create(peers, count, chains=(), **settings):
    peers.create(count, None, SENDER, START, {"sharded": True} | dict(chains), **settings)


def on_mesh(tree, devices, kind):
    mesh = jax.make_mesh((devices,), ("x",), (kind,), devices=jax.devices()[-devices:])
    specs = {"w": jax.P(None, "x") if devices == 2 else jax.P("x"), "bias": jax.P()}
    return jax.device_put(tree, {n: jax.NamedSharding(mesh, spec) for n, spec in specs.items()})


def moved(params, seed):
    def one(p, step):
        return jax.device_put((np.float32(p) - step).astype(p.dtype), p.sharding)

    return jax.tree.map(one, params, noise(seed, SHAPES))


def assert_equal(first, second, atol=0):
    close = lambda x, y: np.testing.assert_allclose(np.float32(x), np.float32(y), 0, atol)  # noqa: E731
    jax.tree.map(close, first, second)


@slow
@pytest.mark.parametrize("fragments", [1, 2])
def test_peers_of_any_sharding_and_dtype_agree_with_each_other_and_with_an_unsharded_swarm(
    peers, tmp_path, fragments
):
    likes = START, on_mesh(START, 2, AxisType.Auto), on_mesh(START, 4, AxisType.Explicit)
    likes = jax.tree.map(jnp.bfloat16, likes[0]), *likes[1:]
    outer, anchors = optax.sgd(0.7, 0.9), []
    for own, sharded in (peers, True), (Peers(str(tmp_path / "n"), tmp_path / "numpy"), False):
        with own:
            terms = {"fragments": fragments, "outer": outer, "sharded": sharded}
            create(own, 3, terms | ({"stride": 1.5, "keep": 96} if fragments == 2 else {}))
            all = [own.open(n, x, outer=outer, step_ahead=0.5) for n, x in enumerate(likes)]
            params = [peer.join()[0] for peer in all]
            for round in range(2):
                params = [moved(p, 3 * round + n + 1) for n, p in enumerate(params)]
                for peer, p in zip(all, params, strict=True):
                    peer.send(p, 10)
                params = [peer.receive(p) for peer, p in zip(all, params, strict=True)]
                assert len({peer.checksum for peer in all}) == 1
                if round == fragments - 1:
                    anchors.append(jax.device_get(all[0].anchor))
            assert params[2]["w"].sharding.is_equivalent_to(likes[2]["w"].sharding, 2)
            assert_equal(all[1].anchor, all[2].anchor)
    assert np.abs(anchors[0]["w"] - START["w"]).max() > 1
    assert_equal(*anchors, atol=1e-4)


@pytest.mark.parametrize("fragments", [1, pytest.param(2, marks=slow)])
def test_a_late_payload_is_refunded_also_after_a_restart(peers, fragments):
    create(peers, 2, {"fragments": fragments}, quorum=1, grace=0.01)
    quick, late = peers.open(0, START), peers.open(1, START)
    start, _ = late.join(np.int32(0))
    quick.send(params := moved(quick.join()[0], 1), 1)
    quick.receive(params)
    late.send(sent := moved(start, 2), 1, keep=np.int32(7))
    expected = late.receive(sent)
    late.close()
    late = peers.open(1, START)
    params, kept = late.join(np.int32(0))
    assert (kept, late.checksum) == (7, quick.checksum)
    assert_equal(params, expected)
    offered = Fragments(START, fragments)[0].take
    assert_equal(offered(late.state.error), offered(noise(2, SHAPES)), 1e-5)


def test_an_anchor_that_was_read_outlasts_later_rounds(peers):
    create(peers, 1)
    peer = peers.open(0, START)
    params, _ = peer.join()
    first = peer.anchor
    peer.send(params := moved(params, 1), 1)
    assert_equal(peer.anchor, START)
    assert_equal(peer.receive(params), peer.anchor)
    assert_equal(first, START)
    assert np.abs(peer.anchor["w"] - START["w"]).max() > 1


def test_a_peer_that_saves_rarely_restarts_with_no_buffer_and_sends_nothing_twice(peers):
    create(peers, 1)
    peer = peers.open(0, START, save_every=3)
    params, _ = peer.join(np.int32(0))
    for round in range(2):
        peer.send(params := moved(params, round + 1), 1, keep=np.int32(round + 1))
        params = peer.receive(params)
    peer.close()
    peer = peers.open(0, START, save_every=3)
    restarted, kept = peer.join(np.int32(0))
    assert (peer.round, kept) == (2, 1)
    peer.send(restarted, 1, keep=kept)
    assert_equal(peer.receive(restarted), params)
    assert not (peers.folder / "0" / "sent.npz").exists()


def test_the_anchor_can_be_read_after_a_round_that_was_given_up(peers):
    create(peers, 2)
    peer = peers.open(0, START)
    params, _ = peer.join()
    peer.send(moved(params, 1), 1)
    peer.close()
    assert_equal(peer.anchor, START)


@slow
def test_scoring_leaves_out_a_payload_that_raises_the_loss(peers):
    create(peers, 3, score=True)
    target = moved(jax.device_put(START), 1)
    loss = lambda params: float(optax.tree.norm(optax.tree.sub(params, target)))  # noqa: E731
    all = [peers.open(n, START, loss=loss) for n in range(3)]
    starts = [peer.join()[0] for peer in all]
    for peer, start, sign in zip(all, starts, (1, 1, -1), strict=True):
        own = noise(peer.slot + 5, SHAPES)
        peer.send(
            jax.tree.map(lambda s, t, n, sign=sign: s + sign * (t - s) + n / 2, start, target, own),
            1,
        )
    while not min(peer.ready() for peer in all):
        pass
    assert [e["peer"] for e in peers.status()["exclusions"]] == ["p2"]


def test_a_large_model_is_sharded_unless_its_outer_optimizer_cannot_be(peers, monkeypatch, caplog):
    monkeypatch.setattr(cells, "SHARDED_FROM", 2**16)
    for name, outer, count in (
        ("adam", optax.adam(1.0), 8),
        ("clip", optax.clip_by_global_norm(1.0), 1),
    ):
        swarm.create(peers.folder / name, START, outer=outer)
        assert open_store(peers.folder / name).log.terms.cells == count
    assert "devices will hold the whole anchor" in caplog.text


@slow
def test_hosts_hold_their_cells_of_the_anchor_once(tmp_path):
    [port] = seaweed.free_ports(1)
    with processes.Swarm("", tmp_path) as run:
        hosts = [run.run(processes.lend_cells, port, host) for host in range(2)]
        assert list(map(processes.ended, hosts)) == [0, 0]


@slow
def test_hosts_share_the_work_and_survive_a_kill(url, tmp_path):
    with processes.Swarm(url, tmp_path) as run:
        run.create("ab", 4, quorum=2, sharded=True, keep=192)
        single = run.start("b")
        [port] = seaweed.free_ports(1)
        kill = {("after create", "rounds/1/payloads"): "SIGKILL"}
        hosts = [run.start("a", kill, hosts=(port, 0)), run.start("a1", key="a", hosts=(port, 1))]
        assert processes.ended(hosts[0]) == -9
        hosts[1].kill()
        [port] = seaweed.free_ports(1)
        hosts = [run.start(name, key="a", hosts=(port, n)) for n, name in enumerate(["a", "a1"])]
        killed = run.checksums(single, *hosts)
    with processes.Swarm(str(tmp_path / "unbroken"), tmp_path / "whole") as run:
        run.create("ab", 4, quorum=2, sharded=True, keep=192)
        assert run.checksums(run.start("a"), run.start("b")) == killed
    parts = [{p.name for p in (tmp_path / n).rglob("parts-*")} for n in ("a", "a1")]
    assert len(parts[0]) == len(parts[1]) > 0
    assert not parts[0] & parts[1]


@slow
@pytest.mark.parametrize("flags", [["--fragments", "1"], ["--fragments", "2"]])
def test_the_trainer_and_the_readers_reach_one_model(tmp_path, monkeypatch, capsys, flags):
    monkeypatch.setattr(cells, "SMALL", 2**8)
    store, key = str(tmp_path / "store"), ["--key", str(tmp_path / "key.pem")]
    run = ["--steps", "12", "--data.batch-size", "8", "--data.path", tiny.TEXT, *flags]
    alone = ["--quorum", "1", "--slots", "1", "--sharded", "True", "--snapshot-every", "2"]
    cli.main(["swarm", "init", store, tiny.SETTINGS, *run, *alone, *key])
    out = ["--out", str(tmp_path / "peer"), "--log.sample-tokens", "0"]
    own = ["--mesh.offload", "--mesh.data", "2"] if flags[-1] == "1" else []
    cli.main(["swarm", "join", store, *out, *key, "--overlap", *own])
    params = runs.load_anchor(store).params
    assert_equal(params, load_anchor(tmp_path / "peer")[1])
    largest = max(jax.tree.leaves(params), key=jnp.size)
    assert largest.addressable_shards[0].data.size == largest.size // jax.device_count()
    cli.main(["export", store, "--out", str(exported := tmp_path / "new" / "model")])
    assert_equal(models.load_pretrained(exported, models.pretrained_config(exported)), params)
    said = []
    for source in store, str(tmp_path / "peer"):
        capsys.readouterr()
        cli.main(["eval", source, "--json", "--sequences", "11"])
        cli.main(["generate", source, "--temperature", "0", "--max-new-tokens", "4"])
        said.append(capsys.readouterr().out.split("\n", 1))
    losses = [json.loads(result)["loss"] for result, _ in said]
    assert losses[0] == pytest.approx(losses[1], rel=1e-4)
    assert said[0][1] == said[1][1]
    cli.main(["swarm", "verify", store])
    capsys.readouterr()
    cli.main(["swarm", "status", store, "--json"])
    assert json.loads(capsys.readouterr().out)["val_loss"] < 5.3
