"""`sparseloco eval`."""

import contextlib
import dataclasses
import json
import logging
import math
from collections.abc import Callable
from functools import partial
from typing import Annotated, Any, Literal

import jax
import numpy as np
import tyro
from rich.console import Console
from rich.progress import track

from sparseloco_jax import models
from sparseloco_jax.cli import stored_data
from sparseloco_jax.cli.saved import Saved, load_saved, local_run
from sparseloco_jax.data import Corpus, DataConfig, Tokenizer, open_corpus
from sparseloco_jax.data.config import SpecialTokens
from sparseloco_jax.data.corpus import sources_of
from sparseloco_jax.data.rows import Row
from sparseloco_jax.data.sequences import row_shape, validation_rows
from sparseloco_jax.errors import UserError, printable
from sparseloco_jax.training import lineage

_DATA_FLAGS = (
    "text_field",
    "token_dtype",
    "sequence_length",
    "special_tokens",
    "isolate_documents",
    "cache_gb",
)
_log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class _EvalFlags:
    """Measures a model's loss, on its run's held-out data or on other text."""

    model: tyro.conf.Positional[str]
    """A run, a swarm, an exported folder, or a Hugging Face model by name."""
    data: tuple[str, ...] = ()
    """What `train --data.path` takes, or a run or swarm, for its data. Default: the model's."""
    split: Literal["validation", "all"] | None = None
    """Default: validation for a run's data and for prepared folders, and all for files."""
    sequences: int = 512
    """At most this many sequences of each corpus, evenly spaced."""
    sequence_length: int | None = None
    """Default: the run's, or the model's context up to 1024."""
    batch_size: int = 8
    """Sequences at once."""
    text_field: str | None = None
    """The field of a record with its text, messages or tokens. Default: the run's, or text."""
    token_dtype: Literal["auto", "uint8", "uint16", "uint32"] | None = None
    """The type of the tokens in files that do not state it. Default: the run's, or auto."""
    tokenizer: str | None = None
    """A tokenizer by name or path, for a model that holds none."""
    special_tokens: SpecialTokens | None = None
    """What the spelling of a special token is inside a document. Default: the run's, or auto."""
    isolate_documents: bool | None = None
    """Whether documents that share a sequence are kept apart. Default: as in the run, or no."""
    cache_gb: float | None = None
    """The most that data from a bucket or the hub takes on this disk. Default: the run's, or 20."""
    factory: Annotated[str | None, tyro.conf.arg(name="model.factory")] = None
    """The run's --model.factory, which is imported only if it is named here."""
    round: int | None = None
    """A run's checkpoint, or a swarm's milestone or recent round. Default: the newest."""
    json: bool = False
    """Print one JSON object, for scripts."""

    def __post_init__(self) -> None:
        for name in ("sequences", "sequence_length", "batch_size"):
            if (value := getattr(self, name)) is not None and value < 1:
                raise UserError(f"--{name.replace('_', '-')} must be at least 1, not {value}.")


def _open(flags: _EvalFlags, saved: Saved) -> tuple[Corpus, DataConfig, str]:
    run, place, paths = saved.run, flags.model, flags.data
    if len(paths) == 1 and (other := local_run(paths[0])):
        run, place, paths = other[0], paths[0], ()
    if run is None and not paths:
        raise UserError(f"{flags.model} is no run, so it has no data of its own. Give --data.")
    length = min(saved.model.context or 1024, 1024)
    config = run.data if run else DataConfig(sequence_length=length)
    moved = flags.split == "validation" and len(paths) == len(config.weights)
    if paths and paths != config.path and not moved:
        # Other files than the run's are one corpus.
        config = dataclasses.replace(config, weights=(), reweight=(), names=())
    config = dataclasses.replace(config, path=paths or config.path)
    given = {name: x for name in _DATA_FLAGS if (x := getattr(flags, name)) is not None}
    config = dataclasses.replace(config, **given)
    try:
        sources = sources_of(config).values()
    except UserError as error:
        if paths:
            raise
        raise UserError(
            f"{error} For the data of {place}, give --data PATH --split validation."
        ) from None
    split = flags.split or (
        "all" if paths and not all(s.prepared for s in sources) else "validation"
    )
    corpus = _stored_split(config, place, saved.tokenizer) if run and split != "all" else None
    corpus = corpus or open_corpus(
        config,
        tokenizer=saved.tokenizer,
        hold_out_all=split == "all",
        past=None if split == "all" else stored_data.usage(flags.model, config.path),
        trains=False,
    )
    for name in given.keys() & corpus.unheeded:
        flag = name.replace("_", "-")
        raise UserError(f"--{flag} cannot be honoured: {lineage.UNHEEDED}. Leave it out.")
    return corpus, config, split


def _stored_split(config: DataConfig, place: str, tokenizer: Tokenizer) -> Corpus | None:
    """None unless these are the tokens of the run at `place`."""
    known = stored_data.known(place)
    with contextlib.suppress(UserError):  # Other data need not suit that run's training.
        if (corpus := lineage.reopened(config, known, tokenizer)).fingerprint == known.fingerprint:
            return corpus
    _log.info("These are not the tokens that %s had, so neither is the split.", place)
    return None


def _measure(loss: Callable[[models.Batch], Any], rows: Row, size: int) -> tuple[float, int]:
    """The mean loss, and the number of predictions that it is the mean of."""
    console, total, tokens = Console(stderr=True), 0.0, 0
    starts = range(0, len(rows.tokens), size)
    for at in track(starts, "", console=console, transient=True, disable=not console.is_terminal):
        batch = models.Batch(*(None if x is None else x[at : at + size] for x in rows))
        count = int(batch.predictions)
        total, tokens = total + float(loss(batch)) * count, tokens + count
    return total / tokens, tokens


def main(argv: list[str]) -> None:
    flags = tyro.cli(_EvalFlags, args=argv, prog="sparseloco eval")
    saved = load_saved(flags.model, flags.tokenizer, flags.factory, flags.round)
    corpus, config, split = _open(flags, saved)
    model, shape = models.build(saved.model), row_shape(corpus, config)

    @jax.jit
    def loss_of(params: Any, batch: models.Batch) -> jax.Array:
        total, scalars = model.loss(params, batch)
        return scalars.get("loss", total)

    losses, tokens = {}, 0
    for name, part in corpus.parts.items():
        rows = validation_rows(part, shape, flags.sequences)
        corpus.check_token(int(rows.tokens.max()), model.vocab_size, pretrained=True)
        with saved.on_mesh():
            losses[name], count = _measure(partial(loss_of, saved.params), rows, flags.batch_size)
        tokens += count
    loss = float(np.average([*losses.values()], weights=config.weights or None))
    perplexity = math.exp(min(loss, 700))
    if flags.json:
        result = {"loss": loss, "perplexity": perplexity, "tokens": tokens, "split": split}
        print(json.dumps(result | ({"losses": losses} if corpus.mixed else {})))
        return
    kind = "held-out tokens" if split == "validation" else "tokens"
    print(f"Loss: {loss:.4f} nats per token ({loss / math.log(2):.3f} bits)")
    for name in corpus.mixed:
        print(f"  {printable(name, keep='')}: {losses[name]:.4f}")
    print(f"Perplexity: {perplexity:.5g}")
    where = ", in the first files" if corpus.streamed else ""
    print(f"Measured on {tokens:,} of {len(corpus.validation):,} {kind}{where}")
