import sys
from unittest import mock

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sparseloco_jax.data import (
    Corpus,
    DataConfig,
    load_tokenizer,
    open_corpus,
    order,
    replica_sequences,
    spans,
    validation_sequences,
)
from sparseloco_jax.data.sequences import Course, Stream
from sparseloco_jax.data.tokens import Tokens
from sparseloco_jax.errors import UserError

CONFIG = DataConfig(sequence_length=4, batch_size=2)


def counting(train, validation=9):
    """A corpus in which each token is its own position."""
    parts = np.array_split(np.arange(train), 3)
    return Corpus(Tokens(parts), Tokens([np.arange(validation)]), load_tokenizer("bytes"), "")


def starts(corpus, span, config=CONFIG, seed=0, replica=0, replicas=1):
    stream = replica_sequences(corpus, config, seed=seed, replica=replica, replicas=replicas)
    return [int(stream[i][0]) for i in span]


def test_an_item_is_consecutive_tokens_at_any_position():
    item = replica_sequences(counting(401), CONFIG, seed=0, replica=1, replicas=3)[10**15]
    assert item.dtype == np.int32
    assert item.tolist() == list(range(item[0], item[0] + 5))


def test_replicas_divide_the_corpus_for_ever_and_reshuffle_their_shares():
    corpus, seen = counting(401), []
    for replica, share in enumerate([34, 33, 33]):
        epochs = np.reshape(starts(corpus, range(3 * share), replica=replica, replicas=3), (3, -1))
        assert len({tuple(epoch) for epoch in epochs}) == 3
        assert len({frozenset(epoch) for epoch in epochs}) == 1
        seen += list(epochs[0])
    assert sorted(seen) == list(range(0, 400, 4))
    assert starts(corpus, range(20), seed=1) != starts(corpus, range(20))


def read_in_stages(corpus, config, stages):
    """The rows of each step, for stages that each have so many replicas and steps."""
    index, resizes = 0, ()
    for replicas, steps in stages:
        streams = [
            Stream(corpus, config, seed=3, replica=r, replicas=replicas) for r in range(replicas)
        ]
        for i in range(index, index := index + steps):
            yield [tuple(stream.row(i, Course((), resizes)).tokens) for stream in streams]
        resizes += ((index, replicas),)


def assert_all_before_any_repeat(steps, everything):
    seen = []
    for rows in steps:
        seen += rows
        assert len(set(seen)) == min(len(seen), len(everything))
    assert set(seen) == everything


STAGES = st.lists(st.tuples(st.integers(1, 6), st.integers(0, 40)), min_size=1, max_size=4)


@settings(max_examples=40)
@given(st.integers(60, 200), st.integers(1, 9), STAGES)
def test_all_rows_are_read_before_any_repeats_whatever_the_replicas(rows, block, stages):
    with mock.patch.multiple(order, OPEN_BLOCKS=3, block_rows=lambda *_: block):
        steps = read_in_stages(counting(4 * rows + 1), CONFIG, [*stages, (3, 70)])
        assert_all_before_any_repeat(steps, {tuple(range(4 * n, 4 * n + 5)) for n in range(rows)})


def test_a_resize_in_a_later_epoch_finishes_that_epoch():
    steps = read_in_stages(counting(481), CONFIG, [(4, 40), (3, 10), (5, 34)])
    read = np.reshape([row[0] for rows in steps for row in rows], (3, 120))
    assert np.sort(read).tolist() == [list(range(0, 480, 4))] * 3


def test_another_replica_count_continues_on_unseen_data():
    corpus = counting(401)
    before = [s for r in range(4) for s in starts(corpus, range(10), replica=r, replicas=4)]
    after = [s for r in range(2) for s in starts(corpus, range(20, 50), replica=r, replicas=2)]
    assert sorted(before + after) == list(range(0, 400, 4))


@pytest.mark.parametrize("size", [1, 1024, 1025, 999])
def test_a_range_too_large_for_a_table_is_still_permuted(monkeypatch, size):
    monkeypatch.setattr(order, "_TABLE_LIMIT", 0)
    read = [order.shuffled(index, size, 5) for index in range(size)]
    assert sorted(read) == list(range(size))
    assert size == 1 or abs(np.corrcoef(read, range(size))[0, 1]) < 0.1


def test_the_order_needs_no_grain(monkeypatch):
    monkeypatch.setitem(sys.modules, "grain", None)
    corpus = counting(2**18 + 9)
    stream = Stream(corpus, DataConfig(sequence_length=1), seed=0, replica=0, replicas=1)
    assert len({stream[i][0] for i in range(9)}) == 9


def test_validation_is_held_out_from_all_over_the_corpus():
    tokens = Tokens(np.array_split(np.arange(500_000), 7))
    held = tokens.spaced(0.1)
    train, validation = tokens.only(spans.minus(((0, 500_000),), held)), tokens.only(held)
    assert len(validation) == pytest.approx(50_000, abs=32)
    np.testing.assert_array_equal(np.sort(np.r_[train[:], validation[:]]), np.arange(500_000))
    rows = validation_sequences(Corpus(train, validation, None, ""), CONFIG, 50)
    assert rows.shape == (50, 5)
    assert set(rows[:, 0] // 100_000) == set(range(5))
    assert validation_sequences(counting(401), CONFIG, 50).shape == (2, 5)


def test_the_default_corpus_is_the_standard_library():
    corpus = open_corpus(DataConfig())
    assert 5e6 < len(corpus.train) < 3e7
    assert "def " in corpus.tokenizer.decode(corpus.validation[:50_000])


def test_a_missing_empty_or_short_corpus_is_refused(tmp_path):
    (tmp_path / "folder").mkdir()
    (tmp_path / "empty.txt").write_text("\n")
    (tmp_path / "short.txt").write_text("too little")
    for name, message in [
        ("missing", "does not exist"),
        ("folder", "no text"),
        ("empty.txt", "is empty"),
        ("short.txt", "too short"),
    ]:
        with pytest.raises(UserError, match=message):
            open_corpus(DataConfig(path=(str(tmp_path / name),)))
    with pytest.raises(UserError, match="one batch"):
        replica_sequences(counting(29), CONFIG, seed=0, replica=0, replicas=4)


@pytest.mark.parametrize(
    ("field", "value"), [("batch_size", 0), ("validation_fraction", 1.0), ("path", "one.txt")]
)
def test_a_bad_setting_is_named(field, value):
    with pytest.raises(UserError, match=f"data.{field}"):
        DataConfig(**{field: value})


@settings(max_examples=12)
@given(st.integers(40, 400), st.integers(2, 9), st.integers(1, 4))
def test_in_blocks_every_row_is_read_once_per_epoch_and_few_blocks_at_a_time(rows, block, replicas):
    seen = []
    with mock.patch.object(order, "OPEN_BLOCKS", 3):
        for replica in range(replicas):
            read = list(
                map(order.Share(rows, block, 7, replica, replicas).__getitem__, range(2 * rows))
            )
            size = len(set(read))
            assert sorted(read[:size]) == sorted(read[size : 2 * size]) == sorted(set(read))
            for at in range(0, size, 3 * block):
                assert len({row // block for row in read[at : min(at + 3 * block, size)]}) <= 3
            seen += read[:size]
    assert sorted(seen) == list(range(rows))
