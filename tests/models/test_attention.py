from functools import partial

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AbstractDevice, AbstractMesh

from sparseloco_jax.errors import UserError
from sparseloco_jax.models import Batch, Decoder, build
from sparseloco_jax.models.blocks import attention
from sparseloco_jax.models.blocks.attention_kernels import (
    attend,
    attend_in_blocks,
    choose_kernel,
    cudnn_attention,
    splash_attention,
)
from tests.models.weights import random_params, small

as_cudnn = partial(cudnn_attention, implementation="xla")


def passes(kernel, shape, documents, window):
    """The value and gradients of a function of the kernel's output, for each of some replicas."""
    rng = np.random.default_rng(0)
    inputs = [rng.normal(size=(*shape, heads, 64)).astype(np.float32) for heads in (4, 2, 2)]

    def total(qkv, documents):
        return jnp.sin(kernel(*qkv, documents, scale=0.2, window=window)).mean() * 100

    with jax.numpy_rank_promotion("allow"):
        return jax.jit(jax.vmap(jax.value_and_grad(total)))(inputs, documents)


@pytest.mark.parametrize("packed", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_splash_kernel_agrees_with_xla_in_both_passes(packed):
    case = (1, 1, 128), np.arange(128)[None, None] // 50 if packed else None, 30 if packed else None
    fused = passes(partial(splash_attention, interpret=True), *case)
    chex.assert_trees_all_close(fused, passes(attend, *case), atol=1e-5)


@pytest.mark.parametrize("documents", [None, np.arange(48).reshape(2, 2, 12) // 7])
def test_what_cudnn_is_asked_for_agrees_with_xla_in_both_passes(documents):
    case = (2, 2, 12), documents, 4
    chex.assert_trees_all_close(passes(as_cudnn, *case), passes(attend, *case), atol=1e-5)


def test_a_fused_kernel_gets_each_layers_own_window(monkeypatch):
    config, tokens = small("gemma3"), np.arange(12)[None]

    def logits():
        return jax.jit(lambda params: Decoder(config, params)(tokens))(random_params(config))

    expected = logits()
    monkeypatch.setattr(attention, "choose_kernel", lambda *_: as_cudnn)
    with jax.numpy_rank_promotion("allow"):
        np.testing.assert_allclose(logits(), expected, atol=1e-4)


@pytest.mark.parametrize(
    ("card", "head_size", "obstacle"),
    [
        ("NVIDIA H100 80GB HBM3", 256, None),
        ("NVIDIA A100-SXM4-80GB", 128, None),
        ("NVIDIA A100-SXM4-80GB", 256, "up to 128"),
        ("Tesla T4", 128, "compute capability"),
    ],
)
def test_the_kernel_follows_the_meshs_card_and_not_the_local_device(card, head_size, obstacle):
    q = jax.ShapeDtypeStruct((2, 16, 4, head_size), jnp.bfloat16)
    mesh = AbstractMesh((2,), ("fsdp",), abstract_device=AbstractDevice(card, 1, "gpu"))
    with jax.sharding.use_abstract_mesh(mesh):
        assert (choose_kernel("auto", q, False) is attend_in_blocks) == bool(obstacle)
        if obstacle:
            with pytest.raises(UserError, match=obstacle):
                choose_kernel("fused", q, False)


@pytest.mark.parametrize(
    ("packed", "window"), [(False, None), (True, None), (True, 5), (False, 20)]
)
def test_attention_in_blocks_agrees_with_the_whole_in_both_passes(packed, window):
    case = (1, 2, 23), np.arange(46).reshape(1, 2, 23) // 9 if packed else None, window
    in_blocks = passes(partial(attend_in_blocks, block=7), *case)
    chex.assert_trees_all_close(in_blocks, passes(attend, *case), atol=1e-5)


def test_with_no_fused_kernel_a_gradients_memory_is_linear_in_the_length():
    model = build(small("gemma3"))

    def temporaries(length):
        batch = Batch(jax.ShapeDtypeStruct((1, length + 1), np.int32))
        program = jax.jit(jax.grad(model.loss, has_aux=True)).lower(model.shapes, batch).compile()
        return program.memory_analysis().temp_size_in_bytes

    assert temporaries(8192) < 4.2 * temporaries(2048)


@pytest.mark.parametrize(("version", "fused"), [((0, 10, 2), False), ((0, 11, 1), True)])
def test_cudnn_gets_no_mask_from_a_jax_that_would_ask_for_its_gradient(monkeypatch, version, fused):
    monkeypatch.setattr(jax, "__version_info__", version)
    q = jax.ShapeDtypeStruct((2, 16, 4, 64), jnp.bfloat16)
    mesh = AbstractMesh((2,), ("fsdp",), abstract_device=AbstractDevice("NVIDIA H100", 1, "gpu"))
    with jax.sharding.use_abstract_mesh(mesh):
        assert (choose_kernel("auto", q, True) is not attend_in_blocks) == fused
        assert choose_kernel("auto", q, False) is not attend_in_blocks
