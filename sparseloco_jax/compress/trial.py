"""A trial of the kernels on the real device, before training relies on them."""

import functools
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np

from sparseloco_jax import hosts
from sparseloco_jax.compress import aggregate, encode
from sparseloco_jax.compress.kernels.dispatch import Kernels
from sparseloco_jax.compress.payload import Format

# A whole TPU block, and part of the next one in each direction.
SHAPE = (9 * 64, 3 * 64)


def _agree(kernels: Kernels, format: Format) -> bool:
    rng = np.random.default_rng(0)
    delta, error = rng.standard_normal((2, *SHAPE), np.float32)
    error[:192] = 0
    delta[:64] = np.round(2 * delta[:64])
    delta[64:128] *= rng.random((64, SHAPE[1])) < 0.002
    delta[128:192] *= np.float32(4e-39)

    def sync(path: Kernels | None) -> tuple[np.ndarray, ...]:
        # A decay of one half is exact, so both paths accumulate the same buffer.
        first, left = encode.encode_with(path, format, delta, error, np.float32(0.5), True, None)
        second, left = encode.encode_with(path, format, delta, left, np.float32(0.5), True, None)
        words = jnp.stack([aggregate.to_words(payload) for payload in (first, second, first)])
        average = aggregate.average_with(path, format, "senders", words, 3.0, None)
        return jax.device_get((words, left, average))

    (words, *floats), (expected_words, *expected) = sync(kernels), sync(None)
    close = np.allclose(floats, expected, rtol=1e-6, atol=np.finfo(np.float32).tiny)
    return np.array_equal(words, expected_words) and close


def _failure_here(kernels: Kernels, format: Format) -> str | None:
    try:
        return None if _agree(kernels, format) else "results differ"
    except Exception as error:  # Each compiler has exceptions of its own.
        first_line = str(error).partition("\n")[0]
        return f"{type(error).__name__}: {first_line[:200]}"


@functools.cache
def failure(kernels: Kernels, k: int, bits: int) -> str | None:
    """What went wrong, or None if the kernels compile, run and agree with XLA on a small leaf.

    Every host calls this and gets the same answer, since all must run the same program.
    """
    format = Format(SHAPE, k, 4096, code="lloyd", bits=bits)
    # The caller is being traced, perhaps inside `shard_map`. A new thread is outside all of that.
    with ThreadPoolExecutor(1) as pool:
        failures = pool.submit(lambda: hosts.from_all(_failure_here(kernels, format))).result()
    return next((f"on host {n}: {text}" for n, text in enumerate(failures) if text), None)
