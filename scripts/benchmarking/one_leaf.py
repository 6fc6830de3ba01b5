"""The rows about one leaf: against PyTorch, against XLA on a GPU, and at ten times the size."""

import functools
import importlib.util
import time
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from benchmarking.timing import Row, medians
from sparseloco_jax.compress import aggregate, choice, encode, trial
from sparseloco_jax.compress.kernels.dispatch import Kernels
from sparseloco_jax.compress.payload import Format

SHAPE, REPLICAS = (4096, 4096), 8


def _delta(shape: tuple[int, int], replica: int) -> jax.Array:
    return jax.random.normal(jax.random.key(replica), shape)


@functools.partial(jax.jit, static_argnums=(0, 1), donate_argnums=3)
def _encode(kernels: Kernels | None, format: Format, delta: Any, error: Any) -> Any:
    payload, error = encode.encode_with(kernels, format, delta, error, np.float32(0.95), True, None)
    return aggregate.to_words(payload), error


@functools.partial(jax.jit, static_argnums=(0, 1), donate_argnums=3)
def _apply(kernels: Kernels | None, format: Format, words: Any, anchor: Any) -> jax.Array:
    return anchor - aggregate.average_with(kernels, format, "senders", words, REPLICAS, None)


class Leaf:
    """One replica's arrays on the default device, and eight different payloads."""

    def __init__(self, shape: tuple[int, int], kernels: Kernels | None = None) -> None:
        self.path = kernels, Format(shape, 128, 4096, code="lloyd", bits=2)
        self.delta, self.error, self.anchor = _delta(shape, 0), jnp.zeros(shape), jnp.zeros(shape)
        # Error feedback makes each payload of the same pseudo-gradient a different one.
        self.words = jnp.stack([self.encode()[0] for _ in range(REPLICAS)])

    def encode(self) -> tuple[jax.Array, jax.Array]:
        words, self.error = _encode(*self.path, self.delta, self.error)
        return words, self.error

    def apply(self) -> jax.Array:
        self.anchor = _apply(*self.path, self.words, self.anchor)
        return self.anchor

    def both(self) -> Any:
        return self.encode(), self.apply()


def against_torch(cpu_time: bool) -> list[Row]:
    what = "CPU against PyTorch, encode and apply 8 payloads, 4096×4096"
    if importlib.util.find_spec("torch") is None:
        return [Row(what, "not measured", "Needs `pip install torch`.")]
    import torch

    from benchmarking import torch_baseline as baseline

    if cpu_time:  # Idle threads of OpenMP spin, which would count.
        torch.set_num_threads(1)
    clock = time.process_time if cpu_time else time.perf_counter
    with jax.default_device(jax.devices("cpu")[0]):
        leaf = Leaf(SHAPE)
        delta, error = torch.from_numpy(np.array(leaf.delta)), torch.zeros(SHAPE)
        payloads = [baseline.encode(delta, error) for _ in range(REPLICAS)]
        applies = baseline.apply_by_reduce, baseline.apply_by_add
        ours = np.array(leaf.apply())
        for apply in applies:
            apply(anchor := torch.zeros(SHAPE), payloads)
            # Only we round the levels, and eight rounds of feedback carry that into the selection.
            if (gap := np.linalg.norm(anchor.numpy() - ours) / np.linalg.norm(ours)) > 0.1:
                raise AssertionError(f"{apply.__name__} is not our algorithm: {gap:.2f} apart.")
        contenders = {
            "encode": leaf.encode,
            "torch": functools.partial(baseline.encode, delta, error),
            "apply": leaf.apply,
            **{f.__name__: functools.partial(f, anchor, payloads) for f in applies},
        }
        ms = {name: 1e3 * s for name, s in medians(contenders, turns=9, clock=clock).items()}
    by_reduce, by_add = (
        (ms["torch"] + ms[f.__name__]) / (ms["encode"] + ms["apply"]) for f in applies
    )
    method = (
        f"Measured {'in CPU time' if cpu_time else 'by the clock'}, medians of 9. "
        f"Ours {ms['encode']:.0f} + {ms['apply']:.0f} ms with bit packing; "
        f"PyTorch on {torch.get_num_threads()} threads {ms['torch']:.0f} ms + "
        f"`scatter_reduce` ({ms['apply_by_reduce']:.0f}) or `scatter_add` "
        f"({ms['apply_by_add']:.0f})."
    )
    return [Row(what, f"{by_reduce:.1f}× faster; {by_add:.1f}× with `scatter_add`", method)]


def kernels_against_xla(kernels: Kernels, shape: tuple[int, int] = SHAPE) -> tuple[float, float]:
    """How many times faster than XLA the kernels sync, and slower than a copy they compress."""
    fused, plain = Leaf(shape, kernels), Leaf(shape)
    # Compression reads two leaves and writes one, which is the traffic of copying 1.5.
    copy = functools.partial(jax.jit(jnp.copy), jnp.ones((shape[0] * 3 // 2, shape[1])))
    contenders = {"fused": fused.both, "xla": plain.both, "encode": fused.encode, "copy": copy}
    seconds = medians(contenders, turns=9, calls=20)
    return seconds["xla"] / seconds["fused"], seconds["encode"] / seconds["copy"]


def on_accelerator() -> list[Row]:
    platform = jax.default_backend()
    results, method = ["not measured"] * 2, "Needs a GPU or a TPU."
    if platform != "cpu" and (failure := trial.failure(choice.on_this_device(), 128, 2)):
        method = f"The kernels failed their trial: {failure}"
    elif platform != "cpu":
        faster, slower = kernels_against_xla(choice.on_this_device())
        results = [f"{faster:.1f}× faster than XLA", f"{slower:.1f}× as long"]
        method = "Measured, medians of 9 runs of 20 calls."
    name = "TPU" if platform == "tpu" else "GPU"
    return [
        Row(f"{name}, encode and apply 8 payloads", results[0], method),
        Row(f"{name}, compress against a copy of the same bytes", results[1], method),
    ]


def growth() -> list[Row]:
    platform = jax.default_backend()
    fused = platform != "cpu" and trial.failure(choice.on_this_device(), 128, 2) is None
    kernels = choice.on_this_device() if fused else None
    leaves = {times: Leaf((times * 2048, 4096), kernels).both for times in (1, 3, 10)}
    seconds = medians(leaves, turns=5, calls=1 if platform == "cpu" else 20)
    result = f"{seconds[3] / seconds[1]:.1f}× and {seconds[10] / seconds[1]:.1f}×"
    method = f"Measured, medians of 5: encode and apply 8 payloads, from {seconds[1] * 1e3:.3g} ms "
    return [Row("Time at 3× and 10× the size", result, method + "for 2048×4096.")]
