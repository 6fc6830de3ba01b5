"""One replica's gradient in an inner step, and the tally of its steps."""

import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import lax
from jax.sharding import PartitionSpec as P

from sparseloco_jax.models import Batch, Label
from sparseloco_jax.models.sharding import DATA, constrained
from sparseloco_jax.models.trainable import Trainable
from sparseloco_jax.training.config import Config
from sparseloco_jax.training.mesh import MeshLayout
from sparseloco_jax.transforms.method import Method

Scalars = dict[str, jax.Array]


class Tally(NamedTuple):
    """A replica's steps in this round so far."""

    sums: Scalars
    """The loss, the gradient's norm, and the model's own scalars, each times its step's weight."""
    weight: jax.Array
    """Of the finite steps. That of one is the share of its predictions that count."""
    finite_steps: jax.Array
    healthy: jax.Array

    def add(self, scalars: Scalars, batch: Batch, finite: jax.Array) -> "Tally":
        weight = 1.0 if batch.counted is None else jnp.mean(batch.counted, dtype=jnp.float32)
        finite &= jnp.isfinite(scalars["loss"])
        sums, total = jax.tree.map(
            lambda s, x: s + jnp.where(finite, weight * x, 0),
            (self.sums, self.weight),
            (scalars, 1.0),
        )
        return Tally(sums, total, self.finite_steps + finite, self.healthy & finite)

    def means(self) -> dict[str, float]:
        """As metrics, from numbers on the host: NaN if no step was finite, none if none counted."""
        if self.finite_steps and not self.weight:
            return {}
        weight = float(self.weight) or math.nan
        means = {name: float(total) / weight for name, total in self.sums.items()}
        return {"train_loss": means.pop("loss"), **means}


def nth(batches: Batch, number: Any) -> Batch:
    return jax.tree.map(lambda x: x[number], batches)


def _placed(tree: Any, specs: Any) -> Any:
    return jax.tree.map(lambda x, spec: constrained(x, *spec), tree, specs)


def step_in_place(method: Method, grads: Any, state: Any, weights: Any) -> tuple[Any, Any, Any]:
    """`method.step`, computed twice: first only to see whether it is finite.

    Or the new state would wait for that answer beside the old one, and take as much memory again.
    """
    finite = method.step(grads, state, weights)[2]
    return method.step(*lax.optimization_barrier((grads, state, weights, finite)))


def adds_in_place(config: Config, layout: MeshLayout) -> bool:
    """Whether each layer adds its gradient to the sum, so that a part's is never held whole.

    Every stack must then go straight into the loop over the layers: JAX mixes up a loop's
    gradients if only some are added in place, and cannot `vmap` such a loop. And the weights must
    have the type of the sum.
    """
    model = config.model
    straight = not (model.factory or config.lora.rank or config.freeze or len(model.stacks) > 1)
    wide = layout.ways.data == 1 or model.dtype == "float32"
    return straight and wide and config.replicas == layout.groups


class Gradient:
    """The loss of one replica and its gradient, to be traced under the mesh."""

    def __init__(self, config: Config, model: Trainable, layout: MeshLayout) -> None:
        self._config, self._model, self._ways = config, model, (ways := layout.ways)
        self._in_place = adds_in_place(config, layout) and model is config.trainable
        self._specs, self._frozen_specs = model.specs(ways), model.frozen_specs(ways)

    def loss(self, params: Any, batch: Batch, frozen: Any) -> tuple[jax.Array, Scalars]:
        if frozen is None and self._model.frozen_shapes is not None:
            raise TypeError("This run has frozen weights. Give `steps` the engine's `frozen`.")
        objective, scalars = self._model.loss(params, batch, _placed(frozen, self._frozen_specs))
        return objective, jax.tree.map(jnp.float32, {"loss": objective, **scalars})

    @functools.cached_property
    def _scalars(self) -> list[str]:
        shape, model = (self._config.microbatch, self._config.data.sequence_length + 1), self._model
        batch = Batch(jax.ShapeDtypeStruct(shape, jnp.int32))
        return list(jax.eval_shape(self.loss, model.shapes, batch, model.frozen_shapes)[1])

    def no_steps(self) -> Tally:
        sums = dict.fromkeys([*self._scalars, "grad_norm"], jnp.zeros(()))
        return Tally(sums, jnp.zeros(()), jnp.zeros(()), jnp.array(True))

    def __call__(self, params: Any, parts: Batch, frozen: Any) -> tuple[Scalars, Any]:
        """Of the mean over all predictions of a batch, whose first axis is its parts."""
        if self._ways.data > 1:
            scalars, grads = self._across_data(params, parts, frozen)
        elif len(parts.tokens) > 1:
            scalars, grads = self._summed(params, parts, frozen, parts.predictions)
        else:
            grads, scalars = jax.grad(self.loss, has_aux=True)(params, nth(parts, 0), frozen)
        grads = _placed(grads, self._specs)
        with jax.named_scope("optimizer"):
            return {**scalars, "grad_norm": optax.tree.norm(grads)}, grads

    def _summed(self, params: Any, parts: Batch, frozen: Any, predictions: Any) -> Any:
        """Each part weighs its share of all the `predictions`."""

        def add(totals: Any, part: Batch) -> tuple[Any, None]:
            share, (sums, grads) = part.predictions / predictions.clip(1), totals
            loss = functools.partial(self.loss, batch=part, frozen=frozen)
            objective, backward, scalars = jax.vjp(loss, params, has_aux=True)
            slope = share.astype(objective.dtype)
            if self._in_place:
                places = jax.tree.map(jax.new_ref, grads)
                backward.with_refs(places)(slope)  # type: ignore[attr-defined]
                grads = jax.tree.map(jax.freeze, places)
            else:
                grads = optax.tree.add(grads, *backward(slope))
            return (optax.tree.add_scale(sums, share, scalars), _placed(grads, self._specs)), None

        zeros = _placed(optax.tree.zeros_like(params, jnp.float32), self._specs)
        return lax.scan(add, (dict.fromkeys(self._scalars, jnp.zeros(())), zeros), parts)[0]

    def _across_data(self, params: Any, parts: Batch, frozen: Any) -> Any:
        """Weights cross the axis "data" before the first part, and gradients after the last."""
        model = self._config.model

        def travelling(leaf: jax.Array, label: Label) -> jax.Array:
            """Only of a built-in model is it known that it would round its matrices so."""
            return leaf.astype(model.dtype) if label.matrix_axes and not model.factory else leaf

        def on_each(params: Any, *others: Any) -> Any:
            return jax.tree.map(
                lambda x: x[None], self._summed(_placed(params, self._specs), *others)
            )

        params = _placed(jax.tree.map(travelling, params, self._model.labels), self._specs)
        each = jax.shard_map(
            on_each,
            in_specs=(P(), P(None, DATA), P(), P()),
            out_specs=P(DATA),
            axis_names={DATA},
            check_vma=False,
        )(params, parts, frozen, parts.predictions)
        return jax.tree.map(lambda x: x.sum(axis=0), each)
