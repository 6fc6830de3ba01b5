"""Each check gives rows of what was tried, a verdict and a result. Run one by its name."""

import functools
import json
import sys
import tempfile
import time
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from benchmarking import one_leaf
from benchmarking.timing import medians
from compiling import steps

from sparseloco_jax.cli.settings import parse_config
from sparseloco_jax.compress import choice, trial
from sparseloco_jax.models import Batch
from sparseloco_jax.models.blocks.attention_kernels import attend, choose_kernel, splash_attention
from sparseloco_jax.training import layouts
from sparseloco_jax.training.batches import batch_layout
from sparseloco_jax.training.engine import PRIVATE, SHARED, Engine
from sparseloco_jax.training.mesh import MeshLayout, build_mesh, device_memory
from sparseloco_jax.training.reporting.utilization import utilization
from sparseloco_jax.training.state import Position
from sparseloco_jax.training.step import nth
from sparseloco_jax.training.stopwatch import Stopwatch
from sparseloco_jax.training.storage.checkpoints import Checkpoints

Rows = Iterator[tuple[str, str, str]]
ON_CPU = jax.default_backend() == "cpu"
SMALL = "--model.layers 1 --model.ffn 64 --data.sequence-length 16 --sync-every 2"


def _verdict(passed: bool) -> str:
    return "passed" if passed else "FAILED"


def kernels() -> Rows:
    chosen = choice.on_this_device()
    for k, bits in (
        [(128, 2)] if ON_CPU else [(128, 2), (64, 1), (choice.LARGEST_K[chosen.backend], 3)]
    ):
        failure = trial.failure(chosen, k, bits)
        how = "The same payloads" + ", interpreted" * ON_CPU
        yield (
            f"{chosen.backend} kernels against XLA, k = {k}, {bits} bits",
            _verdict(not failure),
            failure or how,
        )


def attention() -> Rows:
    length = 128 if ON_CPU else 1024
    q, k, v = (
        jax.random.normal(jax.random.key(n), (2, length, heads, 128), jnp.bfloat16)
        for n, heads in enumerate((4, 2, 2))
    )
    documents = jnp.broadcast_to(jnp.arange(length) // 50, (2, length))

    def results(kernel: Any, documents: jax.Array | None, window: int | None) -> Any:
        run = functools.partial(kernel, documents=documents, scale=128**-0.5, window=window)
        out, backward = jax.vjp(run, q, k, v)
        return jax.tree.map(jnp.float32, (out, backward(q)))

    cases = {"with a window and documents": (documents, 40), "causal": (None, None)}
    for name, case in list(cases.items())[: 1 if ON_CPU else 2]:
        interpreted = functools.partial(splash_attention, interpret=True)
        fused = interpreted if ON_CPU else choose_kernel("fused", q, case[0] is not None)
        ours, plain = (jax.jit(functools.partial(results, f, *case))() for f in (fused, attend))
        error = float(optax.tree.norm(optax.tree.sub(ours, plain)) / optax.tree.norm(plain))
        how = f"Outputs and gradients differ by {error:.1e}" + ", interpreted" * ON_CPU
        yield f"Fused attention against plain, {name}", _verdict(error < 2e-2), how


def _engine(flags: str, replicas: int | None = None, devices: int | None = None) -> Engine:
    """By default on all devices, with one replica on each."""
    config = parse_config([*flags.split(), f"--replicas={replicas or jax.device_count()}"], "train")
    mesh = build_mesh(config, jax.devices()[:devices])
    return Engine(layouts.settled(config, MeshLayout.of(mesh), device_memory(jax.devices())), mesh)


def _tokens(engine: Engine) -> Batch:
    layout = batch_layout(engine.config, engine.mesh, engine.config.sync_every).tokens
    tokens = np.random.default_rng(0).integers(0, engine.model.vocab_size, layout.shape, np.int32)
    return Batch(jax.device_put(tokens, layout.sharding))


def state() -> Rows:
    def next_round(engine: Engine, state: Any) -> Any:
        return engine.round(state, _tokens(engine), 2)[0]

    with tempfile.TemporaryDirectory() as out:
        plain = _engine(f"{SMALL} --checkpoint.directory {out}")
        checkpoints, first = Checkpoints(plain, "random"), next_round(plain, plain.random_state(0))
        checkpoints.save(first, Position(1, 2))
        checkpoints.close()
        expected = jax.device_get(next_round(plain, first))
        restored = Checkpoints(plain, "random").restore()
        assert restored
        resumed = jax.device_get(next_round(plain, restored[0]))
    same = jax.tree.all(jax.tree.map(np.array_equal, resumed, expected))
    yield "A resumed run", _verdict(same), f"{'The same' if same else 'Other'} bits as unbroken"

    engine = _engine(f"{SMALL} --mesh.offload")
    last = next_round(engine, next_round(engine, engine.random_state(0)))
    kinds = {x.sharding.memory_kind for x in jax.tree.leaves((last.anchor, last.sender))}
    start, ours = jax.device_get((plain.random_state(0).anchor, last.anchor))
    away, moved = (optax.tree.norm(optax.tree.sub(x, expected.anchor)) for x in (ours, start))
    # Another program may round differently, and so select a few other entries.
    passed = kinds == {"pinned_host"} and float(away / moved) < 0.05
    yield (
        "Offload",
        _verdict(passed),
        f"In {', '.join(kinds)}; off by {away / moved:.1e} of the move",
    )


def _gradient(flags: str, devices: int) -> Any:
    engine = _engine(flags, 1, devices)

    def replica(weights: Any, batches: Batch) -> Any:
        return (engine.gradient(weights, nth(batches, 0), None)[1],)

    mapped = engine.jit(engine.on_replicas(replica, (SHARED, PRIVATE), (PRIVATE,)))
    return jax.device_get(mapped(engine.random_state(0).anchor, _tokens(engine)))


def step() -> Rows:
    def row(what: str, plain: str, other: str, devices: int, limit: float) -> tuple[str, str, str]:
        expected, ours = _gradient(plain, 1), _gradient(f"{plain} {other}", devices)
        error = float(optax.tree.norm(optax.tree.sub(ours, expected)) / optax.tree.norm(expected))
        return what, _verdict(error < limit), f"Gradients differ by {error:.1e}"

    flags = f"{SMALL} --data.batch-size 16 --inner.accumulate 2 --model.loss-chunk 8"
    fused = "--model.dtype bfloat16 --model.width 256 --data.sequence-length 128" * (not ON_CPU)
    yield row("Recomputing against keeping", f"{flags} {fused}", "--model.recompute ffn", 1, 2e-2)
    if axes := ("expert", "tensor", "data")[: jax.device_count().bit_length() - 1]:
        mesh, experts = " ".join(f"--mesh.{name} 2" for name in axes), "--model.experts 4"
        with jax.default_matmul_precision("highest"):  # Or a token might choose other experts.
            plain = f"{flags} --model.family qwen3_moe {experts}"
            yield row(f"`{mesh}` against one device", plain, mesh, 2 ** len(axes), 1e-3)


def benchmark() -> Rows:
    what = "Encode and apply 8 payloads"
    if ON_CPU:
        seconds = medians({"xla": one_leaf.Leaf((512, 512), None).both}, turns=3)["xla"]
        yield what, "measured", f"{seconds * 1e3:.3g} ms for 512×512, through XLA"
        return
    faster, slower = one_leaf.kernels_against_xla(choice.on_this_device())
    yield what, "measured", f"The kernels are {faster:.1f}× as fast as XLA"
    yield "Compress against a copy of the same bytes", "measured", f"{slower:.1f}× as long"


def speed() -> Rows:
    """Of one replica on all devices."""
    # A quarter of the preset's batch for each, to fit the time. So the sync's share is too high.
    devices, model = jax.device_count(), "A small Llama" if ON_CPU else "`llama-512m`"
    flags = f"llama-512m --data.batch-size {64 * devices} --inner.accumulate 4"
    engine = _engine(SMALL if ON_CPU else flags, 1)
    config, tokens = engine.config, _tokens(engine)
    costs = steps.of(engine.lowered(tokens)["compute"].compile(), config, engine.mesh.shape)
    least = sum(layouts.least_traffic(config, engine.ways).values())
    sent = f"{sum(costs.sent.values()) / 1e9:.3g} GB sent (at least {least / 1e9:.3g})"
    operations = costs.operations / steps.useful_operations(config, devices)
    # A TPU's products are convolutions, which are not counted.
    work = "" if jax.default_backend() == "tpu" else f"{operations:.2f}× the useful operations, "
    estimate = sum(layouts.memory(config, MeshLayout.of(engine.mesh)))
    yield (
        f"A step of {engine.ways}, recompute {config.model.recompute}",
        "compiled",
        f"{sent}, {work}{costs.memory / 1e9:.3g} GB held (estimated: {estimate / 1e9:.3g})",
    )

    state = jax.block_until_ready(engine.round(engine.random_state(0), tokens, 1))[0]
    start, watch = time.perf_counter(), Stopwatch()
    jax.block_until_ready(engine.round(state, tokens, config.sync_every, watch=watch.lap))
    whole, sync = time.perf_counter() - start, watch.stop()["sync"]
    for name, seconds in ("with", whole), ("without", whole - sync):
        rate = tokens.tokens[..., 1:].size / seconds
        use = utilization(engine, config.sync_every, seconds)
        yield f"{model}, {name} the sync", "measured", f"{rate:,.0f} tokens/s, {use:.1%} MFU"


if __name__ == "__main__":
    check = {f.__name__: f for f in (kernels, attention, state, step, benchmark, speed)}[
        sys.argv[1]
    ]
    device = f"{jax.device_count()} × {jax.devices()[0].device_kind}, JAX {jax.__version__}"
    print(json.dumps([device, list(check())]))
