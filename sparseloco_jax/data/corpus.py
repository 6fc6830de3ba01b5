"""Opens whatever `data.path` names as training and validation tokens."""

import dataclasses
import hashlib
import json
import logging
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from sparseloco_jax.data import order
from sparseloco_jax.data.config import DataConfig
from sparseloco_jax.data.remote.streamed import Streamed
from sparseloco_jax.data.sources import Source
from sparseloco_jax.data.tokenizer import Tokenizer, load_tokenizer
from sparseloco_jax.data.tokens import Tokens
from sparseloco_jax.errors import UserError
from sparseloco_jax.hub import model_file

_SCAN = 2**22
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
        if has_own and not load_tokenizer(str(pretrained), tokenizer.rules).agrees_with(tokenizer):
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
            for corpus in self.mixed.values() or [self]:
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
        both = (self.train, self.validation)
        return max(int(t[i : i + _SCAN].max()) for t in both for i in range(0, len(t), _SCAN))


_RESIZE = (
    "In transformers, call `model.resize_token_embeddings(len(tokenizer))` and save the model."
)


def _sources(config: DataConfig) -> dict[str, Source]:
    """Each corpus of a mixture by its name, or else the only one."""
    if not config.weights:
        return {"": Source(config.path, config)}
    if len(config.weights) != len(config.path):
        raise UserError(
            f"data.weights has {len(config.weights)} weights, and data.path {len(config.path)} "
            "paths. Give one for each, and put patterns in quotes."
        )
    names = config.names or _names(config.path)
    return {name: Source([path], config) for name, path in zip(names, config.path, strict=True)}


def _names(paths: Sequence[str]) -> list[str]:
    """The last part of each path that is no pattern, numbered if two are alike."""
    plain = ([p for p in path.split("/") if p and not set(p) & set("*?[")] for path in paths)
    names = [parts[-1].split(".")[0] or parts[-1] if parts else "corpus" for parts in plain]
    return [f"{n}-{i}" if names.count(n) > 1 else n for i, n in enumerate(names, 1)]


def _tokenizer(config: DataConfig, sources: Sequence[Source]) -> Tokenizer:
    if config.tokenizer != "bytes":
        return load_tokenizer(config.tokenizer, config.rules)
    brought = filter(None, map(Source.own_tokenizer, sources))
    return next(brought, None) or load_tokenizer("bytes", config.rules)


def tokenizer_of(config: DataConfig) -> Tokenizer:
    """The tokenizer that the settings name, or else the one that their data brings."""
    return _tokenizer(config, [*_sources(config).values()] if config.tokenizer == "bytes" else [])


def is_prepared(config: DataConfig) -> bool:
    return all(source.prepared for source in _sources(config).values())


def open_corpus(
    config: DataConfig, *, tokenizer: Tokenizer | None = None, hold_out_all: bool = False
) -> Corpus:
    """Reads, or memory-maps, the corpus. It writes to the cache folder only.

    For evaluating a model, `tokenizer` replaces the config's, and `hold_out_all` makes every token
    a validation token.
    """
    sources = _sources(config)
    tokenizer = tokenizer or _tokenizer(config, [*sources.values()])
    corpora = {name: _open(s, config, tokenizer, hold_out_all) for name, s in sources.items()}
    if not config.weights:
        return corpora[""]
    parts = corpora.values()
    return Corpus(
        Tokens.joined(part.train for part in parts),
        Tokens.joined(part.validation for part in parts),
        tokenizer,
        _digest([part.fingerprint for part in parts]),
        mixed=corpora,
        remote=any(part.remote for part in parts),
    )


def _digest(facts: list[object]) -> str:
    return hashlib.sha256(json.dumps(facts).encode()).hexdigest()


def _open(source: Source, config: DataConfig, tokenizer: Tokenizer, hold_out_all: bool) -> Corpus:
    opened, name, length = source.open(tokenizer), source.name, config.sequence_length
    tokens, own, streamed = opened.tokens, opened.held_out, opened.streamed
    # A row of whole documents is filled up, and so needs only one token to predict.
    needed = length if tokens.starts is None else 1
    if not len(tokens):
        raise UserError(f"{name} is empty. Give some text.")
    if len(tokens) + len(own) <= needed:
        raise UserError(
            f"{name} is too short: its {len(tokens):,} tokens do not fill one sequence of "
            f"{length}. Give more text, or a shorter sequence length."
        )
    has_split = streamed or (len(own) and not config.validation_fraction)
    if hold_out_all:
        train, validation = Tokens([]), tokens if streamed else Tokens.joined([tokens, own])
    elif has_split:
        train, validation = tokens, own
    else:
        train, validation = tokens.split(config.validation_fraction or opened.validation_fraction)
    if not hold_out_all and min(len(train), len(validation)) <= needed:
        raise UserError(
            f"{name} is too short: {len(train):,} training and {len(validation):,} validation "
            f"tokens, where each needs more than data.sequence_length ({length}). "
            "Give more text, or change data.sequence_length or data.validation_fraction."
        )
    facts: list[object] = [opened.digests, len(validation), *[len(own)] * bool(len(own))]
    if tokens.starts is not None:
        facts.append(hashlib.sha256(tokens.starts.astype("<i8").data).hexdigest())
    corpus = Corpus(
        train,
        validation,
        tokenizer,
        _digest(facts),
        {},
        source.remote,
        streamed,
        opened.largest_token,
    )
    _warn_of_documents(corpus, name, config)
    return corpus


def _warn_of_documents(corpus: Corpus, name: str, config: DataConfig) -> None:
    if (starts := corpus.train.starts) is not None:
        lengths = np.diff(starts, append=len(corpus.train))
        if cut := np.count_nonzero(lengths > config.sequence_length + 1):
            _log.warning(
                "%d of the %d records in %s are cut, so that their ends lose their beginnings. "
                "--data.sequence-length %d would hold the longest.",
                *(cut, len(lengths), name, lengths.max() - 1),
            )
    elif config.isolate_documents and corpus.tokenizer.end_token not in corpus.validation[:_SCAN]:
        _log.warning("No end token was found in %s, so its documents cannot be told apart.", name)
