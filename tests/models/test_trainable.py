"""Which weights are trained, and what the model then computes."""

import chex
import jax
import numpy as np
import pytest

from sparseloco_jax import named_code
from sparseloco_jax.errors import UserError
from sparseloco_jax.models import Batch, ModelConfig, build, patterns
from sparseloco_jax.models.config import LoraConfig
from sparseloco_jax.models.trainable import trainable
from tests.models.weights import random_params, small

CONFIG, NO_LORA = small("qwen2", layers=5), LoraConfig()
BATCH = Batch(np.random.default_rng(0).integers(0, 256, (2, 9)))


@pytest.mark.parametrize(
    ("pattern", "expected"),
    [
        ("blocks.1", ["blocks.1.query"]),
        ("blocks.2-10", ["blocks.2.query_bias", "blocks.10.query"]),
        ("query", ["blocks.1.query", "blocks.10.query"]),
        ("blocks.*.query*", ["blocks.1.query", "blocks.2.query_bias", "blocks.10.query"]),
        ("*norm", ["final_norm"]),
        ("norm", []),
        ("", []),
    ],
)
def test_a_pattern_matches_whole_words(pattern, expected):
    names = "blocks.1.query", "blocks.2.query_bias", "blocks.10.query", "final_norm"
    assert [name for name in names if patterns.matches(pattern, name)] == expected


@pytest.mark.parametrize(
    ("config", "lora", "freeze", "message"),
    [
        (CONFIG, NO_LORA, ("head", "q_proj"), r"'q_proj' matches none .*blocks\.0-4\.query,.*head"),
        (CONFIG, NO_LORA, ("blocks.5",), "matches none"),
        (CONFIG, NO_LORA, ("*",), "nothing to train: .*embedding"),
        (CONFIG, LoraConfig(2), ("blocks",), r"nothing to train: .*blocks\.0-4\.down"),
        (CONFIG, LoraConfig(2, targets=("head",)), (), r"lora.targets 'head' .*blocks\.0-4\.up"),
        (small("qwen3_moe"), LoraConfig(2, targets=("up",)), (), r"blocks\.0-1\.output\.$"),
    ],
)
def test_a_choice_of_nothing_or_everything_is_refused_with_the_names(config, lora, freeze, message):
    with pytest.raises(UserError, match=message):
        trainable(config, lora, freeze)


def test_frozen_layers_leave_their_stacks_and_come_back_in_order():
    model, params = trainable(CONFIG, NO_LORA, ("embedding", "0", "2-3")), random_params(CONFIG)
    trained, frozen = model.trained_of(params, 0), model.frozen_of(params)
    assert "embedding" in frozen.keys() - trained.keys()
    assert "head" in trained.keys() - frozen.keys()
    np.testing.assert_array_equal(trained["blocks.up"], params["blocks"]["up"][[1, 4]])
    chex.assert_trees_all_equal(jax.device_get(jax.jit(model.merged)(trained, frozen)), params)


def test_a_layer_has_its_number_in_the_model_whichever_stack_holds_it():
    config = small("qwen3_5", layers=7)
    model, params = trainable(config, NO_LORA, ("blocks.0-3", "linear_*")), random_params(config)
    trained, frozen = model.trained_of(params, 0), model.frozen_of(params)
    np.testing.assert_array_equal(trained["blocks.up"], params["blocks"]["up"][1:])
    np.testing.assert_array_equal(trained["linear_blocks.up"], params["linear_blocks"]["up"][3:])
    assert "linear_blocks.linear_qkv" not in trained
    chex.assert_trees_all_equal(jax.device_get(jax.jit(model.merged)(trained, frozen)), params)
    adapter = trainable(config, LoraConfig(2, targets=("4-5.up", "query")), ())
    assert adapter.layers == {"query": [2, 5], "up": [5], "linear_blocks.up": [4]}


def test_a_model_of_one_s_own_is_frozen_by_its_paths():
    name = "examples.recurrent_model:build"
    named_code.allow(name)
    config = ModelConfig(factory=name)
    first, *rest = jax.tree.leaves_with_path(build(config).shapes)
    pattern = jax.tree_util.keystr(first[0], simple=True, separator=".")
    model = trainable(config, NO_LORA, (pattern,))
    assert (list(model.frozen_shapes), len(model.shapes)) == ([pattern], len(rest))
    merged = jax.eval_shape(model.merged, model.shapes, model.frozen_shapes)
    assert jax.tree.structure(merged) == jax.tree.structure(build(config).shapes)
    with pytest.raises(UserError, match="needs a built-in family"):
        trainable(config, LoraConfig(2), ())


@pytest.mark.slow
def test_an_adapter_has_the_loss_and_the_gradient_of_its_merged_model():
    lora = LoraConfig(rank=3, alpha=6.0, targets=("value", "down"))
    model, frozen = trainable(CONFIG, lora, ("blocks.1",)), random_params(CONFIG)
    rng, layers = np.random.default_rng(1), [0, 2, 3, 4]
    factors = jax.tree.map(lambda x: np.float32(rng.normal(0, 0.2, x.shape)), model.shapes)
    merged = jax.tree.map(np.copy, frozen)
    for name in "value", "down":
        merged["blocks"][name][layers] += 2 * factors[name]["a"] @ factors[name]["b"]
    chex.assert_trees_all_close(jax.jit(model.merged)(factors, frozen), merged, atol=1e-6)

    (ours, _), grads = jax.jit(jax.value_and_grad(model.loss, has_aux=True))(factors, BATCH, frozen)
    (loss, _), dense = jax.jit(jax.value_and_grad(build(CONFIG).loss, has_aux=True))(merged, BATCH)
    assert float(ours) == pytest.approx(float(loss), rel=1e-5)
    expected = 2 * factors["down"]["a"].swapaxes(1, 2) @ np.asarray(dense["blocks"]["down"])[layers]
    np.testing.assert_allclose(grads["down"]["b"], expected, atol=1e-4 * np.abs(expected).max())
