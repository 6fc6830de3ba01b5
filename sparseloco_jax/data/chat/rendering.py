"""Puts a conversation through a template, sees that all of it came out, and finds the answers.

To see where each text went, the conversation is rendered once more with a number after every
text. This runs in the sandbox, and so imports nothing from outside this folder.
"""

import functools
import json
import os
import re
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from . import repairs
from .repairs import Json, Repair

Span = tuple[int, int]
Render = Callable[[list[Json], Json, bool], tuple[str, list[Span]]]
"""From messages, variables and whether to ask for an answer, to a text and its tagged parts."""

# Digits come through every filter and escape unchanged.
_MARK = "730619482557"
_MARKS = re.compile(_MARK + r"(\d{7})")
_OWN_FIELDS = ("function_calls", "functions", "tool_plan")
"""Of a message, which only some templates know."""
_DESCRIBES = ("name", "description")


class Lost(Exception):
    """A template leaves out a text, and no repair brings it back."""


class Arguments(dict[str, Any]):
    """Some templates take a call's arguments as an object, and others as JSON text."""

    def __str__(self) -> str:
        return json.dumps(self, ensure_ascii=False)

    def __add__(self, text: str) -> str:
        return str(self) + text

    def __radd__(self, text: str) -> str:
        return text + str(self)


class JsonText(str):
    """A tool's result that is JSON already, which `tojson` must not quote again."""


class Text(NamedTuple):
    """A stretch of what the user wrote."""

    message: int | None
    kind: str
    text: str


class Numbered(NamedTuple):
    """A conversation as it is, and with a mark after each text that gives its place in `texts`."""

    plain: list[Json]
    plain_variables: Json
    messages: list[Json]
    variables: Json
    texts: list[Text]
    unmarked: list[Text]
    """Numbers, and the keys that a template looks up, can carry no mark."""


class Rendered(NamedTuple):
    """What a template made of a conversation."""

    whole: str
    tagged: list[Span]
    places: list[tuple[Text, Span]]
    lost: list[Text]


def documents(render: Render, source: str, messages: list[Json], variables: Json) -> Iterator[Json]:
    """The texts that together teach each answer once, with its reasoning.

    Many templates drop the reasoning of earlier turns, since the model never sees it again. Each
    such answer is learnt from a text that ends with it.
    """
    messages = [_for_template(message, source) for message in messages]
    learnt = [
        i for i, m in enumerate(messages) if m["role"] == "assistant" and m.get("weight") != 0
    ]
    while learnt:
        given = _numbered(messages, variables, _controls(source))
        chosen, outcome = _repaired(render, given, prompt=False)
        if lost := _faults(outcome, messages):
            raise Lost(_complaint(lost[0], messages))
        later = {text.message for text in outcome.lost}
        if now := [i for i in learnt if i not in later]:
            locator = _Locator(functools.partial(_render, render, chosen), given, outcome)
            # Gemma 4 writes a tool's result inside the turn that calls it.
            others = [span for text, span in outcome.places if text.kind == "tool"]
            yield {
                "text": outcome.whole,
                "answers": list(locator.spans(now)),
                "results": others,
                "said": [span for _, span in outcome.places],
                "notes": [repair.note for repair in chosen if repair.note],
            }
        learnt = [i for i in learnt if i in later]
        messages = messages[: max(learnt, default=0) + 1]


def prompt(render: Render, source: str, messages: list[Json], variables: Json) -> str:
    """The text that asks for an answer, repaired as it was in training."""
    messages = [_for_template(message, source) for message in messages]
    return _repaired(render, _numbered(messages, variables, _controls(source)), True)[1].whole


def _for_template(message: Json, source: str) -> Json:
    message = dict(message)
    if message["role"] == "developer" and not re.search(r"""['"]developer['"]""", source):
        message["role"] = "system"
    if message["role"] == "tool" and _is_json(message["content"]):
        message["content"] = JsonText(message["content"])
    return message


def _is_json(text: str) -> bool:
    try:
        return isinstance(json.loads(text), list | dict)
    except ValueError:
        return False


def _render(
    render: Render, chosen: list[Repair], messages: list[Json], variables: Json, prompt: bool
) -> tuple[str, list[Span]]:
    for repair in sorted(chosen, key=lambda repair: repair.last):
        messages, variables = repair.apply(messages), repair.variables | variables
    text, tagged = render(list(map(_in_every_spelling, messages)), variables, prompt)
    return text.replace(repairs.HIDDEN_END, repairs.END), tagged


def _in_every_spelling(message: Json) -> Json:
    message = dict(message)
    if thought := message.get("reasoning_content"):
        message |= {"thinking": thought, "reasoning": thought}
    if calls := message.get("tool_calls"):
        functions = [
            c["function"] | {"arguments": Arguments(c["function"]["arguments"])} for c in calls
        ]
        pairs = zip(calls, functions, strict=True)
        message["tool_calls"] = [call | {"function": function} for call, function in pairs]
    return message


def _repaired(render: Render, given: Numbered, prompt: bool) -> tuple[list[Repair], Rendered]:
    """Takes each repair that is meant for what is wrong, and leaves less wrong."""
    messages = given.plain

    def attempt(chosen: list[Repair]) -> Rendered:
        whole, tagged = _render(render, chosen, messages, given.plain_variables, prompt)
        marked = _render(render, chosen, given.messages, given.variables, prompt)[0]
        places, lost = _found(given.texts, marked, whole)
        lost += [t for t in given.unmarked if not any(form in whole for form in _forms(t.text))]
        return Rendered(whole, tagged, places, lost)

    chosen: list[Repair] = []
    try:
        best: Rendered | Exception = attempt(chosen)
    except Exception as error:  # A template can make Python raise anything.
        best = error
    for repair in repairs.REPAIRS:
        faults = None if isinstance(best, Exception) else _faults(best, messages)
        if not set(repair.mends) & ({"error"} if faults is None else {t.kind for t in faults}):
            continue
        try:
            outcome = attempt([*chosen, repair])
        except Exception:
            continue
        if faults is None or set(_faults(outcome, messages)) < set(faults):
            chosen, best = [*chosen, repair], outcome
    if isinstance(best, Exception):
        raise best
    return chosen, best


def _faults(outcome: Rendered, messages: list[Json]) -> list[Text]:
    return [t for t in outcome.lost if t.kind != "reasoning" or t.message == len(messages) - 1]


def _complaint(lost: Text, messages: list[Json]) -> str:
    what = f"the {lost.kind}"
    if lost.message is not None:
        part = lost.kind if lost.kind in ("reasoning", "tool call") else "text"
        what = f"the {part} of a message with the role {messages[lost.message]['role']!r}"
    return (
        f"it leaves out or changes {what}, at {lost.text[:40]!r}. Use a template that keeps it, or "
        "take it out of the data."
    )


@functools.cache
def _controls(source: str) -> re.Pattern[str]:
    """The markup that a template looks for in a text, and may take out: SmolLM3's /no_think."""
    quoted = r"""['"](<[^<>'"\s]+>|/\w+|\[/?[A-Z_]+\])['"]"""
    found = re.findall(rf"(?:split|replace|with)\(\s*{quoted}", source)
    known = sorted({repairs.START, repairs.END, *found}, key=len, reverse=True)
    return re.compile(f"({'|'.join(map(re.escape, known))})")


def _numbered(messages: list[Json], variables: Json, controls: re.Pattern[str]) -> Numbered:
    texts, unmarked = list[Text](), list[Text]()

    def mark(value: Any, i: int | None, kind: str) -> Any:
        if isinstance(value, list):
            return [mark(item, i, kind) for item in value]
        if isinstance(value, dict):
            return {mark(key, i, kind): mark(item, i, kind) for key, item in value.items()}
        if type(value) in (int, float):
            unmarked.append(Text(i, kind, str(value)))
        if not isinstance(value, str):
            return value
        parts = controls.split(value)
        for n, part in list(enumerate(parts))[::2]:
            if body := part.rstrip():
                thinks = kind == "assistant" and repairs.END in parts[n:]
                parts[n] = f"{body}{_MARK}{len(texts):07d}{part[len(body) :]}"
                texts.append(Text(i, "reasoning" if thinks else kind, body.lstrip()))
        return type(value)("".join(parts))

    def marked(i: int, message: Json) -> Json:
        kinds = {"content": message["role"], "reasoning_content": "reasoning"}
        kinds |= dict.fromkeys(_OWN_FIELDS, "field")
        message = message | {k: mark(message[k], i, kinds[k]) for k in kinds if k in message}
        if calls := message.get("tool_calls"):
            message["tool_calls"] = [
                call
                | {"function": {k: mark(v, i, "tool call") for k, v in call["function"].items()}}
                for call in calls
            ]
        return message

    def described(value: Any) -> Any:
        """A tool, or one of its parameters. Templates differ in how much of the rest they give."""
        if not isinstance(value, dict):
            return value
        value = value | {k: mark(value[k], None, "tools") for k in _DESCRIBES if k in value}
        if isinstance(named := (schema := value.get("parameters") or {}).get("properties"), dict):
            unmarked.extend(Text(None, "tools", name) for name in named)
            value["parameters"] = schema | {"properties": {k: described(named[k]) for k in named}}
        return value | ({"function": described(value["function"])} if "function" in value else {})

    documents = variables.get("documents") or []
    for document in documents if isinstance(documents, list) else [documents]:
        fields = document.values() if isinstance(document, dict) else [document]
        # Its longest field is its text. Templates differ in which of the others they give.
        unmarked.append(Text(None, "documents", max(map(str, fields), key=len, default="").strip()))
    # Many data sets describe their tools in the system message too.
    system = "".join(m["content"] for m in messages if m["role"] == "system")
    tools, changed = variables.get("tools") or [], {}
    names = (re.escape(str(tool.get("function", {}).get("name"))) for tool in tools)
    if not all(re.search(f"""["']{name}["']""", system) for name in names):
        changed = {"tools": list(map(described, tools))}
    numbered = [marked(*pair) for pair in enumerate(messages)]
    return Numbered(messages, variables, numbered, variables | changed, texts, unmarked)


def _found(
    texts: list[Text], marked: str, whole: str
) -> tuple[list[tuple[Text, Span]], list[Text]]:
    """Where each text is in `whole`, and those that are not there as they were written."""
    *pieces, rest = _MARKS.split(marked)
    bare = "".join(pieces[::2]) + rest
    places, kept, end = [], set(), 0
    for piece, number in zip(pieces[::2], map(int, pieces[1::2]), strict=True):
        end += len(piece)
        for form in _forms(texts[number].text) if number < len(texts) else ():
            # The marks can change what else a template writes, and then give no places.
            if bare.endswith(form, 0, end) and (bare == whole or form in whole):
                # A call's name may come again, at the head of its result.
                if number not in kept or texts[number].kind != "tool call":
                    places.append((texts[number], (end - len(form), end)))
                kept.add(number)
                break
    return places * (bare == whole), [t for n, t in enumerate(texts) if n not in kept]


def _forms(text: str) -> Iterator[str]:
    """As it is, or inside a string of JSON or of Python."""
    yield text
    yield json.dumps(text, ensure_ascii=False)[1:-1]
    yield json.dumps(text)[1:-1]
    yield repr(text)[1:-1]


class _Locator(NamedTuple):
    """Finds the answers in a rendering, by rendering the beginnings of its conversation."""

    render: Render
    given: Numbered
    outcome: Rendered

    def spans(self, learnt: list[int]) -> Iterator[list[Span]]:
        """Of each answer."""
        messages, tagged = self.given.plain, self.outcome.tagged
        answers = [i for i, message in enumerate(messages) if message["role"] == "assistant"]
        edges = list(range(len(answers) + 1))
        if tagged and len(tagged) != len(answers):
            edges = [0, *(len(self._start(i + 1)[1]) for i in answers)]
        for i, first, last in zip(answers, edges, edges[1:], strict=False):
            if i in learnt:
                said = [span for text, span in self.outcome.places if text.message == i]
                own = tagged[first:last]
                # A template's tags may leave out the calls or the reasoning.
                covered = all(any(a <= start and end <= b for a, b in own) for start, end in said)
                yield own if own and covered else self._untagged(i, said)

    def _start(self, count: int, prompt: bool = False) -> tuple[str, list[Span]]:
        return self.render(self.given.plain[:count], self.given.plain_variables, prompt)

    def _untagged(self, i: int, said: list[Span]) -> list[Span]:
        """From the end of the prompt that asks for the answer, to the end of its turn."""
        whole, so_far = self.outcome.whole, self._start(i + 1)[0]
        prompt = self._start(i, True)[0] if i else ""
        inside = all(len(prompt) <= start and end <= len(so_far) for start, end in said)
        if i and inside and so_far.startswith(prompt) and whole.startswith(so_far):
            return [(len(prompt), len(so_far))]
        # Some templates write the last turn differently, as Qwen3's does.
        if not self.outcome.places:
            raise Lost("its answers cannot be located. Mark them in it with {% generation %}")
        if not said:
            return []
        first, last = said[0][0], said[-1][1]
        before = max((end for _, (_, end) in self.outcome.places if end <= first), default=None)
        start = first if before is None or not i else self._follows(before, i, True)
        return [(min(start, first), self._follows(last, i + 1, False))]

    def _follows(self, at: int, count: int, prompt: bool) -> int:
        """How far the text goes on from `at` as that of `count` messages does after its last."""
        marked = self.render(self.given.messages[:count], self.given.variables, prompt)[0]
        tail = _MARKS.split(marked)[-1]
        shared = os.path.commonprefix([tail, self.outcome.whole[at : at + len(tail)]])  # noqa: RUF071
        # Two different special tokens may begin alike.
        return at + len(shared if shared == tail else re.sub(r"[<\[][^>\]]*$", "", shared))
