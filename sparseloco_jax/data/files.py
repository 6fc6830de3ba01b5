"""Which files a user's paths stand for, and what kind each one is."""

import glob
import logging
import os
import re
import sysconfig
from collections.abc import Iterator, Sequence
from pathlib import Path

from sparseloco_jax.data.shards import INDEX
from sparseloco_jax.data.text import head, is_binary
from sparseloco_jax.errors import UserError

_log = logging.getLogger(__name__)
_PACKED = {".gz", ".gzip", ".zst", ".zstd", ".xz", ".bz2"}
_KINDS = {
    **dict.fromkeys([".json", ".jsonl", ".jsonlines", ".ndjson"], "json"),
    **dict.fromkeys([".parquet", ".pq"], "parquet"),
    **dict.fromkeys([".bin", ".npy"], "tokens"),
    **dict.fromkeys([".txt", ".md", ".rst"], "text"),
}
_HELD_OUT_NAME = re.compile(r"(^|[-_.])(val|valid|validation|test)[-_.\d]", re.IGNORECASE)
_NOT_LIBRARY = {"test", "tests", "idle_test", "site-packages", "dist-packages", "__pycache__"}


def kind(path: Path) -> str:
    """By extension: "json", "parquet", "tokens", "text", or "other", which is read as text."""
    name = Path(path.name.lower())
    return _KINDS.get((Path(name.stem) if name.suffix in _PACKED else name).suffix, "other")


def standard_library() -> list[Path]:
    """The source files of this Python, without its tests and the files made by its build."""
    files = []
    for folder, folders, names in os.walk(sysconfig.get_path("stdlib")):
        folders[:] = sorted(n for n in folders if n not in _NOT_LIBRARY and "config-" not in n)
        wanted = (n for n in names if n.endswith(".py") and not n.startswith("_sysconfigdata"))
        files += [path for name in sorted(wanted) if (path := Path(folder, name)).is_file()]
    return files


def expand(paths: Sequence[str | Path]) -> list[Path]:
    """The paths, with each pattern replaced by its matches."""
    found: list[Path] = []
    for given in paths:
        path = Path(given).expanduser()
        matches = [path] if path.exists() else sorted(glob.glob(str(path), recursive=True))
        if not matches:
            raise UserError(f"{given} does not exist. Give a file, a folder or a pattern.")
        found += map(Path, matches)
    return found


def find_files(paths: Sequence[str | Path], *, ignore: Path | None = None) -> list[Path]:
    """Expands folders and patterns, in sorted order. Warns of what it leaves out."""
    files: list[Path] = []
    skipped: list[Path] = []
    for path in expand(paths):
        if path.is_dir():
            files += _walk(path, skipped, {ignore.resolve()} if ignore else set())
        elif path.is_file():
            files.append(path)
        else:
            raise UserError(f"{path} is not a regular file. Save the data to a file first.")
    # Read twice, a file would be both held out and trained on.
    unique: dict[Path, Path] = {}
    for file in files:
        if unique.setdefault(file.resolve(), file) is not file:
            skipped.append(file)
    _warn("Hidden, binary or repeated files are left out", skipped)
    if not unique:
        raise UserError(f"There is no text in {', '.join(map(str, paths))}.")
    _warn_of_likely_mistakes(files := list(unique.values()))
    return files


def _warn(message: str, files: Sequence[Path]) -> None:
    if files:
        names = ", ".join(repr(str(path)) for path in files[:5]) + ", ..." * (len(files) > 5)
        _log.warning("%s (%d): %s", message, len(files), names)


def _warn_of_likely_mistakes(files: Sequence[Path]) -> None:
    splits = [f for f in files if kind(f) != "other" and _HELD_OUT_NAME.search(f.name)]
    if len(splits) < len(files):
        _warn("Files named as held out join the one corpus, and would be trained on", splits)
    plain = [f for f in files if kind(f) in ("text", "other")]
    if len(plain) < len(files):
        _warn("Files beside the records are read as plain text", plain)
    else:
        tables = [f for f in plain if {".csv", ".tsv"} & {s.lower() for s in f.suffixes}]
        tables += [f for f in plain if kind(f) == "other" and head(f).startswith('{"')]
        _warn("Records are read as plain text, syntax and all. Save them as .jsonl", tables)


def _walk(folder: Path, skipped: list[Path], seen: set[Path]) -> Iterator[Path]:
    if folder.resolve() in seen:
        return
    seen.add(folder.resolve())
    if os.path.isfile(folder / INDEX):
        raise UserError(f"{folder} is prepared already. Give it to `train` by its own path.")
    try:
        entries = sorted(folder.iterdir())
    except OSError as error:
        raise UserError(f"Cannot read {folder}: {error}") from error
    for entry in entries:
        if entry.name.startswith("."):
            skipped.append(entry)
        elif entry.is_dir():
            yield from _walk(entry, skipped, seen)
        elif entry.is_file() and not (kind(entry) == "other" and is_binary(entry)):
            yield entry
        else:
            skipped.append(entry)


def stamps(files: Sequence[Path]) -> list[tuple[str, int, int]]:
    """Path, size and modification time: what tells that a file changed, without reading it."""
    return [(str(f.resolve()), f.stat().st_size, f.stat().st_mtime_ns) for f in files]
