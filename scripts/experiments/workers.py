"""Rows side by side, each on CPU cores of its own. A small model keeps only one core busy."""

import multiprocessing
import os
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from typing import Any


def _take_cores(shares: Any) -> None:
    if cores := shares.get():
        os.sched_setaffinity(0, cores)


def run_all(jobs: Sequence[Callable[[], object]], workers: int) -> None:
    """Starts the jobs in their order. One that fails ends the others that have not started."""
    if workers == 1:
        for job in jobs:
            job()
        return
    context = multiprocessing.get_context("spawn")
    cores = sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else []
    shares = context.SimpleQueue()
    for worker in range(workers):
        shares.put(cores[worker::workers])
    pool = ProcessPoolExecutor(workers, context, _take_cores, (shares,))
    try:
        for future in [pool.submit(job) for job in jobs]:
            future.result()
    finally:
        pool.shutdown(cancel_futures=True)
