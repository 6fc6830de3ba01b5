"""Error feedback: what a compressor drops is kept, and offered again."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from sparseloco_jax.compress import encode, leaves
from sparseloco_jax.compress.payload import Deferred
from sparseloco_jax.compress.selection import accumulate
from sparseloco_jax.compress.varying import varying_like
from sparseloco_jax.transforms import arguments
from sparseloco_jax.transforms.context import context, telling
from sparseloco_jax.transforms.payloads import decode
from sparseloco_jax.transforms.placing import beside_params


class ErrorFeedbackState(NamedTuple):
    error: Any
    """What has not been sent yet: a float32 tree like the parameters, private to the replica."""
    compressor: optax.OptState


def error_feedback(
    compressor: optax.GradientTransformation, decay: float = 0.95
) -> optax.GradientTransformationExtraArgs:
    """Compresses the sum of the updates and what earlier calls left unsent.

        error   ← decay·error + updates
        payload = compressor(error)
        error   ← error − decode(payload)

    Updates that are not all finite are dropped: nothing is sent, and the buffer stays as it is.

    >>> tx = sl.error_feedback(sl.chunked_top_k(k=1, chunk_size=4))
    >>> delta = jnp.array([[1.0, -4.0], [3.0, 2.0]])
    >>> payloads, state = tx.update(delta, tx.init(delta))
    >>> state.error.tolist()
    [[1.0, 0.0], [3.0, 2.0]]
    """
    arguments.check_transformation("compressor", compressor, "sl.chunked_top_k()")
    arguments.check_share("decay", decay)
    compress = optax.with_extra_args_support(compressor)

    def init(params: Any) -> ErrorFeedbackState:
        error = jax.tree.map(lambda p: varying_like(jnp.zeros_like(p, jnp.float32), p), params)
        return ErrorFeedbackState(beside_params(error, params), compress.init(params))

    def update(updates: Any, state: Any, params: Any = None, **extra_args: Any) -> tuple[Any, Any]:
        fix = "Put the compressor inside it: sl.error_feedback(optax.chain(sl.chunked_top_k(), …))."
        arguments.check_dense(updates, "sl.error_feedback", fix)
        send = context(extra_args).sends(updates)
        beta = jnp.asarray(decay, jnp.float32)
        structure: Any  # JAX's stubs hide its methods.
        deltas, structure = jax.tree.flatten(jax.tree.map(jnp.asarray, updates))
        errors = structure.flatten_up_to(state.error)
        totals = [accumulate(d, e, beta, send) for d, e in zip(deltas, errors, strict=True)]
        outputs, compressor_state = compress.update(
            structure.unflatten(totals),
            state.compressor,
            params,
            **telling(extra_args, healthy=send, defer=True),
        )

        outputs = structure.flatten_up_to(outputs)
        fused = {
            n: (out.format, deltas[n], errors[n], out.seed)
            for n, out in enumerate(outputs)
            if isinstance(out, Deferred) and out.source is totals[n]
        }
        encoded = dict(zip(fused, leaves.encode_all([*fused.values()], beta, send), strict=True))

        def finish(out: Any, total: jax.Array) -> Any:
            if isinstance(out, Deferred):
                out = encode.encode(out.source, out.format, send, out.seed)
            return out, jnp.where(send, total - decode(out).astype(jnp.float32), total)

        results = [encoded.get(n) or finish(out, totals[n]) for n, out in enumerate(outputs)]
        payloads, error = (structure.unflatten([pair[i] for pair in results]) for i in (0, 1))
        return payloads, ErrorFeedbackState(error, compressor_state)

    return optax.GradientTransformationExtraArgs(init, update)
