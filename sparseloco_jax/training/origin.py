"""Where a new run comes from: random weights, a pretrained model, or another run."""

import dataclasses
import logging
from pathlib import Path
from typing import Any

from sparseloco_jax import hosts, models, settings
from sparseloco_jax.errors import UserError
from sparseloco_jax.settings import Varies
from sparseloco_jax.training.config import Config
from sparseloco_jax.training.engine import Engine
from sparseloco_jax.training.methods import with_defaults
from sparseloco_jax.training.state import Position, TrainState
from sparseloco_jax.training.storage import checkpoints, folder, ownership, place

_log = logging.getLogger(__name__)


def _as_run(source: str) -> Path | None:
    path = Path(source).expanduser()
    return path if (path / folder.RUN).is_file() else None


def model_of(init: str) -> models.ModelConfig:
    if not (out := _as_run(init)):
        return models.pretrained_config(init)
    run = folder.read_config(out)
    return dataclasses.replace(run.model, context=run.model.context or run.data.sequence_length)


def tokenizer_of(config: Config) -> str | None:
    """Where the tokenizer that the first weights were trained with is kept, if there are any."""
    if not (source := config.branch or config.init):
        return None
    # The run's own copy first: the source may be gone by the time that it resumes.
    out = _as_run(config.out) if folder.started_run(config.out) else _as_run(source)
    return str(out / "tokenizer") if out else source


def resolved(config: Config) -> Config:
    """With nothing left unset: from the run in `out`, from `init`, and last from the defaults."""
    if stored := folder.started_run(config.out):
        config = config.inheriting(stored)
    config = dataclasses.replace(config, out=str(Path(config.out).expanduser()))
    if config.checkpoint.directory:
        absolute = str(place.directory(config))
        config = settings.updated(config, {"checkpoint": {"directory": absolute}})
    if config.branch and not stored:
        config = _branched(config, Path(config.branch).expanduser())
    elif config.init:
        resumes = stored and stored.init == config.init
        config = _shaped(config, stored.model if stored and resumes else model_of(config.init))
    if config.data.tokenizer == "bytes" and (own := tokenizer_of(config)):
        config = settings.updated(config, {"data": {"tokenizer": own}})
    return with_defaults(dataclasses.replace(config, data=config.data.resolved()))


def _shaped(config: Config, source: models.ModelConfig) -> Config:
    if config.model.factory not in (None, source.factory):
        raise UserError(f"{config.init} was not made by {config.model.factory}. Leave out one.")
    given = dict(settings.flatten(source, without=Varies.FROM_INIT))
    model = settings.updated(
        config.model, given | {"context": config.model.context or source.context}
    )
    for name, value in settings.flatten(config.model):
        if value not in (getattr(model, name), getattr(models.ModelConfig(), name)):
            _log.warning("model.%s is ignored: %s has %r.", name, config.init, getattr(model, name))
    return dataclasses.replace(config, model=model)


def _branched(config: Config, source: Path) -> Config:
    parent = folder.read_config(source)
    if found := config.differences(parent, Varies.ON_RESUME | Varies.ON_BRANCH):
        raise UserError(
            f"A branch of {source} cannot differ so: {'; '.join(found)}. To take only its "
            "weights, use --init."
        )
    if not (rounds := ownership.saved_rounds(place.directory(parent))):
        raise UserError(f"{source} has no checkpoint yet.")
    return dataclasses.replace(config, branch_round=config.branch_round or rounds[0])


def first_weights(config: Config, shardings: Any = None) -> Any:
    """Those of `init`."""
    assert config.init
    if out := _as_run(config.init):
        return checkpoints.load_anchor(out, shardings)[1]
    return models.load_pretrained(config.init, config.model, shardings)


def first_state(engine: Engine) -> tuple[TrainState, Position]:
    """Born in its shards."""
    config = engine.config
    if config.branch:
        source = Path(config.branch).expanduser()
        state, position = checkpoints.load_state(source, engine, config.branch_round)
        if position.step >= config.steps:
            raise UserError(f"{source} is at step {position.step} there. Give more --steps.")
        if hosts.is_first():
            folder.write_metrics(Path(config.out), folder.read_metrics(source), position.round)
        return state, position
    with hosts.together():
        if config.init is None:
            return engine.random_state(config.seed), Position()
        return engine.state_from(lambda placed: first_weights(config, placed)), Position()
