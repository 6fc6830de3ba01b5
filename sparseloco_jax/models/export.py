"""Writes a model as a folder that `transformers` loads."""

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
from sparseloco_jax.models.hf_format import TENSORS, WEIGHTS, WEIGHTS_INDEX, to_hf_config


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
    start_token: int | None = None,
    end_token: int | None = None,
    other_files: Mapping[str, bytes] | None = None,
    file_bytes: int = 5 * 10**9,
) -> None:
    """Writes settings, safetensors files of about `file_bytes`, and `other_files`, all or none."""
    check_destination(out)
    settings = to_hf_config(config)
    settings |= {"torch_dtype": dtype, "bos_token_id": start_token, "eos_token_id": end_token}
    out = out.resolve()
    partial = out.with_name(f".{out.name}.{uuid.uuid4().hex}.partial")
    try:
        partial.mkdir(parents=True)
        _write_json(partial / "config.json", settings)
        for name, content in (other_files or {}).items():
            (partial / name).write_bytes(content)
        _write_weights(partial, _tensors(params, dtype), file_bytes)
        partial.rename(out)
    except (OSError, require("safetensors", "hf").SafetensorError) as error:
        raise UserError(f"Cannot write {out}: {error}") from error
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def _tensors(params: Params, dtype: str) -> Iterator[tuple[str, np.ndarray]]:
    for path, leaf in jax.tree.leaves_with_path(params):
        ours, array = path[-1].key, np.asarray(leaf)
        for layer, tensor in enumerate(array if len(path) > 1 else [array]):
            theirs = tensor if ours == "embedding" else tensor.T
            yield TENSORS[ours].format(layer), np.ascontiguousarray(theirs, dtype)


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
