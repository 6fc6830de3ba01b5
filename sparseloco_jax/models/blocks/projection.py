"""A linear layer whose weights may rest in shards."""

import jax
from flax import nnx
from jax.ad_checkpoint import checkpoint_name

from sparseloco_jax.models.recompute import PRODUCT
from sparseloco_jax.models.sharding import gather, project


class Projection(nnx.Module):
    """`nnx.Linear` around given weights. It computes in the type of its input.

    `cut` is that of its `Weight`, and `kept_as` the name by which `model.recompute` knows it.
    """

    def __init__(
        self,
        kernel: jax.Array,
        bias: jax.Array | None = None,
        cut: int | None = None,
        kept_as: str = PRODUCT,
    ) -> None:
        self.cut, self.kept_as = cut, kept_as
        self.kernel = nnx.Param(kernel)
        self.bias = nnx.data(None) if bias is None else nnx.Param(bias)

    def __call__(self, x_BxTxI: jax.Array) -> jax.Array:
        out = checkpoint_name(project(x_BxTxI, self.kernel[...], self.cut), self.kept_as)
        return out if self.bias is None else out + gather(self.bias[...], out.dtype)[None, None]


class Adapted(nnx.Module):
    """A projection, plus one through two thin matrices."""

    def __init__(self, base: Projection, a: jax.Array, b: jax.Array) -> None:
        self.base, self.a, self.b = base, Projection(a), Projection(b)

    def __call__(self, x_BxTxI: jax.Array) -> jax.Array:
        return self.base(x_BxTxI) + self.b(self.a(x_BxTxI))
