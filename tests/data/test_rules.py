"""The tokens of known inputs, which a stored run relies on."""

import hashlib
from pathlib import Path

import numpy as np
import pytest

from sparseloco_jax.data import (
    DataConfig,
    open_corpus,
    replica_sequences,
    validation_sequences,
)
from tests.data import changed
from tests.data.samples import BOT, STOP, USER, S, opened, spelled

# The corpus's fingerprint, the tokenizer's, and a digest of some rows.
READ = {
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


@pytest.mark.parametrize("name", READ)
def test_the_same_files_give_the_same_rows(cases, name):
    assert read(DataConfig(**cases[name])) == READ[name]


def test_format_version_2_still_opens():
    corpus = opened(Path(__file__).parent / "shards_v2", sequence_length=16)
    assert corpus.train[:].tolist() == spelled(S, USER, "Hi", STOP, BOT, "Hello", STOP)
    assert corpus.validation[:].tolist() == spelled(S, USER, "2+2", STOP, BOT, "4", STOP)
    assert corpus.masked
