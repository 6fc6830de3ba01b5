"""Bytes as tokens, or a Hugging Face tokenizer, behind one interface."""

import abc
import functools
import hashlib
import json
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from sparseloco_jax.atomic import write_atomically
from sparseloco_jax.data.formats.tokenizer_files import (
    SIDE_FILES,
    TokenizerFiles,
    named_templates,
    named_tokens,
)
from sparseloco_jax.errors import UserError, require
from sparseloco_jax.hub import model_file, read_json


class Tokenizer(abc.ABC):
    """Text to tokens and back."""

    name: str
    vocab_size: int
    end_token: int | None
    """Follows every document, if the tokenizer has one."""
    start_tokens: tuple[int, ...] = ()
    """What the tokenizer puts before a text."""
    special: Mapping[int, str] = {}
    """How each special token is spelled."""
    templates: Mapping[str, str] = {}
    """Its chat templates, by name. The usual one is "default"."""
    splits_special: bool = False
    """Whether the tokenizer itself asks that such spellings be read as plain text."""

    @abc.abstractmethod
    def encode_batch(self, texts: Sequence[str]) -> list[np.ndarray]:
        """The tokens of each text, with none added."""

    def encode_literally(self, texts: Sequence[str]) -> list[np.ndarray]:
        """The same, but the spelling of a special token is text like any other."""
        return self.encode_batch(texts)

    def special_in(self, tokens: np.ndarray, text: str) -> list[str]:
        """The special tokens that `text` spells. An unknown character spells none."""
        found = (self.special[int(token)] for token in tokens[self.is_special[tokens]])
        spelled = functools.cache(text.__contains__)
        return [spelling for spelling in found if spelled(spelling)]

    @functools.cached_property
    def is_special(self) -> np.ndarray:
        """For each token of the vocabulary."""
        return np.isin(np.arange(self.vocab_size), list(self.special))

    @abc.abstractmethod
    def decode(self, tokens: Iterable[int]) -> str:
        """The text, without special tokens."""

    @abc.abstractmethod
    def files(self) -> dict[str, bytes]:
        """The tokenizer in the Hugging Face format, by file name."""

    def encode(self, text: str) -> np.ndarray:
        """A prompt as int32. An empty one asks for the start of a new document."""
        tokens = self.encode_batch([text])[0].tolist()
        if tuple(tokens[: len(self.start_tokens)]) != self.start_tokens:
            tokens = [*self.start_tokens, *tokens]
        if not tokens and self.end_token is not None:
            tokens = [self.end_token]
        return np.array(tokens, np.int32)

    def save(self, folder: Path, alone: bool = False) -> None:
        """Writes files that `load_tokenizer(folder)` and `transformers` both read.

        With `alone`, it removes those that another tokenizer has left there.
        """
        folder.mkdir(parents=True, exist_ok=True)
        files = self.files()
        for name in {*SIDE_FILES, "generation_config.json"} - files.keys() if alone else ():
            (folder / name).unlink(missing_ok=True)
        for name, content in files.items():
            write_atomically(folder / name, content)

    @property
    @abc.abstractmethod
    def fingerprint(self) -> str:
        """Equal for tokenizers with the same vocabulary, start and end tokens."""

    def agrees_with(self, other: "Tokenizer") -> bool:
        """Whether each token means the same to both."""
        return self.fingerprint == other.fingerprint

    def shares_vocabulary(self, other: "Tokenizer") -> bool:
        """`agrees_with`, but for the end token: a chat model's is seldom that of its base model."""
        return self.agrees_with(other)

    @property
    def base_size(self) -> int:
        """The vocabulary without the added tokens at its end, which an embedding may lack."""
        return self.vocab_size

    @property
    def stop_tokens(self) -> tuple[int, ...]:
        """The tokens that end a generated text."""
        return () if self.end_token is None else (self.end_token,)

    @property
    def dtype(self) -> np.dtype:
        """The smallest unsigned type that holds every token."""
        return np.min_scalar_type(self.vocab_size - 1).newbyteorder("<")


def _byte_definition() -> dict[str, Any]:
    # No character is in this vocabulary, so each one falls back to its UTF-8 bytes.
    vocab = {f"<0x{byte:02X}>": byte for byte in range(256)}
    return {
        "version": "1.0",
        "added_tokens": [],
        "decoder": {"type": "Sequence", "decoders": [{"type": "ByteFallback"}, {"type": "Fuse"}]},
        "model": {"type": "BPE", "byte_fallback": True, "vocab": vocab, "merges": []},
    }


class ByteTokenizer(Tokenizer):
    """UTF-8 bytes. The zero byte, which text does not use, ends a document."""

    name, vocab_size, end_token = "bytes", 256, 0
    special: Mapping[int, str] = {0: "\0"}
    splits_special = True

    def encode_literally(self, texts: Sequence[str]) -> list[np.ndarray]:
        # No other bytes spell it, so it gets the stand-in that HTML and Markdown give it.
        return self.encode_batch([text.replace("\0", "\ufffd") for text in texts])

    def encode_batch(self, texts: Sequence[str]) -> list[np.ndarray]:
        return [np.frombuffer(text.encode(), np.uint8) for text in texts]

    def decode(self, tokens: Iterable[int]) -> str:
        return bytes(int(token) for token in tokens if 0 < token < 256).decode(errors="replace")

    def files(self) -> dict[str, bytes]:
        settings = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "<0x00>"}
        return {
            "tokenizer.json": json.dumps(_byte_definition()).encode(),
            "tokenizer_config.json": json.dumps(settings).encode(),
        }

    @property
    def fingerprint(self) -> str:
        return "bytes"


class HuggingFaceTokenizer(Tokenizer):
    """A `tokenizer.json`, with the special tokens that the files beside it name."""

    def __init__(self, name: str, source: TokenizerFiles) -> None:
        self.name, self._source = name, source
        library = require("tokenizers", "hf")
        if not library.__version__.startswith("0."):
            raise UserError(
                f"tokenizers {library.__version__} is not supported. Install an earlier one with: "
                'pip install "tokenizers<1"'
            )
        try:
            self._inner, self._settings = source.build()
            self.named_tokens = named_tokens(self._settings)
            probe = self._inner.encode("a")
        except Exception as error:  # The library raises no narrower type.
            raise UserError(f"{name} is not a tokenizer, or is damaged: {error}") from error
        self.vocab_size = max(self._inner.get_vocab().values(), default=0) + 1
        end = self.named_tokens.get("eos_token")
        self.end_token = None if end is None else self._inner.token_to_id(end)
        self.start_tokens = tuple(probe.ids[: [*probe.special_tokens_mask, 0].index(0)])
        self._added = self._inner.get_added_tokens_decoder()
        self.special = {n: token.content for n, token in self._added.items() if token.special}
        self.splits_special = bool(self._settings.get("split_special_tokens"))
        self.templates = named_templates(self._settings)

    @functools.cached_property
    def is_added(self) -> np.ndarray:
        """For each token, whether it is markup that was added to the vocabulary, special or not."""
        markup = [n for n, token in self._added.items() if token.content.strip()]
        return np.isin(np.arange(self.vocab_size), markup)

    def shares_vocabulary(self, other: Tokenizer) -> bool:
        return self._meaning(other.end_token) == other.fingerprint

    @property
    def base_size(self) -> int:
        return next((n + 1 for n in reversed(range(self.vocab_size)) if n not in self._added), 0)

    @property
    def stop_tokens(self) -> tuple[int, ...]:
        return tuple(dict.fromkeys([*super().stop_tokens, *self._source.stop_tokens()]))

    def encode_batch(self, texts: Sequence[str]) -> list[np.ndarray]:
        return self._encode(self._inner, texts)

    def encode_literally(self, texts: Sequence[str]) -> list[np.ndarray]:
        return self._encode(self._literal, texts) if texts else []

    def encode_with_offsets(self, texts: Sequence[str]) -> list[tuple[np.ndarray, np.ndarray]]:
        """The tokens of each text, and for each token its first character and the one after it."""
        return [
            (np.array(e.ids, self.dtype), np.array(e.offsets, np.int64).reshape(-1, 2))
            for e in self._inner.encode_batch(texts, add_special_tokens=False)
        ]

    def _encode(self, inner: Any, texts: Sequence[str]) -> list[np.ndarray]:
        dtype = self.dtype
        encodings = inner.encode_batch_fast(texts, add_special_tokens=False)
        return [np.array(encoding.ids, dtype) for encoding in encodings]

    @functools.cached_property
    def _literal(self) -> Any:
        # A copy, because other threads are using the first.
        inner = type(self._inner).from_str(self._inner.to_str())
        inner.encode_special_tokens = True
        return inner

    def decode(self, tokens: Iterable[int]) -> str:
        return self._inner.decode([int(token) for token in tokens])

    def files(self) -> dict[str, bytes]:
        return dict(self._files)

    @functools.cached_property
    def _files(self) -> dict[str, bytes]:
        files = self._source.side_files() | {
            "tokenizer.json": self._inner.to_str().encode(),
            "tokenizer_config.json": json.dumps(self._settings, indent=2).encode(),
        }
        generation = self._source.generation_config
        if not generation and len(self.stop_tokens) > 1:
            generation = {"eos_token_id": self.stop_tokens}
        if generation:
            files["generation_config.json"] = json.dumps(generation, indent=2).encode()
        return files

    @functools.cached_property
    def fingerprint(self) -> str:  # type: ignore[override]
        return self._meaning(self.end_token)

    def _meaning(self, end_token: int | None) -> str:
        vocabulary = list(map(self._inner.id_to_token, range(self.vocab_size)))
        meaning = json.dumps([vocabulary, self.start_tokens, end_token])
        return hashlib.sha256(meaning.encode()).hexdigest()


def as_rendered(tokenizer: Tokenizer, prepared: Iterable[Tokenizer]) -> Tokenizer:
    """`tokenizer`, or else the one with whose other chat template the data was `prepared`.

    A model must be asked, and exported, with the template that it was trained with.
    """
    used = [one for one in prepared if one.templates and one.shares_vocabulary(tokenizer)]
    for other in used[1:]:
        if other.templates != used[0].templates:
            raise UserError(
                f"{used[0].name} and {other.name} were prepared with different chat templates, and "
                "a model has only one. Prepare both with the same --tokenizer."
            )
    alike = all(one.templates == tokenizer.templates and one.agrees_with(tokenizer) for one in used)
    return tokenizer if alike else used[0]


def load_tokenizer(name: str | Path) -> Tokenizer:
    """Opens "bytes", a `tokenizer.json`, a folder that holds one, or a Hugging Face model's."""
    if name == "bytes":
        return ByteTokenizer()
    path = Path(name).expanduser()
    source = path.parent if path.is_file() else name
    definition = path if path.is_file() else model_file(name, "tokenizer.json")
    return from_files(str(name), definition, functools.partial(model_file, source))


def from_files(
    name: str, definition: Path | None, beside: Callable[[str], Path | None]
) -> Tokenizer:
    """The tokenizer of a `tokenizer.json`. `beside` finds another file, or gives None."""
    if definition is None:
        raise UserError(
            f"{name} has no tokenizer.json. Loading the tokenizer in transformers and calling its "
            "`save_pretrained` writes one."
        )
    if definition.stat().st_size < 2**14 and read_json(definition) == _byte_definition():
        return ByteTokenizer()
    return HuggingFaceTokenizer(name, TokenizerFiles.read(definition, beside))
