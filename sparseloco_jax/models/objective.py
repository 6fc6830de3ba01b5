"""The next-token loss. Axes: B batch, T positions, D width, V vocabulary, S shards, N tokens."""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero

from sparseloco_jax.compress.varying import varying_like
from sparseloco_jax.models import sharding
from sparseloco_jax.models.blocks.experts import imbalance
from sparseloco_jax.models.config import ModelConfig, Params
from sparseloco_jax.models.decoder import Decoder
from sparseloco_jax.models.interface import Batch, total_nats
from sparseloco_jax.models.sharding import SEQUENCES, constrained, shard_batch

_PADDING = -1


def batch_loss(
    config: ModelConfig, params: Params, batch: Batch
) -> tuple[jax.Array, dict[str, jax.Array]]:
    """`Model.loss`."""
    return decoder_loss(Decoder(config, params), batch)


def decoder_loss(model: Decoder, batch: Batch) -> tuple[jax.Array, dict[str, jax.Array]]:
    """The mean nats of the predictions that count, plus the experts' imbalance."""
    batch = jax.tree.map(shard_batch, batch._replace(tokens=jnp.asarray(batch.tokens, jnp.int32)))
    x_BxTxD, _, load = model.features(batch.inputs, batch.documents, batch.counted)
    config, targets = model.config, batch.targets
    if batch.counted is not None:
        targets = jnp.where(batch.counted, targets, _PADDING)
    with jax.named_scope("loss"):
        head = _Head(config.tie_embeddings, config.loss_chunk)
        plain = _nats(head, x_BxTxD, model.output_matrix, targets) / batch.predictions.clip(1)
    if load is None:
        return plain, {}
    uneven = imbalance(load.of_all_data(batch.predictions))
    return plain + config.balance * uneven, {"loss": plain, "imbalance": uneven}


def loss(config: ModelConfig, params: Params, tokens_BxT: jax.Array) -> jax.Array:
    """Mean nats of predicting `tokens[:, 1:]` from `tokens[:, :-1]`."""
    total, scalars = batch_loss(config, params, Batch(tokens_BxT))
    return scalars.get("loss", total)


class _Head(NamedTuple):
    tied: bool
    chunk: int


def _in_chunks(
    head: _Head, x_BxTxD: jax.Array, weight: jax.Array, targets_BxT: jax.Array, wanted: list[bool]
) -> tuple[jax.Array, Any, Any]:
    """The nats, and their gradients for `x` and for `weight` where those are `wanted`.

    Logits exist for one chunk of positions at a time, and give its gradients at once, so they are
    never computed again. The matrix is gathered once, and each device's gradient of it sent once.
    """
    (batch, length), dtype = targets_BxT.shape, x_BxTxD.dtype
    chunks = -(-length // head.chunk)
    shards = 1 if batch % sharding.batch_shards() else sharding.batch_shards()
    own = SEQUENCES if shards > 1 else None
    cut, axes = (sharding.ROWS, "vd") if head.tied else (sharding.COLUMNS, "dv")
    matrix, spec = sharding.gather(weight, dtype, cut), sharding.used_spec(weight.shape, cut)

    def chunked(x: jax.Array, fill: int) -> jax.Array:
        widths = [(0, 0), (0, -length % chunks)] + [(0, 0)] * (x.ndim - 2)
        x = jnp.pad(x, widths, constant_values=fill).reshape(batch, chunks, -1, *x.shape[2:])
        return constrained(x.swapaxes(0, 1).reshape(chunks, shards, -1, *x.shape[3:]), None, own)

    def add(sums: Any, chunk: tuple[jax.Array, jax.Array]) -> tuple[Any, Any]:
        (x_SxNxD, targets_SxN), (nats_S, for_weight), for_x = chunk, sums, None
        logits = jnp.einsum(f"snd,{axes}->snv", x_SxNxD, matrix, preferred_element_type="float32")
        logits = constrained(logits, own, None, spec[cut])
        of_shard = jax.vmap(jax.value_and_grad(total_nats))
        more_S, slopes = of_shard(logits, targets_SxN, targets_SxN != _PADDING)
        slopes = slopes.astype(dtype)
        if wanted[0]:
            for_x = constrained(jnp.einsum(f"snv,{axes}->snd", slopes, matrix), own)
        if wanted[1]:
            more = jnp.einsum(
                f"snd,snv->s{axes}", x_SxNxD, slopes, preferred_element_type="float32"
            )
            for_weight = constrained(for_weight + more, own, *spec)
        return (constrained(nats_S + more_S, own), for_weight), for_x

    zeros = jax.tree.map(
        lambda zero: varying_like(zero, x_BxTxD, weight, targets_BxT),
        (jnp.zeros(shards), jnp.zeros((shards, *weight.shape)) if wanted[1] else None),
    )
    pieces = chunked(x_BxTxD, 0), chunked(targets_BxT, _PADDING)
    (nats_S, for_weight), for_x = jax.lax.scan(add, zeros, pieces)
    if wanted[0]:
        for_x = for_x.reshape(chunks, batch, -1, for_x.shape[-1]).swapaxes(0, 1)
        for_x = shard_batch(for_x.reshape(batch, -1, for_x.shape[-1])[:, :length])
    if wanted[1]:  # It travels in the type of the activations, as the blocks' gradients do.
        for_weight = jax.lax.reduce_sum(for_weight.astype(dtype if shards > 1 else "float32"), [0])
        for_weight = constrained(for_weight, *sharding.resting_spec(weight.shape, cut))
    return nats_S.sum(), for_x, for_weight


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def _nats(head: _Head, x: jax.Array, weight: jax.Array, targets: jax.Array) -> jax.Array:
    return _in_chunks(head, x, weight, targets, [False, False])[0]


@partial(_nats.defjvp, symbolic_zeros=True)
def _nats_and_change(head: _Head, inputs: Any, changes: Any) -> tuple[jax.Array, jax.Array]:
    wanted = [not isinstance(change, SymbolicZero) for change in changes[:2]]
    x, weight, targets = inputs
    nats, *slopes = _in_chunks(head, x, weight, targets, wanted)
    terms = (
        jnp.sum(slope.astype("float32") * change.astype("float32"))
        for slope, change in zip(slopes, changes[:2], strict=True)
        if slope is not None
    )
    return nats, sum(terms, jnp.zeros(()))
