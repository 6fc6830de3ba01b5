"""Every spelling of a record gives the same conversation."""

import json

import pyarrow
import pyarrow.parquet
import pytest

from sparseloco_jax.data.records import read_records
from sparseloco_jax.errors import UserError
from tests.data.samples import write_records


def says(role, content, **fields):
    return {"role": role, "content": content, **fields}


def text(words, kind="text"):
    return {"type": kind, "text": words}


def parts(role, *values):
    return {"role": role, "parts": list(values)}


def shared(*turns):
    return [{"from": who, "value": value} for who, value in turns]


def conversations(tmp_path, records, kind="json"):
    path = write_records(tmp_path / "a.jsonl", records)
    if kind == "parquet":
        columns = {name: [r.get(name) for r in records] for one in records for name in one}
        pyarrow.parquet.write_table(pyarrow.table(columns), path := tmp_path / "a.parquet")
    return [r and (r.messages, r.variables) for r in read_records(path, kind, "text")]


SYSTEM, ASK, ANSWER = CHAT = [says("system", "s"), says("user", "q\nx"), says("assistant", "a")]
SHARED = shared(("system", "s"), ("human", "q\nx"), ("gpt", "a"))
CHATS = {
    "roles": {"messages": [says("System", "s"), says(" HUMAN", "q\nx"), says("model", "a")]},
    "parts": {"messages": [SYSTEM, says("user", [text("q\n"), "x"]), says("assistant", text("a"))]},
    "nulls": {"text": None, "messages": [m | {"tool_calls": None, "name": None} for m in CHAT]},
    "empty fields": {
        "messages": [m | {"tool_calls": [], "thinking": ""} for m in CHAT],
        "tools": "",
    },
    "JSON text": {"messages": json.dumps(CHAT)},
    "system column": {"system_prompt": "s", "messages": [ASK, ANSWER]},
    "system twice": {"system": "s", "messages": CHAT},
    "answer column": {"messages": [SYSTEM, ASK], "response": "a"},
    "ShareGPT": {"conversations": SHARED},
    "columns": {"conversations": {key: [m[key] for m in SHARED] for key in ("from", "value")}},
    "LangChain": {
        "messages": [{"type": "system", "content": "s"}, ASK, {"type": "ai", "content": "a"}]
    },
    "Anthropic": {"system": [text("s")], "messages": [ASK, says("assistant", [text("a")])]},
    "Gemini": {
        "systemInstruction": {"parts": [{"text": "s"}]},
        "contents": [{"parts": [{"text": "q\nx"}]}, parts("model", {"text": "a"})],
    },
    "responses": {
        "instructions": "s",
        "input": "q\nx",
        "output": [says("assistant", [text("a", "output_text")], type="message")],
    },
    "refusal": {"messages": [SYSTEM, ASK, says("assistant", None, refusal="a")]},
    "Alpaca": {"system": "s", "instruction": "q", "input": "x", "output": "a", "history": []},
    "passage": {"system": "s", "question": "q", "passage": "x", "answer": "a"},
    "pandas": {"text": float("nan"), "messages": CHAT, "system": float("nan")},
    "Dolly": {"system": "s", "instruction": "q", "context": "x", "response": "a"},
    "OpenOrca": {"system_prompt": "s", "question": "q\nx", "response": "a"},
    "completion": {"system": "s", "prompt": "q\nx", "completion": "a"},
    "history": {"system": "s", "history": [["q\nx", "a"]], "query": "q\nx", "response": "a"},
}


@pytest.mark.parametrize("name", CHATS)
def test_a_chat_is_read_however_it_is_spelled(tmp_path, name):
    expected = CHAT + [ASK, ANSWER] * (name == "history")
    assert conversations(tmp_path, [CHATS[name]]) == [(expected, {})]


ARGUMENTS, RESULT = {"pier": "north"}, {"metres": 2}
FUNCTION = {"name": "tide", "description": "d", "parameters": {"properties": {"pier": {}}}}
TOOL = {"type": "function", "function": FUNCTION}
CALL = {"id": "1", "type": "function", "function": {"name": "tide", "arguments": ARGUMENTS}}
AS_TEXT = {"id": "1", "name": "tide", "arguments": json.dumps(ARGUMENTS)}
CALLS = says("assistant", "", reasoning_content="r", tool_calls=[CALL])
GIVES = says("tool", json.dumps(RESULT), tool_call_id="1")
AGENTS = {
    "OpenAI": {
        "tools": json.dumps([TOOL]),
        "messages": [
            ASK,
            says("assistant", None, reasoning="r", tool_calls=[{"id": "1", "function": AS_TEXT}]),
            GIVES | {"content": RESULT},
        ],
    },
    "functions": {
        "functions": [FUNCTION],
        "messages": [
            ASK,
            says("assistant", None, thinking="r", function_call=AS_TEXT),
            GIVES | {"role": "function"},
        ],
    },
    "responses": {
        "tools": [{"type": "function", **FUNCTION}],
        "messages": [
            ASK,
            {"type": "reasoning", "summary": [text("r", "summary_text")]},
            AS_TEXT | {"type": "function_call", "id": "item", "call_id": "1"},
            {"type": "function_call_output", "call_id": "1", "output": json.dumps(RESULT)},
        ],
    },
    "Anthropic": {
        "tools": [{"name": "tide", "description": "d", "input_schema": FUNCTION["parameters"]}],
        "messages": [
            ASK,
            says(
                "assistant",
                [
                    {"type": "thinking", "thinking": "r", "signature": "x"},
                    {"type": "tool_use", "id": "1", "name": "tide", "input": ARGUMENTS},
                ],
            ),
            says(
                "user",
                [
                    {
                        "type": "tool_result",
                        "tool_use_id": "1",
                        "content": [text(json.dumps(RESULT))],
                    }
                ],
            ),
        ],
    },
    "Gemini": {
        "tools": [{"functionDeclarations": [FUNCTION]}],
        "contents": [
            parts("user", {"text": "q\nx"}),
            parts(
                "model",
                {"text": "r", "thought": True},
                {"functionCall": {"id": "1", "name": "tide", "args": ARGUMENTS}},
            ),
            parts("user", {"functionResponse": {"id": "1", "response": RESULT}}),
        ],
    },
    "ShareGPT": {
        "tools": json.dumps([FUNCTION]),
        "conversations": [
            *shared(("human", "q\nx")),
            {"from": "function_call", "value": json.dumps(AS_TEXT), "thinking": "r"},
            {"from": "observation", "value": json.dumps(RESULT), "tool_call_id": "1"},
        ],
    },
}


@pytest.mark.parametrize("name", AGENTS)
def test_tools_and_reasoning_are_read_however_they_are_spelled(tmp_path, name):
    assert conversations(tmp_path, [AGENTS[name]]) == [([ASK, CALLS, GIVES], {"tools": [TOOL]})]


def test_a_table_lends_no_record_the_fields_of_another(tmp_path):
    def record(key):
        call = {"function": {"name": "tide", "arguments": {key: "north"}}}
        tool = {"name": "tide", "parameters": {"properties": {key: {"type": "string"}}}}
        return {"messages": [ASK, says("assistant", None, tool_calls=[call])], "tools": [tool]}

    records = [record("pier"), record("port"), {"messages": CHAT}, CHATS["Alpaca"]]
    assert conversations(tmp_path, records, "parquet") == conversations(tmp_path, records)


def test_a_table_may_hold_content_as_json(tmp_path):
    content = pyarrow.array([json.dumps("q\nx"), json.dumps([text("a")])], pyarrow.json_())
    turns = pyarrow.StructArray.from_arrays([["user", "assistant"], content], ["role", "content"])
    table = pyarrow.table({"messages": pyarrow.ListArray.from_arrays([0, 2], turns)})
    pyarrow.parquet.write_table(table, tmp_path / "a.parquet")
    assert next(read_records(tmp_path / "a.parquet", "parquet", "text")).messages == [ASK, ANSWER]


@pytest.mark.parametrize(
    "flag", [{"weight": 0}, {"train": False}, {"loss": False}, {"masked": True}]
)
def test_an_answer_can_be_left_unlearnt(tmp_path, flag):
    ((messages, _),) = conversations(tmp_path, [{"messages": [ASK, ANSWER | flag]}])
    assert messages == [ASK, ANSWER | {"weight": 0}]


def test_a_record_whose_answer_is_null_or_empty_is_an_empty_one(tmp_path):
    records = [
        {"messages": None},
        {"messages": []},
        {"messages": [ASK, says("assistant", None)]},
        {"prompt": "q", "completion": None},
        {"instruction": "q", "input": None, "output": ""},
    ]
    assert conversations(tmp_path, records) == [""] * 5


def test_the_first_text_of_a_named_field_tells_whether_it_holds_messages(tmp_path):
    path = write_records(tmp_path / "a.jsonl", [{"talk": json.dumps(CHAT)}])
    assert [record.messages for record in read_records(path, "json", "talk")] == [CHAT]
    write_records(path, [{"code": "x = 1"}, {"code": json.dumps(CHAT)}])
    assert list(read_records(path, "json", "code")) == ["x = 1", json.dumps(CHAT)]


IMAGE = {"type": "image_url", "image_url": {"url": "a.png"}}
BROKEN = {"function": {"name": "tide", "arguments": '{"pier": '}}


@pytest.mark.parametrize(
    ("record", "cause"),
    [
        ({"messages": [says("user", [text("q"), IMAGE]), ANSWER]}, "only text.*image_url"),
        ({"messages": [ASK, says("tool", [IMAGE]), ANSWER]}, "only text.*image_url"),
        ({"contents": [parts("user", {"inlineData": {"data": "x"}})]}, "only text.*inlineData"),
        ({"messages": [ASK, says("assistant", [{"type": "redacted_thinking"}])]}, "redacted"),
        ({"conversations": SHARED, "image": "a.png"}, "only text.*'image'"),
        ({"messages": [ASK, says("assistant", {"answer": 4})]}, "only text.*answer"),
        ({"messages": [{"role": "user", "body": "q"}, ANSWER]}, "no \"content\", but 'body'"),
        ({"messages": [{"content": "q"}, ANSWER]}, '"role"'),
        ({"messages": [ASK, says("asistant", "a")]}, "'asistant' is unknown"),
        ({"messages": [ASK, ANSWER | {"value": "b"}]}, "'content' and 'value' differ"),
        ({"messages": [ASK, ANSWER | {"weight": 0.5}]}, "0 or 1"),
        ({"messages": [ASK, ANSWER | {"tool_calls": [BROKEN]}]}, "arguments of 'tide'"),
        ({"messages": [ASK | {"tool_calls": [CALL]}, ANSWER]}, "only the assistant"),
        ({"messages": CHAT, "system": "another"}, "system field and its system message differ"),
        ({"messages": CHAT, "tools": "[{'name': 'tide'}]"}, "each tool"),
        ({"messages": str(CHAT)}, "each message"),
        ({"instruction": "q", "output": "a", "response": "b"}, "'output' and 'response' differ"),
        ({"question": "q", "choices": ["a", "b"], "answer": 1}, "choices"),
        ({"prompt": "q", "completion": "a", "label": False}, "to avoid"),
    ],
)
def test_what_is_not_text_or_has_two_meanings_is_refused_with_its_line(tmp_path, record, cause):
    with pytest.raises(UserError, match=f"a.jsonl, line 2: .*{cause}"):
        conversations(tmp_path, [{"messages": CHAT}, record])


def test_several_answers_are_not_joined_into_one(tmp_path):
    with pytest.raises(UserError, match="line 1: it has a list of answers"):
        conversations(tmp_path, [{"question": "q", "answer": ["1972", "December 1972"]}])
