"""Tokens a second of our inner step and of MaxText's, on this machine's devices.

    python scripts/bench_against_maxtext.py [10m] [100m] [--turns 5] [--steps 3]

Run it where MaxText is installed. Both train the same Llama on the same batch with AdamW and
clipping, and take turns in one process. On a CPU, the times are CPU seconds of all threads, so that
other work on the machine does not count. Any other name is a preset or a TOML file.
"""

import statistics
import time
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
import tyro
from benchmarking import maxtext_step

from sparseloco_jax import settings
from sparseloco_jax.models import Batch
from sparseloco_jax.training import layouts
from sparseloco_jax.training.batches import batch_layout
from sparseloco_jax.training.config import Config
from sparseloco_jax.training.engine import Engine
from sparseloco_jax.training.mesh import MeshLayout, build_mesh, device_memory
from sparseloco_jax.training.methods import count
from sparseloco_jax.training.presets import load_config
from sparseloco_jax.training.state import per_replica

SIZES = {
    "10m": ({"vocab_size": 4096, "width": 320, "layers": 6, "heads": 5, "ffn": 896}, 4, 512),
    "100m": ({"vocab_size": 8192, "width": 768, "layers": 12, "heads": 12, "ffn": 2048}, 2, 512),
}
Run = Callable[[int], Any]
"""Takes so many steps as its trainer would: ours in one program, MaxText's in one each."""


def _config(name: str) -> Config:
    if name not in SIZES:
        return settings.updated(load_config(name), {"replicas": 1})
    model, batch, length = SIZES[name]
    data = {"batch_size": batch * jax.device_count(), "sequence_length": length}
    return Config.from_dict({"replicas": 1, "model": model, "data": data})


def _ours(config: Config, tokens: np.ndarray, most: int) -> Run:
    mesh = build_mesh(config)
    engine = Engine(
        layouts.settled(config, MeshLayout.of(mesh), device_memory(jax.devices())), mesh
    )
    anchor, inner = engine.random_state(0)[:2]
    held, layout = [per_replica(anchor, 1), inner], batch_layout(config, mesh, most).tokens
    batch = Batch(jax.device_put(np.resize(tokens, layout.shape), layout.sharding))
    placed = *jax.tree.map(lambda x: x.sharding, held), None
    step = engine.jit(engine.steps, donate_argnums=(0, 1), out_shardings=placed)

    def run(steps: int) -> Any:
        *held[:], tally = step(*held, engine.first_tally, batch, steps)
        return tally.sums["loss"][0]

    return run


def _theirs(config: Config, tokens: np.ndarray, overrides: str) -> Run:
    step, random = (
        maxtext_step.Step(config, jax.devices(), overrides.split()),
        np.random.default_rng(0),
    )

    def first(path: Any, like: Any) -> Any:
        if jax.dtypes.issubdtype(like.dtype, jax.dtypes.prng_key):
            return jax.numpy.broadcast_to(jax.random.key(0), like.shape)
        name = jax.tree_util.keystr(path)
        if "optimizer" in name or like.dtype.kind != "f":
            return np.zeros(like.shape, like.dtype)
        return ("scale" in name) + 0.02 * random.standard_normal(like.shape, like.dtype)

    ones, places = np.ones_like(tokens[:, 1:]), np.indices(tokens[:, 1:].shape, np.int32)[1]
    batch = {"inputs": tokens[:, :-1], "targets": tokens[:, 1:]}
    batch |= {f"{n}_position": places for n in batch} | {f"{n}_segmentation": ones for n in batch}
    state = jax.tree.map_with_path(first, step.arguments[0])
    held = list(jax.device_put((state, batch), step.compiled.input_shardings[0]))

    def run(steps: int) -> Any:
        for _ in range(steps):
            held[0], metrics = step.compiled(*held)
        return metrics["scalar"]["learning/loss"]

    return run


def _seconds(run: Run, steps: int) -> float:
    clock = time.process_time if jax.default_backend() == "cpu" else time.perf_counter
    start, loss = clock(), float(run(steps))
    assert np.isfinite(loss), "A step that has diverged is no measure."
    return (clock() - start) / steps


def main(
    sizes: tuple[str, ...] = tuple(SIZES),
    /,
    turns: int = 5,
    steps: int = 3,
    maxtext: tuple[str, ...] = ("remat_policy=full", "remat_policy=none scan_layers=false"),
) -> None:
    """Prints each one's median speed, and the median of our speed over it.

    Args:
        sizes: The models.
        turns: How often each is timed, after a step that is not.
        steps: In each turn.
        maxtext: Its settings for each of its rows. By default its own, and its quickest on a CPU.
    """
    for name in sizes:
        config = _config(name)
        shape = config.data.batch_size, config.data.sequence_length + 1
        tokens = np.random.default_rng(0).integers(0, config.model.vocab_size, shape, np.int32)
        runs = {"ours": _ours(config, tokens, steps)}
        runs |= {f"MaxText, {one}": _theirs(config, tokens, one) for one in maxtext}
        counts = 1, *[steps] * turns
        seconds = np.array([[_seconds(run, n) for run in runs.values()] for n in counts])[1:]
        weights, size = count(config.trainable.shapes), f"{shape[0]}×{shape[1] - 1} tokens"
        print(f"{weights:,} weights, {size}, {config.model.dtype}, JAX {jax.__version__}")
        for title, own in zip(runs, seconds.T, strict=True):
            rate, ratio = tokens[:, 1:].size / statistics.median(own), own / seconds[:, 0]
            print(
                f"  {title:<48}{rate:10,.0f} tokens/s{statistics.median(ratio):7.2f}×", flush=True
            )


if __name__ == "__main__":
    tyro.cli(main)
