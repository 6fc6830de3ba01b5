"""Replicas for programs that are sharded by `jit` alone."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from sparseloco_jax.transforms import arguments
from sparseloco_jax.transforms.context import telling
from sparseloco_jax.transforms.gather import SameDevice
from sparseloco_jax.transforms.per_shard import state_specs


class StackedState(NamedTuple):
    by_axis: dict[str, optax.OptState]
    """The replicas' states, under the name of their mesh axis."""


def _check_leading_axis(tree: Any, mesh: Mesh, axis: str) -> None:
    sizes = {x.shape[0]: path for path, x in jax.tree.leaves_with_path(tree) if jnp.ndim(x)}
    if len(sizes) > 1 or any(size % mesh.shape[axis] for size in sizes):
        found = ", ".join(f"{n} in {jax.tree_util.keystr(path)}" for n, path in sizes.items())
        raise ValueError(
            f"Every array needs a leading axis of replicas, of one size that is a multiple of the "
            f"mesh's {axis!r} ({mesh.shape[axis]}). Found: {found}."
        )


def _along(axis: str, x: jax.Array) -> jax.Array:
    """On an explicit mesh, `shard_map` takes an array only as it is asked for."""
    sharding = jax.typeof(x).sharding
    if not jnp.ndim(x) or axis not in jax.sharding.get_abstract_mesh().explicit_axes:
        return x
    return jax.reshard(x, P(axis, *tuple(sharding.spec)[1:]))


def replicate(step: Callable[..., Any], mesh: Mesh, axis_name: str) -> Callable[..., Any]:
    """Makes one replica's `step` that of all: its arguments and results gain a leading axis.

    Inside, gradients are never summed over the replicas, and the mesh's other axes stay the
    compiler's. A scalar argument, such as a key, is given to every replica. The leading axis may be
    a multiple of the mesh's; our transformations then span all replicas, but a collective of your
    own over `axis_name` spans only the devices.

    >>> mesh = jax.make_mesh((1,), ("replica",))
    >>> mean = lambda x: sl.all_gather_average("replica").update(x, ())[0]
    >>> sl.replicate(mean, mesh, "replica")(jnp.array([1.0, 3.0])).tolist()
    [2.0, 2.0]
    """
    arguments.check_choice("axis_name", axis_name, mesh.axis_names)

    def on_device(inputs: Any) -> Any:
        def call(inputs: Any) -> Any:
            return step(*inputs[0], **inputs[1])

        if all(len(x) == 1 for x in jax.tree.leaves(inputs) if x.ndim):
            own = call(jax.tree.map(lambda x: x[0] if x.ndim else x, inputs))
            return jax.tree.map(lambda x: jnp.asarray(x)[None], own)
        axes = jax.tree.map(lambda x: 0 if x.ndim else None, inputs)
        return jax.vmap(call, (axes,), axis_name=SameDevice(axis_name))(inputs)

    @jax.jit
    def on_mesh(inputs: Any) -> Any:
        specs = jax.tree.map(lambda x: P(axis_name) if x.ndim else P(), inputs)
        # Unchecked, so that no gradient of a shared value is summed over the replicas.
        mapped = jax.shard_map(
            on_device,
            mesh=mesh,
            in_specs=(specs,),
            out_specs=P(axis_name),
            axis_names={axis_name},
            check_vma=False,
        )
        with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
            return mapped(jax.tree.map(functools.partial(_along, axis_name), inputs))

    @functools.wraps(step)
    def replicated(*args: Any, **kwargs: Any) -> Any:
        _check_leading_axis((args, kwargs), mesh, axis_name)
        return on_mesh((args, kwargs))

    return replicated


def stacked(
    tx: optax.GradientTransformation, mesh: Mesh, axis_name: str
) -> optax.GradientTransformationExtraArgs:
    """`tx` for a framework that has replicas already, as a leading axis of its parameters.

    The gradients, updates and state have that axis too, and `synced_params` gives the anchor
    without it. It is called under plain `jit`. See `replicate`.

    >>> mesh = jax.make_mesh((1,), ("replica",))
    >>> tx = sl.stacked(sl.sparseloco(optax.sgd(1.0), axis_name="replica"), mesh, "replica")
    >>> sl.synced_params(tx.init(jnp.zeros((4, 8)))).shape
    (8,)
    """
    arguments.check_transformation("tx", tx, 'sl.sparseloco(..., axis_name="replica")')
    start = replicate(tx.init, mesh, axis_name)

    @functools.partial(replicate, mesh=mesh, axis_name=axis_name)
    def step(*trees: Any, **extra_args: Any) -> Any:
        return optax.with_extra_args_support(tx).update(*trees, **telling(extra_args, stacked=True))

    def init(params: Any) -> StackedState:
        shardings: list[Any] = [getattr(x, "sharding", None) for x in jax.tree.leaves(params)]
        if mesh.explicit_axes or not all(isinstance(x, NamedSharding) for x in shardings):
            return StackedState({axis_name: start(params)})
        # Zeros follow no input, so the compiler would leave a whole copy on each device.
        specs = state_specs(jax.eval_shape(start, params), params, [x.spec for x in shardings])
        placed = jax.tree.map(lambda s: NamedSharding(mesh, P(axis_name, *tuple(s)[1:])), specs)
        return StackedState({axis_name: jax.jit(start, out_shardings=placed)(params)})

    def update(updates: Any, state: Any, params: Any = None, **extra_args: Any) -> tuple[Any, Any]:
        updates, new = step(updates, state.by_axis[axis_name], params, **extra_args)
        return updates, StackedState({axis_name: new})

    return optax.GradientTransformationExtraArgs(init, update)


def unstacked(axis_name: str, x: jax.Array) -> jax.Array:
    """What all replicas hold alike. Each takes its own copy, so nothing crosses their axis."""
    mesh = getattr(getattr(x, "sharding", None), "mesh", None) or jax.typeof(x).sharding.mesh
    if axis_name not in mesh.axis_names:
        return x[0]
    options: dict[str, Any] = {"mesh": mesh, "axis_names": {axis_name}, "check_vma": False}
    return jax.jit(jax.shard_map(_first, in_specs=P(axis_name), out_specs=P(), **options))(x)


def _first(x: jax.Array) -> jax.Array:
    return x[0]
