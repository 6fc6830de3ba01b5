"""The public class, with peers that share this process."""

import contextlib
import errno
import os
import runpy
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import sparseloco_jax as sl
from sparseloco_jax import swarm
from sparseloco_jax.errors import UserError
from sparseloco_jax.swarm.journal import Journal
from sparseloco_jax.swarm.opening import open_store
from sparseloco_jax.swarm.protocol import records
from sparseloco_jax.swarm.protocol.verdicts import Pending
from sparseloco_jax.swarm.store.bucket import Bucket
from sparseloco_jax.swarm.views import status
from sparseloco_jax.transforms import rule
from tests.swarm.processes import PATIENCE, wait_until

pytestmark = pytest.mark.xdist_group("swarm")
START = {"w": np.zeros((2, 4), np.float32)}
TOP_2 = sl.error_feedback(sl.chunked_top_k(k=2, chunk_size=8), decay=1.0)


class Peers(contextlib.ExitStack):
    def __init__(self, url, folder):
        super().__init__()
        self.url, self.folder, self.compressor = url, folder, None

    def create(self, count, rounds=None, compressor=TOP_2, params=START, chains=(), **settings):
        self.compressor, founder = compressor, self.folder / "0.pem"
        settings = swarm.Settings(**{"quorum": count, "grace": PATIENCE} | settings)
        terms = {"settings": settings, "rounds": rounds, "compressor": compressor} | dict(chains)
        swarm.create(self.url, params, key=founder, **terms)
        for n in range(count):
            public = swarm.keygen(self.folder / f"{n}.pem")
            swarm.admit(self.url, public, key=founder, name=f"p{n}", seals=True)

    def open(self, n, params=START, **options):
        places = {"key": self.folder / f"{n}.pem", "directory": self.folder / str(n)}
        options = places | {"compressor": self.compressor} | options
        return self.enter_context(swarm.Exchange(self.url, params, **options))

    def join(self, n, **options):
        exchange = self.open(n, **options)
        exchange.join()
        return exchange

    def status(self):
        return status.report(open_store(self.url))


@pytest.fixture
def peers(url, tmp_path):
    with Peers(url, tmp_path) as opened:
        yield opened


def moved(exchange, *delta):
    return {"w": exchange.anchor["w"] - np.reshape(np.float32(delta), (2, 4))}


def anchor_of(exchange):
    return np.ravel(exchange.anchor["w"]).tolist()


def test_the_example_trains_and_its_peers_agree(capsys):
    example = Path(__file__).parents[2] / "examples/swarm_exchange.py"
    runpy.run_path(str(example), run_name="__main__")
    start, alice, bob = (line.split() for line in capsys.readouterr().out.splitlines())
    assert alice[1:] == bob[1:]
    assert float(alice[2]) < float(start[2]) / 4


def test_a_late_payload_returns_to_the_buffer_and_survives_a_restart(peers):
    peers.create(2, quorum=1, grace=0.05)
    fast, slow = peers.join(0), peers.open(1)
    slow.join({"key": jax.random.key(0), "count": 0})
    fast.send(moved(fast, 1, 0, 0, 0, 0, 0, 0, 0), tokens=1)
    fast.receive(START)
    fast.close()
    wait_until(slow.hurried)
    kept = {"key": jax.random.key(5), "count": 7}
    slow.send(moved(slow, 0, 8, 4, 2, 0, 0, 0, 0), tokens=1, keep=kept)
    slow.close()

    slow = peers.open(1)
    params, back = slow.join({"key": jax.random.key(0), "count": 0})
    assert (back["key"], back["count"]) == (kept["key"], 7)
    assert (slow.round, anchor_of(slow)) == (1, [-1, 0, 0, 0, 0, 0, 0, 0])
    for expected in [-1, -8, -4, 0], [-1, -8, -4, -2], [-1, -8, -4, -2]:
        slow.send(params, tokens=1, keep=back)
        params = slow.receive(params)
        assert anchor_of(slow)[:4] == expected
    assert {"round": 0, "peer": "p1", "reason": "late"} in peers.status()["exclusions"]


def test_overlap_keeps_the_progress_made_during_the_exchange(peers):
    peers.create(2)
    first, second = peers.join(0), peers.join(1)
    first.send(sent := moved(first, 4, 2, 0, 0, 0, 0, 0, 0), tokens=300)
    assert not first.ready()
    second.send(moved(second, 8, 0, 1, 0, 0, 0, 0, 0), tokens=75)
    wait_until(first.ready)
    params = first.receive({"w": sent["w"] + 0.5})
    np.testing.assert_allclose(anchor_of(first)[:4], [-(4 * 4 + 8) / 5, -2, -1, 0], rtol=1e-6)
    np.testing.assert_array_equal(params["w"], first.anchor["w"] + 0.5)


def test_a_peer_that_meets_a_nan_sends_nothing_and_returns_to_the_anchor(peers):
    peers.create(2)
    sick, well = peers.join(0), peers.join(1)
    sick.send(broken := moved(sick, np.nan, 1, 0, 0, 0, 0, 0, 0), tokens=1)
    well.send(moved(well, 0, 0, 3, 0, 0, 0, 0, 0), tokens=1)
    assert np.ravel(sick.receive(broken)["w"]).tolist() == [0, 0, -3, 0, 0, 0, 0, 0]
    assert peers.status()["exclusions"] == [{"round": 0, "peer": "p0", "reason": "empty"}]


def test_a_diverged_peer_stops_and_can_start_again(peers):
    peers.create(1)
    exchange = peers.join(0)
    exchange.send(moved(exchange, 1e20, 0, 0, 0, 0, 0, 0, 0), tokens=1)
    with pytest.raises(UserError, match="has diverged"):
        exchange.receive(START)
    exchange.close()
    assert (peers.join(0).round, exchange.slots) == (0, 32)


def test_scoring_leaves_out_flipped_signs(peers):
    peers.create(3, score=True)
    with pytest.raises(UserError, match="Pass `loss`"):
        peers.open(0)
    exchanges = [peers.join(n, loss=lambda p: jnp.sum((p["w"] + 1) ** 2)) for n in range(3)]
    for exchange, sign in zip(exchanges, (1, -1, 1), strict=True):
        exchange.send(moved(exchange, sign, 0, 0, 0, 0, 0, 0, 0), tokens=1)
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(lambda exchange: exchange.receive(START), exchanges))
    assert [anchor_of(exchange)[0] for exchange in exchanges] == [-1] * 3
    [left_out] = peers.status()["exclusions"]
    assert (left_out["peer"], left_out["reason"][:9]) == ("p1", "low score")


@pytest.mark.parametrize("compressor", [None, optax.identity()], ids=["sparse", "dense"])
def test_a_sharded_bfloat16_peer_agrees_with_one_on_a_single_device(peers, compressor):
    plain = {"w": np.ones((64, 256), np.float32)}
    sharding = jax.NamedSharding(jax.make_mesh((4,), ("fsdp",)), jax.P(None, "fsdp"))
    sharded = jax.device_put(jax.tree.map(jnp.bfloat16, plain), sharding)
    peers.create(2, compressor=compressor, params=plain, chains={"stride": 0})
    exchanges = peers.open(0, plain), peers.open(1, sharded)
    params = [exchange.join()[0] for exchange in exchanges]
    for _ in range(2):
        for exchange, own in zip(exchanges, params, strict=True):
            exchange.send({"w": own["w"] / 2}, tokens=1)
        params = [e.receive({"w": p["w"] / 2}) for e, p in zip(exchanges, params, strict=True)]
    assert (params[1]["w"].dtype, params[1]["w"].sharding) == (jnp.bfloat16, sharding)
    assert anchor_of(exchanges[0]) == anchor_of(exchanges[1])
    assert min(anchor_of(exchanges[0])) < 0.5


@pytest.mark.slow
def test_32_peers_share_20_places_fairly_with_requests_linear_in_the_cap(peers, monkeypatch):
    peers.create(32, quorum=20, cap=20)
    exchanges = [peers.open(n) for n in range(32)]
    for exchange in exchanges:
        exchange._compiled = exchanges[0]._compiled
        exchange.join()
    downloads, get = [], Bucket.get
    monkeypatch.setattr(Bucket, "get", lambda *args: downloads.append(args[:2]) or get(*args))
    for round in range(2):
        for n, exchange in enumerate(exchanges):
            exchange.send(moved(exchange, n + 1, 1, 0, 0, 0, 0, 0, 0), tokens=1)
        for exchange in exchanges:
            exchange.receive(START)
        assert {(e.round, e.checksum) for e in exchanges} == {(round + 1, exchanges[0].checksum)}
    for bucket in {bucket for bucket, _ in downloads}:
        assert sum(b is bucket and "payloads" in key for b, key in downloads) <= 2 * 20
    report = peers.status()
    assert sorted(peer["used"] for peer in report["peers"]) == [1] * 24 + [2] * 8
    assert [e["reason"][:12] for e in report["exclusions"]] == ["over the cap"] * 24


def test_mistakes_are_named(peers):
    peers.create(2, rounds=1, quorum=1, grace=0.05)
    exchange = peers.open(0)
    with pytest.raises(RuntimeError, match="Call join first"):
        exchange.send(START, 1)
    exchange.join(np.zeros(3))
    with pytest.raises(RuntimeError, match="Call send before receive"):
        exchange.receive(START)
    with pytest.raises(UserError, match="Another peer is using"):
        peers.open(1, directory=peers.folder / "0")
    with pytest.raises(RuntimeError, match="shaped like"):
        exchange.send(START, 1, keep=np.zeros(4))
    exchange.send(START, 1, keep=np.zeros(3))
    with pytest.raises(RuntimeError, match="Call receive before"):
        exchange.send(START, 1)
    exchange.receive(START)
    with pytest.raises(RuntimeError, match="has finished"):
        exchange.send(START, 1)
    exchange.close()

    with pytest.raises(UserError, match="another swarm or another key"):
        peers.open(1, directory=peers.folder / "0")
    with pytest.raises(UserError, match="was founded by"):
        peers.open(1, founder="ab" * 32)
    with pytest.raises(UserError, match="not the swarm's"), peers.open(1, outer=optax.sgd(2)) as e:
        e.join()
    with pytest.raises(UserError, match="another optimizer"), peers.open(0) as exchange:
        exchange.join(np.zeros(4))
    journal = peers.folder / "0" / "journal.npz"
    journal.write_bytes(journal.read_bytes()[:-30])
    with pytest.raises(UserError, match="is damaged"):
        peers.open(0).join(np.zeros(3))


def test_a_journal_reuses_an_old_file_but_no_backup_and_survives_half_a_commit(tmp_path):
    journal, path = Journal(tmp_path, "a" * 64, "b" * 64), tmp_path / "journal.npz"

    def prepare(round):
        private = [np.full(5, round, np.float32)]
        journal.prepare(Pending(round, 1), [b"part" * (1000 >> round)], private)

    def saved():
        pending, _, [array], _ = journal.read([np.zeros(5, np.float32)])
        return pending.round, array[0]

    files = []
    for round in range(5):
        prepare(round)
        journal.commit()
        assert saved() == (round, round)
        files.append(path.stat().st_ino)
        if round == 2:
            (backup := tmp_path / "backup").hardlink_to(path)
            kept = backup.read_bytes()
    assert (files[2:4], backup.read_bytes()) == (files[:2], kept)

    prepare(5)
    path.replace(path.with_suffix(".spare"))
    journal.recover(lambda own: [own])
    assert saved() == (5, 5)
    journal.close()
    assert list(tmp_path.glob("journal.*")) == [path]


def test_a_damaged_journal_or_owner_and_a_full_disk_are_named(tmp_path, monkeypatch):
    pending, private = Pending(3, 1), [np.arange(5, dtype=np.float32)]
    (tmp_path / "downloads").mkdir()
    (tmp_path / "downloads/film.mp4").touch()
    journal = Journal(tmp_path, "a" * 64, "b" * 64)
    journal.spool[records.part_key(3, "b" * 64, "c" * 64)] = b"part"
    journal.spool.clear()
    assert [path.name for path in (tmp_path / "downloads").iterdir()] == ["film.mp4"]
    journal.prepare(pending, [b"part"], private)
    journal.commit()
    whole = (path := tmp_path / "journal.npz").read_bytes()

    def full(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", full)
        with pytest.raises(UserError, match=f"{path}: No space left"):
            journal.prepare(pending._replace(round=4), [], private)
    assert (path.read_bytes(), list(tmp_path.glob("*.partial"))) == (whole, [])

    def read():
        try:
            found, parts, arrays, _ = journal.read(private)
        except UserError as error:
            return f"{path} is damaged (" in str(error)
        return (found, parts) == (pending, [b"part"]) and arrays[0].tobytes() == private[
            0
        ].tobytes()

    for place in range(0, len(whole), 3):
        flipped = whole[:place] + bytes([whole[place] ^ 1 << place % 8]) + whole[place + 1 :]
        for data in flipped, whole[:place]:
            path.write_bytes(data)
            assert read(), place
    journal.close()
    for data in b"", b'{"run": "a', b"[" * 10**5, b"\xff":
        (tmp_path / "peer.json").write_bytes(data)
        with pytest.raises(UserError, match=f"{tmp_path}/peer.json is damaged"):
            Journal(tmp_path, "a" * 64, "b" * 64)


def test_an_amendment_that_no_chain_would_read_is_refused(peers):
    peers.create(1)
    with pytest.raises(UserError, match="k would have no effect"):
        swarm.amend(peers.url, key=peers.folder / "0.pem", k=4)
    assert swarm.amend(peers.url, key=peers.folder / "0.pem", outer_learning_rate=0.5) == 1


def test_a_new_swarm_has_a_stride_unless_it_is_given_a_step_and_refuses_an_idle_keep(tmp_path):
    def config_of(name, **given):
        swarm.create(tmp_path / name, START, **given)
        return open_store(tmp_path / name).log.terms.config

    new = config_of("new", rounds=12, fragments=2)
    assert (new["outer_stride"], new["outer_warmup_rounds"]) == (
        rule.STRIDE,
        rule.warmup_rounds(15, 6),
    )
    assert config_of("off", stride=0) == {"outer_stride": 0}
    assert config_of("chain", outer=optax.sgd(0.5)) == config_of("own", compressor=TOP_2) == {}
    assert config_of("rate", config={"outer_learning_rate": 2}) == {"outer_learning_rate": 2}
    with pytest.raises(UserError, match="rate of 2 would multiply the stride"):
        swarm.amend(tmp_path / "rate", stride=1.0)
    config_of("dense", compressor=optax.identity(), keep=0)
    swarm.amend(tmp_path / "dense", rounds=5)
    with pytest.raises(UserError, match="keep needs top-k"):
        swarm.amend(tmp_path / "dense", keep=8)
    with pytest.raises(UserError, match="keep needs an error buffer"):
        config_of("lossy", compressor=sl.chunked_top_k(), keep=8)
    for wrong in {"stride": -1}, {"stride": "2"}, {"keep": 0.5}, {"keep": -1}:
        with pytest.raises((TypeError, ValueError), match=f"{next(iter(wrong))} must be"):
            swarm.amend(tmp_path / "new", **wrong)
