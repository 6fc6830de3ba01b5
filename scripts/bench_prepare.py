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

import tokenizers
import tyro

from sparseloco_jax.data import load_tokenizer
from sparseloco_jax.data.files import standard_library
from sparseloco_jax.data.prepare import write_shards

Measurement = tuple[float, float]


def measured(work: Callable[[], object]) -> Measurement:
    """Seconds, and this process's peak memory in MB."""
    start = time.perf_counter()
    work()
    seconds = time.perf_counter() - start
    # Not getrusage, whose peak a process inherits from its parent.
    status = dict(line.split(":", 1) for line in Path("/proc/self/status").read_text().splitlines())
    return seconds, int(status["VmHWM"].split()[0]) / 1000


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
        return measured(lambda: write_shards([source], Path(out), tokenizer, "text"))


def in_process(job: Callable[[Path, str], Measurement], source: Path, name: str) -> Measurement:
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        return pool.apply(job, (source, name))


def main(tokenizer: str = "HuggingFaceTB/SmolLM2-135M", repeats: int = 3) -> None:
    texts = (path.read_text(encoding="utf-8") for path in standard_library())
    lines = "".join(json.dumps({"text": text}) + "\n" for text in texts).encode()
    megabytes = len(lines) / 1e6
    with tempfile.TemporaryDirectory() as folder:
        small, large = Path(folder, "small.jsonl"), Path(folder, "large.jsonl")
        small.write_bytes(lines)
        with open(large, "wb") as file:
            file.writelines([lines] * 10)
        ratios = []
        for _ in range(repeats):
            alone, _ = in_process(tokenizer_alone, small, tokenizer)
            whole, memory = in_process(whole_job, small, tokenizer)
            ratios.append(alone / whole)
            print(f"tokenizer {megabytes / alone:.2f} MB/s, prepare {megabytes / whole:.2f} MB/s")
        print(f"prepare runs at {statistics.median(ratios):.0%} of the tokenizer's speed (median)")
        _, large_memory = in_process(whole_job, large, tokenizer)
        print(f"peak memory: {memory:.0f} MB for {megabytes:.0f} MB, {large_memory:.0f} MB for 10×")


if __name__ == "__main__":
    tyro.cli(main)
