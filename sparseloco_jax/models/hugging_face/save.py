"""Writes a model as a folder that `transformers` loads."""

import contextlib
import json
import shutil
import uuid
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, Literal

import jax
import numpy as np

from sparseloco_jax.errors import UserError, require
from sparseloco_jax.models.config import ModelConfig, Params
from sparseloco_jax.models.hugging_face import source
from sparseloco_jax.models.hugging_face.config_json import to_hf_config
from sparseloco_jax.models.hugging_face.tensors import WEIGHTS, WEIGHTS_INDEX, Tensors


def check_destination(out: Path) -> None:
    """An export never replaces anything."""
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise UserError(f"{out} already exists. Choose a new or empty folder, or delete this one.")


def save_pretrained(
    out: Path,
    config: ModelConfig,
    params: Params,
    *,
    dtype: Literal["float32", "bfloat16"] = "float32",
    other_files: Mapping[str, bytes] | None = None,
    file_bytes: int = 5 * 10**9,
) -> None:
    """Writes settings, safetensors files of about `file_bytes`, and `other_files`, all or none.

    Of `source_files` among those, the settings fill in what our own config.json does not say.
    """
    check_destination(out)
    generation = config.generation_settings
    files = dict(other_files or {})
    # Even when unset: transformers would assume the tokens of the family's first model.
    settings = dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id"))
    settings |= json.loads(files.pop(source.CONFIG, b"{}")) | to_hf_config(config)
    # Not the padding: their embedding never learns the row that config.json gives for it.
    settings |= {n: generation[n] for n in ("bos_token_id", "eos_token_id") if n in generation}
    settings["torch_dtype"] = dtype
    with new_folder(out, config, files) as folder:
        _write_json(folder / "config.json", settings)
        _write_weights(folder, _tensors(config, params, dtype), file_bytes)


@contextlib.contextmanager
def new_folder(out: Path, config: ModelConfig, files: Mapping[str, bytes]) -> Iterator[Path]:
    """A folder with these files and the settings of generation, which becomes `out` at the end."""
    out = out.resolve()
    partial = out.with_name(f".{out.name}.{uuid.uuid4().hex}.partial")
    try:
        partial.mkdir(parents=True)
        for name, content in files.items():
            (partial / name).parent.mkdir(exist_ok=True)
            (partial / name).write_bytes(content)
        if generation := config.generation_settings:
            _write_json(partial / "generation_config.json", generation)
        yield partial
        partial.rename(out)
    except (OSError, require("safetensors", "hf").SafetensorError) as error:
        raise UserError(f"Cannot write {out}: {error}") from error
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def _tensors(config: ModelConfig, params: Params, dtype: str) -> Iterator[tuple[str, np.ndarray]]:
    for path, leaf in jax.tree.leaves_with_path(params):
        tensors, array = Tensors.of(config, path), np.asarray(leaf)
        for name, place in tensors.within([slice(0, size) for size in array.shape]):
            theirs = array[place].T if tensors.transposed else array[place]
            yield name, np.ascontiguousarray(theirs, dtype)


def _write_weights(folder: Path, tensors: Iterator[tuple[str, np.ndarray]], limit: int) -> None:
    save_file = require("safetensors.numpy", "hf").save_file
    names: list[list[str]] = []
    held: dict[str, np.ndarray] = {}

    def flush() -> None:
        save_file(held, folder / str(len(names)), metadata={"format": "pt"})
        # safetensors makes its files private, and an export is for sharing.
        shutil.copymode(folder / "config.json", folder / str(len(names)))
        names.append(list(held))
        held.clear()

    total = 0
    for name, tensor in tensors:
        if held and sum(t.nbytes for t in held.values()) + tensor.nbytes > limit:
            flush()
        held[name], total = tensor, total + tensor.nbytes
    flush()

    if len(names) == 1:
        (folder / "0").rename(folder / WEIGHTS)
        return
    weight_map: dict[str, str] = {}
    for number, group in enumerate(names):
        file = f"model-{number + 1:05d}-of-{len(names):05d}.safetensors"
        (folder / str(number)).rename(folder / file)
        weight_map |= dict.fromkeys(group, file)
    _write_json(
        folder / WEIGHTS_INDEX, {"metadata": {"total_size": total}, "weight_map": weight_map}
    )


def _write_json(path: Path, content: dict[str, Any]) -> None:
    path.write_text(json.dumps(content, indent=2) + "\n")
