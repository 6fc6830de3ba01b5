"""Where a new run comes from: random weights, a pretrained model, or another run."""

import dataclasses
import logging
import shutil
from pathlib import Path
from typing import Any

import jax
from jax.sharding import Mesh

from sparseloco_jax import hosts, models, settings
from sparseloco_jax.data import Corpus
from sparseloco_jax.errors import UserError
from sparseloco_jax.models.hugging_face.source import reads_images
from sparseloco_jax.models.sharding import AXIS
from sparseloco_jax.models.trainable import on_mesh
from sparseloco_jax.settings import Varies
from sparseloco_jax.training.config import Config
from sparseloco_jax.training.engine import Engine
from sparseloco_jax.training.lineage import Known
from sparseloco_jax.training.methods import unused, with_defaults
from sparseloco_jax.training.schedule import continuing
from sparseloco_jax.training.state import Position, TrainState, laid_out
from sparseloco_jax.training.storage import checkpoints, folder, frozen, ownership, place

_BESIDE_THE_WEIGHTS = ("context", "generation")
_log = logging.getLogger(__name__)


def _as_run(source: str) -> Path | None:
    path = Path(source).expanduser()
    if folder.is_swarm(source):
        raise UserError(f"{source} is a swarm or a bucket. Write its model out with export first.")
    return path if (path / folder.RUN).is_file() else None


def _model_of(init: str) -> models.ModelConfig:
    if not (out := _as_run(init)):
        return models.pretrained_config(init)
    run = folder.read_config(out)
    if run.model.factory:  # It may size its weights by any of the settings.
        return run.model
    return dataclasses.replace(run.model, context=run.model.context or run.data.sequence_length)


def tokenizer_of(config: Config) -> str | None:
    """Where the tokenizer that the first weights were trained with is kept, if there are any."""
    source = config.branch or config.init
    return str(out / "tokenizer") if source and (out := _as_run(source)) else source


def stored_run(config: Config) -> tuple[Config, Known] | tuple[None, None]:
    """The run that `config` resumes, as the first host finds it: only that one has the folder."""
    with hosts.together():
        found = None
        if hosts.is_first() and folder.started_run(config.out):
            found = folder.read_identity(Path(config.out).expanduser())
            found["config"]["out"] = str(Path(config.out).expanduser())
        elif hosts.is_first():
            found = checkpoints.newest_identity(config)
    if not (found := hosts.from_first(found)):
        return None, None
    return Config.from_stored(found["config"]), Known(found["corpus"], found["notes"])


def resolved(config: Config, stored: Config | None = None) -> Config:
    """With nothing left unset: from the stored run, from `init`, and last from the defaults."""
    for name in unused(config):
        config.overrule(name, f"this {config.method} run has no use for it", stored)
    config = dataclasses.replace(config, out=str(Path(config.out).expanduser()))
    if config.checkpoint.directory:
        absolute = str(place.directory(config))
        config = settings.updated(config, {"checkpoint": {"directory": absolute}})
    config = _resumed(config, stored) if stored else _new(config)
    config = with_defaults(config)
    if stored:
        return continuing(config, stored, checkpoints.saved_step(config))
    if config.branch:
        parent = folder.read_config(Path(config.branch).expanduser())
        return continuing(config, parent, checkpoints.saved_step(parent, config.branch_round))
    return config


def _names_tokenizer(config: Config) -> bool:
    """A branch's settings begin as its parent's, so there only a flag does."""
    chosen = config.data.tokenizer != "bytes" and not config.branch
    return chosen or "data.tokenizer" in config.sources


def _new(config: Config) -> Config:
    if config.branch:
        config = _branched(config, Path(config.branch).expanduser())
    elif config.init:
        config = _shaped(config, _model_of(config.init))
        config = _with_base(config, config.init) if config.lora.rank else config
        context, length = config.model.context, config.data.sequence_length
        if config.sources.get("data.sequence_length") == "tuning" and context and context < length:
            config = settings.updated(config, {"data": {"sequence_length": context}})
            _log.warning("Sequences have %d tokens: the context of %s.", context, config.init)
    if (own := tokenizer_of(config)) and not _names_tokenizer(config):
        config = settings.updated(config, {"data": {"tokenizer": own}})
    return config


def _with_base(config: Config, init: str) -> Config:
    """What an exported adapter says of its model. A local path is not for sharing."""
    base = None if Path(init).expanduser().exists() else init
    lora = {"base": base, "base_reads_images": reads_images(init)}
    return settings.updated(config, {"lora": lora})


def _resumed(config: Config, stored: Config) -> Config:
    """It needs nothing from where it began, which may be gone."""
    config = config.inheriting(stored)
    if config.init and config.init == stored.init:
        kept = (x for x in settings.flatten(stored) if config.sources.get(x[0]) == "tuning")
        config = settings.updated(_shaped(config, stored.model), settings.nested(kept))
    repeated = config.data.tokenizer == stored.data.tokenizer
    if (config.init or config.branch) and (repeated or not _names_tokenizer(config)):
        own = Path(config.out, "tokenizer")
        tokenizer = str(own) if own.is_dir() else tokenizer_of(config)
        config = settings.updated(config, {"data": {"tokenizer": tokenizer}})
    return config


def _shaped(config: Config, source: models.ModelConfig) -> Config:
    if config.model.factory not in (None, source.factory):
        raise UserError(f"{config.init} was not made by {config.model.factory}. Leave out one.")
    given = dict(settings.flatten(source, without=Varies.FROM_INIT))
    given |= {name: getattr(config.model, name) or given[name] for name in _BESIDE_THE_WEIGHTS}
    model = settings.updated(config.model, given)
    for name, value in settings.flatten(config.model):
        meant = f"model.{name}" in config.sources or value != getattr(models.ModelConfig(), name)
        if meant and value != getattr(model, name):
            config.overrule(f"model.{name}", f"{config.init} has {getattr(model, name)!r}")
    return dataclasses.replace(config, model=model)


def _branched(config: Config, source: Path) -> Config:
    parent = folder.read_config(source)
    if found := config.differences(parent, Varies.ON_RESUME | Varies.ON_BRANCH):
        raise UserError(
            f"A branch of {source} cannot differ so: {'; '.join(found)}. To take only its "
            "weights, use --init."
        )
    if config.data.path == parent.data.path and config.data.weights != parent.data.weights:
        raise UserError(
            "Other data.weights would deal the data out anew from step 0, and so repeat some. "
            f"Give --data.reweight STEP:{','.join(map(str, config.data.weights))} instead."
        )
    if not (rounds := ownership.saved_rounds(place.directory(parent))):
        raise UserError(f"{source} has no checkpoint yet.")
    round = config.branch_round or rounds[0]
    if config.data.path == parent.data.path:
        _check_mixture(config, parent, checkpoints.saved_step(parent, round))
    return dataclasses.replace(config, branch_round=round)


def _check_mixture(config: Config, parent: Config, step: int) -> None:
    """A branch goes on at its parent's place in the data, so all before that must stay."""
    ours, theirs = ([x for x in c.data.schedule() if x[0] < step] for c in (config, parent))
    if config.data.weights and ours != theirs:
        raise UserError(f"This branch starts at step {step}. Change data.reweight from there on.")
    if config.data.sequence_length != parent.data.sequence_length:
        _log.warning("Another data.sequence_length deals the data out anew, so some may repeat.")


def read_frozen(config: Config, get: frozen.Get, mesh: Mesh | None = None) -> Any:
    """A stored run's frozen weights, on a mesh or on this host's first device."""
    model, mesh = config.trainable, mesh or Mesh(jax.local_devices()[:1], (AXIS,))
    placed = on_mesh(mesh, model.frozen_specs(mesh.shape[AXIS]))
    return frozen.read(config.frozen_hash, laid_out(model.frozen_shapes, placed), get)


def whole_model(
    config: Config, anchor: Any, get: frozen.Get | None = None, mesh: Mesh | None = None
) -> Any:
    """A stored run's anchor, merged with its frozen weights: by default those in its folder."""
    if (model := config.trainable).frozen_shapes is None:
        return anchor
    rest = read_frozen(config, get or frozen.FrozenFiles(config).get, mesh)
    placed = mesh and on_mesh(mesh, model.whole.specs(mesh.shape[AXIS]))
    in_place = () if model.rejoined else 1
    return jax.jit(model.merged, donate_argnums=in_place, out_shardings=placed)(anchor, rest)


def first_weights(config: Config, mesh: Mesh) -> Any:
    """The whole model before the first step, born in its shards."""
    model = config.trainable.whole
    placed = on_mesh(mesh, model.specs(mesh.shape[AXIS]))
    if config.init is None:
        if config.lora.rank:
            raise UserError("lora.rank needs --init, the trained model that the adapter is for.")
        return jax.jit(model.init, out_shardings=placed)(jax.random.key(config.seed))
    if not (out := _as_run(config.init)):
        return models.load_pretrained(config.init, config.model, placed)
    parent = folder.read_config(out)
    trained = on_mesh(mesh, parent.trainable.specs(mesh.shape[AXIS]))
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
        weights = read_frozen(config, frozen.FrozenFiles(config, source).get, mesh)
    else:
        with hosts.together():
            weights = model.frozen_of(first_weights(config, mesh))
            if hosts.is_first() and not config.checkpoint.directory:  # An earlier attempt's.
                shutil.rmtree(str(place.directory(config) / folder.FROZEN), ignore_errors=True)
        weights = jax.device_put(weights, on_mesh(mesh, model.frozen_specs(mesh.shape[AXIS])))
        hash = frozen.write(weights, frozen.FrozenFiles(config).put)
        engine = type(engine)(dataclasses.replace(config, frozen_hash=hash), mesh)
    engine.frozen = weights
    return engine


def first_state(engine: Engine, corpus: Corpus) -> tuple[TrainState, Position]:
    """Born in its shards."""
    config = engine.config
    if config.branch:
        source = Path(config.branch).expanduser()
        state, position = checkpoints.load_state(source, engine, config.branch_round, corpus.notes)
        if position.step >= config.steps:
            raise UserError(f"{source} is at step {position.step} there. Give more --steps.")
        same_length = folder.read_config(source).data.sequence_length == config.data.sequence_length
        if not same_length or folder.read_identity(source)["corpus"] != corpus.fingerprint:
            # Other rows are read from their beginning, or some would repeat before all are read.
            position = dataclasses.replace(position, sequences=0, resizes=(), changes=())
        if hosts.is_first():
            folder.write_metrics(Path(config.out), folder.read_metrics(source), position.round)
        return state, position
    with hosts.together():
        if config.init is None or config.lora.rank:
            return engine.random_state(config.seed), Position()
        anchor = engine.model.trained_of(first_weights(config, engine.mesh), config.seed)
        return engine.state_from(anchor), Position()
