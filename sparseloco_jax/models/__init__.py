"""A Llama in Flax NNX, and pure functions over its parameters as a nested dict of arrays."""

from sparseloco_jax.models.build import build
from sparseloco_jax.models.config import ModelConfig
from sparseloco_jax.models.export import save_pretrained
from sparseloco_jax.models.interface import Batch, Label, Model
from sparseloco_jax.models.llama import Llama, init_params
from sparseloco_jax.models.objective import loss
from sparseloco_jax.models.pretrained import load_pretrained, pretrained_config
from sparseloco_jax.models.sampling import generate
from sparseloco_jax.models.sharding import param_specs

__all__ = [
    "Batch",
    "Label",
    "Llama",
    "Model",
    "ModelConfig",
    "build",
    "generate",
    "init_params",
    "load_pretrained",
    "loss",
    "param_specs",
    "pretrained_config",
    "save_pretrained",
]
