"""The compiled programs of a run, and the shardings of their state."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import sparseloco_jax as sl
from sparseloco_jax.compress.payload import is_compressed
from sparseloco_jax.models import Batch, Model
from sparseloco_jax.models.sharding import Ways
from sparseloco_jax.models.trainable import Trainable, on_mesh
from sparseloco_jax.training import compiler, links
from sparseloco_jax.training.config import Config
from sparseloco_jax.training.mesh import MeshLayout
from sparseloco_jax.training.methods import build_method
from sparseloco_jax.training.state import (
    Progress,
    TrainState,
    laid_out,
    new_state,
    per_replica,
    started,
    state_shapes,
)
from sparseloco_jax.training.step import Gradient, Tally, nth, step_in_place
from sparseloco_jax.transforms.compressors import RandomKState
from sparseloco_jax.transforms.fragments import WHOLE, Fragment, Fragments, last_step
from sparseloco_jax.transforms.method import Method, errors, map_states
from sparseloco_jax.transforms.per_shard import aligned_spec, state_specs

SHARED, PRIVATE = P(), P("replica")


class Engine:
    """Pure functions of a model and a method on a mesh. `round` is `steps` and `sync` in turn."""

    def __init__(
        self,
        config: Config,
        mesh: Mesh,
        model: Model | None = None,
        method: Method | None = None,
        frozen: Any = None,
    ) -> None:
        """The model and the method are by default those that `config` names."""
        self.config, self.mesh = config, mesh
        self.model = Trainable(model) if model else config.trainable
        self.frozen = frozen
        """The weights that are not trained. A program must take them as an argument."""
        self.method = method or build_method(config)
        self.fragments = Fragments(self.model.shapes, self.method.fragments)
        self.local_replicas = config.replicas // mesh.shape["replica"]
        self._platform, self.ways = mesh.devices.flat[0].platform, Ways.of(mesh)
        self._on_cpu, self.sharded = self._platform == "cpu", self.ways.devices > 1
        self.axes = ("replica", "local") if self.local_replicas > 1 else ("replica",)
        self.param_specs = self.model.specs(self.ways)
        self.gradient = Gradient(config, self.model, MeshLayout.of(mesh))
        self.shapes = state_shapes(self.method, self.model.shapes, config.replicas)
        self.shardings = self._shardings()

        everywhere, private = NamedSharding(mesh, SHARED), NamedSharding(mesh, PRIVATE)
        weights = jax.tree.map(lambda s: NamedSharding(mesh, P("replica", *s)), self.param_specs)
        self._progress_shardings = Progress(weights, private)
        self.stretch = self.jit(
            self._stretch,
            donate_argnums=1,
            keep_unused=True,  # So that the compiler's account of memory has the whole state.
            out_shardings=(self.shardings.inner, self._progress_shardings, private),
        )
        self.exchange = self.jit(
            self._exchange,
            donate_argnums=(0, 1) if self.method.fragments > 1 else 0,
            out_shardings=(self.shardings, everywhere, everywhere),
        )
        self.synced_round = self.jit(
            self._synced_round, donate_argnums=0, out_shardings=(self.shardings, everywhere)
        )
        self.random_state = self.jit(self._random_state, out_shardings=self.shardings)
        self.weighted_loss = self.jit(self._weighted_loss, out_shardings=everywhere)

    def jit(self, function: Callable[..., Any], **options: Any) -> Any:
        """`jax.jit`, traced under the mesh."""

        @functools.wraps(function)
        def under_mesh(*args: Any) -> Any:
            with jax.sharding.use_abstract_mesh(self.mesh.abstract_mesh):
                return function(*args)

        compiler_options = compiler.options(self._platform)
        return jax.jit(under_mesh, compiler_options=compiler_options, **options)

    def _shardings(self) -> TrainState:
        def place(tree: Any, *lead: str, host: bool = False) -> Any:
            one = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape[len(lead) :], x.dtype), tree)
            kind = "pinned_host" if host else None
            return jax.tree.map(
                lambda spec: NamedSharding(self.mesh, P(*lead, *spec), memory_kind=kind),
                state_specs(one, self.model.shapes, self.param_specs),
            )

        shapes, offload = self.shapes, self.config.mesh.offload
        return TrainState(
            place(shapes.anchor, host=offload),
            place(shapes.inner, "replica"),
            place(shapes.sender, "replica", host=offload),
            place(shapes.receiver),
            place(shapes.progress, "replica"),
        )

    def _random_state(self, seed: jax.Array) -> TrainState:
        anchor = self.model.trained_of(self.model.whole.init(jax.random.key(seed)), seed)
        return new_state(self.method, anchor, self.config.replicas)

    def state_from(self, anchor: Any) -> TrainState:
        """The state before the first step."""
        return self.jit(
            lambda anchor: new_state(self.method, anchor, self.config.replicas),
            out_shardings=self.shardings,
        )(anchor)

    def exchange_bytes(self, number: int = 0) -> int:
        return self.traffic(number).sent

    def traffic(self, number: int = 0) -> links.Traffic:
        """That of one replica for one fragment, over all of its devices."""
        mesh, chunk_size = self.mesh.abstract_mesh, self.config.compress.chunk_size

        def shard(leaf: Any, spec: P) -> jax.ShapeDtypeStruct:
            sharding = NamedSharding(mesh, aligned_spec(spec, leaf.shape, mesh, chunk_size))
            return jax.ShapeDtypeStruct(sharding.shard_shape(leaf.shape), leaf.dtype)

        def from_all(leaf: Any, shard: Any, sent: Any) -> list[Any]:
            """Devices that hold the same payload each send a share of it."""
            return [sent] * (
                leaf.size // max(shard.size, 1) if is_compressed(sent) else self.ways.devices
            )

        pieces = jax.eval_shape(self.fragments[number].take, self.model.shapes)
        shards = jax.tree.map(shard, pieces, self.param_specs)
        sent = jax.tree.map(from_all, pieces, shards, self.method.payloads(shards))
        return links.traffic(sent, self.method.keep, self.config.replicas)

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

    def _summed(self, x: jax.Array) -> jax.Array:
        return functools.reduce(lax.psum, reversed(self.axes), x)

    def no_steps(self) -> Tally:
        """Each replica's tally at the start of a round."""
        return per_replica(self.gradient.no_steps(), self.config.replicas)

    def steps(
        self,
        weights: Any,
        inner: Any,
        tally: Tally,
        batches: Batch,
        end: Any,
        first: Any = 0,
        frozen: Any = None,
    ) -> tuple[Any, Any, Tally]:
        """Each replica's inner steps on its batches from `first` to `end`. Its state is PRIVATE."""
        # Only AdamW is cheap enough to repeat, and a CPU is seldom short of memory.
        twice = self.config.inner.optimizer == "adamw" and not self._on_cpu
        optimize = step_in_place if twice else Method.step

        def replica(weights: Any, inner: Any, tally: Tally, batches: Batch, shared: Any) -> Any:
            first, end, frozen = shared

            def step(i: jax.Array, carry: Any) -> Any:
                weights, inner, tally = carry
                scalars, grads = self.gradient(weights, batch := nth(batches, i), frozen)
                with jax.named_scope("optimizer"):
                    updates, inner, finite = optimize(self.method, grads, inner, weights)
                    weights = self._in_shards(optax.apply_updates(weights, updates))
                return weights, inner, tally.add(scalars, batch, finite)

            return lax.fori_loop(first, end, step, (self._in_shards(weights), inner, tally))

        mapped = self.on_replicas(replica, (*[PRIVATE] * 4, SHARED), (PRIVATE,) * 3)
        return mapped(weights, inner, tally, batches, (jnp.int32(first), jnp.int32(end), frozen))

    def _gathering(self) -> Method:
        """The method, with a sender that goes on to gather and average the payloads."""
        method, sender = self.method, optax.with_extra_args_support(self.method.sender)
        gather = sl.all_gather_average(self.axes, method.over)

        def update(delta: Any, state: Any, anchor: Any = None, **extra: Any) -> tuple[Any, Any]:
            if self.local_replicas > 1:
                # All replicas' draws are equal. Only this tells vmap that their averages are too.
                state = map_states(RandomKState, lambda s: lax.pmax(s, "local"), state)
            payloads, state = sender.update(delta, state, anchor, **extra)
            return gather.update(payloads, (), anchor, **extra)[0], state

        exchange = optax.GradientTransformationExtraArgs(sender.init, update)
        if method.keep:
            exchange = sl.thinned_average(sender, method.keep, self.axes, method.over)
        if self.sharded:
            exchange = sl.per_shard(exchange, self.param_specs, self.config.compress.chunk_size)
        if method.stride is not None:
            exchange = sl.strided(exchange, method.stride, self.axes)
        return method._replace(sender=exchange)

    @jax.named_scope("sync")
    def sync(
        self, state: TrainState, progress: Progress, fragment: Fragment = WHOLE
    ) -> tuple[TrainState, jax.Array]:
        """Propose, gather, commit: the new state, and the number of entries that moved."""
        method = self._gathering()

        def moved(mean: jax.Array, new: jax.Array) -> jax.Array:
            # Only a count that waits for the anchor lets a CPU drop each leaf's average before
            # the next, while a TPU then holds on to them all.
            counted = (mean != 0) & jnp.isfinite(new) if self._on_cpu else mean != 0
            return jnp.sum(counted, dtype=jnp.float32)

        def replica(anchor: Any, sender: Any, receiver: Any, own: Progress, number: Any) -> Any:
            part = fragment._replace(number=number)
            average, sender = method.propose(anchor, own.weights, sender, own.healthy[number], part)
            anchor, receiver = method.commit(anchor, average, receiver, part)
            anchor = self._in_shards(anchor)
            weights = self._in_shards(method.restart(anchor, sender, own.weights, part))
            own = Progress(weights, own.healthy.at[number].set(True))
            total = optax.tree.sum(jax.tree.map(moved, average, part.take(anchor)))
            return anchor, sender, receiver, own if method.fragments > 1 else None, total

        specs = SHARED, PRIVATE, SHARED, PRIVATE, SHARED
        anchor, sender, receiver, progress, total = self.on_replicas(replica, specs, specs)(
            state.anchor, state.sender, state.receiver, progress, jnp.int32(fragment.number)
        )
        return TrainState(anchor, state.inner, sender, receiver, progress), total

    def _against_others(self, batch: Batch, scalars: dict[str, jax.Array]) -> jax.Array:
        """The factor that makes the healthy replicas' mean gradient the mean over their tokens."""
        own = jnp.isfinite(scalars["grad_norm"]) * jnp.stack([batch.predictions, 1])
        predictions, replicas = self._summed(own)
        return batch.predictions * replicas / predictions.clip(1)

    def _synced_steps(self, state: TrainState, batches: Batch, count: Any, frozen: Any) -> Any:
        method = self._gathering()

        def replica(*args: Any) -> Any:
            *carry, batches, (count, frozen) = args

            def step(i: jax.Array, carry: Any) -> Any:
                anchor, inner, sender, receiver, tally = carry
                scalars, grads = self.gradient(anchor, batch := nth(batches, i), frozen)
                if batch.counted is not None:
                    grads = optax.tree.scale(self._against_others(batch, scalars), grads)
                with jax.named_scope("optimizer"):
                    delta, inner, finite = method.step(grads, inner, anchor)
                with jax.named_scope("sync"):
                    average, sender = method.send(delta, sender, anchor, finite)
                with jax.named_scope("optimizer"):
                    anchor, receiver = method.commit(anchor, average, receiver)
                tally = tally.add(scalars, batch, finite)
                return self._in_shards(anchor), inner, sender, receiver, tally

            return lax.fori_loop(0, count, step, tuple(carry))

        specs = SHARED, PRIVATE, PRIVATE, SHARED, PRIVATE
        mapped = self.on_replicas(replica, (*specs, PRIVATE, SHARED), specs)
        *fields, tally = mapped(*state[:4], self.no_steps(), batches, (count, frozen))
        return TrainState(*fields), tally

    def _on_device(self, state: TrainState) -> TrainState:
        return state._replace(
            anchor=self._fetched(state.anchor), sender=self._fetched(state.sender)
        )

    def _stretch(
        self,
        held: TrainState,
        own: tuple[Any, Any],
        before: Tally,
        batches: Batch,
        span: Any,
        frozen: Any,
    ) -> tuple[Any, Progress, Tally]:
        """The steps between two syncs. `own` is the inner state and the progress, which change."""
        (inner, progress), (first, end) = own, span
        progress = progress or started(self.method, self._on_device(held), self.config.replicas)
        fresh = before._replace(healthy=jnp.ones_like(before.healthy))
        weights, inner, tally = self.steps(
            progress.weights, inner, fresh, batches, end, first, frozen
        )
        progress = Progress(weights, progress.healthy & tally.healthy[:, None])
        return inner, progress, tally._replace(healthy=before.healthy & tally.healthy)

    def _exchange(self, state: TrainState, progress: Progress, tally: Tally, number: Any) -> Any:
        state = self._on_device(state)
        if self.method.fragments == 1:
            state, moved = self.sync(state, progress)
        else:
            state, moved = self.fragments.switch(
                number, lambda part, state, own: self.sync(state, own, part), state, progress
            )
        return state, self._totals(tally, state.sender), moved

    def _synced_round(self, state: TrainState, batches: Batch, count: Any, frozen: Any) -> Any:
        state, tally = self._synced_steps(self._on_device(state), batches, count, frozen)
        return state, self._totals(tally, state.sender)

    def syncs(self, count: int, last: bool) -> int:
        """In a round of `count` steps. A run's last round syncs early fragments once more."""
        fragments = self.method.fragments
        return fragments + last * ((count - 1) * fragments // self.config.sync_every)

    def round(
        self,
        state: TrainState,
        batches: Batch,
        count: int,
        last: bool = False,
        watch: Callable[[str, Any], None] = lambda *_: None,
    ) -> tuple[TrainState, dict[str, Any]]:
        """The next state, and scalars that are summed over the replicas. It waits for no device.

        Steps and syncs are programs of their own, so that each can be timed: `watch` is given
        "compute" or "sync", and arrays that are ready when that program ends.
        """
        if self.method.every_step:
            return self.synced_round(state, batches, np.int32(count), self.frozen)
        fragments, length, tally, moved = self.method.fragments, self.config.sync_every, None, []
        for turn in range(self.syncs(count, last)):
            span = [np.int32(min(last_step(n, fragments, length), count)) for n in (turn - 1, turn)]
            held, own = state._replace(inner=None, progress=None), (state.inner, state.progress)
            inner, progress, tally = self.stretch(
                held, own, tally or self.first_tally, batches, span, self.frozen
            )
            watch("compute", tally)
            number = np.int32(turn % fragments)
            state, totals, more = self.exchange(held._replace(inner=inner), progress, tally, number)
            del progress  # Or these weights would outlive the next steps' start.
            watch("sync", totals)
            moved.append(more)
        return state, {**totals, "moved": moved[:fragments]}

    @functools.cached_property
    def first_tally(self) -> Tally:
        """`no_steps`, on the devices."""
        return self.jit(self.no_steps, out_shardings=NamedSharding(self.mesh, PRIVATE))()

    def lowered(self, batches: Batch) -> dict[str, jax.stages.Lowered]:
        """The programs that `round` runs, by the names that it gives to `watch`."""
        state, private = laid_out(self.shapes, self.shardings), NamedSharding(self.mesh, PRIVATE)
        specs = self.model.frozen_specs(self.ways)
        frozen = laid_out(self.model.frozen_shapes, on_mesh(self.mesh, specs))
        if self.method.every_step:
            return {"compute": self.synced_round.lower(state, batches, np.int32(0), frozen)}
        tally = jax.eval_shape(self.no_steps)
        tally = laid_out(tally, jax.tree.broadcast(private, tally))
        progress = jax.eval_shape(
            lambda s: started(self.method, s, self.config.replicas), self.shapes
        )
        progress = laid_out(progress, self._progress_shardings)
        held, own = state._replace(inner=None, progress=None), (state.inner, state.progress)
        return {
            "compute": self.stretch.lower(held, own, tally, batches, [np.int32(0)] * 2, frozen),
            "sync": self.exchange.lower(
                state._replace(progress=None), progress, tally, np.int32(0)
            ),
        }

    def _totals(self, tally: Tally, sender: Any) -> dict[str, Any]:
        def replica(tally: Tally, sender: Any) -> Any:
            totals: dict[str, Any] = {"tally": tally}
            if buffers := errors(sender):
                totals["error_norm"] = optax.tree.norm(buffers)
            scalars, structure = jax.tree.flatten(totals)
            summed = self._summed(jnp.stack([x.astype(jnp.float32) for x in scalars]))
            return (jax.tree.unflatten(structure, summed),)

        return self.on_replicas(replica, (PRIVATE, PRIVATE), (SHARED,))(tally, sender)[0]

    def evaluate(self, anchor: Any, batches_RxN: Batch, shares_RxN: jax.Array) -> jax.Array:
        """The sum of each batch's loss times its share."""
        return self.weighted_loss(anchor, batches_RxN, shares_RxN, self.frozen)

    def _weighted_loss(
        self, anchor: Any, batches_RxN: Batch, shares_RxN: jax.Array, frozen: Any
    ) -> jax.Array:
        def replica(anchor: Any, batches: Batch, shares_N: jax.Array, frozen: Any) -> Any:
            losses = lax.map(
                lambda batch: self.gradient.loss(anchor, batch, frozen)[1]["loss"], batches
            )
            return (self._summed(jnp.sum(losses * shares_N)),)

        mapped = self.on_replicas(replica, (SHARED, PRIVATE, PRIVATE, SHARED), (SHARED,))
        return mapped(self._fetched(anchor), batches_RxN, shares_RxN, frozen)[0]
