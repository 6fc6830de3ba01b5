"""Many small runs at once on one accelerator, each with rates and a seed of its own."""

import functools
import hashlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax

import sparseloco_jax as sl
from sparseloco_jax import models, settings
from sparseloco_jax.training.config import Config
from sparseloco_jax.training.methods import Rates, build_method
from sparseloco_jax.transforms.method import Method, difference

SIZES: dict[str, dict[str, Any]] = {
    "115K": {"width": 64, "layers": 2, "heads": 2, "ffn": 128},
    "394K": {"width": 128, "layers": 2, "heads": 4, "ffn": 256},
    "1.4M": {"width": 256, "layers": 2, "heads": 4, "ffn": 512},
    "103M": {"width": 1024, "layers": 8, "heads": 8, "ffn": 2816, "dtype": "bfloat16"},
}
_VALIDATION_TOKENS = 2**17


class Cell(NamedTuple):
    """All that a compiled program depends on."""

    replicas: int
    sync_every: int
    rounds: int
    k: int
    batch: int
    size: str = "115K"
    length: int = 32
    optimizer: str = "adamw"


class Point(NamedTuple):
    """One run. With a `stride`, `outer` is not used. DiLoCo's momentum is its `decay`."""

    inner: float
    outer: float = 1.0
    stride: float = 0.0
    decay: float = 0.95
    step_ahead: float = 0.0
    seed: int = 100


def read_text(folder: Path) -> tuple[np.ndarray, np.ndarray]:
    """The bytes of the Python files in a folder, to train on and held out, divided by file."""
    parts: tuple[list[bytes], list[bytes]] = [], []
    for text in dict.fromkeys(path.read_bytes() for path in sorted(folder.rglob("*.py"))):
        parts[hashlib.sha256(text).digest()[0] < 16].append(text[: 2**17])
    train, held_out = (np.frombuffer(b"".join(part), np.uint8) for part in parts)
    return train, held_out


class Runs:
    """A cell's programs. Arrays have the axes [run, replica, ...], or [run, ...] if shared."""

    def __init__(self, cell: Cell, text: tuple[np.ndarray, np.ndarray]) -> None:
        self.cell, steps = cell, cell.sync_every * cell.rounds
        values = {"steps": steps, "model": SIZES[cell.size], "compress": {"k": cell.k}}
        values["inner"] = {"optimizer": cell.optimizer, "warmup_steps": max(50, steps // 30)}
        self._config = settings.updated(Config(), values)
        self._loss = functools.partial(models.loss, self._config.model)
        width = cell.length + 1
        train, held_out = (x[: len(x) // width * width].reshape(-1, width) for x in text)
        picked = np.random.default_rng(0).permutation(held_out)[: _VALIDATION_TOKENS // cell.length]
        self._rows, self._held_out = jnp.asarray(train), jnp.int32(picked.reshape(16, -1, width))
        self._steps = jax.jit(jax.vmap(self._steps_of, (0, 0, 0, None, 0)), donate_argnums=(1, 2))
        self._start = jax.jit(jax.vmap(self._start_of, (0, None)), static_argnums=1)
        self._sync = jax.jit(
            jax.vmap(self._sync_of, (0, 0, 0, None)), static_argnums=3, donate_argnums=(1, 2)
        )
        self._validate = jax.jit(
            lambda anchors, batches: lax.map(
                lambda batch: jax.vmap(self._loss, (0, None))(anchors, batch), batches
            ).mean(0)
        )

    def _method(self, point: Point, dense: bool = False) -> Method:
        method = build_method(self._config, Rates(point.inner, 1.0, point.decay, point.step_ahead))
        if not dense:
            return method
        nesterov = optax.sgd(1.0, point.decay, nesterov=True)
        return Method(method.inner, optax.identity(), nesterov)

    def _start_of(self, point: Point, dense: bool) -> Any:
        method = self._method(point, dense)
        anchor = models.init_params(self._config.model, jax.random.key(point.seed))
        weights, inner, sender = jax.tree.map(
            lambda x: jnp.broadcast_to(x, (self.cell.replicas, *x.shape)),
            (anchor, method.inner.init(anchor), method.sender.init(anchor)),
        )
        return weights, inner, (anchor, sender, method.receiver.init(anchor))

    def _steps_of(self, point: Point, weights: Any, inner: Any, rows: Any, order: Any) -> Any:
        optimizer = self._method(point).inner

        def step(carry: Any, numbers: jax.Array) -> Any:
            weights, inner = carry
            grads = jax.grad(self._loss)(weights, rows[numbers])
            updates, inner = optimizer.update(grads, inner, weights)
            return (optax.apply_updates(weights, updates), inner), None

        return lax.scan(jax.vmap(step), (weights, inner), order)[0]

    def _sync_of(self, point: Point, weights: Any, outer: Any, dense: bool) -> Any:
        method, (anchor, sender, receiver) = self._method(point, dense), outer

        def send(weights: Any, sender: Any) -> Any:
            delta = difference(method.start(anchor, sender), weights)
            payloads, sender = method.send(delta, sender, anchor, True)
            average, _ = sl.all_gather_average("replica").update(payloads, ())
            return average, sender, optax.tree.norm(delta, squared=True)

        sending = jax.vmap(send, out_axes=(None, 0, 0), axis_name="replica")
        average, sender, squares = sending(weights, sender)
        natural = jnp.sqrt(squares.mean()) / optax.tree.norm(average)
        rate = jnp.where(point.stride > 0, point.stride * natural, point.outer)
        anchor, receiver = method.commit(anchor, optax.tree.scale(rate, average), receiver)
        starts = jax.vmap(method.start, (None, 0), axis_size=self.cell.replicas)(anchor, sender)
        return starts, (anchor, sender, receiver), rate / natural

    def train(self, points: Sequence[Point], dense: bool = False) -> list[dict[str, Any]]:
        """Each run's validation loss, and the median stride that its outer steps came to."""
        cell, batch = self.cell, Point(*map(jnp.asarray, zip(*points, strict=True)))
        shape = cell.rounds, cell.sync_every, cell.replicas, cell.batch
        seeds = sorted({point.seed for point in points})
        # Without replacement, so it raises if the text is too short to be read only once.
        draws = (np.random.default_rng(s).choice(len(self._rows), shape, False) for s in seeds)
        orders = np.stack(list(draws), axis=1).astype(np.int32)
        own = [seeds.index(point.seed) for point in points]
        weights, inner, outer = self._start(batch, dense)
        strides = []
        for order in orders:
            weights, inner = self._steps(batch, weights, inner, self._rows, order[own])
            weights, outer, stride = self._sync(batch, weights, outer, dense)
            strides.append(stride)
        losses = self._validate(outer[0], self._held_out).tolist()
        typical = np.median(jax.device_get(strides), axis=0).tolist()
        return [
            {"val_loss": round(loss, 4), "stride_taken": round(stride, 3)}
            if np.isfinite([loss, stride]).all()
            else {"val_loss": None}
            for loss, stride in zip(losses, typical, strict=True)
        ]
