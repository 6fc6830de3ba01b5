import collections
import dataclasses

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sparseloco_jax.data import DataConfig, open_corpus, order, prepare
from sparseloco_jax.data.sequences import Stream, course_at
from sparseloco_jax.errors import UserError
from sparseloco_jax.training.state import Position
from tests.data.samples import TEMPLATE, chat, spelling_tokenizer, write_records

WEIGHTS = st.lists(st.sampled_from([0, 0.001, 0.3, 1, 7]), min_size=4, max_size=4).filter(any)


@settings(max_examples=25)
@given(WEIGHTS, WEIGHTS, st.integers(0, 9))
def test_turns_follow_the_weights_and_read_each_corpus_in_order(first, second, replica):
    turns, had = order.Turns([(0, first), (333, second)], 5, replica), [0] * 4
    for weights, span in [(first, range(333)), (second, range(333, 733))]:
        before = np.array(had)
        for corpus, number in map(turns.__getitem__, span):
            assert number == had[corpus]
            assert weights[corpus]
            had[corpus] += 1
        np.testing.assert_allclose((had - before) / len(span), weights / np.sum(weights), atol=0.01)


@pytest.fixture(scope="module")
def config(tmp_path_factory):
    """Corpus n has only tokens from 100 n to 100 n + 99, and no two rows alike."""
    folder, random = tmp_path_factory.mktemp("mixture"), np.random.default_rng(0)
    for n, name in enumerate(("web", "code")):
        np.save(folder / f"{name}.npy", 100 * n + random.integers(0, 100, 9000))
    paths = str(folder / "web.npy"), str(folder / "code.npy")
    return DataConfig(paths, sequence_length=8, batch_size=4, weights=(3, 1), reweight=("25:1,4",))


def rows(config, span, replica=0, replicas=2, course=None):
    stream = Stream(open_corpus(config), config, seed=1, replica=replica, replicas=replicas)
    return [tuple(stream.row(i, course).tokens) for i in span]


def corpora(rows):
    return collections.Counter(int(row[0]) // 100 for row in rows)


def test_weights_change_at_their_step_and_no_row_is_read_twice(config):
    assert list(open_corpus(config).mixed) == ["web", "code"]
    first, second = (rows(config, range(200), replica) for replica in range(2))
    assert (corpora(first[:100]), corpora(first[100:])) == ({0: 75, 1: 25}, {0: 20, 1: 80})
    assert len({*first, *second}) == 400
    assert rows(config, reversed(range(90, 110))) == first[90:110][::-1]


def test_new_weights_leave_the_past_as_it_was(config):
    amended = config.reweighted(10, (0, 1))
    assert amended.reweight == ("10:0,1",)
    assert rows(amended, range(40)) == rows(config, range(40))
    assert corpora(rows(amended, range(40, 200))) == {1: 160}
    assert config.reweighted(30, (1, 0)).reweight == ("25:1,4", "30:1,0")


@pytest.mark.parametrize(
    "stages", [[(2, 4), (1, 4)], [(1, 4), (2, 12)], [(3, 8), (1, 4), (2, 16)], [(2, 4), (2, 20)]]
)
def test_weights_change_at_their_step_whatever_the_replicas_and_the_batch_size(config, stages):
    config, at, read = config.reweighted(0, (1, 0)).reweighted(7, (0, 1)), Position(), []
    config = config.reweighted(12, (1, 1))
    for replicas, size in stages:
        config = dataclasses.replace(config, batch_size=size)
        for _ in range(9):
            course = course_at(config, at.sequences, at.step, at.changes, at.resizes)
            for replica in range(replicas):
                span = range(at.sequences, at.sequences + size)
                read += (batch := rows(config, span, replica, replicas, course))
                halves = {0: size // 2, 1: size // 2}
                assert corpora(batch) == (halves if at.step >= 12 else {int(at.step >= 7): size})
            at = at.after(1, config)
        epochs = Stream(open_corpus(config), config, seed=1, replica=0, replicas=replicas).epochs
        assert epochs(at.sequences, course)["code"] == pytest.approx(corpora(read)[1] / 1102)
        at = dataclasses.replace(at, resizes=(*at.resizes, (at.sequences, replicas)))
    assert len(set(read)) == len(read)


@pytest.mark.parametrize("read", [0, 7, 60])
def test_a_slot_that_was_seldom_read_has_the_weights_of_the_step(config, read):
    config = config.reweighted(0, (1, 0)).reweighted(25, (0, 1))
    for step, corpus in [(24, 0), (25, 1), (90, 1)]:
        batch = rows(config, range(read, read + 4), course=course_at(config, read, step))
        assert corpora(batch) == {corpus: 4}


def test_text_joins_prepared_conversations_and_takes_their_tokenizer(tmp_path):
    folder = spelling_tokenizer(tmp_path / "t", chat_template=TEMPLATE)
    talk = write_records(tmp_path / "talk.jsonl", [chat("a", "b")] * 9)
    prepare([talk], tmp_path / "shards", tokenizer=folder)
    (tmp_path / "a.txt").write_text("x" * 999)
    paths = str(tmp_path / "a.txt"), str(tmp_path / "shards")
    config = DataConfig(paths, sequence_length=8, batch_size=2, weights=(1, 1))
    stream = Stream(open_corpus(config), config, seed=0, replica=0, replicas=1)
    assert sorted(stream.row(i).counted.sum() for i in range(4)) == [2, 2, 8, 8]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"weights": (0, 0)}, "not all 0"),
        ({"weights": (1, -1)}, "at least 0"),
        ({"weights": (1,), "reweight": ()}, "one for each"),
        ({"weights": ()}, "Give data.weights"),
        ({"reweight": ("9:1",)}, "2 weights"),
        ({"reweight": ("9:1,1", "9:1,2")}, "after 9"),
        ({"reweight": ("soon",)}, "not 'soon'"),
        ({"reweight": ("9:nan,1",)}, "at least 0"),
        ({"names": ("a", "a")}, "different name"),
    ],
)
def test_a_bad_mixture_is_refused(config, changes, message):
    with pytest.raises(UserError, match=message):
        open_corpus(dataclasses.replace(config, **changes))
