"""The rows about a model: the sync's share of a round, its memory, and the time to compile."""

import time
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import AbstractDevice, AbstractMesh, AxisType, Mesh
from jax.sharding import PartitionSpec as P

import sparseloco_jax as sl
from benchmarking import costs
from benchmarking.timing import Row, medians
from sparseloco_jax.cli.settings import parse_config
from sparseloco_jax.compress import aggregate, choice
from sparseloco_jax.models import Batch
from sparseloco_jax.training.batches import batch_layout
from sparseloco_jax.training.config import Config
from sparseloco_jax.training.engine import Engine
from sparseloco_jax.training.mesh import AXES
from sparseloco_jax.training.state import Progress, laid_out, per_replica
from sparseloco_jax.transforms.method import Method

# A TPU v5e's published peaks. No figure is published for its vector unit: this one is assumed.
PER_SECOND = {"matrix": 197e12, "vector": 2e12, "bytes": 819e9}
LONGEST_BISECTION = 31


def _config(flags: str) -> Config:
    return parse_config(flags.split(), "train")


def _engine(flags: str, devices: list[Any], fsdp: int = 1) -> Engine:
    """A group of devices for each replica. Nothing is allocated, so they need not hold it."""
    config = _config(flags)
    return Engine(config, Mesh(np.reshape(devices[: config.replicas * fsdp], (-1, fsdp)), AXES))


def _sync_arguments(engine: Engine) -> tuple[Any, ...]:
    state = laid_out(engine.shapes, engine.shardings)._replace(inner=None)
    weights = state.sender.error  # They have the same shapes and shardings.
    return state, Progress(weights, np.ones((engine.config.replicas, 1), bool))


def _estimated_seconds(preset: str) -> tuple[float, float]:
    """Of a sync, and of a round's steps."""
    engine = _engine(f"{preset} --model.attention xla", jax.devices("cpu"))
    chip = AbstractDevice("TPU v5 lite", 1, "tpu")
    mesh = AbstractMesh(engine.mesh.axis_sizes, AXES, (AxisType.Auto,) * 2, abstract_device=chip)
    # The engine is asked for shapes only: their shardings name the CPU.
    arguments = _sync_arguments(engine)
    arguments = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), arguments)
    sync = costs.of(engine.sync, *arguments, mesh=mesh, while_trips=LONGEST_BISECTION)
    assert sync["kernels"], "The estimate is meant for the kernels. Is SPARSELOCO_KERNELS set?"

    config, batches = engine.config, batch_layout(engine.config, engine.mesh, 1)
    tokens = Batch(np.zeros(batches.tokens.shape, np.int32))
    arguments = arguments[1].weights, engine.shapes.inner, engine.no_steps(), tokens, 1
    steps = costs.of(engine.steps, *arguments, mesh=mesh, while_trips=config.sync_every)
    return sum(sync[u] / PER_SECOND[u] for u in PER_SECOND), steps["matrix"] / PER_SECOND["matrix"]


def _measured_seconds(preset: str) -> tuple[float, float]:
    """The same on one device, where a replica's own payload stands in for each of the others."""
    config = _config(preset)
    parts = max(1, config.data.batch_size // 4)
    engine = _engine(f"{preset} --replicas 1 --inner.accumulate {parts}", jax.devices())
    sender = engine.method.sender

    def sync(anchor: Any, state: Any, weights: Any) -> Any:
        def update(payload: Any) -> jax.Array:
            words = jnp.tile(aggregate.to_words(payload)[None], (config.replicas, 1))
            words = jax.lax.optimization_barrier(words)
            path = choice.choose(payload.format), payload.format
            return -aggregate.average_with(*path, "senders", words, config.replicas, None)

        own = jax.tree.map(lambda w: w[0], weights)
        payloads, state = engine.method.propose(anchor, own, state, jnp.array(True))
        updates = jax.tree.map(lambda _, p: update(p), anchor, payloads)
        return optax.apply_updates(anchor, updates), state

    anchor, inner = engine.random_state(0)[:2]
    local = [per_replica(anchor, 1), inner, engine.no_steps()]
    shared = [anchor, sender.init(anchor)]
    shape = batch_layout(engine.config, engine.mesh, 1).tokens.shape
    tokens = jax.random.randint(jax.random.key(0), shape, 0, config.model.vocab_size)
    steps = engine.jit(engine.steps, donate_argnums=(0, 1, 2))
    synced = engine.jit(sync, donate_argnums=(0, 1))

    def run_step() -> Any:
        local[:] = steps(*local, Batch(tokens), 1)
        return local

    def run_sync() -> Any:
        shared[:] = synced(*shared, local[0])
        return shared

    seconds = medians({"step": run_step, "sync": run_sync}, turns=3)
    return seconds["sync"], config.sync_every * seconds["step"]


def share(preset: str, measure: bool, link_mbps: float) -> list[Row]:
    engine = _engine(preset, jax.devices("cpu"))
    config, sent = engine.config, engine.exchange_bytes()
    sync, steps = (_measured_seconds if measure else _estimated_seconds)(preset)
    times = f"{sync:.3g} s against {steps:.3g} s of steps"
    if measure:
        label, method = "measured", f"One replica on one device, medians of 3: {times}."
    else:
        label = "estimated"
        method = (
            f"The compiler's costs times trip counts, for a replica on one TPU v5e: {times}. Steps "
            "count their matrix products at peak, masked attention included. The sync counts all "
            "its operations, at an assumed 2e12 a second outside the matrix unit."
        )
    link = 8 * sent * (config.replicas - 1) / (link_mbps * 1e6)
    return [
        Row(
            f"Compression and aggregation in a round of `{preset}`, H = {config.sync_every}",
            f"{sync / (sync + steps):.2%}, {label}",
            method,
        ),
        Row(
            f"Link time of that round at {link_mbps:g} Mbit/s",
            f"{link:.3g} s, calculated",
            f"A replica sends {sent / 1e6:.3g} MB and receives {config.replicas - 1} times that.",
        ),
    ]


def _lower_chain(engine: Engine) -> Any:
    """The outer chain in a loop of the user's own, with the compiler's default options."""
    exchange = optax.chain(engine.method.sender, sl.all_gather_average("replica"))
    chain = optax.chain(exchange, engine.method.receiver)

    def sync(weights: Any, anchor: Any, state: Any) -> Any:
        method = Method(optax.identity(), chain)
        updates, state = method.propose(anchor, weights, state, jnp.array(True))
        anchor, _ = method.commit(anchor, updates, ())
        return jax.tree.map(jnp.copy, anchor), anchor, state

    # Unchecked, so that each device's arrays count as its own.
    mapped = jax.shard_map(sync, mesh=engine.mesh, in_specs=P(), out_specs=P(), check_vma=False)
    params = engine.shapes.anchor
    state = jax.eval_shape(chain.init, params)
    return jax.jit(mapped, donate_argnums=(0, 1, 2)).lower(params, params, state)


def _lower_trainer(engine: Engine) -> Any:
    placed = engine.shardings._replace(inner=None), None
    sync = engine.jit(engine.sync, donate_argnums=0, out_shardings=placed)
    return sync.lower(*_sync_arguments(engine))


def memory(preset: str, devices_for: Callable[[int], list[Any]]) -> Iterator[Row]:
    engines = []
    for replicas in (8, 20):
        devices = devices_for(replicas)
        fsdp = len(devices) // replicas
        engines.append(_engine(f"{preset} --replicas {replicas}", devices, fsdp))
    shard = sl.payload_bytes(engines[0].shapes.anchor) / fsdp
    syncs = {"the outer chain's": _lower_chain} if fsdp == 1 else {}
    for whose, lower in {**syncs, "the trainer's": _lower_trainer}.items():
        few, many = (lower(e).compile().memory_analysis().temp_size_in_bytes for e in engines)
        yield Row(
            f"Temporary memory of {whose} sync, 8 and 20 replicas, {devices[0].platform.upper()}",
            f"{few / shard:.2f} and {many / shard:.2f} float32 copies of a shard",
            f"Compiled, not run: `{preset}` from weights to new anchor, fsdp {fsdp}.",
        )


def compile_time() -> list[Row]:
    seconds: dict[int, list[float]] = {6: [], 60: []}
    for layers in 2 * [*seconds]:
        flags = f"quickstart --replicas 1 --model.width 256 --model.ffn 256 --model.layers {layers}"
        engine = _engine(flags, jax.devices())
        jax.clear_caches()
        start = time.process_time()
        for program in engine.lowered(batch_layout(engine.config, engine.mesh, 15)).values():
            program.compile()
        seconds[layers].append(time.process_time() - start)
    few, many = map(min, seconds.values())
    backend = jax.default_backend().upper()
    method = f"Measured, best of 2: {few:.1f} CPU-seconds to compile a round for {backend}."
    return [Row("Compile time, 60 layers against 6", f"{many / few:.2f}×", method)]


def many_leaves() -> list[Row]:
    shapes = [(256, 256), (256, 1024), (1024, 256), (256,), (512, 256)]
    tx = sl.sparseloco(optax.adamw(1e-3))

    def seconds(leaves: int) -> float:
        def step(params: Any, state: Any, grads: Any) -> Any:
            updates, state = tx.update(grads, state, params)
            return optax.apply_updates(params, updates), state

        params = [jax.ShapeDtypeStruct(shapes[n % 5], "float32") for n in range(leaves)]
        jax.clear_caches()
        start = time.process_time()
        state = jax.eval_shape(tx.init, params)
        jax.jit(step, donate_argnums=(0, 1)).lower(params, state, params).compile()
        return time.process_time() - start

    few, many = seconds(10), seconds(200)
    method = (
        f"Measured: {few:.1f} and {many:.1f} CPU-seconds for a step of `sl.sparseloco` over AdamW."
    )
    return [Row("Compile time, 200 leaves of five shapes against 10", f"{many / few:.2f}×", method)]
