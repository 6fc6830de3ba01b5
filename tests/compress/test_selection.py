import jax
import numpy as np
import pytest

from sparseloco_jax.compress import selection
from tests.compress.buffers import awkward


# One size for each way of finding set bits, and a chunk that keeps everything.
@pytest.mark.parametrize(("size", "keep"), [(50, 50), (448, 14), (4096, 128), (8192, 700)])
def test_bisection_matches_a_stable_sort(size, keep):
    tiles = awkward((64 * 9, 64)).reshape(9, 4096)
    chunks = np.tile(tiles, 2)[:, :size]
    magnitude = np.where(np.abs(chunks) < np.finfo(np.float32).tiny, 0, np.abs(chunks))
    order = np.argsort(-magnitude, axis=1, kind="stable")[:, :keep]
    expected = np.sort(np.where(np.take_along_axis(magnitude, order, 1) > 0, order, size))

    top_k = jax.jit(selection.top_k, static_argnums=1)
    np.testing.assert_array_equal(top_k(chunks, keep, True), expected)
    np.testing.assert_array_equal(top_k(chunks, keep, False), size)
