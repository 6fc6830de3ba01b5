"""All messages between the hosts of one job. Every host makes the same calls, in one order."""

import contextlib
import itertools
import json
import threading
import uuid
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils

from sparseloco_jax.errors import UserError


def is_first() -> bool:
    """Whether this is the host that logs."""
    return jax.process_index() == 0


def from_all(value: Any) -> list[Any]:
    """Every host's value, which must be JSON data, in the order of the hosts."""
    text = np.frombuffer(json.dumps(value).encode(), np.uint8)
    if jax.process_count() == 1:
        return [json.loads(text.tobytes())]
    longest = int(multihost_utils.process_allgather(np.int32(len(text))).max())
    # Few distinct lengths, since each is compiled.
    padded = np.pad(text, (0, 8 ** -(-longest.bit_length() // 3) - len(text)), constant_values=32)
    return [json.loads(row.tobytes()) for row in multihost_utils.process_allgather(padded)]


def from_first(value: Any) -> Any:
    """The first host's value, on every host."""
    return from_all(value if is_first() else None)[0]


@contextlib.contextmanager
def together() -> Iterator[None]:
    """Makes a `UserError` on any host one on all, so that none is left waiting."""
    try:
        yield
    except UserError as error:
        from_all(str(error))
        raise
    for host, message in enumerate(from_all(None)):
        if message is not None:
            raise UserError(f"On host {host}: {message}")


class Channel:
    """Questions from the first host, and the others' answers, through the job's coordinator.

    Only making one is a collective. The rest needs no device, so any thread can use it.
    """

    def __init__(self) -> None:
        from orbax.checkpoint import multihost  # Slow to import, and a lone host needs none.

        self._client = multihost.get_jax_distributed_client()
        self._name, self._numbers = f"sparseloco/{from_first(uuid.uuid4().hex)}", itertools.count()
        self._closed, self._turn = threading.Event(), threading.Lock()

    def _take(self, key: str) -> bytes | None:
        while not self._closed.is_set():
            try:
                data = self._client.blocking_key_value_get_bytes(f"{self._name}/{key}", 1000)
            except jax.errors.JaxRuntimeError as error:
                if "DEADLINE_EXCEEDED" not in str(error):
                    raise
            else:
                self._client.key_value_delete(f"{self._name}/{key}")
                return data
        return None

    def _leave(self, key: str, data: bytes) -> None:
        if not self._closed.is_set():
            self._client.key_value_set_bytes(f"{self._name}/{key}", data)

    def ask(self, data: bytes) -> int:
        with self._turn:
            number = next(self._numbers)
            for host in range(1, jax.process_count()):
                self._leave(f"question-{number}-{host}", data)
        return number

    def answers(self, number: int) -> list[bytes] | None:
        """In the order of the other hosts. None once the channel is closed."""
        taken = (self._take(f"answer-{number}-{host}") for host in range(1, jax.process_count()))
        answers = list(filter(None, taken))
        return answers if len(answers) == jax.process_count() - 1 else None

    def questions(self) -> Iterator[tuple[int, bytes]]:
        """Until this host or the first closes the channel."""
        for number in self._numbers:
            if (data := self._take(f"question-{number}-{jax.process_index()}")) in (None, b"."):
                return
            yield number, data

    def answer(self, number: int, data: bytes) -> None:
        self._leave(f"answer-{number}-{jax.process_index()}", data)

    def close(self) -> None:
        if is_first():
            self.ask(b".")
        self._closed.set()
