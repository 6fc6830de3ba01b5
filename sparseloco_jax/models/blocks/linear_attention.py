"""The Gated DeltaNet layer: a short convolution, and then a recurrent state in place of keys.

Axes: B batch, T positions, D width, H value heads, F features of all queries, keys and values.
"""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax.ad_checkpoint import checkpoint_name

from sparseloco_jax.models.blocks.attention import Place
from sparseloco_jax.models.blocks.delta_rule import FORGET, gated_delta_rule
from sparseloco_jax.models.blocks.norms import RMSNorm
from sparseloco_jax.models.blocks.projection import Projection
from sparseloco_jax.models.blocks.weights import Weight
from sparseloco_jax.models.config import LinearHeads, ModelConfig, Params
from sparseloco_jax.models.interface import Label
from sparseloco_jax.models.recompute import ATTENTION
from sparseloco_jax.models.sharding import COLUMNS, ROWS, gather, shard_batch

MATRICES = ("linear_qkv", "linear_gate", "linear_decay", "linear_write", "linear_output")


class Recurrence(NamedTuple):
    """All that a layer keeps of the positions so far."""

    recent: jax.Array
    """The convolution's last inputs: [B, its size - 1, F]."""
    state: jax.Array
    """Float32 [B, H, key size, value size]."""

    @classmethod
    def empty(cls, config: ModelConfig, *leading: int) -> "Recurrence":
        heads = config.linear_heads
        return cls(
            jnp.zeros((*leading, config.linear_convolution - 1, heads.features), config.dtype),
            jnp.zeros((*leading, heads.values, heads.key_size, heads.value_size), jnp.float32),
        )


def weights(config: ModelConfig) -> dict[str, Weight]:
    heads, taps = config.linear_heads, config.linear_convolution
    values = heads.values * heads.value_size
    # As a router, it gives a few separate numbers, and is no matrix for Muon.
    per_head = Weight((config.width, heads.values), Label(), config.width**-0.5)
    return {
        "linear_qkv": Weight.matrix(config.width, heads.features),
        "linear_convolution": Weight((taps, 1, heads.features), Label(), taps**-0.5),
        "linear_write": per_head,
        "linear_decay": per_head,
        # Most heads begin with a memory of between a few positions and a few hundred.
        "linear_decay_bias": Weight((heads.values,), Label(decays=False), 1.3, start=-4.6),
        "linear_log_rate": Weight((heads.values,), Label(decays=False), 0.7, start=1.4),
        "linear_norm": Weight.vector(heads.value_size, start=1),
        "linear_gate": Weight.matrix(config.width, values),
        "linear_output": Weight.matrix(values, config.width, additions=2 * config.layers),
    }


class LinearAttention(nnx.Module):
    """It takes the place of `Attention`. A new document starts from nothing."""

    def __init__(self, config: ModelConfig, params: Params) -> None:
        self.config = config
        self.linear_qkv, self.linear_gate = (
            Projection(params[n], cut=COLUMNS) for n in MATRICES[:2]
        )
        self.linear_decay, self.linear_write = (Projection(params[n]) for n in MATRICES[2:4])
        self.linear_convolution = nnx.Param(params["linear_convolution"])
        self.linear_decay_bias = nnx.Param(params["linear_decay_bias"])
        self.linear_log_rate = nnx.Param(params["linear_log_rate"])
        self.linear_norm = RMSNorm(config, params["linear_norm"], plain=True)
        self.linear_output = Projection(params["linear_output"], cut=ROWS)

    def __call__(
        self, x_BxTxD: jax.Array, place: Place, cache: Recurrence | None = None
    ) -> tuple[jax.Array, Recurrence | None]:
        """The output, and this layer's cache after the new positions."""
        taps, bias, log_rate = (
            gather(weight[...], jnp.float32)
            for weight in (self.linear_convolution, self.linear_decay_bias, self.linear_log_rate)
        )
        step_BxTxH = jax.nn.softplus(self.linear_decay(x_BxTxD) + bias[None, None])
        # Computed again in the backward pass: that costs little, and each chunk's state is large.
        out, after = jax.checkpoint(partial(_mixed, self.config.linear_heads), prevent_cse=False)(
            shard_batch(self.linear_qkv(x_BxTxD)),  # Whole: a cut would not follow the heads.
            taps,
            -jnp.exp(log_rate)[None, None] * step_BxTxH,
            jax.nn.sigmoid(self.linear_write(x_BxTxD).astype(jnp.float32)),
            place.documents,
            Recurrence.empty(self.config, len(x_BxTxD)) if cache is None else cache,
        )
        out, gate = checkpoint_name(out, ATTENTION), jax.nn.silu(self.linear_gate(x_BxTxD))
        out = self.linear_output(self.linear_norm(out).reshape(gate.shape) * gate)
        return out, None if cache is None else after


def _convolved(seen_BxSxF: jax.Array, taps: jax.Array, begins_BxT: jax.Array | None) -> jax.Array:
    """Causal, for the last T of the S positions. No tap reaches back past a document's start."""
    reach = len(taps) - 1
    length = seen_BxSxF.shape[1] - reach
    terms = [seen_BxSxF[:, i : i + length] * taps[i][None] for i in range(reach + 1)]
    if begins_BxT is not None:
        number = jnp.pad(jnp.cumsum(begins_BxT, axis=1), [(0, 0), (reach, 0)])[..., None]
        for i in range(reach):
            terms[i] = jnp.where(number[:, i : i + length] == number[:, reach:], terms[i], 0)
    return sum(terms[1:], terms[0])


def _mixed(
    heads: LinearHeads,
    qkv_BxTxF: jax.Array,
    taps: jax.Array,
    log_decay_BxTxH: jax.Array,
    write_BxTxH: jax.Array,
    documents_BxT: jax.Array | None,
    before: Recurrence,
) -> tuple[jax.Array, Recurrence]:
    """All that passes between positions."""
    (batch, length, _), dtype, begins_BxT = qkv_BxTxF.shape, qkv_BxTxF.dtype, None
    if documents_BxT is not None:
        begins_BxT = jnp.pad(documents_BxT[:, 1:] != documents_BxT[:, :-1], [(0, 0), (1, 0)])
        log_decay_BxTxH = jnp.where(begins_BxT[..., None], FORGET, log_decay_BxTxH)
    seen = jnp.concatenate([before.recent, qkv_BxTxF], axis=1)
    keys = heads.keys * heads.key_size
    q, k, v = jnp.split(jax.nn.silu(_convolved(seen, taps, begins_BxT)), [keys, 2 * keys], axis=-1)

    def unit(x: jax.Array) -> jax.Array:
        x = x.reshape(batch, length, heads.keys, heads.key_size)
        x *= jax.lax.rsqrt(jnp.sum(x * x, axis=-1, keepdims=True) + 1e-6)
        return jnp.repeat(x, heads.values // heads.keys, axis=2)

    out, state = gated_delta_rule(
        unit(q) * heads.key_size**-0.5,
        unit(k),
        v.reshape(batch, length, heads.values, heads.value_size).astype(dtype),
        log_decay_BxTxH,
        write_BxTxH,
        shard_batch(before.state),
    )
    return shard_batch(out.astype(dtype)), Recurrence(seen[:, length:], state)
