"""Causal grouped-query attention: splash attention on TPU, cuDNN on GPU, or plain XLA.

Axes: B batch, T query positions, S key positions, H query heads, G key heads, K head size.

A query sees the keys up to its own position: with a `window`, only that many of them, its own
included; with `documents` [B, T], only those of its own document.
"""

import itertools
import math
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name
from jax.custom_batching import sequential_vmap

from sparseloco_jax.compress import target
from sparseloco_jax.errors import UserError
from sparseloco_jax.models.recompute import ATTENTION
from sparseloco_jax.models.sharding import SEQUENCES, TENSOR, batch_shards, spec_of

QUERIES_AT_ONCE = 512
"""Plain XLA holds the scores of this many positions at a time."""
_STAIRS = 4
"""They skip three eighths of the scores. More would skip little more, and compile for longer."""


def _visible(
    queries_T: jax.Array, keys: int, window: int | None, documents_BxS: jax.Array | None
) -> jax.Array:
    """Whether the query at each of these positions sees each key, as [B or 1, 1, T, S]."""
    behind = queries_T[:, None] - jnp.arange(keys)[None, :]
    visible = (behind >= 0 if window is None else (behind >= 0) & (behind < window))[None, None]
    if documents_BxS is None:
        return visible
    own_BxT = jnp.take(documents_BxS, queries_T, axis=1, mode="clip")
    return visible & (own_BxT[:, None, :, None] == documents_BxS[:, None, None, :])


def attend(
    q_BxTxHxK: jax.Array,
    k_BxSxGxK: jax.Array,
    v_BxSxGxK: jax.Array,
    documents: jax.Array | None = None,
    *,
    scale: float,
    window: int | None = None,
    start: jax.Array | int = 0,
) -> jax.Array:
    """Attention in plain XLA, for queries at positions `start`, `start + 1`, and so on."""
    batch, length, heads, size = q_BxTxHxK.shape
    _, keys, groups, _ = k_BxSxGxK.shape
    # The queries that share a key head become rows of one matrix.
    q = (q_BxTxHxK * scale).swapaxes(1, 2).reshape(batch, groups, -1, size)
    k, v = k_BxSxGxK.swapaxes(1, 2), v_BxSxGxK.swapaxes(1, 2)
    positions = start + jnp.tile(jnp.arange(length), heads // groups)
    mask = jnp.where(_visible(positions, keys, window, documents), 0, -1e30)
    scores = jnp.einsum("bgtk,bgsk->bgts", q, k, preferred_element_type=jnp.float32) + mask
    # The softmax divides after the product with the values, which is the smaller array.
    weights = jnp.exp(scores - jax.lax.stop_gradient(scores.max(axis=-1, keepdims=True)))
    out = (weights.astype(v.dtype) @ v) / weights.sum(axis=-1, keepdims=True)
    return out.astype(v.dtype).reshape(batch, heads, length, size).swapaxes(1, 2)


def attend_in_blocks(
    q_BxTxHxK: jax.Array,
    k_BxTxGxK: jax.Array,
    v_BxTxGxK: jax.Array,
    documents: jax.Array | None = None,
    *,
    scale: float,
    window: int | None = None,
    block: int = QUERIES_AT_ONCE,
) -> jax.Array:
    """`attend` for whole sequences, in memory that grows with their length and not its square.

    The queries are taken in a few stairs, each with only the keys up to its end.
    """
    length, outs = q_BxTxHxK.shape[1], []
    stairs = 1 if window else min(max(4 * length // block, 1), _STAIRS)
    for start, end in itertools.pairwise(length * n // stairs for n in range(stairs + 1)):
        seen = jax.tree.map(lambda x, end=end: x[:, :end], (k_BxTxGxK, v_BxTxGxK, documents))
        outs.append(_attend_last(q_BxTxHxK[:, start:end], seen, block, scale=scale, window=window))
    return checkpoint_name(jnp.concatenate(outs, axis=1), ATTENTION)


def _attend_last(q: jax.Array, seen: tuple, block: int, **options: Any) -> jax.Array:
    """For the last positions of the keys, values and documents that are `seen`.

    A block of queries reads only the keys in its window, and the backward pass scores it again.
    """
    length, keys = q.shape[1], seen[0].shape[1]
    before = keys - length
    if keys <= block:
        return attend(q, *seen, start=before, **options)
    blocks = -(-length // block)
    block = -(-length // blocks)
    reach = min(block + (options["window"] or keys) - 1, before + blocks * block)

    def padded(x: jax.Array) -> jax.Array:
        return jnp.pad(x, [(0, 0), (0, blocks * block - length)] + [(0, 0)] * (x.ndim - 2))

    q, seen = jax.tree.map(padded, (q, seen))

    def of_block(start: jax.Array) -> jax.Array:
        first = jnp.maximum(before + start + block - reach, 0)
        own = jax.lax.dynamic_slice_in_dim(q, start, block, axis=1)
        near = jax.tree.map(lambda x: jax.lax.dynamic_slice_in_dim(x, first, reach, axis=1), seen)
        return attend(own, *near, start=before + start - first, **options)

    # A loop of one block is unrolled, and XLA would then keep its scores after all.
    outs = jax.lax.map(
        jax.checkpoint(of_block, prevent_cse=blocks == 1), jnp.arange(blocks) * block
    )
    return outs.swapaxes(0, 1).reshape(q.shape)[:, :length]


def choose_kernel(choice: str, q: jax.Array, has_documents: bool) -> Callable[..., jax.Array]:
    """`attend_in_blocks` or a fused kernel, as `model.attention` chooses."""
    if choice == "xla":
        return attend_in_blocks
    mesh = jax.sharding.get_abstract_mesh()
    # The mesh knows the target, also when a CPU process compiles for an accelerator.
    device = mesh.abstract_device or jax.local_devices()[0]
    if obstacle := _obstacle(device, q, has_documents):
        if choice == "fused":
            raise UserError(f'model.attention is "fused", which needs {obstacle}. Use "auto".')
        return attend_in_blocks
    kernel = splash_attention if device.platform == "tpu" else cudnn_attention
    if not mesh.auto_axes:
        return kernel

    def on_each_device(*arrays: jax.Array | None, **options: Any) -> jax.Array:
        # The compiler cannot partition a kernel, so each device is handed its sequences and heads.
        heads = spec_of(SEQUENCES, None, TENSOR)
        return jax.shard_map(
            partial(kernel, **options),
            in_specs=(heads, heads, heads, spec_of(SEQUENCES))[: len(arrays)],
            out_specs=heads,
            axis_names=set(mesh.auto_axes),
            check_vma=False,
        )(*arrays)

    return on_each_device


def _obstacle(device: Any, q: jax.Array, has_documents: bool) -> str | None:
    """What the device's fused kernel needs and does not have."""
    batch, length, _, size = q.shape
    if device.platform == "tpu":
        if length % 128 or size % 64:
            return "sequence lengths in multiples of 128 and head sizes in multiples of 64"
    elif device.platform in ("gpu", "cuda"):
        if (capability := target.capability(device.device_kind)) < 8:
            return f"an NVIDIA GPU of compute capability 8.0 or later, not {device.device_kind}"
        largest = 256 if capability == 9 else 128
        if q.dtype != jnp.bfloat16 or size % 8 or size > largest:
            return f"bfloat16 and a head size that is a multiple of 8, up to {largest}"
        # Before this, JAX asks cuDNN for the mask's gradient too, which is as large as the scores.
        if has_documents and jax.__version_info__ < (0, 11, 1):
            return "JAX 0.11.1 or later to keep documents apart"
        if has_documents and length % 2:
            return "an even sequence length to keep documents apart"
    else:
        return f"a TPU or a GPU, not {device.platform}"
    return "a batch that divides evenly over its devices" if batch % batch_shards() else None


def cudnn_attention(
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    documents: jax.Array | None = None,
    *,
    scale: float,
    window: int | None = None,
    implementation: Any = "cudnn",
) -> jax.Array:
    """NVIDIA's kernel. The implementation "xla" is JAX's own statement of what it computes."""
    kernel = partial(
        jax.nn.dot_product_attention, scale=scale, is_causal=True, implementation=implementation
    )
    if documents is None:
        return kernel(q, k, v, local_window_size=None if window is None else (window - 1, 0))

    def masked(documents: jax.Array, *qkv: jax.Array) -> jax.Array:
        # cuDNN takes a mask or a window, not both.
        return kernel(*qkv, mask=_visible(jnp.arange(q.shape[1]), k.shape[1], window, documents))

    return checkpoint_name(_replica_by_replica(masked, documents, (q, k, v)), ATTENTION)


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def _replica_by_replica(masked: Callable[..., jax.Array], documents: jax.Array, qkv: tuple) -> Any:
    """Under `vmap`, JAX's rule for cuDNN would need a copy of the mask for every head.

    The backward pass repeats the forward one, so that no layer keeps its mask.
    """
    return sequential_vmap(masked)(documents, *qkv)


def _backward(masked: Callable[..., jax.Array], inputs: tuple, grad: jax.Array) -> tuple:
    def of_replica(documents: jax.Array, qkv: tuple, grad: jax.Array) -> tuple:
        return jax.vjp(partial(masked, documents), *qkv)[1](grad)

    return None, sequential_vmap(of_replica)(*inputs, grad)


_replica_by_replica.defvjp(lambda f, *inputs: (_replica_by_replica(f, *inputs), inputs), _backward)


def splash_attention(
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    documents: jax.Array | None = None,
    *,
    scale: float,
    window: int | None = None,
    interpret: bool = False,
) -> jax.Array:
    """JAX's block-sparse TPU kernel, which skips the blocks that the mask hides."""
    # Imported here: Pallas is slow to import, and only a TPU needs it.
    from jax.experimental.pallas.ops.tpu import splash_attention as splash

    _, length, heads, _ = q.shape
    block, square = math.gcd(length, 512), (length, length)
    mask = splash.LocalMask(square, (window - 1, 0), 0) if window else splash.CausalMask(square)
    kernel = splash.make_splash_mha_single_device(
        splash.MultiHeadMask([mask] * heads),
        block_sizes=splash.BlockSizes(
            block_q=block,
            block_kv=block,
            block_q_dkv=block,
            block_kv_dkv=block,
            block_q_dq=block,
            block_kv_dq=block,
        ),
        residual_checkpoint_name=ATTENTION,
        interpret=interpret,
    )
    swap = partial(jnp.swapaxes, axis1=1, axis2=2)
    segments = None if documents is None else splash.SegmentIds(documents, documents)
    return swap(jax.vmap(kernel)(swap(q * scale), swap(k), swap(v), segments))
