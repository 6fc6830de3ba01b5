"""The charts of a peer that missed rounds."""

import numpy as np

from sparseloco_jax.training.reporting import charts


def test_an_absence_is_a_gap_and_saves_no_bytes():
    rounds = [1, 2, 3, 194, 195]
    metrics = charts.Metrics([{"round": n, "bytes_sent": 10, "train_loss": 1 / n} for n in rounds])
    x, _ = charts.series(metrics.running_total("bytes_sent"), metrics, "train_loss")
    np.testing.assert_array_equal(x, [10, 20, 30, np.nan, 1940, 1950])
    assert charts.draw(charts.CHARTS[1], [metrics])
