"""SparseLoCo for JAX: train language models over slow links.

The names listed here are public, with `sparseloco_jax.wire`, `sparseloco_jax.swarm` and the
adapters in `sparseloco_jax.frameworks`. All else is private.
"""

import importlib
from typing import TYPE_CHECKING, Any

from sparseloco_jax.transforms.compressors import chunked_top_k, quantize, random_k
from sparseloco_jax.transforms.error_feedback import error_feedback
from sparseloco_jax.transforms.gather import all_gather_average
from sparseloco_jax.transforms.local_steps import local_steps, synced_params
from sparseloco_jax.transforms.payloads import decode, payload_bytes
from sparseloco_jax.transforms.per_shard import per_shard
from sparseloco_jax.transforms.presets import diloco, sparseloco
from sparseloco_jax.transforms.replicas import replicate, stacked
from sparseloco_jax.transforms.stride import strided
from sparseloco_jax.transforms.thinned import thinned_average
from sparseloco_jax.transforms.traffic import link_bytes

if TYPE_CHECKING:
    from sparseloco_jax.models import Batch, Label, Model

__all__ = [
    "Batch",
    "Label",
    "Model",
    "all_gather_average",
    "chunked_top_k",
    "decode",
    "diloco",
    "error_feedback",
    "link_bytes",
    "local_steps",
    "payload_bytes",
    "per_shard",
    "quantize",
    "random_k",
    "replicate",
    "sparseloco",
    "stacked",
    "strided",
    "synced_params",
    "thinned_average",
]


def __getattr__(name: str) -> Any:
    # These two need optional packages, so they load on first use.
    if name in ("wire", "swarm"):
        return importlib.import_module(f"{__name__}.{name}")
    if name in ("Batch", "Label", "Model"):  # Their package loads Flax.
        return getattr(importlib.import_module(f"{__name__}.models"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
