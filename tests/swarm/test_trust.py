"""What a peer takes from a store, what a founder puts there, and the advice that both are given."""

import contextlib
import json
import re
import shlex
import shutil
from pathlib import Path

import msgspec
import numpy as np
import pytest
from tokenizers import Tokenizer, models

from sparseloco_jax import cli, data, swarm
from sparseloco_jax.errors import UserError
from sparseloco_jax.swarm import founder, key_files
from sparseloco_jax.swarm.opening import open_store
from sparseloco_jax.swarm.protocol import records
from sparseloco_jax.swarm.trainer import runs
from sparseloco_jax.training.storage import folder
from tests.swarm import processes
from tests.swarm.test_founders_commands import _here, command, found, refusal  # noqa: F401
from tests.training.tiny import SETTINGS

INIT = f"init store {SETTINGS} --steps 6 --slots 2 --quorum 1 --key key.pem"
START = {"w": np.zeros((64, 64), np.float32)}


@pytest.fixture
def joined(monkeypatch):
    """The settings that each `join` would have trained with."""
    configs = []
    monkeypatch.setattr(runs.loop, "train", lambda config, *_, **__: configs.append(config))
    return configs


def connect(directory="peer", **options):
    swarm.Exchange("store", START, key="peer.pem", directory=directory, **options).close()


def sign_anew(key, **changes):
    """The same swarm, as whoever can write to the store and has this key can make it."""
    log, key = open_store("store").log, key_files.load(key, make=True)
    for name in "log", "copies":
        shutil.rmtree(f"store/{name}")
    Path("store/log").mkdir()
    terms = msgspec.structs.replace(log.terms, founder=key.public, **changes)
    members = records.Membership(terms.id, 1, terms.hash, log.members.table)
    Path("store/log/1").write_bytes(records.sign(members, key))
    Path("store/run.json").write_bytes(records.sign(terms, key))


def test_a_peer_refuses_a_run_that_another_key_has_signed_unless_that_key_is_named():
    swarm.create("store", START, key="key.pem")
    connect()
    sign_anew("thief.pem")
    with pytest.raises(UserError, match=f"founder as {swarm.keygen('key.pem')}"):
        connect()
    connect(founder=swarm.keygen("thief.pem"))
    connect()


@pytest.mark.parametrize("admitted_before", [0, 1])
def test_junk_in_the_log_may_be_deleted_at_any_time(admitted_before):
    swarm.create("store", START, key="key.pem")
    (junk := Path("store/log/2")).write_text("junk")
    running = open_store("store")
    for _ in range(admitted_before):
        swarm.admit("store", "ab" * 32, key="key.pem")
    junk.unlink()
    swarm.admit("store", "cd" * 32, key="key.pem")
    running.run(running.log.refresh())
    assert running.log.members == open_store("store").log.members
    assert len(running.log.members.table) == 2 + admitted_before


@pytest.mark.parametrize("keeps_log", [False, True])
def test_a_pin_follows_hand_overs_and_a_former_founder_cannot_undo_one(keeps_log):
    swarm.create("store", START, key="key.pem")
    with swarm.Exchange("store", START, key="peer.pem", directory="running") as running:
        connect()
        swarm.hand_over("store", heir := swarm.keygen("heir.pem"), key="key.pem")
        swarm.accept("store", key="heir.pem")
        running._store.run(running._store.log.refresh())
    connect()
    if keeps_log:
        terms = msgspec.structs.replace(open_store("store").log.terms, config={"k": 1})
        Path("store/run.json").write_bytes(records.sign(terms, key_files.load("key.pem")))
    else:
        sign_anew("key.pem")
    for directory, named in ("peer", None), ("running", swarm.keygen("key.pem")):
        with pytest.raises(
            UserError, match="damaged.*log/1" if keeps_log else f"founder as {heir}"
        ):
            connect(directory, founder=named)


def test_a_false_run_cannot_escape_the_pin_by_naming_another_folder(capsys, joined):
    found(own_data=True)
    store = open_store("store")
    (directory := Path(runs.config_of(store).out, "peer")).mkdir(parents=True)
    key_files.pin(directory, store.log, "store")
    command("join store --data.path text.txt")
    sign_anew("thief.pem", id="f" * 64)
    assert "tampered" in refusal(capsys, "join ./store/ --data.path text.txt")
    shutil.copytree("store", "unrelated")
    command("join unrelated --data.path text.txt")
    assert len(joined) == 2


def test_no_local_path_reaches_the_store_and_the_printed_command_joins(capsys, joined, monkeypatch):
    (home := Path("private-home").absolute()).mkdir()
    text = shutil.copy("text.txt", home / "private-text.txt")
    Tokenizer(models.BPE({c: n for n, c in enumerate("?Somet ")}, [], unk_token="?")).save(
        str(home / "tokenizer.json")
    )
    places = {"name_or_path": str(home), "special_tokens_map_file": f"{home}/map.json"}
    (home / "tokenizer_config.json").write_text(json.dumps({"eos_token": "?", **places}))
    (home / "generation_config.json").write_text(json.dumps({"draft": {"model": str(home)}}))
    piece, trainer = b"\x0a\x03\x0a\x01a", b"\x0a\x09private-a\x18\x82\x01\x12\x09private-b"
    (home / "tokenizer.model").write_bytes(piece + b"\x12%c" % len(trainer) + trainer)
    mixture = f"--data.path {text} private-home/*.txt --data.weights 1 2"
    command(f"{INIT} {mixture} --data.tokenizer {home} --out {home}/out")
    [printed] = re.findall("sparseloco swarm (join .*)", capsys.readouterr().out)
    command("amend store --key key.pem --data.weights 2 1")
    stored = [path.read_bytes() for path in Path("store").rglob("*") if path.is_file()]
    assert not any(b"private-" in content for content in stored)
    assert open_store("store").file("tokenizer.model") == piece + b"\x12\x03\x18\x82\x01"

    command("join store")
    assert joined[0].data.path == (str(text), f"{home}/*.txt")
    monkeypatch.setenv("SPARSELOCO_CACHE", "on-another-machine")
    assert "Give --data.path a copy" in refusal(capsys, "join store")
    assert printed.endswith(f"--key key.pem --founder {swarm.keygen('key.pem')}")
    cli.main(["swarm", *shlex.split(printed)])
    assert joined[1].out == f"{home}/out"


@pytest.mark.parametrize("own_data", [False, True])
@pytest.mark.parametrize("path", ["text.txt", "*", "file://text.txt"])
def test_a_path_in_the_store_is_never_opened(capsys, monkeypatch, own_data, path):
    found({"data": {"path": [path]}}, own_data=own_data)
    monkeypatch.setattr(runs.lineage, "reopened", lambda *_: pytest.fail("Opened."))
    assert "Give --data.path" in refusal(capsys, "join store")


def test_a_bucket_that_the_store_names_is_trained_on_only_if_it_is_the_founders_data(
    capsys, monkeypatch, joined
):
    found({"data": {"path": ["s3://the-peers/private"]}}, own_data=True)
    private = data.open_corpus(data.DataConfig(path=("text.txt",)))
    monkeypatch.setattr(runs.lineage, "reopened", lambda *_: private)
    assert "not the founder's" in refusal(capsys, "join store")
    command("join store --data.path s3://the-peers/private")
    assert len(joined) == 1


def test_neither_a_tokenizers_name_nor_an_amendment_leads_a_peer_to_a_file(capsys, monkeypatch):
    found({"data": {"tokenizer": "private"}}, files={}, own_data=True)
    assert "--data.tokenizer" in refusal(capsys, "join store --data.path text.txt")
    store = open_store("store")
    moved = {"trainer": {"steps": 8, "sync_every": 2, "data": {"path": ["b"], "tokenizer": "c"}}}
    founder.steer(store, key_files.load("key.pem"), lambda day: day._replace(config=moved))
    config = runs.config_of(store)
    assert runs._amended(config, store.log.terms.config, moved) == config


def test_a_flag_of_join_is_held_to_the_swarm_as_it_is_amended(capsys, joined):
    found({"data": {"path": ["a", "b"], "weights": [1, 1]}}, own_data=True)
    command("amend store --key key.pem --steps 12")
    join = "join store --data.path text.txt"
    assert "steps is 12 there and 8 here" in refusal(capsys, f"{join} --steps 8")
    assert "Give one for each" in refusal(capsys, f"{join} --data.weights 3 4")
    command(f"{join} --steps 12")
    assert joined[0].data.weights == ()


@pytest.mark.parametrize(
    ("flags", "said"),
    [("--steps 100", "\nThe data will repeat with 5 or"), ("--steps 500", "Warning: .* 1 or more")],
)
def test_init_says_with_how_many_peers_the_data_repeats(capsys, flags, said):
    command(f"{INIT} --data.path text.txt --data.validation-fraction 0.02 --slots 5 {flags}")
    assert re.search(said, "\n" + capsys.readouterr().err)


def join_noting(words):
    with open("said", "w") as said, contextlib.redirect_stderr(said):
        command(words)


@pytest.mark.slow
def test_the_advice_to_a_diverged_peer_and_to_one_whose_devices_do_not_fit_works():
    def join(flags=""):
        words = f"join store --key key.pem --out a {flags}"
        return processes.ended(processes.start(join_noting, words)), Path("said").read_text()

    command(f"{INIT} --data.path text.txt --inner.learning-rate 5")
    status, said = join("--mesh.cpu-devices 8")
    assert (status, "show it fewer" in said, "--replicas" in said) == (2, True, False), said
    status, said = join("--mesh.cpu-devices 1")
    assert status == 1
    while status == 1:
        [advice] = re.findall("sparseloco swarm (.*)", said)
        command(f"{advice} --key key.pem")
        status, said = join("--mesh.cpu-devices 1")
    assert (status, folder.read_metrics(Path("a"))[-1]["step"]) == (0, 6), said
