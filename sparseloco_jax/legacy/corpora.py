"""The data of a run that an earlier release began.

It goes on with today's tokens. What it held out and what it trained on become its past, as a
parent's do, and it keeps the fingerprint that its checkpoints and its swarm know.
"""

import collections
import contextlib
import dataclasses
import importlib
import logging
from collections.abc import Mapping
from typing import Any

from sparseloco_jax.data import DataConfig, Tokenizer, order, spans, tokenizer_of
from sparseloco_jax.data import corpus as corpora
from sparseloco_jax.data.corpus import Corpus, open_corpus
from sparseloco_jax.data.documents import Job, token_batches
from sparseloco_jax.data.files import kind, places
from sparseloco_jax.data.sources import Source
from sparseloco_jax.data.spans import Spans
from sparseloco_jax.data.usage import Usage, Use
from sparseloco_jax.errors import UserError
from sparseloco_jax.legacy import reading
from sparseloco_jax.legacy.runs import EARLIER

_log = logging.getLogger(__name__)


def reopened(
    config: DataConfig, fingerprint: str, notes: Mapping[str, Any], tokenizer: Tokenizer | None
) -> Corpus:
    """It has `fingerprint` if it is that run's data. Its notes then spare the next migration."""
    earlier = notes[EARLIER]
    tokenizer = tokenizer or tokenizer_of(config)  # Its shards may differ in their templates.
    if "tokens" in earlier:
        past = Usage.from_stored(notes.get("inherited", ()), "The run")
        corpus = open_corpus(config, tokenizer=tokenizer, past=past)
    else:
        corpus, earlier = _migrated(config, fingerprint, earlier, tokenizer)
    if corpus.fingerprint != earlier.get("tokens"):
        return corpus
    if earlier["rules"] == 1 and corpus.fingerprint == fingerprint:
        corpus = dataclasses.replace(corpus, share=_first_share)
    return dataclasses.replace(
        corpus, fingerprint=fingerprint, notes={**corpus.notes, EARLIER: earlier}
    )


def _migrated(
    config: DataConfig, fingerprint: str, earlier: dict[str, Any], tokenizer: Tokenizer
) -> tuple[Corpus, dict[str, Any]]:
    with contextlib.suppress(UserError):  # Today's own split may be too short, and is not needed.
        if (corpus := open_corpus(config, tokenizer=tokenizer)).fingerprint == fingerprint:
            return corpus, earlier | {"tokens": fingerprint}
    kinds = reading.FirstTokens, reading.FirstFiles
    as_then, as_now = (
        kinds if earlier["rules"] == 1 else (reading.SecondTokens, reading.SecondFiles)
    )
    sources = corpora.sources_of(config, as_then).values()
    try:
        opened = [source.open(tokenizer) for source in sources]
    except UserError:
        opened = []
    splits = [corpora.own_split(one, config) for one in opened]
    each = [corpora.fingerprint(*pair, config) for pair in zip(opened, splits, strict=True)]
    if [fingerprint] != ([corpora.digest(each)] if config.weights else each):
        return open_corpus(config, tokenizer=tokenizer), earlier

    past = Usage()
    try:
        for source, one, split in zip(sources, opened, splits, strict=True):
            usage = Usage.of(one.origins, Use(split.train, split.held))
            now = as_now(source.paths, config)
            past |= usage if source.prepared else _in_todays_tokens(usage, source, now, tokenizer)
        corpus = open_corpus(config, tokenizer=tokenizer, past=_without_leaks(past))
    except UserError as error:
        raise UserError(
            f"{error} An earlier release began this run on that data. Go on with all of its state "
            "on mended data, with --branch RUN --data.path MENDED and another --out."
        ) from error
    _log.warning(
        "Today's release reads %s differently from the one that began this run. The run goes on "
        "from the same share of the data with today's tokens, and what it held out stays held out.",
        ", ".join(config.path) or "the standard library",
    )
    known = not config.weights and not corpus.streamed
    scale = len(corpus.train) / spans.size(splits[0].train) if known else 1
    return corpus, earlier | {"tokens": corpus.fingerprint, "scale": scale}


def _without_leaks(past: Usage) -> Usage:
    """Where a mixture trained on all that it held out, nothing better is left to validate on."""
    trained = collections.defaultdict[str, Spans](tuple)
    for file, use in past.uses.items():
        trained[file.digest] = spans.union(trained[file.digest], use.trained)
    return Usage(
        (
            file,
            use
            if spans.minus(use.held, trained[file.digest])
            else Use(spans.minus(use.trained, use.held), use.held),
        )
        for file, use in past.uses.items()
    )


def _in_todays_tokens(usage: Usage, then: Source, now: Source, tokenizer: Tokenizer) -> Usage:
    """`then` and `now` read the same files."""
    files = [file for some in now.files_by_split() for file in some]
    today = now.open(tokenizer).origins
    by_place = dict(zip(places(files), files, strict=True))
    found, origins = [], {origin.place: origin for origin in today}
    for origin, (trained, held) in usage.uses.items():
        if (new := origins.get(origin.place)) is None:
            continue
        if new != origin and trained and held:
            if kind(file := by_place[origin.place]) == "tokens":
                pieces = [(origin.tokens - new.tokens, 0), (new.tokens, new.tokens)]
            else:
                before, after = (_pieces(s.job([file], [], tokenizer)) for s in (then, now))
                pieces = [(before[n], after[n]) for n in sorted(before | after)]
            trained, held = _moved(trained, pieces), _moved(held, pieces)
        elif new != origin:
            trained, held = (spans.EVERYTHING if x else () for x in (trained, held))
        found.append((new, Use(trained, held)))
    return Usage(found)


def _pieces(job: Job) -> collections.Counter[int]:
    counts = collections.Counter[int]()
    for batch in token_batches(job):
        for _, number, count in batch.pieces:
            counts[number] += count
    return counts


def _moved(old: Spans, pieces: list[tuple[int, int]]) -> Spans:
    """All that these stretches may have become. `pieces` are lengths before and after."""
    found, then, now = [], 0, 0
    for before, after in pieces:
        least, most = min(after - before, 0), max(after - before, 0)
        for start, stop in spans.within(old, then, then + before):
            found.append((now + max(start + least, 0), now + min(stop + most, after)))
        then, now = then + before, now + after
    return spans.union(found)


def _first_share(rows: int, length: int, seed: int, replica: int, replicas: int) -> order.Share:
    """Rules 1 dealt out single rows at any size."""
    return order.Share(rows, 1, seed, replica, replicas, _first_shuffle)


def _first_shuffle(index: int, size: int, *seeds: int) -> int:
    if size <= 2**18:
        return order.shuffled(index, size, *seeds)
    # It repeats an entry if max_index is a power of two, so an odd size keeps its last.
    if index == (even := size - size % 2):
        return index
    shuffle = importlib.import_module("grain").experimental.index_shuffle
    return int(shuffle(index, max_index=even - 1, seed=order.derived(*seeds), rounds=4))
