"""The next-token loss."""

import jax
import jax.numpy as jnp

from sparseloco_jax.models.config import ModelConfig, Params
from sparseloco_jax.models.llama import Llama
from sparseloco_jax.models.sharding import shard_batch

_PADDING = -1


def loss(config: ModelConfig, params: Params, tokens_BxT: jax.Array) -> jax.Array:
    """Mean nats of predicting `tokens[:, 1:]` from `tokens[:, :-1]`.

    Logits exist for `config.loss_chunk` positions at a time, in both passes.
    """
    model = Llama(config, params)
    tokens_BxT = shard_batch(jnp.asarray(tokens_BxT, jnp.int32))
    x_BxTxD, _ = model.features(tokens_BxT[:, :-1])
    targets_BxT = tokens_BxT[:, 1:]
    batch, length = targets_BxT.shape

    def nats(x_BxCxD: jax.Array, targets_BxC: jax.Array) -> jax.Array:
        logits = model.logits(shard_batch(x_BxCxD))
        # A masked sum fuses with the softmax; indexing would put a scatter in the backward pass.
        is_target = jax.nn.one_hot(targets_BxC, config.vocab_size, dtype=bool)
        each = jax.nn.logsumexp(logits, axis=-1) - jnp.where(is_target, logits, 0).sum(axis=-1)
        return jnp.where(targets_BxC == _PADDING, 0, each).sum()

    chunks = -(-length // config.loss_chunk)
    if chunks == 1:
        return nats(x_BxTxD, targets_BxT) / targets_BxT.size

    def in_chunks(x: jax.Array, fill: int) -> jax.Array:
        widths = [(0, 0), (0, -length % chunks)] + [(0, 0)] * (x.ndim - 2)
        x = jnp.pad(x, widths, constant_values=fill)
        return x.reshape(batch, chunks, -1, *x.shape[2:]).swapaxes(0, 1)

    sums = jax.lax.map(
        jax.checkpoint(lambda chunk: nats(*chunk), prevent_cse=False),
        (in_chunks(x_BxTxD, 0), in_chunks(targets_BxT, _PADDING)),
    )
    return sums.sum() / targets_BxT.size
