"""Writes an adapter as a folder that `peft` loads."""

import json
from collections.abc import Iterable, Mapping
from pathlib import Path

import numpy as np

from sparseloco_jax.errors import require
from sparseloco_jax.models.config import LoraConfig, ModelConfig, Params
from sparseloco_jax.models.decoder import weights
from sparseloco_jax.models.hugging_face import source
from sparseloco_jax.models.hugging_face.save import new_folder
from sparseloco_jax.models.trainable import stack_and_leaf


def _layers_with(config: ModelConfig, adapted: Iterable[str]) -> int:
    """How many matrices of the model have the names of these."""
    leaves, tree = {stack_and_leaf(name)[1] for name in adapted}, weights(config)
    return sum(len(own) * len(leaves & tree[stack].keys()) for stack, own in config.stacks.items())


def save_adapter(
    out: Path,
    config: ModelConfig,
    lora: LoraConfig,
    layers: Mapping[str, list[int]],
    factors: Params,
    dtype: str,
    other_files: Mapping[str, bytes],
) -> None:
    """`layers` and `factors` are those of an `Adapter`. All files are written, or none."""
    tensors, modules = {}, []
    with_images = lora.base_reads_images and config.traits.opens_with_images
    for name, numbers in layers.items():
        pattern = config.traits.tensors[stack_and_leaf(name)[1]].removesuffix(".weight")
        if with_images:
            pattern = pattern.replace("model.", "model.language_model.", 1)
        modules += (own := [pattern.format(number) for number in numbers])
        for factor, stack in factors[name].items():
            for module, matrix in zip(own, np.asarray(stack), strict=True):
                key = f"base_model.model.{module}.lora_{factor.upper()}.weight"
                tensors[key] = np.ascontiguousarray(matrix.T, dtype)
    if not with_images and len(modules) == _layers_with(config, layers):
        modules = sorted({module.rpartition(".")[2] for module in modules})
    settings = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": lora.base,
        "r": lora.rank,
        "lora_alpha": int(lora.alpha) if lora.alpha == int(lora.alpha) else lora.alpha,
        "lora_dropout": 0.0,
        "bias": "none",
        "target_modules": modules,
        "inference_mode": True,
    }
    files = {name: content for name, content in other_files.items() if name != source.CONFIG}
    files["adapter_config.json"] = json.dumps(settings, indent=2).encode()
    files["adapter_model.safetensors"] = require("safetensors.numpy", "hf").save(
        tensors, metadata={"format": "pt"}
    )
    with new_folder(out, config, files):
        pass
