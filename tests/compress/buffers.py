"""Accumulated buffers that are hard to select from, and a comparison of the results."""

import math

import jax
import numpy as np


def assert_same(got, expected):
    """Equal trees, but for denormals, which hardware may flush at any step."""

    def flushed(x):
        x = np.asarray(x)
        return np.where(np.abs(x) < np.finfo(x.dtype).tiny, 0, x) if x.dtype == np.float32 else x

    def compare(left, right):
        np.testing.assert_array_equal(flushed(left), flushed(right), strict=True)

    jax.tree.map(compare, got, expected)


def awkward(shape, seed=0):
    """A float32 leaf whose 64×64 tiles take turns at being awkward in different ways."""
    rng = np.random.default_rng(seed)

    def normal():
        return rng.standard_normal(shape)

    kinds = [
        normal(),
        np.round(2 * normal()),  # Ties at the k-th magnitude, of both signs.
        np.ones(shape),
        normal() * (rng.random(shape) < 0.004),  # Fewer entries than slots.
        np.zeros(shape),
        normal() * 4e-39,  # Denormals, and a few of the smallest normal numbers.
        normal() * 10.0 ** rng.integers(-36, 36, shape),
        1 + rng.integers(0, 200, shape) * 2.0**-23,  # Apart only in their last bits.
        np.where(rng.random(shape) < 0.001, 3e38, normal()),
    ]
    rows, cols = np.indices((math.prod(shape[:-1]), shape[-1])).reshape(2, *shape) // 64
    kind = (rows * (cols.max() + 1) + cols + seed) % len(kinds)
    return np.choose(kind, kinds).astype(np.float32)
