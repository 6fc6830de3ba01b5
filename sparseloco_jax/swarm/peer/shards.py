"""A sharded peer's payloads: compressed where the shards lie, yet those of the whole leaves."""

from typing import Any

import jax
import optax
from jax.sharding import PartitionSpec as P

from sparseloco_jax.compress.payload import Chunks, Format, Payload, is_compressed
from sparseloco_jax.transforms.context import context
from sparseloco_jax.transforms.method import Method
from sparseloco_jax.transforms.per_shard import aligned_spec, map_shards, state_specs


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
