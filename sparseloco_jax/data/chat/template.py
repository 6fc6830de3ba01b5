"""Tokenizes conversations, and tells which of their tokens are the answers."""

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

from sparseloco_jax.data.records import Conversation, Tokenized
from sparseloco_jax.data.tokenizer import HuggingFaceTokenizer, Tokenizer
from sparseloco_jax.errors import UserError, require

SECONDS = 10.0
"""Of processor time, for one conversation."""
MEMORY = 2**30


def _templates(tokenizer: Tokenizer) -> dict[str, str]:
    given = tokenizer.chat_template if isinstance(tokenizer, HuggingFaceTokenizer) else None
    if isinstance(given, list):
        given = {t.get("name"): t.get("template") for t in given if isinstance(t, dict)}
    named = given if isinstance(given, dict) else {"default": given}
    return {name: text for name, text in named.items() if text and isinstance(text, str)}


class ChatEncoder:
    """Starts the sandbox's process when it is first needed. Threads may share it."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer, self._templates = tokenizer, _templates(tokenizer)
        self._process: subprocess.Popen[bytes] | None = None
        self._lock = threading.Lock()

    def encode(self, conversations: Sequence[Conversation]) -> list[Tokenized]:
        tokenizer = self._tokenizer
        if "default" not in self._templates or not conversations:
            return [self._without_template(conversation) for conversation in conversations]
        assert isinstance(tokenizer, HuggingFaceTokenizer)
        with self._lock:
            replies = self._render(conversations, tokenizer.named_tokens)
        encodings = tokenizer.encode_with_offsets([reply["text"] for reply in replies])
        results = []
        for chat, reply, (tokens, offsets) in zip(conversations, replies, encodings, strict=True):
            counted = np.zeros(len(tokens), bool)
            for start, end in reply["spans"]:
                counted |= (offsets[:, 0] < end) & (offsets[:, 1] > start)
            results.append(Tokenized(chat.where, tokens, counted))
        return results

    def _without_template(self, conversation: Conversation) -> Tokenized:
        """For a base model, a completion simply continues its prompt."""
        tokenizer = self._tokenizer
        if not conversation.plain:
            raise UserError(
                f"{conversation.where} is a conversation, and the tokenizer {tokenizer.name!r} has "
                "no chat template. Name a chat model's tokenizer with --tokenizer (in `train`, "
                "--data.tokenizer), or a folder with a chat_template.jinja beside tokenizer.json."
            )
        prompt, completion = (message["content"] for message in conversation.messages)
        encode = tokenizer.encode_literally if tokenizer.splits_special else tokenizer.encode_batch
        asked, whole = (tokens.tolist() for tokens in encode([prompt, prompt + completion]))
        start, end = list(tokenizer.start_tokens), tokenizer.end_token
        start = [] if whole[: len(start)] == start else start
        tokens = start + whole + ([] if end is None or whole[-1:] == [end] else [end])
        shared = len(os.path.commonprefix([asked, whole]))  # noqa: RUF071 (these are no paths)
        counted = np.arange(len(tokens)) >= len(start) + shared
        return Tokenized(conversation.where, np.array(tokens, np.int64), counted)

    def _render(self, conversations: Sequence[Conversation], names: dict[str, str]) -> list[Any]:
        with_tools = "tool_use" if "tool_use" in self._templates else "default"
        jobs = [
            (with_tools if "tools" in c.variables else "default", *c[1:5]) for c in conversations
        ]
        request = {"templates": self._templates, "variables": names, "conversations": jobs}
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
    asked = Conversation("The prompt", messages, -1, {}, len(json.dumps(messages)))
    with contextlib.closing(ChatEncoder(tokenizer)) as encoder:
        return encoder.encode([asked])[0].tokens.astype(np.int32)


def _start() -> "subprocess.Popen[bytes]":
    require("jinja2", "hf")
    # Only what Python needs to start: no credentials are within a template's reach.
    environment = {k: v for k, v in os.environ.items() if k in ("LD_LIBRARY_PATH", "PYTHONHOME")}
    environment |= {"PYTHONPATH": os.pathsep.join(filter(None, sys.path)), "PYTHONHASHSEED": "0"}
    return subprocess.Popen(
        [sys.executable, "-P", str(Path(__file__).with_name("sandbox.py")), str(MEMORY)],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        env=environment,
    )


def _cause(status: int) -> str:
    if status == -signal.SIGPROF:
        return f"it takes more than {SECONDS:g} s"
    return f"its sandbox, which has {MEMORY >> 20} MiB of memory, ended with status {status}"
