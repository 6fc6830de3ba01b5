"""The tokens that 0783f1b made of records. It refused all that these few lines do not cover."""

import collections
import contextlib
import json
import os
import re
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from sparseloco_jax.data import records
from sparseloco_jax.data.chat.messages import decoded
from sparseloco_jax.data.chat.template import ChatEncoder
from sparseloco_jax.data.formats import json_stream, tables
from sparseloco_jax.data.records import Conversation, Record, Tokenized
from sparseloco_jax.data.text import File
from sparseloco_jax.data.tokenizer import HuggingFaceTokenizer, Tokenizer
from sparseloco_jax.errors import UserError

_IN_PLACE_OF_TEXT = [("messages",), ("completion", "prompt"), ("input_ids",)]
_STAND_IN = "\ue000answer\ue001"
_EXTRAS = ("tools", "chat_template_kwargs", *records._OF_TOKENS)


def read(path: File, kind: str, field: str, tokenizer: Tokenizer) -> Iterator[Record]:
    asked = [field, *field.split(",")]
    layouts = [(name,) for name in asked] + _IN_PLACE_OF_TEXT * ("text" in asked)
    with contextlib.closing(ChatEncoder(tokenizer)) as encoder:
        for row in _rows(path, kind, {*sum(layouts, ()), *_EXTRAS}):
            try:
                yield _record(row, layouts, encoder, tokenizer) if isinstance(row, dict) else row
            except (StopIteration, LookupError, TypeError, AttributeError):
                raise UserError(f"No earlier release could read {path}.") from None


def _rows(path: File, kind: str, wanted: set[str]) -> Iterator[Any]:
    if kind == "json":
        yield from (row for _, row in json_stream.json_records(path))
        return
    batches = tables._parquet_batches if kind == "parquet" else tables._arrow_batches
    with tables._unpacked(path) as file:  # With the nulls that a table adds to nested objects.
        for batch in batches(file, str(path), lambda names, _: [n for n in names if n in wanted]):
            yield from batch.to_pylist()


def _messages(values: list[Any]) -> list[dict[str, Any]]:
    messages = [{k: v for k, v in decoded(m).items() if v is not None} for m in values]
    for i, message in enumerate(messages):
        if names := [n for n in ("reasoning_content", "thinking", "reasoning") if n in message]:
            thought = message[names[0]]
            messages[i] = {"thinking": thought, **message, "reasoning_content": thought}
    return messages


def _record(
    row: dict[str, Any], layouts: list[Any], chat: ChatEncoder, tokenizer: Tokenizer
) -> Record:
    name, *paired = next(layout for layout in layouts if all(name in row for name in layout))
    if paired:
        prompt, answer = (
            _messages(value) if isinstance(value, list) else [{"role": role, "content": value}]
            for value, role in [(row["prompt"], "user"), (row["completion"], "assistant")]
        )
    elif isinstance(value := row[name], str) or value == []:
        return value or ""
    elif isinstance(value[0], int):
        return records._tokenized(value, row, name)
    else:
        prompt, answer = [], _messages(value)
    messages, variables = prompt + answer, decoded(row.get("chat_template_kwargs")) or {}
    if isinstance(tools := decoded(row.get("tools")), list) and tools:
        variables = variables | {"tools": list(map(decoded, tools))}
    size = len(json.dumps([messages, variables]))
    whole = Conversation("A record", messages, variables, size, plain=bool(paired))
    if "default" not in tokenizer.templates:
        return chat.encode([whole], collections.Counter())[0][0]

    assert isinstance(tokenizer, HuggingFaceTokenizer)
    source = tokenizer.templates.get("tool_use") if "tools" in variables else None
    text, spans = _answers(
        lambda some, asks: chat.verbatim(whole._replace(messages=some), asks),
        source or tokenizer.templates["default"],
        messages,
        len(prompt),
    )
    [(tokens, offsets)] = tokenizer.encode_with_offsets([text])
    counted = np.zeros(len(tokens), bool)
    for start, end in spans:
        counted |= (offsets[:, 0] < end) & (offsets[:, 1] > start)
    return Tokenized(whole.where, tokens, counted)


def _answers(render: Callable[..., Any], source: str, messages: list[Any], first: int) -> Any:
    """The text, and the parts of it that were learnt."""
    text, marked = render(messages, False)
    answers = [i for i, message in enumerate(messages) if message["role"] == "assistant"]
    learnt = [i for i in answers if i >= first and messages[i].get("weight") != 0]
    if not re.search(r"\{%[-+]?\s*generation\s*[-+]?%\}", source):
        return text, [_answer(render, messages, i, text) for i in learnt]
    edges = list(range(len(answers) + 1))
    if len(marked) != len(answers):
        edges = [0, *(len(render(messages[: i + 1], False)[1]) for i in answers)]
    turns = zip(answers, edges, edges[1:], strict=False)
    return text, [span for i, a, b in turns if i in learnt for span in marked[a:b]]


def _answer(render: Callable[..., Any], messages: list[Any], i: int, whole: str) -> tuple[int, int]:
    prompt = render(messages[:i], True)[0] if i else None
    so_far = render(messages[: i + 1], False)[0]
    if prompt is not None and so_far.startswith(prompt) and whole.startswith(so_far):
        return len(prompt), len(so_far)
    replaced = [*messages[:i], {"role": "assistant", "content": _STAND_IN}]
    before, _, after = render(replaced + messages[i + 1 :], False)[0].partition(_STAND_IN)
    closing = render(replaced, False)[0].partition(_STAND_IN)[2]
    shared = os.path.commonprefix
    if not after.startswith(closing):
        closing = re.sub(r"[<\[][^>\]]*$", "", shared([closing, after]))
    start = prompt if prompt and whole.startswith(prompt) else shared([before, whole])
    return len(start), len(whole) - len(after) + len(closing)
