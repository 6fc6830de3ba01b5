"""SparseLoCo in Tunix's supervised trainer, through the methods that it lets a subclass define.

The model that Tunix holds is the anchor, so it evaluates, saves and exports that. The replicas'
weights are part of the optimizer's state, and frozen weights stay in the model alone.
"""

import dataclasses
import functools
import inspect
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from flax import nnx
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P
from tunix.sft import peft_trainer, utils

from sparseloco_jax.frameworks.vmapped import for_vmap
from sparseloco_jax.transforms import arguments, presets
from sparseloco_jax.transforms.local_steps import LocalStepsState
from sparseloco_jax.transforms.per_shard import state_specs
from sparseloco_jax.transforms.replicas import unstacked

_AXIS = "replica"
_OF_TUNIX = inspect.signature(peft_trainer.PeftTrainer).parameters


class _ReplicasState(NamedTuple):
    weights: Any
    optimizer: LocalStepsState


def _spec(x: jax.Array) -> P:
    return x.sharding.spec if isinstance(x.sharding, NamedSharding) else P()


def _stacked_variables(make: Callable[[Any], Any], params: Any, mesh: Mesh, kind: type) -> Any:
    """`make(params)` for each replica. Tunix shards and restores a variable by its annotation."""

    def for_each(params: Any) -> Any:
        return jax.vmap(make, in_axes=None, axis_size=mesh.shape[_AXIS])(params)

    specs = state_specs(jax.eval_shape(make, params), params, jax.tree.map(_spec, params))
    shardings = jax.tree.map(lambda spec: NamedSharding(mesh, P(_AXIS, *spec)), specs)
    return jax.tree.map(
        lambda x, placed: kind(x, out_sharding=tuple(placed.spec), eager_sharding=False),
        jax.jit(for_each, out_shardings=shardings)(params),
        shardings,
    )


def _as_weights(anchors: jax.Array, weights: jax.Array) -> jax.Array:
    return unstacked(_AXIS, anchors).astype(weights.dtype)


def _dealt(replicas: int, x: jax.Array) -> jax.Array:
    if not jnp.ndim(x):
        return jnp.broadcast_to(x, replicas)
    if len(x) % replicas:
        raise ValueError(f"A batch of {len(x)} cannot be shared out among {replicas} replicas.")
    return x.reshape(replicas, -1, *x.shape[1:])


def _joined(outputs: Any) -> Any:
    """The replicas' outputs as those of one batch: scalars are averaged, by weight if they can."""

    def join(x: Any) -> Any:
        if utils.is_weighted_metric(x):
            return jax.tree.map(lambda part: part.sum(0), x)
        return x.mean() if x.ndim == 1 else x.reshape(-1, *x.shape[2:])

    return jax.tree.map(join, outputs, is_leaf=utils.is_weighted_metric)


class SparseLoCoTrainer(peft_trainer.PeftTrainer):
    """A `PeftTrainer` with a replica at each place of the mesh's axis "replica".

    It takes the arguments of `PeftTrainer`, the model's `mesh`, and the options of `sl.sparseloco`.
    """

    grad_accumulator: peft_trainer.GradientAccumulator

    def __init__(
        self,
        model: nnx.Module,
        optimizer: optax.GradientTransformation,
        training_config: peft_trainer.TrainingConfig,
        *args: Any,
        mesh: Mesh,
        sync_every: int = 15,
        **options: Any,
    ) -> None:
        if _AXIS not in mesh.auto_axes:
            raise ValueError(f"The mesh needs an automatic axis named {_AXIS!r}, unlike {mesh}.")
        arguments.check_integer("sync_every", sync_every, 1)
        if (training_config.max_steps or 0) % sync_every:
            raise ValueError(
                f"The steps after the last sync would not reach the model. Make max_steps "
                f"({training_config.max_steps}) a multiple of sync_every ({sync_every})."
            )
        of_tunix = {name: options.pop(name) for name in _OF_TUNIX if name in options}
        self._mesh, self._sync_every = mesh, sync_every
        self._wrt = nnx.LoRAParam if utils.is_lora_enabled(model) else nnx.Param
        params = nnx.as_pure(nnx.state(model, self._wrt))
        self._specs = jax.tree.map(_spec, params)
        options = {"steps": training_config.max_steps or None} | options
        tx = presets.sparseloco(optimizer, sync_every, _AXIS, param_specs=self._specs, **options)
        self._tx = for_vmap(tx, mesh, _AXIS)

        def init(_: Any) -> Any:
            return _stacked_variables(
                lambda p: _ReplicasState(p, tx.init(p)), params, mesh, nnx.Variable
            )

        rows, *others = training_config.data_sharding_axis or (None,)
        rows = _AXIS, *(name for name in jax.tree.leaves(rows) if name != _AXIS)
        config = dataclasses.replace(training_config, data_sharding_axis=(rows, *others))
        super().__init__(model, self._tx._replace(init=init), config, *args, **of_tunix)
        if jax.tree.leaves(self.grad_accumulator.grads):
            weights = _stacked_variables(lambda p: p, params, mesh, self._wrt)
            self.grad_accumulator = peft_trainer.GradientAccumulator(weights, self._wrt)
        self.grad_accumulator.denom.set_value(jnp.zeros(mesh.shape[_AXIS]))

    def create_train_step_fn(self) -> Callable[..., Any]:
        own_step = super().create_train_step_fn()
        frozen_specs = jax.tree.map(_spec, nnx.state(self.model, self._wrt, nnx.Param)[1])

        def train_step(
            model: Any, optimizer: Any, grad_accumulator: Any, inputs: Any, is_update_step: Any
        ) -> Any:
            graph, *parts = nnx.split(model, self._wrt, nnx.Param, ...)
            trained, frozen, rest = parts
            summing, sums = nnx.split(grad_accumulator)

            @functools.partial(jax.vmap, out_axes=(0, None), spmd_axis_name=_AXIS)
            def replica(state: _ReplicasState, frozen: Any, sums: Any, inputs: Any) -> Any:
                model = nnx.merge(graph, trained, frozen, rest, copy=True)
                nnx.update(model, state.weights)
                tx = self._tx._replace(init=lambda _: state.optimizer)
                optimizer = nnx.Optimizer(model, tx, wrt=self._wrt)
                accumulator = nnx.merge(summing, sums, copy=True)
                outputs = own_step(model, optimizer, accumulator, inputs, is_update_step)
                state = _ReplicasState(nnx.state(model, self._wrt), optimizer.opt_state)
                private = nnx.as_pure(state), nnx.state(accumulator), outputs
                return private, nnx.state(model, nnx.Not(nnx.Param))

            inputs = jax.tree.map(functools.partial(_dealt, self._mesh.shape[_AXIS]), inputs)
            # Were they shared, the compiler might split their work among the replicas.
            frozen = jax.tree.map(self._for_each, frozen, frozen_specs)
            state = nnx.as_pure(optimizer.opt_state)
            (state, sums, outputs), counts = replica(state, frozen, sums, inputs)
            anchor = jax.tree.map(_as_weights, state.optimizer.anchor, state.weights)
            nnx.update(model, counts, jax.tree.map(self._placed, anchor, self._specs))
            nnx.update(optimizer.opt_state, nnx.state(state))
            optimizer.step[...] += is_update_step
            nnx.update(grad_accumulator, sums)
            # Left to itself, the compiler would gather the sums of gradients from all replicas.
            for node in (optimizer, grad_accumulator):
                state = nnx.state(node)
                nnx.update(node, jax.tree.map(self._placed, state, nnx.get_partition_spec(state)))
            loss, aux, grad_norm = _joined(outputs)
            if isinstance(aux, utils.LossOutput):
                loss = aux.primary_loss.compute()
            return loss, aux, grad_norm

        return train_step

    def _placed(self, x: jax.Array, spec: P) -> jax.Array:
        return jax.lax.with_sharding_constraint(x, NamedSharding(self._mesh, spec))

    def _for_each(self, x: jax.Array, spec: P) -> jax.Array:
        copies = jnp.broadcast_to(x, (self._mesh.shape[_AXIS], *x.shape))
        return self._placed(copies, P(_AXIS, *spec))

    def _try_get_learning_rate(self) -> Any:
        rates = utils.try_get_learning_rate(self.optimizer.opt_state.optimizer.inner)
        return None if rates is None else rates.addressable_data(0)[0]

    def close(self) -> None:
        super().close()
        if left := self.train_steps % self._sync_every:
            warnings.warn(
                f"The data ended {left} steps into a round. Those steps are in the checkpoint, and "
                "not yet in the model.",
                RuntimeWarning,
                stacklevel=2,
            )
