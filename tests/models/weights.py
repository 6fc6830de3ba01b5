import jax
import numpy as np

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
