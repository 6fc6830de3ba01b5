import jax
import numpy as np

from sparseloco_jax.models import ModelConfig
from sparseloco_jax.models.decoder import param_shapes


def random_params(config, seed=0):
    """Weights from NumPy, which compiles nothing. Norm scales differ too, so a mix-up shows."""
    rng = np.random.default_rng(seed)
    return jax.tree.map_with_path(
        lambda path, leaf: rng.normal(
            float(path[-1].key.endswith("_norm")), 0.2, leaf.shape
        ).astype(np.float32),
        param_shapes(config),
    )


def small(family, **settings):
    """A model with every part of its family, and a window that a dozen tokens pass."""
    own = {
        "mistral": {"sliding_window": 5},
        "qwen2": {"sliding_window": 5, "full_layers": (0,)},
        "qwen3": {"head_dim": 12},
        "qwen3_moe": {"experts": 8, "active_experts": 2, "balance": 0.1},
        "gemma3": {"sliding_window": 5, "full_layers": (1,), "query_scalar": 5}
        | {"rope_local_theta": 50.0, "rope_scaling": "linear", "rope_factor": 8.0},
    }
    shape = {"width": 32, "layers": 2, "heads": 4, "kv_heads": 2, "head_dim": 8, "ffn": 48}
    return ModelConfig(family=family, **shape | own.get(family, {}) | settings)
