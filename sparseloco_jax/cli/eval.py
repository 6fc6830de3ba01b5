"""`sparseloco eval`."""

import dataclasses
import json
import logging
import math
from functools import partial
from pathlib import Path
from typing import Literal

import jax
import tyro
from rich.console import Console
from rich.progress import track

from sparseloco_jax import models
from sparseloco_jax.cli.saved import Saved, load_saved
from sparseloco_jax.data import Corpus, DataConfig, open_corpus, validation_sequences
from sparseloco_jax.data.files import expand
from sparseloco_jax.data.shards import INDEX
from sparseloco_jax.errors import UserError
from sparseloco_jax.training.storage import folder

_log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class _Flags:
    """Measures a model's loss, on its run's held-out data or on other text."""

    model: tyro.conf.Positional[str]
    """A run, a swarm, an exported folder, or a Hugging Face Llama by name."""
    data: tuple[str, ...] = ()
    """Anything that `train --data.path` takes, or a run, for its data. Default: the model's run."""
    split: Literal["validation", "all"] | None = None
    """Default: validation for a run's data and for prepared folders, and all for files."""
    sequences: int = 512
    """At most this many sequences, evenly spaced."""
    sequence_length: int | None = None
    """Default: the run's, or the model's context up to 1024."""
    batch_size: int = 8
    """Sequences at once."""
    text_field: str | None = None
    """The field of a JSON or Parquet record that holds its text. Default: the run's, or text."""
    token_dtype: Literal["auto", "uint8", "uint16", "uint32"] | None = None
    """The type of the tokens in .bin files. Default: the run's, or auto."""
    tokenizer: str | None = None
    """A tokenizer by name or path, for a model that holds none, such as a swarm's."""
    json: bool = False
    """Print one JSON object, for scripts."""

    def __post_init__(self) -> None:
        for name in ("sequences", "sequence_length", "batch_size"):
            if (value := getattr(self, name)) is not None and value < 1:
                raise UserError(f"--{name.replace('_', '-')} must be at least 1, not {value}.")


def _open(flags: _Flags, saved: Saved) -> tuple[Corpus, DataConfig, str]:
    run, fingerprint, paths = saved.run, saved.corpus, flags.data
    if len(paths) == 1 and ((other := Path(paths[0]).expanduser()) / folder.RUN).is_file():
        run, fingerprint, paths = (
            folder.read_config(other),
            folder.read_identity(other)["corpus"],
            (),
        )
    if run is None and not paths:
        raise UserError(f"{flags.model} is no run, so it has no data of its own. Give --data.")
    length = min(saved.model.context or 1024, 1024)
    config = run.data if run else DataConfig(sequence_length=length)
    config = dataclasses.replace(
        config,
        path=paths or config.path,
        text_field=flags.text_field or config.text_field,
        token_dtype=flags.token_dtype or config.token_dtype,
        sequence_length=flags.sequence_length or config.sequence_length,
    )
    has_split = all((path / INDEX).exists() for path in expand(paths))
    split = flags.split or ("validation" if has_split else "all")
    corpus = open_corpus(config, tokenizer=saved.tokenizer, hold_out_all=split == "all")
    if split == "validation" and fingerprint not in (None, corpus.fingerprint):
        _log.warning("These tokens differ from the run's, so they may not have been held out.")
    return corpus, config, split


def main(argv: list[str]) -> None:
    flags = tyro.cli(_Flags, args=argv, prog="sparseloco eval")
    saved = load_saved(flags.model, flags.tokenizer)
    corpus, config, split = _open(flags, saved)
    rows = validation_sequences(corpus, config, flags.sequences)
    batches = [rows[i : i + flags.batch_size] for i in range(0, len(rows), flags.batch_size)]
    of_batch, console = jax.jit(partial(models.loss, saved.model)), Console(stderr=True)
    shown = track(batches, "", console=console, transient=True, disable=not console.is_terminal)
    loss = sum(float(of_batch(saved.params, batch)) * len(batch) for batch in shown) / len(rows)

    tokens, perplexity = len(rows) * config.sequence_length, math.exp(min(loss, 700))
    if flags.json:
        print(
            json.dumps({"loss": loss, "perplexity": perplexity, "tokens": tokens, "split": split})
        )
        return
    part = "held-out tokens" if split == "validation" else "tokens"
    print(f"Loss: {loss:.4f} nats per token ({loss / math.log(2):.3f} bits)")
    print(f"Perplexity: {perplexity:.5g}")
    print(f"Measured on {tokens:,} of {len(corpus.validation):,} {part}")
