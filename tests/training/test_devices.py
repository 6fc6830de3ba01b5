"""What the trainer assumes of its devices and hosts."""

import os
import subprocess
import sys

import jax
import pytest

from sparseloco_jax.training import compile_cache
from sparseloco_jax.training.reporting.utilization import stated_tflops


@pytest.mark.parametrize(
    ("kind", "tflops"),
    [
        ("NVIDIA A100-SXM4-80GB", 312),
        ("NVIDIA RTX A1000 Laptop GPU", None),
        ("NVIDIA A100-SXM4-40GB MIG 1g.5gb", None),
        ("NVIDIA H200 NVL", 835),
        ("NVIDIA GH200 480GB", 989),
        ("TPU v5 lite", 197),
        ("TPU v5e", 197),
        ("TPU v5p", 459),
    ],
)
def test_a_card_is_known_by_its_whole_name(kind, tflops):
    assert stated_tflops(kind) == tflops


@pytest.mark.parametrize(("hosts", "cached"), [(1, True), (2, False)])
def test_hosts_get_no_compile_cache_that_only_the_first_would_fill(monkeypatch, hosts, cached):
    changes = {}
    monkeypatch.setattr(jax, "process_count", lambda: hosts)
    monkeypatch.setattr(type(jax.config), "values", {"jax_compilation_cache_dir": None})
    monkeypatch.setattr(jax.config, "update", changes.__setitem__)
    compile_cache.use(True)
    assert ("jax_compilation_cache_dir" in changes) == cached


@pytest.mark.slow
def test_plan_starts_no_backend():
    code = """
from jax._src import xla_bridge
from sparseloco_jax import cli
cli.main(["plan", "llama-512m", "--fragments", "2"])
assert not xla_bridge.backends_are_initialized()
cli.main(["plan", "quickstart", "--swarm"])
"""
    # The swarm's arithmetic is tried on the CPU. No backend of this name could start.
    subprocess.run(
        [sys.executable, "-c", code], check=True, env=os.environ | {"JAX_PLATFORMS": "x"}
    )
