"""The data of runs and shards that ed5219e (rules 1) and 0783f1b (rules 2) stored.

Those releases computed every fingerprint and digest here.
"""

import hashlib
import json
import os
import re
import shutil
from pathlib import Path

import numpy as np
import pytest

from sparseloco_jax.cli import stored_data
from sparseloco_jax.data import (
    DataConfig,
    documents,
    open_corpus,
    prepare,
    replica_sequences,
    validation_sequences,
)
from sparseloco_jax.data.files import stamps
from sparseloco_jax.data.tokenizer import load_tokenizer
from sparseloco_jax.data.usage import Usage
from sparseloco_jax.errors import UserError
from sparseloco_jax.legacy import runs, shards
from sparseloco_jax.training import lineage
from sparseloco_jax.training.config import Config
from tests.data import changed
from tests.data.samples import (
    BOT,
    STOP,
    USER,
    S,
    as_bytes,
    json_lines,
    opened,
    spelled,
)
from tests.data.test_held_out import marks_in, write

HERE = Path(__file__).parent
# The fingerprint by rules 1 and by rules 2, and a digest of some rows by rules 2.
RELEASED = {
    "zero byte": (
        "b6fc8cb08238266764840f78013966a2fc71f440baba9d81b166bf532450f7f7",
        "dbff6da0100d7ffbbdae032850a059e3a1831a1adc6e9d12544aaea9918cbe3d",
        "6ab2eb9340d7c7f8",
    ),
    "special text": (
        "63273e980f1b311d9c0d76b3724959cc4605df2f5c53251bc9e072a12636f889",
        "a93de48498d6317ebfaea56363db638b6b3eacabf0bcbc84b70f5c197bcd9450",
        "5aa91235939e733e",
    ),
    "added tokens": (
        "63273e980f1b311d9c0d76b3724959cc4605df2f5c53251bc9e072a12636f889",
        "1fc78ad580c32a0f81a24a67f66b60d6317d958f6e6efe32dc592045dcd47605",
        "2cf2448e6bd9e01c",
    ),
    "splits": (
        "90c35d94e30571938254973c68cd60c3961eda2c6051971fe333732f2dc73919",
        "0349a663da7a02269f133b08186103cfd441c8c4a08d80fc64f03fb706f815fb",
        "44c588ab50875e5d",
    ),
    "header": (
        "6b9a8ef5a5f89e1e48ac5e1044ce2aa147ccac3e92ef3b8217a80ca0e8d0f193",
        "72da251173ef2b73017c0c654e1cbae3d89b6a599b051591fc565f8078372925",
        "f966c164392a79ac",
    ),
    "order": (
        "8303fe589cace8c2de15127b2989072ec6f416f7c278f4516e8ad92ace086a73",
        "8303fe589cace8c2de15127b2989072ec6f416f7c278f4516e8ad92ace086a73",
        "fcc6f88714771919",
    ),
}
TOLD = "differently from the one that began this run"


@pytest.fixture(scope="module")
def cases(tmp_path_factory):
    return changed.write(tmp_path_factory.mktemp("changed"))


def resumed(config, rules, fingerprint):
    values = {"path": config.path} | (
        {"special_tokens": "auto", "reading": 2} if rules == 2 else {}
    )
    return lineage.reopened(config, lineage.Known(fingerprint, runs.data_notes({"data": values})))


def rows(corpus, config):
    stream = replica_sequences(corpus, config, seed=3, replica=1, replicas=2)
    read = [*(stream[i] for i in range(0, 4000, 40)), *validation_sequences(corpus, config, 8)]
    return hashlib.sha256(np.array(read, "<i4").tobytes()).hexdigest()[:16]


@pytest.mark.parametrize(("name", "rules"), [*((name, 2) for name in RELEASED), ("order", 1)])
def test_a_run_whose_tokens_are_unchanged_reads_them_as_it_did(cases, caplog, name, rules):
    config, fingerprint = DataConfig(**cases[name]), RELEASED[name][rules - 1]
    corpus = resumed(config, rules, fingerprint)
    again = lineage.reopened(config, lineage.Known(corpus.fingerprint, corpus.notes))
    expected = RELEASED[name][2] if rules == 2 else "fc0f95acf0333c72"
    assert [(c.fingerprint, rows(c, config)) for c in (corpus, again)] == [
        (fingerprint, expected)
    ] * 2
    assert TOLD not in caplog.text


@pytest.mark.parametrize("name", [name for name in RELEASED if name != "order"])
def test_a_run_of_the_first_rules_goes_on_with_todays_tokens_and_says_so_once(cases, caplog, name):
    config, fingerprint = DataConfig(**cases[name]), RELEASED[name][0]
    corpus = resumed(config, 1, fingerprint)
    notes = json.loads(json.dumps(corpus.notes))
    again = lineage.reopened(config, lineage.Known(fingerprint, notes))
    assert (corpus.fingerprint, again.fingerprint) == (fingerprint, fingerprint)
    assert rows(corpus, config) == rows(again, config)
    assert caplog.text.count(TOLD) == 1
    # Rules 1 held out the last 2%.
    today = open_corpus(config, hold_out_all=True).validation[:].tolist()
    train, held = corpus.train[:].tolist(), corpus.validation[:].tolist()
    assert (train, held) == (today[: len(train)], today[-len(held) :])
    assert len(train) + len(held) <= len(today)
    assert (
        resumed(
            DataConfig(**cases["order" if name == "header" else "header"]), 1, fingerprint
        ).fingerprint
        != fingerprint
    )


@pytest.mark.parametrize(
    ("paths", "rules", "fingerprint", "held"),
    [
        (
            ["dev.jsonl", "train.jsonl"],
            2,
            "aec0bdd0721398677d62f36e189bb1b5a174b945649a573929ffb2b9be448dc6",
            ("train", 290),
        ),
        (["."], 2, "29680842f3f766436e6f1202966f7484cb261344efc69deb655f82f14086a533", ("val", 0)),
        (
            ["."],
            1,
            "2f9e3a165a9ab8cef071b97b2485235b1e1e2d3a1b28e430dcfe87ab4bcf8cd4",
            ("val", 282),
        ),
    ],
)
def test_a_run_that_trained_on_dev_stops_and_keeps_its_validation_text(
    tmp_path, paths, rules, fingerprint, held
):
    for name in ("dev", "train", "val"):
        write(tmp_path / f"{name}.jsonl", name)
    config = DataConfig(tuple(str(tmp_path / path) for path in paths), sequence_length=8)
    corpus, (name, first) = resumed(config, rules, fingerprint), held
    assert corpus.fingerprint == fingerprint
    assert marks_in(corpus.validation[:]) == {f"{name}{n}" for n in range(first, 300)}
    assert marks_in(corpus.train[:]) == {
        f"train{n}" for n in range(289 if name == "train" else 300)
    }
    trained_then = {290: 10153, 0: 10360, 282: 14641}[first]
    position = runs.position(
        {"version": rules, "position": {"sequences": trained_then}}, corpus.notes
    )
    assert position["sequences"] == pytest.approx(len(corpus.train), abs=1)
    write(tmp_path / "dev.jsonl", "other")
    assert resumed(config, rules, fingerprint).fingerprint != fingerprint


def test_a_run_with_no_list_hands_its_split_to_exports_and_resumed_children(tmp_path):
    for name in ("dev", "train"):
        write(tmp_path / f"{name}.jsonl", name)
    data = DataConfig((f"{tmp_path}/dev.jsonl", f"{tmp_path}/train.jsonl"), sequence_length=8)
    fingerprint = "aec0bdd0721398677d62f36e189bb1b5a174b945649a573929ffb2b9be448dc6"
    load_tokenizer("bytes").save((out := tmp_path / "run") / "tokenizer")
    values = Config(data=data).to_dict()
    values["data"]["reading"] = 2
    (out / "run.json").write_text(
        json.dumps({"version": 2, "config": values, "corpus": fingerprint})
    )
    exported = json.loads(stored_data.usage_file(str(out))["usage.json"])["files"]

    write(other := tmp_path / "other.txt", "other")
    child = Config(str(tmp_path / "child"), init=str(out), data=DataConfig((str(other),)))
    of_child = lineage.opened(child, lineage.Known("", {}), stored=child).usage
    for past in (Usage.from_stored(exported, ""), of_child):
        held = marks_in(open_corpus(data, past=past).validation[:])
        assert held == {f"train{n}" for n in range(290, 300)}


def test_a_mixture_that_trained_on_its_validation_text_stops_that(tmp_path):
    for name in ("dev", "train"):
        write(tmp_path / f"{name}.jsonl", name)
    paths = str(tmp_path / "[dt]*"), str(tmp_path / "dev.jsonl")
    fingerprint = "006bd875f2813e866f2c7c4ba26b20872a98a7c07e9573a8f89f564ee5ec7104"
    corpus = resumed(DataConfig(paths, sequence_length=8, weights=(1, 1)), 2, fingerprint)
    assert corpus.fingerprint == fingerprint
    assert {"train299", "dev299"} <= marks_in(corpus.validation[:])
    assert not marks_in(corpus.validation[:]) & marks_in(corpus.train[:])


@pytest.mark.parametrize(("suffix", "tagged"), [(".jsonl", False), (".parquet", True)])
def test_conversations_that_give_other_tokens_keep_their_split(tmp_path, suffix, tagged):
    path, tokenizer = changed.conversations(tmp_path, suffix, tagged)
    config = DataConfig((path,), tokenizer, sequence_length=256, validation_fraction=0.5)
    fingerprint = "6d8cd60823f4a4aba22fc80c99d9d74d80a8bd9b898d01898fa15336ed95e6c7"
    corpus = resumed(config, 2, fingerprint)
    train, held = (
        set(map(int, re.findall(r"#(\d+)#", corpus.tokenizer.decode(tokens[:]))))
        for tokens in (corpus.train, corpus.validation)
    )
    assert corpus.fingerprint == fingerprint != open_corpus(config).fingerprint
    assert (held, train) == ({*range(67, 134), *range(215, 300)}, {*range(67), *range(134, 215)})


def test_a_run_whose_record_is_now_refused_is_told_how_to_go_on(tmp_path):
    path, tokenizer = changed.conversations(tmp_path, ".jsonl", False)
    Path(path).write_text(Path(path).read_text().replace("{", '{"label": false, ', 1))
    config = DataConfig((path,), tokenizer, sequence_length=256, validation_fraction=0.5)
    with pytest.raises(UserError, match=r"line 1: its label is false.* --branch RUN"):
        resumed(config, 2, "6d8cd60823f4a4aba22fc80c99d9d74d80a8bd9b898d01898fa15336ed95e6c7")


def as_version_1(folder, **changes):
    index = json.loads((folder / "shards.json").read_text()) | changes | {"version": 1}
    fields = json.loads((HERE / "shards_v1/shards.json").read_text())
    (folder / "shards.json").write_text(json.dumps({name: index[name] for name in fields}))
    for path in folder.glob("*.sums"):
        os.remove(path)


def test_a_job_that_version_1_left_unfinished_is_finished(tmp_path, monkeypatch):
    files = load_tokenizer("bytes").files()
    assert shards.inputs_digest([], "text", files).startswith("080cbcbff8b44599")
    monkeypatch.setattr(documents, "BATCH", 100)
    (raw := tmp_path / "a.jsonl").write_text(json_lines(texts := ["zzz"] + ["some text"] * 30))

    def interrupt(done, total, tokens):
        if tokens > 150:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        prepare([raw], out := tmp_path / "out", shard_tokens=50, on_progress=interrupt)
    as_version_1(out, inputs=shards.inputs_digest(stamps([raw]), "text", files))
    assert prepare([raw], out, shard_tokens=50).largest_token == ord("z")
    assert opened(out, whole=True).validation[:].tolist() == as_bytes(texts)


def test_shards_of_version_1_fit_a_tokenizer_that_has_since_gained_tokens(cases, tmp_path):
    folder = cases["added tokens"]["tokenizer"]
    prepare(cases["added tokens"]["path"], tmp_path, tokenizer=cases["special text"]["tokenizer"])
    shutil.copy(Path(folder, "tokenizer_config.json"), tmp_path)
    as_version_1(tmp_path)
    for corpus in (opened(tmp_path), opened(tmp_path, tokenizer=folder)):
        assert corpus.fingerprint == RELEASED["special text"][1]
        corpus.check_model(262, pretrained=folder)


def test_format_version_2_still_opens():
    corpus = opened(HERE / "shards_v2", sequence_length=16)
    assert corpus.train[:].tolist() == spelled(S, USER, "Hi", STOP, BOT, "Hello", STOP)
    assert corpus.validation[:].tolist() == spelled(S, USER, "2+2", STOP, BOT, "4", STOP)
    assert corpus.masked
