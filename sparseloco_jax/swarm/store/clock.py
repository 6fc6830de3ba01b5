"""Time and threads, which a simulation can replace."""

import contextlib
import dataclasses
import random
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

T = TypeVar("T")
U = TypeVar("U")
TRANSFERS = 8


class Stopped(Exception):
    """The peer was told to stop while it waited."""


def parallel(function: Callable[[T], U], items: Iterable[T]) -> list[U]:
    if len(items := list(items)) < 2:
        return list(map(function, items))
    with ThreadPoolExecutor(TRANSFERS) as pool:
        return list(pool.map(function, items))


@dataclasses.dataclass
class Clock:
    """All that a peer knows of time. Only differences are used, so peers need not agree."""

    stop: threading.Event = dataclasses.field(default_factory=threading.Event)

    def now(self) -> float:
        return time.monotonic()

    def sleep(self, seconds: float) -> None:
        if self.stop.wait(seconds):
            raise Stopped

    def stopped(self) -> bool:
        return self.stop.is_set()

    def jitter(self, low: float, high: float) -> float:
        return random.uniform(low, high)

    def parallel(self, function: Callable[[T], U], items: Iterable[T]) -> list[U]:
        return parallel(function, items)

    def background(self, function: Callable[[], None]) -> Callable[[], None]:
        """Starts `function`, and returns a function that waits for it."""
        done: Future[None] = Future()

        def run() -> None:
            try:
                function()
                done.set_result(None)
            except BaseException as error:
                done.set_exception(error)

        threading.Thread(target=run, daemon=True).start()
        return done.result

    @contextlib.contextmanager
    def meanwhile(self, chore: Callable[[], float]) -> Iterator[None]:
        """Repeats `chore`, which gives the seconds until its next turn."""
        done = threading.Event()

        def repeat() -> None:
            pause = 0.0
            with contextlib.suppress(Stopped):
                while not done.wait(max(pause, 0.1)):
                    pause = chore()

        wait = self.background(repeat)
        try:
            yield
        finally:
            done.set()
            wait()
