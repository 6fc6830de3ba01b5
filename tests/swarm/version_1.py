"""What the tests of version 1 need, and today's code no longer does: writing its payloads."""

import operator

import jax
import numpy as np

from sparseloco_jax import wire
from sparseloco_jax.compress import tiling
from sparseloco_jax.compress.payload import Payload, is_compressed


def patterned(like):
    """An array of a payload, or of weights, that depends on no compressor and no generator."""
    count = np.arange(np.prod(like.shape), dtype=np.uint32).reshape(like.shape)
    noise, column = count * np.uint32(2654435761) >> 20, count % like.shape[-1]
    return {
        "int32": lambda: 4 * column + noise % 4,
        "uint8": lambda: noise % 4,
        "uint16": lambda: 0x700 + 16 * column + noise % 16,
        "float32": lambda: noise / 4096,
    }[like.dtype.name]().astype(like.dtype)


def short(hashes):
    return [hash[:16] for hash in hashes]


def _cut(leaf, strip):
    if not is_compressed(leaf):
        return leaf.reshape(tiling.matrix_shape(leaf.shape))[strip.rows]
    kept = []
    for region, chunks in zip(leaf.format.regions, leaf.regions, strict=True):
        first, last = (
            min(max(row - region.row, 0) // region.tile_rows, region.grid_rows) * region.grid_cols
            for row in (strip.rows.start, strip.rows.stop)
        )
        if first < last:
            kept.append(jax.tree.map(operator.itemgetter(slice(first, last)), chunks))
    return Payload(strip.like.format, tuple(kept), leaf.table)


def dumps(strips, payloads):
    leaves = jax.tree.leaves(payloads, is_leaf=is_compressed)
    return [wire.dumps([_cut(leaves[s.leaf], s) for s in part]) for part in strips.parts]
