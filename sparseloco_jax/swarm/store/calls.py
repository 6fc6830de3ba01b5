"""A peer's hosts as one: the first calls a method, and each runs it on an object of its own."""

import functools
import typing
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import jax
import msgspec

from sparseloco_jax.errors import UserError
from sparseloco_jax.hosts import Channel
from sparseloco_jax.swarm.protocol.records import Absent, Invalid, Unreadable
from sparseloco_jax.swarm.store.clock import Clock, Stopped

P = ParamSpec("P")
T = TypeVar("T")


class _Call(msgspec.Struct):
    owner: str
    method: str
    arguments: list[msgspec.Raw]


class _Answer(msgspec.Struct):
    value: msgspec.Raw
    failure: str | None = None
    """The name of the exception. `value` is then its message."""
    keys: list[str] = []

    def result(self, kind: Any, host: int) -> Any:
        value = msgspec.json.decode(self.value, type=str if self.failure else kind)
        if self.failure in ("Absent", "Unreadable"):
            raise (Absent if self.failure == "Absent" else Unreadable)(value, self.keys)
        if self.failure == "Stopped":
            raise Stopped
        if self.failure:
            raise (
                Invalid(value)
                if self.failure == "Invalid"
                else UserError(f"On host {host}: {value}")
            )
        return value


def _raw(value: Any) -> msgspec.Raw:
    return msgspec.Raw(msgspec.json.encode(value))


@functools.cache
def _types(function: Callable[..., Any]) -> list[Any]:
    """Of the arguments, and last of the result."""
    return list(typing.get_type_hints(function).values())


class AllHosts:
    """With no channel, there is one. Methods need annotations that msgspec can read back."""

    def __init__(self, channel: Channel | None = None) -> None:
        self._channel = channel

    @classmethod
    def of_the_job(cls) -> "AllHosts":
        """Every host calls it."""
        return cls(Channel() if jax.process_count() > 1 else None)

    def call(self, method: Callable[P, T], *arguments: P.args, **_: P.kwargs) -> list[T]:
        """Every host's result. It raises only once all have finished."""
        bound: Any = method
        if self._channel is None:
            return [bound(*arguments)]
        call = _Call(type(bound.__self__).__name__, bound.__name__, list(map(_raw, arguments)))
        number = self._channel.ask(msgspec.json.encode(call))
        try:
            own = bound(*arguments)
        finally:
            answers = self._channel.answers(number)
        if answers is None:
            raise Stopped
        kind = _types(bound.__func__)[-1]
        opened = (msgspec.json.decode(answer, type=_Answer) for answer in answers)
        return [own, *(answer.result(kind, host) for host, answer in enumerate(opened, 1))]

    def serve(self, *objects: Any) -> None:
        """On the other hosts. It returns when the channel is closed."""
        channel, owners = self._channel, {type(x).__name__: x for x in objects}
        assert channel

        def run(number: int, data: bytes) -> None:
            try:
                call = msgspec.json.decode(data, type=_Call)
                method = getattr(owners[call.owner], call.method)
                pairs = zip(call.arguments, _types(method.__func__), strict=False)
                answer = _Answer(_raw(method(*(msgspec.json.decode(x, type=t) for x, t in pairs))))
            except Exception as error:
                name, keys = type(error).__name__, getattr(error, "keys", [])
                known = isinstance(error, UserError | Invalid)
                answer = _Answer(_raw(str(error) if known else repr(error)), name, list(keys))
            channel.answer(number, msgspec.json.encode(answer))

        for question in channel.questions():
            Clock().background(functools.partial(run, *question))

    def dismiss(self) -> None:
        if self._channel:
            self._channel.close()
