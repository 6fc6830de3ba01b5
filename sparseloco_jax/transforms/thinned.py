"""An exchange in which each replica sums a share of the chunks, and passes on only a part."""

import collections
import dataclasses
import functools
import math
from collections.abc import Hashable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import lax

from sparseloco_jax.compress import aggregate, choice, packing, target, thinning, tiling
from sparseloco_jax.compress.aggregate import Over
from sparseloco_jax.compress.payload import Format, Payload, is_compressed
from sparseloco_jax.compress.varying import varying_axes
from sparseloco_jax.transforms import arguments, gather
from sparseloco_jax.transforms.context import context, telling
from sparseloco_jax.transforms.gather import AxisName
from sparseloco_jax.transforms.method import Method, errors


class _Kind(NamedTuple):
    """Chunks that can be dealt out together, whichever leaves they are of."""

    sent: Format
    """Of a leaf that is one such chunk."""
    keep: int
    copies: tuple[str, ...]
    varying: frozenset[Hashable]


def _average(format: Format, over: Over, words_RxW: jax.Array, replicas: Any = 1.0) -> jax.Array:
    kernels = choice.choose(format, len(words_RxW))
    return aggregate.average_with(kernels, format, over, words_RxW, jnp.float32(replicas), None)


def _thinned(
    kind: _Kind, chunks_NxW: jax.Array, axes: tuple[Hashable, ...], over: Over, senders: jax.Array
) -> jax.Array:
    """From a replica's packed chunks to those of the thinned average, as [1, N, words]."""
    sizes, (count, width) = [lax.axis_size(axis) for axis in axes], chunks_NxW.shape
    replicas = math.prod(sizes)
    share = -(-count // replicas)
    words = jnp.pad(chunks_NxW, ((0, -count % replicas), (0, 0))).reshape(*sizes, share * width)
    for number, axis in enumerate(axes):
        words = lax.all_to_all(words, axis, number, number)
    rows, columns = kind.sent.shape
    format = dataclasses.replace(kind.sent, shape=(share * rows, columns))
    total = _average(format, "replicas", words.reshape(replicas, -1))
    average = total / senders
    if over == "senders":
        average = _average(format, over, words.reshape(replicas, -1))
    own = aggregate.to_words(thinning.thin(total, average, thinning.format_of(format, kind.keep)))
    return gather.from_each(own, axes).reshape(1, replicas * share, -1)[:, :count]


def _exchange(
    payloads: list[Payload], copies: list[tuple[str, ...]], keep: int, **how: Any
) -> list[jax.Array]:
    """Each leaf's thinned average."""
    formats = [thinning.format_of(payload.format, keep) for payload in payloads]
    pools: dict[_Kind, dict[tuple[int, int], jax.Array]] = collections.defaultdict(dict)
    for leaf, (payload, thin) in enumerate(zip(payloads, formats, strict=True)):
        payload.check()
        sent, words, start = payload.format, aggregate.to_words(payload), 0
        for number, region in enumerate(sent.regions):
            size, end = region.size, start + region.chunks * packing.layout(sent, region).words
            one = Format(tiling.tile_shape(size), region.keep, size, code=sent.code, bits=sent.bits)
            kind = _Kind(one, thin.regions[number].keep, copies[leaf], varying_axes(words))
            pools[kind][leaf, number], start = words[start:end].reshape(region.chunks, -1), end

    results = gather.once(
        [jnp.concatenate([*pool.values()]) for pool in pools.values()],
        [kind.copies for kind in pools],
        lambda shares: list(map(functools.partial(_thinned, **how), pools, shares)),
    )
    fields: dict[tuple[int, int], jax.Array] = {}
    for pool, result in zip(pools.values(), results, strict=True):
        fields |= zip(pool, lax.split(result[0], [*map(len, pool.values())]), strict=True)

    def decoded(leaf: int, format: Format) -> jax.Array:
        words = [fields[leaf, number].ravel() for number in range(len(format.regions))]
        return _average(format, "replicas", jnp.concatenate([jnp.uint32([]), *words])[None])

    return [decoded(leaf, format) for leaf, format in enumerate(formats)]


def thinned_average(
    sender: optax.GradientTransformation, keep: int, axis_name: AxisName, over: Over = "senders"
) -> optax.GradientTransformationExtraArgs:
    """`sender` and `all_gather_average`, with a download that does not grow with the replicas.

    Of each chunk of the payloads' sum, only the `keep` largest entries are averaged, at four bits
    each. Every replica puts its other entries back into its error buffer.

    >>> sender = sl.error_feedback(sl.chunked_top_k(k=1, chunk_size=2))
    >>> tx = sl.thinned_average(sender, keep=1, axis_name="replica")
    >>> step = jax.vmap(lambda x: tx.update(x, tx.init(x)), axis_name="replica")
    >>> average, state = step(jnp.array([[4.0, 1.0], [1.0, 2.0]]))
    >>> average[0].tolist(), state.error.tolist()
    ([4.0, 0.0], [[0.0, 1.0], [1.0, 2.0]])

    Args:
      sender: `error_feedback` around `chunked_top_k`, with or without `quantize`.
      keep: entries of the average in each full chunk.
      axis_name: as for `all_gather_average`.
      over: likewise.
    """
    arguments.check_transformation("sender", sender, "sl.error_feedback(sl.chunked_top_k())")
    arguments.check_integer("keep", keep, 1)
    arguments.check_choice("over", over, ("senders", "replicas"))
    inner, method = optax.with_extra_args_support(sender), Method(optax.identity(), sender)

    def update(updates: Any, state: Any, params: Any = None, **extra_args: Any) -> tuple[Any, Any]:
        told = context(extra_args)
        axes, send = gather.checked_axes(axis_name, params, told), told.sends(updates)
        manual = jax.sharding.get_abstract_mesh().manual_axes
        if axes and target.open_mesh(updates) and not set(axes) & set(manual):
            raise ValueError(
                "Under vmap on a mesh, a thinned average would cross the links dense. Leave out "
                "the vmap around update, and use sl.stacked(tx, mesh, axis_name)."
            )
        sent, state = inner.update(updates, state, params, **telling(extra_args, healthy=send))
        flat, structure = jax.tree.flatten_with_path(sent, is_compressed)
        if not errors(state) or not all(is_compressed(leaf) for _, leaf in flat):
            raise TypeError("sl.thinned_average needs sl.error_feedback(sl.chunked_top_k()).")
        payloads = [payload for _, payload in flat]
        copies = [gather.copies_of(path, axes, told) for path, _ in flat]
        senders = gather.count(send, axes)
        averages = _exchange(payloads, copies, keep, axes=axes, over=over, senders=senders)
        back = jax.tree.unflatten(structure, map(thinning.dropped, payloads, averages))
        return jax.tree.unflatten(structure, averages), method.refund(state, back)

    return optax.GradientTransformationExtraArgs(inner.init, update)
