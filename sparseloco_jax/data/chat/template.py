"""Tokenizes conversations, and tells which of their tokens are the answers."""

import collections
import contextlib
import json
import os
import signal
import subprocess
import sys
import threading
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from sparseloco_jax.data.chat import answers
from sparseloco_jax.data.chat.messages import Json
from sparseloco_jax.data.config import SpecialTokens
from sparseloco_jax.data.records import Conversation, Tokenized
from sparseloco_jax.data.tokenizer import HuggingFaceTokenizer, Tokenizer
from sparseloco_jax.errors import UserError, require

SECONDS = 10.0
"""Of processor time, for one conversation."""
MEMORY = 2**30

_IN_SEVERAL = "that became several, since the template drops the reasoning of earlier answers"
_SPELLED = "whose messages spell a special token, which is read as that token"
_ASK, _ANSWER = {"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}
_CALL = {"id": "123456789", "type": "function", "function": {"name": "c", "arguments": {}}}
_PROBES: list[list[Json]] = [
    [_ASK, _ANSWER, _ASK, _ANSWER],
    [_ASK, _ANSWER | {"reasoning_content": "c"}],
    [_ASK, {"role": "assistant", "content": "", "tool_calls": [_CALL]}],
    [_ASK, {"role": "assistant", "content": "", "tool_calls": [_CALL, _CALL]}],
]


class ChatEncoder:
    """Starts the sandbox's process when it is first needed. Threads may share it.

    `mode` says what the spelling of a special token is in a message.
    """

    def __init__(self, tokenizer: Tokenizer, mode: SpecialTokens = "auto") -> None:
        self._tokenizer, self._templates = tokenizer, tokenizer.templates
        self._mode: SpecialTokens = "text" if mode == "auto" and tokenizer.splits_special else mode
        self._process: subprocess.Popen[bytes] | None = None
        self._lock = threading.Lock()

    def encode(
        self, conversations: Sequence[Conversation], notices: collections.Counter[str]
    ) -> list[list[Tokenized]]:
        """The documents of each conversation. Most have one, and one with no answer has none."""
        if "default" not in self._templates or not conversations:
            return [[self._without_template(conversation)] for conversation in conversations]
        replies = [reply["documents"] for reply in self._render(conversations)]
        encoded = iter(self._encoded([document for reply in replies for document in reply]))
        results = []
        for conversation, reply in zip(conversations, replies, strict=True):
            own = [next(encoded) for _ in reply]
            notes = {note for document in reply for note in document["notes"]}
            notes |= {_IN_SEVERAL} if reply[1:] else set()
            notes |= {_SPELLED} if any(len(document.spelled) for document in own) else set()
            notices.update(f"Conversations {note}: %d." for note in notes)
            results.append([Tokenized(conversation.where, d.tokens, d.counted) for d in own])
        return results

    def prompt(self, messages: list[Json]) -> np.ndarray:
        asked = Conversation("The prompt", messages, {}, len(json.dumps(messages)))
        if "default" not in self._templates:
            raise self._no_template(asked)
        return self._tokenizer.encode_batch([self._render([asked], prompts=True)[0]["text"]])[0]

    def verbatim(self, conversation: Conversation, prompt: bool) -> tuple[str, list[Any]]:
        """What the template alone makes of it, and the parts that it tags."""
        return self._render([conversation], verbatim=prompt)[0]["rendered"]

    def turn_ends(self) -> list[int]:
        ends, inner = list[int](), set[int]()
        for messages in _PROBES if "default" in self._templates else ():
            with contextlib.suppress(UserError):  # A template need not know tools.
                reply = self._render([Conversation("", messages, {}, 2**10)])[0]
                for document in self._encoded(reply["documents"]):
                    for body, closing in document.answers:
                        inner.update(body)
                        # The others close a call, which another may follow.
                        ends += closing[-1:] if "tool_calls" in messages[-1] else closing
        return [token for token in dict.fromkeys(ends) if token not in inner]

    def _encoded(self, documents: list[Json]) -> list[answers.Encoded]:
        tokenizer = self._tokenizer
        assert isinstance(tokenizer, HuggingFaceTokenizer)
        encodings = tokenizer.encode_with_offsets([document["text"] for document in documents])
        return [
            answers.encoded(tokenizer, document, *encoding, self._mode)
            for document, encoding in zip(documents, encodings, strict=True)
        ]

    def _no_template(self, conversation: Conversation) -> UserError:
        return UserError(
            f"{conversation.where} is a conversation, and the tokenizer {self._tokenizer.name!r} "
            "has no chat template. Name a chat model's tokenizer with --tokenizer (in `train`, "
            "--data.tokenizer), or a folder with a chat_template.jinja beside tokenizer.json."
        )

    def _without_template(self, conversation: Conversation) -> Tokenized:
        """For a base model, a completion simply continues its prompt."""
        tokenizer = self._tokenizer
        if not conversation.plain:
            raise self._no_template(conversation)
        prompt, completion = (message["content"] for message in conversation.messages)
        encode = tokenizer.encode_literally if self._mode == "text" else tokenizer.encode_batch
        asked, whole = (tokens.tolist() for tokens in encode([prompt, prompt + completion]))
        start, end = list(tokenizer.start_tokens), tokenizer.end_token
        start = [] if whole[: len(start)] == start else start
        tokens = start + whole + ([] if end is None or whole[-1:] == [end] else [end])
        shared = len(os.path.commonprefix([asked, whole]))  # noqa: RUF071 (these are no paths)
        counted = np.arange(len(tokens)) >= len(start) + shared
        return Tokenized(conversation.where, np.array(tokens, np.int64), counted)

    def _render(
        self, conversations: Sequence[Conversation], prompts: bool = False, **more: bool
    ) -> list[Any]:
        assert isinstance(self._tokenizer, HuggingFaceTokenizer)
        with_tools = "tool_use" if "tool_use" in self._templates else "default"
        jobs = [
            (with_tools if "tools" in c.variables else "default", c.messages, c.variables, c.size)
            for c in conversations
        ]
        request = {"templates": self._templates, "variables": self._tokenizer.named_tokens, **more}
        with self._lock:
            return self._ask(request | {"conversations": jobs, "prompts": prompts}, conversations)

    def _ask(self, request: Json, conversations: Sequence[Conversation]) -> list[Any]:
        process = self._process = self._process or _start()
        assert process.stdin
        assert process.stdout
        with contextlib.suppress(BrokenPipeError):  # The empty reply below tells of it.
            process.stdin.write(json.dumps(request | {"seconds": SECONDS}).encode() + b"\n")
            process.stdin.flush()
        replies = []
        for conversation in conversations:
            line = process.stdout.readline()
            reply = json.loads(line) if line.endswith(b"\n") else {"error": _cause(process.wait())}
            if "error" in reply:
                self.close()
                raise UserError(
                    f"{conversation.where}: the chat template of {self._tokenizer.name!r} fails "
                    f"on this record: {reply['error']}"
                )
            replies.append(reply)
        return replies

    def close(self) -> None:
        if process := self._process:
            self._process = None
            with contextlib.suppress(BrokenPipeError), process:
                process.kill()


def chat_prompt(tokenizer: Tokenizer, messages: list[dict[str, Any]]) -> np.ndarray:
    """The tokens, as int32, that ask the assistant for its next message."""
    with contextlib.closing(ChatEncoder(tokenizer)) as encoder:
        return encoder.prompt(messages).astype(np.int32)


def turn_ends(tokenizer: Tokenizer) -> list[int]:
    """The tokens with which a model learns to end its turn, if it is trained on conversations."""
    with contextlib.closing(ChatEncoder(tokenizer)) as encoder:
        return encoder.turn_ends()


def _start() -> "subprocess.Popen[bytes]":
    require("jinja2", "hf")
    # Only what Python needs to start: no credentials are within a template's reach.
    environment = {k: v for k, v in os.environ.items() if k in ("LD_LIBRARY_PATH", "PYTHONHOME")}
    # As a package of its own, this folder is imported without JAX.
    path = [str(Path(__file__).parents[1]), *filter(None, sys.path)]
    environment |= {"PYTHONPATH": os.pathsep.join(path), "PYTHONHASHSEED": "0"}
    return subprocess.Popen(
        [sys.executable, "-P", "-m", "chat.sandbox", str(MEMORY)],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        env=environment,
    )


def _cause(status: int) -> str:
    if status == -signal.SIGPROF:
        return f"it takes more than {SECONDS:g} s"
    return f"its sandbox, which has {MEMORY >> 20} MiB of memory, ended with status {status}"
