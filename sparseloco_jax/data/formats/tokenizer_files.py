"""The files of a Hugging Face tokenizer, and what `transformers` makes of them."""

import dataclasses
import json
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from sparseloco_jax.data.text import text_blocks
from sparseloco_jax.errors import UserError, require
from sparseloco_jax.hub import read_json

_ADDED_TOKEN_FIELDS = ("content", "single_word", "lstrip", "rstrip", "normalized", "special")
SIDE_FILES = (
    *("tokenizer.model", "vocab.json", "merges.txt", "vocab.txt"),
    *("special_tokens_map.json", "added_tokens.json"),
)
"""Other tools, such as llama.cpp's converter, read these in place of tokenizer.json."""
_TEMPLATES = {
    "default": "chat_template.jinja",
    "tool_use": "additional_chat_templates/tool_use.jinja",
}
_USUAL_ENDS = ("<|endoftext|>", "<|end_of_text|>", "</s>", "<eos>")


@dataclasses.dataclass(frozen=True)
class TokenizerFiles:
    """The content of each file. One that is absent is empty."""

    definition: str
    """tokenizer.json."""
    settings: dict[str, Any] = dataclasses.field(default_factory=dict)
    special_tokens_map: dict[str, Any] = dataclasses.field(default_factory=dict)
    model_config: dict[str, Any] = dataclasses.field(default_factory=dict)
    generation_config: dict[str, Any] = dataclasses.field(default_factory=dict)
    templates: dict[str, str] = dataclasses.field(default_factory=dict)
    """Those in files of their own, by name."""
    beside: Callable[[str], Path | None] = lambda name: None
    """Finds another of its files."""

    @classmethod
    def read(cls, definition: Path, beside: Callable[[str], Path | None]) -> "TokenizerFiles":
        names = ("tokenizer_config", "special_tokens_map", "config", "generation_config")
        settings, special, model, generation = (read_json(beside(f"{n}.json")) for n in names)
        paths = {name: path for name, file in _TEMPLATES.items() if (path := beside(file))}
        templates = {name: "".join(text_blocks(path)) for name, path in paths.items()}
        text = json.dumps(read_json(definition))
        return cls(text, settings, special, model, generation, templates, beside)

    def build(self) -> tuple[Any, dict[str, Any]]:
        """The library's tokenizer, and the settings to save beside it."""
        inner = require("tokenizers", "hf").Tokenizer.from_str(self.definition)
        # Some tokenizers are saved with these on, and would cut every document short.
        inner.no_truncation()
        inner.no_padding()
        settings = self.special_tokens_map | self.settings
        if "added_tokens_decoder" not in settings:
            settings |= self.special_tokens_map
        if getattr(inner.model, "dropout", None):
            inner.model.dropout = None  # It draws other tokens at every reading.
        _add_tokens(inner, settings)
        self._follow_class(inner, settings)
        end = self._end_token(inner, settings)
        if end is not None:
            settings["eos_token"] = inner.id_to_token(end)
        if self.templates.keys() == {"default"}:
            settings["chat_template"] = self.templates["default"]
        elif self.templates:
            named = (named_templates(settings) | self.templates).items()
            settings["chat_template"] = [{"name": name, "template": text} for name, text in named]
        if settings.pop("auto_map", None):  # It names code, which is neither run nor kept here.
            settings.pop("tokenizer_class", None)
        settings.setdefault("tokenizer_class", "PreTrainedTokenizerFast")
        return inner, settings

    def side_files(self) -> dict[str, bytes]:
        try:
            return {name: path.read_bytes() for name in SIDE_FILES if (path := self.beside(name))}
        except OSError as error:
            raise UserError(f"Cannot read {error.filename}: {error.strerror}.") from error

    def stop_tokens(self) -> list[int]:
        """The tokens at which the model's own settings end a generated text."""
        listed = (self.generation_config or self.model_config).get("eos_token_id")
        return [t for t in (listed if isinstance(listed, list) else [listed]) if type(t) is int]

    def _end_token(self, inner: Any, settings: dict[str, Any]) -> int | None:
        if named := settings.get("eos_token") or settings.get("sep_token"):
            return inner.token_to_id(spelling(named))
        number = self.model_config.get("eos_token_id")
        if isinstance(number, list) and number:
            number = number[0]
        if isinstance(number, int) and 0 <= number <= max(inner.get_vocab().values(), default=0):
            return number
        return next((t for t in map(inner.token_to_id, _USUAL_ENDS) if t is not None), None)

    def _follow_class(self, inner: Any, settings: dict[str, Any]) -> None:
        """For these classes `transformers` 5 cuts text its own way, whatever the file says."""
        library = require("tokenizers", "hf")
        name = str(settings.get("tokenizer_class")).removesuffix("Fast")
        byte_level = isinstance(inner.decoder, library.decoders.ByteLevel)
        prefix = settings.get("add_prefix_space")
        if name == "Qwen2Tokenizer" and self.model_config.get("model_type") == "qwen3_5":
            # It overrules this class for the whole model, but would not for the text model alone.
            settings["tokenizer_class"] = "PreTrainedTokenizerFast"
        if name not in ("GPT2Tokenizer", "LlamaTokenizer"):
            return
        if self.model_config.get("model_type") == "mistral":
            # There it keeps to the file, and must still once config.json is no longer beside it.
            settings["tokenizer_class"] = "PreTrainedTokenizerFast"
        elif name == "GPT2Tokenizer" and byte_level:
            inner.normalizer = None
            inner.pre_tokenizer = library.pre_tokenizers.ByteLevel(add_prefix_space=bool(prefix))
        elif name == "LlamaTokenizer" and getattr(inner.model, "byte_fallback", False):
            scheme = "never" if prefix is False else "always" if settings.get("legacy") else "first"
            inner.normalizer = None
            inner.pre_tokenizer = library.pre_tokenizers.Metaspace("▁", scheme, split=False)


def spelling(token: str | dict[str, Any]) -> str:
    return token["content"] if isinstance(token, dict) else token


def named_tokens(settings: dict[str, Any]) -> dict[str, str]:
    """`bos_token`, `eos_token` and their like, in the order in which `transformers` adds them."""
    usual = [f"{name}_token" for name in ("bos", "eos", "unk", "sep", "pad", "cls", "mask")]
    extra = settings.get("extra_special_tokens")
    named = dict.fromkeys(usual) | settings | (extra if isinstance(extra, dict) else {})
    return {
        name: spelling(token)
        for name, token in named.items()
        if name.endswith("_token") and token and isinstance(token, str | dict)
    }


def named_templates(settings: dict[str, Any]) -> dict[str, str]:
    given = settings.get("chat_template")
    if isinstance(given, list):
        given = {t.get("name"): t.get("template") for t in given if isinstance(t, dict)}
    named = given if isinstance(given, dict) else {"default": given}
    return {name: text for name, text in named.items() if text and isinstance(text, str)}


def _unnamed_tokens(settings: dict[str, Any]) -> Iterator[str]:
    tokens = settings.get("extra_special_tokens") or settings.get("additional_special_tokens")
    return map(spelling, tokens if isinstance(tokens, list) else [])


def _add_tokens(inner: Any, settings: dict[str, Any]) -> None:
    """The tokens that only the settings list, as those of Qwen's base models do."""
    added_token = require("tokenizers", "hf").AddedToken
    listed = sorted(settings.get("added_tokens_decoder", {}).items(), key=lambda item: int(item[0]))
    inner.add_tokens(
        [added_token(**{k: t[k] for k in _ADDED_TOKEN_FIELDS if k in t}) for _, t in listed]
    )
    known = {token.content for token in inner.get_added_tokens_decoder().values()}
    special = [*named_tokens(settings).values(), *_unnamed_tokens(settings)]
    inner.add_special_tokens([token for token in special if token not in known])
