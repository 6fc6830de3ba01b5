"""Gated DeltaNet: its rule against the plain recurrence, and the model that is built on it."""

import dataclasses
import re

import chex
import jax
import numpy as np
import pytest
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from sparseloco_jax.errors import UserError
from sparseloco_jax.models import Batch, Decoder, ModelConfig, build, param_specs
from sparseloco_jax.models.blocks.delta_rule import FORGET, gated_delta_rule
from sparseloco_jax.models.decoder import empty_caches
from tests.models.weights import random_params, small

CONFIG = small("qwen3_5", layers=2, attention_every=2)
PARAMS = random_params(CONFIG)
TOKENS = np.random.default_rng(0).integers(0, 256, (2, 81), np.int32)
# Documents shorter than the convolution, one across two chunks, and one that begins a chunk.
STARTS = [0, 20, 21, 23, 70], [0, 64]
DOCUMENTS = np.stack([np.searchsorted(own, np.arange(80), "right") for own in STARTS])
ALL = np.ones((2, 80), bool)


def gradient_of(config):
    return jax.value_and_grad(lambda params, batch: build(config).loss(params, batch)[0])


gradient = jax.jit(gradient_of(CONFIG))


def largest_gap(ours, expected):
    gaps = jax.tree.map(lambda a, b: np.abs(a - b).max() / np.abs(b).max(), ours, expected)
    return np.max(jax.tree.leaves(gaps))


def recurrence(q, k, v, log_decay, write, state):
    """One position at a time, in float64."""
    state, outputs = np.float64(state), []
    for t in range(q.shape[1]):
        state = state * np.exp(np.float64(log_decay[:, t, :, None, None]))
        update = write[:, t, :, None] * (v[:, t] - np.einsum("bhk,bhkv->bhv", k[:, t], state))
        state = state + k[:, t, :, :, None] * update[:, :, None, :]
        outputs.append(np.einsum("bhk,bhkv->bhv", q[:, t], state))
    return np.stack(outputs, axis=1), state


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-5), ("bfloat16", 0.06)])
def test_chunks_follow_the_recurrence_over_a_long_and_hard_sequence(dtype, tolerance):
    rng, shape = np.random.default_rng(0), (1, 8200, 4)
    q, k, v = rng.normal(size=(3, *shape, 8))
    log_decay, write = -rng.exponential(0.02, shape), rng.random(shape)
    # Head 0 never forgets, 1 always overwrites one key, 2 forgets fast at times, and 3 all at once.
    log_decay[..., :2], write[..., 1], k[:, :, 1] = 0, 1, k[:, :1, 1]
    log_decay[:, ::7, 2], log_decay[:, ::50, 3] = -3000, FORGET
    q, k = (x / np.linalg.norm(x, axis=-1, keepdims=True) for x in (q, k))
    inputs = [np.float32(x) for x in (q, k, v, log_decay, write, rng.normal(size=(1, 4, 8, 8)))]
    ours = jax.jit(gated_delta_rule)(*inputs[:2], inputs[2].astype(dtype), *inputs[3:])
    gap = largest_gap(jax.device_get(ours), recurrence(*inputs))
    print(f"{dtype}: largest relative gap {gap:.1e}")
    assert gap < tolerance


@pytest.mark.slow
def test_a_packed_row_has_the_loss_and_the_gradient_of_its_documents_alone():
    def alone(row, start, stop):
        """At the start of a row, so that nothing comes before it."""
        tokens, counted = np.tile(np.roll(TOKENS[row], -start), (2, 1)), ALL.copy()
        counted[:, stop - start :] = False
        own = jax.device_get(gradient(PARAMS, Batch(tokens, counted, DOCUMENTS * 0)))
        return jax.tree.map(lambda x: x * (stop - start) / ALL.size, own)

    each = [
        alone(row, start, stop)
        for row, starts in enumerate(STARTS)
        for start, stop in zip(starts, [*starts[1:], 80], strict=True)
    ]
    expected = jax.tree.map(lambda *parts: sum(parts), *each)
    packed, joined = (
        jax.device_get(gradient(PARAMS, Batch(TOKENS, ALL, x))) for x in (DOCUMENTS, DOCUMENTS * 0)
    )
    print(f"largest relative gap {largest_gap(packed, expected):.1e}")
    assert largest_gap(packed, expected) < 1e-4
    assert largest_gap(joined, expected) > 0.1

    # Not even rounding crosses a boundary.
    counted = DOCUMENTS[:, -1:] == DOCUMENTS
    others = np.where(np.pad(~counted, [(0, 0), (0, 1)]), 255 - TOKENS, TOKENS)
    chex.assert_trees_all_equal(
        *(gradient(PARAMS, Batch(tokens, counted, DOCUMENTS)) for tokens in (TOKENS, others))
    )


@pytest.mark.slow
def test_in_shards_and_bfloat16_the_gradient_is_close_and_no_sequence_leaves_its_device():
    config = dataclasses.replace(CONFIG, dtype="bfloat16", remat=True)
    mesh, batch = Mesh(jax.devices()[:2], ("fsdp",)), Batch(TOKENS, ALL, DOCUMENTS)
    shardings = jax.tree.map(lambda spec: NamedSharding(mesh, spec), param_specs(config, 2))
    placed = jax.device_put((PARAMS, batch), (shardings, NamedSharding(mesh, P("fsdp"))))
    with jax.set_mesh(mesh):
        compiled = jax.jit(gradient_of(config)).lower(*placed).compile()
        ours = jax.device_get(compiled(*placed))
    assert 0 < largest_gap(ours, jax.device_get(gradient(PARAMS, batch))) < 0.15
    gathered = re.findall(r"\[([\d,]*)\]\S* all-gather", compiled.as_text())
    assert gathered
    assert "lapack" not in compiled.as_text()  # Its batches can hang on several CPU devices.
    assert not [shape for shape in gathered if shape.count(",") > 2]


@pytest.mark.slow
def test_the_cache_carries_the_state_and_the_convolution():
    @jax.jit
    def features(tokens, cache=None, start=0):
        return Decoder(CONFIG, PARAMS).features(tokens, cache=cache, start=start)[:2]

    cache, parts = empty_caches(CONFIG, 2, 12), []
    for start in range(0, 12, 2):
        part, cache = features(TOKENS[:, start : start + 2], cache, start)
        parts.append(part)
    np.testing.assert_allclose(np.hstack(parts), features(TOKENS[:, :12])[0], atol=1e-4)


def test_the_program_does_not_grow_with_depth():
    def equations(layers):
        model = build(small("qwen3_5", layers=layers))
        return str(jax.make_jaxpr(model.loss)(model.shapes, Batch(TOKENS))).count(" = ")

    assert equations(7) == equations(61)


def test_only_the_layers_with_attention_cost_more_at_length():
    model = build(small("qwen3_5", layers=7))
    assert model.flops_per_token(1100) - model.flops_per_token(100) == 12 * 2 * 32 * 500
    weights = sum(x.size for x in jax.tree.leaves(model.shapes)) - 256 * 32 - 32
    assert model.flops_per_token(2) == 6 * weights + 5 * 18 * 4 * 8 * 6 + 12 * 2 * 32


def test_muon_takes_the_wide_matrices_and_the_rates_do_not_decay():
    labels = {k: v for k, v in build(CONFIG).labels["linear_blocks"].items() if "linear" in k}
    taken = {name for name, label in labels.items() if label.matrix_axes == (1, 2)}
    assert taken == {"linear_qkv", "linear_gate", "linear_output"}
    kept = {name for name, label in labels.items() if not label.decays}
    assert kept == {"linear_decay_bias", "linear_log_rate", "linear_norm"}


def test_the_default_model_has_a_layer_with_attention():
    assert ModelConfig(family="qwen3_5").stacks == {"blocks": [2], "linear_blocks": [0, 1]}
    assert small("qwen3_5", attention_every=1).stacks == {"blocks": [0, 1, 2, 3]}


@pytest.mark.parametrize(
    ("field", "value"),
    [("attention_every", 3), ("linear_value_heads", 3), ("rope_fraction", 0.4)],
)
def test_a_bad_setting_is_named(field, value):
    with pytest.raises(UserError, match=f"model.{field}"):
        dataclasses.replace(CONFIG, **{field: value})
