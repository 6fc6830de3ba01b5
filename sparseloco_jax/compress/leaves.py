"""All of a model's leaves, with the compile time and the temporary memory of a few.

Leaves that are alike are stacked and go through one loop, and groups take turns: a CPU's compiler
would start on every leaf at once, which holds a copy of the whole model.
"""

import functools
import math
import operator
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from sparseloco_jax.compress import aggregate, choice, encode, fences
from sparseloco_jax.compress.aggregate import Over
from sparseloco_jax.compress.kernels.dispatch import Choice
from sparseloco_jax.compress.payload import Format, Payload
from sparseloco_jax.compress.selection import accumulate
from sparseloco_jax.compress.varying import varying_axes, varying_like

# Stacking copies. A model whose layers are stacked already has at most this many leaves alike.
FEW = 4


def _groups(formats: Sequence[Format], kinds: Sequence[Hashable]) -> list[list[int]]:
    """The numbers of the leaves in each group. None stacks much more than a third of the model."""
    alike: dict[Hashable, list[int]] = {}
    for number, key in enumerate(zip(formats, kinds, strict=True)):
        alike.setdefault(key, []).append(number)
    sizes = [math.prod(format.shape) for format in formats]
    groups = []
    for numbers in alike.values():
        parts = max(1, round(3 * len(numbers) * sizes[numbers[0]] / max(sum(sizes), 1)))
        height = 1 if len(numbers) <= FEW else -(-len(numbers) // parts)
        groups += [numbers[start : start + height] for start in range(0, len(numbers), height)]
    return groups


def _stack(trees: Sequence[Any]) -> Any:
    return jax.tree.map(lambda *xs: jnp.stack(xs), *trees)


def _unstack(stack: jax.Array) -> list[jax.Array]:
    """By positions hidden from the compiler, so that one compiled slice serves for all."""
    positions = fences.when(fences.after(stack), lambda: [jnp.int32(n) for n in range(len(stack))])
    take = functools.partial(lax.dynamic_index_in_dim, keepdims=False, allow_negative_indices=False)
    return [take(stack, position) for position in lax.optimization_barrier(positions)]


def encode_all(
    leaves: Sequence[tuple[Format, jax.Array, jax.Array, jax.Array | None]],
    decay: jax.Array,
    send: jax.Array,
) -> list[tuple[Payload, jax.Array]]:
    """`encode.encode_with` for each format, pseudo-gradient, error and seed."""
    results: dict[int, tuple[Payload, jax.Array]] = {}
    last = None
    for group in _groups([leaf[0] for leaf in leaves], [varying_axes(leaf[1:]) for leaf in leaves]):
        (format, *_), deltas, errors, seeds = zip(*(leaves[n] for n in group), strict=True)
        path = choice.choose(format), format
        if (ready := fences.after(last)) is not None and varying_axes(ready) <= varying_axes(
            deltas
        ):
            deltas = tuple(jnp.where(ready, delta, 0) for delta in deltas)
        if len(group) == 1:
            done = [encode.encode_with(*path, deltas[0], errors[0], decay, send, seeds[0])]
        else:
            done = _encode_stack(*path, deltas, errors, decay, send, _stack(seeds))
        results.update(zip(group, done, strict=True))
        last = done[-1][1]
    return [results[n] for n in range(len(leaves))]


@functools.partial(jax.jit, static_argnums=(0, 1))
def _encode_stack(
    kernels: Choice, format: Format, deltas: Any, errors: Any, decay: Any, send: Any, seeds: Any
) -> list[tuple[Payload, jax.Array]]:
    def step(stack: jax.Array, leaf: Any) -> tuple[jax.Array, Payload]:
        number, seed = leaf
        # With a decay of zero, what is accumulated already stays as it is.
        total, zero = stack[number], jnp.float32(0)
        payload, left = encode.encode_with(kernels, format, total, total, zero, send, seed)
        return lax.dynamic_update_index_in_dim(stack, left, number, 0), payload

    totals = [accumulate(d, e, decay, send) for d, e in zip(deltas, errors, strict=True)]
    stack = varying_like(jnp.stack(totals), seeds)
    stack, payloads = lax.scan(step, stack, (jnp.arange(len(totals)), seeds))
    # Plain slices, which the compiler cancels against the stacking in `average_all`.
    return [
        (jax.tree.map(operator.itemgetter(n), payloads), left)
        for n, left in enumerate(_unstack(stack))
    ]


def average_all(
    payloads: Sequence[Payload],
    routes: Sequence[Any],
    gather: Callable[[list[jax.Array], list[Any]], list[jax.Array]],
    over: Over,
    replicas: jax.Array,
) -> list[jax.Array]:
    """Each leaf's average. `gather` turns vectors of words into every replica's, as rows.

    It is also told the route of each vector, which holds only payloads with equal `routes`.
    """
    for payload in payloads:
        payload.check()
    kinds = list(zip(map(varying_axes, payloads), routes, strict=True))
    groups = _groups([payload.format for payload in payloads], kinds)
    stacks = [_stack([payloads[n] for n in g]) if len(g) > 1 else payloads[g[0]] for g in groups]
    words = [
        lax.map(aggregate.to_words, stack).ravel() if len(group) > 1 else aggregate.to_words(stack)
        for group, stack in zip(groups, stacks, strict=True)
    ]
    results: dict[int, jax.Array] = {}
    last = None
    gathered = gather(words, [routes[group[0]] for group in groups])
    for group, stack, words_RxW in zip(groups, stacks, gathered, strict=True):
        path = choice.choose(stack.format, len(words_RxW)), stack.format, over
        if (ready := fences.after(last)) is not None and varying_axes(ready) - varying_axes(
            words_RxW
        ):
            ready = None
        done = _average_group(*path, len(group), words_RxW, replicas, stack.seed, ready)
        results.update(zip(group, done, strict=True))
        last = done[-1]
    return [results[n] for n in range(len(payloads))]


@functools.partial(jax.jit, static_argnums=(0, 1, 2, 3))
def _average_group(kernels: Choice, format: Format, over: Over, count: int, *args: Any) -> Any:
    words_RxW, replicas, seeds, ready = args
    width = aggregate.word_count(format)

    def average(leaf: Any) -> jax.Array:
        number, seed = leaf
        words = lax.dynamic_slice_in_dim(words_RxW, number * width, width, axis=1)
        return aggregate.average_with(kernels, format, over, words, replicas, seed)

    if count == 1:
        return [fences.when(ready, lambda: average((0, seeds)))]
    return _unstack(fences.when(ready, lambda: lax.map(average, (jnp.arange(count), seeds))))
