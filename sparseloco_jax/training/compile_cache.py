"""Compiled programs on disk, for the next start."""

import jax

from sparseloco_jax.data.remote.cache import cache_folder

_MOST_BYTES = 2**32


def use(enabled: bool) -> None:
    """Leaves alone a cache that the user has set up through JAX. Call it once hosts have joined.

    Only the first host writes to a cache. With one on each host's own disk, the first would skip a
    compilation in which the others wait for its share of the autotuning.
    """
    if not enabled:
        jax.config.update("jax_enable_compilation_cache", False)
    elif jax.config.values["jax_compilation_cache_dir"] is None and jax.process_count() == 1:
        jax.config.update("jax_compilation_cache_dir", str(cache_folder() / "compiled"))
        jax.config.update("jax_compilation_cache_max_size", _MOST_BYTES)
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.1)
