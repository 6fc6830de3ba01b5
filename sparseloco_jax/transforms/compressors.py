"""Transformations from dense trees to payloads."""

import dataclasses
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import optax

from sparseloco_jax.compress import codes, encode
from sparseloco_jax.compress.payload import Deferred, Format, Payload, is_compressed
from sparseloco_jax.transforms import arguments
from sparseloco_jax.transforms.context import context

_DENSE_CHUNK = 4096
_LARGEST_CHUNK = 2**26
_ORDER = "Select once, before sl.quantize: optax.chain(sl.chunked_top_k(), sl.quantize())."


def _check_density(k: int, chunk_size: int) -> None:
    arguments.check_integer("chunk_size", chunk_size, 1, _LARGEST_CHUNK)
    arguments.check_integer(f"k (the entries kept in a chunk of {chunk_size})", k, 1, chunk_size)


def _emit(deferred: Deferred, extra_args: dict[str, Any]) -> Deferred | Payload:
    format, sharding = deferred.format, jax.typeof(deferred.source).sharding
    if any(cut is not None for cut in sharding.spec):
        raise ValueError(
            f"A leaf is sharded as {sharding.spec}. Pass param_specs to sl.sparseloco, or put the "
            "compressor and the gather inside sl.per_shard."
        )
    cut_for = context(extra_args).shard_chunk or format.chunk_size
    if format.indices != "dense" and cut_for != format.chunk_size:
        raise ValueError(
            f"Pass the compressor's chunk_size={format.chunk_size} to sl.per_shard too."
        )
    if context(extra_args).defer:
        return deferred
    send = context(extra_args).sends()
    return encode.encode(jnp.asarray(deferred.source), deferred.format, send, deferred.seed)


def chunked_top_k(
    k: int = 128, chunk_size: int = 4096, *, basis: Literal["plain", "dct"] = "plain"
) -> optax.GradientTransformationExtraArgs:
    """Keeps the `k` largest magnitudes of every chunk.

    A leaf is viewed as a matrix and cut into tiles of `chunk_size` entries, 64×64 by default. A
    partial tile keeps its share of `k`. Ties go to the lower index, and zeros are never kept.

    >>> top = sl.chunked_top_k(k=2, chunk_size=4)
    >>> payloads, _ = top.update(jnp.array([[1.0, -4.0], [3.0, 2.0]]), top.init(None))
    >>> sl.decode(payloads).tolist()
    [[0.0, -4.0], [3.0, 0.0]]

    Args:
      k: entries kept in each full chunk.
      chunk_size: entries in a full chunk.
      basis: "dct" selects among each tile's cosine coefficients, as DeMo does.
    """
    _check_density(k, chunk_size)
    arguments.check_choice("basis", basis, ("plain", "dct"))

    def update(updates: Any, state: Any, params: Any = None, **extra_args: Any) -> tuple[Any, Any]:
        arguments.check_dense(updates, "sl.chunked_top_k", _ORDER)

        def select(leaf: jax.Array) -> Deferred | Payload:
            format = Format(jnp.shape(leaf), int(k), int(chunk_size), basis=basis)
            return _emit(Deferred(format, leaf), extra_args)

        return jax.tree.map(select, updates), state

    return optax.GradientTransformationExtraArgs(optax.identity().init, update)


class RandomKState(NamedTuple):
    draws: jax.Array


def random_k(
    k: int = 128, chunk_size: int = 4096, *, seed: int = 0
) -> optax.GradientTransformationExtraArgs:
    """Keeps `k` random entries of every chunk, fresh at each call.

    All replicas draw the same entries from `seed`, so the indices cost nothing to send.
    """
    _check_density(k, chunk_size)
    arguments.check_integer("seed", seed, 0, 2**32 - 1)

    def init(params: Any) -> RandomKState:
        return RandomKState(jnp.zeros((), jnp.uint32))

    def update(updates: Any, state: Any, params: Any = None, **extra_args: Any) -> tuple[Any, Any]:
        arguments.check_dense(updates, "sl.random_k", _ORDER)
        key = jax.random.fold_in(jax.random.key(seed, impl="threefry2x32"), state.draws)
        leaves, structure = jax.tree.flatten(updates)

        def select(number: int, leaf: jax.Array) -> Deferred | Payload:
            format = Format(jnp.shape(leaf), int(k), int(chunk_size), indices="seeded")
            leaf_seed = jax.random.key_data(jax.random.fold_in(key, number))
            return _emit(Deferred(format, leaf, leaf_seed), extra_args)

        payloads = [select(number, leaf) for number, leaf in enumerate(leaves)]
        return jax.tree.unflatten(structure, payloads), RandomKState(state.draws + 1)

    return optax.GradientTransformationExtraArgs(init, update)


def quantize(bits: int = 2, scheme: str = "lloyd") -> optax.GradientTransformationExtraArgs:
    """Codes the values of payloads, or of dense leaves, in `bits` bits each.

    >>> coder = sl.quantize(bits=2)
    >>> payloads, _ = coder.update(jnp.array([1.0, -1.0, 4.0, -4.5, 3.5]), coder.init(None))
    >>> sl.decode(payloads).tolist()
    [1.0, -1.0, 4.0, -4.0, 4.0]

    Args:
      bits: 1 to 8, or 16 to round to bfloat16.
      scheme: "lloyd" sends a sign and one of 2**(bits - 1) magnitudes fitted to each chunk.
        "published" is the paper's: even bins over six standard deviations of the leaf.
    """
    arguments.check_choice("scheme", scheme, codes.schemes())
    if bits != 16:
        arguments.check_integer("bits (unless 16, for bfloat16)", bits, 1, 8)
    coding = "bfloat16" if bits == 16 else scheme

    def update(updates: Any, state: Any, params: Any = None, **extra_args: Any) -> tuple[Any, Any]:
        def code(leaf: Any) -> Deferred | Payload:
            if not is_compressed(leaf):
                arguments.check_dense(leaf, "sl.quantize", _ORDER)
                leaf = Deferred(Format(jnp.shape(leaf), _DENSE_CHUNK, _DENSE_CHUNK, "dense"), leaf)
            if leaf.format.code != "float32":
                raise TypeError("These payloads are quantized already. Use sl.quantize once.")
            format = dataclasses.replace(leaf.format, code=coding, bits=int(bits))
            if isinstance(leaf, Deferred):
                return _emit(dataclasses.replace(leaf, format=format), extra_args)
            leaf.check()
            return encode.quantize(leaf, format)

        return jax.tree.map(code, updates, is_leaf=is_compressed), state

    return optax.GradientTransformationExtraArgs(optax.identity().init, update)
