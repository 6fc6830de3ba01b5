"""What a record holds: a text, a conversation, or tokens."""

import functools
import json
import re
import reprlib
from collections.abc import Collection, Iterator
from typing import Any, NamedTuple

import numpy as np

from sparseloco_jax.data.formats import json_stream
from sparseloco_jax.data.formats.tables import table_rows
from sparseloco_jax.data.text import File
from sparseloco_jax.errors import UserError

_SURROGATE = re.compile(r"[\ud800-\udfff]")
_IN_PLACE_OF_TEXT = (("messages",), ("completion", "prompt"), ("input_ids",))
_MASKS = ("assistant_masks", "completion_mask")
_EXTRAS = ("tools", "chat_template_kwargs", "attention_mask", "labels", *_MASKS)
_ROLES = ("system", "user", "assistant", "tool")
_REASONING = ("reasoning_content", "thinking", "reasoning")


class Conversation(NamedTuple):
    """Messages, of which the assistant's are learnt."""

    where: str
    messages: list[dict[str, Any]]
    first: int
    """The messages before this one are a prompt, whoever speaks them. -1 asks for an answer."""
    variables: dict[str, Any]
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
    """The records of a file of the kind "json", "parquet" or "arrow"."""
    choose = functools.partial(_fields, field)

    def columns(names: Collection[str], where: str) -> list[str]:
        return [*choose(names, where), *(n for n in _EXTRAS if n in names and n != field)]

    rows = json_stream.json_records(path) if kind == "json" else table_rows(path, kind, columns)
    for where, row in rows:
        if not isinstance(row, dict):
            yield _text(row, where)
            continue
        name, *prompt = choose(row, where)
        value = row[name]
        if prompt:
            yield _completion(row, where)
        elif not isinstance(value, list):
            yield _text(value, where)
        elif not value:
            yield ""
        elif isinstance(value[0], int):
            yield _tokenized(value, row, where)
        else:
            yield _conversation(_messages(value, where), 0, row, where)


def _fields(field: str, found: Collection[str], where: str) -> tuple[str, ...]:
    if field in found:
        return (field,)
    asked = field.split(",")
    for names in [(name,) for name in asked] + [*_IN_PLACE_OF_TEXT] * ("text" in asked):
        if all(name in found for name in names):
            return names
    listed = ", ".join(repr(name[:60]) for name in list(found)[:50]) or "none"
    raise UserError(
        f"{where}: no field {field!r}. Fields found: {listed}. Choose one with --text-field "
        "(in `train`, --data.text-field)."
    )


def _text(text: Any, where: str) -> str:
    if not isinstance(text, str):
        raise UserError(f"{where}: the text must be a string, not {reprlib.repr(text):.60}.")
    if len(text) > json_stream.MAX_RECORD:
        raise json_stream.too_long(where)
    if not text.isascii() and _SURROGATE.search(text):
        raise UserError(f"{where}: the text has half of a \\u surrogate pair. Mend or remove it.")
    return text


def _tokenized(ids: list[Any], row: dict[str, Any], where: str) -> Tokenized:
    def numbers(name: str, values: Any) -> np.ndarray:
        fits = isinstance(values, list) and len(values) == len(ids)
        if fits and {*map(type, values)} <= {int, bool} and max(map(abs, values)) < 2**62:
            return np.array(values, np.int64)
        raise UserError(f"{where}: {name} must be a list of integers, one for each token.")

    tokens, counted = numbers("the tokens' field", ids), np.ones(len(ids), bool)
    given = {name: row[name] for name in _EXTRAS if row.get(name) is not None}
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


def _decoded(value: Any) -> Any:
    """`datasets` stores objects whose fields vary as JSON text."""
    if not isinstance(value, str) or sum(map(value.count, ",[{")) > json_stream.MAX_VALUES:
        return value
    try:
        return json.loads(value)
    except (ValueError, RecursionError):
        return value


def _messages(values: Any, where: str) -> list[dict[str, Any]]:
    messages = []
    for value in map(_decoded, values if isinstance(values, list) else [values]):
        if not isinstance(value, dict) or not isinstance(value.get("role"), str):
            raise UserError(
                f'{where}: each message must be an object with "role" and "content", not '
                f"{reprlib.repr(value):.80}."
            )
        # As in transformers: a null is an absent field, and reasoning goes by several names.
        message = {key: item for key, item in value.items() if item is not None}
        if (thought := next((message[k] for k in _REASONING if k in message), None)) is not None:
            message = {"thinking": thought, **message, "reasoning_content": thought}
        # A template would take either mistake without a word.
        if not message.keys() & {"content", "tool_calls", "function_call", "thinking"}:
            raise UserError(f'{where}: a message has no "content". Mend or remove the record.')
        if (role := message["role"]) != (usual := role.strip().lower()) and usual in _ROLES:
            raise UserError(f"{where}: the role {role!r} must be spelled {usual!r}.")
        messages.append(message)
    return messages


def _completion(row: dict[str, Any], where: str) -> Conversation:
    def turns(value: Any, role: str) -> list[dict[str, Any]]:
        if isinstance(value, list):
            return _messages(value, where)
        return [{"role": role, "content": _text(value, where)}]

    prompt, completion = turns(row["prompt"], "user"), turns(row["completion"], "assistant")
    plain = isinstance(row["prompt"], str) and isinstance(row["completion"], str)
    return _conversation(prompt + completion, len(prompt), row, where)._replace(plain=plain)


def _conversation(messages: list[Any], first: int, row: dict[str, Any], where: str) -> Conversation:
    tools, variables = _decoded(row.get("tools")), _decoded(row.get("chat_template_kwargs")) or {}
    if not isinstance(variables, dict):
        raise UserError(f"{where}: chat_template_kwargs must be an object.")
    if isinstance(tools, list) and tools:
        variables = variables | {"tools": list(map(_decoded, tools))}
    try:
        size = len(_text(json.dumps([messages, variables], ensure_ascii=False), where))
    except (TypeError, RecursionError) as error:
        raise UserError(f"{where}: the messages must be plain JSON: {error}") from error
    return Conversation(where, messages, first, variables, size)
