"""A whole run of native replicas, on the trainer's batches and with the trainer's sync."""

import copy
import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.flatten_util import ravel_pytree

from scripts.experiments.native.replicas import Replicas, check
from scripts.experiments.programs import any_rates
from sparseloco_jax import data
from sparseloco_jax.data.sequences import Stream, validation_sequences
from sparseloco_jax.training.config import Config
from sparseloco_jax.training.engine import PRIVATE, SHARED, Engine
from sparseloco_jax.training.mesh import build_mesh
from sparseloco_jax.training.methods import Rates, build_method
from sparseloco_jax.training.state import Progress, TrainState, started
from sparseloco_jax.transforms.fragments import last_step

corpus_of = functools.cache(data.open_corpus)


@functools.lru_cache(maxsize=32)
def _tokens(config: data.DataConfig, seed: int, replicas: int, steps: int) -> np.ndarray:
    def of(replica: int) -> np.ndarray:
        stream = Stream(corpus_of(config), config, seed=seed, replica=replica, replicas=replicas)
        return np.array([stream[n] for n in range(steps * config.batch_size)], np.uint8)

    return np.stack([*map(of, range(replicas))]).reshape(replicas, steps, config.batch_size, -1)


def _flat(tree: Any) -> jax.Array:
    return ravel_pytree(tree)[0]


class _Programs:
    """The engine's exchanges, from and to flat weights, at any rates."""

    def __init__(self, config: Config) -> None:
        self.engine = engine = Engine(config, build_mesh(config, jax.devices()[:1]))
        self._tree = jax.vmap(ravel_pytree(engine.random_state(0).anchor)[1])
        self.sync = engine.jit(self._sync, donate_argnums=0)
        self.step = engine.jit(self._step, donate_argnums=0)

    def _at(self, rates: Rates) -> Engine:
        engine = copy.copy(self.engine)
        engine.method = build_method(engine.config, rates)
        return engine

    def _sync(self, state: TrainState, weights: jax.Array, number: Any, rates: Rates) -> Any:
        engine = self._at(rates)
        healthy = np.ones((len(weights), engine.method.fragments), bool)
        own = Progress(self._tree(weights), healthy)
        state, _ = engine.fragments.switch(number, lambda part: engine.sync(state, own, part))
        restarted = state.progress or started(engine.method, state, len(weights))
        return state._replace(progress=None), jax.vmap(_flat)(restarted.weights)

    def _step(self, state: TrainState, grads: jax.Array, rates: Rates) -> Any:
        engine = self._at(rates)
        method = engine._gathering()

        def replica(anchor: Any, inner: Any, sender: Any, receiver: Any, grads: Any) -> Any:
            delta, inner, finite = method.step(grads, inner, anchor)
            average, sender = method.send(delta, sender, anchor, finite)
            anchor, receiver = method.commit(anchor, average, receiver)
            return anchor, inner, sender, receiver

        specs = SHARED, PRIVATE, PRIVATE, SHARED
        mapped = engine.on_replicas(replica, (*specs, PRIVATE), specs)
        state = TrainState(*mapped(*state[:4], self._tree(grads)))
        return state, _flat(state.anchor)


_programs = functools.lru_cache(maxsize=16)(_Programs)


def _in_rounds(
    config: Config, late: int, replicas: Replicas, state: TrainState, sync: Callable[..., Any]
) -> TrainState:
    """What a sync does to a replica's weights arrives `late` steps after it, as in `Late`."""
    count, length, weights = config.fragments, config.sync_every, replicas.weights
    done, under_way = 0, list[tuple[int, np.ndarray]]()
    for turn in range(config.steps // length * count + count - 1):
        due = min(last_step(turn, count, length), config.steps)
        while under_way and under_way[0][0] <= due:
            replicas.steps(done, done := under_way[0][0])
            weights += under_way.pop(0)[1]
        replicas.steps(done, done := due)
        state, restarted = sync(state, weights, np.int32(turn % count))
        if late:
            under_way.append((min(due + late, config.steps), np.asarray(restarted) - weights))
        else:
            weights[:] = np.asarray(restarted)
    return state


def train(config: Config, late: int = 0) -> tuple[float, Engine]:
    """The validation loss of a run whose rounds are all whole, and an engine like its own."""
    check(config)
    programs, rates = _programs(any_rates(config)), Rates.of(config)
    state = programs.engine.random_state(config.seed)
    tokens = _tokens(config.data, config.seed, config.replicas, config.steps)
    if config.method == "ddp":  # The mean of the replicas' gradients is that of one large batch.
        tokens = tokens.swapaxes(0, 1).reshape(1, config.steps, -1, tokens.shape[-1])
    replicas = Replicas(config, np.asarray(_flat(state.anchor)), np.ascontiguousarray(tokens))
    if config.method == "ddp":
        replicas.steps(0, config.steps)
    elif config.method == "demo":
        for step in range(config.steps):
            state, anchor = programs.step(state, replicas.gradients(step), rates)
            replicas.weights[:] = np.asarray(anchor)
    else:
        state = state._replace(inner=None, progress=None)
        state = _in_rounds(config, late, replicas, state, lambda *xs: programs.sync(*xs, rates))
    anchor = replicas.weights[0] if config.method == "ddp" else np.asarray(_flat(state.anchor))
    rows = validation_sequences(corpus_of(config.data), config.data, config.log.eval_sequences)
    return replicas.loss(anchor, rows.astype(np.uint8)), programs.engine
