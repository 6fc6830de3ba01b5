"""Decoders in Flax NNX, and pure functions over their parameters as a nested dict of arrays."""

from sparseloco_jax.models.build import build
from sparseloco_jax.models.config import ModelConfig
from sparseloco_jax.models.decoder import Decoder, init_params, param_specs
from sparseloco_jax.models.hugging_face.load import load_pretrained, pretrained_config
from sparseloco_jax.models.hugging_face.save import save_pretrained
from sparseloco_jax.models.interface import Batch, Label, Model
from sparseloco_jax.models.objective import loss
from sparseloco_jax.models.sampling import generate

__all__ = [
    "Batch",
    "Decoder",
    "Label",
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
