"""Opens a run's data so that it validates on nothing that it or its parents have trained on."""

import contextlib
import dataclasses
import json
import logging
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from sparseloco_jax import data
from sparseloco_jax.data.usage import Usage
from sparseloco_jax.errors import UserError
from sparseloco_jax.hub import model_file
from sparseloco_jax.legacy import corpora as legacy
from sparseloco_jax.legacy import usage as legacy_usage
from sparseloco_jax.legacy.runs import EARLIER
from sparseloco_jax.training.config import Config
from sparseloco_jax.training.storage import folder

UNHEEDED = "the data was tokenized otherwise, or is of a kind that it does not apply to"
_log = logging.getLogger(__name__)


class Known(NamedTuple):
    """What a stored run or swarm knows of its data."""

    fingerprint: str
    notes: Mapping[str, Any]


def known_in(out: Path) -> Known:
    identity = folder.read_identity(out)
    return Known(identity["corpus"], identity["notes"])


def usage_file(usage: Usage, **more: Any) -> dict[str, bytes]:
    """By its name, for others to read. It holds digests and positions, and no path."""
    return {folder.USAGE: json.dumps({"files": usage.without_places().stored(), **more}).encode()}


def for_peers(corpus: data.Corpus) -> dict[str, bytes]:
    """What a swarm stores, so that a peer with any data keeps to the founder's split."""
    return usage_file(corpus.usage, checksums=corpus.checksums)


def known_to_swarm(founded: Mapping[str, Any], file: Callable[[str], bytes]) -> Known:
    """From the config that a swarm was founded with. `file` reads one of its files by name."""
    notes = founded.get("notes", {})
    if folder.USAGE not in founded.get("files", ()):
        return Known(founded.get("corpus", ""), notes)
    try:
        stored = json.loads(file(folder.USAGE))
        split = {"inherited": stored["files"], "checksums": dict(stored["checksums"])}
        return Known(founded["corpus"], notes | split)
    except UserError:
        raise
    except (ValueError, LookupError, TypeError, RecursionError):
        raise UserError(f"The swarm's {folder.USAGE} is damaged.") from None


def reopened(
    config: data.DataConfig, known: Known, tokenizer: data.Tokenizer | None = None
) -> data.Corpus:
    """Split as the stored run's is. If it is that run's data, it has the same fingerprint."""
    if EARLIER in known.notes:
        return legacy.reopened(config, *known, tokenizer)
    past = Usage.from_stored(known.notes.get("inherited", ()), "The run")
    corpus = data.open_corpus(config, tokenizer=tokenizer, past=past)
    theirs = known.notes.get("checksums", {})
    if any(theirs.get(shard, sums) != sums for shard, sums in corpus.checksums.items()):
        raise UserError(
            f"{', '.join(config.path)} is altered: the checksums of its shards are not the "
            "founder's. Copy it again."
        )
    return corpus


def opened(config: Config, known: Known | None = None, stored: Config | None = None) -> data.Corpus:
    """The data of a new run, or of one that is `known`. One that resumes has `stored` settings."""
    corpus = reopened(config.data, known) if known else _of_new_run(config)
    if stored and not Path(config.out, folder.USAGE).is_file():
        parents = legacy_usage.of_run(stored.branch or stored.init, config.data.path)
        corpus = dataclasses.replace(corpus, usage=parents | corpus.usage)
    for name in corpus.unheeded:
        changed = getattr(config.data, name) != getattr(data.DataConfig(), name)
        if changed or f"data.{name}" in config.sources:
            config.overrule(f"data.{name}", UNHEEDED, stored)
    return corpus


def _of_new_run(config: Config) -> data.Corpus:
    source = config.branch or config.init
    past = usage_of(source, config.data.path)
    out = Path(source or "").expanduser()
    if config.branch and config.data.path == (parent := folder.read_config(out).data).path:
        if config.data.validation_fraction != parent.validation_fraction:
            raise UserError(
                f"A branch on the data of {source} keeps its validation split, since the rest has "
                "been trained on. Leave out --data.validation-fraction."
            )
        with contextlib.suppress(UserError):  # Its files may have changed.
            corpus = reopened(config.data, known := known_in(out))
            if corpus.fingerprint == known.fingerprint:
                return dataclasses.replace(corpus, usage=past | corpus.usage)
    if (corpus := data.open_corpus(config.data, past=past)).notes:
        _log.warning(
            f"The split follows that of {source}: this run validates on {len(corpus.validation):,} "
            "tokens that neither of them trains on."
        )
    return corpus


def usage_of(source: str | None, elsewhere: tuple[str, ...] = ()) -> Usage:
    """That of a run and its parents, or of a model that was exported from one, here or on the hub.

    The data may lie `elsewhere` by now.
    """
    if source and (path := model_file(source, folder.USAGE)):
        return folder.read_usage(path)
    return legacy_usage.of_run(source, elsewhere)
