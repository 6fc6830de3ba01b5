"""Named methods, each a short chain of the public parts."""

from typing import Any

import jax
import jax.numpy as jnp
import optax

from sparseloco_jax.compress.aggregate import Over
from sparseloco_jax.transforms import arguments, rule
from sparseloco_jax.transforms.compressors import chunked_top_k, quantize
from sparseloco_jax.transforms.error_feedback import error_feedback
from sparseloco_jax.transforms.gather import AxisName, all_gather_average
from sparseloco_jax.transforms.local_steps import local_steps
from sparseloco_jax.transforms.per_shard import per_shard
from sparseloco_jax.transforms.stride import strided
from sparseloco_jax.transforms.thinned import thinned_average


def sparseloco(
    inner: optax.GradientTransformation,
    sync_every: int = 15,
    axis_name: AxisName = None,
    *,
    k: int = 128,
    chunk_size: int = 4096,
    bits: int = 2,
    scheme: str = "lloyd",
    decay: float | None = None,
    over: Over = "senders",
    outer_learning_rate: optax.ScalarOrSchedule | None = None,
    param_specs: Any = None,
    step_ahead: float | None = None,
    fragments: int = 1,
    stride: float | None = None,
    keep: int | None = None,
    steps: int | None = None,
) -> optax.GradientTransformationExtraArgs:
    """SparseLoCo: local steps, then a sparse, quantized exchange with error feedback.

    >>> tx = sl.sparseloco(optax.adamw(1e-3), sync_every=15, axis_name="replica")

    The outer step needs no tuning: it is `strided`, with a warm-up, a `decay` and a `step_ahead`
    that suit `sync_every` and `k`. With an `outer_learning_rate`, `scheme="published"` or
    `stride=0` it is the paper's instead: a plain rate, by default 1, a `decay` of 0.95 and no step
    ahead. An `outer_learning_rate` that is given with a `stride` takes the warm-up's place.
    `steps`, the length of the run, shortens the warm-up to at most a third of that.

    Give `param_specs` when a replica is itself sharded; see `per_shard`. Give `keep` for a
    `thinned_average`. The other arguments are those of the parts.

    Reference: "Communication Efficient LLM Pre-training with SparseLoCo", Templar AI, 2025.
    """
    arguments.check_integer("sync_every", sync_every, 1)
    arguments.check_integer("steps", 1 if steps is None else steps, 1)
    if stride is None:
        stride = rule.STRIDE if outer_learning_rate is None and scheme != "published" else 0
    has_stride = isinstance(stride, jax.Array) or stride != 0
    compressor = optax.chain(chunked_top_k(k, chunk_size), quantize(bits, scheme))
    usual = rule.feedback(sync_every, k / chunk_size) if has_stride else rule.PUBLISHED
    sender = error_feedback(compressor, usual.decay if decay is None else decay)
    exchange = optax.chain(sender, all_gather_average(axis_name, over))
    if keep is not None:
        exchange = optax.chain(thinned_average(sender, keep, axis_name, over), optax.identity())
    if param_specs is not None:
        exchange = optax.chain(per_shard(exchange, param_specs, chunk_size))
    if has_stride:
        exchange = strided(exchange, stride, axis_name)
    descent = optax.sgd(1.0 if outer_learning_rate is None else outer_learning_rate)
    if has_stride and outer_learning_rate is None:
        rounds = rule.warmup_rounds(sync_every, steps and -(-steps // sync_every))
        descent = _scheduled(rule.warmup(max(rounds, 1)))
    outer = _then(exchange, descent)
    if step_ahead is None:
        step_ahead = usual.step_ahead * (decay is None or decay != 0)
    return local_steps(inner, outer, sync_every, step_ahead=step_ahead, fragments=fragments)


def _scheduled(rate: optax.Schedule) -> optax.GradientTransformation:
    """`optax.sgd`, with a count of no name. `optax.tree.get(state, "count")` stays the user's."""

    def update(updates: Any, count: Any, params: Any = None) -> tuple[Any, Any]:
        return optax.tree.scale(-rate(count), updates), optax.safe_increment(count)

    return optax.GradientTransformation(lambda _: jnp.zeros((), jnp.int32), update)


def _then(chain: Any, last: optax.GradientTransformation) -> optax.GradientTransformationExtraArgs:
    """`chain` and one more part, with the flat state that checkpoints hold."""
    both = optax.chain(chain, last)

    def update(updates: Any, state: Any, params: Any = None, **extra_args: Any) -> tuple[Any, Any]:
        updates, new = both.update(updates, (state[:-1], state[-1]), params, **extra_args)
        return updates, (*new[0], new[1])

    return optax.GradientTransformationExtraArgs(lambda p: (*chain.init(p), last.init(p)), update)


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
