"""Loads weights: those that a run begins with, those that it has frozen, and its whole model."""

import dataclasses
import shutil
from pathlib import Path
from typing import Any

import jax
from jax.sharding import Mesh

from sparseloco_jax import hosts, models
from sparseloco_jax.errors import UserError
from sparseloco_jax.models.sharding import FSDP, Ways, resting
from sparseloco_jax.models.trainable import on_mesh
from sparseloco_jax.training.config import Config
from sparseloco_jax.training.engine import Engine
from sparseloco_jax.training.state import laid_out
from sparseloco_jax.training.storage import checkpoints, folder, frozen, place


def as_run(source: str) -> Path | None:
    """The folder of the run that `source` names, if it names one."""
    path = Path(source).expanduser()
    if folder.is_swarm(source):
        raise UserError(f"{source} is a swarm or a bucket. Write its model out with export first.")
    return path if (path / folder.RUN).is_file() else None


def _read_frozen(config: Config, get: frozen.Get, mesh: Mesh | None = None) -> Any:
    """A stored run's frozen weights, on a mesh or on this host's first device."""
    model, mesh = config.trainable, mesh or Mesh(jax.local_devices()[:1], (FSDP,))
    placed = on_mesh(mesh, model.frozen_specs(Ways.of(mesh)))
    return frozen.read(config.frozen_hash, laid_out(model.frozen_shapes, placed), get)


def whole_model(
    config: Config, anchor: Any, get: frozen.Get | None = None, mesh: Mesh | None = None
) -> Any:
    """A stored run's anchor, merged with its frozen weights: by default those in its folder."""
    if (model := config.trainable).frozen_shapes is None:
        return anchor
    rest = _read_frozen(config, get or frozen.FrozenFiles(config).get, mesh)
    placed = mesh and on_mesh(mesh, resting(model.whole.specs, Ways.of(mesh)))
    in_place = () if model.rejoined else 1
    return jax.jit(model.merged, donate_argnums=in_place, out_shardings=placed)(anchor, rest)


def first_weights(config: Config, mesh: Mesh) -> Any:
    """The whole model before the first step, born in its shards."""
    model = config.trainable.whole
    placed = on_mesh(mesh, resting(model.specs, Ways.of(mesh)))
    if config.init is None:
        if config.lora.rank:
            raise UserError("lora.rank needs --init, the trained model that the adapter is for.")
        return jax.jit(model.init, out_shardings=placed)(jax.random.key(config.seed))
    if not (out := as_run(config.init)):
        return models.load_pretrained(config.init, config.model, placed)
    parent = folder.read_config(out)
    trained = on_mesh(mesh, parent.trainable.specs(Ways.of(mesh)))
    return whole_model(*checkpoints.load_anchor(out, trained)[:2], mesh=mesh)


def with_frozen(engine: Engine, source: frozen.Get | None = None) -> Engine:
    """An engine that holds the run's frozen weights, and whose settings name them.

    A new run stores them. A branch copies its parent's, and a swarm's peer those of `source`.
    """
    config, mesh, model = engine.config, engine.mesh, engine.model
    if model.frozen_shapes is None:
        return engine
    begun = place.saved_rounds(place.directory(config))
    if config.branch and not begun:
        source = frozen.FrozenFiles(folder.read_config(Path(config.branch).expanduser())).get
    if begun and (stored := checkpoints.newest_identity(config)):
        folder.check_same_run(stored, config, stored["corpus"], place.directory(config))
    if source or begun:
        weights = _read_frozen(config, frozen.FrozenFiles(config, source).get, mesh)
    else:
        with hosts.together():
            weights = model.frozen_of(first_weights(config, mesh))
            if hosts.is_first() and not config.checkpoint.directory:  # An earlier attempt's.
                shutil.rmtree(str(place.directory(config) / folder.FROZEN), ignore_errors=True)
        weights = jax.device_put(weights, on_mesh(mesh, model.frozen_specs(Ways.of(mesh))))
        hash = frozen.write(weights, frozen.FrozenFiles(config).put)
        config = dataclasses.replace(config, frozen_hash=hash)
    return type(engine)(config, mesh, frozen=weights)
