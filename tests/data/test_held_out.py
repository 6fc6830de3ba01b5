"""No stretch of a file that is validated on was ever trained on, by a run or by its parents."""

import dataclasses
import json
import os
import re
import resource
from pathlib import PurePath

import numpy as np
import pytest
from hypothesis import assume, example, given, settings
from hypothesis import strategies as st

from sparseloco_jax.cli import stored_data
from sparseloco_jax.data import DataConfig, open_corpus, prepare, shards
from sparseloco_jax.data.formats import layouts
from sparseloco_jax.data.usage import Usage
from sparseloco_jax.errors import UserError
from sparseloco_jax.training import lineage
from sparseloco_jax.training.config import Config
from sparseloco_jax.training.storage import folder
from tests.data.samples import json_lines, opened, write_records
from tests.data.test_sequences import read_in_stages


def marks(name, count, first=0):
    """Each is in no other place, and two halves of different ones never make a whole one."""
    return [f"<{name}{n}={name}{n}>" for n in range(first, first + count)]


def marks_in(*arrays):
    text = "|".join(bytes(np.asarray(tokens, np.uint8)).decode() for tokens in arrays)
    return set(re.findall(r"<(\w+)=\1>", text))


def write(path, name, count=300):
    path.parent.mkdir(parents=True, exist_ok=True)
    texts = marks(name, count)
    path.write_text(json_lines(texts) if path.suffix == ".jsonl" else " ".join(texts))


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("files")
    for name, path in zip(
        "abcde",
        ["all/a.txt", "all/b.txt", "all/more/c.txt", "set/train.jsonl", "set/dev.jsonl"],
        strict=True,
    ):
        write(root / path, name, 250 + ord(name))
    (root / "link.txt").symlink_to(root / "all/b.txt")
    (root / "linked").symlink_to(root / "all/more")
    os.link(root / "all/a.txt", root / "hard.txt")
    for out, inputs in {
        "all": ["all"],
        "b": ["link.txt", "set/train.jsonl"],
        "set": ["set"],
    }.items():
        prepare(
            [root / name for name in inputs],
            root / f"shards-{out}",
            validation_fraction=0.1,
            shard_tokens=3000,
        )
    return root


RAW = ["all", "all/a.txt", "all/more", "link.txt", "linked", "hard.txt", "set", "set/*.jsonl"]
PREPARED = ["shards-all", "shards-b", "shards-set"]


def some(names):
    return st.lists(st.sampled_from(names), min_size=1, max_size=3)


RUNS = st.tuples(
    st.sampled_from(["init", "branch"]),
    st.one_of(
        st.tuples(some([*RAW, *PREPARED, "set/dev.jsonl"]), st.just(True)),
        st.tuples(some(RAW) | some(PREPARED), st.just(False)),
    ),
    st.sampled_from([None, 0.05, 0.3]),
)


@pytest.mark.slow
@settings(max_examples=40)
@given(st.lists(RUNS, min_size=1, max_size=3))
@example([("init", (["all", "all/a.txt"], True), None)])
@example([("init", (["shards-all", "shards-b"], False), None)])
@example([("init", (["all"], False), 0.05), ("init", (["all"], False), 0.3)])
@example(
    [
        ("init", (["all"], False), None),
        ("init", (["set"], False), None),
        ("branch", (["shards-all"], False), 0.3),
    ]
)
def test_what_a_run_validates_on_was_never_trained_on(root, tmp_path_factory, runs):
    trained, held, parent = set(), set(), None
    for how, (paths, mixed), fraction in runs:
        data = DataConfig(
            tuple(str(root / path) for path in paths),
            validation_fraction=fraction,
            sequence_length=32,
            batch_size=1,
            weights=(1.0,) * len(paths) * mixed,
        )
        config = Config(str(out := tmp_path_factory.mktemp("run")), data=data, **{how: parent})
        try:
            corpus = lineage.opened(config)
        except UserError as error:
            assume(not re.search("is left to|keeps its validation split", str(error)))
            raise
        folder.describe(config, corpus)
        steps = read_in_stages(corpus, data, [(2, 5), (3, 5)])
        trained |= marks_in(corpus.train[:], *(row for rows in steps for row in rows))
        held |= (validated := marks_in(corpus.validation[:]))
        assert validated
        assert not held & trained

        # Resuming, `eval` and a swarm's peers have only what is stored, and must agree.
        theirs = lineage.Known("", {"inherited": corpus.usage.without_places().stored()})
        for known in (lineage.known_in(out), theirs):
            again = lineage.reopened(data, known)
            assert again.fingerprint == corpus.fingerprint
            assert marks_in(again.validation[:]) == validated
        parent = str(out)


def test_a_mixture_of_a_folder_and_its_file_loses_only_what_is_held_out(root):
    corpus = opened(root / "all", root / "all/a.txt", weights=(1, 1), validation_fraction=0.1)
    everything = marks_in(opened(root / "all", whole=True).validation[:])
    assert len(everything - marks_in(corpus.train[:], corpus.validation[:])) <= 3
    with pytest.raises(UserError, match=r"Nothing of .*dev\.jsonl is left to train on"):
        opened(root / "set", root / "set/dev.jsonl", weights=(1, 1))


def test_a_file_that_has_grown_keeps_its_split_and_one_that_has_changed_is_refused(tmp_path):
    write(path := tmp_path / "a.txt", "a")
    config = DataConfig((str(path),), sequence_length=8, validation_fraction=0.1)
    parent = open_corpus(config)
    for more in (10, 300):
        write(path, "a", 300 + more)
        child = open_corpus(config, past=parent.usage)
        assert not marks_in(child.validation[:]) & marks_in(parent.train[:], child.train[:])
        assert not marks_in(child.train[:]) & marks_in(parent.validation[:])
    assert "a400" in marks_in(child.train[:])
    path.write_text(" ".join(reversed(marks("a", 300))))
    with pytest.raises(UserError, match=r"left to validate on.*earlier versions"):
        open_corpus(config, past=parent.usage)


def test_an_exported_model_is_a_parent_too(root, tmp_path):
    data = DataConfig((str(root / "all"),), sequence_length=8)
    folder.describe(config := Config(str(tmp_path), data=data), parent := lineage.opened(config))
    (export := tmp_path / "export").mkdir()
    for name, content in stored_data.usage_file(str(tmp_path)).items():
        (export / name).write_bytes(content)
    data = dataclasses.replace(data, validation_fraction=0.3)
    child = lineage.opened(Config(init=str(export), data=data))
    assert marks_in(child.validation[:]) == marks_in(parent.validation[:])


@pytest.mark.parametrize("suffix", [".txt", ".jsonl"])
@pytest.mark.parametrize("more", [10, 300])
def test_a_file_that_has_grown_is_known_without_its_place(tmp_path, suffix, more):
    write(first := tmp_path / f"a{suffix}", "a")
    write(grown := tmp_path / f"b{suffix}", "a", 300 + more)
    parent = opened(first, validation_fraction=0.1)
    config = DataConfig((str(grown),), sequence_length=8, validation_fraction=0.3)
    child = open_corpus(config, past=parent.usage.without_places())
    assert not marks_in(child.validation[:]) & marks_in(parent.train[:], child.train[:])
    assert not marks_in(child.train[:]) & marks_in(parent.validation[:])


def test_a_model_on_the_hub_is_a_parent_too(root, tmp_path, monkeypatch):
    data = DataConfig((str(root / "all"),), sequence_length=8)
    content = lineage.usage_file((parent := open_corpus(data)).usage)[folder.USAGE]
    (path := tmp_path / "fetched").write_bytes(content)
    monkeypatch.setattr("huggingface_hub.hf_hub_download", lambda model, name: path)
    data = dataclasses.replace(data, validation_fraction=0.3)
    child = lineage.opened(Config(init="someone/tuned", data=data))
    assert marks_in(child.validation[:]) == marks_in(parent.validation[:])


def test_data_that_a_run_held_out_whole_can_be_measured_on(root):
    config = DataConfig((str(root / "set/dev.jsonl"),), sequence_length=8)
    corpus = open_corpus(config, past=opened(root / "set").usage, trains=False)
    assert not len(corpus.train)
    assert set() < marks_in(corpus.validation[:]) <= {f"e{n}" for n in range(400)}


def test_a_peer_with_data_of_its_own_keeps_to_the_founders_split(root):
    founders = opened(root / "all")
    files = lineage.for_peers(founders)
    known = lineage.known_to_swarm({"corpus": founders.fingerprint, "files": files}, files.get)
    own = DataConfig(
        (str(root / "all/more"), str(root / "set/train.jsonl")), validation_fraction=0.6
    )
    peers = lineage.reopened(own, known)
    assert not marks_in(peers.train[:], founders.train[:]) & marks_in(
        peers.validation[:], founders.validation[:]
    )


def test_records_that_are_kept_whole_are_held_out_whole(tmp_path):
    paths = [
        write_records(
            tmp_path / f"{name}.jsonl",
            [{"input_ids": [first + n] * (2 + n % 5)} for n in range(100)],
        )
        for name, first in [("a", 0), ("b", 100)]
    ]
    corpus = opened(tmp_path, paths[0], weights=(1, 1), validation_fraction=0.1)
    assert not {*corpus.train[:]} & {*corpus.validation[:]}
    assert {*corpus.train[:], *corpus.validation[:]} == set(range(200))


def test_equal_files_are_not_deduplicated(tmp_path):
    for name in ("train.jsonl", "validation.jsonl"):
        write(tmp_path / name, "a")
    config = DataConfig((str(tmp_path),), sequence_length=8)
    corpus = open_corpus(config, past=open_corpus(config).usage)
    assert len(marks_in(corpus.train[:])) == len(marks_in(corpus.validation[:])) == 300


def test_a_damaged_list_of_what_is_held_out_is_named():
    with pytest.raises(UserError, match="here has a damaged list"):
        Usage.from_stored([["a", "b", 1, [[0]], []]], "here")


@pytest.mark.parametrize(
    "line",
    [
        "train.jsonl | dev.jsonl eval.jsonl Dev-00001-of-00002.parquet eval/a.json | test.jsonl",
        "a.jsonl | a_dev.jsonl a.eval.jsonl devset.jsonl held-out.json holdout/x.json myVal.pq |",
        "train/test_driven.jsonl | train/dev.jsonl eval/train.jsonl evaluation/x.pq | tests/a.json",
        "training_data.jsonl | training_data_eval.jsonl development.jsonl | test_set.jsonl",
        "devices.jsonl interval.jsonl software-development.jsonl evaluate.json latest.json | |",
        "train_val.jsonl | | test.jsonl",
        "train_000.bin | dev_000.bin eval0.npy |",
        "wiki.train.tokens prepare.py | wiki.valid.tokens dev.txt | wiki.test.tokens",
        "book.txt blood_test.txt | book_dev.txt eval/a.txt | test.txt",
        "train.py eval.py dev/a.py tests/b.py requirements-dev.txt tests/c.txt | |",
    ],
)
def test_a_name_says_what_a_file_is_for(line):
    groups = zip(("train", "validation", "test"), line.split("|"), strict=True)
    named = {
        PurePath("/dev/eval", name): split for split, group in groups for name in group.split()
    }
    plain = {path for path in named if path.suffix in (".txt", ".py", ".tokens")}
    assert dict(zip(named, layouts.splits([*named], plain), strict=True)) == named


@pytest.mark.parametrize("suffix", [".jsonl", ".txt", ".npy"])
def test_files_named_dev_and_eval_are_never_trained_on(tmp_path, suffix):
    (raw := tmp_path / "raw").mkdir()
    for name in ("train", "dev", "eval"):
        if suffix == ".npy":
            np.save(raw / name, np.frombuffer("".join(marks(name, 99)).encode(), np.uint8))
        else:
            write(raw / f"{name}{suffix}", name, 99)
    (raw / f"alias{suffix}").symlink_to(raw / f"dev{suffix}")
    os.link(raw / f"eval{suffix}", raw / f"copy{suffix}")
    corpora = [opened(raw), opened(f"{raw}/*")]
    if suffix != ".npy":
        prepare([raw], tmp_path / "out")
        for name in ("train", "dev", "eval"):
            prepare([raw / f"{name}{suffix}"], tmp_path / "each" / name)
        corpora += [opened(tmp_path / "out"), opened(tmp_path / "each/*")]
    for corpus in corpora:
        assert marks_in(corpus.train[:]) == {f"train{n}" for n in range(99)}
        assert len(marks_in(corpus.validation[:])) == 2 * 99


def test_there_may_be_more_token_files_and_shards_than_descriptors(tmp_path, monkeypatch):
    monkeypatch.setattr("sparseloco_jax.data.documents.BATCH", 1)
    monkeypatch.setattr(os, "fsync", lambda _: None)
    (tmp_path / "flat").mkdir()
    for n in range(100):
        np.save(tmp_path / f"flat/{n:03}.npy", np.full(20, n + 1))
        np.full(20, n + 1, "<u2").tofile(tmp_path / f"flat/{n:03}.bin")
    write(tmp_path / "a.jsonl", "a", 100)
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (len(os.listdir("/dev/fd")) + 40, limits[1]))
    try:
        index = prepare([tmp_path / "a.jsonl"], tmp_path / "out", shard_tokens=1)
        flat, prepared = (opened(tmp_path / n, whole=True).validation[:] for n in ("flat", "out"))
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    assert flat.tolist() == np.repeat(np.arange(1, 101), 40).tolist()
    assert len(index.shard_tokens) == len(marks_in(prepared)) == 100


@pytest.mark.parametrize("large", [False, True])
@pytest.mark.parametrize("sums", ["kept", "missing", "altered"])
def test_an_altered_shard_gives_no_token(tmp_path, monkeypatch, large, sums):
    monkeypatch.setattr(shards, "BLOCK", 256)
    monkeypatch.setattr(shards, "CHECKED_AT_ONCE", 0 if large else 2**20)
    write(tmp_path / "a.txt", "a")
    prepare([tmp_path / "a.txt"], out := tmp_path / "out")
    whole = (shard := out / "tokens-00000.bin").read_bytes()
    altered = whole[:1000] + b"?" + whole[1001:]
    if sums == "missing":
        shard.with_suffix(".sums").unlink()
    elif sums == "altered":
        digest = shards.hashlib.sha256(altered).hexdigest()
        shard.with_suffix(".sums").write_bytes(shards.block_sums([altered], digest))
    in_use = opened(out).train
    assert bytes(in_use[990:1010].tolist()) == whole[990:1010]
    (tmp_path / "new").write_bytes(altered)
    (tmp_path / "new").replace(shard)
    for read in (lambda: in_use[990:1010], lambda: opened(out).train[990:1010]):
        with pytest.raises(UserError, match=r"tokens-00000\.bin is damaged or altered"):
            read()


def test_a_peer_refuses_a_shard_that_was_altered_with_its_checksums(tmp_path, monkeypatch):
    monkeypatch.setattr(shards, "CHECKED_AT_ONCE", 0)
    write(tmp_path / "a.txt", "a")
    index = prepare([tmp_path / "a.txt"], out := tmp_path / "out")
    founders = open_corpus(config := DataConfig((str(out),)))
    files = lineage.for_peers(founders)
    known = lineage.known_to_swarm({"corpus": founders.fingerprint, "files": files}, files.get)
    assert lineage.reopened(config, known).fingerprint == founders.fingerprint

    (shard := out / "tokens-00000.bin").write_bytes(altered := shard.read_bytes()[::-1])
    shard.with_suffix(".sums").write_bytes(sums := shards.hashlib.sha256(altered).digest())
    index.other_sha256["tokens-00000.sums"] = shards.hashlib.sha256(sums).hexdigest()
    index.write(out)
    with pytest.raises(UserError, match="is altered"):
        lineage.reopened(config, known)


def test_an_index_whose_files_do_not_add_up_is_damaged(tmp_path):
    write(tmp_path / "a.txt", "a")
    prepare([tmp_path / "a.txt"], tmp_path / "out")
    index = json.loads((path := tmp_path / "out/shards.json").read_text())
    path.write_text(json.dumps(index | {"file_tokens": [5]}))
    with pytest.raises(UserError, match="is damaged"):
        opened(tmp_path / "out")
