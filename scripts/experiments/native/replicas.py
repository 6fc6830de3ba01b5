"""Replicas that step in C. Their weights are flat, in the order of `jax.tree.leaves`."""

import ctypes
import dataclasses
import functools
import subprocess
import tempfile
from pathlib import Path
from typing import Any

import numpy as np

from sparseloco_jax import settings
from sparseloco_jax.errors import UserError
from sparseloco_jax.models import ModelConfig
from sparseloco_jax.training.config import Config
from sparseloco_jax.training.schedule import schedule

_LENGTH = 32
_FLAGS = (
    "-O3 -march=native -shared -fPIC -fno-math-errno -fno-trapping-math -ffinite-math-only "
    "-fassociative-math -fno-signed-zeros -Wno-psabi"
)


def check(config: Config) -> None:
    """Refuses what steps.c would silently get wrong."""
    model, plain = config.model, Config()
    sizes = {"width": model.width, "layers": model.layers, "ffn": model.ffn}
    fits = model == ModelConfig(heads=max(model.width // _LENGTH, 1), **sizes)
    fits &= model.width % _LENGTH == model.ffn % _LENGTH == 0 and model.ffn >= model.width
    rows = dataclasses.replace(config.data, path=(), batch_size=plain.data.batch_size)
    fits &= rows == settings.updated(plain.data, {"sequence_length": _LENGTH, "path": ()})
    fits &= not (config.init or config.branch or config.freeze or config.lora.rank)
    fits &= config.steps % config.sync_every == 0 and not config.data.weights
    if not fits or config.inner.optimizer not in ("adamw", "muon"):
        raise UserError(
            f"The native steps are for a new Llama with heads of {_LENGTH}, on sequences of "
            f"{_LENGTH} bytes, in whole rounds, with AdamW or Muon. Pass --no-native."
        )


@functools.cache
def _library(model: ModelConfig) -> ctypes.CDLL:
    names = {"L": model.layers, "D": model.width, "F": model.ffn}
    defines = names | {"THETA": model.rope_theta, "EPSILON": model.norm_eps}
    with tempfile.TemporaryDirectory() as folder:
        source, built = Path(__file__).with_name("steps.c"), f"{folder}/steps.so"
        options = [*_FLAGS.split(), *(f"-D{name}={value}" for name, value in defines.items())]
        subprocess.run(["cc", *options, source, "-o", built, "-lm"], check=True)
        library = ctypes.CDLL(built)
    library.loss.restype = ctypes.c_double
    return library


def _aligned(shape: tuple[int, ...]) -> np.ndarray:
    room = np.zeros(np.prod(shape) + 16, np.float32)
    return room[-room.ctypes.data % 64 // 4 :][: np.prod(shape)].reshape(shape)


def _pointers(*arrays: np.ndarray) -> list[Any]:
    return [x.ctypes for x in arrays]


class Replicas:
    """Each has its row of `weights`, and of `tokens`: uint8[replica, step, sequence, position]."""

    def __init__(self, config: Config, start: np.ndarray, tokens: np.ndarray) -> None:
        check(config)
        self._c, self._tokens, inner = _library(config.model), tokens, config.inner
        self.weights, self._means, self._squares = _aligned((3, len(tokens), len(start)))
        self.weights[:] = start
        self._rates = np.array(schedule(config)(np.arange(config.steps)), np.float32)
        muon = inner.optimizer == "muon"
        self._settings = np.float32([inner.b1, inner.b2, inner.weight_decay, inner.clip_norm, muon])

    def steps(self, first: int, end: int) -> None:
        for own in zip(self.weights, self._means, self._squares, self._tokens, strict=True):
            arrays = _pointers(*own, self._rates, self._settings)
            self._c.steps(*arrays, self._tokens.shape[2], first, end)

    def gradients(self, step: int) -> np.ndarray:
        found = _aligned(self.weights.shape)
        for own in zip(self.weights, found, self._tokens[:, step], strict=True):
            self._c.loss(*_pointers(*own), self._tokens.shape[2])
        return found

    def loss(self, weights: np.ndarray, rows: np.ndarray) -> float:
        if not np.isfinite(weights).all():
            return np.nan
        (held := _aligned(weights.shape))[:] = weights
        return float(self._c.loss(held.ctypes, None, rows.ctypes, len(rows)))
