"""Text generation with a cache of keys, values and recurrent states."""

import math
from collections.abc import Sequence
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

from sparseloco_jax.errors import UserError
from sparseloco_jax.models.config import ModelConfig, Params
from sparseloco_jax.models.decoder import Caches, Decoder, empty_caches


def generate(
    config: ModelConfig,
    params: Params,
    prompt_tokens: Sequence[int] | np.ndarray | jax.Array,
    *,
    max_new_tokens: int,
    temperature: float = 1.0,
    top_p: float = 1.0,
    seed: int = 0,
    stop_tokens: Sequence[int] = (),
) -> np.ndarray:
    """The tokens that follow one prompt, as int32, without the prompt.

    Temperature 0 takes the likeliest token. `top_p` samples from the fewest likeliest tokens that
    hold this much probability. Any of `stop_tokens` ends the text, and is left out. Where the text
    outgrows `config.context`, the model goes on from the last half context of it.
    """
    prompt = np.asarray(prompt_tokens, np.int32)
    if prompt.ndim != 1 or not prompt.size:
        raise UserError("The prompt must be one sequence of at least one token.")
    if prompt.min() < 0 or prompt.max() >= config.vocab_size:
        raise UserError(
            f"The prompt has a token that is not among the model's {config.vocab_size}, such as "
            "one added to the tokenizer later. Leave it out."
        )
    if max_new_tokens < 1:
        raise UserError(f"max_new_tokens must be at least 1, not {max_new_tokens}.")
    if not 0 <= temperature < math.inf:
        raise UserError(f"temperature must be 0 or more, not {temperature}.")
    if not 0 < top_p <= 1:
        raise UserError(f"top_p must be above 0 and at most 1, not {top_p}.")
    if not 0 <= seed < 2**32:
        raise UserError(f"seed must be from 0 to 2^32 - 1, not {seed}.")
    stop = np.array([token for token in stop_tokens if 0 <= token < config.vocab_size], np.int32)
    context = config.context or math.inf
    text, end = prompt, len(prompt) + max_new_tokens
    while len(text) < end:
        seen = text if len(text) <= context else text[-math.ceil(context / 2) :]
        # The cache has the same size for all later stretches, so they share one program.
        room = int(min(max_new_tokens, context + 1 - len(seen)))
        key = jax.random.fold_in(jax.random.key(np.uint32(seed)), len(text))
        tokens, count = _generate(config, room, temperature, top_p, params, seen, key, stop)
        text = np.concatenate([text, np.asarray(tokens)[: int(count)]])[:end]
        if text[-1] in stop:
            return text[len(prompt) : -1]
    return text[len(prompt) :]


def sample(key: jax.Array, logits_V: jax.Array, temperature: float, top_p: float) -> jax.Array:
    """One token."""
    if temperature == 0:
        return jnp.argmax(logits_V)
    logits_V = (logits_V - logits_V.max()) / max(temperature, 1e-20)
    if top_p < 1:
        ranked = jnp.sort(logits_V, descending=True)
        chances = jax.nn.softmax(ranked)
        last = jnp.sum(jnp.cumsum(chances)[:-1] < top_p)
        logits_V = jnp.where(logits_V >= ranked[last], logits_V, -jnp.inf)
    return jax.random.categorical(key, logits_V)


@partial(jax.jit, static_argnums=(0, 1, 2, 3))
def _generate(
    config: ModelConfig,
    limit: int,
    temperature: float,
    top_p: float,
    params: Params,
    prompt: jax.Array,
    key: jax.Array,
    stop: jax.Array,
) -> tuple[jax.Array, jax.Array]:
    model, known = Decoder(config, params), len(prompt) - 1
    cache: Caches | None = empty_caches(config, 1, known + limit)
    if known:
        cache = model.features(prompt[None, :-1], cache=cache).cache

    # tokens[0] is the prompt's last token, and tokens[i] the i-th new one.
    def unfinished(state: tuple) -> jax.Array:
        count, tokens, _ = state
        return (count < limit) & ((count == 0) | (tokens[count] != stop).all())

    def step(state: tuple) -> tuple:
        count, tokens, cache = state
        x, cache, _ = model.features(tokens[count][None, None], cache=cache, start=known + count)
        token = sample(jax.random.fold_in(key, count), model.logits(x)[0, 0], temperature, top_p)
        return count + 1, tokens.at[count + 1].set(token), cache

    first = (jnp.int32(0), jnp.full(limit + 1, prompt[-1]), cache)
    count, tokens, _ = jax.lax.while_loop(unfinished, step, first)
    return tokens[1:], count
