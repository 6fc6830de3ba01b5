"""The next-token loss."""

import jax
import jax.numpy as jnp

from sparseloco_jax.models.blocks.experts import imbalance
from sparseloco_jax.models.config import ModelConfig, Params
from sparseloco_jax.models.decoder import Decoder
from sparseloco_jax.models.interface import Batch, total_nats
from sparseloco_jax.models.sharding import shard_batch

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
    if batch.counted is None:
        plain = _nats_in_chunks(model, x_BxTxD, batch.targets) / batch.targets.size
    else:
        targets = jnp.where(batch.counted, batch.targets, _PADDING)
        plain = _nats_in_chunks(model, x_BxTxD, targets) / jnp.maximum(batch.predictions, 1)
    if load is None:
        return plain, {}
    uneven = imbalance(load)
    return plain + model.config.balance * uneven, {"loss": plain, "imbalance": uneven}


def loss(config: ModelConfig, params: Params, tokens_BxT: jax.Array) -> jax.Array:
    """Mean nats of predicting `tokens[:, 1:]` from `tokens[:, :-1]`."""
    total, scalars = batch_loss(config, params, Batch(tokens_BxT))
    return scalars.get("loss", total)


def _nats_in_chunks(model: Decoder, x_BxTxD: jax.Array, targets_BxT: jax.Array) -> jax.Array:
    """Logits exist for `loss_chunk` positions at a time, in both passes."""
    batch, length = targets_BxT.shape

    def nats(x_BxCxD: jax.Array, targets_BxC: jax.Array) -> jax.Array:
        return total_nats(model.logits(shard_batch(x_BxCxD)), targets_BxC, targets_BxC != _PADDING)

    chunks = -(-length // model.config.loss_chunk)
    if chunks == 1:
        return nats(x_BxTxD, targets_BxT)

    def in_chunks(x: jax.Array, fill: int) -> jax.Array:
        widths = [(0, 0), (0, -length % chunks)] + [(0, 0)] * (x.ndim - 2)
        x = jnp.pad(x, widths, constant_values=fill)
        return x.reshape(batch, chunks, -1, *x.shape[2:]).swapaxes(0, 1)

    sums = jax.lax.map(
        jax.checkpoint(lambda chunk: nats(*chunk), prevent_cse=False),
        (in_chunks(x_BxTxD, 0), in_chunks(targets_BxT, _PADDING)),
    )
    return sums.sum()
