"""What release ed5219e stored. It computed every number here, and none of them may change.

trainer-version-1.tar.gz is a swarm of one peer and 8 rounds, made by `swarm init` and `swarm join`
with --snapshot-every 2. The peer was killed once it had uploaded its payload of round 5.
"""

import json
import tarfile
from pathlib import Path

import jax
import numpy as np
import optax
import pytest

import sparseloco_jax as sl
from sparseloco_jax import cli
from sparseloco_jax.swarm.protocol import records
from sparseloco_jax.swarm.protocol.shared_state import ONE, Share
from sparseloco_jax.swarm.state.anchor import Anchor
from sparseloco_jax.transforms.method import Method
from tests.swarm import processes
from tests.swarm.simulation import key_of


def anchor_of(shapes, k):
    params = {name: jax.ShapeDtypeStruct(shape, np.float32) for name, shape in shapes.items()}
    sender = sl.error_feedback(optax.chain(sl.chunked_top_k(k), sl.quantize(2)))
    method = Method(optax.identity(), sender, optax.sgd(1.0))
    return Anchor(params, lambda _: method, {}), params, method.payloads(params)


def patterned(like):
    """An array of a payload, or of weights, that depends on no compressor and no generator."""
    count = np.arange(np.prod(like.shape), dtype=np.uint32).reshape(like.shape)
    noise, column = count * np.uint32(2654435761) >> 20, count % like.shape[-1]
    return {
        "int32": lambda: 4 * column + noise % 4,
        "uint8": lambda: noise % 4,
        "uint16": lambda: 0x700 + 16 * column + noise % 16,
        "float32": lambda: noise / 4096,
    }[like.dtype.name]().astype(like.dtype)


def short(hashes):
    return [hash[:16] for hash in hashes]


def test_a_large_model_keeps_its_name_and_its_parts():
    anchor, *_ = anchor_of({"embed": (32001, 1000), "layers": (7, 1024, 2816), "norm": (1000,)}, 64)
    found = anchor.model[:16], len(anchor.payload_limits), len(anchor.snapshot_limits)
    assert found == ("ef821a21bde1c8d1", 4, 13)


def test_payload_parts_snapshot_parts_and_the_average_keep_their_hashes():
    anchor, params, payloads = anchor_of({"a": (2112, 4096), "b": (64, 64)}, 1024)
    anchor.start(jax.tree.map(patterned, params))
    parts = anchor.dumps(jax.tree.map(patterned, payloads))
    assert anchor.model[:16] == "30a1dd0af0e60a4e"
    assert short(map(records.sha256, parts)) == ["567c57e3611db52f", "df49811eb4fff3ad"]
    assert short(anchor.hashes()) == ["b553f47aa8b46652", "8218090e7592f775", "01354710cba3f3e5"]
    anchor.apply([Share(parts.__getitem__, ONE // 3, ONE // 7)], [-15] * 6)
    assert short(anchor.hashes()) == ["691397373d01b4bc", "4e5be2d39db4fe70", "e6a955fb3e264d80"]


@pytest.fixture
def stored(tmp_path, monkeypatch):
    with tarfile.open(Path(__file__).with_name("trainer-version-1.tar.gz")) as archive:
        archive.extractall(tmp_path, filter="data")
    (tmp_path / "key.pem").write_bytes(key_of("sample").pem())
    monkeypatch.chdir(tmp_path)


def printed(capsys, words):
    capsys.readouterr()
    cli.main(words.split())
    return json.loads(capsys.readouterr().out)


def test_status_and_eval_read_a_trainers_bucket(stored, capsys):
    status = printed(capsys, "swarm status store --json")
    assert (status["round"], status["rounds"], status["peers"][0]["used"]) == (5, 8, 5)
    for words in "eval store", "eval store --data store":
        loss = printed(capsys, f"{words} --sequences 8 --json")["loss"]
        assert loss == pytest.approx(4.452859, abs=1e-4)


@pytest.mark.parametrize("command", ["eval", "report"])
def test_a_store_that_has_lost_its_terms_is_still_known_for_a_swarm(stored, capsys, command):
    Path("store/run.json").unlink()
    with pytest.raises(SystemExit, match="2"):
        cli.main([command, "store"])
    assert "damaged or missing: run.json" in capsys.readouterr().err


@pytest.mark.slow
def test_a_trainer_goes_on_from_its_journal_as_the_release_did(stored):
    words = ["swarm", "join", "store", "--key=key.pem", "--out=peer", "--log.sample-tokens=0"]
    assert processes.ended(processes.start(cli.main, words)) == 0
    rounds = list(map(json.loads, Path("peer/metrics.jsonl").read_text().splitlines()))[-2:]
    assert [r["train_loss"] for r in rounds] == pytest.approx([4.355332, 4.159271], abs=1e-3)


def test_verify_and_eval_name_a_payload_that_has_rotted(stored, capsys):
    assert printed(capsys, "swarm verify store --json")["damaged"] == {}
    [path] = Path("store/rounds/4/payloads").iterdir()
    path.write_bytes(path.read_bytes()[:-1] + b"?")
    for words in "swarm verify store", "eval store":
        with pytest.raises(SystemExit, match="2"):
            cli.main(words.split())
        assert f"damaged or missing: {path.relative_to('store')}." in capsys.readouterr().err
