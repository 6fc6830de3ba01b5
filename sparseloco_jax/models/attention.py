"""Causal grouped-query attention: splash attention on TPU, cuDNN on GPU, or plain XLA.

Axes: B batch, T query positions, S key positions, H query heads, G key heads, K head size.
"""

import math
from functools import partial

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec as P

from sparseloco_jax.errors import UserError
from sparseloco_jax.models.sharding import AXIS, fsdp_size


def attend(
    q_BxTxHxK: jax.Array, k_BxSxGxK: jax.Array, v_BxSxGxK: jax.Array, start: jax.Array | int = 0
) -> jax.Array:
    """Attention in plain XLA, for queries at positions `start`, `start + 1`, and so on."""
    batch, length, heads, size = q_BxTxHxK.shape
    _, keys, groups, _ = k_BxSxGxK.shape
    # The queries that share a key head become rows of one matrix.
    q = (q_BxTxHxK * size**-0.5).swapaxes(1, 2).reshape(batch, groups, -1, size)
    k, v = k_BxSxGxK.swapaxes(1, 2), v_BxSxGxK.swapaxes(1, 2)
    positions = start + jnp.tile(jnp.arange(length), heads // groups)
    mask = jnp.where(jnp.arange(keys)[None, :] <= positions[:, None], 0, -1e30)[None, None]
    scores = jnp.einsum("bgtk,bgsk->bgts", q, k, preferred_element_type=jnp.float32) + mask
    # The softmax divides after the product with the values, which is the smaller array.
    weights = jnp.exp(scores - jax.lax.stop_gradient(scores.max(axis=-1, keepdims=True)))
    out = (weights.astype(v.dtype) @ v) / weights.sum(axis=-1, keepdims=True)
    return out.astype(v.dtype).reshape(batch, heads, length, size).swapaxes(1, 2)


def causal_attention(q: jax.Array, k: jax.Array, v: jax.Array, choice: str) -> jax.Array:
    """Attention over whole sequences, by the implementation that `model.attention` chooses."""
    if choice == "xla":
        return attend(q, k, v)
    mesh = jax.sharding.get_abstract_mesh()
    # The mesh knows the target, also when a CPU process compiles for a TPU.
    platform = mesh.abstract_device.platform if mesh.abstract_device else jax.default_backend()
    if obstacle := _obstacle(platform, q):
        if choice == "fused":
            raise UserError(f'model.attention is "fused", which needs {obstacle}. Use "auto".')
        return attend(q, k, v)
    kernel = splash_attention if platform == "tpu" else _cudnn_attention
    if not mesh.auto_axes:
        return kernel(q, k, v)
    # The compiler cannot partition a kernel, so each device is handed its own sequences.
    spec = P(AXIS) if fsdp_size() > 1 else P()
    return jax.shard_map(
        kernel, in_specs=spec, out_specs=spec, axis_names=set(mesh.auto_axes), check_vma=False
    )(q, k, v)


def _obstacle(platform: str, q: jax.Array) -> str | None:
    """What the platform's fused kernel needs and does not have."""
    batch, length, _, size = q.shape
    if platform == "tpu":
        if length % 128 or size % 64:
            return "sequence lengths in multiples of 128 and head sizes in multiples of 64"
    elif platform in ("gpu", "cuda"):
        capability = str(getattr(jax.local_devices()[0], "compute_capability", ""))
        if not capability[:1].isdigit() or float(capability) < 8:
            return "an NVIDIA GPU of compute capability 8.0 or later"
        if q.dtype != jnp.bfloat16 or size % 8 or size > 128:
            return "bfloat16 and a head size that is a multiple of 8, up to 128"
    else:
        return f"a TPU or a GPU, not {platform}"
    return "a batch that divides evenly over the fsdp axis" if batch % fsdp_size() else None


def _cudnn_attention(q: jax.Array, k: jax.Array, v: jax.Array) -> jax.Array:
    return jax.nn.dot_product_attention(q, k, v, is_causal=True, implementation="cudnn")


def splash_attention(
    q: jax.Array, k: jax.Array, v: jax.Array, *, interpret: bool = False
) -> jax.Array:
    """JAX's block-sparse TPU kernel, which skips the blocks that the causal mask hides."""
    # Imported here: Pallas is slow to import, and only a TPU needs it.
    from jax.experimental.pallas.ops.tpu import splash_attention as splash

    _, length, heads, size = q.shape
    block = math.gcd(length, 512)
    kernel = splash.make_splash_mha_single_device(
        splash.MultiHeadMask([splash.CausalMask((length, length))] * heads),
        block_sizes=splash.BlockSizes(
            block_q=block,
            block_kv=block,
            block_q_dkv=block,
            block_kv_dkv=block,
            block_q_dq=block,
            block_kv_dq=block,
        ),
        interpret=interpret,
    )
    swap = partial(jnp.swapaxes, axis1=1, axis2=2)
    return swap(jax.vmap(kernel)(swap(q * size**-0.5), swap(k), swap(v)))
