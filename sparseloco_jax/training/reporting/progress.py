"""The progress bar, as a tracker."""

import datetime
import math
import time
from collections.abc import Mapping
from typing import Any

from rich import progress
from rich.console import Console
from rich.filesize import decimal

from sparseloco_jax.training.state import Position

_SECONDS_BETWEEN_LINES = 10


class ProgressBar:
    """A bar on a terminal. In a log file, a line now and then."""

    def __init__(self, steps: int, start: Position) -> None:
        self._steps, self._first_step, self._tokens = steps, start.step, start.tokens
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
        now, step, seconds = time.monotonic(), record["step"], max(record["seconds"], 1e-9)
        if self._began is None:
            self._began = now - seconds
        pace = (now - self._began) / max(step - self._first_step, 1)
        left = datetime.timedelta(seconds=round(pace * (self._steps - step)))
        speed, self._tokens = (record["tokens"] - self._tokens) / seconds, record["tokens"]
        line = (
            f"step {step}/{self._steps}  loss {record['train_loss']:.3f}  "
            f"rate {record['learning_rate']:.2g}  grad {record.get('grad_norm', math.nan):.2g}  "
            f"{speed:,.0f} tokens/s  MFU {record['mfu']:.0%}  "
            f"{decimal(record['bytes_sent'])}/round  {left} left"
        )
        self._bar.update(self._task, completed=step, description=line)
        due = now - self._printed >= _SECONDS_BETWEEN_LINES or step >= self._steps
        if due and not self._console.is_terminal:
            print(line, flush=True)
            self._printed = now

    def close(self) -> None:
        if self._console.is_terminal:
            self._bar.stop()
