"""The founder's commands, and what `join` leaves to a peer. Nothing here trains."""

import sys
from pathlib import Path

import pytest

from scripts.benchmarking.made_up import Tally, key_of
from sparseloco_jax import buckets, cli, named_code, swarm
from sparseloco_jax.data import load_tokenizer
from sparseloco_jax.swarm import founder
from sparseloco_jax.swarm.opening import open_store
from sparseloco_jax.swarm.protocol import records
from sparseloco_jax.swarm.protocol.settings import Settings
from sparseloco_jax.swarm.store.bucket import Bucket
from sparseloco_jax.swarm.store.store import Store
from sparseloco_jax.swarm.trainer import runs


@pytest.fixture(autouse=True)
def _here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    # With no credentials, obstore would look for a machine's role.
    monkeypatch.setattr(buckets, "open_bucket", lambda url, *_, **__: pytest.fail(f"Opened {url}."))
    monkeypatch.setenv("SPARSELOCO_CACHE", str(tmp_path / "cache"))
    Path("key.pem").write_bytes(key_of("sample").pem())
    Path("text.txt").write_text("Some text of a peer's own. " * 999)


def command(words):
    cli.main(["swarm", *words.split()])


def refusal(capsys, words):
    with pytest.raises(SystemExit, match="2"):
        command(words)
    return capsys.readouterr().err


def found(trainer=(), files=None, **rules):
    config = {"trainer": {"steps": 8, "sync_every": 2, **dict(trainer)}}
    files = load_tokenizer("bytes").files() if files is None else files
    store, key = Store(Bucket("store", make=True)), key_of("sample")
    founder.found(store, key, Tally(), Settings(**rules), rounds=4, config=config, files=files)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_of_keys_is_admitted_whole_or_not_at_all(capsys, encoding):
    found(slots=3)
    a, b, c = (records.sha256(name.encode()) for name in "abc")
    Path("keys").write_text(f"# The lab\r\n{a.upper()} ann\r\n\r\n{b}  # new", encoding)
    for text, why in (f"{a}\n{b}\n{c}", "slots"), (f"{a}\nsecret", "line 2"), ("", "no public key"):
        Path("bad").write_text(text)
        assert why in refusal(capsys, "admit store bad --key key.pem")
    command("admit store keys --key key.pem")
    members = open_store("store").log.members
    assert (members.version, members.name(a), members.table[b].slot) == (2, "ann", 2)
    assert not any(members.table[peer].seals for peer in (a, b))


def test_a_peer_seals_only_if_that_is_asked_for(capsys):
    found()
    peer = "ab" * 32
    for words, seals in ("", False), ("--seals", True), ("--name ann", True):
        command(f"admit store {peer} {words} --key key.pem")
        assert open_store("store").log.members.table[peer].seals == seals
    command("revoke store ann --key key.pem")
    swarm.admit("store", peer, key="key.pem")
    assert not open_store("store").log.members.table[peer].seals
    command("revoke store founder --key key.pem")
    assert "No peer may seal" in capsys.readouterr().err


def test_a_rule_is_amended_back_to_its_default_and_no_other_flag_takes_none(capsys):
    found(score=False, milestone_every=5)
    assert "needs a value" in refusal(capsys, "amend store --key key.pem --cap 9 --steps None")
    assert "an integer" in refusal(capsys, "amend store --key key.pem --cap None")
    command("amend store --key key.pem --score None --milestone-every=None")
    assert open_store("store").log.rules(1).settings == Settings()


@pytest.mark.parametrize("accepting", ["accept store", "amend store --steps 10"])
def test_a_mistyped_hand_over_costs_nothing_and_the_right_key_accepts(capsys, accepting):
    found()
    command(f"handover store {'ab' * 32} --key key.pem")
    command(f"handover store {(heir := swarm.keygen('heir.pem'))} --key key.pem")
    assert "sparseloco swarm accept store" in capsys.readouterr().out
    swarm.keygen("other.pem")
    assert "not offered" in refusal(capsys, "accept store --key other.pem")
    command(f"{accepting} --key heir.pem")
    assert open_store("store", heir).log.founder == heir
    for words in "revoke store founder", "choose store --keep 2":
        assert "Only the founder" in refusal(capsys, f"{words} --key key.pem")


def test_own_data_and_batch_size_need_the_founders_leave(capsys, monkeypatch):
    found({"data": {"tokenizer": "/only/on/the/founders/machine"}})
    joined = []
    monkeypatch.setattr(runs.loop, "train", lambda config, *_, **__: joined.append(config))
    words = "join store --data.path text.txt --data.batch-size 4"
    assert "data.batch_size is 8 there" in refusal(capsys, words)
    command("amend store --key key.pem --own-batch-size")
    assert "not the founder's" in refusal(capsys, words)
    command("amend store --key key.pem --own-data")
    command(words)
    assert joined[0].data.batch_size == 4
    assert load_tokenizer(joined[0].data.tokenizer).fingerprint == "bytes"


@pytest.mark.parametrize("flag", ["model.factory", "inner.optimizer"])
def test_only_a_peers_own_flag_imports_code_that_the_swarm_names(capsys, monkeypatch, flag):
    monkeypatch.setattr(named_code, "_allowed", set())
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(runs.loop, "train", lambda c, *_, **__: runs.build_method(c).inner.init({}))
    Path("theirs.py").write_text("open('imported', 'w').close()")
    section, name = flag.split(".")
    found({section: {name: "theirs:make"}}, own_data=True)
    command("amend store --key key.pem --steps 10")
    assert f"give the same name with --{flag}" in refusal(capsys, "join store --data.path text.txt")
    assert not Path("imported").exists()
    assert "no function make" in refusal(
        capsys, f"join store --data.path text.txt --{flag} theirs:make"
    )
    assert Path("imported").exists()
    del sys.modules["theirs"]
