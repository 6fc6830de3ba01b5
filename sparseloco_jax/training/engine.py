"""The compiled programs of a run, and the shardings of their state."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import lax
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import sparseloco_jax as sl
from sparseloco_jax import models
from sparseloco_jax.models.config import param_shapes
from sparseloco_jax.training.config import Config
from sparseloco_jax.training.methods import build_method
from sparseloco_jax.training.state import TrainState, new_state, per_replica, state_shapes
from sparseloco_jax.transforms import rounds
from sparseloco_jax.transforms.per_shard import aligned_spec, state_specs

SHARED, PRIVATE = P(), P("replica")
BATCHES = P("replica", None, None, "fsdp")
"""Of tokens shaped [replica, step, part, sequence, position]."""

_CPU_OPTIONS = {
    # The default order syncs all leaves at once, and so holds a dense copy of each.
    "xla_cpu_scheduler_type": "CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED",
    # CPU devices are threads that share cores, so one may reach a collective long after another.
    "xla_cpu_collective_call_terminate_timeout_seconds": 86_400,
    "xla_cpu_collective_call_warn_stuck_seconds": 3_600,
    "xla_cpu_collective_timeout_seconds": 86_400,
}


class Tally(NamedTuple):
    """A replica's steps in this round so far."""

    loss: jax.Array
    """The sum over the finite steps."""
    finite_steps: jax.Array
    healthy: jax.Array

    @classmethod
    def zero(cls) -> "Tally":
        return cls(jnp.zeros(()), jnp.zeros(()), jnp.array(True))

    def add(self, loss: jax.Array, finite: jax.Array) -> "Tally":
        counted = finite & jnp.isfinite(loss)
        steps = self.finite_steps + counted.astype(jnp.float32)
        return Tally(self.loss + jnp.where(counted, loss, 0), steps, self.healthy & counted)


class Engine:
    """Pure functions of a config and a mesh. `round` is built from `steps` and `sync`."""

    def __init__(self, config: Config, mesh: Mesh) -> None:
        self.config, self.mesh, self.method = config, mesh, build_method(config)
        self.local_replicas = config.replicas // mesh.shape["replica"]
        self._on_cpu = mesh.devices.flat[0].platform == "cpu"
        self.sharded = mesh.shape["fsdp"] > 1
        self.axes = ("replica", "local") if self.local_replicas > 1 else ("replica",)
        self.param_specs = models.param_specs(config.model, mesh.shape["fsdp"])
        self.shapes = state_shapes(config)
        self.shardings = self._shardings()

        gather = sl.all_gather_average(self.axes, self.method.over)
        self._exchange = optax.chain(self.method.sender, gather)
        if self.sharded:
            chunk_size = config.compress.chunk_size
            self._exchange = sl.per_shard(self._exchange, self.param_specs, chunk_size)

        everywhere = NamedSharding(mesh, SHARED)
        self.round = self.jit(
            self._round, donate_argnums=0, out_shardings=(self.shardings, everywhere)
        )
        self.random_state = self.jit(self._random_state, out_shardings=self.shardings)
        self.evaluate = self.jit(self._evaluate, out_shardings=everywhere)

    def jit(self, function: Callable[..., Any], **options: Any) -> Any:
        """`jax.jit`, traced under the mesh."""

        @functools.wraps(function)
        def under_mesh(*args: Any) -> Any:
            with jax.sharding.use_abstract_mesh(self.mesh.abstract_mesh):
                return function(*args)

        compiler_options = _CPU_OPTIONS if self._on_cpu else None
        return jax.jit(under_mesh, compiler_options=compiler_options, **options)

    def _shardings(self) -> TrainState:
        params = param_shapes(self.config.model)

        def place(tree: Any, *lead: str, host: bool = False) -> Any:
            one = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape[len(lead) :], x.dtype), tree)
            kind = "pinned_host" if host else None
            return jax.tree.map(
                lambda spec: NamedSharding(self.mesh, P(*lead, *spec), memory_kind=kind),
                state_specs(one, params, self.param_specs),
            )

        shapes, offload = self.shapes, self.config.mesh.offload
        return TrainState(
            place(shapes.anchor, host=offload),
            place(shapes.inner, "replica"),
            place(shapes.sender, "replica", host=offload),
            place(shapes.receiver),
        )

    def _random_state(self, seed: jax.Array) -> TrainState:
        anchor = models.init_params(self.config.model, jax.random.key(seed))
        return new_state(self.method, anchor, self.config.replicas)

    def initial_state(self) -> TrainState:
        """The state before the first step, born in its shards."""
        config = self.config
        if config.init is None:
            return self.random_state(config.seed)
        on_device = jax.tree.map(lambda spec: NamedSharding(self.mesh, spec), self.param_specs)
        anchor = models.load_pretrained(config.init, config.model, on_device)
        return self.jit(
            lambda anchor: new_state(self.method, anchor, config.replicas),
            out_shardings=self.shardings,
        )(anchor)

    def exchange_bytes(self) -> int:
        """What one replica sends in one exchange, over all of its devices."""
        mesh, chunk_size = self.mesh.abstract_mesh, self.config.compress.chunk_size

        def shard(leaf: Any, spec: P) -> jax.ShapeDtypeStruct:
            sharding = NamedSharding(mesh, aligned_spec(spec, leaf.shape, mesh, chunk_size))
            return jax.ShapeDtypeStruct(sharding.shard_shape(leaf.shape), leaf.dtype)

        shards = jax.tree.map(shard, self.shapes.anchor, self.param_specs)
        return mesh.shape["fsdp"] * sl.payload_bytes(self.method.payloads(shards))

    def on_replicas(
        self, function: Callable[..., Any], inputs: tuple[P, ...], outputs: tuple[P, ...]
    ) -> Callable[..., Any]:
        """Runs `function` as each replica. Its arguments and results are SHARED or PRIVATE."""

        def axes(specs: tuple[P, ...]) -> tuple[int | None, ...]:
            return tuple(0 if spec == PRIVATE else None for spec in specs)

        def private(f: Callable[[Any], Any], trees: Any, specs: tuple[P, ...]) -> tuple[Any, ...]:
            pairs = zip(trees, specs, strict=True)
            return tuple(jax.tree.map(f, t) if spec == PRIVATE else t for t, spec in pairs)

        def on_devices(*args: Any) -> Any:
            if self.local_replicas > 1:
                return jax.vmap(function, axes(inputs), axes(outputs), axis_name="local")(*args)
            results = function(*private(lambda x: x[0], args, inputs))
            return private(lambda x: x[None], results, outputs)

        # Only "replica" is manual in a sharded replica, so that optimizers see whole leaves.
        # Unchecked, so that no gradient of a shared value is summed over the replicas.
        manual = {"replica"} if self.sharded else set(self.mesh.axis_names)
        return jax.shard_map(
            on_devices, in_specs=inputs, out_specs=outputs, axis_names=manual, check_vma=False
        )

    def _in_shards(self, params: Any) -> Any:
        return lax.with_sharding_constraint(params, self.param_specs) if self.sharded else params

    def _fetched(self, tree: Any) -> Any:
        return jax.device_put(tree, jax.memory.Space.Device) if self.config.mesh.offload else tree

    def _gradient(self, params: Any, tokens_AxBxT: jax.Array) -> tuple[jax.Array, Any]:
        def of_part(tokens_BxT: jax.Array) -> tuple[jax.Array, Any]:
            loss, grads = jax.value_and_grad(models.loss, 1)(self.config.model, params, tokens_BxT)
            return loss, self._in_shards(grads)

        if len(tokens_AxBxT) == 1:
            return of_part(tokens_AxBxT[0])
        zero = jnp.zeros(()), self._in_shards(optax.tree.zeros_like(params))
        total, _ = lax.scan(lambda s, t: (optax.tree.add(s, of_part(t)), None), zero, tokens_AxBxT)
        return optax.tree.scale(1 / len(tokens_AxBxT), total)

    def steps(
        self, weights: Any, inner: Any, tally: Tally, batches: jax.Array, count: jax.Array
    ) -> tuple[Any, Any, Tally]:
        """Each replica's inner steps on its first `count` batches. All else is PRIVATE."""

        def replica(weights: Any, inner: Any, tally: Tally, batches: Any, count: Any) -> Any:
            def step(i: jax.Array, carry: Any) -> Any:
                weights, inner, tally = carry
                loss, grads = self._gradient(weights, batches[i])
                updates, inner, finite = rounds.inner_step(self.method.inner, grads, inner, weights)
                weights = self._in_shards(optax.apply_updates(weights, updates))
                return weights, inner, tally.add(loss, finite)

            return lax.fori_loop(0, count, step, (self._in_shards(weights), inner, tally))

        mapped = self.on_replicas(replica, (*[PRIVATE] * 4, SHARED), (PRIVATE,) * 3)
        return mapped(weights, inner, tally, batches, count)

    def _exchanged(self, delta: Any, healthy: Any, anchor: Any, sender: Any, receiver: Any) -> Any:
        if self.local_replicas > 1 and (draws := optax.tree.get(sender, "draws")) is not None:
            # All replicas' counts are equal. Only this tells vmap that their averages are too.
            sender = optax.tree.set(sender, draws=lax.pmax(draws, "local"))
        state = sender, optax.EmptyState()
        average, (sender, _) = rounds.propose(self._exchange, delta, state, anchor, healthy)
        updates, receiver = self.method.receiver.update(average, receiver, anchor)
        anchor = self._in_shards(rounds.commit(anchor, updates))

        def moved(mean: jax.Array, new: jax.Array) -> jax.Array:
            # The anchor is always finite. But only a count that waits for it lets a CPU drop each
            # leaf's average before the next, while a TPU then holds on to them all.
            counted = (mean != 0) & jnp.isfinite(new) if self._on_cpu else mean != 0
            return jnp.sum(counted, dtype=jnp.float32)

        return anchor, sender, receiver, optax.tree.sum(jax.tree.map(moved, average, anchor))

    def sync(
        self, anchor: Any, sender: Any, receiver: Any, weights: Any, healthy: jax.Array
    ) -> tuple[Any, Any, Any, jax.Array]:
        """Propose, gather, commit: the new anchor, sender and receiver, and the entries moved."""

        def replica(anchor: Any, sender: Any, receiver: Any, weights: Any, healthy: Any) -> Any:
            delta = rounds.pseudo_gradient(anchor, weights)
            return self._exchanged(delta, healthy, anchor, sender, receiver)

        state = SHARED, PRIVATE, SHARED
        mapped = self.on_replicas(replica, (*state, PRIVATE, PRIVATE), (*state, SHARED))
        return mapped(anchor, sender, receiver, weights, healthy)

    def _synced_steps(self, state: TrainState, batches: Any, count: Any) -> Any:
        def replica(*args: Any) -> Any:
            *state, batches, count = args

            def step(i: jax.Array, carry: Any) -> Any:
                anchor, inner, sender, receiver, tally = carry
                loss, grads = self._gradient(anchor, batches[i])
                delta, inner, finite = rounds.inner_step(self.method.inner, grads, inner, anchor)
                anchor, sender, receiver, _ = self._exchanged(
                    delta, finite, anchor, sender, receiver
                )
                return anchor, inner, sender, receiver, tally.add(loss, finite)

            return lax.fori_loop(0, count, step, (*state, Tally.zero()))

        specs = SHARED, PRIVATE, PRIVATE, SHARED, PRIVATE
        *fields, tally = self.on_replicas(replica, (*specs, SHARED), specs)(*state, batches, count)
        return TrainState(*fields), tally

    def _round(
        self, state: TrainState, batches: jax.Array, count: jax.Array
    ) -> tuple[TrainState, dict[str, jax.Array]]:
        anchor, inner, sender, receiver = state
        if self.method.every_step:
            state = TrainState(self._fetched(anchor), inner, self._fetched(sender), receiver)
            state, tally = self._synced_steps(state, batches, count)
            return state, self._totals(tally, state.sender)

        weights, tally = per_replica((self._fetched(anchor), Tally.zero()), self.config.replicas)
        weights, inner, tally = self.steps(weights, inner, tally, batches, count)
        if self.config.mesh.offload:  # Or the compiler would fetch these ahead of the steps.
            anchor, sender, weights = lax.optimization_barrier((anchor, sender, weights))
        anchor, sender, receiver, moved = self.sync(
            self._fetched(anchor), self._fetched(sender), receiver, weights, tally.healthy
        )
        totals = {**self._totals(tally, sender), "moved": moved}
        return TrainState(anchor, inner, sender, receiver), totals

    def _totals(self, tally: Tally, sender: Any) -> dict[str, jax.Array]:
        """Scalars, summed over the replicas."""

        def replica(tally: Tally, sender: Any) -> Any:
            scalars = tally._asdict()
            if (error := optax.tree.get(sender, "error")) is not None:
                scalars["error_norm"] = optax.tree.norm(error)
            summed = jnp.stack([x.astype(jnp.float32) for x in scalars.values()])
            summed = functools.reduce(lax.psum, reversed(self.axes), summed)
            return (dict(zip(scalars, summed, strict=True)),)

        return self.on_replicas(replica, (PRIVATE, PRIVATE), (SHARED,))(tally, sender)[0]

    def _evaluate(self, anchor: Any, tokens_RxNxBxT: jax.Array, shares_RxN: jax.Array) -> jax.Array:
        """The sum of each batch's loss times its share."""

        def replica(anchor: Any, tokens_NxBxT: jax.Array, shares_N: jax.Array) -> Any:
            losses = lax.map(lambda t: models.loss(self.config.model, anchor, t), tokens_NxBxT)
            return (functools.reduce(lax.psum, reversed(self.axes), jnp.sum(losses * shares_N)),)

        mapped = self.on_replicas(replica, (SHARED, PRIVATE, PRIVATE), (SHARED,))
        return mapped(self._fetched(anchor), tokens_RxNxBxT, shares_RxN)[0]
