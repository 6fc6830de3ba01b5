"""Bytes as tokens, or a Hugging Face tokenizer, behind one interface."""

import abc
import functools
import hashlib
import json
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from sparseloco_jax.atomic import write_atomically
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

    @abc.abstractmethod
    def encode_batch(self, texts: Sequence[str]) -> list[np.ndarray]:
        """The tokens of each text, with none added."""

    @abc.abstractmethod
    def decode(self, tokens: Iterable[int]) -> str:
        """The text, without special tokens."""

    @abc.abstractmethod
    def files(self) -> dict[str, bytes]:
        """The tokenizer in the Hugging Face format, by file name."""

    def encode(self, text: str) -> np.ndarray:
        """A prompt as int32. An empty one asks for the start of a new document."""
        tokens = [*self.start_tokens, *self.encode_batch([text])[0]]
        if not tokens and self.end_token is not None:
            tokens = [self.end_token]
        return np.array(tokens, np.int32)

    def save(self, folder: Path) -> None:
        """Writes files that `load_tokenizer(folder)` and `transformers` both read."""
        folder.mkdir(parents=True, exist_ok=True)
        for name, content in self.files().items():
            write_atomically(folder / name, content)

    @property
    @abc.abstractmethod
    def fingerprint(self) -> str:
        """Equal for tokenizers with the same vocabulary, start and end tokens."""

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

    def __init__(self, name: str, definition: Path, source: str | Path) -> None:
        self.name = name
        library = require("tokenizers", "hf")
        if not library.__version__.startswith("0."):
            raise UserError(
                f"tokenizers {library.__version__} is not supported. Install an earlier one with: "
                'pip install "tokenizers<1"'
            )
        try:
            self._inner = library.Tokenizer.from_str(json.dumps(read_json(definition)))
        except Exception as error:  # The library raises no narrower type.
            raise UserError(f"{definition} is not a tokenizer: {error}") from error
        # Some tokenizers are saved with these on, and would cut every document short.
        self._inner.no_truncation()
        self._inner.no_padding()
        self.vocab_size = max(self._inner.get_vocab().values(), default=0) + 1

        special = read_json(model_file(source, "special_tokens_map.json"))
        self._settings = special | read_json(model_file(source, "tokenizer_config.json"))
        self.end_token = self._find_end_token(source)
        if self.end_token is not None:
            self._settings["eos_token"] = self._inner.id_to_token(self.end_token)
        if template := model_file(source, "chat_template.jinja"):
            self._settings["chat_template"] = template.read_text(encoding="utf-8")
        self._settings.setdefault("tokenizer_class", "PreTrainedTokenizerFast")
        probe = self._inner.encode("a")
        self.start_tokens = tuple(probe.ids[: [*probe.special_tokens_mask, 0].index(0)])

    def _find_end_token(self, source: str | Path) -> int | None:
        named = self._settings.get("eos_token") or self._settings.get("sep_token")
        if named:
            return self._inner.token_to_id(named["content"] if isinstance(named, dict) else named)
        number = read_json(model_file(source, "config.json")).get("eos_token_id")
        if isinstance(number, int) and 0 <= number < self.vocab_size:
            return number
        usual = map(self._inner.token_to_id, ("<|endoftext|>", "<|end_of_text|>", "</s>", "<eos>"))
        return next((token for token in usual if token is not None), None)

    def encode_batch(self, texts: Sequence[str]) -> list[np.ndarray]:
        dtype = self.dtype
        encodings = self._inner.encode_batch_fast(texts, add_special_tokens=False)
        return [np.array(encoding.ids, dtype) for encoding in encodings]

    def decode(self, tokens: Iterable[int]) -> str:
        return self._inner.decode([int(token) for token in tokens])

    def files(self) -> dict[str, bytes]:
        return dict(self._files)

    @functools.cached_property
    def _files(self) -> dict[str, bytes]:
        return {
            "tokenizer.json": self._inner.to_str().encode(),
            "tokenizer_config.json": json.dumps(self._settings, indent=2).encode(),
        }

    @functools.cached_property
    def fingerprint(self) -> str:  # type: ignore[override]
        vocabulary = list(map(self._inner.id_to_token, range(self.vocab_size)))
        meaning = json.dumps([vocabulary, self.start_tokens, self.end_token])
        return hashlib.sha256(meaning.encode()).hexdigest()


def load_tokenizer(name: str | Path) -> Tokenizer:
    """Opens "bytes", a `tokenizer.json`, a folder that holds one, or a Hugging Face model's."""
    if name == "bytes":
        return ByteTokenizer()
    path = Path(name).expanduser()
    source = path.parent if path.is_file() else name
    definition = path if path.is_file() else model_file(name, "tokenizer.json")
    if definition is None:
        raise UserError(
            f"{name} has no tokenizer.json. Loading the tokenizer in transformers and calling its "
            "`save_pretrained` writes one."
        )
    if definition.stat().st_size < 2**14 and read_json(definition) == _byte_definition():
        return ByteTokenizer()
    return HuggingFaceTokenizer(str(name), definition, source)
