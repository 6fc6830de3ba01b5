"""Real processes over a real store. Each waits on marks that the others leave, never on luck."""

import os
import signal
import time

import pytest
from msgspec.structs import replace

from scripts.benchmarking import seaweed
from sparseloco_jax import swarm as public
from sparseloco_jax.swarm import key_files
from sparseloco_jax.swarm.protocol import records
from tests.swarm import processes
from tests.swarm.processes import Swarm, ended, wait_until

pytestmark = pytest.mark.xdist_group("swarm")
ROUNDS = 8


@pytest.fixture
def swarm(url, tmp_path):
    with Swarm(url, tmp_path) as running:
        yield running


def with_no_fault(folder, sealers):
    with Swarm(str(folder / "store"), folder) as swarm:
        swarm.create("ab", ROUNDS, sealers)
        return swarm.checksums(swarm.start("a"), swarm.start("b"))


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    """The checksums of two peers that meet no fault."""
    return with_no_fault(tmp_path_factory.mktemp("unbroken"), "ab")


@pytest.fixture(scope="module")
def one_sealer(tmp_path_factory):
    """The same where only the first may seal, and so sets the stride's length alone."""
    return with_no_fault(tmp_path_factory.mktemp("one_sealer"), "a")


@pytest.mark.slow
def test_a_sealer_killed_at_each_stage_ends_on_the_bits_of_an_unbroken_run(swarm, one_sealer):
    swarm.create("ab", ROUNDS, sealers="a")
    other = swarm.start("b")
    for stage in [
        ("after get", "snapshots/0/index"),
        ("train", "round 1."),
        ("before create", "parts/1/"),
        ("before create", "rounds/1/payloads"),
        ("after create", "rounds/2/payloads"),
        ("before create", "rounds/3/manifest"),
        ("after create", "rounds/3/manifest"),
        ("before create", "snapshots/4/index"),
        ("after delete", "rounds/0/payloads"),
    ]:
        # Snapshots are written in the background, which the rounds must not outrun.
        hold = {("train", "round 5."): "await never"} if "snapshots/4" in stage[1] else {}
        assert ended(swarm.start("a", {stage: "SIGKILL"} | hold)) == -signal.SIGKILL, stage
    assert swarm.checksums(swarm.start("a"), other) == one_sealer


def test_all_peers_restart_with_clocks_an_hour_apart(swarm, unbroken):
    swarm.create("ab", ROUNDS)
    first = swarm.start("a", {("after create", "rounds/5/payloads"): "SIGKILL"}, clock_offset=3600)
    second = swarm.start("b", {("train", "round 5."): "SIGKILL"})
    assert ended(first) == ended(second) == -signal.SIGKILL
    assert swarm.checksums(swarm.start("a"), swarm.start("b", clock_offset=3600)) == unbroken


def test_an_outage_racing_sealers_and_invalid_manifests_change_nothing(swarm, unbroken):
    swarm.create("ab", ROUNDS)
    peers = [
        swarm.start(
            me,
            {
                ("before create", "rounds/1/manifest"): f"mark {me} seals;await {other} seals",
                ("train", "round 3."): "await forged",
                ("train", "round 5."): f"mark {me} trains;await {other} trains",
            }
            | ({("before create", "rounds/5/payloads"): "mark down"} if me == "a" else {}),
        )
        for me, other in ("ab", "ba")
    ]
    wait_until(lambda: "rounds/2/manifest.0" in swarm.store.keys("rounds/2"))
    replayed = records.sign(
        replace(swarm.manifest(2), round=3), key_files.load(swarm.folder / "b.pem")
    )
    for attempt, data in enumerate([b"junk", replayed]):
        swarm.store.create(records.manifest_key(3, attempt), data)
    (swarm.folder / "forged").touch()
    swarm.await_mark("a met the outage")
    swarm.await_mark("b met the outage")
    time.sleep(1)  # Several grace periods.
    (swarm.folder / "down").unlink()
    assert swarm.checksums(*peers) == unbroken
    assert [e.reason for e in swarm.manifest(3, attempt=2).exclusions] == [
        "manifest 0 was invalid: malformed",
        "manifest 1 was invalid: made for another run, round or attempt",
    ]


def test_others_go_on_past_a_dead_sealer_and_a_frozen_peer_which_wakes_after_pruning(swarm):
    swarm.create("abcd", ROUNDS)
    start = {("train", "round 0."): "await frozen", ("train", "round 7."): "await back"}
    sealing = {("before create", "rounds/0/manifest"): "await dead"}
    steady = [swarm.start(name, start | sealing) for name in "ab"]
    frozen = swarm.start(
        "c",
        {
            ("after create", "rounds/0/payloads"): "mark frozen;SIGSTOP",
            ("after create", "rounds/7/present"): "mark back",
        },
    )
    dying = {("train", "round 0."): "await frozen", ("before create", "manifest"): "SIGKILL"}
    assert ended(swarm.start("d", dying)) == -signal.SIGKILL
    (swarm.folder / "dead").touch()
    wait_until(lambda: not swarm.store.keys("snapshots/0"))
    assert swarm.store.keys("rounds/0") == ["rounds/0/manifest.0"]
    os.kill(frozen.pid, signal.SIGCONT)
    swarm.checksums(*steady, frozen)
    assert "c" in swarm.outcome(0)[0]
    assert swarm.outcome(1) == ("ab", swarm.outcome(1)[1] | {("c", "late")})


def test_peers_join_in_the_first_round_and_in_the_middle_of_a_later_one(swarm):
    swarm.create("abc", 5, grace=processes.PATIENCE)
    peers = [swarm.start("a", {("after create", "rounds/0/payloads"): "mark a sent"})]
    swarm.await_mark("a sent")
    peers.append(swarm.start("b", {("train", "round 3."): "mark halfway;await c joined"}))
    swarm.await_mark("halfway")
    wait_until(lambda: swarm.store.keys("rounds/3/payloads"))
    swarm.checksums(*peers, swarm.start("c", {("train", "round 3."): "mark c joined"}))
    assert [swarm.outcome(round)[0] for round in range(5)] == ["ab"] * 3 + ["abc"] * 2


def test_a_second_process_with_one_key_and_a_peer_with_another_model_are_stopped(swarm):
    swarm.create("abc", 6, snapshot_every=100)
    twins = [swarm.start("b"), swarm.start("twin", key="b", noise=1)]
    first = swarm.start("a", {("train", f"round {n}."): f"await go {n}" for n in range(6)})
    for n in range(6):
        wait_until(
            lambda n=n: (
                len(swarm.store.keys(f"rounds/{n}/payloads")) >= sum(t.is_alive() for t in twins)
            )
        )
        (swarm.folder / f"go {n}").touch()
    assert ended(swarm.start("c", k=64)) == 2
    assert "not the swarm's" in (swarm.folder / "c.error").read_text()
    swarm.checksums(first)
    assert sorted(map(ended, twins)) == [0, 2]
    [error] = {"b.error", "twin.error"} & {path.name for path in swarm.folder.iterdir()}
    assert "Another process is training with this key" in (swarm.folder / error).read_text()
    assert swarm.outcome(0) == ("ab", {("b", "a second payload under one key")})


def test_bad_payloads_never_harm_the_anchor(swarm, unbroken):
    swarm.create("abc", 7, sealers="ab", snapshot_every=100)
    gates = {("train", f"round {n}."): f"await c sent {n}" for n in range(6)}
    gates["train", "round 6."] = "await revoked"
    honest = [
        swarm.start(
            me, gates | {("after create", "5/payloads"): f"mark {me} sent;await {other} sent"}
        )
        for me, other in ("ab", "ba")
    ]
    marks = {("after create", f"rounds/{n}/payloads"): f"mark c sent {n}" for n in range(7)}
    cheat = swarm.start("c", marks, spoil=processes.cheat)
    swarm.await_mark("c sent 6")
    public.revoke(swarm.url, "c", key=swarm.folder / "a.pem")
    (swarm.folder / "revoked").touch()
    assert swarm.checksums(*honest)[:6] == unbroken[:6]
    assert ended(cheat) in (0, 2)
    for round, reason in {
        0: "invalid: a part has the wrong length",
        1: "invalid: a level is not finite",
        2: "invalid: the message has version 2, and this release reads 1",
        6: "revoked",
    }.items():
        used, reasons = swarm.outcome(round)
        assert (used, reasons - {("c", "late")}) == ("ab", {("c", reason)})
    for round, reason in {3: "bad signature", 4: "replayed from another round or run"}.items():
        used, reasons = swarm.outcome(round)
        assert (used, reasons - {("c", "late")}) == (
            "ab",
            {(None, f"an object under c's name: {reason}")},
        )
    inflated, *others = sorted(c.clip for c in swarm.manifest(5).contributions)
    assert inflated * 1024 < 4 * 2**16
    assert others == [2**16] * 2


@pytest.mark.slow
def test_the_hosts_of_one_peer_agree_when_one_of_them_meets_bad_payloads(swarm, one_sealer):
    swarm.create("abc", 3, sealers="a", config={"outer_warmup_rounds": ROUNDS // 3})
    [port] = seaweed.free_ports(1)
    gates = {("train", f"round {n}."): f"await c sent {n}" for n in range(3)}
    garbled = {
        ("after get", f"parts/{n}/{public.keygen(swarm.folder / 'b.pem')}"): "garble"
        for n in (0, 2)
    }
    marks = {("after create", f"rounds/{n}/payloads"): f"mark c sent {n}" for n in range(3)}
    peers = [
        swarm.start("a", gates | garbled, hosts=(port, 0)),
        swarm.start("a1", key="a", hosts=(port, 1)),
        swarm.start("b", gates),
        swarm.start("c", marks, spoil=processes.cheat),
    ]
    assert swarm.checksums(*peers) == one_sealer[:4]
    assert (swarm.folder / "a1.log").read_text() == (swarm.folder / "a.log").read_text()
    assert swarm.outcome(1) == ("ab", {("c", "invalid: a level is not finite")})


def test_no_secret_reaches_the_store_or_a_peers_directory(swarm, monkeypatch):
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", seaweed.SECRET)
    swarm.create("a", 2, quorum=1)
    swarm.checksums(swarm.start("a"))
    pem = (swarm.folder / "a.pem").read_bytes()
    raw = key_files.load(swarm.folder / "a.pem")._private.private_bytes_raw()
    keys = swarm.store.keys("")
    blobs = [swarm.store.get(key, 2**30) for key in keys]
    blobs += [path.read_bytes() for path in (swarm.folder / "a").rglob("*") if path.is_file()]
    assert "run.json" in keys
    for secret in raw, raw.hex().encode(), pem.splitlines()[1], seaweed.SECRET.encode():
        assert not any(secret in blob for blob in blobs)
    assert (swarm.folder / "a.pem").stat().st_mode & 0o077 == 0
