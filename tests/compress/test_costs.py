"""The estimate that `scripts/bench.py` prints."""

import importlib

import jax
import numpy as np
from jax.experimental import pallas as pl

from tests.conftest import ROOT


def test_costs_count_every_trip_of_loops_and_kernels(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "scripts")
    costs = importlib.import_module("benchmarking.costs")

    def kernel(x_ref, y_ref):
        y_ref[...] = x_ref[...] @ x_ref[...]

    def program(x):
        x = jax.lax.scan(lambda x, _: (x @ x, None), x, length=5)[0]
        x = jax.lax.while_loop(lambda x: x[0, 0] > 0, lambda x: x @ x, x)
        return pl.pallas_call(kernel, out_shape=jax.ShapeDtypeStruct(x.shape, x.dtype), grid=3)(x)

    mesh = jax.sharding.get_abstract_mesh()
    total = costs.of(program, np.ones((8, 8), np.float32), mesh=mesh, while_trips=7)
    assert total["matrix"] == (5 + 7 + 3) * 2 * 8**3
