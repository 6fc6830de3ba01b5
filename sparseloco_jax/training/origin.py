"""Where a new run comes from: random weights, a pretrained model, or another run."""

import dataclasses
import logging
from pathlib import Path

from sparseloco_jax import hosts, models, settings
from sparseloco_jax.data import Corpus
from sparseloco_jax.errors import UserError
from sparseloco_jax.models.hugging_face.source import reads_images
from sparseloco_jax.settings import Varies
from sparseloco_jax.training import weights
from sparseloco_jax.training.config import Config
from sparseloco_jax.training.engine import Engine
from sparseloco_jax.training.lineage import Known
from sparseloco_jax.training.methods import unused, with_defaults
from sparseloco_jax.training.schedule import continuing
from sparseloco_jax.training.state import Position, TrainState
from sparseloco_jax.training.storage import checkpoints, folder, ownership, place

_BESIDE_THE_WEIGHTS = ("context", "generation")
_log = logging.getLogger(__name__)


def _model_of(init: str) -> models.ModelConfig:
    if not (out := weights.as_run(init)):
        return models.pretrained_config(init)
    run = folder.read_config(out)
    if run.model.factory:  # It may size its weights by any of the settings.
        return run.model
    return dataclasses.replace(run.model, context=run.model.context or run.data.sequence_length)


def tokenizer_of(config: Config) -> str | None:
    """Where the tokenizer that the first weights were trained with is kept, if there are any."""
    source = config.branch or config.init
    return str(out / "tokenizer") if source and (out := weights.as_run(source)) else source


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
        config = _with_base(config) if config.lora.rank else config
        context, length = config.model.context, config.data.sequence_length
        if config.sources.get("data.sequence_length") == "tuning" and context and context < length:
            config = settings.updated(config, {"data": {"sequence_length": context}})
            _log.warning("Sequences have %d tokens: the context of %s.", context, config.init)
    if (own := tokenizer_of(config)) and not _names_tokenizer(config):
        config = settings.updated(config, {"data": {"tokenizer": own}})
    return config


def _with_base(config: Config) -> Config:
    """What an exported adapter says of its model. A local path is not for sharing."""
    init = str(config.init)
    base = None if Path(init).expanduser().exists() else init
    lora = {"base": base, "base_reads_images": reads_images(init)}
    return settings.updated(config, {"lora": lora})


def _resumed(config: Config, stored: Config) -> Config:
    """It needs nothing from where it began, which may be gone."""
    if config.outer.learning_rate and config.outer.stride is None:  # As it would in a new run.
        config = settings.updated(config, {"outer": {"stride": 0.0}})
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
        anchor = engine.model.trained_of(weights.first_weights(config, engine.mesh), config.seed)
        return engine.state_from(anchor), Position()
