"""`sparseloco prepare`."""

from pathlib import Path

import tyro
from rich.console import Console
from rich.progress import BarColumn, Progress, TimeElapsedColumn, TimeRemainingColumn

from sparseloco_jax.data.config import DEFAULT_CACHE_GB, DEFAULT_VALIDATION_FRACTION, SpecialTokens
from sparseloco_jax.data.prepare import SHARD_TOKENS, prepare


def _prepare(
    inputs: list[str],
    /,
    out: Path,
    tokenizer: str = "bytes",
    text_field: str = "text",
    validation_fraction: float = DEFAULT_VALIDATION_FRACTION,
    shard_tokens: int = SHARD_TOKENS,
    special_tokens: SpecialTokens = "auto",
    cache_gb: float = DEFAULT_CACHE_GB,
) -> None:
    """Turns files of text, records and conversations into token shards. The same command resumes.

    Args:
        inputs: Files, folders and patterns: here, in a bucket or on the hub. They may be packed.
        out: The folder to write, for `train --data.path`.
        tokenizer: bytes, or a Hugging Face tokenizer by name or path.
        text_field: The field of a record that holds its text, messages or tokens.
        validation_fraction: The share of tokens that training holds out, if the data has no
            validation files of its own.
        shard_tokens: Tokens per file. An interruption loses the work on one file.
        special_tokens: What the spelling of a special token, such as <s>, is inside a document.
            auto: text, unless the document both begins and ends with one.
        cache_gb: The most that files from a bucket or the hub take on this disk, in gigabytes.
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
            special_tokens=special_tokens,
            cache_gb=cache_gb,
        )
    print(f"documents: {index.documents:,}, and {index.empty_documents:,} empty ones")
    tokens = sum(index.shard_tokens)
    held_out = index.held_out_tokens / tokens or validation_fraction
    print(f"tokens:    {tokens:,}, {held_out:.2%} of them held out")
    print(f"shards:    {len(index.shard_tokens)}, in {out}")


def main(argv: list[str]) -> None:
    tyro.cli(_prepare, args=argv, prog="sparseloco prepare")
