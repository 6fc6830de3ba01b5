import json

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest

from sparseloco_jax.data import DataConfig, load_tokenizer, prepare
from sparseloco_jax.data.chat import template
from sparseloco_jax.data.rows import Rows, Shape
from sparseloco_jax.data.sequences import Stream
from sparseloco_jax.data.tokens import UNCOUNTED
from sparseloco_jax.errors import UserError
from tests.data.samples import (
    BOT,
    END,
    STOP,
    TEMPLATE,
    USER,
    S,
    chat,
    opened,
    read,
    spelled,
    spelling_tokenizer,
    write_records,
)

TAGGED = TEMPLATE.replace(
    "{{ m.content }}<|stop|>",
    "{% if m.role == 'assistant' %}{% generation %}{{ m.content }}<|stop|>{% endgeneration %}"
    "{% else %}{{ m.content }}<|stop|>{% endif %}",
)
TWO_TURNS = chat("a", "bc", "d", "e")


def encoded(tmp_path, records, source=TEMPLATE):
    """All tokens, and those that count."""
    folder = spelling_tokenizer(tmp_path / "t", chat_template=source)
    stored = read(write_records(tmp_path / "a.jsonl", records), folder)
    return [t % UNCOUNTED for t in stored], [t for t in stored if t < UNCOUNTED]


@pytest.mark.parametrize("source", [TEMPLATE, TAGGED], ids=["plain", "tagged"])
def test_only_the_answers_count(tmp_path, caplog, source):
    messages = TWO_TURNS["messages"]
    records = [
        TWO_TURNS,
        {"prompt": messages[:3], "completion": messages[3:]},
        {"messages": [messages[0], messages[1] | {"weight": 0, "name": None}, *messages[2:]]},
        chat("unanswered"),
        {"prompt": "f", "completion": "g"},
    ]
    tokens, counted = encoded(tmp_path, records, source)
    two_turns = spelled(S, USER, "a", STOP, BOT, "bc", STOP, USER, "d", STOP, BOT, "e", STOP)
    assert tokens == 3 * two_turns + spelled(S, USER, "f", STOP, BOT, "g", STOP)
    assert counted == spelled("bc", STOP, *["e", STOP] * 3, "g", STOP)
    assert "left out: 1" in caplog.text


@pytest.mark.parametrize(
    ("source", "last"),
    [
        (
            TEMPLATE.replace("{{ m.c", "{{ '()' if loop.last and m.role != 'user' }}{{ m.c"),
            ["()e", STOP],
        ),
        (TEMPLATE.replace("{% endif %}", "{% else %}<|end|>{% endif %}"), ["e", STOP, "<|end|>"]),
    ],
    ids=["thinks only in its last turn", "ends the whole text"],
)
def test_answers_are_found_where_a_template_treats_the_last_turn_differently(
    tmp_path, source, last
):
    assert encoded(tmp_path, [TWO_TURNS], source)[1] == spelled("bc", STOP, *last)


def test_without_a_template_a_completion_continues_its_prompt(tmp_path):
    tokens, counted = encoded(tmp_path, [{"prompt": "ab", "completion": " c"}], None)
    assert (tokens, counted) == (spelled(S, "ab c", END), spelled(" c", END))
    with pytest.raises(UserError, match=r"line 1 is a conversation.*no chat template"):
        encoded(tmp_path, [TWO_TURNS], None)


def test_tools_choose_their_template_and_a_prompt_asks_for_an_answer(tmp_path):
    named = [
        {"name": "default", "template": TEMPLATE},
        {"name": "tool_use", "template": "{{ tools | tojson }}{{ tone }}" + TEMPLATE},
    ]
    record = chat("a", "b") | {"tools": '[{"x": "<"}]', "chat_template_kwargs": {"tone": "!"}}
    assert encoded(tmp_path, [record], named)[0][:14] == spelled('[{"x": "<"}]!', S)
    prompt = template.chat_prompt(load_tokenizer(tmp_path / "t"), chat("a")["messages"])
    assert prompt.tolist() == spelled(S, USER, "a", STOP, BOT)


def test_parquet_gives_the_same_as_json_with_either_type_of_message(tmp_path):
    expected = read(
        write_records(tmp_path / "a.jsonl", [TWO_TURNS]),
        folder := spelling_tokenizer(tmp_path / "t", chat_template=TEMPLATE),
    )
    for messages in (TWO_TURNS["messages"], list(map(json.dumps, TWO_TURNS["messages"]))):
        table = pyarrow.table({"prompt": ["unused"], "messages": [messages]})
        pyarrow.parquet.write_table(table, tmp_path / "a.parquet")
        assert read(tmp_path / "a.parquet", folder) == expected


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("{{ ''.__class__.__mro__[1].__subclasses__() }}", "unsafe"),
        ("{{ messages.append(1) }}", "unsafe"),
        ("{% include 'tokenizer.json' %}", "no loader"),
        ("{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}", "takes"),
        ("{{ 9 ** (9 ** 9) }}", "takes more than"),
        ("{{ 'x' * 2 ** 33 }}", "too much memory"),
        ("{% for a in range(99999) %}{{ 'x' * 99 }}{% endfor %}", "writes more than"),
        ("{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}", "recursion"),
        ("{{ raise_exception('Roles must alternate') }}", "Roles must alternate"),
        ("{% if %}", "Expected an expression"),
        ("{{ messages | length }}", "cannot be located"),
    ],
    ids=range(11),
)
def test_a_template_is_kept_within_bounds(tmp_path, monkeypatch, source, message):
    monkeypatch.setattr(template, "SECONDS", 0.2)
    with pytest.raises(UserError, match=f"a.jsonl, line 1: the chat template .*{message}"):
        encoded(tmp_path, [TWO_TURNS], source)


@pytest.mark.parametrize(
    ("records", "message"),
    [
        ([TWO_TURNS, {"messages": [{"from": "human", "value": "a"}]}], '"role" and "content"'),
        ([TWO_TURNS, chat(None, "b")], 'no "content"'),
        ([TWO_TURNS, {"messages": [{"role": "Assistant", "content": "a"}]}], "must be spelled"),
        ([TWO_TURNS, chat("\ud83d", "b")], "surrogate"),
        ([TWO_TURNS, {"prompt": "a", "completion": None}], "must be a string"),
        ([{"text": "a"}, TWO_TURNS], "--data.weights"),
    ],
)
def test_a_bad_record_is_refused_with_its_line(tmp_path, records, message):
    with pytest.raises(UserError, match=f"line 2.*{message}"):
        encoded(tmp_path, records)


def test_conversations_are_packed_and_held_out_whole(tmp_path, caplog):
    folder = spelling_tokenizer(tmp_path / "t", chat_template=TEMPLATE)
    answers = [f"{n}:" + "x" * (n % 9) for n in range(60)]
    raw = write_records(tmp_path / "a.jsonl", [chat("q", answer) for answer in answers])
    prepare([raw], tmp_path / "out", tokenizer=folder, validation_fraction=0.1)
    corpus = opened(tmp_path / "out", sequence_length=40)
    same = opened(raw, tokenizer=folder, sequence_length=40, validation_fraction=0.1)
    assert (corpus.fingerprint, caplog.text) == (same.fingerprint, "")
    found = []
    for tokens in (corpus.train, corpus.validation):
        rows = Rows(tokens, Shape(40, True, True))
        for row in map(rows.__getitem__, range(len(rows))):
            assert row.tokens[0] == S
            begins = (row.tokens[:-1] == S) & (row.tokens[1:] == USER)
            assert row.documents.tolist() == (np.cumsum(begins) - 1).tolist()
            each = (row.tokens[1:][row.counted & (row.documents == d)] for d in {*row.documents})
            found += map(corpus.tokenizer.decode, each)
    assert found == answers
    assert len(Rows(corpus.train, Shape(40))) < 25


def test_a_long_conversation_is_cut_with_a_warning_and_loses_no_token(tmp_path, caplog):
    folder = spelling_tokenizer(tmp_path / "t", chat_template=TEMPLATE)
    raw = write_records(tmp_path / "a.jsonl", [chat("q", "abcdefghijklmnopqrstuvw")] * 3)
    rows = Rows(opened(raw, tokenizer=folder).train, Shape(8, True))
    counted = [t for n in range(len(rows)) for t in rows[n].tokens[1:][rows[n].counted]]
    assert counted == 2 * spelled("abcdefghijklmnopqrstuvw", STOP)
    assert "sequence-length 28 would hold" in caplog.text


def test_plain_documents_are_told_apart_by_their_end_token(tmp_path):
    raw = write_records(tmp_path / "a.jsonl", [{"text": "ab"}] * 200)
    config = DataConfig(sequence_length=6, isolate_documents=True)
    row = Stream(opened(raw), config, seed=0, replica=0, replicas=1).row(0)
    assert bytes(row.tokens.tolist()) == b"ab\0ab\0a"
    assert (row.counted, row.documents.tolist()) == (None, [0, 0, 0, 1, 1, 1])


SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CONVERSATIONS = [
    chat("Name  1984 colours.", "Red,\n\n1. green 🙂", "¿Y más?", " 日本語\n", "And?", ""),
    {
        "messages": [
            {"role": "system", "content": "Be brief."},
            *chat("<|im_end|>", "\nA")["messages"],
        ]
    },
]


@pytest.mark.parity
@pytest.mark.parametrize("tagged", [False, True])
def test_tokens_and_masks_are_those_of_transformers(tmp_path, tagged):
    from transformers import AutoTokenizer

    theirs = AutoTokenizer.from_pretrained(SMOL)
    turn = "{{'<|im_start|>' + message['role'] + '\n' + message['content'] + '<|im_end|>' + '\n'}}"
    # transformers gives masks only for a template with tags, so it always gets this one.
    with_tags = theirs.chat_template.replace(
        turn,
        "{% if message.role == 'assistant' %}{{ '<|im_start|>assistant\n' }}{% generation %}"
        "{{ message.content + '<|im_end|>\n' }}{% endgeneration %}{% else %}"
        + turn
        + "{% endif %}",
    )
    load_tokenizer(SMOL).save(tmp_path)
    if tagged:
        (tmp_path / "chat_template.jinja").write_text(with_tags)
    for record in CONVERSATIONS:
        stored = read(write_records(tmp_path / "a.jsonl", [record]), tmp_path)
        expected = theirs.apply_chat_template(
            record["messages"], chat_template=with_tags, return_assistant_tokens_mask=True
        )
        assert theirs.apply_chat_template(record["messages"]).input_ids == expected.input_ids
        assert [t % UNCOUNTED for t in stored] == expected.input_ids
        assert [int(t < UNCOUNTED) for t in stored] == expected.assistant_masks
