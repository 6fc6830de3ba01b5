"""Asynchronous checkpoints that are verified when they are read.

A checkpoint is a directory named after its round. `state/` holds one array for each leaf of the
`TrainState`, named by its path. `record/` holds the run's identity, its position, and a checksum
of every array.
"""

import contextlib
import dataclasses
import hashlib
import json
import logging
import math
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any, TypeVar

import jax
from jax.sharding import NamedSharding, make_single_device_sharding
from jax.sharding import PartitionSpec as P

from sparseloco_jax import hosts
from sparseloco_jax.errors import UserError
from sparseloco_jax.legacy import runs as legacy
from sparseloco_jax.models.sharding import names_in
from sparseloco_jax.training.config import Config
from sparseloco_jax.training.engine import Engine
from sparseloco_jax.training.schedule import is_last_stable
from sparseloco_jax.training.state import Position, TrainState, laid_out, resized, state_shapes
from sparseloco_jax.training.storage import arrays, folder, ownership
from sparseloco_jax.training.storage.damage import Altered, first_line, read_on_all_hosts
from sparseloco_jax.training.storage.ownership import Place
from sparseloco_jax.training.storage.place import directory, saved_rounds

T = TypeVar("T")
Record = dict[str, Any]
_log = logging.getLogger(__name__)


def _digest(record: Record) -> str:
    return hashlib.sha256(json.dumps(record, sort_keys=True).encode()).hexdigest()


def _read_record(path: Place) -> Record:
    record = json.loads((path / "record" / "metadata").read_bytes())
    if record.pop("sha256") != _digest(record):
        raise Altered("its record does not match its checksum")
    return record


def _newest_whole(
    root: Place, read: Callable[[Place, Record], T], only: int | None = None
) -> T | None:
    """What `read` makes of the newest checkpoint that is whole, or of that of round `only`."""
    rounds = saved_rounds(root)
    if only is not None and only not in rounds:
        kept = ", ".join(map(str, sorted(rounds))) or "none"
        raise UserError(f"{root} has no checkpoint of round {only}. It has: {kept}.")
    for number in rounds if only is None else [only]:
        path = root / str(number)
        try:
            return read(path, read_on_all_hosts(lambda path=path: _read_record(path), path))  # type: ignore[misc]
        except Altered as error:
            if only is not None:
                raise UserError(f"The checkpoint {path} is damaged ({error}).") from error
            _log.warning("The checkpoint %s is damaged (%s). Trying the one before.", path, error)
    if rounds:
        raise UserError(
            f"Every checkpoint in {root} is damaged. To start anew, choose another --out "
            "or --checkpoint.directory."
        )
    return None


def _spread(sharding: NamedSharding, shape: tuple[int, ...]) -> NamedSharding:
    """Where an array of another number of replicas can lie, without a copy on each."""
    mesh, (_, *cuts) = sharding.mesh, sharding.spec
    if shape[0] % mesh.shape["replica"] == 0:
        return NamedSharding(mesh, sharding.spec)
    cuts += [None] * (len(shape) - 1 - len(cuts))
    for axis, cut in enumerate(cuts):
        names = *names_in(cut), "replica"
        if shape[axis + 1] % math.prod(mesh.shape[name] for name in names) == 0:
            cuts[axis] = names
            break
    return NamedSharding(mesh, P(None, *cuts))


def _read_state(
    engine: Engine, path: Place, record: Record, notes: Mapping[str, Any]
) -> tuple[TrainState, Position]:
    """On the engine's mesh, and for its number of replicas."""
    stored, expected = legacy.position(record, notes), record["checksums"]
    position = Position(**legacy.traffic(stored, engine.method.every_step, engine.exchange_bytes))
    before, now = record["config"]["replicas"], engine.config.replicas
    if before == now:
        wanted = laid_out(engine.shapes, engine.shardings)
        return arrays.read(path / "state", wanted, expected), position

    _log.warning("The checkpoint has %d replicas. Going on with %d.", before, now)
    shapes = state_shapes(engine.method, engine.model.shapes, before)._replace(progress=None)
    placed = engine.shardings._replace(progress=None)
    inner, sender = jax.tree.map(lambda s, x: _spread(s, x.shape), placed[1:3], shapes[1:3])
    wanted = laid_out(shapes, placed._replace(inner=inner, sender=sender))
    resize = engine.jit(lambda s: resized(engine.method, s, now), out_shardings=engine.shardings)
    state = resize(arrays.read(path / "state", wanted, expected))
    resizes = *position.resizes, (position.sequences, before)
    return state, dataclasses.replace(position, resizes=resizes)


class Checkpoints:
    """The checkpoints of one run."""

    def __init__(
        self, engine: Engine, fingerprint: str, notes: Mapping[str, Any] | None = None
    ) -> None:
        self._notes = notes or {}
        self._engine, self._config, self._fingerprint = engine, engine.config, fingerprint
        self._root = directory(engine.config)
        self._writer: arrays.Writer | None = None
        self._background = ThreadPoolExecutor(1)
        self._tidied: Future[None] | None = None

    def restore(self) -> tuple[TrainState, Position] | None:
        """The newest whole checkpoint. Damaged ones after it are set aside."""

        def read(path: Place, record: Record) -> tuple[TrainState, Position]:
            folder.check_same_run(record, self._config, self._fingerprint, path)
            return _read_state(self._engine, path, record, self._notes)

        found = _newest_whole(self._root, read)
        at = found[1] if found else Position()
        self._make_room(
            at.round, at.round - (at.step - self._config.steps) // self._config.sync_every
        )
        return found

    def _make_room(self, newest: int, last: int) -> None:
        with hosts.together(), self._writing():
            if hosts.is_first():
                ownership.make_room(self._root, newest, last, not self._config.checkpoint.directory)

    def save(self, state: TrainState, position: Position) -> None:
        """Copies the state to the host, and writes it in the background."""
        named, number = arrays.named(state), position.round
        record = {
            **folder.identity(self._config, self._fingerprint, self._notes),
            "position": dataclasses.asdict(position),
            "checksums": arrays.checksums(named),
        }
        if self._writer is None:
            self._make_room(max([0, *(n for n in saved_rounds(self._root) if n < number)]), number)
            self._writer = arrays.writer(self._root)
        self._wait()
        with self._writing():
            if hosts.is_first():
                ownership.mark(self._root, number)
            self._writer.save(
                self._root / str(number), named, {**record, "sha256": _digest(record)}
            )
        self._tidied = self._background.submit(self._tidy, self._writer, number)

    def _tidy(self, writer: arrays.Writer, number: int) -> None:
        """Once a checkpoint is written, removes those that are too old and surely this run's."""
        writer.wait_until_finished()
        if not hosts.is_first():
            return
        ownership.unmark(self._root, number)
        for old in ownership.saved_rounds(self._root)[self._config.checkpoint.keep :]:
            try:
                record = _read_record(self._root / str(old))
                then = folder.check_same_run(record, self._config, self._fingerprint, old)
            except (ValueError, LookupError, TypeError, AttributeError, FileNotFoundError):
                continue
            step = record["position"]["step"]
            was_the_end = step == record["config"]["steps"]
            lengths = self._config, then
            if old != number and not (was_the_end or any(is_last_stable(c, step) for c in lengths)):
                ownership.remove(self._root, old)

    def _wait(self) -> None:
        tidied, self._tidied = self._tidied, None
        with self._writing():
            if tidied:
                tidied.result()

    def close(self) -> None:
        """Waits until the last checkpoint is written."""
        self._wait()
        self._background.shutdown()
        if self._writer is not None:
            with self._writing():
                self._writer.close()

    @contextlib.contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except (UserError, jax.errors.JaxRuntimeError):
            raise
        except Exception as error:  # TensorStore reports even a full disk as a ValueError.
            reason = first_line(error)
            raise OSError(f"A checkpoint could not be written to {self._root}: {reason}") from error


def _readable_record(config: Config, number: int | None = None) -> Record | None:
    """That of a run's checkpoint of round `number`, or of its newest."""
    root = directory(config)
    with contextlib.suppress(Exception):  # Reading the state meets the same, and says so.
        for round in [number] if number else ownership.saved_rounds(root):
            with contextlib.suppress(ValueError, LookupError, FileNotFoundError):
                return _read_record(root / str(round))
    return None


def newest_identity(config: Config) -> Record | None:
    """That in the checkpoints of a run whose folder is gone, as on a new machine."""
    record = _readable_record(config) if config.checkpoint.directory else None
    return record and folder.upgraded(record, directory(config))


def saved_step(config: Config, number: int | None = None) -> int:
    """0 if there is no such checkpoint."""
    return int(record["position"]["step"]) if (record := _readable_record(config, number)) else 0


def _load(out: Path, read: Callable[[Config, Place, Record], T], number: int | None) -> T:
    config, corpus = folder.read_config(out), folder.read_identity(out)["corpus"]

    def checked(path: Place, record: Record) -> T:
        folder.check_same_run(record, config, corpus, path)
        return read(config, path, record)

    if (found := _newest_whole(directory(config), checked, number)) is None:
        raise UserError(f"{out} has no checkpoint yet.")
    return found


def load_state(
    out: Path, engine: Engine, number: int | None, notes: Mapping[str, Any]
) -> tuple[TrainState, Position]:
    """Another run's whole state, of round `number` or its newest. It changes nothing."""
    return _load(out, lambda _, path, record: _read_state(engine, path, record, notes), number)


def load_anchor(
    out: Path, shardings: Any = None, number: int | None = None
) -> tuple[Config, Any, Position]:
    """A run's settings, anchor and position, of round `number` or its newest. Changes nothing."""

    def read(config: Config, path: Place, record: Record) -> tuple[Config, Any, Position]:
        shapes = config.trainable.shapes
        placed = jax.tree.broadcast(
            shardings or make_single_device_sharding(jax.devices()[0]), shapes
        )
        wanted = TrainState(laid_out(shapes, placed), None, None, None)
        anchor = arrays.read(path / "state", wanted, record["checksums"]).anchor
        return config, anchor, Position(**record["position"])

    return _load(out, read, number)
