"""SIGTERM and Ctrl-C as a request to stop after the round."""

import contextlib
import os
import signal
import threading
from collections.abc import Callable, Iterator

_NOTICE = b"\nSaving after this round. Press Ctrl-C again to stop at once.\n"


@contextlib.contextmanager
def stop_requests() -> Iterator[Callable[[], int]]:
    """Gives a function that returns the signal received so far, or 0."""
    received = 0

    def handle(number: int, _: object) -> None:
        nonlocal received
        if not received:
            received = number
            signal.signal(signal.SIGINT, signal.SIG_DFL)
            with contextlib.suppress(OSError):
                os.write(2, _NOTICE)  # `print` may not be entered twice.

    on_main = threading.current_thread() is threading.main_thread()
    numbers = (signal.SIGINT, signal.SIGTERM) if on_main else ()
    previous = {number: signal.signal(number, handle) for number in numbers}
    try:
        yield lambda: received
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler or signal.SIG_DFL)
