import json
from itertools import groupby

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest

from sparseloco_jax.data import DataConfig, load_tokenizer, prepare
from sparseloco_jax.data.chat import template
from sparseloco_jax.data.documents import Job, token_batches
from sparseloco_jax.data.rows import Rows, Shape
from sparseloco_jax.data.sequences import Stream
from sparseloco_jax.data.tokens import UNCOUNTED, Tokens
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


def encoded(tmp_path, records, source=TEMPLATE, **options):
    """All tokens, and those that count."""
    folder = spelling_tokenizer(tmp_path / "t", chat_template=source)
    stored = read(write_records(tmp_path / "a.jsonl", records), folder, **options)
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


def written(tmp_path, record, source):
    """Each document as text, with what is learnt in brackets."""
    tokenizer = load_tokenizer(spelling_tokenizer(tmp_path / "t", chat_template=source))
    (batch,) = token_batches(Job([write_records(tmp_path / "a.jsonl", [record])], tokenizer))

    def text(counts, tokens):
        spelt = (
            tokenizer.special.get(t % UNCOUNTED) or tokenizer.decode([t % UNCOUNTED])
            for t in tokens
        )
        return ("[{}]" if counts else "{}").format("".join(spelt).replace("|", ""))

    runs = (
        groupby(d.tolist(), lambda t: t < UNCOUNTED)
        for d in np.split(batch.tokens, batch.starts[1:])
    )
    return ["".join(text(*run) for run in document).removeprefix("<s>") for document in runs]


def body(text):
    return TEMPLATE.replace("{{ m.content }}", text)


def talk(*messages, **fields):
    """A string stands for a user's message, and a dict without a role for the assistant's."""
    turns = ({"role": "user", "content": m} if isinstance(m, str) else m for m in messages)
    return {"messages": [{"role": "assistant"} | turn for turn in turns], **fields}


def only(*roles):
    return TEMPLATE.replace("in messages", f"in messages if m.role in {roles}")


SYSTEM = {"role": "system", "content": "s"}
YES, THINKS = {"content": "y"}, {"content": "y", "reasoning_content": "r"}
CALL = {"tool_calls": [{"function": {"name": "f", "arguments": '{"k":"v","n":12}'}}]}
RESULT = {"role": "tool", "content": '{"x": 1}'}
TOOL = {"name": "f", "description": "d", "parameters": {"properties": {"key": {}}}}
CALLS = "{{ m.content }}{% for c in m.tool_calls %}{{ c.function.name }}ARGUMENTS{% endfor %}"
CALLED = '<user>q<stop><bot>[f{"k": "v", "n": 12}<stop>]'
STRIPS = "{{ m.content.split('</think>') | last }}"
THOUGHT = "{% if m.reasoning_content %}({{ m.reasoning_content }}){% endif %}"
INSIDE = "<user>q<stop><bot>[<think>\nr\n</think>\n\ny<stop>]"
PUT_RIGHT = {
    "system": (
        talk(SYSTEM, "q", YES),
        only("user", "assistant"),
        ["<user>s\n\nq<stop><bot>[y<stop>]"],
    ),
    "system that the template refuses": (
        talk(SYSTEM, "q", YES),
        "{{ raise_exception('no') if messages[0].role == 'system' }}" + TEMPLATE,
        ["<user>s\n\nq<stop><bot>[y<stop>]"],
    ),
    "developer": (
        talk(SYSTEM | {"role": "developer"}, "q", YES),
        only("system", "user", "assistant"),
        ["<user>s<stop><user>q<stop><bot>[y<stop>]"],
    ),
    "a switch in the system message": (
        talk(SYSTEM | {"content": "s /no_think"}, "q", YES),
        body("{{ m.content.replace('/no_think', '') | trim }}"),
        ["<user>s<stop><user>q<stop><bot>[y<stop>]"],
    ),
    "a template that takes only parts": (
        talk("q", YES),
        body("{% for part in m.content %}{{ part.text }}{% endfor %}"),
        ["<user>q<stop><bot>[y<stop>]"],
    ),
    "reasoning": (talk("q", THINKS), body("{{ m.content | trim }}"), [INSIDE]),
    "reasoning, stripped": (talk("q", THINKS), body(STRIPS), [INSIDE]),
    "<think>, stripped": (
        talk("q", {"content": "<think>y</think>y"}),
        body(STRIPS),
        ["<user>q<stop><bot>[<think>y</think>y<stop>]"],
    ),
    "<think>, for a template with a field": (
        talk("q", {"content": "<think>r</think>y"}),
        body(THOUGHT + STRIPS),
        ["<user>q<stop><bot>[(r)y<stop>]"],
    ),
    "reasoning that is switched off": (
        talk("q", THINKS),
        body("{{ m.thinking if enable_thinking }}{{ m.content }}"),
        ["<user>q<stop><bot>[ry<stop>]"],
    ),
    "earlier reasoning": (
        talk("q", THINKS, "p", {"content": "z", "reasoning_content": "t"}),
        body("{% if loop.last %}" + THOUGHT + "{% endif %}{{ m.content }}"),
        [
            "<user>q<stop><bot>y<stop><user>p<stop><bot>[(t)z<stop>]",
            "<user>q<stop><bot>[(r)y<stop>]",
        ],
    ),
    **{
        f"arguments {way}": (talk("q", CALL), body(CALLS.replace("ARGUMENTS", way)), [CALLED])
        for way in (
            "{{ c.function.arguments | tojson }}",
            "{{ c.function.arguments }}",
            "{{ '' + c.function.arguments + '' }}",
        )
    },
    "a result under another role, and quoted": (
        talk("q", RESULT, YES),
        only("user", "assistant", "ipython").replace(
            "m.content", "m.content | tojson if m.role == 'ipython' else m.content"
        ),
        ['<user>q<stop><user>{"x": 1}<stop><bot>[y<stop>]'],
    ),
    "tags that leave out the reasoning": (
        talk("q", THINKS),
        TAGGED.replace("{% generation", THOUGHT + "{% generation"),
        ["<user>q<stop><bot>[(r)y<stop>]"],
    ),
    "tags that leave out the end of turn": (
        talk("q", YES),
        TAGGED.replace("<|stop|>{% endgeneration %}", "{% endgeneration %}<|stop|>"),
        ["<user>q<stop><bot>[y<stop>]"],
    ),
    "no end of turn": (
        talk("q", YES, "p", YES),
        TEMPLATE.replace("<|stop|>", ""),
        ["<user>q<bot>[y<user>]p<bot>[y</s>]"],
    ),
    "a null answer among others": (
        talk("q", {"content": None}, "p", YES),
        TEMPLATE,
        ["<user>q<stop><bot><stop><user>p<stop><bot>[y<stop>]"],
    ),
}


@pytest.mark.parametrize("case", PUT_RIGHT)
def test_what_a_template_would_lose_is_put_right(tmp_path, case):
    record, source, expected = PUT_RIGHT[case]
    assert written(tmp_path, record, source) == expected


@pytest.mark.parametrize(
    ("record", "source", "lost"),
    [
        (
            talk({"role": "narrator", "content": "y"}, "q", YES),
            only("user", "assistant"),
            "narrator",
        ),
        (talk("q", RESULT, YES), only("user", "assistant"), "role 'tool'"),
        (talk("q", CALL), TEMPLATE, "tool call"),
        (talk("q", CALL), body(CALLS.replace("ARGUMENTS", "")), "tool call.*'k'"),
        (talk("q", CALL | {"content": "f"}), body("{{ m.tool_calls or m.content }}"), "text"),
        (talk("q", YES, tools=[TOOL]), TEMPLATE, "tools"),
        (talk("q", YES, tools=[TOOL]), "{{ tools[0].function.name }}" + TEMPLATE, "tools"),
        (talk("a < b", YES), body("{{ m.content | e }}"), "role 'user'"),
        (talk("question", YES), body("{{ m.content[:4] }}"), "role 'user'"),
    ],
    ids=range(9),
)
def test_what_cannot_be_put_right_is_refused(tmp_path, record, source, lost):
    with pytest.raises(UserError, match=f"a.jsonl, line 1: .* leaves out or changes .*{lost}"):
        written(tmp_path, record, source)


@pytest.mark.parametrize(
    ("source", "ends"),
    [
        (TEMPLATE + "{{ eos_token if not add_generation_prompt }}", [STOP, END]),
        (TEMPLATE.replace("<|stop|>", ""), [USER]),
        # As in gpt-oss, what closes an earlier turn also closes the reasoning.
        (
            body("{{ m.thinking + '<|stop|>' if m.thinking }}{{ m.content }}").replace(
                "<|stop|>{% endfor", "{{ eos_token if loop.last else '<|stop|>' }}{% endfor"
            ),
            [END],
        ),
    ],
    ids=range(3),
)
def test_a_turn_ends_with_what_is_learnt_after_its_last_word(tmp_path, source, ends):
    tokenizer = load_tokenizer(spelling_tokenizer(tmp_path / "t", chat_template=source))
    assert template.turn_ends(tokenizer) == ends


def test_an_answer_keeps_a_token_that_marks_no_turn_and_any_message_if_asked(tmp_path):
    assert encoded(tmp_path, [chat("a", "b<|end|>")])[1] == spelled("b", "<|end|>", STOP)
    counted = encoded(tmp_path, [chat("a", "b<|stop|>c")], special_tokens="tokens")[1]
    assert counted == spelled("b", STOP, "c", STOP)


@pytest.mark.parametrize("mode", ["auto", "text"])
def test_a_special_token_in_a_message_is_text(tmp_path, mode):
    tokens, counted = encoded(tmp_path, [chat("<s>", "a<|stop|>b")], special_tokens=mode)
    assert tokens == spelled(S, USER, "<s>", STOP, BOT, "a<|stop|>b", STOP)
    assert counted == spelled("a<|stop|>b", STOP)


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
        ("{{ messages | length }}", "leaves out"),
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
        ([TWO_TURNS, chat("\ud83d", "b")], "surrogate"),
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


@pytest.mark.parametrize("seed", range(20))
def test_each_answer_of_a_long_conversation_is_learnt_once_and_after_its_question(seed):
    rng, length = np.random.default_rng(seed), 16
    talks = [
        rng.integers(1, 30, 2 * rng.integers(1, 5)) // rng.integers(1, 5) + 1 for _ in range(9)
    ]
    turns, starts = np.concatenate(talks), np.cumsum([0, *map(sum, talks)])[:-1]
    # Each token is its own place.
    asks = np.repeat(np.arange(len(turns)) % 2 == 0, turns)
    rows = Rows(
        Tokens([np.arange(len(asks)) + UNCOUNTED * asks], True, starts), Shape(length, True)
    )
    seen_from = {}
    for row in map(rows.__getitem__, range(len(rows))):
        assert row.counted.any()
        for token in row.tokens[1:][row.counted].tolist():
            assert token not in seen_from
            seen_from[token] = row.tokens[0]
    assert [*seen_from] == np.flatnonzero(~asks).tolist()
    edges = np.cumsum([0, *turns])
    for asked, answered, end in zip(edges[::2], edges[1::2], edges[2::2], strict=False):
        if end - asked <= length + 1:
            assert seen_from[end - 1] <= asked
        assert seen_from[answered] <= max(asked, answered - length // 4)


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
        # transformers reads a special token that a message spells as that token.
        path = write_records(tmp_path / "a.jsonl", [record])
        stored = read(path, tmp_path, special_tokens="tokens")
        expected = theirs.apply_chat_template(
            record["messages"], chat_template=with_tags, return_assistant_tokens_mask=True
        )
        assert theirs.apply_chat_template(record["messages"]).input_ids == expected.input_ids
        assert [t % UNCOUNTED for t in stored] == expected.input_ids
        assert [int(t < UNCOUNTED) for t in stored] == expected.assistant_masks


@pytest.mark.parametrize("nested", [False, True])
def test_the_documents_that_an_answer_draws_on_are_kept_or_refused(tmp_path, nested):
    given = {"documents": [{"title": "t", "text": "the source"}]}
    records = [chat("a", "b") | ({"chat_template_kwargs": given} if nested else given)]
    source = "{% for d in documents or [] %}{{ d.text }}{% endfor %}" + TEMPLATE
    tokens, counted = encoded(tmp_path, records, source)
    assert (tokens[:10], counted) == (spelled("the source"), spelled("b", STOP))
    with pytest.raises(UserError, match=r"line 1: .* leaves out or changes the documents"):
        encoded(tmp_path, records)
