"""Which folders among the checkpoints are ours to read, move or remove.

The directory may hold anything else, so nothing goes without proof. The proof for a finished
checkpoint is its record. That for one being written or removed is a mark, set beforehand.
"""

import logging
import os
import re
import uuid
from typing import Any, TypeAlias

from etils import epath

from sparseloco_jax.errors import UserError
from sparseloco_jax.training.storage.s3_paths import S3Path

Place: TypeAlias = epath.Path | S3Path
COMMIT, _UNFINISHED = "commit_success.txt", ".orbax-checkpoint-tmp"
_CONTENTS = re.compile(r"(record|state)(\.orbax-.*)?|_CHECKPOINT_METADATA|commit_success\.txt")
_log = logging.getLogger(__name__)
METADATA, _MARK = "_CHECKPOINT_METADATA", ".sparseloco-busy-"


def _names(folder: Place) -> set[str]:
    try:
        return {path.name for path in folder.iterdir() if path != folder}
    except (FileNotFoundError, NotADirectoryError):
        return set()


def _numbers(names: set[str], prefix: str = "") -> list[int]:
    found = (re.fullmatch(rf"{re.escape(prefix)}(0|[1-9][0-9]*)", name) for name in names)
    return sorted((int(match[1]) for match in found if match), reverse=True)


def in_bucket(path: Place) -> bool:
    return "://" in str(path)


def _looks_ours(folder: Place, names: set[str]) -> bool:
    """Orbax is used for much else, and often with a folder named state, but not with a record."""
    known = list(filter(_CONTENTS.fullmatch, names))
    if any(name.startswith("record") for name in known):
        return len(known) > 1
    return METADATA in names and b'"record"' in (folder / METADATA).read_bytes()


def saved_rounds(root: Place) -> list[int]:
    """Those with a finished checkpoint, whole or damaged, newest first."""
    present, rounds = _names(root), []
    for number in _numbers(present):
        names = _names(root / str(number))
        in_place = in_bucket(root) or f"{_MARK}{number}" in present
        if _looks_ours(root / str(number), names) and (COMMIT in names or not in_place):
            rounds.append(number)
    return rounds


def make_room(root: Place, newest: int, last: int, own: bool) -> None:
    """Clears what a crash left, and the way for the rounds after `newest`, up to `last`.

    `own` says that the whole directory belongs to the run.
    """
    for number in _numbers(_names(root), _MARK):
        if number == newest:
            unmark(root, number)
        elif number < newest or number not in saved_rounds(root):
            remove(root, number)
    present = _names(root)
    for number in _numbers({name.removesuffix(_UNFINISHED) for name in present}):
        for name in {str(number), f"{number}{_UNFINISHED}"} & present:
            if not newest < number <= last:
                continue
            names = _names(root / name)
            if not (own or _looks_ours(root / name, names) or names == {METADATA}):
                raise UserError(
                    f"{root / name} is not a checkpoint of this run, and round {number} needs "
                    "its name. Choose another --checkpoint.directory."
                )
            _set_aside(root / name)


def _set_aside(folder: Place) -> None:
    target = folder.parent / "damaged" / f"{folder.name}-{uuid.uuid4().hex[:8]}"
    _log.warning("%s is no whole checkpoint, and is moved to %s.", folder, target)
    if not in_bucket(folder):
        os.renames(str(folder), str(target))
        return
    _copy(folder, target)  # A flat bucket has no folders to rename.
    folder.rmtree(missing_ok=True)


def _copy(source: Any, target: Any) -> None:
    if not source.is_dir():
        source.copy(target)
        return
    for name in _names(source):
        _copy(source / name, target / name)


def mark(root: Place, number: int) -> None:
    (root / f"{_MARK}{number}").write_bytes(b"")


def unmark(root: Place, number: int) -> None:
    (root / f"{_MARK}{number}").unlink(missing_ok=True)


def remove(root: Place, number: int) -> None:
    """The caller has the proof. Files that someone else has put into the folder stay."""
    mark(root, number)
    (root / f"{number}{_UNFINISHED}").rmtree(missing_ok=True)
    folder, names = root / str(number), _names(root / str(number))
    ours = [folder / name for name in names if _CONTENTS.fullmatch(name)]
    for path in [folder] if len(ours) == len(names) else ours:
        if path == folder or path.is_dir():
            path.rmtree(missing_ok=True)
        else:
            path.unlink()
    unmark(root, number)
