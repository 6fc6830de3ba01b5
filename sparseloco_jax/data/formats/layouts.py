"""Which files of a data set are its training data, which are held out, and which describe it."""

import os
import re
from collections.abc import Collection, Sequence
from pathlib import PurePath

_BESIDE = {".idx": ".bin", ".csv.gz": ".npy"}
_DESCRIPTION = re.compile(r".*\.ds\.(index|loss|metadata)|dataset_(dict|infos?)\.json|meta\.pkl")
_CARD = re.compile(r"(readme|licen[cs]e)(\.(md|txt))?|_success", re.IGNORECASE)
_SHORT = {
    "train": "train(ing)?",
    "validation": "val|valid|validation|dev|eval|held ?out|hold ?out",
    "test": "test|devtest",
}
# These also name topics, as in software-development.jsonl, so they count only as a whole name.
_LONG = {"train": "", "validation": "devel|development|evals|evaluation", "test": "tests|testing"}
_WORDS = {s: rf"({words})( ?(set|data|split))?" for s, words in _SHORT.items()}
_PLAIN_WORDS = re.compile("|".join(rf"\b(?P<{s}>{words})\b" for s, words in _WORDS.items()))
_WHOLE_NAME = re.compile(
    "|".join(rf"(?P<{s}>{_WORDS[s]}{f'|{_LONG[s]}' * bool(_LONG[s])})(?: of)?" for s in _SHORT)
)
_CODE = re.compile(
    r"\.(py[ix]?|ipynb|[ch](pp|xx)?|cc|cu|[jt]sx?|go|rs|java|kt|scala|swift|rb|php|lua|jl|hs|sh)$"
)


def describes_others(file: PurePath, present: Collection[PurePath]) -> bool:
    """Whether this is a tool's index or note. `present` holds all the files that were found."""
    for end, data in _BESIDE.items():
        if file.name.endswith(end) and file.parent / (file.name[: -len(end)] + data) in present:
            return True
    # `datasets` keeps the results of `map` and `shuffle` beside the rows that they came from.
    if re.fullmatch(r"state\.json|cache-\w+\.arrow", file.name):
        return file.with_name("dataset_info.json") in present
    return bool(_DESCRIPTION.fullmatch(file.name))


def is_aside(file: PurePath, present: Collection[PurePath], folders: Collection[PurePath]) -> bool:
    """For a folder of records or tokens: a card, nanoGPT's sources, or Dolma's attributes."""
    return (
        bool(_CARD.fullmatch(file.name))
        or (file.suffix != ".bin" and file.with_name("train.bin") in present)
        or any(p.name == "attributes" and p.with_name("documents") in folders for p in file.parents)
    )


def _words(name: str) -> str:
    """Without numbers, and with a space wherever one word ends and another begins."""
    return " ".join(re.findall("[a-z]+", re.sub("(?<=[a-z])(?=[A-Z])", " ", name).lower()))


def _named(parts: Sequence[str]) -> tuple[list[str], list[str]]:
    """The splits that are the whole name of a folder or the file, and all that are mentioned."""
    names = [*map(_words, parts[:-1]), _words(parts[-1].split(".")[0])]
    whole = filter(None, map(_WHOLE_NAME.fullmatch, names))
    mentioned = _PLAIN_WORDS.finditer(_words("/".join(parts)))
    return [str(match.lastgroup) for match in whole], [str(match.lastgroup) for match in mentioned]


def splits(files: Sequence[PurePath], plain: Collection[PurePath] = ()) -> list[str]:
    """For each file "train", "validation" or "test", by its path below their common folder.

    `plain` are those that are one text each. Their names are often a title or a program's.
    """
    paths = [os.path.abspath(file) for file in files]
    shared = os.path.commonpath([os.path.dirname(path) for path in paths])
    names = [_named(PurePath(path[len(shared) :].lstrip(os.sep)).parts) for path in paths]
    code = [file in plain and bool(_CODE.search(file.name)) for file in files]
    # One script beside a data set does not make it a program.
    program = 2 * sum(code) > len(files)
    data_set = any("train" in said and not c for (_, said), c in zip(names, code, strict=True))

    def split(file: PurePath, whole: list[str], said: list[str], is_code: bool) -> str:
        if file in plain and (is_code or (program and not data_set)):
            return "train"
        if whole:
            return next((name for name in reversed(whole) if name != "train"), "train")
        if file in plain and not data_set and said[-1:] != ["validation"]:
            return "train"
        return said[-1] if said else "train"

    found = [split(file, *name, c) for file, name, c in zip(files, names, code, strict=True)]
    if "train" in found:
        return found
    return ["train" if "train" in said else f for f, (_, said) in zip(found, names, strict=True)]
