import collections
import dataclasses

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sparseloco_jax.data import DataConfig, open_corpus, order, prepare
from sparseloco_jax.data.sequences import Stream
from sparseloco_jax.errors import UserError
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


def rows(config, span, replica=0, replicas=2, jumps=()):
    stream = Stream(open_corpus(config), config, seed=1, replica=replica, replicas=replicas)
    return [tuple(stream.row(i, jumps).tokens) for i in span]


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


def test_with_fewer_replicas_the_weights_still_change_at_their_step(config):
    """After 10 steps of two replicas, one goes on as if it had read 80 rows."""
    before = [row for replica in range(2) for row in rows(config, range(40), replica)]
    after = rows(config, range(80, 240), replicas=1, jumps=((40, 80),))
    assert (corpora(after[:60]), corpora(after[60:])) == ({0: 45, 1: 15}, {0: 20, 1: 80})
    assert not {*before} & {*after}


@pytest.mark.parametrize("counts", [(2, 1), (1, 2), (3, 1, 2)])
def test_other_replica_counts_repeat_no_row_after_the_weights_have_changed(config, counts):
    config, read, index, jumps = config.reweighted(1, (0, 1)), [], 0, ()
    for n, replicas in enumerate(counts):
        if n:
            index = -(-index * counts[n - 1] // replicas)
            jumps += ((60 * n, index),)
        for replica in range(replicas):
            read += rows(config, range(index, index + 60), replica, replicas, jumps)
        index += 60
    assert len(set(read)) == len(read) == 60 * sum(counts)
    assert corpora(read)[0] == 3 * counts[0]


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
