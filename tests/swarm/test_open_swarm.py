"""A stranger's way in, through the commands and through `Exchange`."""

import contextlib
import functools
import http.server
import os
import re
import shlex
import threading

import numpy as np
import pytest

from scripts.benchmarking import seaweed
from scripts.benchmarking.open_swarm import OpenSeaweed
from sparseloco_jax import swarm
from sparseloco_jax.errors import UserError
from sparseloco_jax.swarm.opening import open_store
from sparseloco_jax.swarm.protocol import evidence
from sparseloco_jax.swarm.store import outbox, reports
from sparseloco_jax.swarm.store.bucket import Bucket
from sparseloco_jax.swarm.trainer import runs
from tests.swarm.processes import Swarm, ended, wait_until
from tests.swarm.test_commands import TINY, checksums, command
from tests.swarm.test_fairness import EXACT, START, in_rows, send

pytestmark = pytest.mark.xdist_group("swarm")


class LikeS3(http.server.SimpleHTTPRequestHandler):
    def send_error(self, code, *_):
        super().send_error(403)

    def log_message(self, *_):
        pass


@pytest.fixture
def web(tmp_path, monkeypatch):
    """The address at which `tmp_path` can be read. What is absent is forbidden."""
    monkeypatch.setenv("NO_PROXY", "*")
    handler = functools.partial(LikeS3, directory=tmp_path)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def found(tmp_path, **settings):
    rules = swarm.Settings(**settings)
    swarm.create(
        tmp_path / "store",
        START,
        key=tmp_path / "0.pem",
        compressor=EXACT,
        settings=rules,
        rounds=2,
    )


def peer(tmp_path, n, store, **options):
    places = {"key": tmp_path / f"{n}.pem", "directory": tmp_path / str(n)}
    return swarm.Exchange(store, START, compressor=EXACT, **places, **options)


def test_a_loop_of_ones_own_contributes_through_an_outbox_and_shows_its_work(tmp_path, web):
    def loss(params, part):
        return float(np.sum((params["w"] + 9 * in_rows(8 * (part % 7), part)) ** 2))

    found(tmp_path, private_outboxes=True, grace=1)
    store, key, said = tmp_path / "store", swarm.keygen(tmp_path / "1.pem"), []

    def as_asked(text):
        said.append(text)
        if "swarm admit" in text:
            swarm.admit(f"{web}/store", key, key=tmp_path / "0.pem", outbox=text.split()[-1])

    box = {"outbox": tmp_path / "box", "outbox_public": f"{web}/box", "say": as_asked}
    scoring = {"loss": lambda params: float(np.sum(params["w"] ** 2)), "part_loss": loss}
    with contextlib.ExitStack() as stack:
        peers = [peer(tmp_path, 0, store, **scoring), peer(tmp_path, 1, f"{web}/store", **box)]
        for one in peers:
            stack.enter_context(one).join()
        while not peers[0].finished:
            sent = [send(one, in_rows(8 * (one.part % 7), one.part)) for one in peers]
            for one, params in zip(peers, sent, strict=True):
                one.receive(params)
    assert said[0].endswith(f"swarm admit {web}/store {key} --outbox {web}/box")
    assert peers[0].checksum == peers[1].checksum
    reader = open_store(f"{web}/store")
    [manifest] = reader.run(evidence.attempts(reader.log, 0)).manifests
    assert [c.shown > 1000 for c in manifest.contributions] == [True, True]
    assert swarm.ratings(f"{web}/store")[key].scored == 2
    assert swarm.members(store)[key].outbox == f"{web}/box"


def test_what_cannot_work_is_refused_at_once(tmp_path, web):
    found(tmp_path)
    store, founder, key = tmp_path / "store", tmp_path / "0.pem", swarm.keygen(tmp_path / "1.pem")
    admit = functools.partial(swarm.admit, public_key=key, key=founder)
    for refused, text in [
        (lambda: admit(store, outbox=str(tmp_path)), "--private-outboxes"),
        (lambda: admit(store, outbox="https://a.example", seals=True), "has no outbox"),
        (lambda: admit(f"{web}/store", key=tmp_path / "1.pem"), "can only be read"),
        (lambda: swarm.create(f"{web}/new", START, key=founder), "can only be read"),
        (lambda: peer(tmp_path, 1, f"{web}/store"), "gives --outbox"),
        (lambda: peer(tmp_path, 1, store, outbox=tmp_path / "box"), "--private-outboxes"),
        (lambda: peer(tmp_path, 1, store, outbox_public=web), "Give that too"),
    ]:
        with pytest.raises(UserError, match=text):
            refused()
    assert key not in swarm.members(store)
    swarm.amend(store, key=founder, settings={"private_outboxes": True})
    with pytest.raises(UserError, match="cannot be read at"):
        peer(tmp_path, 1, store, outbox=tmp_path / "box", outbox_public=f"{web}/elsewhere")


def test_an_outboxs_own_settings_replace_all_of_the_stores(monkeypatch):
    for name, value in seaweed.s3_environment("http://127.0.0.1:1").items():
        monkeypatch.setenv(name, value)
    assert outbox._usual_address("s3://box/a", {}) == "http://127.0.0.1:1/box/a"
    monkeypatch.setenv("OUTBOX_AWS_REGION", "eu-west-1")
    with pytest.raises(UserError, match="need OUTBOX_AWS_ACCESS_KEY_ID"):
        outbox._own_options("s3://box/a")
    for name in "ACCESS_KEY_ID", "SECRET_ACCESS_KEY":
        monkeypatch.setenv(f"OUTBOX_AWS_{name}", "own")
    address = outbox._usual_address("s3://box/a", outbox._own_options("s3://box/a"))
    assert address == "https://s3.eu-west-1.amazonaws.com/box/a"


def join(out, environment, arguments):
    for name in [name for name in os.environ if "AWS_" in name and "FILE" not in name]:
        del os.environ[name]
    os.environ.update(environment)
    with out.with_suffix(".txt").open("a") as log:
        os.dup2(log.fileno(), 1)
        os.dup2(log.fileno(), 2)
    command("join", *arguments, "--key", out.with_suffix(".pem"), "--out", out)


@pytest.mark.slow
@pytest.mark.skipif(not seaweed.binary(), reason="SeaweedFS is not installed.")
def test_one_command_each_and_no_shared_secret_make_a_strangers_payload_count(
    tmp_path, monkeypatch
):
    url, founder, said = "s3://swarm/run", tmp_path / "a.pem", tmp_path / "b.txt"
    with OpenSeaweed(tmp_path, ["bob"]) as server, Swarm(url, tmp_path) as running:
        for name, value in (server.environment | server.keys_of("bob")).items():
            monkeypatch.setenv(name, value)
        command("init", url, *TINY, "--private-outboxes", "--sharded", "True", "--key", founder)
        with pytest.raises(UserError, match="refused"):
            Bucket(url, **outbox._own_options(url)).replace("a", b"")
        public, bobs = f"{server.endpoint}/swarm/run", server.keys_of("bob") | {"NO_PROXY": "*"}
        bob = running.run(join, tmp_path / "b", bobs, [public, "--outbox", "s3://bob/out"])
        alice = running.run(join, tmp_path / "a", server.environment, [url])
        wait_until(lambda: not bob.is_alive() or (said.exists() and "admit " in said.read_text()))
        [asked] = re.findall("sparseloco swarm (admit .*)", said.read_text())
        command(*shlex.split(asked), "--key", founder)
        assert [ended(alice), ended(bob)] == [0, 0], said.read_text()

        assert checksums(tmp_path / "a") == checksums(tmp_path / "b")
        assert runs.load_anchor(public).round == 4
        store, key = open_store(public), swarm.keygen(tmp_path / "b.pem")
        found = (store.run(evidence.attempts(store.log, n)).manifests[0] for n in range(4))
        theirs = [c for m in found for c in m.contributions if c.offer.peer == key]
        assert [c.weight > 0 and c.shown is not None for c in theirs] == [True] * 4
        assert reports.read(store, 4, key)["train_loss"] > 0
