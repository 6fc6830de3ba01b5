"""Which files a user's paths stand for, and what kind each one is."""

import glob
import logging
import os
import sysconfig
from collections.abc import Hashable, Iterator, Sequence
from pathlib import Path, PurePath

from sparseloco_jax.data.formats import layouts
from sparseloco_jax.data.remote.cache import DiskCache
from sparseloco_jax.data.remote.files import RemoteFile, is_remote, list_files
from sparseloco_jax.data.shards import INDEX
from sparseloco_jax.data.text import File, head, is_binary
from sparseloco_jax.data.usage import place_digest
from sparseloco_jax.errors import UserError

_log = logging.getLogger(__name__)
_PACKED = {".gz", ".gzip", ".zst", ".zstd", ".xz", ".bz2"}
_KINDS = {
    **dict.fromkeys([".json", ".jsonl", ".jsonlines", ".ndjson"], "json"),
    **dict.fromkeys([".parquet", ".pq"], "parquet"),
    **dict.fromkeys([".arrow", ".feather"], "arrow"),
    **dict.fromkeys([".bin", ".npy", ".ds"], "tokens"),
    **dict.fromkeys([".txt", ".md", ".rst"], "text"),
}
RECORDS = ("json", "parquet", "arrow")
_NOT_LIBRARY = {"test", "tests", "idle_test", "site-packages", "dist-packages", "__pycache__"}


def kind(path: File) -> str:
    """By extension: one of `RECORDS`, "tokens", "text", or "other", which is read as text."""
    name = PurePath(path.name.lower())
    suffix = (PurePath(name.stem) if name.suffix in _PACKED else name).suffix
    return _KINDS.get(suffix, "other")


def has_records(files: Sequence[File]) -> bool:
    return any(kind(file) in RECORDS for file in files)


def standard_library() -> list[Path]:
    """The source files of this Python, without its tests and the files made by its build."""
    files = []
    for folder, folders, names in os.walk(sysconfig.get_path("stdlib")):
        folders[:] = sorted(n for n in folders if n not in _NOT_LIBRARY and "config-" not in n)
        wanted = (n for n in names if n.endswith(".py") and not n.startswith("_sysconfigdata"))
        files += [path for name in sorted(wanted) if (path := Path(folder, name)).is_file()]
    return files


Found = Path | list[RemoteFile]
"""A file or a folder here, or the files of a URL."""


def expand(paths: Sequence[str | Path], cache: DiskCache | None = None) -> list[Found]:
    """The paths, with each pattern replaced by its matches."""
    found: list[Found] = []
    for given in paths:
        if is_remote(given):
            found.append(list_files(str(given), cache or DiskCache()))
            continue
        path = Path(given).expanduser()
        matches = [str(path)] if path.exists() else sorted(glob.glob(str(path), recursive=True))
        if not matches and os.path.isfile(f"{path}.idx"):  # As Megatron names its pairs of files.
            matches = [f"{path}.bin"]
        if not matches:
            raise UserError(f"{given} does not exist. Give a file, a folder or a pattern.")
        found += map(Path, matches)
    return found


def listed(found: Sequence[Found], ignore: Path | None = None) -> tuple[list[File], list[File]]:
    """Every file, in sorted order, and apart from them those that are hidden or binary."""
    files: list[File] = []
    skipped: list[File] = []
    for path in found:
        if isinstance(path, list):
            if prepared := [file for file in path if file.name == INDEX]:
                raise _prepared_already(str(prepared[0]).rpartition("/")[0])
            # Only fetching a file could tell that it is binary.
            records = has_records(path)
            for one in path:
                (skipped if records and kind(one) == "other" else files).append(one)
        elif path.is_dir():
            files += _walk(path, skipped, {ignore.resolve()} if ignore else set())
        elif path.is_file():
            is_index = path.suffix == ".idx" and path.with_suffix(".bin").is_file()
            alone = is_index and path.with_suffix(".bin") not in files
            files += [path.with_suffix(".bin"), path] if alone else [path]
        else:
            raise UserError(f"{path} is not a regular file. Save the data to a file first.")
    return files, skipped


def find_files(
    paths: Sequence[str | Path], *, ignore: Path | None = None, found: Sequence[Found] | None = None
) -> list[File]:
    """Expands folders and patterns, in sorted order. Warns of what it leaves out."""
    files, skipped = listed(found or expand(paths), ignore)
    files, skipped = data_alone(files, skipped, named=set(map(PurePath, paths)))
    # Read twice, a file would be both held out and trained on. Of its names, "dev" outranks others.
    unique: dict[Hashable, File] = {}
    for file, split in zip(files, _splits(files), strict=True):
        if (first := unique.setdefault(key := _identity(file), file)) is not file:
            skipped.append(file if split == "train" else first)
            unique[key] = first if split == "train" else file
    _warn("Hidden, binary or repeated files are left out", skipped)
    if not unique:
        raise UserError(f"There is no text in {', '.join(map(str, paths))}.")
    _warn_of_likely_mistakes(files := list(unique.values()))
    return files


def _name(file: File) -> PurePath:
    return PurePath(str(file))


def _identity(file: File) -> Hashable:
    """The same for every link to a file."""
    if isinstance(file, Path) and (facts := file.stat()).st_nlink > 1:
        return facts.st_dev, facts.st_ino
    return _place(file)


def places(files: Sequence[File]) -> list[str]:
    return [place_digest(_place(file)) for file in files]


def _place(file: File) -> str:
    return str(file.resolve() if isinstance(file, Path) else file)


def data_alone(
    files: list[File], skipped: list[File], named: set[PurePath]
) -> tuple[list[File], list[File]]:
    """Both lists without the files that other tools keep beside their data."""
    present = set(map(_name, files + skipped))
    files, skipped = (
        [file for file in some if not layouts.describes_others(_name(file), present)]
        for some in (files, skipped)
    )
    if all(kind(file) in ("text", "other") for file in files):
        return files, skipped
    folders = {folder for name in present for folder in name.parents}
    aside = {name for name in present - named if layouts.is_aside(name, present, folders)}
    _warn(
        "Files that are not the data set's own are left out",
        [f for f in files if _name(f) in aside],
    )
    return [file for file in files if _name(file) not in aside], skipped


def _splits(files: Sequence[File]) -> list[str]:
    plain = {_name(file) for file in files if kind(file) in ("text", "other")}
    return layouts.splits(list(map(_name, files)), plain) if files else []


def by_split(files: Sequence[File]) -> tuple[list[File], list[File]]:
    """The files to train on, and those that the data set holds out for validation."""
    named: dict[str, list[File]] = {"train": [], "validation": [], "test": []}
    for file, split in zip(files, _splits(files), strict=True):
        named[split].append(file)
    train, validation, test = named.values()
    if not train:  # Whoever names nothing else means these.
        return list(files), []
    if validation:
        _warn("The test split is left out", test)
    if held_out := validation or test:
        _log.info("The data's own validation files are not trained on: %s", _listed(held_out))
    return train, held_out


def _listed(files: Sequence[File]) -> str:
    return ", ".join(repr(str(path)) for path in files[:5]) + ", ..." * (len(files) > 5)


def _warn(message: str, files: Sequence[File]) -> None:
    if files:
        _log.warning("%s (%d): %s", message, len(files), _listed(files))


def _warn_of_likely_mistakes(files: Sequence[File]) -> None:
    plain = [f for f in files if kind(f) in ("text", "other")]
    if len(plain) < len(files):
        _warn("Files beside the records are read as plain text", plain)
    else:
        tables = [f for f in plain if {".csv", ".tsv"} & {s.lower() for s in _name(f).suffixes}]
        unknown = [f for f in plain if isinstance(f, Path) and kind(f) == "other"]
        tables += [f for f in unknown if head(f).startswith('{"')]
        _warn("Records are read as plain text, syntax and all. Save them as .jsonl", tables)


def _prepared_already(folder: object) -> UserError:
    return UserError(f"{folder} is prepared already. Give it to `train` by its own path.")


def _walk(folder: Path, skipped: list[File], seen: set[Path]) -> Iterator[Path]:
    if folder.resolve() in seen:
        return
    seen.add(folder.resolve())
    if os.path.isfile(folder / INDEX):
        raise _prepared_already(folder)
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


def size_of(file: File) -> int:
    return file.entry.size if isinstance(file, RemoteFile) else os.stat(file).st_size


def stamps(files: Sequence[File]) -> list[tuple[str, int, int | str]]:
    """Path, size and modification time: what tells that a file changed, without reading it."""
    changed = (
        f.entry.version if isinstance(f, RemoteFile) else os.stat(f).st_mtime_ns for f in files
    )
    return list(zip(map(_place, files), map(size_of, files), changed, strict=True))
