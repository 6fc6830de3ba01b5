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
from sparseloco_jax.legacy import corpora as legacy
from sparseloco_jax.legacy.runs import EARLIER, data_notes
from sparseloco_jax.training.config import Config
from sparseloco_jax.training.storage import folder

_log = logging.getLogger(__name__)


class Known(NamedTuple):
    """What a stored run or swarm knows of its data."""

    fingerprint: str
    notes: Mapping[str, Any]


def known_in(out: Path) -> Known:
    identity = folder.read_identity(out)
    return Known(identity["corpus"], identity["notes"])


def usage_file(usage: Usage) -> dict[str, bytes]:
    """By its name, for others to read. It holds digests and positions, and no path."""
    return {folder.USAGE: json.dumps({"files": usage.without_places().stored()}).encode()}


def for_peers(corpus: data.Corpus) -> dict[str, bytes]:
    """What a swarm stores, so that a peer with any data keeps to the founder's split."""
    return usage_file(corpus.usage)


def known_to_swarm(founded: Mapping[str, Any], file: Callable[[str], bytes]) -> Known:
    """From the config that a swarm was founded with. `file` reads one of its files by name."""
    if folder.USAGE not in founded.get("files", ()):
        return Known(founded.get("corpus", ""), data_notes(founded["trainer"]))
    try:
        return Known(founded["corpus"], {"inherited": json.loads(file(folder.USAGE))["files"]})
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
    return data.open_corpus(config, tokenizer=tokenizer, past=past)


def _parent(config: Config) -> Path | None:
    """A run, or a model that was exported from one."""
    if not (source := config.branch or config.init):
        return None
    path = Path(source).expanduser()
    return path if any((path / name).is_file() for name in (folder.RUN, folder.USAGE)) else None


def opened(config: Config) -> data.Corpus:
    """The data of a new run."""
    if (source := _parent(config)) is None:
        return data.open_corpus(config.data)
    past = _usage_of(source, config.data.path)
    if config.branch and config.data.path == (parent := folder.read_config(source).data).path:
        if config.data.validation_fraction != parent.validation_fraction:
            raise UserError(
                f"A branch on the data of {source} keeps its validation split, since the rest has "
                "been trained on. Leave out --data.validation-fraction."
            )
        with contextlib.suppress(UserError):  # Its files may have changed.
            corpus = reopened(config.data, known := known_in(source))
            if corpus.fingerprint == known.fingerprint:
                return dataclasses.replace(corpus, usage=past | corpus.usage)
    if (corpus := data.open_corpus(config.data, past=past)).notes:
        _log.warning(
            f"The split follows that of {source}: this run validates on {len(corpus.validation):,} "
            "tokens that neither of them trains on."
        )
    return corpus


def _usage_of(out: Path, elsewhere: tuple[str, ...], seen: tuple[Path, ...] = ()) -> Usage:
    """That of a run and its parents. If it has no list, its data is opened, here or `elsewhere`."""
    if (usage := folder.read_usage(out)) is not None:
        return usage
    config, known, usage = folder.read_config(out), known_in(out), Usage()
    if (source := _parent(config)) and source.resolve() not in seen:
        usage = _usage_of(source, elsewhere, (*seen, source.resolve()))
    for path in dict.fromkeys([config.data.path, elsewhere]):
        with contextlib.suppress(UserError):
            own = data.load_tokenizer(out / "tokenizer")
            corpus = reopened(dataclasses.replace(config.data, path=path), known, own)
            if corpus.fingerprint == known.fingerprint:
                return usage | corpus.usage
    _log.warning(
        "%s has no %s, and its data is gone or has changed. So nothing tells whether it trained on "
        "what this run validates on.",
        *(out, folder.USAGE),
    )
    return usage
