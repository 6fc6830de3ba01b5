"""Which files a user's paths stand for, and what kind each one is."""

import glob
import logging
import os
import sysconfig
from collections.abc import Iterator, Sequence
from pathlib import Path

from sparseloco_jax.data.text import is_binary
from sparseloco_jax.errors import UserError

_log = logging.getLogger(__name__)
_PACKED = {".gz", ".gzip", ".zst", ".zstd", ".xz", ".bz2"}
_KINDS = {
    **dict.fromkeys([".json", ".jsonl", ".ndjson"], "json"),
    **dict.fromkeys([".parquet", ".pq"], "parquet"),
    **dict.fromkeys([".bin", ".npy"], "tokens"),
    **dict.fromkeys([".txt", ".md", ".rst"], "text"),
}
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


def find_files(paths: Sequence[str | Path], *, ignore: Path | None = None) -> list[Path]:
    """Expands folders and patterns, in sorted order. Warns of what it leaves out."""
    files: list[Path] = []
    skipped: list[Path] = []
    for given in paths:
        path = Path(given).expanduser()
        matches = [path] if path.exists() else sorted(glob.glob(str(path), recursive=True))
        if not matches:
            raise UserError(f"{given} does not exist. Give a file, a folder or a pattern.")
        for match in map(Path, matches):
            if match.is_dir():
                files += _walk(match, skipped, {ignore.resolve()} if ignore else set())
            elif match.is_file():
                files.append(match)
            else:
                raise UserError(f"{match} is not a regular file. Save the data to a file first.")
    # Read twice, a file would be both held out and trained on.
    unique: dict[Path, Path] = {}
    for file in files:
        if unique.setdefault(file.resolve(), file) is not file:
            skipped.append(file)
    if skipped:
        names = ", ".join(repr(str(path)) for path in skipped[:5]) + ", ..." * (len(skipped) > 5)
        _log.warning("Left out %d hidden, binary or repeated files: %s", len(skipped), names)
    if not unique:
        raise UserError(f"There is no text in {', '.join(map(str, paths))}.")
    return list(unique.values())


def _walk(folder: Path, skipped: list[Path], seen: set[Path]) -> Iterator[Path]:
    if folder.resolve() in seen:
        return
    seen.add(folder.resolve())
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
