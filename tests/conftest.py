import gc
import os
import tempfile
from pathlib import Path

import hypothesis
import jax

ROOT = Path(__file__).parent.parent

# Programs that the tests start import this checkout, and look for no accelerator.
os.environ["PYTHONPATH"] = str(ROOT)
os.environ.setdefault("JAX_PLATFORMS", "cpu")
# Tiny programs run only a few times, so LLVM's passes are most of their cost. XLA's own still run.
# The compiler and wheel stages of `.ci/run` turn them on, as users have them.
quickly = os.environ.setdefault("JAX_DISABLE_MOST_OPTIMIZATIONS", "1")
if quickly == "1" and jax.__version_info__ < (0, 11):  # These emitters compile in half the time.
    os.environ.setdefault("XLA_FLAGS", "--xla_cpu_use_fusion_emitters=false")

jax.config.update("jax_disable_most_optimizations", quickly == "1")
jax.config.update("jax_platforms", os.environ["JAX_PLATFORMS"])
jax.config.update("jax_num_cpu_devices", 8)
jax.config.update("jax_numpy_rank_promotion", "raise")

# A worker comes to hold millions of traced objects, which each full collection walks.
gc.set_threshold(50_000, 20, 100)

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
hypothesis.settings.load_profile("seeded")


def pytest_configure(config):
    """The run, its workers and their children share their caches. Programs outlive the run."""
    if "SPARSELOCO_TEST_CACHE" not in os.environ:
        folder = tempfile.TemporaryDirectory(prefix="sparseloco-tests-")
        config.add_cleanup(folder.cleanup)
        os.environ["SPARSELOCO_TEST_CACHE"] = folder.name
    cache = Path(os.environ["SPARSELOCO_TEST_CACHE"])
    os.environ["SPARSELOCO_CACHE"] = str(cache / "data")
    for name, value in [
        ("jax_compilation_cache_dir", str(ROOT / ".pytest_cache/compiled")),
        ("jax_persistent_cache_min_compile_time_secs", 0),
    ]:
        os.environ[name.upper()] = str(value)
        jax.config.update(name, value)
