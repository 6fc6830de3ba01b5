"""How close a replica's own accumulators are to DiLoCo's global one."""

from typing import Any

import jax
import jax.numpy as jnp
import optax

import sparseloco_jax as sl
from sparseloco_jax.training.collective import Collective
from sparseloco_jax.training.state import TrainState, per_replica, started
from sparseloco_jax.training.transport import Run
from sparseloco_jax.transforms.method import errors

MOMENTUM = 0.9


def _cosine(a: Any, b: Any) -> jax.Array:
    return optax.tree.vdot(a, b) / jnp.maximum(optax.tree.norm(a) * optax.tree.norm(b), 1e-30)


def _mean(tree: Any) -> Any:
    return jax.tree.map(lambda x: x.mean(0), tree)


def cosines(local: Any, error: Any) -> dict[str, jax.Array]:
    """Against the global accumulator, which by linearity is the mean of the local ones."""
    overall = _mean(local)
    sparse = jax.vmap(lambda tree: sl.decode(sl.chunked_top_k().update(tree, ())[0]))(local)
    found = {}
    for name, trees in (("local", local), ("local_top_k", sparse), ("error", error)):
        if trees is not None:
            found[f"cosine_{name}"] = jax.vmap(_cosine, (0, None))(trees, overall).mean()
            found[f"cosine_{name}_averaged"] = _cosine(_mean(trees), overall)
    return found


class WithCosines(Collective):
    """Takes each round's steps twice: once to see the pseudo-gradients, and once for real."""

    def __init__(self, run: Run) -> None:
        super().__init__(run)
        engine, replicas = run.engine, run.config.replicas
        placed = jax.tree.map(
            lambda spec: jax.NamedSharding(engine.mesh, jax.P("replica", *spec)), engine.param_specs
        )
        self._local = engine.jit(
            lambda: per_replica(optax.tree.zeros_like(engine.shapes.anchor), replicas),
            out_shardings=placed,
        )()
        self._accumulate = engine.jit(self._accumulated, out_shardings=placed)
        self._cosines = engine.jit(cosines)

    def _accumulated(self, local: Any, state: TrainState, batches: Any, steps: Any) -> Any:
        start, _ = started(self._engine.method, state, self.config.replicas)
        tally = self._engine.no_steps()
        end, _, _ = self._engine.steps(start, state.inner, tally, batches, steps)
        return jax.tree.map(lambda m, a, b: MOMENTUM * m + a - b, local, start, end)

    def round(self) -> dict[str, Any]:
        steps = min(self.config.sync_every, self.config.steps - self.position.step)
        self._local = self._accumulate(self._local, self.state, self._next, steps)
        metrics = super().round()
        found = self._cosines(self._local, next(iter(errors(self.state.sender)), None))
        return metrics | jax.tree.map(float, found)

    def save(self) -> None:
        """A checkpoint would lack the accumulators, so an interrupted run starts over."""
