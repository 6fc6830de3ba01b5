"""The model that a command names: a run, a swarm, or a Hugging Face folder or name."""

import dataclasses
import json
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any

import jax

from sparseloco_jax import models, named_code
from sparseloco_jax.data import Tokenizer, load_tokenizer, tokenizer_of
from sparseloco_jax.data.chat.template import turn_ends
from sparseloco_jax.errors import UserError
from sparseloco_jax.hub import model_file
from sparseloco_jax.models.config import Params, stop_tokens
from sparseloco_jax.training.config import Config
from sparseloco_jax.training.storage import folder
from sparseloco_jax.training.storage.checkpoints import load_anchor
from sparseloco_jax.training.weights import whole_model


@dataclasses.dataclass(frozen=True)
class Saved:
    """Weights, with what is needed to use them."""

    model: models.ModelConfig
    params: Params
    tokenizer: Tokenizer
    run: Config | None = None
    """None for a Hugging Face model."""
    round: int | None = None
    corpus: str | None = None
    """The fingerprint of the data that a run trained on."""
    kept: str | Path | None = None
    """Where the `source_files` of the model that it began as are."""

    def on_mesh(self) -> AbstractContextManager[Any]:
        """A model must be traced under the mesh of its weights, if they lie on one."""
        sharding = jax.tree.leaves(self.params)[0].sharding
        return jax.set_mesh(sharding.mesh) if sharding.num_devices > 1 else nullcontext()


def load_saved(
    source: str,
    tokenizer: str | None = None,
    factory: str | None = None,
    round: int | None = None,
    scratch: Path | None = None,
    adapter: bool = False,
) -> Saved:
    """Reads `source` as it was after `round` rounds, or its newest, and changes nothing in it.

    `tokenizer` is for a model that holds none, and `factory` is the user's --model.factory. Given
    the folder `scratch`, a swarm's weights are NumPy arrays, which lie on its disk. With `adapter`,
    the weights are only those of an adapter.
    """
    named_code.allow(factory)
    if round is not None and round < 0:
        raise UserError(f"--round must be at least 0, not {round}.")
    path = Path(source).expanduser()
    if folder.is_swarm(source):
        from sparseloco_jax.swarm.trainer import runs  # Only a swarm needs the `swarm` extra.

        run, params, number, stored, corpus = runs.load_anchor(source, round, scratch, adapter)
        own = _swarm_tokenizer(run, stored, tokenizer)
        params = params if scratch else jax.device_put(params)
        saved = Saved(_as_trained(run), params, own, run, number, corpus, stored)
    elif (path / folder.RUN).exists():
        run, params, position = load_anchor(path, number=round)
        params = params if adapter else whole_model(run, params)
        own = _own_tokenizer(path / "tokenizer", tokenizer)
        corpus = folder.read_identity(path)["corpus"]
        saved = Saved(
            _as_trained(run), params, own, run, position.round, corpus, path / "tokenizer"
        )
    elif round is not None:
        raise UserError(f"{source} is neither a run nor a swarm, so it has no --round.")
    elif adapter:
        raise UserError(f"{source} is neither a run nor a swarm, so it has no --adapter.")
    else:
        model = models.pretrained_config(source)
        own = _own_tokenizer(source, tokenizer, trained=False)
        saved = Saved(model, models.load_pretrained(source, model), own, kept=source)
    if adapter and saved.run and not saved.run.lora.rank:
        raise UserError(f"{source} was not trained with --lora.rank. Leave out --adapter.")
    if factory not in (None, saved.model.factory):
        raise UserError(f"{source} was not made by the factory {factory}. Leave that flag out.")
    if own.base_size > (rows := models.build(saved.model).vocab_size):
        raise UserError(
            f"The tokenizer {own.name!r} has {own.vocab_size} tokens, and the model only "
            f"{rows}. Name the model's own with --tokenizer."
        )
    return saved


def local_run(place: str) -> tuple[Config, str | None] | None:
    """The settings and the data's fingerprint of the run or swarm in a directory, if it has one."""
    if "://" in place:  # A bucket of data.
        return None
    if folder.is_swarm(place):
        from sparseloco_jax.swarm.opening import open_store
        from sparseloco_jax.swarm.trainer import runs

        store = open_store(place)
        return runs.config_of(store), store.log.terms.config.get("corpus")
    if ((path := Path(place).expanduser()) / folder.RUN).is_file():
        return folder.read_config(path), folder.read_identity(path)["corpus"]
    return None


def load_decoder(
    source: str, tokenizer: str | None, command: str, chat: bool = False, **options: Any
) -> Saved:
    """`load_saved`, for a command that needs more of a model than a factory gives.

    With `chat`, even a model that was not trained here stops at the end of its template's turn.
    """
    try:
        if (saved := load_saved(source, tokenizer, **options)).model.factory is None:
            return dataclasses.replace(saved, model=_with_generation(saved, chat))
    except named_code.NotGiven as error:
        if error.setting != "model.factory":
            raise
    raise UserError(
        f"The model of {source} comes from --model.factory, which gives its loss but neither its "
        f"logits nor names that transformers knows, so `{command}` cannot use it. `eval` can."
    )


def _with_generation(saved: Saved, chat: bool) -> models.ModelConfig:
    """The settings of the model that it began as, or else those that came with its tokenizer."""
    tokenizer = saved.tokenizer
    theirs = saved.model.generation_settings or json.loads(
        tokenizer.files().get("generation_config.json", "{}")
    )
    stops = stop_tokens(theirs) or list(tokenizer.stop_tokens)
    # A run has learnt to end each document with this token, whatever ended them before.
    if saved.run and tokenizer.end_token is not None:
        stops.append(tokenizer.end_token)
    # A base model's settings know nothing of turns, and even plain text may have been a chat.
    if saved.run or chat:
        stops += [token for token in turn_ends(tokenizer) if token < saved.model.vocab_size]
    stops = list(dict.fromkeys(stops))
    starts = tokenizer.start_tokens
    values: dict[str, Any] = {"bos_token_id": starts[0]} if starts else {}
    values |= theirs | ({"eos_token_id": stops if stops[1:] else stops[0]} if stops else {})
    # With this mark, transformers would let config.json override what is written here.
    values.pop("_from_model_config", None)
    return dataclasses.replace(saved.model, generation=json.dumps(values))


def _own_tokenizer(source: str | Path, given: str | None, trained: bool = True) -> Tokenizer:
    """`given` may lend a chat template, but not in place of one that a run was `trained` with."""
    chosen = load_tokenizer(given or source)
    if given and model_file(source, "tokenizer.json"):
        if not chosen.agrees_with(own := load_tokenizer(source)):
            raise UserError(f"The tokenizer {given!r} is not the model's. Leave out --tokenizer.")
        if trained and own.templates and chosen.templates != own.templates:
            raise UserError(
                f"The tokenizer {given!r} lacks the chat template that the model was trained with. "
                "Leave out --tokenizer."
            )
    return chosen


def _as_trained(run: Config) -> models.ModelConfig:
    if run.model.factory:  # It may size its weights by any of the settings.
        return run.model
    context = max(run.model.context or 0, run.data.sequence_length)
    return dataclasses.replace(run.model, context=context, attention="auto")


def _swarm_tokenizer(run: Config, stored: str | None, given: str | None) -> Tokenizer:
    if stored:
        return _own_tokenizer(stored, given)
    # An older swarm stores its tokenizer's name only, and prepared data need not give that.
    if given or run.model.vocab_size == 256:
        return load_tokenizer(given or run.data.tokenizer)
    try:
        found = tokenizer_of(run.data)
    except UserError as error:
        raise UserError(f"{error} Give this swarm's tokenizer with --tokenizer.") from error
    if found.name == "bytes":
        raise UserError("This swarm does not name its tokenizer. Give it with --tokenizer.")
    return found
