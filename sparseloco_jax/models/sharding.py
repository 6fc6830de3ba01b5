"""Fully sharded data parallelism: weights rest in shards and are gathered just to be used.

The functions for activations read the mesh from `jax.set_mesh`, and add nothing to the program
unless that mesh has an automatic "fsdp" axis of more than one device.
"""

import jax
import jax.numpy as jnp
from jax.lax import with_sharding_constraint
from jax.sharding import PartitionSpec as P
from jax.typing import DTypeLike

AXIS = "fsdp"
_TILE = 64


def split(shape: tuple[int, ...], fsdp: int) -> P:
    """How an array lies on an axis "fsdp" of `fsdp` devices.

    Shards hold whole 64×64 tiles wherever they can, so that each device can compress its own.
    """
    stacks = [i for i, n in enumerate(shape[:-2]) if n % fsdp == 0]
    fits = [i for unit in (_TILE, 1) for i, n in enumerate(shape) if n % (unit * fsdp) == 0]
    return P(
        *(AXIS if fsdp > 1 and (stacks + fits)[:1] == [i] else None for i in range(len(shape)))
    )


def fsdp_size() -> int:
    """How many devices share the batch and the weights in the program being traced."""
    mesh = jax.sharding.get_abstract_mesh()
    return mesh.shape[AXIS] if AXIS in mesh.auto_axes else 1


def shard_batch(x: jax.Array) -> jax.Array:
    """Keeps the leading axis of an activation spread over the devices."""
    return with_sharding_constraint(x, P(AXIS)) if fsdp_size() > 1 else x


def gather(weight: jax.Array, dtype: DTypeLike) -> jax.Array:
    """The whole weight on every device, cast before it travels."""
    weight = weight.astype(dtype)
    if fsdp_size() == 1:
        return weight
    weight = with_sharding_constraint(weight, split(weight.shape, fsdp_size()))
    return with_sharding_constraint(weight, P())


def project(
    x_BxTxI: jax.Array,
    weight: jax.Array,
    *,
    transposed: bool = False,
    out_dtype: DTypeLike | None = None,
) -> jax.Array:
    """`x @ weight`, or `x @ weight.T`, in the type of `x`."""

    def product(x: jax.Array, shard: jax.Array) -> jax.Array:
        # With a single row axis, XLA's CPU backend needs far fewer transposed copies.
        rows, whole = x.reshape(-1, x.shape[-1]), gather(shard, x.dtype)
        formula = "ni,oi->no" if transposed else "ni,io->no"
        out = jnp.einsum(formula, rows, whole, preferred_element_type=out_dtype)
        return shard_batch(out.reshape(*x.shape[:-1], -1))

    if fsdp_size() == 1:
        return product(x_BxTxI, weight)
    # The backward pass gathers again. Otherwise each device would keep every layer's weights.
    return jax.checkpoint(product, prevent_cse=False)(x_BxTxI, weight)


def embed(table_VxD: jax.Array, tokens_BxT: jax.Array, dtype: DTypeLike) -> jax.Array:
    """Rows of the table. Their gradients add up in float32, as frequent tokens need."""
    if fsdp_size() == 1 or table_VxD.shape[1] % fsdp_size():
        return shard_batch(gather(table_VxD, jnp.float32)[tokens_BxT].astype(dtype))
    # Each device looks up its own columns for all tokens, so none holds the whole table.
    table_VxD = with_sharding_constraint(table_VxD, P(None, AXIS))
    x_BxTxD = table_VxD[with_sharding_constraint(tokens_BxT, P())].astype(dtype)
    return shard_batch(with_sharding_constraint(x_BxTxD, P(None, None, AXIS)))
