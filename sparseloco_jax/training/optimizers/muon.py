"""Muon for the matrices that the model names, at AdamW's step size, and AdamW for the rest."""

from typing import Any

import jax
import optax

from sparseloco_jax.models import Label
from sparseloco_jax.training.config import InnerConfig


def direction(config: InnerConfig, labels: Any) -> optax.GradientTransformation:
    def axes_of(params: Any) -> Any:
        def axes(label: Label, leaf: Any) -> Any:
            if isinstance(leaf, optax.MaskedNode):
                return leaf
            return label.matrix_axes and optax.contrib.MuonDimensionNumbers(*label.matrix_axes)

        return jax.tree.map(axes, labels, params)

    return optax.contrib.muon(
        -1.0,  # Only the direction: decay and rate follow, as for AdamW.
        adam_b1=config.b1,
        adam_b2=config.b2,
        muon_weight_dimension_numbers=axes_of,
        consistent_rms=0.2,
    )
