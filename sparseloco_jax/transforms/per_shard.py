"""Runs a chain on each device's own shard of a sharded model."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax.sharding import AbstractMesh, NamedSharding
from jax.sharding import PartitionSpec as P

from sparseloco_jax.compress import tiling
from sparseloco_jax.compress.payload import MISPLACED, is_compressed
from sparseloco_jax.transforms import arguments
from sparseloco_jax.transforms.context import context, telling
from sparseloco_jax.transforms.gather import is_tracked


def _specs_of_leaves(param_specs: Any, params: Any) -> Any:
    """A spec for each leaf. Matching by path lets the specs be a prefix, and leaves be masked."""

    def is_spec(node: Any) -> bool:
        return node is None or isinstance(node, P | NamedSharding)

    by_path = dict(jax.tree.leaves_with_path(param_specs, is_leaf=is_spec))
    for path, spec in list(by_path.items()):
        # Flax NNX wraps specs in Variables, but hands bare arrays to `update`.
        if path and path[-1] == jax.tree_util.GetAttrKey("value"):
            by_path.setdefault(path[:-1], spec)

    def find(path: Any, leaf: Any) -> P:
        prefixes = [path[:n] for n in range(len(path) + 1) if path[:n] in by_path]
        if not prefixes or not is_spec(spec := by_path[prefixes[-1]]):
            name = jax.tree_util.keystr(path)
            raise ValueError(f"param_specs holds no PartitionSpec for the parameter {name}.")
        return spec.spec if isinstance(spec, NamedSharding) else spec or P()

    return jax.tree.map_with_path(find, params)


def aligned_spec(spec: P, shape: tuple[int, ...], mesh: AbstractMesh, chunk_size: int) -> P:
    """The spec, with each cut that would split a tile moved to another axis, or dropped."""
    if len(spec) > len(shape):
        raise ValueError(f"param_specs gives {spec} for a parameter of shape {shape}.")
    cuts = [*spec, *[None] * (len(shape) - len(spec))]
    for axis, names in enumerate(list(cuts)):
        if names is None:
            continue
        group = names if isinstance(names, tuple) else (names,)
        if any(name not in mesh.axis_names or name in mesh.manual_axes for name in group):
            raise ValueError(
                f"param_specs gives {spec}, but must name only the axes that shard one replica. "
                f"The mesh has {mesh.axis_names}, of which {mesh.manual_axes} are manual."
            )
        shards = math.prod(mesh.shape[name] for name in group)
        cuts[axis] = None
        for other in (axis, *range(len(shape))):
            if cuts[other] is None and tiling.cuts_on_tiles(shape, other, shards, chunk_size):
                cuts[other] = names
                break
    return P(*cuts)


def state_specs(state: Any, params: Any, specs: Any) -> Any:
    """Gives each copy of a parameter in an optimizer's state that parameter's spec."""
    pairs = zip(jax.tree.leaves_with_path(params), jax.tree.leaves(specs), strict=True)
    known = {(path, jnp.shape(leaf)): spec for (path, leaf), spec in pairs}

    def find(path: Any, leaf: Any) -> P:
        endings = ((path[n:], jnp.shape(leaf)) for n in range(len(path) + 1))
        return next((known[key] for key in endings if key in known), P())

    return jax.tree.map_with_path(find, state)


def map_shards(function: Callable[..., Any], in_specs: Any, out_specs: Any, *args: Any) -> Any:
    """Calls `function` in a `shard_map` over every axis that is not manual yet."""
    mesh = jax.sharding.get_abstract_mesh()
    axes = set(mesh.axis_names) - set(mesh.manual_axes)
    if not axes:
        return function(*args)
    if mesh.explicit_axes:
        args = jax.reshard(args, in_specs)
    checked = any(map(is_tracked, mesh.manual_axes))  # As the caller's own `shard_map` is.
    mapped = jax.shard_map(
        function, in_specs=in_specs, out_specs=out_specs, axis_names=axes, check_vma=checked
    )
    return mapped(*args)


def per_shard(
    chain: optax.GradientTransformation, param_specs: Any, chunk_size: int = 4096
) -> optax.GradientTransformationExtraArgs:
    """Makes each device compress its own shard, and gather only with its counterparts.

    `chain` must end with `all_gather_average`. It sees shards, so keep whatever needs a whole
    leaf, such as a norm, outside. A leaf whose shards would split a tile is cut along another
    axis, or else handled whole, so the default chain does not depend on the sharding.

    Args:
      chain: the compressor and the gather.
      param_specs: a tree like the parameters, or a prefix of it, of one replica's PartitionSpecs.
      chunk_size: that of the compressor.
    """
    arguments.check_transformation("chain", chain, "optax.chain(compressor, gather)")
    arguments.check_integer("chunk_size", chunk_size, 1)
    inner = optax.with_extra_args_support(chain)

    def update(updates: Any, state: Any, params: Any = None, **extra_args: Any) -> tuple[Any, Any]:
        mesh = jax.sharding.get_abstract_mesh()
        if mesh.empty:
            raise ValueError("param_specs needs a mesh. Call update under jax.set_mesh(mesh).")
        given = _specs_of_leaves(param_specs, updates)
        specs = jax.tree.map(
            lambda spec, leaf: aligned_spec(spec, jnp.shape(leaf), mesh, chunk_size), given, updates
        )
        used = {*mesh.manual_axes, *jax.tree.leaves([tuple(s) for s in jax.tree.leaves(given)])}
        unsplit = tuple(name for name, size in mesh.shape.items() if size > 1 and name not in used)
        inside = [name for name, size in mesh.shape.items() if size > 1]
        inside = [name for name in inside if name not in mesh.manual_axes]
        copies = {
            path: tuple(name for name in inside if name not in jax.tree.leaves(tuple(spec)))
            for path, spec in jax.tree.leaves_with_path(specs)
        }
        # Whether to send is one decision for the whole replica, not one for each shard.
        send = context(extra_args).sends(updates)

        def on_shard(updates: Any, state: Any, params: Any, send: jax.Array) -> tuple[Any, Any]:
            ours = telling(
                extra_args, healthy=send, shard_chunk=chunk_size, unsplit=unsplit, copies=copies
            )
            result = inner.update(updates, state, params, **ours)
            if any(map(is_compressed, jax.tree.leaves(result[0], is_leaf=is_compressed))):
                raise TypeError(MISPLACED)
            return result

        out_specs = specs, state_specs(state, updates, specs)
        in_specs = *out_specs, None if params is None else specs, P()
        result = map_shards(on_shard, in_specs, out_specs, updates, state, params, send)
        if mesh.explicit_axes:
            before = jax.tree.map(lambda x: jax.typeof(x).sharding.spec, (updates, state))
            result = jax.reshard(result, before)
        return result

    return optax.GradientTransformationExtraArgs(inner.init, update)
