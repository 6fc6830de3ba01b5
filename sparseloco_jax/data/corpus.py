"""Opens whatever `data.path` names as training and validation tokens."""

import dataclasses
import hashlib
import json
import logging
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from sparseloco_jax.data import order, spans
from sparseloco_jax.data.config import DataConfig
from sparseloco_jax.data.remote.streamed import Streamed
from sparseloco_jax.data.sources import READING, Opened, Source
from sparseloco_jax.data.tokenizer import Tokenizer, as_rendered, load_tokenizer
from sparseloco_jax.data.tokens import SCAN, Tokens
from sparseloco_jax.data.usage import Split, Usage, Use, split
from sparseloco_jax.errors import UserError
from sparseloco_jax.hub import model_file

_log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Corpus:
    """Tokens to train on, and others that are held out."""

    train: Tokens
    """If the corpus is streamed, only a sample."""
    validation: Tokens
    tokenizer: Tokenizer
    fingerprint: str
    """Depends on the tokens and the split, and not on where the files are."""
    mixed: Mapping[str, "Corpus"] = dataclasses.field(default_factory=dict)
    """The corpora of a mixture, by name."""
    remote: bool = False
    """Reading it may have to wait for the network."""
    streamed: Streamed | None = None
    largest_token: int | None = None
    """If it is known without reading."""
    share: Callable[[int, int, int, int, int], order.Share] = order.share
    """The order of its rows."""
    usage: Usage = dataclasses.field(default_factory=Usage)
    """What is trained on and held out, by this corpus and by the runs before it."""
    notes: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    """What a run must store to open the same corpus again, beside its settings."""
    unheeded: tuple[str, ...] = ()
    """The settings that ask for other tokens than these."""
    checksums: Mapping[str, str] = dataclasses.field(default_factory=dict)
    """Of its shards' blocks, which the fingerprint does not cover. See `Index.checksums`."""

    @property
    def parts(self) -> Mapping[str, "Corpus"]:
        """The corpora of a mixture, or else this one under an empty name."""
        return self.mixed or {"": self}

    @property
    def masked(self) -> bool:
        """Whether only some tokens count in the loss."""
        return self.train.masked or self.validation.masked

    @property
    def train_tokens(self) -> int:
        """How many there are to train on. Of a streamed corpus, an estimate."""
        if self.mixed:
            return sum(corpus.train_tokens for corpus in self.mixed.values())
        return self.streamed.about_tokens if self.streamed else len(self.train)

    def check_model(self, vocab_size: int, pretrained: str | None = None) -> None:
        """Refuses a model that these tokens do not fit. `pretrained` names where it came from."""
        tokenizer = self.tokenizer
        has_own = pretrained is not None and model_file(pretrained, "tokenizer.json")
        fits = tokenizer.shares_vocabulary if self.masked else tokenizer.agrees_with
        if has_own and not fits(load_tokenizer(str(pretrained))):
            raise UserError(
                f"The data uses the tokenizer {tokenizer.name!r}, which is not that of "
                f"the model. Prepare it with --tokenizer {pretrained}, or give raw files with "
                f"--data.tokenizer {pretrained}."
            )
        if vocab_size < tokenizer.base_size:
            advice = f"Set --model.vocab-size {tokenizer.vocab_size}."
            raise UserError(
                f"The tokenizer {tokenizer.name!r} has {tokenizer.vocab_size} tokens, and the "
                f"model only {vocab_size}. {advice if pretrained is None else _RESIZE}"
            )
        # Many a tokenizer has a padding token that its model lacks, and that no text uses.
        if vocab_size < tokenizer.vocab_size:
            for corpus in self.parts.values():
                self.check_token(corpus._largest(), vocab_size, pretrained is not None)

    def check_token(self, token: int, vocab_size: int, pretrained: bool) -> None:
        if token >= vocab_size:
            spelled = self.tokenizer.special.get(token) or self.tokenizer.decode([token])
            advice = (
                _RESIZE if pretrained else f"Set --model.vocab-size {self.tokenizer.vocab_size}."
            )
            raise UserError(
                f"The data holds the added token {spelled!r} ({token}), and the model has only "
                f"{vocab_size} tokens. {advice} Or take that token out of the data."
            )

    def _largest(self) -> int:
        if self.largest_token is not None:
            return self.largest_token
        return max(self.train.largest(), self.validation.largest())


_RESIZE = (
    "In transformers, call `model.resize_token_embeddings(len(tokenizer))` and save the model."
)


def sources_of(config: DataConfig, kind: type[Source] = Source) -> dict[str, Source]:
    """Each corpus of a mixture by its name, or else the only one."""
    if not config.weights:
        return {"": kind(config.path, config)}
    if len(config.weights) != len(config.path):
        raise UserError(
            f"data.weights has {len(config.weights)} weights, and data.path {len(config.path)} "
            "paths. Give one for each, and put patterns in quotes."
        )
    names = config.names or _names(config.path)
    return {name: kind([path], config) for name, path in zip(names, config.path, strict=True)}


def _names(paths: Sequence[str]) -> list[str]:
    """The last part of each path that is no pattern, numbered if two are alike."""
    plain = ([p for p in path.split("/") if p and not set(p) & set("*?[")] for path in paths)
    names = [parts[-1].split(".")[0] or parts[-1] if parts else "corpus" for parts in plain]
    return [f"{n}-{i}" if names.count(n) > 1 else n for i, n in enumerate(names, 1)]


def _tokenizer(config: DataConfig, sources: Sequence[Source]) -> Tokenizer:
    if config.tokenizer != "bytes":
        return load_tokenizer(config.tokenizer)
    brought = filter(None, map(Source.own_tokenizer, sources))
    return next(brought, None) or load_tokenizer("bytes")


def tokenizer_of(config: DataConfig) -> Tokenizer:
    """The tokenizer that the settings name, or else the one that their data brings."""
    return _tokenizer(config, [*sources_of(config).values()] if config.tokenizer == "bytes" else [])


def open_corpus(
    config: DataConfig,
    *,
    tokenizer: Tokenizer | None = None,
    hold_out_all: bool = False,
    past: Usage | None = None,
    trains: bool = True,
) -> Corpus:
    """Opens the corpus. It writes to the cache folder only.

    No stretch of a file that it validates on is trained on by any corpus of a mixture, nor was in
    the `past`. For evaluating a model, `tokenizer` replaces the config's, `hold_out_all` makes
    every token a validation token, and without `trains` none need be left to train on.
    """
    sources = sources_of(config)
    if tokenizer is None:
        chats = (f.tokenizer() for s in sources.values() for f in s.prepared if f.index.masked)
        tokenizer = as_rendered(_tokenizer(config, [*sources.values()]), chats)
    opened = [_opened(source, config, tokenizer) for source in sources.values()]
    splits, usage, notes = _splits(opened, config, Usage())
    if hold_out_all:
        splits = [Split((), ((0, len(one.tokens)),), ()) for one in opened]
    elif past and past.uses:
        alone, (splits, usage, notes) = splits, _splits(opened, config, past)
        notes = notes if splits != alone or any(one.streamed for one in opened) else {}
    corpora = {}
    for (name, source), one, its in zip(sources.items(), opened, splits, strict=True):
        corpora[name] = _corpus(source, one, its, config, tokenizer)
        if not hold_out_all:
            _check_length(corpora[name], source.name, one, config, trains)
        _warn_of_documents(corpora[name], source.name, config)
    unheeded = [name for name in READING if not any(s.heeds(name) for s in sources.values())]
    if config.tokenizer == "bytes" and tokenizer.name != "bytes":
        unheeded.append("tokenizer")
    indexes = [folder.index for source in sources.values() for folder in source.prepared]
    return dataclasses.replace(
        _mixture(corpora, tokenizer) if config.weights else corpora[""],
        usage=usage,
        notes=notes,
        unheeded=tuple(unheeded),
        checksums={whole: sums for index in indexes for whole, sums in index.checksums().items()},
    )


def _mixture(corpora: Mapping[str, Corpus], tokenizer: Tokenizer) -> Corpus:
    parts = corpora.values()
    return Corpus(
        Tokens.joined(part.train for part in parts),
        Tokens.joined(part.validation for part in parts),
        tokenizer,
        digest([part.fingerprint for part in parts]),
        mixed=corpora,
        remote=any(part.remote for part in parts),
    )


def digest(facts: list[Any]) -> str:
    return hashlib.sha256(json.dumps(facts).encode()).hexdigest()


def _needed(tokens: Tokens, config: DataConfig) -> int:
    # A row of whole documents is filled up, and so needs only one token to predict.
    return config.sequence_length if tokens.starts is None else 1


def _opened(source: Source, config: DataConfig, tokenizer: Tokenizer) -> Opened:
    opened = source.open(tokenizer)
    if not (count := len(opened.tokens)):
        raise UserError(f"{source.name} is empty. Give some text.")
    if count <= _needed(opened.tokens, config):
        raise UserError(
            f"{source.name} is too short: its {count:,} tokens do not fill one sequence of "
            f"{config.sequence_length}. Give more text, or a shorter sequence length."
        )
    return opened


def own_split(opened: Opened, config: DataConfig) -> Split:
    """That of a corpus which shares no file with another, nor with an earlier run."""
    count = len(opened.tokens)
    cut, own = count - opened.held_out, spans.union([(count - opened.held_out, count)])
    validation = own
    if config.validation_fraction or not own:
        fraction = config.validation_fraction or opened.validation_fraction
        validation = opened.tokens.stretch(0, cut).spaced(fraction)
    return Split(
        spans.minus(spans.union([(0, cut)]), validation), validation, spans.union(validation, own)
    )


def _splits(
    corpora: Sequence[Opened], config: DataConfig, past: Usage
) -> tuple[list[Split], Usage, dict[str, Any]]:
    """The split of each, the usage that results, and the notes that stand in for the past."""
    own = [own_split(one, config) for one in corpora]
    before = [past.among(one.tokens, one.origins) for one in corpora]
    held = Usage((file, Use(held=use.held)) for file, use in past.uses.items() if use.held)
    inherited = held if any(one.streamed for one in corpora) else Usage()
    for one, wanted, use in zip(corpora, own, before, strict=True):
        clean = spans.union(spans.minus(wanted.held, use.trained), use.held)
        held |= Usage.of(one.origins, Use(held=clean))
        inherited |= Usage.of(one.origins, use)
        if one.streamed:
            held |= Usage(
                (file, Use(held=use.held)) for file, use in one.streamed.unread.uses.items()
            )
    splits, usage = [], past
    for one, wanted, use in zip(corpora, own, before, strict=True):
        kept_out = held.among(one.tokens, one.origins).held
        usable = spans.union([(0, len(one.tokens) - one.held_out)])
        splits.append(its := split(one.tokens, usable, wanted.validation, use, kept_out))
        usage |= Usage.of(one.origins, Use(spans.union(its.train, use.trained), kept_out))
        if one.streamed:
            one.streamed.keep_out(held, kept_out)
            usage |= one.streamed.unread
    return splits, usage, {"inherited": inherited.without_places().stored()} if past.uses else {}


def fingerprint(opened: Opened, its: Split, config: DataConfig) -> str:
    own = spans.size(its.validation) if opened.streamed else opened.held_out
    facts: list[object] = [opened.digests, spans.size(its.validation), *[own] * bool(own)]
    if (starts := opened.tokens.starts) is not None:
        starts = starts if opened.streamed else starts[starts < len(opened.tokens) - own]
        facts.append(hashlib.sha256(starts.astype("<i8").data).hexdigest())
    alone = own_split(opened, config)
    if (its.train, its.validation) != (alone.train, alone.validation):
        facts += [its.train, its.validation]
    return digest(facts)


def _corpus(
    source: Source, opened: Opened, its: Split, config: DataConfig, tokenizer: Tokenizer
) -> Corpus:
    return Corpus(
        opened.tokens if opened.streamed else opened.tokens.only(its.train),
        opened.tokens.only(its.validation),
        tokenizer,
        fingerprint(opened, its, config),
        remote=source.remote,
        streamed=opened.streamed,
        largest_token=opened.largest_token,
    )


def _check_length(
    corpus: Corpus, name: str, opened: Opened, config: DataConfig, trains: bool
) -> None:
    needed, alone = _needed(opened.tokens, config), own_split(opened, config)
    train, validation = len(corpus.train), len(corpus.validation)
    if validation <= needed < spans.size(alone.validation):
        raise UserError(
            f"Nothing of {name} is left to validate on: the run that this one comes from trained "
            "on it, or on earlier versions of its files. Add a file of other text that is named "
            "like validation.jsonl or validation.txt. If all of a file's text is new, rename it."
            + " Or measure on all of it, with --split all."
            * (not trains)
        )
    if trains and train <= needed < spans.size(alone.train):
        raise UserError(
            f"Nothing of {name} is left to train on: it is the validation data of another path, "
            "or of the run that this one comes from. Leave it out."
        )
    if validation <= needed or (trains and train <= needed):
        raise UserError(
            f"{name} is too short: {train:,} training and {validation:,} validation tokens, where "
            f"each needs more than data.sequence_length ({config.sequence_length}). "
            "Give more text, or change data.sequence_length or data.validation_fraction."
        )


def _warn_of_documents(corpus: Corpus, name: str, config: DataConfig) -> None:
    if (starts := corpus.train.starts) is not None:
        lengths = np.diff(starts, append=len(corpus.train))
        if cut := np.count_nonzero(lengths > config.sequence_length + 1):
            _log.warning(
                "%d of the %d records in %s are cut, so that their answers see less before them. "
                "--data.sequence-length %d would hold the longest.",
                *(cut, len(lengths), name, lengths.max() - 1),
            )
    elif config.isolate_documents and corpus.tokenizer.end_token not in corpus.validation[:SCAN]:
        _log.warning("No end token was found in %s, so its documents cannot be told apart.", name)
