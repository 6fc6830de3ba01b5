"""A linear layer whose weights may rest in shards."""

import jax
from flax import nnx

from sparseloco_jax.models.sharding import gather, project


class Projection(nnx.Module):
    """`nnx.Linear` around given weights. It computes in the type of its input."""

    def __init__(self, kernel: jax.Array, bias: jax.Array | None = None) -> None:
        self.kernel = nnx.Param(kernel)
        self.bias = nnx.data(None) if bias is None else nnx.Param(bias)

    def __call__(self, x_BxTxI: jax.Array) -> jax.Array:
        out = project(x_BxTxI, self.kernel[...])
        return out if self.bias is None else out + gather(self.bias[...], out.dtype)[None, None]


class Adapted(nnx.Module):
    """A projection, plus one through two thin matrices."""

    def __init__(self, base: Projection, a: jax.Array, b: jax.Array) -> None:
        self.base, self.a, self.b = base, Projection(a), Projection(b)

    def __call__(self, x_BxTxI: jax.Array) -> jax.Array:
        return self.base(x_BxTxI) + self.b(self.a(x_BxTxI))
