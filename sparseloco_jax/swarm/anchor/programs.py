"""A peer's compiled side of the round: from its weights to payloads, and from the anchor back."""

import functools
import operator
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import PartitionSpec as P

from sparseloco_jax.compress.payload import Chunks, Format, Payload, is_compressed
from sparseloco_jax.swarm.anchor import norms
from sparseloco_jax.swarm.anchor.weights import alike
from sparseloco_jax.swarm.protocol.verdicts import norm_of
from sparseloco_jax.transforms.context import context
from sparseloco_jax.transforms.finite import stayed_finite
from sparseloco_jax.transforms.fragments import WHOLE, Fragment, Fragments
from sparseloco_jax.transforms.method import Method, difference, errors
from sparseloco_jax.transforms.per_shard import aligned_spec, map_shards, state_specs

Jit = Callable[..., Any]


class Programs:
    """A method's steps for weights laid out as `like`; shard by shard, if they are on a mesh."""

    def __init__(self, method: Method, like: Any, jit: Jit) -> None:
        """They are given only their fragment of the anchor."""
        fragments, weights, state = Fragments(like, method.fragments), None, None
        shardings = [leaf.sharding for leaf in jax.tree.leaves(like)]
        mesh = jax.sharding.get_abstract_mesh()

        def fresh() -> Any:
            return method.sender.init(jax.tree.map(lambda x: jnp.zeros(x.shape, jnp.float32), like))

        if shardings and isinstance(shardings[0], jax.sharding.SingleDeviceSharding):
            state = shardings[0]
        elif all(isinstance(sharding, jax.NamedSharding) for sharding in shardings):
            weights = jax.tree.map(lambda x: x.sharding, like)
            specs = jax.tree.map(lambda sharding: sharding.spec, weights)
            kept = state_specs(jax.eval_shape(fresh), like, specs)
            state = jax.tree.map(lambda spec: jax.NamedSharding(shardings[0].mesh, spec), kept)
            mesh, method = shardings[0].mesh.abstract_mesh, on_shards(method, specs)

        def start(anchor: Any, state: Any) -> Any:
            return jax.tree.map(
                lambda s, w: jnp.array(s, w.dtype), method.start(anchor, state), like
            )

        def propose(fragment: Fragment, anchor: Any, now: Any, state: Any, healthy: Any) -> Any:
            anchor = alike(anchor, now := fragment.take(now))
            healthy &= stayed_finite(now, anchor)
            payloads, part = method.propose(anchor, now, fragment.take(state), healthy)
            return payloads, fragment.put(state, part), healthy

        def squares(fragment: Fragment, anchor: Any, now: Any, state: Any) -> Any:
            anchor = alike(anchor, now := fragment.take(now))
            delta = difference(method.start(anchor, fragment.take(state)), now)
            return jax.tree.map(norms.squares, delta)

        def copy(fragment: Fragment, now: Any) -> Any:
            return jax.tree.map(jnp.copy, fragment.take(now))

        def restart(fragment: Fragment, anchor: Any, state: Any, now: Any, sent: Any) -> Any:
            part = fragment.take(now)
            sent = None if sent is None else alike(sent, part)
            part = method.restart(alike(anchor, part), fragment.take(state), part, WHOLE, sent)
            return jax.tree.map(jnp.copy, fragment.put(now, part))

        def refund(fragment: Fragment, state: Any, dense: Any, share: Any) -> Any:
            dense = optax.tree.scale(share, dense)
            return method.refund(state, dense, fragment, lambda e, x: e + alike(x, e))

        def compiled(function: Callable[..., Any], **options: Any) -> Any:
            def under_mesh(*args: Any) -> Any:
                with jax.sharding.use_abstract_mesh(mesh):
                    return function(*args)

            return jit(under_mesh, **options)

        def by_number(function: Callable[..., Any], **options: Any) -> Callable[..., Any]:
            """Takes a fragment's number. Those of equal shapes share a program."""
            program = compiled(
                lambda like, number, *args: function(Fragment(fragments, like, number), *args),
                static_argnums=0,
                **options,
            )
            return lambda number, *args: program(fragments[number].like, np.int32(number), *args)

        self.fresh = compiled(fresh, out_shardings=state)
        self.start = compiled(start, out_shardings=weights)
        self.propose = by_number(propose, donate_argnums=4, out_shardings=(None, state, None))
        self.squares = by_number(squares)
        self.copy = by_number(copy)
        spent = 5 if method.fragments == 1 else ()
        self.restart = by_number(restart, donate_argnums=spent, out_shardings=weights)
        self._refund = by_number(refund, donate_argnums=2, out_shardings=state)
        self._method = method

    def length(self, number: int, anchor: Any, now: Any, state: Any) -> float | None:
        """The norm of the pseudo-gradient, if a stride needs it."""
        if self._method.stride is None:
            return None
        return norm_of(norms.total(self.squares(number, anchor, now, state)))

    def refund(self, number: int, state: Any, payloads: Any, share: float) -> Any:
        """`payloads` are functions. Only a leaf or a fragment is ever dense."""
        if self._method.fragments == 1:
            return self._method.refund(state, payloads, add=lambda e, x: _added(e, x(), share))
        dense = jax.tree.map(operator.call, payloads)
        return self._refund(number, state, dense, np.float32(share))


@functools.cache
def _add(sharding: Any) -> Any:
    return jax.jit(lambda e, x, share: e + share * x, donate_argnums=0, out_shardings=sharding)


def _added(error: jax.Array, dense: jax.Array, share: float) -> jax.Array:
    add = _add(error.sharding if error.committed else None)
    return add(error, dense, np.float32(share)).block_until_ready()


_norm = jax.jit(optax.tree.norm)


def error_norm(state: Any) -> dict[str, float]:
    return {"error_norm": float(_norm(found))} if (found := errors(state)) else {}


def _cuts(spec: P, format: Format) -> tuple[Any, ...]:
    """The spec of a payload's arrays when its chunks are laid out as a grid.

    The axes are the leaf's leading ones, up to the last that is cut; then the columns of tiles.
    """
    cuts: list[Any] = [*spec] + [None] * (len(format.shape) - len(spec))
    leading, columns = cuts[:-1] or [None], cuts[-1] if cuts else None
    while len(leading) > 1 and leading[-1] is None:
        leading.pop()
    return *leading, columns


def _on_grid(shard: Payload, whole: Format, spec: P) -> Payload:
    """Shaped so that joining the shards puts all chunks in the order of the whole leaf."""
    outer = shard.format.shape[: len(_cuts(spec, whole)) - 2]

    def on_grid(kept: Chunks, columns: int) -> Chunks:
        return jax.tree.map(lambda x: x.reshape(*outer, -1, columns, x.shape[-1]), kept)

    columns = (region.grid_cols for region in shard.format.regions)
    return Payload(whole, tuple(map(on_grid, shard.regions, columns)), shard.table)


def on_shards(method: Method, param_specs: Any) -> Method:
    """The method, with a sender that is traced under a mesh and runs on each device's shard.

    Each array of its payloads must be reshaped to that of the whole leaves' payloads.
    """

    def aligned(spec: P, leaf: Any) -> P:
        if not is_compressed(leaf):
            return spec
        if leaf.format.coder.table:  # It depends on the whole leaf.
            return P()
        mesh = jax.sharding.get_abstract_mesh()
        return aligned_spec(spec, leaf.format.shape, mesh, leaf.format.chunk_size)

    def spec_of_payload(spec: P, leaf: Any) -> Any:
        if not is_compressed(leaf):
            return spec
        regions = jax.tree.map(lambda _: P(*_cuts(spec, leaf.format)), leaf.regions)
        table: Any = leaf.table and P()
        return Payload(leaf.format, regions, table)

    def update(delta: Any, state: Any, anchor: Any = None, **extra: Any) -> tuple[Any, Any]:
        like, healthy = method.payloads(delta), context(extra).sends()
        specs = jax.tree.map(aligned, param_specs, like)

        def arrange(spec: P, shard: Any, whole: Any) -> Any:
            return _on_grid(shard, whole.format, spec) if is_compressed(whole) else shard

        def on_shard(delta: Any, state: Any, anchor: Any, healthy: jax.Array) -> tuple[Any, Any]:
            payloads, state = method.send(delta, state, anchor, healthy)
            return jax.tree.map(arrange, specs, payloads, like), state

        kept = state_specs(state, delta, specs)
        outputs = jax.tree.map(spec_of_payload, specs, like), kept
        payloads, new = map_shards(
            on_shard, (specs, kept, specs, P()), outputs, delta, state, anchor, healthy
        )
        if jax.sharding.get_abstract_mesh().explicit_axes:
            new = jax.reshard(new, jax.tree.map(lambda x: jax.typeof(x).sharding.spec, state))
        return payloads, new

    return method._replace(sender=optax.GradientTransformationExtraArgs(method.sender.init, update))
