"""Each check gives rows of what was tried, a verdict and a result. Run one by its name."""

import functools
import json
import sys
import tempfile
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from benchmarking import one_leaf
from benchmarking.timing import medians

from sparseloco_jax.cli.settings import parse_config
from sparseloco_jax.compress import choice, trial
from sparseloco_jax.models import Batch
from sparseloco_jax.models.blocks.attention_kernels import attend, choose_kernel, splash_attention
from sparseloco_jax.training.batches import batch_layout
from sparseloco_jax.training.engine import Engine
from sparseloco_jax.training.mesh import build_mesh
from sparseloco_jax.training.reporting.utilization import utilization
from sparseloco_jax.training.state import Position, started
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


def _engine(flags: str) -> Engine:
    """One replica on each device."""
    config = parse_config([*flags.split(), "--replicas", str(jax.device_count())], "train")
    return Engine(config, build_mesh(config))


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
    # A quarter of the preset's batch, to fit the time. So the sync's share is four times too high.
    flags = SMALL if ON_CPU else "llama-512m --data.batch-size 64 --inner.accumulate 4"
    engine = _engine(flags)
    config, tokens, held = engine.config, _tokens(engine), [engine.random_state(0)]

    def steps(state: Any, tokens: Batch, count: jax.Array) -> Any:
        weights = started(engine.method, state, config.replicas).weights
        weights, inner, _ = engine.steps(weights, state.inner, engine.no_steps(), tokens, count)
        return state._replace(inner=inner), optax.tree.norm(weights)

    unsynced = engine.jit(steps, donate_argnums=0, out_shardings=(engine.shardings, None))
    for name, program in (("with", engine.round), ("without", unsynced)):
        counts = iter([1, config.sync_every])  # The first call compiles.

        def run(program: Any = program, counts: Any = counts) -> Any:
            held[0], result = program(held[0], tokens, next(counts))
            return held, result

        seconds = medians({name: run}, turns=1)[name]
        rate = tokens.tokens[..., 1:].size / seconds
        model = "A small Llama" if ON_CPU else "`llama-512m` at a batch of 64"
        use = utilization(engine, config.sync_every, seconds)
        yield f"{model}, {name} the sync", "measured", f"{rate:,.0f} tokens/s, {use:.1%} MFU"


if __name__ == "__main__":
    check = {f.__name__: f for f in (kernels, attention, state, benchmark, speed)}[sys.argv[1]]
    device = f"{jax.device_count()} × {jax.devices()[0].device_kind}, JAX {jax.__version__}"
    print(json.dumps([device, list(check())]))
