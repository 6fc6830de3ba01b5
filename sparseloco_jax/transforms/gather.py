"""The one collective between replicas."""

import dataclasses
import functools
from collections.abc import Callable, Hashable
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import lax
from jax.sharding import AbstractMesh, NamedSharding

from sparseloco_jax.compress import leaves, target
from sparseloco_jax.compress.aggregate import Over
from sparseloco_jax.compress.payload import is_compressed
from sparseloco_jax.compress.varying import varying_axes
from sparseloco_jax.transforms import arguments
from sparseloco_jax.transforms.context import Context, context

AxisName = Hashable | tuple[Hashable, ...] | None


@dataclasses.dataclass(frozen=True)
class SameDevice:
    """Names the `vmap` over the replicas that `replicate` puts at one place of a mesh axis."""

    axis: Hashable


def _is_bound(axis: Hashable) -> bool:
    try:
        lax.axis_size(axis)
    except NameError:
        return False
    return True


def is_tracked(axis: Hashable) -> bool:
    """Whether this runs inside a `shard_map` that checks what varies over the axis."""
    return bool(varying_axes(lax.axis_index(axis)))


def _check_bound(axes: tuple[Hashable, ...]) -> None:
    for axis in axes:
        if not _is_bound(axis):
            raise NameError(
                f"No axis is named {axis!r} here. Use sl.replicate or sl.stacked, call update "
                f"inside jax.shard_map or jax.vmap(..., axis_name={axis!r}), or pass "
                "axis_name=None for one replica."
            )
        if is_tracked(axis) and axis not in jax.sharding.get_abstract_mesh().manual_axes:
            raise ValueError(
                f"JAX cannot gather over the vmap axis {axis!r} inside a checked shard_map. Pass "
                "check_vma=False to jax.shard_map."
            )


def _check_sparse(axes: tuple[Hashable, ...], unsplit: tuple[str, ...]) -> None:
    """Refuses a `vmap` over replicas that may lie along a mesh axis, where JAX cannot keep them."""
    mesh = jax.sharding.get_abstract_mesh()
    for axis in axes:
        mapped = axis not in mesh.manual_axes and not set(axes) & set(mesh.manual_axes)
        if axis in unsplit or (mapped and unsplit):
            raise ValueError(
                f"Under vmap on this mesh, dense arrays would cross {axis!r} in place of payloads. "
                f"Leave out the vmap around update, and use sl.stacked(tx, mesh, {axis!r})."
            )


def _check_private(params: Any, axes: tuple[Hashable, ...]) -> None:
    for axis in axes:
        if is_tracked(axis) and axis not in varying_axes(params):
            raise ValueError(
                f"The parameters are replicated over {axis!r}, so shard_map sums their gradients "
                "over the replicas at every step. Give them a leading replica axis, or mark them "
                f"before init with jax.lax.pcast(params, {axis!r}, to='varying')."
            )


def copies_of(path: Any, axes: tuple[Hashable, ...], told: Context) -> tuple[str, ...]:
    """The mesh axes inside a replica along which devices hold the same payload of this leaf."""
    mesh = jax.sharding.get_abstract_mesh()
    if not set(axes) & set(mesh.manual_axes):
        return ()
    if told.copies is not None:
        return told.copies.get(path, ())
    if not (told.after_local_steps or told.stacked):
        return ()
    return tuple(n for n, size in mesh.shape.items() if size > 1 and n not in mesh.manual_axes)


def once(
    words: list[jax.Array], copies: list[tuple[str, ...]], gather: Callable[[Any], Any]
) -> list[jax.Array]:
    """`gather`, where devices with the same words each send a share, and join them at home."""
    manual = jax.sharding.get_abstract_mesh().manual_axes
    checked = any(map(is_tracked, manual))
    if left := set().union(*copies) - set(manual):
        again = functools.partial(once, copies=copies, gather=gather)
        options: dict[str, Any] = {"axis_names": left, "check_vma": checked}
        return jax.shard_map(again, in_specs=jax.P(), out_specs=jax.P(), **options)(words)

    def share(x_W: jax.Array, axes: tuple[str, ...]) -> jax.Array:
        count = lax.axis_size(axes)
        padded = jnp.pad(x_W, [(0, -len(x_W) % count), *[(0, 0)] * (x_W.ndim - 1)])
        return padded.reshape(count, -1, *x_W.shape[1:])[lax.axis_index(axes)]

    def joined(shares: jax.Array, x_W: jax.Array, axes: tuple[str, ...]) -> jax.Array:
        to = "invarying" if checked else "varying"
        return lax.all_gather(shares, axes, axis=1, tiled=True, to=to)[:, : len(x_W)]

    pairs = [(x, axes if len(x) else ()) for x, axes in zip(words, copies, strict=True)]
    shares = gather([share(x, axes) if axes else x for x, axes in pairs])
    return [joined(s, x, axes) if axes else s for s, (x, axes) in zip(shares, pairs, strict=True)]


def _gather(
    words: list[jax.Array], axes: tuple[Hashable, ...], mesh: AbstractMesh | None
) -> list[jax.Array]:
    """Every replica's copy of each vector of words, exchanged as one flat buffer.

    Where `shard_map` tracks it, whole leaves travel apart from sharded ones, to stay replicated.
    """
    kinds = list(map(varying_axes, words))
    for kind in dict.fromkeys(kinds):
        members = [i for i, other in enumerate(kinds) if other == kind]
        buffer_RxW = jnp.concatenate([words[i] for i in members])[None]
        for axis in reversed(axes) if buffer_RxW.size else ():
            to = "invarying" if axis in kind else "varying"
            buffer_RxW = lax.all_gather(buffer_RxW, axis, tiled=True, to=to)
        if mesh and not mesh.manual_axes:
            # Under `vmap` nothing has moved yet. The compiler would decode first, and move that.
            buffer_RxW = lax.with_sharding_constraint(buffer_RxW, NamedSharding(mesh, jax.P()))
        pieces = lax.split(buffer_RxW, [len(words[i]) for i in members], axis=1)
        for i, piece in zip(members, pieces, strict=True):
            words[i] = piece
    return words


def from_each(x_N: jax.Array, axes: tuple[Hashable, ...]) -> jax.Array:
    """Every replica's vector, as rows."""
    return _gather([x_N], axes, None)[0]


def _total(x: jax.Array, axes: tuple[Hashable, ...]) -> jax.Array:
    return functools.reduce(lax.psum, reversed(axes), x)


def count(send: jax.Array, axes: tuple[Hashable, ...]) -> jax.Array:
    """The replicas that send, or 1. The compiler drops this collective if it is not used."""
    return jnp.maximum(_total(send.astype(jnp.float32), axes), 1)


def _named(axis_name: AxisName) -> tuple[Hashable, ...]:
    if isinstance(axis_name, list):
        raise TypeError(f"axis_name must be a name, a tuple of names or None, not {axis_name!r}.")
    return axis_name if isinstance(axis_name, tuple) else () if axis_name is None else (axis_name,)


def replica_axes(axis_name: AxisName) -> tuple[Hashable, ...]:
    """All the axes along which replicas lie, outermost first."""
    _check_bound(named := _named(axis_name))
    return (*named, *filter(_is_bound, map(SameDevice, named)))


def checked_axes(axis_name: AxisName, params: Any, told: Context) -> tuple[Hashable, ...]:
    """`replica_axes`, for an exchange that must move nothing but payloads across them."""
    if told.defer:
        raise TypeError("sl.all_gather_average goes after sl.error_feedback, not inside it.")
    axes = replica_axes(axis_name)
    _check_sparse(_named(axis_name), told.unsplit)
    if told.after_local_steps and jax.tree.leaves(params):
        _check_private(params, axes)
    return axes


def all_gather_average(
    axis_name: AxisName, over: Over = "senders"
) -> optax.GradientTransformationExtraArgs:
    """Exchanges bit-packed payloads, and gives every replica the same dense average.

    Dense leaves are averaged with an all-reduce. A replica that sends nothing because it met a
    non-finite value does not count in any divisor.

    >>> tx = optax.chain(sl.chunked_top_k(k=1, chunk_size=2), sl.all_gather_average("replica"))
    >>> average = lambda x: tx.update(x, tx.init(x))[0]
    >>> jax.vmap(average, axis_name="replica")(jnp.array([[4.0, 1.0], [1.0, 2.0]])).tolist()
    [[4.0, 2.0], [4.0, 2.0]]

    Args:
      axis_name: the replicas' axis in `shard_map` or `vmap`, a tuple of such axes, outermost
        first, or None for one replica.
      over: divide each entry by the replicas that sent it ("senders"), or by all ("replicas").
    """
    arguments.check_choice("over", over, ("senders", "replicas"))
    _named(axis_name)

    def update(updates: Any, state: Any, params: Any = None, **extra_args: Any) -> tuple[Any, Any]:
        axes = checked_axes(axis_name, params, context(extra_args))
        flat, structure = jax.tree.flatten(updates, is_leaf=is_compressed)
        send = context(extra_args).sends([leaf for leaf in flat if not is_compressed(leaf)])
        replicas = count(send, axes)
        payloads = [leaf for leaf in flat if is_compressed(leaf)]
        paths = [
            p for p, x in jax.tree.leaves_with_path(updates, is_compressed) if is_compressed(x)
        ]
        copies = [copies_of(path, axes, context(extra_args)) for path in paths]
        whole = functools.partial(_gather, axes=axes, mesh=target.open_mesh(updates, params))
        gather = functools.partial(once, gather=whole)
        averages = iter(leaves.average_all(payloads, copies, gather, over, replicas))

        def average(leaf: Any) -> jax.Array:
            if is_compressed(leaf):
                return next(averages)
            dense = _total(jnp.where(send, leaf, 0), axes)
            return dense / replicas.astype(dense.dtype)

        return jax.tree.unflatten(structure, map(average, flat)), state

    return optax.GradientTransformationExtraArgs(optax.identity().init, update)
