"""`swarm bittensor`, through the real SDK on a substitute chain. No socket can connect."""

import functools
import socket
import types

import pytest

from scripts.benchmarking.made_up import Scribe, key_of
from sparseloco_jax import cli, swarm
from sparseloco_jax.cli import swarm_bittensor
from sparseloco_jax.swarm.store.bucket import Bucket

bt = pytest.importorskip("bittensor")
from sparseloco_jax.swarm import bittensor  # noqa: E402
from tests.swarm.chain import NETUID, SubstituteChain  # noqa: E402

pytestmark = pytest.mark.slow


class Town:
    """A swarm in a directory, a subnet, and a wallet and a swarm key for each name."""

    def __init__(self, folder, capsys):
        self.folder, self.capsys, self.store = folder, capsys, str(folder / "store")
        self.chain, self.hotkeys = SubstituteChain(), {}
        self.scribe = Scribe(["founder", "friend"], backend=Bucket(self.store, make=True), slots=6)
        self.register("founder")

    def key(self, name):
        (path := self.folder / f"{name}.pem").write_bytes(key_of(name).pem())
        path.chmod(0o600)
        self.scribe.keys[name] = key_of(name)
        return path

    def register(self, name, uid=None):
        wallet = bt.Wallet(name, "hot", str(self.folder / "wallets"))
        wallet.regenerate_hotkey(seed=name.encode().ljust(32), suppress=True, overwrite=True)
        self.hotkeys[name] = wallet.hotkey.ss58_address
        self.chain.register(self.hotkeys[name], uid)

    def run(self, name, *flags, key=None):
        wallet = f"--wallet={name}/hot", f"--wallet-path={self.folder / 'wallets'}"
        keys = [f"--key={self.key(key or name)}"] * ("--weights-only" not in flags)
        words = [self.store, f"--netuid={NETUID}", "--network=ws://chain.invalid", *wallet, *keys]
        cli.main(["swarm", "bittensor", *words, *flags])
        return "".join(self.capsys.readouterr())

    def commit(self, name, key=None, outbox=None):
        if name not in self.hotkeys:
            self.register(name)
        return self.run(name, f"--outbox={outbox or f'https://{name}.example/out'}", key=key)

    def follow(self, blocks=0):
        """Each pass is a new start."""
        self.chain.block += blocks
        return self.run("founder", "--once")

    def admitted(self):
        names = {key.public: name for name, key in self.scribe.keys.items()}
        return {names[k]: m.outbox for k, m in swarm.members(self.store).items() if not m.revoked}

    def score(self, rounds, *best_first):
        self.scribe.store.run(self.scribe.log.refresh())
        for _ in range(rounds):
            self.scribe.seal(best_first, scores={p: -float(n) for n, p in enumerate(best_first)})

    def written(self):
        return sorted((self.folder / "store").rglob("*")), len(self.chain.calls)


@pytest.fixture
def town(tmp_path, capsys, monkeypatch):
    tried = []

    def refuse(*arguments, **_):
        tried.append(arguments)
        raise AssertionError("These tests reach no network.")

    for name in "connect", "connect_ex", "sendto":
        monkeypatch.setattr(socket.socket, name, refuse)
    monkeypatch.setattr(socket, "getaddrinfo", refuse)
    monkeypatch.setenv("BTCLI_TOKEN_SYMBOLS_CACHE", str(tmp_path / "symbols.json"))
    monkeypatch.setenv("BTCLI_CONFIG", str(tmp_path / "btcli.json"))
    town = Town(tmp_path, capsys)
    monkeypatch.setattr(bt, "SyncClient", functools.partial(bt.SyncClient, substrate=town.chain))
    yield town
    assert tried == []


OWN = {"founder": None, "friend": None}
ANN, BO = {"ann": "https://ann.example/out"}, {"bo": "https://bo.example/out"}


def test_members_come_and_go_with_the_subnet_and_a_restart_repeats_nothing(town):
    assert town.commit("ann").startswith("Committed")
    town.commit("bo")
    assert "Admitted UID 1" in town.follow()
    assert town.admitted() == OWN | ANN | BO
    before = town.written()
    town.follow(1)
    assert "already has" in town.commit("ann")
    assert town.written() == before
    town.register("cy", uid=1)
    town.follow(1)
    assert town.admitted() == OWN | BO
    town.register("ann")
    town.follow(bittensor.SETTLING)
    assert town.admitted() == OWN | ANN | BO


def test_a_new_key_or_outbox_takes_the_old_ones_place_once_it_has_settled(town):
    town.commit("ann"), town.commit("bo"), town.follow()
    longest = "https://bo.example/".ljust(bittensor.LONGEST_OUTBOX, "x")
    town.commit("ann", key="new", outbox="https://a.example"), town.commit("bo", outbox=longest)
    town.follow(bittensor.SETTLING - 1)
    assert town.admitted() == OWN | ANN | BO
    town.follow(1)
    assert town.admitted() == OWN | {"new": "https://a.example", "bo": longest}


def test_the_founders_own_choices_stand(town):
    founder = town.key("founder")
    for name in "founder", "friend", "ann", "bo":
        town.commit(name)
    town.follow()
    assert town.admitted() == OWN | ANN | BO
    swarm.revoke(town.store, key_of("ann").public, key=founder)
    swarm.admit(town.store, key_of("bo").public, key=founder, name="bo")
    town.follow(100)
    town.commit("ann", key="disguise"), town.commit("other-hotkey", key="ann")
    town.register("cy", uid=1), town.register("dee", uid=3)
    town.chain.commitments.pop(town.hotkeys["founder"])
    town.follow(100)
    assert town.admitted() == OWN | BO


def test_a_pass_that_dies_while_it_revokes_bans_nobody(town, monkeypatch):
    town.commit("ann"), town.follow()
    town.register("bo", uid=1)
    with monkeypatch.context() as patch:
        patch.setattr(swarm, "revoke", lambda *_, **__: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            town.follow()
    town.follow()
    assert town.admitted() == OWN
    town.register("ann"), town.follow(100)
    assert town.admitted() == OWN | ANN


def test_nobody_gains_by_anothers_key_or_outbox_and_bad_commitments_harm_nobody(town):
    town.commit("squatter", outbox=ANN["ann"])
    town.commit("ann")
    [good] = town.chain.commitments[town.hotkeys["ann"]]["info"]["fields"]
    [text] = good.values()
    bad = [[good], [{"BigRaw": text[:-2] + "78"}], [{"Raw3": text[:8]}], [{"Raw4": "0xno"}], []]
    bad += [["ResetBondsFlag"], [{"TimelockEncrypted": {"reveal_round": 1}}], [{"Raw1": 5}], None]
    town.chain.block -= 10
    for number, fields in enumerate(bad):
        town.register(f"bad{number}")
        town.chain.put(town.hotkeys[f"bad{number}"], fields)
    town.register("inward")
    wallet = bt.Wallet("inward", "hot", str(town.folder / "wallets"))
    with bt.SyncClient("ws://chain.invalid") as client:
        bittensor.Subnet(client, NETUID, wallet).commit(key_of("inward"), "/a/directory")
    town.chain.block += 11
    town.commit("twin", key="ann")
    assert "UID 12 is not admitted" in town.follow()
    assert town.admitted() == OWN | ANN | {"squatter": ANN["ann"]}
    town.score(8, "ann", "friend")
    town.follow(100)
    assert town.chain.weights == {2: 65535}


def test_a_full_swarm_takes_the_oldest_commitments_and_the_next_when_one_leaves(town):
    for name in "abcde":
        town.commit(name)
        town.chain.block += 1
    assert "All 6 slots" in town.follow()
    assert town.admitted().keys() == {*OWN, *"abcd"}
    town.register("f", uid=2), town.follow()
    assert town.admitted().keys() == {*OWN, *"acde"}


def test_weights_follow_the_ratings_of_those_at_work_within_the_rate_limit(town):
    for name in "ann", "bo", "rider", "idle":
        town.commit(name)
    assert "No weights are set" in town.follow()
    town.score(5, "idle", "ann")
    for _ in range(bittensor.PAID_ROUNDS // 2):
        town.score(1, "ann", "bo", "friend", "rider")
        town.score(1, "bo", "ann", "friend", "rider")
    assert swarm.ratings(town.store)[key_of("idle").public].value > 0
    town.follow()
    weights = town.chain.weights
    assert min(weights[1], weights[2]) > 0.7 * 65535
    assert weights.get(3, 0) < 0.02 * 65535
    assert weights.keys() <= {1, 2, 3}
    before = town.written()
    assert "due in 1 blocks" in town.follow(149)
    assert town.written() == before
    swarm.revoke(town.store, key_of("bo").public, key=town.key("founder"))
    town.register("second-validator")
    town.run("second-validator", "--weights-only", "--once")
    assert (town.chain.weights[1], town.chain.weights.get(2)) == (65535, None)
    assert "Set weights" in town.follow(1)


def test_a_dry_run_says_what_it_would_do_and_writes_nothing(town):
    town.commit("ann"), town.commit("bo"), town.follow()
    town.score(5, "ann", "bo")
    town.register("cy", uid=2), town.commit("dee")
    before = town.written()
    assert town.run("cy", "--outbox=https://cy.example", "--dry-run").startswith("Would commit")
    said = town.run("founder", "--dry-run")
    for words in "Would revoke sn7.", "Would admit UID 3", "Would set weights: UID 1 100.0%":
        assert words in said
    assert town.written() == before


def test_the_loop_outlasts_a_chain_that_is_down_and_a_refusal_of_its_weights(town, monkeypatch):
    town.commit("ann"), town.follow(), town.score(5, "ann", "friend")
    town.chain.settings["MinAllowedWeights"] = 2
    turns = iter([{"down": True}, {"down": False}, {"settings": {"WeightsSetRateLimit": 0}}])

    def sleep(seconds):
        town.chain.block += 30
        vars(town.chain).update(turn := next(turns, {}))
        town.chain.settings.setdefault("WeightsVersionKey", 0)
        if not turn:
            raise KeyboardInterrupt

    monkeypatch.setattr(swarm_bittensor, "time", types.SimpleNamespace(sleep=sleep))
    with pytest.raises(SystemExit):
        town.run("founder")
    said = town.capsys.readouterr().err
    assert (said.count("requires at least 2"), said.count("no answer")) == (2, 1)
    assert (town.chain.weights, town.admitted()) == ({1: 65535}, OWN | ANN)


def test_mistakes_are_refused_before_anything_is_written(town):
    town.commit("ann"), town.follow()
    before = town.written()
    for name, flags, cause in [
        ("founder", ["--once", "--netuid=8"], "not registered on subnet 8"),
        ("founder", ["--netuid=8"], "not registered on subnet 8"),
        ("founder", ["--once", "--network=nowhere"], "Unknown network"),
        ("founder", ["--once", "--wallet=no/hot"], "Cannot open the hotkey"),
        ("founder", ["--dry-run", "--every=5"], "--every"),
        ("ann", ["--once"], "founder"),
        ("ann", ["--outbox=s3://bucket/out"], "https://HOST/PATH"),
        ("ann", [f"--outbox=https://a.example/{'x' * 400}"], "up to 413 characters"),
        ("ann", ["--outbox=https://a.example", "--once"], "commits once"),
    ]:
        with pytest.raises(SystemExit) as exit:
            town.run(name, *flags)
        assert (exit.value.code, cause in town.capsys.readouterr().err) == (2, True), flags
    assert town.written() == before
    town.chain.space = 0
    with pytest.raises(SystemExit):
        town.commit("ann", outbox="https://a.example")
    assert "next epoch" in town.capsys.readouterr().err
