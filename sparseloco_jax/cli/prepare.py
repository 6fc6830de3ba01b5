"""`sparseloco prepare`."""

from pathlib import Path

import tyro
from rich.console import Console
from rich.progress import BarColumn, Progress, TimeElapsedColumn, TimeRemainingColumn

from sparseloco_jax.data.config import DEFAULT_VALIDATION_FRACTION
from sparseloco_jax.data.prepare import SHARD_TOKENS, prepare


def _prepare(
    inputs: list[str],
    /,
    out: Path,
    tokenizer: str = "bytes",
    text_field: str = "text",
    validation_fraction: float = DEFAULT_VALIDATION_FRACTION,
    shard_tokens: int = SHARD_TOKENS,
) -> None:
    """Turns text, JSON Lines and Parquet files into token shards. The same command resumes.

    Args:
        inputs: Files, folders and patterns. Files may be compressed with gzip or zstd.
        out: The folder to write, for `train --data.path`.
        tokenizer: bytes, or a Hugging Face tokenizer by name or path.
        text_field: The field of a JSON or Parquet record that holds its text.
        validation_fraction: The share of tokens that training holds out.
        shard_tokens: Tokens per file. An interruption loses the work on one file.
    """
    columns = ("{task.description}", BarColumn(), TimeElapsedColumn(), TimeRemainingColumn())
    with Progress(*columns, console=Console(stderr=True), transient=True) as progress:
        task = progress.add_task("Reading", total=None)

        def show(done: int, total: int, tokens: int) -> None:
            known = total if done else None  # Until a file is finished, the bar only pulses.
            progress.update(task, completed=done, total=known, description=f"{tokens:,} tokens")

        index = prepare(
            inputs,
            out,
            tokenizer=tokenizer,
            text_field=text_field,
            validation_fraction=validation_fraction,
            shard_tokens=shard_tokens,
            on_progress=show,
        )
    print(f"documents: {index.documents:,}, and {index.empty_documents:,} empty ones")
    print(f"tokens:    {sum(index.shard_tokens):,}, {validation_fraction:.2%} of them held out")
    print(f"shards:    {len(index.shard_tokens)}, in {out}")


def main(argv: list[str]) -> None:
    tyro.cli(_prepare, args=argv, prog="sparseloco prepare")
