"""Enough of how ed5219e (rules 1) and 0783f1b (rules 2) read files to find what a run held out.

Nothing is trained on what is read here.
"""

import copy
import dataclasses
import hashlib
import os
import re
from collections.abc import Iterator
from pathlib import Path, PurePath

from sparseloco_jax.data import files, flat
from sparseloco_jax.data.documents import Job
from sparseloco_jax.data.formats.tokenizer_files import TokenizerFiles
from sparseloco_jax.data.records import Record
from sparseloco_jax.data.sources import Source
from sparseloco_jax.data.text import File
from sparseloco_jax.data.tokenizer import HuggingFaceTokenizer, Tokenizer
from sparseloco_jax.data.tokens import Tokens
from sparseloco_jax.legacy import conversations

_SPLITS = {"train": "train", "validation": "val|valid|validation", "test": "test"}


class SecondFiles(Source):
    """The files of rules 2. Only records and tokens had a split, and it went by fewer names."""

    def _listed(self) -> list[File]:
        return files.data_alone(*files.listed(self.found), set(map(PurePath, self.paths)))[0]

    def _once(self) -> list[File]:
        listed, unique = self._listed(), dict[str, File]()
        for place, file in zip(files.places(listed), listed, strict=True):
            unique.setdefault(place, file)
        return list(unique.values()) if self.paths else self.files

    def files_by_split(self) -> tuple[list[File], list[File]]:
        found, named = self._once(), {split: list[File]() for split in _SPLITS}
        paths = [os.path.abspath(str(file)) for file in found]
        shared = len(os.path.commonpath([os.path.dirname(path) for path in paths]))
        for file, path in zip(found, paths, strict=True):
            patterns = ((s, rf"(^|[-_./])({names})[-_./\d]") for s, names in _SPLITS.items())
            matches = (s for s, pattern in patterns if re.search(pattern, path[shared:], re.I))
            named[next(matches, "train")].append(file)
        if not named["train"] or any(files.kind(file) in ("text", "other") for file in found):
            return found, []
        return named["train"], named["validation"] or named["test"]

    def folder_splits(self) -> list[str]:
        return ["train"] * len(self.prepared)


class FirstFiles(SecondFiles):
    """The files of rules 1: all that there were."""

    def _listed(self) -> list[File]:
        found = files.listed(self.found)[0]
        return [file for file in found if not (file.name.endswith(".idx") and self._holds_tokens)]

    def files_by_split(self) -> tuple[list[File], list[File]]:
        return self._once(), []


class _EarlierJob(Job):
    @classmethod
    def like(cls, job: Job) -> "_EarlierJob":
        return cls(**{field.name: getattr(job, field.name) for field in dataclasses.fields(job)})

    def records(self, file: File) -> Iterator[Record] | None:
        if (kind := files.kind(file)) in files.RECORDS:
            return conversations.read(file, kind, self.text_field, self.tokenizer)
        return super().records(file)

    def digest(self, files: int | None = None) -> str:
        return hashlib.sha256(f"{super().digest(files)} as before".encode()).hexdigest()


class SecondTokens(SecondFiles):
    """Also the tokens of rules 2."""

    def job(self, train: list[File], held_out: list[File], tokenizer: Tokenizer) -> Job:
        then = _EarlierJob.like(now := super().job(train, held_out, tokenizer))
        return then if then.masked or now.masked else now


class FirstTokens(FirstFiles):
    """Also the tokens of rules 1."""

    def job(self, train: list[File], held_out: list[File], tokenizer: Tokenizer) -> Job:
        """By tokenizer.json alone, and with every special token's spelling as that token."""
        if isinstance(tokenizer, HuggingFaceTokenizer):
            source, ends = tokenizer._source, tokenizer.named_tokens.get("eos_token")
            bare = TokenizerFiles(source.definition, {"eos_token": ends} if ends else {})
            tokenizer = HuggingFaceTokenizer(tokenizer.name, bare)
        tokenizer = copy.copy(tokenizer)
        tokenizer.special_in = lambda tokens, text: []  # type: ignore[method-assign]
        return _EarlierJob.like(super().job(train, held_out, tokenizer))

    def flat_file(self, path: Path, tokenizer: Tokenizer) -> tuple[Tokens, str]:
        """A header was taken for tokens."""
        if path.suffix.lower() != ".bin":
            return super().flat_file(path, tokenizer)
        tokens = flat.open_headerless(path, tokenizer, self.config.token_dtype)
        return Tokens([tokens]), flat.checked_digest(path, tokens, tokenizer)
