"""A parameter, described before it exists."""

import dataclasses

import jax
import jax.numpy as jnp

from sparseloco_jax.models.interface import Label
from sparseloco_jax.models.sharding import COLUMNS, ROWS


@dataclasses.dataclass(frozen=True)
class Weight:
    shape: tuple[int, ...]
    label: Label
    spread: float = 0.0
    """The standard deviation of its first values."""
    start: float = 0.0
    """Their mean."""
    cut: int | None = None
    """The axis that the mesh's axis "tensor" divides, if any."""

    @classmethod
    def matrix(cls, *shape: int, additions: int = 1) -> "Weight":
        """Matrices [..., in, out], whose products are one of `additions` terms of a sum."""
        axes = len(shape) - 2, len(shape) - 1
        cut = COLUMNS if additions == 1 else ROWS  # A sum's terms may come from several devices.
        return cls(shape, Label(True, axes), (shape[-2] * additions) ** -0.5, cut=cut)

    @classmethod
    def vector(cls, size: int, start: float = 0.0) -> "Weight":
        """A bias, or the scale of a norm."""
        return cls((size,), Label(decays=False), start=start)

    @property
    def of_experts(self) -> bool:
        """For one that is stacked over the layers."""
        return self.label.matrix_axes == (2, 3)

    def stacked(self, layers: int) -> "Weight":
        """One for each layer, along a new first axis."""
        axes = self.label.matrix_axes
        label = Label(self.label.decays, axes and (axes[0] + 1, axes[1] + 1))
        return dataclasses.replace(self, shape=(layers, *self.shape), label=label)

    def draw(self, key: jax.Array) -> jax.Array:
        if not self.spread:
            return jnp.full(self.shape, self.start, jnp.float32)
        noise = jax.random.normal(key, self.shape, jnp.float32) * self.spread
        return self.start + noise if self.start else noise
