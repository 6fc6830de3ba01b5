"""Other ways to hand a template the same conversation, for one that would lose some of it."""

import collections
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

Json = dict[str, Any]

START, END = "<think>", "</think>"
HIDDEN_END = "</th\ue002nk>"
"""Stands for `END` while a template runs. It is as long, so that no place moves."""


class Repair(NamedTuple):
    """One such way."""

    mends: tuple[str, ...]
    """The kinds of text that it may bring back. "error" is for a template that fails."""
    apply: Callable[[list[Json]], list[Json]]
    note: str = ""
    """What the user is told, if the text is not the template's own way of writing it."""
    variables: Json = {}  # noqa: RUF012 (a default, and never changed)
    last: bool = False
    """It leaves no strings for other repairs to work on."""


def _each(change: Callable[[Json], Json]) -> Callable[[list[Json]], list[Json]]:
    return lambda messages: list(map(change, messages))


def _renamed(old: str, new: str, message: Json) -> Json:
    return message | {"role": new} if message["role"] == old else message


def _without_empty_content(message: Json) -> Json:
    return message | {"content": message["content"] or None} if "tool_calls" in message else message


def _systems_joined(messages: list[Json], roles: tuple[str, ...]) -> list[Json]:
    """Each system message goes at the start of the next message, if that has one of `roles`."""
    joined: list[Json] = []
    for message in messages:
        if joined and joined[-1]["role"] in ("system", "developer") and message["role"] in roles:
            texts = joined.pop()["content"], message["content"]
            message = message | {"content": "\n\n".join(filter(None, texts))}
        joined.append(message)
    return joined


def _reasoning_apart(message: Json) -> Json:
    if message["role"] != "assistant" or "reasoning_content" in message:
        return message
    thought, found, answer = (message["content"] or "").partition(END)
    thought = thought.lstrip().removeprefix(START).strip("\n")
    apart = {"reasoning_content": thought, "content": answer.lstrip("\n")}
    return message | apart if found else message


def _reasoning_inside(message: Json) -> Json:
    if thought := (message := dict(message)).pop("reasoning_content", None):
        message["content"] = f"{START}\n{thought.strip()}\n{END}\n\n{message['content'] or ''}"
    return message


def _last_reasoning_hidden(messages: list[Json]) -> list[Json]:
    *earlier, last = map(_reasoning_inside, messages)
    return [*earlier, last | {"content": (last["content"] or "").replace(END, HIDDEN_END)}]


class _Unprintable(collections.UserList[Json]):
    """A list that a template can read, but not write out whole, brackets and all."""

    def __repr__(self) -> str:
        raise TypeError("it takes no list of parts")


def _in_parts(message: Json) -> Json:
    thought, text = message.get("reasoning_content"), message["content"]
    parts = [{"type": "thinking", "thinking": thought}] * bool(thought)
    return message | {"content": _Unprintable([*parts, {"type": "text", "text": text or ""}])}


_SYSTEM = ("system", "developer", "error")
_INSIDE = f"whose reasoning the template drops, and is written between {START} and {END}"
REPAIRS = (
    Repair(("tool call", "error"), _each(_without_empty_content)),
    *(
        Repair(("tool", "error"), _each(functools.partial(_renamed, "tool", role)))
        for role in ("ipython", "function", "observation", "environment", "tool_response")
    ),
    Repair(_SYSTEM, functools.partial(_systems_joined, roles=("system", "developer"))),
    Repair(("reasoning",), list, variables={"enable_thinking": True, "thinking": True}),
    Repair(("reasoning",), _each(_reasoning_apart)),
    Repair(("user", "assistant", "reasoning", "error"), _each(_in_parts), last=True),
    Repair(
        _SYSTEM,
        functools.partial(_systems_joined, roles=("system", "developer", "user")),
        "whose system message the template drops, and begins the user's message instead",
    ),
    Repair(("reasoning",), _each(_reasoning_inside), _INSIDE),
    Repair(("reasoning",), _last_reasoning_hidden, _INSIDE),
)
"""In the order in which they are tried: the template's own ways come first."""
