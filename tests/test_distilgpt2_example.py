import runpy
from pathlib import Path

import jax
import numpy as np
import pytest

pytestmark = pytest.mark.parity


@pytest.fixture(scope="module")
def example():
    return runpy.run_path(str(Path(__file__).parent.parent / "examples" / "distilgpt2.py"))


def test_the_model_is_distilgpt2(example):
    import torch
    import transformers

    tokens = np.arange(100, 116)[None]
    theirs = transformers.AutoModelForCausalLM.from_pretrained(example["NAME"])
    model, params = example["load_model"]()
    expected = theirs(torch.tensor(tokens)).logits.detach()
    np.testing.assert_allclose(jax.jit(model)(params, tokens), expected, atol=2e-3)


def test_its_held_out_loss_falls(example):
    before, after = example["main"]()
    assert after < before - 0.1
