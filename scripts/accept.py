"""Accepts an accelerator: checks that it computes the right things, and measures how fast.

    python scripts/accept.py [--out accepted.md] [--only kernels speed ...]

It prints one table, and exits with 1 if a check fails. On a CPU every check is scaled down.
"""

import json
import os
import subprocess
import sys
import time
from pathlib import Path
from typing import Literal, get_args

import tyro

from sparseloco_jax.atomic import write_atomically

Check = Literal["kernels", "attention", "state", "step", "benchmark", "speed"]
# They add up to less than eight minutes.
SECONDS = {"kernels": 70, "attention": 45, "state": 110, "step": 70, "benchmark": 50, "speed": 130}


def _run(check: str, seconds: float) -> tuple[str, list[list[str]]]:
    """In a process of its own, so that a crash or a hang costs one row."""
    env = dict(os.environ)
    if check == "state":
        env["XLA_FLAGS"] = f"{env.get('XLA_FLAGS', '')} --xla_gpu_deterministic_ops=true".strip()
    command = [sys.executable, "-m", "acceptance.checks", check]
    try:
        done = subprocess.run(
            command, cwd=Path(__file__).parent, env=env, capture_output=True, timeout=seconds
        )
    except subprocess.TimeoutExpired:
        return "", [[check, "FAILED", f"Unfinished after {seconds:g} s."]]
    if done.returncode:
        sys.stderr.buffer.write(done.stderr)
        return "", [[check, "FAILED", f"Exit status {done.returncode}; see the output above."]]
    device, rows = json.loads(done.stdout.splitlines()[-1])
    return device, rows


def main(
    out: Path = Path("accepted.md"), only: tuple[Check, ...] = get_args(Check), patience: float = 1
) -> None:
    """Accepts an accelerator.

    Args:
      out: where the table is written.
      only: the checks to run.
      patience: multiplies each check's time limit.
    """
    start = time.monotonic()
    results = [_run(check, patience * SECONDS[check]) for check in only]
    device = max(device for device, _ in results) or "An unknown device"
    rows = [row for _, rows in results for row in rows]
    lines = [f"{device}, in {time.monotonic() - start:.0f} s.", "", "| Check | | Result |"]
    lines += ["| --- | --- | --- |", *(f"| {' | '.join(row)} |" for row in rows), ""]
    print(table := "\n".join(lines))
    write_atomically(out, table.encode())
    sys.exit(any(verdict == "FAILED" for _, verdict, _ in rows))


if __name__ == "__main__":
    tyro.cli(main)
