"""Fine-tunes somebody else's model through `sl.sparseloco` alone.

The blocks are the Linen GPT-2 of the `flaxmodels` package, with the pretrained weights of
distilgpt2. Two replicas train them on Python source; the embeddings stay frozen.

    pip install ".[hf]" flaxmodels
    python examples/distilgpt2.py
"""

import inspect
import json
import tarfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import jax
import numpy as np
import optax
from flax import linen
from flaxmodels.gpt2.gpt2 import GPT2Block
from huggingface_hub import hf_hub_download
from safetensors.numpy import load_file
from tokenizers import Tokenizer

import sparseloco_jax as sl

NAME = "distilbert/distilgpt2"
REPLICAS, ROUNDS, SYNC_EVERY, LENGTH = 2, 2, 2, 64


def load_model() -> tuple[Callable[[Any, jax.Array], jax.Array], Any]:
    """A function from parameters and tokens to logits, and the pretrained parameters."""
    settings = json.loads(Path(hf_hub_download(NAME, "config.json")).read_text())
    config = SimpleNamespace(**{"n_inner": None, "scale_attn_weights": True} | settings)
    tensors = load_file(hf_hub_download(NAME, "model.safetensors"))

    def layer(name: str, weight: str) -> dict[str, np.ndarray]:
        name = f"transformer.{name}"
        return {weight: tensors[f"{name}.weight"], "bias": tensors[f"{name}.bias"]}

    def dense_pair(first: str, second: str) -> dict[str, Any]:
        return {"Dense_0": layer(first, "kernel"), "Dense_1": layer(second, "kernel")}

    params = [
        {
            "LayerNorm_0": layer(f"h.{i}.ln_1", "scale"),
            "GPT2SelfAttention_0": dense_pair(f"h.{i}.attn.c_attn", f"h.{i}.attn.c_proj"),
            "LayerNorm_1": layer(f"h.{i}.ln_2", "scale"),
            "GPT2MLP_0": dense_pair(f"h.{i}.mlp.c_fc", f"h.{i}.mlp.c_proj"),
        }
        for i in range(config.n_layer)
    ]
    frozen = {
        "words": tensors["transformer.wte.weight"],
        "places": tensors["transformer.wpe.weight"],
        "norm": layer("ln_f", "scale"),
    }

    def logits(frozen: Any, params: Any, tokens: jax.Array) -> jax.Array:
        x = frozen["words"][tokens] + frozen["places"][None, : tokens.shape[1]]
        x, _ = jax.lax.scan(lambda x, p: GPT2Block(config).apply({"params": p}, x), x, params)
        x = linen.LayerNorm(config.layer_norm_epsilon).apply({"params": frozen["norm"]}, x)
        return x @ frozen["words"].T

    stacked = jax.tree.map(lambda *layers: np.stack(layers), *params)
    return jax.tree_util.Partial(logits, jax.device_put(frozen)), stacked


def loss(params: Any, model: Any, tokens: jax.Array) -> jax.Array:
    logits = model(params, tokens[:, :-1])
    return optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, 1:]).mean()


def main() -> tuple[float, float]:
    """Returns the held-out loss before and after."""
    model, params = load_model()
    tokenizer = Tokenizer.from_file(hf_hub_download(NAME, "tokenizer.json"))
    tokens = np.array(tokenizer.encode(inspect.getsource(tarfile)).ids, np.int32)
    rows = tokens[: len(tokens) // LENGTH * LENGTH].reshape(-1, LENGTH)
    rows = np.random.default_rng(0).permutation(rows)
    held_out, batches = rows[:8], rows[8 : 8 + ROUNDS * SYNC_EVERY * REPLICAS]

    tx = sl.sparseloco(optax.adamw(2e-4), SYNC_EVERY, "replica", steps=ROUNDS * SYNC_EVERY)

    @partial(jax.jit, donate_argnums=(0, 1))
    @partial(jax.vmap, in_axes=(0, 0, None, 0), axis_name="replica")
    def step(params: Any, state: Any, model: Any, batch: jax.Array) -> tuple[Any, Any]:
        updates, state = tx.update(jax.grad(loss)(params, model, batch), state, params)
        return optax.apply_updates(params, updates), state

    before = float(jax.jit(loss)(params, model, held_out))
    params = jax.tree.map(lambda leaf: np.stack([leaf] * REPLICAS), params)
    state = jax.jit(jax.vmap(tx.init))(params)
    for batch in batches.reshape(-1, REPLICAS, 1, LENGTH):
        params, state = step(params, state, model, batch)
    anchor = jax.tree.map(lambda leaf: np.asarray(leaf)[0], sl.synced_params(state))
    after = float(jax.jit(loss)(anchor, model, held_out))
    print(f"held-out loss: {before:.3f} before, {after:.3f} after {ROUNDS} rounds")
    return before, after


if __name__ == "__main__":
    main()
