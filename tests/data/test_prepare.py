import json
from pathlib import Path

import filelock
import numpy as np
import pytest

from sparseloco_jax.data import DataConfig, documents, prepare, sources
from sparseloco_jax.errors import UserError
from sparseloco_jax.training import lineage
from sparseloco_jax.training.config import Config
from tests.data.samples import as_bytes, json_lines, opened, prose, train_tokenizer

DOCUMENTS = prose(200)


@pytest.fixture
def raw(tmp_path, monkeypatch):
    monkeypatch.setattr(documents, "BATCH", 2000)
    monkeypatch.setenv("SPARSELOCO_CACHE", str(tmp_path / "cache"))
    (tmp_path / "raw").mkdir()
    (tmp_path / "raw" / "a.jsonl").write_text(json_lines([*DOCUMENTS[:150], ""]))
    (tmp_path / "raw" / "b.jsonl").write_text(json_lines(DOCUMENTS[150:]))
    return tmp_path / "raw"


def stored(folder, dtype="u1"):
    return np.concatenate([np.fromfile(f, dtype) for f in sorted(folder.glob("*.bin"))]).tolist()


def test_shards_hold_each_documents_tokens_and_record_their_tokenizer(raw, tmp_path):
    theirs, out = train_tokenizer(tmp_path / "bpe"), tmp_path / "out"
    index = prepare([raw], out, tokenizer=str(tmp_path / "bpe"), shard_tokens=2000)
    assert len(index.shard_tokens) > 2
    assert (index.documents, index.empty_documents) == (200, 1)
    assert stored(out, "<u2") == [t for text in DOCUMENTS for t in [*theirs.encode(text).ids, 1]]

    data = opened(out)
    assert data.tokenizer.encode("the anchor").tolist() == theirs.encode("the anchor").ids
    data.check_model(theirs.get_vocab_size(), pretrained=str(tmp_path / "bpe"))
    with pytest.raises(UserError, match=r"model\.vocab-size"):
        data.check_model(256)
    train_tokenizer(tmp_path / "other")
    (tmp_path / "other" / "tokenizer_config.json").write_text('{"eos_token": "<s>"}')
    with pytest.raises(UserError, match="not that of the model"):
        data.check_model(1000, pretrained=str(tmp_path / "other"))
    with pytest.raises(UserError, match="was prepared with the tokenizer"):
        opened(out, tokenizer=str(tmp_path / "other"))


@pytest.mark.parametrize("batches", [1, 4, 17, 21])
def test_an_interrupted_job_resumes_to_the_same_files(raw, tmp_path, batches):
    whole, resumed, calls = tmp_path / "whole", tmp_path / "resumed", []

    def interrupt(*progress):
        calls.append(progress)
        if len(calls) == batches:
            raise KeyboardInterrupt

    prepare([raw], whole, shard_tokens=3000)
    with pytest.raises(KeyboardInterrupt):
        prepare([raw], resumed, shard_tokens=3000, on_progress=interrupt)
    with pytest.raises(UserError, match="unfinished"):
        opened(resumed)
    finished = len(json.loads((resumed / "shards.json").read_text())["shard_tokens"])
    before = {f: f.stat().st_mtime_ns for f in sorted(resumed.glob("*.bin"))[:finished]}
    prepare([raw], resumed, shard_tokens=3000)
    assert stored(resumed) == as_bytes(DOCUMENTS)
    assert (resumed / "shards.json").read_bytes() == (whole / "shards.json").read_bytes()
    assert before == {f: f.stat().st_mtime_ns for f in before}


def test_mending_a_later_file_keeps_the_finished_shards(raw, tmp_path):
    (raw / "b.jsonl").write_text("{broken\n")
    with pytest.raises(UserError, match=r"b\.jsonl, line 1"):
        prepare([raw], tmp_path / "out", shard_tokens=3000)
    (raw / "b.jsonl").write_text(json_lines(DOCUMENTS[150:]))
    prepare([raw], tmp_path / "out", shard_tokens=3000)
    assert stored(tmp_path / "out") == as_bytes(DOCUMENTS)


def test_a_folder_in_use_or_with_other_contents_is_left_alone(raw, tmp_path):
    out = tmp_path / "out"
    assert prepare([raw], out) == prepare([raw], out)
    with pytest.raises(UserError, match="other files or settings"):
        prepare([raw / "a.jsonl"], out)
    with pytest.raises(UserError, match="something else"):
        prepare([raw / "a.jsonl"], raw)
    with filelock.FileLock(out / ".prepare.lock"), pytest.raises(UserError, match="Another"):
        prepare([raw], out)
    assert stored(out) == as_bytes(DOCUMENTS)


def test_damaged_or_newer_shards_are_refused(raw, tmp_path):
    out = tmp_path / "out"
    prepare([raw], out)
    (out / "tokens-00000.bin").write_bytes(b"short")
    with pytest.raises(UserError, match=r"tokens-00000\.bin"):
        opened(out)
    for content, message in [('{"version": 1}', "damaged"), ('{"version": 4}', "version 4")]:
        (out / "shards.json").write_text(content)
        with pytest.raises(UserError, match=message):
            opened(out)


def test_raw_cached_prepared_and_flat_files_are_one_corpus(raw, tmp_path, monkeypatch):
    tokens = np.array(as_bytes(DOCUMENTS))
    tokens.astype("<u2").tofile(tmp_path / "flat.BIN")
    np.save(tmp_path / "flat.npy", tokens)
    prepare([raw], tmp_path / "out")
    first = opened(raw)
    assert not (tmp_path / "cache").exists()
    monkeypatch.setattr(sources, "IN_MEMORY_BYTES", 100)
    with pytest.raises(UserError, match="out is prepared already"):
        opened(tmp_path)
    for path in (raw, tmp_path / "ou*", tmp_path / "flat.BIN", tmp_path / "flat.npy"):
        other = opened(path)
        assert other.fingerprint == first.fingerprint
        np.testing.assert_array_equal(other.train[:], first.train[:])
    assert list((tmp_path / "cache").rglob("*.bin"))
    (raw / "b.jsonl").write_text(json_lines([text.upper() for text in DOCUMENTS[150:]]))
    assert opened(raw).fingerprint != first.fingerprint


def test_token_files_that_do_not_fit_the_tokenizer_are_refused(tmp_path):
    np.arange(1000, dtype="<u2").tofile(tmp_path / "large.bin")
    np.ones(1000, "<u4").tofile(tmp_path / "wide.bin")
    np.save(tmp_path / "real.npy", np.ones(1000))
    np.save(tmp_path / "pickled.npy", np.array([{}]))
    for name, message in [
        ("large.bin", "position 256: token 256"),
        ("wide.bin", "token-dtype"),
        ("real.npy", "must be integers"),
        ("pickled.npy", "Cannot read"),
    ]:
        with pytest.raises(UserError, match=message):
            opened(tmp_path / name)
    assert set(opened(tmp_path / "wide.bin", token_dtype="uint32").train[:]) == {1}


def test_format_version_1_still_opens():
    data = opened(Path(__file__).parent / "shards_v1")
    assert data.tokenizer.decode(data.train[:]) == "Replicas train apart.\nThey "
    assert data.tokenizer.decode(data.validation[:]) == "meet again at the anchor.\n"


@pytest.mark.parametrize(
    ("path", "name", "value", "heeded"),
    [
        ("shards", "text_field", "body", True),
        ("shards", "text_field", "text", False),
        ("shards", "special_tokens", "tokens", False),
        ("shards", "token_dtype", "uint8", True),
        ("shards", "token_dtype", "uint32", False),
        ("a.jsonl", "text_field", "body", True),
        ("a.txt", "text_field", "body", False),
        ("a.txt", "token_dtype", "uint8", False),
        ("a.npy", "special_tokens", "text", False),
    ],
)
def test_a_flag_that_the_data_does_not_heed_is_refused(tmp_path, path, name, value, heeded):
    (tmp_path / "a.jsonl").write_text('{"body": "some words"}\n' * 99)
    (tmp_path / "a.txt").write_text("some words " * 99)
    np.save(tmp_path / "a.npy", np.arange(999) % 256)
    prepare([tmp_path / "a.jsonl"], tmp_path / "shards", text_field="body")
    data = DataConfig((str(tmp_path / path),), sequence_length=4, **{name: value})
    flagged = Config(data=data, sources={f"data.{name}": "flag"})
    # A file of settings may serve other data too, and a stored run must resume.
    corpus = lineage.opened(Config(data=data))
    lineage.opened(flagged, lineage.Known(corpus.fingerprint, {}), Config(data=data))
    if heeded:
        assert lineage.opened(flagged).fingerprint == corpus.fingerprint
    else:
        with pytest.raises(UserError, match=f"--data.{name.replace('_', '-')} cannot be honoured"):
            lineage.opened(flagged)


def test_plain_text_has_no_field_to_prepare(tmp_path):
    (tmp_path / "a.csv").write_text("title,body\na,b\n")
    with pytest.raises(UserError, match="--text-field cannot be honoured"):
        prepare([tmp_path / "a.csv"], tmp_path / "shards", text_field="body")
