import dataclasses
import re
from functools import partial

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from sparseloco_jax.errors import UserError
from sparseloco_jax.models import (
    Batch,
    Decoder,
    ModelConfig,
    build,
    generate,
    init_params,
    loss,
    param_specs,
)
from sparseloco_jax.models.decoder import param_shapes
from sparseloco_jax.models.sampling import sample
from tests.models.weights import random_params, small

CONFIG = ModelConfig(vocab_size=96, width=32, layers=2, heads=4, kv_heads=2, ffn=128)
PARAMS = random_params(CONFIG)
TOKENS = np.random.default_rng(0).integers(0, 96, (4, 12), np.int32)


@jax.jit
def logits(tokens):
    return Decoder(CONFIG, PARAMS)(tokens)


@pytest.fixture(scope="module")
def plain():
    """Loss and gradient from all the logits at once, by optax."""

    def cross_entropy(params):
        out = Decoder(CONFIG, params)(TOKENS[:, :-1])
        return optax.softmax_cross_entropy_with_integer_labels(out, TOKENS[:, 1:]).mean()

    return jax.jit(jax.value_and_grad(cross_entropy))(PARAMS)


def test_default_model_has_193k_parameters_that_nnx_gives_back():
    config = ModelConfig()
    params = jax.eval_shape(
        lambda key: Decoder(config, init_params(config, key)).params,
        jax.random.key(0),
    )
    assert jax.tree.structure(params) == jax.tree.structure(param_shapes(config))
    assert sum(leaf.size for leaf in jax.tree.leaves(params)) == 192_960


def test_paper_settings_give_the_papers_parameter_count():
    config = ModelConfig(vocab_size=32_000, width=1536, layers=12, heads=12, ffn=5440)
    assert sum(leaf.size for leaf in jax.tree.leaves(param_shapes(config))) == 512_398_848


def test_a_position_sees_only_its_past():
    changed = TOKENS.copy()
    changed[:, 7] += 1
    moved = np.abs(logits(TOKENS) - logits(changed % 96)).max(axis=(0, 2))
    assert (moved[:7] == 0).all()
    assert (moved[7:] > 0).all()


def test_uneven_loss_chunks_and_remat_change_nothing(plain):
    config = dataclasses.replace(CONFIG, loss_chunk=4, remat=True)
    got = jax.jit(jax.value_and_grad(partial(loss, config)))(PARAMS, TOKENS)
    chex.assert_trees_all_close(got, plain, atol=1e-5)


def test_bfloat16_is_close_and_its_gradients_are_float32(plain):
    config = dataclasses.replace(CONFIG, dtype="bfloat16")
    value, grads = jax.jit(jax.value_and_grad(partial(loss, config)))(PARAMS, TOKENS)
    assert 0 < abs(value - plain[0]) < 0.02
    chex.assert_trees_all_equal_dtypes(grads, PARAMS)


def test_neither_pass_holds_all_logits():
    def lowered(chunk):
        config = dataclasses.replace(CONFIG, loss_chunk=chunk)
        tokens = np.zeros((4, 41), np.int32)
        return jax.jit(jax.grad(partial(loss, config))).lower(PARAMS, tokens).as_text()

    assert "160x96xf32" in lowered(40)
    assert not re.search(r"(160|4x40|5x32|5x4x8)x96xf32", lowered(8))


def test_program_does_not_grow_with_depth():
    def lines(layers):
        config = dataclasses.replace(CONFIG, layers=layers)
        program = jax.jit(jax.grad(partial(loss, config))).lower(param_shapes(config), TOKENS)
        return program.as_text().count("\n")

    assert lines(5) == lines(80)


def test_sharded_replicas_get_the_plain_gradient_and_keep_no_gathered_stack(plain):
    config = dataclasses.replace(CONFIG, loss_chunk=6)
    mesh = Mesh(np.reshape(jax.devices()[:4], (2, 2)), ("replica", "fsdp"))
    shardings = jax.tree.map(
        lambda spec: NamedSharding(mesh, P("replica", *spec)), param_specs(config, 2)
    )
    params = jax.device_put(jax.tree.map(lambda x: np.stack([x, x]), PARAMS), shardings)
    tokens = jax.device_put(np.stack([TOKENS] * 2), NamedSharding(mesh, P("replica", "fsdp")))
    with jax.set_mesh(mesh):
        step = jax.shard_map(
            jax.vmap(jax.grad(partial(loss, config))),
            in_specs=P("replica"),
            out_specs=P("replica"),
            axis_names={"replica"},
            check_vma=False,
        )
        compiled = jax.jit(step, out_shardings=shardings).lower(params, tokens).compile()
        grads = jax.device_get(compiled(params, tokens))
    chex.assert_trees_all_close(jax.tree.map(lambda x: x[1], grads), plain[1], atol=1e-5)
    # One layer's [32, 128] feed-forward matrix is gathered, but never both layers'.
    assert re.search(r"f32\[(1,)*32,128\]\S* all-gather", compiled.as_text())
    assert not re.search(r"f32\[(1,)*2,(1,)*32,128\]", compiled.as_text())


def test_specs_prefer_whole_tiles_then_any_even_split():
    specs = param_specs(ModelConfig(vocab_size=257, width=96, heads=4, ffn=256, layers=4), 4)
    assert specs["blocks"]["up"] == P(None, None, "fsdp")
    assert specs["blocks"]["down"] == P(None, "fsdp", None)
    assert specs["embedding"] == P(None, "fsdp")
    assert param_specs(ModelConfig(layers=5), 5)["blocks"]["query"] == P(None, None, None)


def test_only_counted_predictions_count_and_documents_do_not_see_each_other():
    model = build(dataclasses.replace(CONFIG, loss_chunk=4))
    of_batch = jax.jit(lambda *batch: model.loss(PARAMS, Batch(TOKENS, *batch))[0])
    documents = np.tile(np.arange(11) // 6, (4, 1))
    counted = (documents == 1) & (np.random.default_rng(1).random((4, 11)) < 0.6)
    # The second document alone, at the start of a sequence.
    alone = np.asarray(logits(np.roll(TOKENS, -6, axis=1)))[:, :5]
    each = optax.softmax_cross_entropy_with_integer_labels(alone, TOKENS[:, 7:])
    assert of_batch(counted, documents) == pytest.approx(
        float(each[counted[:, 6:]].mean()), abs=1e-5
    )
    assert of_batch(counted & False, documents) == 0


def test_a_window_lets_each_layer_see_exactly_that_far():
    config, changed = small("mistral", sliding_window=3), TOKENS.copy()
    changed[:, 2] += 1
    windowed = jax.jit(lambda tokens: Decoder(config, random_params(config))(tokens))
    moved = np.abs(windowed(TOKENS) - windowed(changed)).max(axis=(0, 2))
    assert np.flatnonzero(moved).tolist() == [2, 3, 4, 5, 6]


def test_a_window_lowers_the_operations_by_the_keys_that_it_hides():
    full, windowed = (build(small("mistral", sliding_window=w)) for w in (None, 100))
    hidden = np.maximum(np.arange(1, 1001) - 100, 0).mean()
    saved = full.flops_per_token(1000) - windowed.flops_per_token(1000)
    assert saved == pytest.approx(12 * 2 * 32 * hidden, rel=0.01)


def test_insisting_on_fused_attention_on_a_cpu_is_refused():
    with pytest.raises(UserError, match="a TPU or a GPU"):
        jax.eval_shape(
            partial(loss, dataclasses.replace(CONFIG, attention="fused")), PARAMS, TOKENS
        )


def test_cached_generation_follows_the_uncached_model_until_the_stop_token():
    greedy = partial(generate, CONFIG, PARAMS, TOKENS[0, :4], max_new_tokens=8, temperature=0)
    new = greedy()
    whole = np.tile(np.concatenate([TOKENS[0, :4], new]), (4, 1))
    np.testing.assert_array_equal(new, np.argmax(logits(whole)[0, 3:-1], axis=-1))
    assert list(greedy(stop_tokens=[999, int(new[5]), int(new[3])])) == list(
        new[: list(new).index(new[3])]
    )


def test_generation_past_the_context_goes_on_from_its_last_half():
    greedy = partial(generate, max_new_tokens=8, temperature=0)
    new = greedy(dataclasses.replace(CONFIG, context=8), PARAMS, TOKENS[0, :4])
    assert list(new[:5]) == list(greedy(CONFIG, PARAMS, TOKENS[0, :4])[:5])
    assert list(new[5:]) == list(greedy(CONFIG, PARAMS, new[1:5])[:3])


def test_sampling_follows_temperature_and_top_p():
    keys = jax.random.split(jax.random.key(0), 4000)
    # At temperature 2, these logits are the chances 0.1, 0.5, 0.15, 0.25.
    scores = 2 * np.log([0.1, 0.5, 0.15, 0.25])
    drawn = jax.jit(jax.vmap(lambda key: sample(key, jnp.asarray(scores), 2.0, 0.7)))(keys)
    shares = np.bincount(drawn, minlength=4) / 4000
    np.testing.assert_allclose(shares, [0, 2 / 3, 0, 1 / 3], atol=0.03)


@pytest.mark.parametrize(
    ("field", "value"),
    [
        ("layers", 0),
        ("width", 64.0),
        ("heads", 5),
        ("kv_heads", 3),
        ("head_dim", 7),
        ("rope_theta", float("nan")),
        ("rope_factor", 2.0),
        ("rope_beta_fast", 16.0),
        ("attention_every", 2),
        ("dtype", "float16"),
        ("remat", "yes"),
        ("sliding_window", 8),
        ("experts", 4),
        ("factory", "model.py"),
        ("generation", "[]"),
    ],
)
def test_a_bad_setting_is_named(field, value):
    with pytest.raises(UserError, match=f"model.{field}"):
        ModelConfig(**{field: value})
