"""Asynchronous Orbax checkpoints that are verified when they are read.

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
import re
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import orbax.checkpoint as ocp
from etils import epath
from jax import lax
from jax.sharding import NamedSharding, Sharding, make_single_device_sharding
from jax.sharding import PartitionSpec as P

from sparseloco_jax import hosts, models
from sparseloco_jax.errors import RunFailed, UserError
from sparseloco_jax.training.config import Config
from sparseloco_jax.training.engine import Engine
from sparseloco_jax.training.state import Position, TrainState, laid_out, resized, state_shapes
from sparseloco_jax.training.storage import folder
from sparseloco_jax.training.storage.place import directory, saved_rounds

T = TypeVar("T")
_log = logging.getLogger(__name__)
_PASSING = re.compile(
    "PERMISSION_DENIED|UNAUTHENTICATED|UNAVAILABLE|DEADLINE_EXCEEDED|RESOURCE_EXH"
)


def _named(tree: Any) -> dict[str, Any]:
    leaves = jax.tree.leaves_with_path(tree)
    return {jax.tree_util.keystr(path, simple=True, separator="-"): leaf for path, leaf in leaves}


@jax.jit
def _checksums(arrays: dict[str, jax.Array]) -> dict[str, jax.Array]:
    """A sum of each array's words, weighted by position. It does not depend on the sharding."""

    def checksum(x: jax.Array) -> jax.Array:
        x = jax.device_put(x, jax.memory.Space.Device)
        words = lax.bitcast_convert_type(x, jnp.uint32)
        for axis in range(x.ndim):
            words *= 2 * lax.broadcasted_iota(jnp.uint32, x.shape, axis) + 1
        return jnp.sum(words, dtype=jnp.uint32)

    return jax.tree.map(checksum, arrays)


def _digest(record: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps(record, sort_keys=True).encode()).hexdigest()


def _read_record(path: epath.Path) -> dict[str, Any]:
    record = json.loads((path / "record" / "metadata").read_bytes())
    if record.pop("sha256") != _digest(record):
        raise ValueError("its record does not match its checksum")
    return record


def _read_arrays(path: epath.Path, record: dict[str, Any], shapes: Any, shardings: Any) -> Any:
    wanted = laid_out(shapes, shardings)
    names = _named(wanted)
    # With no barrier between the hosts, one that fails leaves none of the others waiting.
    alone = ocp.options.MultiprocessingOptions(
        host := jax.process_index(), {host}, uuid.uuid4().hex
    )
    handler = ocp.PyTreeCheckpointHandler(multiprocessing_options=alone)
    how = ocp.checkpoint_utils.construct_restore_args(names)
    args = ocp.args.PyTreeRestore(names, restore_args=how, partial_restore=True)
    arrays = _on_all_hosts(lambda: handler.restore(path / "state", args=args))
    for name, checksum in jax.device_get(_checksums(arrays)).items():
        if int(checksum) != record["checksums"][name]:
            raise ValueError(f"{name} does not match its checksum")
    return jax.tree.unflatten(jax.tree.structure(wanted), [arrays[name] for name in names])


def _may_pass(error: BaseException | None) -> bool:
    """Whether the reading failed, as on a network or a permission, rather than the data."""
    if error is None or isinstance(error, FileNotFoundError | NotADirectoryError):
        return False
    passing = isinstance(error, OSError) or bool(_PASSING.search(str(error)))
    return passing or _may_pass(error.__cause__)


def _on_all_hosts(read: Callable[[], T]) -> T:
    """Reads on every host. All raise alike: `ValueError` for damage, and else `RunFailed`."""
    try:
        result, failure = read(), None
    except Exception as error:  # Orbax and TensorStore raise all kinds, plain Exception too.
        failure = _may_pass(error), f"{type(error).__name__}: {error}".partition("\n")[0][:300]
    for may_pass, reason in sorted(filter(None, hosts.from_all(failure)), reverse=True):
        if may_pass:
            raise RunFailed(f"A checkpoint could not be read ({reason}). It is left as it is.")
        raise ValueError(reason)
    return result


def _newest_whole(
    root: epath.Path, read: Callable[[epath.Path, dict[str, Any]], T]
) -> tuple[T | None, list[epath.Path]]:
    """What `read` makes of the newest checkpoint that is whole, and the damaged ones after it."""
    damaged: list[epath.Path] = []
    for number in hosts.from_all(saved_rounds(root))[0]:
        path = root / str(number)
        try:
            return read(path, _on_all_hosts(lambda path=path: _read_record(path))), damaged  # type: ignore[misc]
        except UserError:
            raise
        except ValueError as error:
            _log.warning("The checkpoint %s is damaged (%s). Trying the one before.", path, error)
            damaged.append(path)
    if damaged:
        raise UserError(
            f"Every checkpoint in {root} is damaged. To start anew, choose another --out "
            "or --checkpoint.directory."
        )
    return None, []


def _spread(sharding: NamedSharding, shape: tuple[int, ...]) -> NamedSharding:
    """Where an array of another number of replicas can lie, without a copy on each."""
    mesh, (_, *cuts) = sharding.mesh, sharding.spec
    if shape[0] % mesh.shape["replica"] == 0:
        return NamedSharding(mesh, sharding.spec)
    cuts += [None] * (len(shape) - 1 - len(cuts))
    for axis, cut in enumerate(cuts):
        names = ("replica",) if cut is None else (cut, "replica")
        if shape[axis + 1] % math.prod(mesh.shape[name] for name in names) == 0:
            cuts[axis] = names
            break
    return NamedSharding(mesh, P(None, *cuts))


class Checkpoints:
    """The checkpoints of one run."""

    def __init__(self, engine: Engine, fingerprint: str) -> None:
        self._engine, self._fingerprint = engine, fingerprint
        self._root = directory(engine.config)
        self._manager: ocp.CheckpointManager | None = None

    def restore(self) -> tuple[TrainState, Position] | None:
        """The newest whole checkpoint, on this run's mesh and number of replicas."""
        found, damaged = _newest_whole(self._root, self._read)
        for path in damaged if hosts.is_first() else ():  # Their rounds will be saved again.
            (self._root / "damaged").mkdir(exist_ok=True)
            path.rename(self._root / "damaged" / f"{path.name}-{uuid.uuid4().hex[:8]}")
        hosts.from_all(None)
        return found

    def _read(self, path: epath.Path, record: dict[str, Any]) -> tuple[TrainState, Position]:
        engine, position = self._engine, Position(**record["position"])
        folder.check_same_run(record, engine.config, self._fingerprint, path)
        saved = folder.stored_config(record, path)
        before, now = saved.replicas, engine.config.replicas
        if before == now:
            return _read_arrays(path, record, engine.shapes, engine.shardings), position

        _log.warning("The checkpoint has %d replicas. Going on with %d.", before, now)
        shapes = state_shapes(engine.method, engine.model.shapes, before)._replace(progress=None)
        placed = engine.shardings._replace(progress=None)
        inner, sender = jax.tree.map(lambda s, x: _spread(s, x.shape), placed[1:3], shapes[1:3])
        state = _read_arrays(path, record, shapes, placed._replace(inner=inner, sender=sender))
        resize = engine.jit(
            lambda s: resized(engine.method, s, now), out_shardings=engine.shardings
        )
        state = resize(state)
        sequences = -(-position.sequences * before // now)
        return state, dataclasses.replace(position, sequences=sequences)

    def save(self, state: TrainState, position: Position) -> None:
        """Copies the state to the host, and writes it in the background."""
        config, arrays = self._engine.config, _named(state)
        if self._manager is None:
            options = ocp.CheckpointManagerOptions(
                max_to_keep=config.checkpoint.keep, cleanup_tmp_directories=True
            )
            self._manager = ocp.CheckpointManager(self._root, options=options)
        record = {
            **folder.identity(config, self._fingerprint),
            "position": dataclasses.asdict(position),
            "checksums": jax.tree.map(int, jax.device_get(_checksums(arrays))),
        }
        items = ocp.args.Composite(
            state=ocp.args.PyTreeSave(arrays),
            record=ocp.args.JsonSave({**record, "sha256": _digest(record)}),
        )
        with self._writing():
            self._manager.save(position.round, args=items, force=True)

    def close(self) -> None:
        """Waits until the last checkpoint is written."""
        if self._manager is not None:
            with self._writing():
                self._manager.wait_until_finished()
                self._manager.close()

    @contextlib.contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except ValueError as error:  # How TensorStore reports a full disk or a refused upload.
            reason = str(error).partition("\n")[0][:300]
            raise OSError(f"A checkpoint could not be written to {self._root}: {reason}") from error


def load_anchor(out: Path, sharding: Sharding | None = None) -> tuple[Config, Any, Position]:
    """A run's settings, its newest anchor, and its position. It changes nothing."""
    config = folder.read_config(out)
    shapes = TrainState(models.build(config.model).shapes, None, None, None)
    sharding = sharding or make_single_device_sharding(jax.devices()[0])
    shardings = jax.tree.map(lambda _: sharding, shapes)

    def read(path: epath.Path, record: dict[str, Any]) -> tuple[Config, Any, Position]:
        folder.check_same_run(record, config, folder.read_identity(out)["corpus"], path)
        anchor = _read_arrays(path, record, shapes, shardings).anchor
        return config, anchor, Position(**record["position"])

    found, _ = _newest_whole(directory(config), read)
    if found is None:
        raise UserError(f"{out} has no checkpoint yet.")
    return found
