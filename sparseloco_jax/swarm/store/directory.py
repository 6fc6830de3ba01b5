"""Writes to a directory store that survive a power cut. obstore's own are never synced."""

import contextlib
import errno
import os
import uuid
from pathlib import Path

from sparseloco_jax.buckets import StoreDown
from sparseloco_jax.errors import UserError

_PASSING = {errno.EAGAIN, errno.EBUSY, errno.EIO, errno.EMFILE, errno.ENFILE, errno.ESTALE}
_PASSING |= {errno.EHOSTDOWN, errno.EHOSTUNREACH, errno.ENOTCONN, errno.ETIMEDOUT}


def sync_folder(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno != errno.EINVAL:  # Some network file systems sync only files.
            raise
    finally:
        os.close(descriptor)


def make(folder: Path, inside: Path | None = None) -> None:
    """Makes a folder and its parents, but never `inside`: a store that is gone stays gone."""
    if folder != inside and not folder.is_dir():
        make(folder.parent, inside)
        folder.mkdir(exist_ok=True)
        sync_folder(folder.parent)


def write(root: Path, key: str, data: bytes, *, replace: bool) -> bool:
    """Says whether it wrote the object, which appears whole or not at all."""
    path = root / key
    # obstore lists no name that ends in # and digits.
    partial = path.with_name(f"{path.name}#{uuid.uuid4().int % 10**18}")
    try:
        make(path.parent, root)
        with partial.open("xb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        try:
            (os.replace if replace else os.link)(partial, path)
        except FileExistsError:
            return False
        sync_folder(path.parent)
        return True
    except OSError as error:
        kind = StoreDown if error.errno in _PASSING else UserError
        raise kind(f"Cannot write {path}: {error.strerror}.") from None
    finally:
        with contextlib.suppress(OSError):
            partial.unlink()
