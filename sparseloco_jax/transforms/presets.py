"""Named methods, each a short chain of the public parts."""

from typing import Any

import optax

from sparseloco_jax.compress.aggregate import Over
from sparseloco_jax.transforms.compressors import chunked_top_k, quantize
from sparseloco_jax.transforms.error_feedback import error_feedback
from sparseloco_jax.transforms.gather import AxisName, all_gather_average
from sparseloco_jax.transforms.local_steps import local_steps
from sparseloco_jax.transforms.per_shard import per_shard


def sparseloco(
    inner: optax.GradientTransformation,
    sync_every: int = 15,
    axis_name: AxisName = None,
    *,
    k: int = 128,
    chunk_size: int = 4096,
    bits: int = 2,
    scheme: str = "lloyd",
    decay: float = 0.95,
    over: Over = "senders",
    outer_learning_rate: optax.ScalarOrSchedule = 1.0,
    param_specs: Any = None,
    step_ahead: float = 0.0,
    fragments: int = 1,
) -> optax.GradientTransformationExtraArgs:
    """SparseLoCo: local steps, then a sparse, quantized exchange with error feedback.

    >>> tx = sl.sparseloco(optax.adamw(1e-3), sync_every=15, axis_name="replica")

    Give `param_specs` when a replica is itself sharded; see `per_shard`. The other arguments are
    those of the parts.

    Reference: "Communication Efficient LLM Pre-training with SparseLoCo", Templar AI, 2025.
    """
    compressor = optax.chain(chunked_top_k(k, chunk_size), quantize(bits, scheme))
    exchange = [error_feedback(compressor, decay), all_gather_average(axis_name, over)]
    if param_specs is not None:
        exchange = [per_shard(optax.chain(*exchange), param_specs, chunk_size)]
    outer = optax.chain(*exchange, optax.sgd(outer_learning_rate))
    return local_steps(inner, outer, sync_every, step_ahead=step_ahead, fragments=fragments)


def diloco(
    inner: optax.GradientTransformation,
    sync_every: int = 15,
    axis_name: AxisName = None,
    *,
    outer_learning_rate: optax.ScalarOrSchedule = 0.6,
    outer_momentum: float = 0.9,
    fragments: int = 1,
) -> optax.GradientTransformationExtraArgs:
    """DiLoCo, the dense baseline: local steps, an all-reduce, and outer Nesterov momentum.

    The defaults are those that the SparseLoCo paper tuned it to.
    """
    nesterov = optax.sgd(outer_learning_rate, outer_momentum, nesterov=True)
    outer = optax.chain(all_gather_average(axis_name), nesterov)
    return local_steps(inner, outer, sync_every, fragments=fragments)
