"""Tunix's own trainer, checkpoints and export, with two replicas of two devices each."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import qwix
import safetensors.numpy
from flax import nnx
from jax.sharding import AxisType, NamedSharding
from tunix.models.qwen3 import model as qwen3
from tunix.models.qwen3 import params as qwen3_files
from tunix.sft import checkpoint_manager, peft_trainer

import sparseloco_jax as sl
from sparseloco_jax.frameworks.tunix import SparseLoCoTrainer

MESH = jax.make_mesh((2, 2, 1), ("replica", "fsdp", "tp"), (AxisType.Auto,) * 3)
SHAPE = {"vocab_size": 128, "embed_dim": 128, "hidden_dim": 128, "head_dim": 64}
CONFIG = qwen3.ModelConfig(
    num_layers=1, num_heads=2, num_kv_heads=2, rope_theta=10_000, norm_eps=1e-6, **SHAPE
)
TOKENS = np.random.default_rng(0).integers(1, 128, (8, 4, 8))
BATCHES = [peft_trainer.TrainingInput(tokens, np.ones_like(tokens)) for tokens in TOKENS]


@pytest.fixture(autouse=True)
def as_users_run_it():
    with jax.numpy_rank_promotion("allow"), MESH:
        yield


def model_inputs(batch):
    rows, length = batch.input_tokens.shape
    return {
        "input_tokens": batch.input_tokens,
        "input_mask": batch.input_mask,
        "positions": jnp.tile(jnp.arange(length), (rows, 1)),
        "attention_mask": jnp.tile(jnp.tri(length, dtype=bool), (rows, 1, 1)),
    }


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    """A folder as the hub would give it."""
    layer = {f"self_attn.{name}_proj": (128, 128) for name in "qkvo"}
    layer |= {f"mlp.{name}_proj": (128, 128) for name in ("gate", "up", "down")}
    layer |= {f"self_attn.{name}_norm": (64,) for name in "qk"}
    layer |= {f"{name}_layernorm": (128,) for name in ("input", "post_attention")}
    shapes = {f"model.layers.0.{name}": shape for name, shape in layer.items()}
    shapes |= {"model.embed_tokens": (128, 128), "lm_head": (128, 128), "model.norm": (128,)}
    rng, folder = np.random.default_rng(0), tmp_path_factory.mktemp("base")
    weights = {
        f"{name}.weight": rng.normal(len(shape) == 1, 0.05, shape).astype(np.float32)
        for name, shape in shapes.items()
    }
    safetensors.numpy.save_file(weights, folder / "model.safetensors")
    return str(folder)


def load(folder, dtype=jnp.float32):
    return qwen3_files.create_model_from_safe_tensors(folder, CONFIG, MESH, dtype)


def with_lora(model):
    provider = qwix.LoraProvider(module_path=".*(q|up)_proj", rank=8, alpha=8.0)
    return qwix.apply_lora_to_model(model, provider, rngs=nnx.Rngs(0), **model.get_model_input())


def trainer_of(model, inner, steps, **settings):
    # With shardings spelt as `jit` spells them, Tunix compiles its step once and not twice.
    nnx.update(model, jax.jit(lambda x: jax.tree.map(jnp.copy, x))(nnx.state(model, nnx.Param)))
    config = peft_trainer.TrainingConfig(eval_every_n_steps=2, max_steps=steps, **settings)
    trainer = SparseLoCoTrainer(model, inner, config, mesh=MESH, sync_every=2)
    return trainer.with_gen_model_input_fn(model_inputs)


def weights_of(model, kind=nnx.Param):
    return jax.device_get(nnx.as_pure(nnx.state(model, kind)))


def side_by_side(*trees):
    return zip(*map(jax.tree.leaves, trees), strict=True)


def assert_only_payloads_cross(trainer, weights):
    rows = NamedSharding(MESH, jax.P(*trainer.config.data_sharding_axis))
    state = trainer.model, trainer.optimizer, trainer.grad_accumulator
    step = nnx.jit(
        trainer.create_train_step_fn(), donate_argnames=("optimizer", "grad_accumulator")
    )
    batch = jax.device_put(BATCHES[0], rows)
    compiled = step.lower(*state, batch, is_update_step=jnp.array(True)).compile()
    coded = optax.chain(sl.chunked_top_k(), sl.quantize())
    payload = sl.payload_bytes(jax.eval_shape(lambda w: coded.update(w, coded.init(w))[0], weights))
    between = sl.link_bytes(compiled, MESH, "replica", sync=False)
    assert between <= 64
    expected = payload + 8 * MESH.size // MESH.shape["replica"]  # And each device's two lengths.
    assert sl.link_bytes(compiled, MESH, "replica") - between == pytest.approx(expected, rel=0.05)


def test_full_tuning_is_sparseloco_on_each_replicas_half_of_the_batch(base):
    model, inner = load(base), optax.inject_hyperparams(optax.sgd)(0.5)
    graph, start, rest = nnx.split(model, nnx.Param, ...)
    start, tx = weights_of(model), sl.sparseloco(optax.sgd(0.5), 2, "replicas", steps=2)

    def loss(weights, tokens):
        inputs = model_inputs(peft_trainer.TrainingInput(tokens, None))
        logits, _ = nnx.merge(graph, weights, rest)(
            tokens, inputs["positions"], None, inputs["attention_mask"]
        )
        return optax.softmax_cross_entropy_with_integer_labels(logits[:, :-1], tokens[:, 1:]).mean()

    @jax.jit
    @functools.partial(jax.vmap, axis_name="replicas")
    def reference(halves):
        def step(carry, tokens):
            value, grads = jax.value_and_grad(loss)(carry[0], tokens)
            updates, state = tx.update(grads, carry[1], carry[0])
            return (optax.apply_updates(carry[0], updates), state), value

        (_, state), losses = jax.lax.scan(step, (start, tx.init(start)), halves)
        return state.anchor, losses

    anchors, losses = reference(TOKENS[:2].reshape(2, 2, 2, 8).swapaxes(0, 1))
    trainer = trainer_of(model, inner, 2)
    trainer.train(BATCHES, BATCHES[-1:])

    logged = functools.partial(trainer.metrics_logger.get_metric_history, "", mode="train")
    np.testing.assert_allclose(logged("loss"), losses.mean(0), rtol=1e-5)
    np.testing.assert_array_equal(logged("learning_rate"), 0.5)
    for ours, theirs, first in side_by_side(weights_of(model), anchors, start):
        assert (ours != first).any()
        np.testing.assert_allclose(ours, theirs[0], atol=1e-5)
    assert_only_payloads_cross(trainer, start)


def test_lora_in_bfloat16_resumes_within_a_round_and_exports_the_anchor(base, tmp_path):
    def trained(folder, batches):
        trainer = trainer_of(
            with_lora(load(base, jnp.bfloat16)),
            optax.adamw(1e-2),
            4,
            gradient_accumulation_steps=2,
            checkpoint_root_directory=str(tmp_path / folder),
        )
        resumed_at = trainer.train_steps
        trainer.train(batches)
        return trainer, resumed_at

    whole, _ = trained("whole", BATCHES)
    with pytest.warns(RuntimeWarning, match="1 steps into a round"):
        stopped, _ = trained("resumed", BATCHES[:6])
    resumed, resumed_at = trained("resumed", BATCHES)
    assert resumed_at == 3
    states = (nnx.as_pure(nnx.state(trainer.optimizer)) for trainer in (whole, resumed))
    jax.tree.map(np.testing.assert_array_equal, *states)

    # Three steps in, the replicas have left the anchor, and Tunix has saved the anchor.
    saved = with_lora(load(base, jnp.bfloat16))
    manager = checkpoint_manager.CheckpointManager(str(tmp_path / "resumed"))
    manager.maybe_restore(saved, step=3, restore_only_lora_params=True)
    replicas, state = jax.device_get(nnx.as_pure(stopped.optimizer.opt_state))
    adapters = weights_of(saved, nnx.LoRAParam)
    for ours, anchor, own in side_by_side(adapters, state.anchor, replicas):
        np.testing.assert_array_equal(ours, anchor[0].astype(ours.dtype))
        assert (own[0] != own[1]).any()

    qwen3_files.save_lora_merged_model_as_safetensors(base, str(tmp_path / "out"), saved, 8, 8.0)
    before, after = (
        safetensors.numpy.load_file(f"{folder}/model.safetensors")
        for folder in (base, tmp_path / "out")
    )
    up, name = adapters["layers"][0]["mlp"]["up_proj"], "model.layers.0.mlp.up_proj.weight"
    change = (up["kernel_lora_a"].astype(np.float32) @ up["kernel_lora_b"].astype(np.float32)).T
    assert np.abs(change).max() > 1e-3
    np.testing.assert_allclose(after[name] - before[name], change, atol=1e-6, rtol=0.01)
    assert_only_payloads_cross(whole, adapters)


def test_mistakes_are_refused(base):
    model, config = load(base), peft_trainer.TrainingConfig(eval_every_n_steps=1)
    with pytest.raises(ValueError, match=r"max_steps \(3\) a multiple of sync_every \(2\)"):
        trainer_of(model, optax.sgd(1.0), 3)
    with pytest.raises(ValueError, match="axis named 'replica'"):
        SparseLoCoTrainer(model, optax.sgd(1.0), config, mesh=jax.make_mesh((2,), ("fsdp",)))
    odd = peft_trainer.TrainingInput(TOKENS[0, :3], TOKENS[0, :3])
    with pytest.raises(ValueError, match="batch of 3 cannot be shared out among 2"):
        trainer_of(model, optax.sgd(1.0), 2).train([odd])
