"""Where a run's checkpoints live."""

import contextlib
import uuid
from collections.abc import Iterator
from pathlib import Path

from etils import epath

from sparseloco_jax import hosts
from sparseloco_jax.errors import UserError
from sparseloco_jax.training.config import Config
from sparseloco_jax.training.storage import folder, ownership
from sparseloco_jax.training.storage.damage import first_line, read_on_all_hosts
from sparseloco_jax.training.storage.ownership import Place, in_bucket
from sparseloco_jax.training.storage.s3_paths import S3Path


def directory(config: Config) -> Place:
    place = config.checkpoint.directory or str(Path(config.out, "checkpoints"))
    if place.startswith("s3://"):
        return S3Path.of(place)
    if "://" in place and not place.startswith("gs://"):
        raise UserError(f"checkpoint.directory must be a directory, gs://… or s3://…, not {place}.")
    return epath.Path(place if "://" in place else Path(place).expanduser().absolute())


def saved_rounds(root: Place) -> list[int]:
    """Those with a finished checkpoint, newest first, on all hosts alike."""
    return hosts.from_first(read_on_all_hosts(lambda: ownership.saved_rounds(root), root))


def _check_not_mislaid(config: Config) -> None:
    out = Path(config.out)
    before, now = directory(folder.read_config(out)), directory(config)
    if before != now and folder.read_metrics(out) and not ownership.saved_rounds(now):
        raise UserError(
            f"{out} has its checkpoints in {before}, and {now} has none. Give "
            f"--checkpoint.directory {before}, or move them."
        )


@contextlib.contextmanager
def claim(config: Config) -> Iterator[None]:
    """Holds the checkpoints' directory, after checking that every host can use it."""
    root = directory(config)
    probe = root / f".{hosts.from_first(uuid.uuid4().hex)}"
    with contextlib.ExitStack() as stack:
        with hosts.together():
            if hosts.is_first():
                try:
                    _check_not_mislaid(config)
                    if not in_bucket(root):
                        Path(str(root)).mkdir(parents=True, exist_ok=True)
                    probe.write_bytes(b"")
                except UserError:
                    raise
                except Exception as error:  # A bucket's client has exceptions of its own.
                    reason = first_line(error)
                    raise UserError(f"Checkpoints cannot be written to {root}: {reason}") from error
        seen = hosts.from_all(probe.exists())
        with hosts.together():
            if hosts.is_first():
                probe.unlink()
                if config.checkpoint.directory and not in_bucket(root):
                    stack.enter_context(folder.locked(Path(str(root)), ".checkpoints.lock"))
        if not all(seen):
            raise UserError(
                f"Host {seen.index(False)} does not see the same {root} as host 0. Set "
                "--checkpoint.directory to a shared directory or a bucket."
            )
        yield
