"""What was stored by earlier reading rules keeps its tokens, and new data gets the new ones."""

import hashlib
import json
from pathlib import Path

import numpy as np
import pytest

from sparseloco_jax.data import (
    DataConfig,
    documents,
    load_tokenizer,
    open_corpus,
    prepare,
    replica_sequences,
    validation_sequences,
)
from sparseloco_jax.data.documents import Job
from sparseloco_jax.data.prepare import write_shards
from sparseloco_jax.training.config import Config
from tests.data import changed
from tests.data.samples import BOT, STOP, USER, S, as_bytes, json_lines, opened, spelled

# From the first release: the corpus's fingerprint, the tokenizer's, and a digest of some rows.
RELEASED = {
    "zero byte": ("b6fc8cb082382667", "bytes", "45b23ee4f17ca24e"),
    "special text": ("63273e980f1b311d", "325fa27c110e8a01", "3fe8ecb76a5d1ec6"),
    "added tokens": ("63273e980f1b311d", "325fa27c110e8a01", "3fe8ecb76a5d1ec6"),
    "splits": ("90c35d94e3057193", "bytes", "16b5607fd78d5d8e"),
    "header": ("6b9a8ef5a5f89e1e", "5ad427f5492b518e", "3b0b5d2a3dc59af1"),
    "order": ("8303fe589cace8c2", "bytes", "fc0f95acf0333c72"),
}
SECOND_RULES = {
    "zero byte": ("dbff6da0100d7ffb", "bytes", "6ab2eb9340d7c7f8"),
    "special text": ("a93de48498d6317e", "325fa27c110e8a01", "5aa91235939e733e"),
    "added tokens": ("1fc78ad580c32a0f", "5d0a34a5a07f960d", "2cf2448e6bd9e01c"),
    "splits": ("0349a663da7a0226", "bytes", "44c588ab50875e5d"),
    "header": ("72da251173ef2b73", "5ad427f5492b518e", "f966c164392a79ac"),
    "order": ("8303fe589cace8c2", "bytes", "fcc6f88714771919"),
}


@pytest.fixture(scope="module")
def cases(tmp_path_factory):
    return changed.write(tmp_path_factory.mktemp("changed"))


def read(config):
    corpus = open_corpus(config)
    stream = replica_sequences(corpus, config, seed=3, replica=1, replicas=2)
    rows = [*(stream[i] for i in range(0, 4000, 40)), *validation_sequences(corpus, config, 8)]
    digest = hashlib.sha256(np.array(rows, "<i4").tobytes()).hexdigest()
    return corpus.fingerprint[:16], corpus.tokenizer.fingerprint[:16], digest[:16]


@pytest.mark.parametrize("name", RELEASED)
def test_a_stored_run_reads_its_data_as_it_did(cases, name):
    stored = Config.from_stored({"data": cases[name]})
    resumed = Config.from_dict({"data": cases[name]}).inheriting(stored).data.resolved()
    assert read(resumed) == RELEASED[name]
    assert read(DataConfig(**cases[name]).resolved()) == SECOND_RULES[name] != RELEASED[name]


def test_a_job_of_the_first_rules_is_finished_by_them(tmp_path, monkeypatch):
    assert Job([], load_tokenizer("bytes", 1)).digest().startswith("080cbcbff8b44599")
    monkeypatch.setattr(documents, "BATCH", 100)
    (raw := tmp_path / "a.jsonl").write_text(json_lines(texts := ["zero\0byte"] * 30))

    def interrupt(done, total, tokens):
        if tokens > 150:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        write_shards(Job([raw], load_tokenizer("bytes", 1)), tmp_path / "out", 0.02, 50, interrupt)
    prepare([raw], tmp_path / "out", shard_tokens=50)
    assert opened(tmp_path / "out", whole=True).validation[:].tolist() == as_bytes(texts)
    released = json.loads((Path(__file__).parent / "shards_v1/shards.json").read_text())
    assert json.loads((tmp_path / "out/shards.json").read_text()).keys() == released.keys()


def test_shards_of_the_first_rules_fit_a_tokenizer_that_has_since_gained_tokens(cases, tmp_path):
    folder, pages = cases["added tokens"]["tokenizer"], Path(cases["added tokens"]["path"][0])
    write_shards(Job([pages / "a.jsonl"], load_tokenizer(folder, 1)), tmp_path)
    for corpus in (opened(tmp_path), opened(tmp_path, tokenizer=folder)):
        assert corpus.fingerprint.startswith(RELEASED["added tokens"][0])
        corpus.check_model(262, pretrained=folder)


def test_format_version_2_still_opens():
    corpus = opened(Path(__file__).parent / "shards_v2", sequence_length=16)
    assert corpus.train[:].tolist() == spelled(S, USER, "Hi", STOP, BOT, "Hello", STOP)
    assert corpus.validation[:].tolist() == spelled(S, USER, "2+2", STOP, BOT, "4", STOP)
    assert corpus.masked
