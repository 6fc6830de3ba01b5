"""`sparseloco swarm`, with the real trainer."""

import contextlib
import dataclasses
import json
import os
import re
import shlex
import signal
import subprocess
import threading
import types
from pathlib import Path

import jax
import numpy as np
import pytest
import tyro

from scripts.benchmarking import seaweed
from sparseloco_jax import cli, data
from sparseloco_jax.data import load_tokenizer
from sparseloco_jax.data.sequences import Stream
from sparseloco_jax.swarm.opening import open_store
from sparseloco_jax.swarm.store.bucket import Bucket
from sparseloco_jax.swarm.trainer import runs
from sparseloco_jax.training.batches import Batches
from sparseloco_jax.training.config import Config
from sparseloco_jax.training.storage import checkpoints, folder
from tests.swarm.processes import Swarm, ended, wait_until
from tests.training.tiny import SETTINGS, TEXT, rounds_saved

pytestmark = pytest.mark.xdist_group("swarm")
TINY = SETTINGS, "--data.path", TEXT, "--steps", 11, "--compress.bits", 1


def command(*arguments):
    cli.main(["swarm", *map(str, arguments)])


def peer(out, arguments, fatal=None):
    """`join`, which also notes the data that it reads, and dies after a write to `fatal`."""
    with out.with_suffix(".txt").open("a") as log:
        os.dup2(log.fileno(), 1)
        os.dup2(log.fileno(), 2)
    create, read = Bucket.create, Batches.read

    def dying(bucket, key, data):
        created = create(bucket, key, data)
        if fatal and fatal in key:
            os.kill(os.getpid(), signal.SIGKILL)
        return created

    def noting(batches, start, steps):
        batch = read(batches, start, steps)
        if start:
            rows = np.concatenate([s.data for s in batch.tokens.addressable_shards], axis=3)
            os.write(2, f"read {start} {rows.reshape(-1, 17).tolist()}\n".encode())
        return batch

    Bucket.create, Batches.read = dying, noting
    command("join", *arguments, "--out", out)


@pytest.fixture
def swarm(url, tmp_path):
    with Swarm(url, tmp_path) as running:

        def join(name, *flags, out=None, fatal=None):
            arguments = url, "--key", tmp_path / f"{name}.pem", "--checkpoint.every", 2, *flags
            return running.run(peer, tmp_path / (out or name), arguments, fatal)

        running.join = join
        running.output = lambda name: "".join(p.read_text() for p in tmp_path.glob(f"{name}.txt"))
        yield running


def checksums(out):
    return {record["round"]: record["checksum"] for record in folder.read_metrics(out)}


@pytest.mark.slow
def test_four_commands_bring_unlike_peers_to_one_model(swarm, tmp_path, capsys):
    rules = "--grace", 300, "--slots", 2, "--snapshot-every", 3, "--model.layers", 2
    command("init", swarm.url, *TINY, *rules, "--key", tmp_path / "a.pem")
    [port] = seaweed.free_ports(1)
    cluster = "--cluster.coordinator", f"127.0.0.1:{port}", "--cluster.processes", 2
    two_hosts = [swarm.join("a", *cluster, "--cluster.process-id", n, "--overlap") for n in (0, 1)]
    slow = swarm.join("b", "--max-steps", 1)
    wait_until(lambda: "swarm admit" in swarm.output("b") or not slow.is_alive())
    [asked] = re.findall("sparseloco swarm (admit .*)", swarm.output("b"))
    command(*asked.split(), "--name", "bob", "--key", tmp_path / "a.pem")
    assert list(map(ended, [slow, *two_hosts])) == [0] * 3, swarm.output("?")

    assert checksums(tmp_path / "a") == checksums(tmp_path / "b")
    first, *_, last = folder.read_metrics(tmp_path / "a")
    assert (last["step"], last["tokens"], last["contributors"]) == (11, (11 + 4) * 4 * 16, 2)
    assert last["val_loss"] < first["train_loss"] - 0.5
    seen = [re.findall(r"read (\d+) (\[\[.*?]])", swarm.output(name)) for name in "ab"]
    assert [int(start) for start, _ in seen[1]] == [12, 24, 36]
    a, b = ([tuple(row) for _, rows in one for row in json.loads(rows)] for one in seen)
    assert len(a) == 40
    assert not {row for row in set(a) & set(b) if len(set(row)) > 3}

    private = (tmp_path / "b.pem").read_bytes().splitlines()[1]
    written = [tmp_path / "b.txt", *filter(Path.is_file, (tmp_path / "b").rglob("*"))]
    assert not any(private in path.read_bytes() for path in written)

    _, from_store, round, *_ = runs.load_anchor(swarm.url)
    assert round == 4
    jax.tree.map(
        np.testing.assert_array_equal, from_store, checkpoints.load_anchor(tmp_path / "b")[1]
    )
    capsys.readouterr()
    command("status", swarm.url, "--json")
    report = json.loads(capsys.readouterr().out)
    assert [(p["name"], p["state"], p["used"], p["last"]["weight"]) for p in report["peers"]] == [
        ("founder", "done", 4, 1),
        ("bob", "done", 4, 0.5),
    ]
    assert report["peers"][0]["last"]["bytes"] == last["bytes_sent"]


@pytest.mark.slow
def test_a_killed_and_a_stopped_trainer_end_on_the_bits_of_the_demo(swarm, tmp_path, capfd):
    command("demo", *TINY, "--peers", 2, "--out", tmp_path / "demo")
    assert re.search(
        r"finished, round 4 of 4.*peer-1 +done .* ago +4/4", capfd.readouterr().out, re.S
    )
    assert folder.is_swarm(str(tmp_path / "demo/store"))
    assert not folder.is_swarm(str(tmp_path / "demo/peer-0"))

    command("init", swarm.url, *TINY, "--grace", 300, "--slots", 2, "--key", tmp_path / "a.pem")
    command("keygen", "--key", tmp_path / "b.pem")
    public = capfd.readouterr().out.split()[-1]
    command("admit", swarm.url, public, "--seals", True, "--key", tmp_path / "a.pem")
    stopped = swarm.join("b")
    assert ended(swarm.join("a", fatal="rounds/1/payloads")) == -signal.SIGKILL
    wait_until(lambda: Bucket(swarm.url).keys("rounds/2/payloads"))
    command("status", swarm.url)
    assert "1 of the 2 payloads that it needs have arrived" in capfd.readouterr().out
    stopped.terminate()
    assert ended(stopped) == 128 + signal.SIGTERM, swarm.output("b")
    assert list(map(ended, [swarm.join("a"), swarm.join("b")])) == [0, 0], swarm.output("?")
    assert checksums(tmp_path / "a")[4] == checksums(tmp_path / "demo/peer-0")[4]


def peer_whose_data_stalls(arguments):
    """`join`, which is told to stop while it waits for rows that never come."""
    open_corpus = data.open_corpus

    def stalling(*_):
        os.kill(os.getpid(), signal.SIGTERM)
        threading.Event().wait()

    data.open_corpus = lambda *a, **k: dataclasses.replace(open_corpus(*a, **k), remote=True)
    Stream.row = stalling
    command("join", *arguments)


@pytest.mark.slow
def test_a_peer_that_waits_for_its_data_can_be_stopped(swarm, tmp_path):
    key = "--key", tmp_path / "a.pem"
    command("init", swarm.url, *TINY, "--slots", 2, *key)
    stalled = swarm.run(peer_whose_data_stalls, (swarm.url, *key, "--out", tmp_path / "a"))
    assert ended(stalled) == 128 + signal.SIGTERM
    assert not Bucket(swarm.url).keys("rounds/0/payloads")


def test_mistakes_exit_with_2_name_the_cause_and_change_nothing(tmp_path, capsys):
    store, other, key = tmp_path / "store", tmp_path / "other", ("--key", tmp_path / "a.pem")
    command("init", store, *TINY, "--slots", 2, *key)
    command("admit", store, "ab" * 32, "--name", "bob", *key)
    command("keygen")
    (tmp_path / "text.txt").write_text("Other text. " * 999)
    (tmp_path / "solo").mkdir()
    (tmp_path / "solo/metrics.jsonl").touch()
    before = {path: path.read_bytes() for path in store.rglob("*") if path.is_file()}
    join = "join", store, "--out", tmp_path / "out", *key
    for arguments, cause in [
        (("fly",), "Unknown command"),
        (("join",), "Name the store first"),
        (("init", store, *TINY, "--slots", 2), "holds a swarm already"),
        (("init", other, *TINY, "--quorum", 3, "--cap", 2), "could never be met"),
        (("init", other, *TINY, "--grace", "nan"), "grace must be a finite number"),
        (("init", other, *TINY, "--method", "ddp"), "too often for a swarm"),
        (("init", other, *TINY, "--compress.selection", "random_k"), "cannot use random-k"),
        (("status", tmp_path), "holds no swarm"),
        (("admit", store, "cd" * 32), "Only the founder"),
        (("admit", store, "cd" * 32, *key), "All 2 slots"),
        (("admit", store, "cd" * 31, *key), "64 hexadecimal digits"),
        (("admit", store, "cd" * 32, "--name", "bob", *key), "called bob already"),
        (("admit", store, "ab" * 32, "--name", "\x1b[2J", *key), "A name is"),
        (("admit", store, "ab" * 32, "--key", TEXT), "not an unencrypted Ed25519"),
        (("revoke", store, "eve", *key), "Admitted: bob, founder"),
        ((*join, "--founder", "cd" * 32), "was founded by"),
        ((*join, "--model.layers", 2), "model.layers is 1 there and 2 here"),
        ((*join, "--replicas", 2), "one replica"),
        ((*join, "--max-steps", 0), "at least 1"),
        ((*join, "--data.path", tmp_path / "text.txt"), "not the founder's"),
        ((*join, "--out", tmp_path / "solo"), "not a swarm's"),
        (("demo", *TINY, "--out", tmp_path / "solo"), "holds other files"),
        (("demo", *TINY, "--out", other, "--replicas", 2), "Leave out --replicas"),
        (("init", other, *TINY, "--mesh.offload"), "Leave out --mesh.offload"),
    ]:
        with pytest.raises(SystemExit) as exit:
            command(*arguments)
        assert exit.value.code == 2
        assert cause in capsys.readouterr().err, arguments
    assert before == {path: path.read_bytes() for path in store.rglob("*") if path.is_file()}
    assert not other.exists()
    assert not (tmp_path / "out").exists()

    command("revoke", store, "bob", *key)
    command("admit", store, "cd" * 32, *key)
    capsys.readouterr()
    command("status", store)
    assert re.search("bob +revoked.*cdcdcdcdcdcd +away", capsys.readouterr().out, re.S)


def test_flags_that_are_each_peers_own_are_passed_on(tmp_path, capsys, monkeypatch):
    flags = "--log.eval-every=7", "--log.profile", "--checkpoint.keep", 9
    command("init", tmp_path / "store", *TINY, "--slots", 2, *flags)
    [printed] = re.findall(r"swarm join \S+ (.*) --founder", capsys.readouterr().out)
    asked = tyro.cli(Config, args=shlex.split(printed))
    assert (asked.log.eval_every, asked.log.profile, asked.checkpoint.keep) == (7, True, 9)
    assert (asked.out, asked.data.path) == (Config.out, (str(TEXT),))
    stored = runs.stored_tokenizer(open_store(tmp_path / "store"))
    assert load_tokenizer(stored).files() == load_tokenizer("bytes").files()

    started = []

    def popen(words, env, **_):
        assert env["JAX_PLATFORMS"] == "cpu"
        started.append(words[words.index("join") + 4 :])
        return contextlib.nullcontext(types.SimpleNamespace(poll=int, terminate=int))

    monkeypatch.setattr(subprocess, "Popen", popen)
    monkeypatch.setenv("JAX_PLATFORMS", "cuda")
    places = "--out", tmp_path / "demo", "--checkpoint.directory", tmp_path / "kept"
    own = "--log.trackers", "tensorboard", "--outer.step-ahead", 0.25
    command("demo", *TINY, "--peers", 2, *flags, *places, *own)
    second = tyro.cli(Config, args=started[1])
    assert (second.log.eval_every, second.log.profile, second.checkpoint.keep) == (7, True, 9)
    assert second.log.trackers == ("tensorboard",)
    assert second.checkpoint.directory == str(tmp_path / "kept/peer-1")
    command("demo", *TINY, "--peers", 2, *places)  # What is left unset comes from the store.
    assert len(started) == 4


@pytest.mark.slow
def test_a_peer_saves_as_it_goes_and_when_its_store_is_lost_and_sigterm_gives_143(tmp_path):
    store, out = tmp_path / "store", tmp_path / "a"
    rules = "--steps", 30000, "--slots", 2, "--quorum", 1, "--grace", 0.01
    command("init", store, *TINY, *rules, "--key", tmp_path / "a.pem")
    with Swarm(str(store), tmp_path) as swarm:
        guest = swarm.run(peer, tmp_path / "b", (store, "--key", tmp_path / "b.pem"))
        wait_until(lambda: any("swarm admit" in p.read_text() for p in tmp_path.glob("b.txt")))
        guest.terminate()
        assert ended(guest) == 128 + signal.SIGTERM
        flags = "--key", tmp_path / "a.pem", "--checkpoint.every", 5, "--checkpoint.keep", 999
        founder = swarm.run(peer, out, (store, *flags))
        wait_until(lambda: (out / "checkpoints/10").exists() or not founder.is_alive())
        store.rename(tmp_path / "gone")
        store.touch()
        assert ended(founder) == 2, (tmp_path / "a.txt").read_text()
    assert rounds_saved(out)[:2] == [5, 10]
    assert checkpoints.load_anchor(out)[2].round == folder.read_metrics(out)[-1]["round"]
