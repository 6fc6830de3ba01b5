"""Reads a Llama-family safetensors checkpoint, each device's shard straight from the files."""

import contextlib
from functools import partial
from pathlib import Path
from typing import Any

import jax
import numpy as np

from sparseloco_jax.errors import UserError, require
from sparseloco_jax.hub import model_file, read_json
from sparseloco_jax.models.config import ModelConfig, Params, param_shapes
from sparseloco_jax.models.hf_format import TENSORS, WEIGHTS, WEIGHTS_INDEX, from_hf_config


def pretrained_config(source: str | Path) -> ModelConfig:
    """The architecture of a model in a folder or on the Hugging Face hub. Reads no weights."""
    path = model_file(source, "config.json")
    if path is None:
        raise UserError(
            f"{source} has no config.json, so it is not a Hugging Face model. `sparseloco export` "
            "makes one from a run."
        )
    return from_hf_config(read_json(path), str(source))


def load_pretrained(source: str | Path, config: ModelConfig, shardings: Any = None) -> Params:
    """The weights as float32. `shardings` is a tree like the parameters, one sharding, or None.

    A host reads only the slices that its devices hold, and holds one leaf's at a time.
    """
    shapes = param_shapes(config)
    with contextlib.ExitStack() as stack:
        tensors = _open_tensors(source, stack)
        _check_tensors(str(source), tensors, config)

        def load(path: tuple, leaf: jax.ShapeDtypeStruct, sharding: Any = None) -> jax.Array:
            read = partial(_read_shard, str(source), tensors, path[-1].key, leaf.shape)
            if sharding is None:
                return jax.device_put(read([slice(None)] * leaf.ndim))
            return jax.make_array_from_callback(leaf.shape, sharding, read)

        if shardings is None:
            return jax.tree.map_with_path(load, shapes)
        return jax.tree.map_with_path(load, shapes, jax.tree.broadcast(shardings, shapes))


def _weight_files(source: str | Path) -> list[Path]:
    if single := model_file(source, WEIGHTS):
        return [single]
    names = read_json(model_file(source, WEIGHTS_INDEX)).get("weight_map")
    if not names or not isinstance(names, dict):
        raise UserError(
            f"{source} has no {WEIGHTS}. Pickled .bin weights can run code, so they are not read: "
            "save the model again with transformers."
        )
    files = []
    for name in sorted(set(map(str, names.values()))):
        if Path(name).name != name or (file := model_file(source, name)) is None:
            raise UserError(f"{source} lacks {name!r}, which its {WEIGHTS_INDEX} lists.")
        files.append(file)
    return files


def _open_tensors(source: str | Path, stack: contextlib.ExitStack) -> dict[str, Any]:
    """A lazy, sliceable view of each tensor."""
    safetensors = require("safetensors", "hf")
    tensors: dict[str, Any] = {}
    for path in _weight_files(source):
        try:
            file = stack.enter_context(safetensors.safe_open(path, framework="numpy"))
        except (OSError, safetensors.SafetensorError) as error:
            raise UserError(f"Cannot read {path}: {error}. Download or copy it again.") from error
        tensors |= {name: file.get_slice(name) for name in file.keys()}  # noqa: SIM118 (no dict)
    return tensors


def _check_tensors(source: str, tensors: dict[str, Any], config: ModelConfig) -> None:
    expected = {}
    for path, leaf in jax.tree.leaves_with_path(param_shapes(config)):
        ours, stacked = path[-1].key, len(path) > 1
        shape = list(leaf.shape[stacked:])
        for layer in range(config.layers if stacked else 1):
            expected[TENSORS[ours].format(layer)] = shape if ours == "embedding" else shape[::-1]
    for name, shape in expected.items():
        if name not in tensors:
            raise UserError(f"{source} lacks the tensor {name}, which the model's settings need.")
        if (found := tensors[name].get_shape()) != shape:
            raise UserError(f"{source}: {name} has shape {found}, and the settings need {shape}.")
        if (dtype := tensors[name].get_dtype()) not in ("F64", "F32", "F16", "BF16"):
            raise UserError(f"{source}: {name} is quantized ({dtype}). Use the unquantized model.")
    # Old checkpoints store the rotary frequencies, and some store a tied head a second time.
    unused = {name for name in tensors.keys() - expected if not name.endswith(".inv_freq")}
    head, embedding = TENSORS["head"], TENSORS["embedding"]
    if head in unused and np.array_equal(tensors[head][0:1], tensors[embedding][0:1]):
        unused.remove(head)
    if unused:
        raise UserError(
            f"{source} has {len(unused)} tensors with no place in a Llama of these settings, such "
            f"as {min(unused)!r}."
        )


def _read_shard(
    source: str, tensors: dict[str, Any], ours: str, shape: tuple[int, ...], index: Any
) -> np.ndarray:
    spans = tuple(slice(*span.indices(size)[:2]) for span, size in zip(index, shape, strict=True))
    shard = np.empty([span.stop - span.start for span in spans], np.float32)
    name = TENSORS[ours]
    if ours == "embedding":
        shard[...] = tensors[name][spans]
    elif "{}" not in name:
        shard[...] = tensors[name][spans[::-1]].T
    else:
        for row, layer in enumerate(range(spans[0].start, spans[0].stop)):
            shard[row] = tensors[name.format(layer)][spans[:0:-1]].T
    if not np.isfinite(shard).all():
        raise UserError(f"{source}: {name.format('*')} holds values that are not finite.")
    return shard
