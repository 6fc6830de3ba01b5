"""A language model that is no transformer: a gated linear recurrence, in Flax NNX.

sparseloco train --model.factory examples.recurrent_model:build --out runs/recurrent
"""

from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

import sparseloco_jax as sl


class Recurrent(nnx.Module):
    """state ← keep·state + (1 − keep)·new, where each token sets `keep` and `new`."""

    def __init__(self, vocab_size: int, width: int, rngs: nnx.Rngs) -> None:
        self.embed = nnx.Embed(vocab_size, width, rngs=rngs)
        self.gates = nnx.Linear(width, 2 * width, rngs=rngs)
        self.hidden = nnx.Linear(width, 4 * width, rngs=rngs)
        self.head = nnx.Linear(4 * width, vocab_size, rngs=rngs)

    def __call__(self, tokens_BxT: jax.Array, documents_BxT: jax.Array | None) -> jax.Array:
        keep, new = jnp.split(self.gates(self.embed(tokens_BxT)), 2, axis=-1)
        keep = nnx.sigmoid(keep)
        new *= 1 - keep
        if documents_BxT is not None:  # Each document starts from an empty state.
            keep *= (documents_BxT == jnp.roll(documents_BxT, 1, axis=1))[..., None]

        def advance(state: jax.Array, now: tuple) -> tuple[jax.Array, jax.Array]:
            state = now[0] * state + now[1]
            return state, state

        by_time = keep.swapaxes(0, 1), new.swapaxes(0, 1)
        _, states_TxBxD = jax.lax.scan(advance, jnp.zeros_like(new[:, 0]), by_time)
        return self.head(nnx.gelu(self.hidden(states_TxBxD.swapaxes(0, 1))))


def build(settings: Any) -> sl.Model:
    """`settings` holds the `--model.*` flags. A factory may also take no argument."""

    def make(key: jax.Array) -> Recurrent:
        return Recurrent(settings.vocab_size, settings.width, nnx.Rngs(key))

    graph, _ = nnx.split(nnx.eval_shape(make, jax.random.key(0)))

    def init(key: jax.Array) -> dict:
        return nnx.to_pure_dict(nnx.state(make(key)))

    def loss(params: dict, batch: sl.Batch) -> tuple[jax.Array, dict]:
        logits = nnx.merge(graph, params)(batch.inputs, batch.documents)
        return batch.cross_entropy(logits), {"largest_logit": logits.max()}

    return sl.Model(settings.vocab_size, init, loss)
