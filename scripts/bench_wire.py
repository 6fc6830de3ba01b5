"""The wire format's size on buffers from real training, and its speed on one core.

python scripts/bench_wire.py [--width 128] [--rounds 6]
"""

import dataclasses
import time
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
import optax
import tyro

import sparseloco_jax as sl
from sparseloco_jax import data, models, wire
from sparseloco_jax.compress.payload import is_compressed
from sparseloco_jax.training.methods import build_method, count
from sparseloco_jax.training.presets import load_config
from sparseloco_jax.wire import entropy, fields

PAPER = {32: (10.9, 8.9), 128: (8.6, 6.6), 256: (7.6, 5.6)}


def trained_payloads(width: int, rounds: int) -> dict[int, Any]:
    """For each k, the last round's payloads of one replica that trains the quickstart's Llama."""
    config = load_config("quickstart")
    model = dataclasses.replace(config.model, width=width, ffn=3 * width)
    inner, size = build_method(config).inner, config.data.batch_size
    corpus = data.open_corpus(config.data)
    sequences = data.replica_sequences(corpus, config.data, seed=0, replica=0, replicas=1)

    @jax.jit
    def step(params: Any, state: Any, tokens: jax.Array) -> tuple[Any, Any]:
        grads = jax.grad(models.loss, 1)(model, params, tokens)
        updates, state = inner.update(grads, state, params)
        return optax.apply_updates(params, updates), state

    found = {}
    for k in PAPER:
        sender = sl.error_feedback(optax.chain(sl.chunked_top_k(k), sl.quantize()))
        anchor = models.init_params(model, jax.random.key(0))
        state, error, rows = inner.init(anchor), sender.init(anchor), iter(sequences)
        for _ in range(rounds):
            params = anchor
            for _ in range(config.sync_every):
                params, state = step(params, state, np.stack([next(rows) for _ in range(size)]))
            payloads, error = sender.update(optax.tree.sub(anchor, params), error)
            anchor = optax.tree.sub(anchor, sl.decode(payloads))
        found[k] = jax.tree.map(np.asarray, payloads)
    print(f"{count(anchor):,} weights, round {rounds}")
    return found


def cpu_seconds(function: Callable[[], object]) -> float:
    def once() -> float:
        start = time.process_time()
        function()
        return time.process_time() - start

    return min(once() for _ in range(3))


def stacked(payload: Any, copies: int) -> Any:
    """The payload of a leaf with `copies` times the layers: real statistics at a real size."""
    layers, *matrix = payload.format.shape
    format = dataclasses.replace(payload.format, shape=(layers * copies, *matrix))
    regions = jax.tree.map(lambda x: np.tile(x, (copies, 1)), payload.regions)
    return dataclasses.replace(payload, format=format, regions=regions)


def report(k: int, payloads: Any) -> None:
    leaves = jax.tree.leaves(payloads, is_leaf=is_compressed)
    pairs = [pair for p in leaves for pair in zip(p.regions, p.format.regions, strict=True)]
    streams = zip(*(fields.to_gaps(kept.indices, region) for kept, region in pairs), strict=True)
    unused, gaps = map(np.concatenate, streams)
    total, indices = len(wire.dumps(payloads)), len(entropy.write([unused, gaps]))

    up = payloads["blocks"]["up"]
    large = stacked(up, 2**21 // up.regions[0].values.size)
    message, values = wire.dumps(large), large.regions[0].values.size / 1e6
    print(
        f"k = {k}: {8 * total / len(gaps):.2f} bits a value (paper {PAPER[k][0]}), indices "
        f"{8 * indices / len(gaps):.2f} (paper {PAPER[k][1]}); million values a second: dumps "
        f"{values / cpu_seconds(lambda: wire.dumps(large)):.0f}, loads "
        f"{values / cpu_seconds(lambda: wire.loads(message, large)):.0f}"
    )


def main(width: int = 128, rounds: int = 6) -> None:
    for k, payloads in trained_payloads(width, rounds).items():
        report(k, payloads)


if __name__ == "__main__":
    tyro.cli(main)
