"""Messages and tools in one form, however an API or a data set spells them.

The form is the one that chat templates are written for. A message has a `role` and a string of
`content`. An answer may have `reasoning_content`, and `tool_calls` whose arguments are an object.
It has the `weight` 0 if it is not to be learnt. An error here does not name the record's place.
"""

import json
import reprlib
from collections.abc import Iterable
from typing import Any

from sparseloco_jax.data.formats import json_stream
from sparseloco_jax.errors import UserError

Json = dict[str, Any]

REASONING = ("reasoning_content", "thinking", "reasoning", "thought")
MEDIA = ("image", "images", "audio", "audios", "video", "videos")
_SPELLINGS = {
    "system": "system",
    "developer": "developer",
    "user": "user human prompter",
    "assistant": "assistant gpt chatgpt model bot chatbot ai bard bing",
    "tool": "tool function ipython observation environment tool_response function_response",
    "call": "function_call tool_call",
}
_ROLES = {spelling: role for role, known in _SPELLINGS.items() for spelling in known.split()}
_ROLE = ("role", "from", "speaker", "author")
_CONTENT = ("content", "value", "text", "parts", "message", "refusal")
_CALLS = ("tool_calls", "toolCalls", "function_call")
_LEARNT = ("weight", "train", "training", "loss", "loss_mask")
_READ = {*_ROLE, *_CONTENT, *_CALLS, *_LEARNT, *REASONING, "masked", "type"}
_LABELS = {"name", "id", "tool_call_id", "status", "function_calls", "functions", "tool_plan"}
_ID = ("call_id", "tool_call_id", "tool_use_id", "toolUseId", "id")
_ARGUMENTS = ("arguments", "args", "input", "parameters")
_SCHEMA = ("parameters", "input_schema", "inputSchema", "parametersJsonSchema")
# A part says what it is by its `type`, or by the one key under which it holds the rest.
_TEXT_PARTS = ("text", "input_text", "output_text", "refusal", "summary_text", "reasoning_text")
_REASONING_PARTS = ("thinking", "reasoning", "reasoningContent", "reasoningText")
_CALL_PARTS = ("tool_use", "tool_call", "function_call", "functionCall", "toolUse")
_RESULT_PARTS = (
    *("tool_result", "function_call_output", "function_response", "functionResponse"),
    "toolResult",
)
_PARTS = (*_TEXT_PARTS, *_REASONING_PARTS, *_CALL_PARTS, *_RESULT_PARTS)


def decoded(value: Any) -> Any:
    """Tables, and OpenAI's API, hold objects as JSON text. Any other value is given back."""
    if not isinstance(value, str) or sum(map(value.count, ",[{")) > json_stream.MAX_VALUES:
        return value
    try:
        return decoded(json.loads(value))
    except (ValueError, RecursionError):
        return value


def one_of(values: Json, names: Iterable[str]) -> Any:
    """What `values` holds under any of these spellings of one field, or None."""
    found = {name: values[name] for name in names if values.get(name) not in (None, "", [], {})}
    first = next(iter(found.values()), None)
    if any(value != first for value in found.values()):
        raise UserError(f"{' and '.join(map(repr, found))} differ, so keep only one of them")
    return first


def are_messages(value: Any) -> bool:
    """Whether this is a list of messages, and no list of parts or of other data."""
    items = map(decoded, value) if isinstance(value, list) else []
    return any(isinstance(item, dict) and any(map(item.get, _ROLE)) for item in items)


def read_messages(values: Any) -> list[Json]:
    """From a list of messages, of pairs of a question and its answer, or of OpenAI's items."""
    values = decoded(values)
    if isinstance(values, dict) and all(isinstance(column, list) for column in values.values()):
        if len({*map(len, values.values())}) > 1:  # As `datasets` stores a `Sequence`.
            raise UserError("the lists of the messages' fields differ in length")
        values = [dict(zip(values, row, strict=True)) for row in zip(*values.values(), strict=True)]
    messages: list[Json] = []
    for value in map(decoded, _listed(values)):
        if isinstance(value, list) and len(value) == 2 and not are_messages(value):
            messages += said("user", value[0]) + said("assistant", value[1])
        else:
            _add(messages, _object(value, 'each message must have a "role" and a "content"'))
    return messages


def said(role: str, content: Any) -> list[Json]:
    """The message with this content, and one more for each tool's result in it."""
    if role == "tool" and not any(_kind(part) in _RESULT_PARTS for part in _listed(content)):
        return [{"role": role, "content": _result_text(content)}]
    message: Json = {"role": role, "content": ""}
    results = []
    for part in _listed(content):
        if isinstance(part, str) or type(part) is int:
            message["content"] += str(part)
            continue
        kind, body = _kind(part), _body(part)
        if kind in _REASONING_PARTS or (kind == "text" and body.get("thought") is True):
            thoughts = message.get("reasoning_content"), _thought(body)
            message["reasoning_content"] = "\n\n".join(filter(None, thoughts))
        elif kind in _TEXT_PARTS:
            message["content"] += text_of(one_of(body, _CONTENT))
        elif kind in _CALL_PARTS:
            message.setdefault("tool_calls", []).append(_call(body))
        elif kind in _RESULT_PARTS:
            results.append(_result(body))
        else:
            raise UserError(f"only text can be trained on, and a message has {_shown(part)}")
    return results if results and not says_anything(message) else [*results, message]


def says_anything(message: Json) -> bool:
    return any(map(message.get, ("content", "reasoning_content", "tool_calls", "function_calls")))


def text_of(content: Any) -> str:
    """Of a string, or of parts that are all text."""
    if isinstance(content, dict) and "parts" in content:
        content = content["parts"]
    message, *others = said("user", content)
    if others or message.keys() != {"role", "content"} or message["role"] != "user":
        raise UserError(f"this must be text: {_shown(content)}")
    return str(message["content"])


def read_tools(values: Any) -> list[Json]:
    """Each as {"type": "function", "function": {"name", "description", "parameters"}}."""
    tools = []
    for value in map(decoded, _listed(decoded(values))):
        tool = _object(_without_nulls(value), "each tool must be a JSON object")
        if several := one_of(tool, ("functionDeclarations", "function_declarations", "tools")):
            tools += read_tools(several)
            continue
        function = _object(decoded(one_of(tool, ("function", "toolSpec")) or tool), "not a tool")
        if "name" in function:
            schema = _without_nulls(decoded(one_of(function, _SCHEMA)))
            if isinstance(schema, dict) and "inputSchema" in function:
                schema = schema.get("json", schema)
            usual: Json = {k: function[k] for k in ("name", "description") if k in function}
            usual |= {"parameters": schema} if function.keys() & _SCHEMA else {}
            others = {k: v for k, v in function.items() if k not in (*_SCHEMA, "type")}
            tool = {"type": "function", "function": usual | others}
        tools.append(tool)
    return tools


def _add(messages: list[Json], value: Json) -> None:
    spelled, kind = one_of(value, _ROLE), value.get("type")
    if spelled is None and kind in _PARTS:
        # In OpenAI's responses, an answer's reasoning and each of its calls are items of their own.
        new, continues = said("assistant", [value]), kind in _CALL_PARTS
    else:
        spelled = spelled or ("user" if "parts" in value else kind)
        if not isinstance(spelled, str) or not (one_of(value, _ROLE) or spelled in _ROLES):
            raise UserError(f'each message must have a "role" and a "content": {_shown(value)}')
        role = _ROLES.get(spelled.strip().lower().replace("-", "_"), spelled)
        new, continues = _message(role, value), role == "call"
    for message in new:
        if message["role"] != "assistant" and message.keys() & {"reasoning_content", "tool_calls"}:
            raise UserError(f"only the assistant can reason or call a tool, not {spelled!r}")
    last = messages[-1] if messages else {}
    if last.get("role") == new[0]["role"] == "assistant":
        only_thought = (
            last.keys() == {"role", "content", "reasoning_content"} and not last["content"]
        )
        if only_thought or (continues and last.get("weight") == new[0].get("weight")):
            for key, more in new.pop(0).items():
                joins = key in last and key not in ("role", "weight")
                last[key] = last[key] + more if joins else more
    messages += new


def _message(role: str, value: Json) -> list[Json]:
    if media := next(filter(value.get, MEDIA), None):
        raise UserError(f"only text can be trained on, and a message has {media!r}")
    content, calls = one_of(value, _CONTENT), decoded(one_of(value, _CALLS))
    if role == "call":
        role, content, calls = "assistant", None, calls or decoded(content)
    *results, message = said(role, content)
    # Templates have fields of their own. Tables have some that JSON has not, such as times.
    others = {k: v for k, v in value.items() if isinstance(v, str | int | float | list | dict)}
    message = {k: v for k, v in others.items() if k not in _READ} | message
    thought = one_of(value | {"parts": message.get("reasoning_content")}, (*REASONING, "parts"))
    if thought := thought or value.get("reasoning_details") or value.get("thinking_blocks"):
        message["reasoning_content"] = _thought(thought)
    for call in map(_call, _listed(calls)):
        if call not in (known := message.setdefault("tool_calls", [])) or content in (None, ""):
            known.append(call)
    missing = all(value.get(name) is None for name in _CONTENT) and not says_anything(message)
    if missing and not value.keys() & _CONTENT and (unread := others.keys() - _READ - _LABELS):
        raise UserError(f'a message has no "content", but {min(unread)!r}')
    weight = one_of(value | {"kept": False if value.get("masked") else None}, (*_LEARNT, "kept"))
    if weight not in (None, 0, 1):
        raise UserError(f"a message's weight must be 0 or 1, not {_shown(weight)}")
    return [*results, message | ({"weight": 0} if weight == 0 or missing else {})]


def _kind(part: Any) -> Any:
    if not isinstance(part, dict):
        return None
    return part.get("type") or next((k for k in _PARTS if part.get(k) is not None), None)


def _body(part: Any) -> Json:
    part = _object(part, "a message's content must be text, or a list of parts")
    inner = part.get(kind) if isinstance(kind := _kind(part), str) else None
    return inner if isinstance(inner, dict) and kind != "text" else part


def _thought(value: Any) -> str:
    if isinstance(value, dict):
        names = ("thinking", "reasoning", "reasoningText", "text", "content", "summary")
        return _thought(next(filter(None, map(value.get, names)), ""))
    if isinstance(value, list):
        return "\n\n".join(map(_thought, value))
    if not isinstance(value, str):
        raise UserError(f"reasoning must be text, not {_shown(value)}")
    return value


def _call(value: Any) -> Json:
    call = _object(decoded(value), "a tool call must be a JSON object")
    function = decoded(call.get("function") or call)
    if not isinstance(function, dict) or not isinstance(name := function.get("name"), str):
        raise UserError(f"a tool call has no name: {_shown(call)}")
    arguments = decoded(one_of(function, _ARGUMENTS))
    if not isinstance(arguments := {} if arguments is None else arguments, dict):
        raise UserError(f"the arguments of {name!r} must be a JSON object: {_shown(arguments)}")
    usual = {"type": "function", "function": {"name": name, "arguments": arguments}}
    return _identity(call, "id") | usual


def _result(body: Json) -> Json:
    text = _result_text(one_of(body, ("content", "output", "response", "result")))
    name = {"name": body["name"]} if body.get("name") else {}
    return {"role": "tool", "content": text} | _identity(body, "tool_call_id") | name


def _result_text(content: Any) -> str:
    """A tool may give any data. What has a type that no text has is an image or the like."""

    def is_part(item: Any) -> bool:
        if not isinstance(item, dict):
            return False
        keys = {key for key, value in item.items() if value is not None}
        typed = item.get("type") in (*_TEXT_PARTS, *MEDIA, "image_url", "input_image", "document")
        return typed or keys == {"text"} or bool(keys & {"inlineData", "inline_data"})

    items = _listed(content)
    if isinstance(content, str | None) or (isinstance(content, list) and any(map(is_part, items))):
        return text_of(content)
    if len(items) == 1 and isinstance(items[0], dict) and items[0].keys() == {"json"}:
        content = items[0]["json"]
    return json.dumps(content, ensure_ascii=False)


def _identity(value: Json, name: str) -> Json:
    return {name: found} if (found := next(filter(None, map(value.get, _ID)), None)) else {}


def _without_nulls(value: Any) -> Any:
    """A table gives every tool the parameters of all the others, as nulls."""
    if isinstance(value, dict):
        kept = (k for k, v in value.items() if v is not None or k in ("default", "const"))
        return {key: _without_nulls(value[key]) for key in kept}
    return list(map(_without_nulls, value)) if isinstance(value, list) else value


def _listed(value: Any) -> list[Any]:
    items = value if isinstance(value, list) else [value]
    return [item for item in items if item is not None and item != ""]


def _object(value: Any, complaint: str) -> Json:
    if not isinstance(value, dict):
        raise UserError(f"{complaint}: {_shown(value)}")
    return value


def _shown(value: Any) -> str:
    if isinstance(value, dict) and isinstance(value.get("type"), str):
        return f"a part of the type {value['type']!r:.40}"
    return reprlib.repr(value)[:80]
