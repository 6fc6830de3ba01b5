"""What a record holds: a text, a conversation, or tokens."""

import itertools
import json
import math
import re
import reprlib
from collections.abc import Collection, Iterator
from typing import Any, NamedTuple

import numpy as np

from sparseloco_jax.data.chat import messages as forms
from sparseloco_jax.data.chat.messages import Json, decoded, one_of
from sparseloco_jax.data.formats import json_stream
from sparseloco_jax.data.formats.tables import table_rows
from sparseloco_jax.data.text import File
from sparseloco_jax.errors import UserError

_SURROGATE = re.compile(r"[\ud800-\udfff]")
_LISTS = ("messages", "conversations", "conversation", "contents")
_QUESTIONS = ("instruction", "prompt", "question", "query", "problem", "input")
_ANSWERS = ("output", "response", "completion", "solution", "answer")
# The first that a record has is read.
_IN_PLACE_OF_TEXT = (
    *(("messages",), ("prompt", "completion"), ("input_ids",)),
    *((name,) for name in _LISTS[1:]),
    *itertools.product(_QUESTIONS, _ANSWERS),
)
_SYSTEM = ("system", "system_prompt", "system_message", "system_instruction", "systemInstruction")
_MASKS = ("assistant_masks", "completion_mask")
_OF_TOKENS = ("attention_mask", "labels", *_MASKS)
_OF_CONVERSATIONS = (
    *(*_SYSTEM, *_QUESTIONS, *_ANSWERS, *forms.REASONING, "instructions", "context", "passage"),
    *("tools", "functions", "toolConfig", "documents", "chat_template_kwargs"),
    *("history", "label", "kto_tag", "choices", "options"),
)


class Conversation(NamedTuple):
    """Messages in the form of `chat.messages`, of which the assistant's are learnt."""

    where: str
    messages: list[Json]
    variables: Json
    """For the template: tools, and the like."""
    size: int
    """In characters, roughly."""
    plain: bool = False
    """It is a prompt and a completion that were given as two strings."""


class Tokenized(NamedTuple):
    """A document that another program has tokenized."""

    where: str
    tokens: np.ndarray
    counted: np.ndarray


Record = str | Conversation | Tokenized


def read_records(path: File, kind: str, field: str) -> Iterator[Record]:
    """The records of a file of the kind "json", "parquet" or "arrow". An empty one is ""."""
    asked = [field, *field.split(",")]
    layouts = [(name,) for name in asked] + [*_IN_PLACE_OF_TEXT] * ("text" in asked)

    def among(names: Collection[str], where: str) -> list[tuple[str, ...]]:
        if found := [layout for layout in layouts if all(name in names for name in layout)]:
            return found
        listed = ", ".join(repr(name[:60]) for name in list(names)[:50]) or "none"
        raise UserError(
            f"{where}: no field {field!r}. Fields found: {listed}. Choose one with --text-field "
            "(in `train`, --data.text-field)."
        )

    def columns(names: Collection[str], where: str) -> list[str]:
        found = among(names, where)
        talks = any(len(layout) == 2 or layout[0] in _LISTS for layout in found)
        wanted = {*sum(found, ()), *_OF_TOKENS, *_OF_CONVERSATIONS, *forms.MEDIA * talks}
        return [name for name in names if name in wanted]

    rows = json_stream.json_records(path) if kind == "json" else table_rows(path, kind, columns)
    # Whether a field holds messages as JSON text. Its first text tells, since a corpus of code has
    # such files among its others.
    holds_json = {"text": False} | {name: True for name in _LISTS if name not in asked}
    for where, row in rows:
        if not isinstance(row, dict):
            yield "" if row is None else _text(row, where)
            continue
        # pandas has NaN for a value that is missing, and `json.dumps` writes that.
        row |= {name: None for name, x in row.items() if isinstance(x, float) and math.isnan(x)}
        layout: tuple[str, ...] = (field,)
        if not row.get(field):
            # A table of several kinds of record has nulls for the fields of the other kinds.
            layout = next((x for x in among(row, where) if row[x[-1]] not in (None, "", [])), ())
        if len(layout) != 1:
            yield _conversation(row, layout, where) if layout else ""
        elif isinstance(value := row[name := layout[0]], list) and isinstance(value[0], int):
            yield _tokenized(value, row, where)
        else:
            if name not in holds_json:
                holds_json[name] = forms.are_messages(decoded(value))
            talks = holds_json[name] or isinstance(value, list | dict)
            yield _conversation(row, layout, where) if talks else _text(value, where)


def _conversation(row: Json, layout: tuple[str, ...], where: str) -> Record:
    try:
        messages, variables = _messages(row, layout), _variables(row)
        text = json.dumps([messages, variables], ensure_ascii=False)
    except UserError as error:
        raise UserError(f"{where}: {error}. Mend or remove the record.") from error
    except (TypeError, RecursionError) as error:
        raise UserError(f"{where}: the messages must be plain JSON: {error}") from error
    answers = [message for message in messages if message["role"] == "assistant"]
    if not any(map(forms.says_anything, answers or messages)):
        return ""
    plain = layout == ("prompt", "completion") and not variables.get("tools")
    plain = plain and messages == [
        {"role": "user", "content": row["prompt"] or ""},
        {"role": "assistant", "content": row["completion"]},
    ]
    return Conversation(where, messages, variables, len(_text(text, where)), plain)


def _messages(row: Json, layout: tuple[str, ...]) -> list[Json]:
    if media := next(filter(row.get, forms.MEDIA), None):
        raise UserError(f"only text can be trained on, and the record has {media!r}")
    if row.get("label") is False or row.get("kto_tag") is False:
        raise UserError("its label is false, which marks an answer as one to avoid")
    if len(layout) == 2:
        messages = _exchange(row, *layout)
    else:
        messages = forms.read_messages(row[layout[0]])
        if messages and messages[-1]["role"] != "assistant" and (last := _answer(row)):
            messages += _turns("assistant", last)
    for before, message, after in zip(messages, messages[1:], [*messages[2:], {}], strict=False):
        unknown = message["role"] not in ("system", "developer", "user", "assistant", "tool")
        if unknown and before["role"] != "assistant" and after.get("role") != "assistant":
            raise UserError(f"the role {message['role']!r} is unknown, and may be the assistant")
    system = forms.text_of(one_of(row, (*_SYSTEM, *["instructions"] * ("input" in layout))))
    own = [m["content"] for m in messages if m["role"] in ("system", "developer")]
    if not system.strip() or any(system.strip() in text for text in own):
        return messages
    if messages and messages[0]["role"] == "system" and messages.pop(0)["content"]:
        raise UserError("its system field and its system message differ, so keep only one")
    return forms.said("system", system) + messages


def _exchange(row: Json, asks: str, answers: str) -> list[Json]:
    """A record with one field for the question and one for its answer, as Alpaca's are."""
    question, answer = row[asks], row[answers]
    complete = (asks, answers) == ("prompt", "completion")
    if not complete:
        one_of(row, ("output", "response", "completion"))
        if row.get("choices") or row.get("options"):
            raise UserError("its choices are no part of its question, so write them into it")
    texts = isinstance(answer, list) and all(isinstance(one, str) for one in answer)
    if texts and answer[1:] and not forms.are_messages(answer):
        raise UserError("it has a list of answers, so keep only one")
    if forms.are_messages(decoded(question)):
        question = forms.read_messages(question)
        prompt = [message | {"weight": 0} for message in question]
        answer = decoded(answer) if forms.are_messages(decoded(answer)) else answer
    else:
        question = forms.text_of(question)
        others = [
            name for name in ("question", "query", "input", "context", "passage") if name != asks
        ]
        more = [] if complete else [forms.text_of(row.get(name)) for name in others]
        # A prompt may have been made from the other fields.
        more = [t for t in more if t.strip() and (asks == "instruction" or t not in question)]
        prompt = forms.said("user", "\n".join(filter(None, [question, *more])))
    completion = _turns("assistant", answer)
    # Beside a list of messages, such a field is a label: "on" or "off".
    thought = one_of(row, forms.REASONING) if isinstance(question, str) else None
    if isinstance(thought, str) and thought.strip() not in completion[0]["content"]:
        completion[0].setdefault("reasoning_content", thought)
    return forms.read_messages(row.get("history")) + prompt + completion


def _answer(row: Json) -> Any:
    return next(filter(None, map(row.get, _ANSWERS)), None)


def _turns(role: str, value: Any) -> list[Json]:
    if forms.are_messages(value if isinstance(value, list) else [value] * isinstance(value, dict)):
        return forms.read_messages(value)
    return forms.said(role, value)


def _variables(row: Json) -> Json:
    variables = decoded(row.get("chat_template_kwargs")) or {}
    if not isinstance(variables, dict):
        raise UserError("chat_template_kwargs must be an object")
    variables = {name: value for name, value in variables.items() if value is not None}
    given = one_of(row, ("tools", "functions")) or variables.pop("tools", None)
    if documents := decoded(row.get("documents")):
        variables["documents"] = documents
    if isinstance(bedrock := row.get("toolConfig"), dict):
        given = given or bedrock.get("tools")
    return variables | ({"tools": tools} if (tools := forms.read_tools(given)) else {})


def _text(text: Any, where: str) -> str:
    if not isinstance(text, str):
        raise UserError(f"{where}: the text must be a string, not {reprlib.repr(text):.60}.")
    if len(text) > json_stream.MAX_RECORD:
        raise json_stream.too_long(where)
    if not text.isascii() and _SURROGATE.search(text):
        raise UserError(f"{where}: the text has half of a \\u surrogate pair. Mend or remove it.")
    return text


def _tokenized(ids: list[Any], row: Json, where: str) -> Tokenized:
    def numbers(name: str, values: Any) -> np.ndarray:
        fits = isinstance(values, list) and len(values) == len(ids)
        if fits and {*map(type, values)} <= {int, bool} and max(map(abs, values)) < 2**62:
            return np.array(values, np.int64)
        raise UserError(f"{where}: {name} must be a list of integers, one for each token.")

    tokens, counted = numbers("the tokens' field", ids), np.ones(len(ids), bool)
    given = {name: row[name] for name in _OF_TOKENS if row.get(name) is not None}
    # A single label is a class to predict, and says nothing of the tokens.
    if isinstance(given.get("labels"), list):
        counted = (labels := numbers("labels", given["labels"])) != -100
        if (labels != tokens)[counted].any():
            raise UserError(
                f"{where}: each label must be its own token or -100, as transformers' causal "
                "models take them. Remove the field labels, or do not shift it."
            )
    for name in given.keys() & _MASKS:
        counted &= numbers(name, given[name]) != 0
    if "attention_mask" in given:
        real = numbers("attention_mask", given["attention_mask"]) != 0
        tokens, counted = tokens[real], counted[real]
    return Tokenized(where, tokens, counted)
