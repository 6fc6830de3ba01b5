import jax
import numpy as np
import pytest

from sparseloco_jax.compress import selection, target
from tests.compress.buffers import awkward


# One size for each way of finding set bits, and a chunk that keeps everything.
@pytest.mark.parametrize("platform", ["cpu", "gpu"])
@pytest.mark.parametrize(("size", "keep"), [(50, 50), (448, 14), (4096, 128), (8192, 700)])
def test_selection_matches_a_stable_sort(size, keep, platform, monkeypatch):
    monkeypatch.setattr(target, "platform", lambda: platform)
    tiles = awkward((64 * 9, 64)).reshape(9, 4096)
    chunks = np.tile(tiles, 2)[:, :size]
    magnitude = np.where(np.abs(chunks) < np.finfo(np.float32).tiny, 0, np.abs(chunks))
    order = np.argsort(-magnitude, axis=1, kind="stable")[:, :keep]
    expected = np.sort(np.where(np.take_along_axis(magnitude, order, 1) > 0, order, size))

    top_k = jax.jit(lambda x, send: selection.top_k(x, keep, send))
    np.testing.assert_array_equal(top_k(chunks, True), expected)
    np.testing.assert_array_equal(top_k(chunks, False), size)
