import jax
import numpy as np

from sparseloco_jax.models import ModelConfig
from sparseloco_jax.models.decoder import param_shapes


def random_params(config, seed=0):
    """Weights from NumPy, which compiles nothing. Norm scales differ too, so a mix-up shows."""
    rng = np.random.default_rng(seed)

    def mean(name):
        adds_one = config.traits.norms_add_one and name != "linear_norm"
        return (
            -3.0 if name == "linear_decay_bias" else float(name.endswith("_norm") and not adds_one)
        )

    return jax.tree.map_with_path(
        lambda path, leaf: rng.normal(mean(path[-1].key), 0.2, leaf.shape).astype(np.float32),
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
        # Heads this small give outputs near zero, whose rounding the usual epsilon magnifies.
        "qwen3_5": {"layers": 4, "attention_every": 3, "rope_fraction": 0.5, "norm_eps": 0.01}
        | {"linear_key_heads": 2, "linear_value_heads": 4}
        | {"linear_key_dim": 8, "linear_value_dim": 6},
        "olmo3": {"sliding_window": 5, "full_layers": (1,), "rope_theta": 50.0}
        | {"rope_scaling": "yarn", "rope_factor": 4.0, "rope_original_context": 64},
    }
    shape = {"width": 32, "layers": 2, "heads": 4, "kv_heads": 2, "head_dim": 8, "ffn": 48}
    return ModelConfig(family=family, **shape | own.get(family, {}) | settings)
