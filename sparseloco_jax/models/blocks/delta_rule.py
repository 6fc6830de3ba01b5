"""The gated delta rule, a chunk of positions at a time.

Axes: B batch, T positions, H heads, K key size, V value size, N chunks, C positions of a chunk.

Each head has a state S [K, V]. At each position it decays, moves what it holds for the key
towards the value, and is read with the query:

    S ← exp(log_decay) · S
    S ← S + key ⊗ update,  where update = write · (value - key S)
    output = query S

The updates of a chunk depend on each other through a triangular system. With that solved, only
two matrix products for each chunk are left to be done in turn. The method is that of "Gated Delta
Networks" (Yang, Kautz and Hatamizadeh, 2025).
"""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

from sparseloco_jax.compress.varying import varying_like

CHUNK = 64
FORGET = -1e4
"""A `log_decay` that leaves exactly nothing of the state, and keeps all sums finite."""


def _decays(log_decay_C: jax.Array) -> jax.Array:
    """[C, C]: how much of what position j wrote is left at position i. Zero for a later j.

    Each entry is a sum of its own. As the difference of two running sums, a slow decay would be
    lost to rounding after a fast one.
    """
    upto = np.tri(log_decay_C.shape[-1], dtype=np.float32)
    terms = log_decay_C[..., None, :] * np.expand_dims(upto, tuple(range(log_decay_C.ndim - 1)))
    sums = jnp.einsum("...im,mj->...ij", terms, np.tril(upto, -1), precision="highest")
    return jnp.tril(jnp.exp(sums))


@jax.custom_jvp
def _inverse(below_CxC: jax.Array) -> jax.Array:
    """Of the identity plus a strictly lower triangle, in diagonal blocks that double in size.

    The power series explodes where keys repeat. `triangular_solve` can hang on several CPU
    devices, where each waits for threads that the others hold.
    """
    rows, columns = np.indices(below_CxC.shape[-2:])

    def joining(level: int) -> jax.Array:
        """The entries between the two halves of each block of 2 ** (level + 1) rows."""
        mask = (rows ^ columns) >> level == 1
        return jnp.where(jnp.broadcast_to(mask, below_CxC.shape), below_CxC, 0)

    inverse = jnp.broadcast_to(np.float32(rows == columns), below_CxC.shape) - joining(0)
    for level in range(1, (len(rows) - 1).bit_length()):
        inverse -= _between_two(inverse, joining(level))
    return inverse


@_inverse.defjvp
def _inverse_jvp(primals: tuple, tangents: tuple) -> tuple[jax.Array, jax.Array]:
    inverse = _inverse(*primals)
    return inverse, -_between_two(inverse, *tangents)


def _between_two(outer: jax.Array, inner: jax.Array) -> jax.Array:
    return jnp.matmul(jnp.matmul(outer, inner, precision="high"), outer, precision="high")


def gated_delta_rule(
    q_BxTxHxK: jax.Array,
    k_BxTxHxK: jax.Array,
    v_BxTxHxV: jax.Array,
    log_decay_BxTxH: jax.Array,
    write_BxTxH: jax.Array,
    state_BxHxKxV: jax.Array,
    chunk: int = CHUNK,
) -> tuple[jax.Array, jax.Array]:
    """The outputs [B, T, H, V] and the last state, in float32. No key may be longer than 1.

    Products take their factors in the type of the values. The decays, the triangular system and
    the state are float32. No exponent is positive, so nothing overflows at any length.
    """
    (batch, length, heads, _), dtype = v_BxTxHxV.shape, v_BxTxHxV.dtype
    chunk = min(chunk, length)

    def in_chunks(x: jax.Array) -> jax.Array:
        """[N, B, H, C, ...]. The padding neither decays nor writes."""
        x = jnp.pad(x, [(0, 0), (0, -length % chunk)] + [(0, 0)] * (x.ndim - 2))
        return jnp.moveaxis(x.reshape(batch, -1, chunk, *x.shape[2:]), (1, 2), (0, 3))

    def product(formula: str, a: jax.Array, b: jax.Array) -> jax.Array:
        return jnp.einsum(
            formula, a.astype(dtype), b.astype(dtype), preferred_element_type=jnp.float32
        )

    times, pairs = partial(product, "...ij,...jk->...ik"), partial(product, "...ik,...jk->...ij")
    q, k, v, log_decay, write = map(
        in_chunks, (q_BxTxHxK, k_BxTxHxK, v_BxTxHxV, log_decay_BxTxH, write_BxTxH)
    )
    between = _decays(log_decay)
    since_start = jnp.exp(jnp.cumsum(log_decay, axis=-1))[..., None]

    system = jnp.tril(write[..., None] * pairs(k, k) * between, -1)
    solved = _inverse(system) * write[..., None, :]

    def step(state: jax.Array, own: tuple[jax.Array, ...]) -> tuple[jax.Array, tuple]:
        values, reading_keys, writing_keys, kept = own
        updates = values - times(reading_keys, state)
        after = kept * state + product("...ck,...cv->...kv", writing_keys, updates)
        return after, (state.astype(dtype), updates.astype(dtype))

    each_chunk = (
        times(solved, v),
        times(solved, k * since_start).astype(dtype),
        (k * between[..., -1, :, None]).astype(dtype),
        since_start[..., -1:, :],
    )
    first = varying_like(state_BxHxKxV, *each_chunk)
    last, (states, updates) = jax.lax.scan(step, first, each_chunk)
    out = since_start * times(q, states) + times(pairs(q, k) * between, updates)
    out = jnp.moveaxis(out, (0, 3), (1, 2)).reshape(batch, -1, heads, out.shape[-1])
    return out[:, :length], last
