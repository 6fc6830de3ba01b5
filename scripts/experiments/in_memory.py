"""A run on one CPU core, at about half the trainer's cost, whose syncs may arrive late.

The replicas take their steps one after another, so that each stays in the cache, and no step is
checked for NaN: a run that meets one counts as diverged. All methods share the compiled steps.
"""

import copy
import functools
import math
from typing import Any

import jax
import numpy as np
import optax
from jax import lax

from scripts.experiments.programs import any_rates
from sparseloco_jax import data, settings
from sparseloco_jax.errors import UserError
from sparseloco_jax.models import Batch
from sparseloco_jax.training.batches import Batches, HeldOut
from sparseloco_jax.training.config import CompressConfig, Config, OuterConfig
from sparseloco_jax.training.engine import PRIVATE, SHARED, Engine
from sparseloco_jax.training.mesh import build_mesh
from sparseloco_jax.training.methods import Rates, build_method
from sparseloco_jax.training.state import TrainState, started
from sparseloco_jax.transforms.fragments import Fragment, last_step
from sparseloco_jax.transforms.method import Method


class _Programs(Engine):
    """A round in three parts, each of which takes the rates as its first argument."""

    def __init__(self, config: Config) -> None:
        super().__init__(config, build_mesh(config, jax.local_devices()[:1]))
        self.step_all = self.jit(self._step_all, donate_argnums=(1, 2))
        self.send, self.receive = self.jit(self._send), self.jit(self._receive)

    def _at(self, rates: Rates) -> Method:
        tuned = copy.copy(self)
        tuned.method = build_method(self.config, rates)
        return tuned._gathering()

    def _step_all(self, rate: Any, weights: Any, inner: Any, batches: Batch, *span: Any) -> Any:
        optimizer = self._at(Rates.of(self.config)._replace(inner=rate)).inner

        def replica(own: Any) -> Any:
            def step(i: jax.Array, carry: Any) -> Any:
                weights, inner, total = carry
                scalars, grads = self._gradient(weights, jax.tree.map(lambda x: x[i], own[2]))
                updates, inner = optimizer.update(grads, inner, weights)
                return optax.apply_updates(weights, updates), inner, total + scalars["loss"]

            return lax.fori_loop(*span, step, (*own[:2], 0.0))

        return lax.map(replica, (weights, inner, batches))

    def _send(self, rates: Rates, number: Any, state: TrainState, weights: Any) -> Any:
        method = self._at(rates)

        def replica(like: Fragment, number: Any, anchor: Any, weights: Any, sender: Any) -> Any:
            part = like._replace(number=number)
            return *method.propose(anchor, weights, sender, True, part), part.take(weights)

        def send(fragment: Fragment) -> Any:
            inputs, outputs = (SHARED, SHARED, PRIVATE, PRIVATE), (SHARED, PRIVATE, PRIVATE)
            mapped = self.on_replicas(functools.partial(replica, fragment), inputs, outputs)
            average, sender, sent = mapped(number, state.anchor, weights, state.sender)
            # In whole trees, so that all fragments give the same shapes.
            whole = jax.vmap(fragment.put)(weights, sent)
            return fragment.put(state.anchor, average), sender, whole

        return self.fragments.switch(number, send)

    def _receive(self, rates: Rates, number: Any, state: TrainState, *trees: Any) -> Any:
        method, (weights, average, sent) = self._at(rates), trees

        def receive(part: Fragment) -> Any:
            anchor, receiver = method.commit(state.anchor, part.take(average), state.receiver, part)

            def restart(sender: Any, now: Any, then: Any) -> Any:
                return method.restart(anchor, sender, now, part, part.take(then))

            return anchor, receiver, jax.vmap(restart)(state.sender, weights, sent)

        return self.fragments.switch(number, receive)


_programs = functools.lru_cache(maxsize=8)(_Programs)


def suits(config: Config) -> bool:
    """Whether this is the cheaper way to the trainer's result."""
    alone = jax.default_backend() == "cpu" and jax.device_count() == 1
    return (
        alone and config.method in ("sparseloco", "diloco") and not (config.init or config.branch)
    )


def _due(config: Config, step: int) -> list[int]:
    """The fragments that are sent after this step. After the last step, all are."""
    count, length = config.fragments, config.sync_every
    ends = [last_step(number, count, length) % length for number in range(count)]
    return [n for n, end in enumerate(ends) if step == config.steps or step % length == end]


def train(config: Config, corpus: data.Corpus, late: int = 0) -> tuple[float | None, int]:
    """The validation loss, or None if the run diverged, and the bytes that a replica sent.

    Each average arrives `late` steps after its payloads were sent. The run's end waits for all.
    """
    if config.init or config.branch or jax.process_count() > 1:
        raise UserError("Late syncs are simulated in one process, and from random weights.")
    alike = any_rates(config)
    plain: dict[str, Any] = {"method": "diloco", "fragments": 1, "sync_every": 1, "seed": 0}
    plain |= {"compress": vars(CompressConfig()), "outer": vars(OuterConfig())}
    stepping, syncing = _programs(settings.updated(alike, plain)), _programs(alike)
    rates, length = Rates.of(config), config.sync_every
    reader = Batches(corpus, config, syncing.mesh)
    sizes = list(map(syncing.exchange_bytes, range(config.fragments)))

    state = syncing.random_state(config.seed)
    weights, inner = started(syncing.method, state, config.replicas).weights, state.inner
    state = state._replace(inner=None, progress=None)
    under_way: list[tuple[int, Any, Any, Any]] = []
    done = sent_bytes = 0

    def arrive(step: int) -> None:
        nonlocal state, weights
        while under_way and under_way[0][0] <= step:
            _, number, *trees = under_way.pop(0)
            anchor, receiver, weights = syncing.receive(rates, number, state, weights, *trees)
            state = state._replace(anchor=anchor, receiver=receiver)

    for step in range(1, config.steps + 1):
        if not (due := _due(config, step)) and not (under_way and under_way[0][0] == step):
            continue
        if done % length == 0:
            batches = reader.read(done * config.data.batch_size, length)
        span = np.int32(done % length), np.int32(done % length + step - done)
        weights, inner, losses = stepping.step_all(rates.inner, weights, inner, batches, *span)
        if not np.isfinite(losses).all():
            return None, sent_bytes
        done = step
        arrive(step)
        for number in due:
            average, sender, sent = syncing.send(rates, np.int32(number), state, weights)
            state, sent_bytes = state._replace(sender=sender), sent_bytes + sizes[number]
            under_way.append((min(step + late, config.steps), np.int32(number), average, sent))
            arrive(step)
    loss = HeldOut(corpus, stepping).metrics(state.anchor)["val_loss"]
    limit = config.log.max_loss or 3 * math.log(stepping.model.vocab_size)
    return (loss if loss <= limit else None), sent_bytes
