"""A program that renders chat templates, which come from outside and are not to be trusted.

Jinja's sandbox keeps a template from Python's objects, but not from looping for ever or filling
the memory. So this runs as a process of its own, under limits that the kernel enforces. It imports
nothing from outside this folder, which makes it quick to start.

Each line of its input is a JSON request, and for each conversation in it one line comes back.
"""

import contextlib
import datetime
import functools
import json
import resource
import signal
import sys
from collections.abc import Callable, Iterator
from typing import Any, ClassVar

import jinja2
import jinja2.ext
import jinja2.sandbox

from . import rendering

# A template that shows today's date would give other tokens tomorrow.
_TODAY = datetime.datetime(2025, 1, 1)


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
    if isinstance(value, rendering.JsonText):
        return str(value)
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
    source: str, limit: int, messages: list[Any], variables: dict[str, Any], prompt: bool
) -> tuple[str, list[rendering.Span]]:
    """The text, and the parts of it that the template marks as the assistant's."""
    blocks, tagged, size = [], [], 0

    def note(caller: Callable[[], str]) -> str:
        tagged.append((size, text := caller()))
        return text

    given = {"messages": messages, "add_generation_prompt": prompt, "note_generation": note}
    for block in _compiled(source).generate({"tools": None, "documents": None} | variables | given):
        blocks.append(block)
        if (size := size + len(block)) > limit:
            raise jinja2.TemplateError(f"it writes more than {limit:,} characters")
    whole = "".join(blocks)
    # A tag inside a macro or a block that is captured does not know where its text will stand.
    placed = all(whole.startswith(text, start) for start, text in tagged)
    return whole, [(start, start + len(text)) for start, text in tagged if placed]


def _replies(request: dict[str, Any]) -> Iterator[dict[str, Any]]:
    for name, messages, variables, size in request["conversations"]:
        source, variables = request["templates"][name], request["variables"] | variables
        render = functools.partial(_render, source, len(source) + 2**16 + 16 * size)
        # The signal's default action ends the process, even in the middle of one long operation.
        signal.setitimer(signal.ITIMER_PROF, request["seconds"])
        reply: dict[str, Any]
        try:
            if (asks := request.get("verbatim")) is not None:
                reply = {"rendered": render(messages, variables, asks)}
            elif request["prompts"]:
                reply = {"text": rendering.prompt(render, source, messages, variables)}
            else:
                reply = {"documents": [*rendering.documents(render, source, messages, variables)]}
            # A template can spell half of a surrogate pair, which no tokenizer takes.
            json.dumps(reply, ensure_ascii=False).encode()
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
