"""Which files of a data set are its training data, which are held out, and which describe it."""

import os
import re
from collections.abc import Collection, Sequence
from pathlib import PurePath

_BESIDE = {".idx": ".bin", ".csv.gz": ".npy"}
_DESCRIPTION = re.compile(r".*\.ds\.(index|loss|metadata)|dataset_(dict|infos?)\.json|meta\.pkl")
_CARD = re.compile(r"(readme|licen[cs]e)(\.(md|txt))?|_success", re.IGNORECASE)
_SPLIT = r"(^|[-_./])({})[-_./\d]"
_SPLITS = {"train": "train", "validation": "val|valid|validation", "test": "test"}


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


def splits(files: Sequence[PurePath]) -> list[str]:
    """For each file "train", "validation" or "test", by its path below their common folder."""
    paths = [os.path.abspath(file) for file in files]
    shared = len(os.path.commonpath([os.path.dirname(path) for path in paths]))

    def split(path: str) -> str:
        named = (s for s, names in _SPLITS.items() if re.search(_SPLIT.format(names), path, re.I))
        return next(named, "train")

    return [split(path[shared:]) for path in paths]
