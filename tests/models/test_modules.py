"""The built-in models as a Flax user meets them."""

import re
from pathlib import Path

import chex
import jax
import numpy as np
import optax
import pytest
from flax import nnx

from sparseloco_jax.models import Decoder
from sparseloco_jax.models.families import FAMILIES
from tests.models.weights import random_params, small

TOKENS = np.arange(16).reshape(2, 8)
call = nnx.jit(lambda model: model(TOKENS))


@pytest.mark.parametrize("family", FAMILIES)
def test_a_model_gives_back_the_weights_that_it_was_given(family):
    params = random_params(small(family))
    chex.assert_trees_all_equal(Decoder(small(family), params).params, params)


def test_the_manuals_adapters_train_and_leave_the_rest_alone(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    page = (Path(__file__).parents[2] / "docs/models.md").read_text()
    names = {"tokens": TOKENS}
    exec(re.search(r"## The models in Flax.*?```python(.*?)```", page, re.DOTALL)[1], names)
    model = names["model"]
    np.testing.assert_allclose(call(model), names["logits"], atol=1e-5)
    embedding, optimizer = (
        model.embedding[...],
        nnx.Optimizer(model, optax.sgd(1), wrt=nnx.LoRAParam),
    )

    @nnx.jit
    def step(model, optimizer):
        def loss(model):
            return optax.softmax_cross_entropy_with_integer_labels(model(TOKENS), TOKENS).mean()

        value, grads = nnx.value_and_grad(loss, argnums=nnx.DiffState(0, nnx.LoRAParam))(model)
        optimizer.update(model, grads)
        return value

    first, *_, last = (step(model, optimizer) for _ in range(3))
    assert last < first
    assert (model.embedding[...] == embedding).all()
    with pytest.raises(ValueError, match="have been changed"):
        _ = model.params


def test_an_added_layer_keeps_its_state():
    config = small("llama")
    model = Decoder(config, random_params(config))
    dropouts = nnx.vmap(lambda rngs: nnx.Dropout(0.5, rngs=rngs))
    model.blocks.ffn = nnx.Sequential(model.blocks.ffn, dropouts(nnx.Rngs(0).split(config.layers)))
    with jax.numpy_rank_promotion("allow"):
        assert not np.allclose(call(model), call(model))
