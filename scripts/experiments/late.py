"""The trainer's rounds, with the result of each sync reaching the replicas some steps late."""

import copy
from typing import Any

import jax
import numpy as np
import optax

from sparseloco_jax.models import Batch
from sparseloco_jax.training.collective import Collective
from sparseloco_jax.training.state import Progress, TrainState, started
from sparseloco_jax.training.transport import Run
from sparseloco_jax.transforms.fragments import last_step


class Late(Collective):
    """The anchor moves at once. What the sync does to a replica's weights is held back."""

    def __init__(self, run: Run, late: int) -> None:
        super().__init__(run)
        self._engine = engine = copy.copy(run.engine)
        engine.round = self._late_round
        self._steps, self._sync = engine.jit(engine.steps), engine.jit(self._held_back)
        self._totals, self._no_steps = engine.jit(engine._totals), engine.first_tally
        self._own = engine.jit(self._started)(self.state)
        self._late, self._under_way = late, list[tuple[int, Any]]()

    def _started(self, state: TrainState) -> Progress:
        return started(self._engine.method, state, self.config.replicas)

    def _held_back(self, state: TrainState, own: Progress, number: jax.Array) -> Any:
        engine, state = self._engine, state._replace(progress=None)
        state, _ = engine.fragments.switch(number, lambda part: engine.sync(state, own, part))
        restarted = state.progress or self._started(state)
        return state, optax.tree.sub(restarted.weights, own.weights)

    def _late_round(self, state: TrainState, batches: Batch, count: int, last: bool, _: Any) -> Any:
        config, tally, turn = self.config, self._no_steps, 0
        for step in range(count):
            weights, inner, tally = self._steps(
                self._own.weights, state.inner, tally, batches, step + 1, step
            )
            state, self._own = state._replace(inner=inner), self._own._replace(weights=weights)
            now = self.position.step + step + 1
            self._arrive(now)
            while turn < self._engine.syncs(count, last) and step + 1 >= min(
                last_step(turn, config.fragments, config.sync_every), count
            ):
                state, change = self._sync(state, self._own, np.int32(turn % config.fragments))
                self._under_way.append((min(now + self._late, config.steps), change))
                self._arrive(now)
                turn += 1
        return state, self._totals(tally, state.sender)

    def _arrive(self, step: int) -> None:
        while self._under_way and self._under_way[0][0] <= step:
            weights = optax.tree.add(self._own.weights, self._under_way.pop(0)[1])
            self._own = self._own._replace(weights=weights)

    def save(self) -> None:
        """A checkpoint would lack what is under way, so an interrupted run starts over."""
