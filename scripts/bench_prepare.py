"""Speed of `prepare` against its tokenizer alone, and its memory at ten times the input.

python scripts/bench_prepare.py [--tokenizer NAME]

The input is the standard library's source as JSON Lines. Each measurement has its own process.
"""

import json
import multiprocessing
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import tokenizers
import tyro

from sparseloco_jax.data import load_tokenizer
from sparseloco_jax.data.documents import Job
from sparseloco_jax.data.files import standard_library
from sparseloco_jax.data.prepare import write_shards


class Measurement(NamedTuple):
    seconds: float
    cpu_seconds: float
    peak_mb: float


def measured(work: Callable[[], object]) -> Measurement:
    start, cpu_start = time.perf_counter(), time.process_time()
    work()
    seconds, cpu_seconds = time.perf_counter() - start, time.process_time() - cpu_start
    # Not getrusage, whose peak a process inherits from its parent.
    status = dict(line.split(":", 1) for line in Path("/proc/self/status").read_text().splitlines())
    return Measurement(seconds, cpu_seconds, int(status["VmHWM"].split()[0]) / 1000)


def tokenizer_alone(source: Path, name: str) -> Measurement:
    """Its fastest batch call, on texts that are already in memory, with the result unread."""
    tokenizer = tokenizers.Tokenizer.from_str(
        load_tokenizer(name).files()["tokenizer.json"].decode()
    )
    texts = [json.loads(line)["text"] for line in source.read_text().splitlines()]
    return measured(lambda: tokenizer.encode_batch_fast(texts, add_special_tokens=False))


def whole_job(source: Path, name: str) -> Measurement:
    """All that `prepare` does once the tokenizer is loaded: read, parse, encode, hash, write."""
    tokenizer = load_tokenizer(name)
    with tempfile.TemporaryDirectory() as out:
        return measured(lambda: write_shards(Job([source], tokenizer), Path(out)))


def in_process(job: Callable[[Path, str], Measurement], source: Path, name: str) -> Measurement:
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        return pool.apply(job, (source, name))


def main(tokenizer: str = "HuggingFaceTB/SmolLM2-135M", repeats: int = 5) -> None:
    texts = (path.read_text(encoding="utf-8") for path in standard_library())
    lines = "".join(json.dumps({"text": text}) + "\n" for text in texts).encode()
    size = len(lines) / 1e6
    with tempfile.TemporaryDirectory() as folder:
        small, large = Path(folder, "small.jsonl"), Path(folder, "large.jsonl")
        small.write_bytes(lines)
        with open(large, "wb") as file:
            file.writelines([lines] * 10)
        pairs = []
        for _ in range(repeats):
            alone, whole = (
                in_process(job, small, tokenizer) for job in (tokenizer_alone, whole_job)
            )
            pairs.append((alone, whole))
            print(f"MB/s: tokenizer {size / alone.seconds:.2f}, prepare {size / whole.seconds:.2f}")
        by_clock = statistics.median(a.seconds / w.seconds for a, w in pairs)
        # On a busy machine the clock favours whichever has more threads; CPU time does not.
        by_cpu = statistics.median(a.cpu_seconds / w.cpu_seconds for a, w in pairs)
        print(f"prepare's speed, of the tokenizer's: {by_clock:.0%}; {by_cpu:.0%} per CPU second")
        tenfold = in_process(whole_job, large, tokenizer).peak_mb
        print(f"peak memory: {whole.peak_mb:.0f} MB for {size:.0f} MB, {tenfold:.0f} MB for 10×")


if __name__ == "__main__":
    tyro.cli(main)
