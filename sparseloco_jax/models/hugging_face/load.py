"""Reads a safetensors checkpoint, each device's shard straight from the files."""

import contextlib
import dataclasses
import json
import re
from functools import partial
from pathlib import Path
from typing import Any

import jax
import numpy as np

from sparseloco_jax.errors import UserError, require
from sparseloco_jax.hub import model_file, read_json
from sparseloco_jax.models.config import ModelConfig, Params
from sparseloco_jax.models.decoder import param_shapes
from sparseloco_jax.models.hugging_face.config_json import from_hf_config
from sparseloco_jax.models.hugging_face.tensors import WEIGHTS, WEIGHTS_INDEX, Tensors

_EMBEDDING, _HEAD = "model.embed_tokens.weight", "lm_head.weight"
# What transformers takes from config.json when a model has no generation_config.json.
_GENERATION = (
    *("bos_token_id", "eos_token_id", "pad_token_id", "do_sample", "temperature", "top_k"),
    *("top_p", "repetition_penalty"),
)
# Old checkpoints store the rotary frequencies, most of Gemma 3's and Qwen3.5's a model of images,
# and Qwen3.5's a layer that drafts further tokens.
_UNREAD = re.compile(r".*\.inv_freq|(model\.)?(vision_tower|multi_modal_projector|visual|mtp)\..*")
_ROWS_AT_ONCE = 4096


def pretrained_config(source: str | Path) -> ModelConfig:
    """The architecture of a model in a folder or on the Hugging Face hub. Reads no weights."""
    # First, since a mirror's 404 says that a file is absent only once the model is known to exist.
    path = model_file(source, "config.json")
    if model_file(source, "adapter_config.json"):
        raise UserError(
            f"{source} holds a PEFT adapter, which transformers would add to the weights. Merge it "
            "with peft's `merge_and_unload()`, and save the result in a new folder."
        )
    if path is None:
        raise UserError(
            f"{source} has no config.json, so it is not a Hugging Face model. `sparseloco export` "
            "makes one from a run."
        )
    theirs = read_json(path)
    config = from_hf_config(theirs, str(source))
    generation = {name: theirs[name] for name in _GENERATION if theirs.get(name) is not None}
    if own := model_file(source, "generation_config.json"):
        # Many list no stop token, and their users then rely on that of config.json.
        stops = {name: generation[name] for name in generation.keys() & {"eos_token_id"}}
        generation = stops | {k: v for k, v in read_json(own).items() if v is not None}
    try:
        return dataclasses.replace(
            config, generation=json.dumps(generation) if generation else None
        )
    except UserError as error:
        raise UserError(f"{own or path}: {error}") from error


def load_pretrained(source: str | Path, config: ModelConfig, shardings: Any = None) -> Params:
    """The weights as float32. `shardings` is a tree like the parameters, one sharding, or None.

    A host reads only the slices that its devices hold, and holds one leaf's at a time.
    """
    shapes = param_shapes(config)
    with contextlib.ExitStack() as stack:
        stored = _open_tensors(source, stack)
        if config.tie_embeddings:
            _tie(source, stored)
        _check_tensors(source, stored, config)

        def load(path: tuple, leaf: jax.ShapeDtypeStruct, sharding: Any = None) -> jax.Array:
            read = partial(_read_shard, source, stored, Tensors.of(config, path), leaf.shape)
            if sharding is None:
                return jax.device_put(read([slice(None)] * leaf.ndim))
            return jax.make_array_from_callback(leaf.shape, sharding, read)

        if shardings is None:
            return jax.tree.map_with_path(load, shapes)
        return jax.tree.map_with_path(load, shapes, jax.tree.broadcast(shardings, shapes))


def _weight_files(source: str | Path) -> list[Path]:
    def listed(name: Any, where: str) -> Path:
        is_name = isinstance(name, str) and name.isprintable() and Path(name).name == name
        if not is_name or (file := model_file(source, name)) is None:
            raise UserError(f"{source} lacks {name!r:.80}, which its {where} lists.")
        return file

    if chosen := read_json(model_file(source, "config.json")).get("transformers_weights"):
        first: Path | None = listed(chosen, "config.json")
    else:
        first = model_file(source, WEIGHTS) or model_file(source, WEIGHTS_INDEX)
    if first is None:
        raise UserError(
            f"{source} has no {WEIGHTS}. Pickled .bin weights can run code, so they are not read: "
            "save the model again with transformers."
        )
    if first.suffix != ".json":
        return [first]
    names = read_json(first).get("weight_map")
    if not names or not isinstance(names, dict):
        raise UserError(f"{first} has no weight_map. Download or copy it again.")
    return [listed(name, first.name) for name in sorted(set(map(str, names.values())))]


def _usual_name(name: str) -> str:
    """A text model may be stored inside one that reads images, or alone without its head."""
    name = re.sub(r"^(model\.)?language_model\.", "", name)
    return name if name.startswith(("model.", "lm_head.")) else f"model.{name}"


def _open_tensors(source: str | Path, stack: contextlib.ExitStack) -> dict[str, Any]:
    """A lazy, sliceable view of each tensor."""
    safetensors = require("safetensors", "hf")
    stored: dict[str, Any] = {}
    for path in _weight_files(source):
        try:
            file = stack.enter_context(safetensors.safe_open(path, framework="numpy"))
        except (OSError, safetensors.SafetensorError) as error:
            raise UserError(f"Cannot read {path}: {error}. Download or copy it again.") from error
        for name in file.keys():  # noqa: SIM118 (no dict)
            if _UNREAD.fullmatch(name):
                continue
            tensor = file.get_slice(name)
            if (dtype := tensor.get_dtype()) not in ("F64", "F32", "F16", "BF16"):
                raise UserError(
                    f"{source}: {name!r} is quantized ({dtype}). Use the unquantized model."
                )
            if not _same(stored.setdefault(_usual_name(name), tensor), tensor):
                raise UserError(
                    f"{source} holds two different tensors named {name!r}, as when two saves are "
                    "mixed. Download or copy it again, into an empty folder."
                )
    return stored


def _same(a: Any, b: Any) -> bool:
    if a is b or (shape := a.get_shape()) != b.get_shape() or not shape:
        return a is b
    rows = (slice(i, min(i + _ROWS_AT_ONCE, shape[0])) for i in range(0, shape[0], _ROWS_AT_ONCE))
    return all(np.array_equal(np.float32(a[span]), np.float32(b[span])) for span in rows)


def _advice_on_tying(source: str | Path, value: str) -> str:
    advice = f'"tie_word_embeddings": {value} in config.json'
    if Path(source).expanduser().is_dir():
        return advice
    return f"{advice}, in a copy made by `hf download {source} --local-dir FOLDER`"


def _tie(source: str | Path, stored: dict[str, Any]) -> None:
    """Leaves the one matrix under the embedding's name, whichever names it was stored under."""
    head = stored.pop(_HEAD, None)
    if head is not None and not _same(stored.setdefault(_EMBEDDING, head), head):
        raise UserError(
            f"{source} says that its head is its embedding, but stores a different {_HEAD}. To use "
            f"both, as transformers 5 does, set {_advice_on_tying(source, 'false')}."
        )


def _check_tensors(source: str | Path, stored: dict[str, Any], config: ModelConfig) -> None:
    if not config.tie_embeddings and (_HEAD in stored) != (_EMBEDDING in stored):
        raise UserError(
            f"{source} stores only one of {_EMBEDDING} and {_HEAD}. If it serves as both, set "
            f"{_advice_on_tying(source, 'true')}."
        )
    if any(name.endswith(".experts.gate_up_proj") for name in stored):
        raise UserError(
            f"{source} stores a layer's experts as one tensor. Load it in transformers, and call "
            "`save_pretrained` with its default, save_original_format=True."
        )
    unused = set(stored)
    for path, leaf in jax.tree.leaves_with_path(param_shapes(config)):
        tensors = Tensors.of(config, path)
        shape = list(tensors.theirs(leaf.shape))
        for name, _ in tensors.within([slice(0, min(n, len(stored) + 1)) for n in leaf.shape]):
            if name not in stored:
                raise UserError(f"{source} lacks the tensor {name}, which its settings need.")
            if (found := stored[name].get_shape()) != shape:
                raise UserError(
                    f"{source}: {name} has shape {found}, and its settings need {shape}."
                )
            unused.remove(name)
    if unused:
        raise UserError(
            f"{source} has {len(unused)} tensors with no place in a {config.family} of its "
            f"settings, such as {min(unused)!r}. To drop them, load it with transformers' "
            "AutoModelForCausalLM and save it again."
        )


def _read_shard(
    source: str | Path, stored: dict[str, Any], tensors: Tensors, shape: tuple[int, ...], index: Any
) -> np.ndarray:
    spans = [slice(*span.indices(size)[:2]) for span, size in zip(index, shape, strict=True)]
    shard = np.empty([span.stop - span.start for span in spans], np.float32)
    for name, place in tensors.within(spans):
        part = stored[name][tensors.theirs(spans)]
        shard[place] = part.T if tensors.transposed else part
        if not np.isfinite(shard[place]).all():
            raise UserError(f"{source}: {name} holds values that are not finite.")
    return shard
