"""The progress bar, as a tracker."""

import datetime
import math
import time
from collections.abc import Mapping
from typing import Any

from rich import progress
from rich.console import Console
from rich.filesize import decimal

from sparseloco_jax.training.transport import Transport

_SECONDS_BETWEEN_LINES = 10


class ProgressBar:
    """A bar on a terminal. In a log file, a line now and then."""

    def __init__(self, transport: Transport) -> None:
        start, steps = transport.position, transport.config.steps
        self._transport, self._first_step, self._tokens = transport, start.step, start.tokens
        self._last: dict[str, Any] = {"train_loss": math.nan, "grad_norm": math.nan}
        self._began: float | None = None
        self._printed = -float("inf")
        self._console = Console(markup=False, highlight=False)
        self._bar = progress.Progress(
            progress.BarColumn(bar_width=None),
            progress.TextColumn("{task.description}", markup=False),
            console=self._console,
            expand=True,
            disable=not self._console.is_terminal,
        )
        self._task = self._bar.add_task("compiling", total=steps, completed=start.step)
        self._bar.start()

    def log(self, record: Mapping[str, Any]) -> None:
        record = self._last = {**self._last, **record}  # A round of no steps has no loss.
        steps = self._transport.config.steps
        now, step, seconds = time.monotonic(), record["step"], max(record["seconds"], 1e-9)
        if self._began is None:
            self._began = now - seconds
        pace = (now - self._began) / max(step - self._first_step, 1)
        left = datetime.timedelta(seconds=round(pace * (steps - step)))
        speed, self._tokens = (record["tokens"] - self._tokens) / seconds, record["tokens"]
        line = (
            f"step {step}/{steps}  loss {record['train_loss']:.3f}  "
            f"rate {record['learning_rate']:.2g}  grad {record['grad_norm']:.2g}  "
            f"{speed:,.0f} tokens/s  MFU {record['mfu']:.0%}  "
            f"{decimal(record['bytes_sent'])}/round  {left} left"
        )
        self._bar.update(self._task, total=steps, completed=step, description=line)
        due = now - self._printed >= _SECONDS_BETWEEN_LINES or self._transport.finished
        if due and not self._console.is_terminal:
            print(line, flush=True)
            self._printed = now

    def close(self) -> None:
        if self._console.is_terminal:
            self._bar.stop()
