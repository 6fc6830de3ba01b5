"""Rows side by side, each on CPU cores of its own. A small model keeps only one core busy."""

import multiprocessing
import os
import signal
import sys
from collections.abc import Callable, Sequence
from multiprocessing.connection import wait
from typing import Any

from sparseloco_jax.errors import UserError

Jobs = Sequence[Callable[[], object]]


def _work(jobs: Jobs, started: Any, worker: int, workers: int) -> None:
    if hasattr(os, "sched_setaffinity"):
        cores = sorted(os.sched_getaffinity(0))
        os.sched_setaffinity(0, cores[worker::workers] or cores)
    try:
        while True:
            with started.get_lock():
                number, started.value = started.value, started.value + 1
            if number >= len(jobs):
                return
            jobs[number]()
    except UserError as error:
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(2)


def run_all(jobs: Jobs, workers: int) -> None:
    """Starts the jobs in their order. A signal, or a job that fails, stops all of them."""
    if workers == 1:
        for job in jobs:
            job()
        return
    context = multiprocessing.get_context("spawn")
    started, running = context.Value("i", 0), {}
    handler = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        for worker in range(workers):
            process = context.Process(target=_work, args=(jobs, started, worker, workers))
            process.start()
            running[process.sentinel] = process
        while running:
            process = running.pop(wait(list(running))[0])
            process.join()
            if status := process.exitcode:
                sys.exit(status if status > 0 else 128 - status)
    finally:
        for process in running.values():
            process.terminate()
        for process in running.values():
            process.join()
        signal.signal(signal.SIGTERM, handler)
