"""A program that renders chat templates, which come from outside and are not to be trusted.

Jinja's sandbox keeps a template from Python's objects, but not from looping for ever or filling
the memory. So this runs as a process of its own, under limits that the kernel enforces. It imports
nothing of the package, which makes it quick to start.

Each line of its input is a JSON request, and for each conversation in it one line comes back.
"""

import contextlib
import datetime
import functools
import json
import os
import re
import resource
import signal
import sys
from collections.abc import Callable, Iterator
from typing import Any, ClassVar

import jinja2
import jinja2.ext
import jinja2.sandbox

Span = tuple[int, int]
Render = Callable[..., tuple[str, list[Span]]]
# A template that shows today's date would give other tokens tomorrow.
_TODAY = datetime.datetime(2025, 1, 1)
_STAND_IN = "\ue000answer\ue001"


class _Generation(jinja2.ext.Extension):
    """`{% generation %}`, the tag with which a template marks what the assistant says."""

    tags: ClassVar[set[str]] = {"generation"}  # type: ignore[misc]

    def parse(self, parser: Any) -> jinja2.nodes.Node:
        line = next(parser.stream).lineno
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        note = jinja2.nodes.Name("note_generation", "load")
        call = jinja2.nodes.Call(note, [], [], None, None)
        return jinja2.nodes.CallBlock(call, [], [], body).set_lineno(line)


def _refuse(message: str) -> None:
    raise jinja2.TemplateError(message)


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    allowed = {name: options[name] for name in options.keys() & {"indent", "separators"}}
    sort = bool(options.get("sort_keys"))
    return json.dumps(value, ensure_ascii=ensure_ascii, sort_keys=sort, **allowed)


@functools.cache
def _compiled(source: str) -> jinja2.Template:
    """With the options and helpers that `transformers` gives, less those that draw by chance."""
    environment = jinja2.sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[_Generation, jinja2.ext.loopcontrols]
    )
    del environment.filters["random"], environment.globals["lipsum"]
    environment.filters["tojson"] = _to_json
    environment.globals["raise_exception"] = _refuse
    environment.globals["strftime_now"] = lambda form: _TODAY.strftime(form)
    return environment.from_string(source)


def _render(
    source: str, variables: dict[str, Any], limit: int, messages: list[Any], prompt: bool = False
) -> tuple[str, list[Span]]:
    """The text, and the parts of it that the template marks as the assistant's."""
    blocks, spans, size = [], [], 0

    def note(caller: Callable[[], str]) -> str:
        spans.append((size, size + len(text := caller())))
        return text

    given = {"messages": messages, "add_generation_prompt": prompt, "note_generation": note}
    for block in _compiled(source).generate({"tools": None, "documents": None} | variables | given):
        blocks.append(block)
        if (size := size + len(block)) > limit:
            raise jinja2.TemplateError(f"it writes more than {limit:,} characters")
    return "".join(blocks), spans


def _shared_start(one: str, other: str) -> str:
    return os.path.commonprefix([one, other])  # noqa: RUF071 (these are no paths)


def _answer(render: Render, messages: list[Any], i: int, whole: str) -> Span:
    """Where message `i` is: after the prompt that asks for it, to the end of its turn."""
    prompt = render(messages[:i], True)[0] if i else None
    so_far = render(messages[: i + 1])[0]
    if prompt is not None and so_far.startswith(prompt) and whole.startswith(so_far):
        return len(prompt), len(so_far)
    # Some templates write the last turn differently, as Qwen3's does. A stand-in shows the place.
    replaced = [*messages[:i], {"role": "assistant", "content": _STAND_IN}]
    before, found, after = render(replaced + messages[i + 1 :])[0].partition(_STAND_IN)
    if not found or not whole.endswith(after):
        raise jinja2.TemplateError(
            "its answers cannot be located. Mark them in it with {% generation %}"
        )
    closing = render(replaced)[0].partition(_STAND_IN)[2]
    if not after.startswith(closing):
        # Two different special tokens may begin alike.
        closing = re.sub(r"[<\[][^>\]]*$", "", _shared_start(closing, after))
    start = prompt if prompt and whole.startswith(prompt) else _shared_start(before, whole)
    return len(start), len(whole) - len(after) + len(closing)


def _rendered(render: Render, tagged: bool, messages: list[Any], first: int) -> dict[str, Any]:
    if first < 0:
        return {"text": render(messages, True)[0], "spans": []}
    whole, marked = render(messages)
    answers = [i for i, message in enumerate(messages) if message["role"] == "assistant"]
    learnt = [i for i in answers if i >= first and messages[i].get("weight") != 0]
    if not tagged:
        spans = [_answer(render, messages, i, whole) for i in learnt]
    elif len(marked) == len(answers):
        spans = [span for i, span in zip(answers, marked, strict=True) if i in learnt]
    else:
        edges = [0, *(len(render(messages[: i + 1])[1]) for i in answers)]
        turns = zip(answers, edges, edges[1:], strict=False)
        spans = [span for i, a, b in turns if i in learnt for span in marked[a:b]]
    whole.encode()  # A template can spell half of a surrogate pair, which no tokenizer takes.
    return {"text": whole, "spans": spans}


def _replies(request: dict[str, Any]) -> Iterator[dict[str, Any]]:
    for name, messages, first, variables, size in request["conversations"]:
        source = request["templates"][name]
        render = functools.partial(
            _render, source, request["variables"] | variables, len(source) + 2**16 + 16 * size
        )
        tagged = bool(re.search(r"\{%[-+]?\s*generation\s*[-+]?%\}", source))
        # The signal's default action ends the process, even in the middle of one long operation.
        signal.setitimer(signal.ITIMER_PROF, request["seconds"])
        try:
            reply = _rendered(render, tagged, messages, first)
        except MemoryError:
            reply = {"error": "it needs too much memory"}
        except Exception as error:  # A template can make Python raise anything.
            reply = {"error": str(error)[:500]}
        signal.setitimer(signal.ITIMER_PROF, 0)
        yield reply


def main(memory: int) -> None:
    signal.signal(signal.SIGPROF, signal.SIG_DFL)
    with contextlib.suppress(ValueError):  # The limit is lower already, or this is macOS.
        resource.setrlimit(resource.RLIMIT_AS, (memory, memory))
    for line in sys.stdin:
        for reply in _replies(json.loads(line)):
            print(json.dumps(reply), flush=True)


if __name__ == "__main__":
    main(int(sys.argv[1]))
