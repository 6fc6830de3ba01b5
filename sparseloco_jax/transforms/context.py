"""What the parts of an outer chain tell each other, as one of optax's extra arguments."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from sparseloco_jax.transforms.finite import all_finite

_KEY = "sparseloco_context"


class Context(NamedTuple):
    healthy: jax.Array | None = None
    """Where false, the replica sends nothing and keeps its error buffer. None: nobody has said."""
    defer: bool = False
    """From `error_feedback`, which would rather run its whole compressor as one kernel."""
    after_local_steps: bool = False
    """From `local_steps`, whose replicas must each have parameters of their own."""
    stacked: bool = False
    """From `stacked`."""
    shard_chunk: int | None = None
    """From `per_shard`: the chunk size whose tiles its shards leave whole."""
    unsplit: tuple[str, ...] = ()
    """From `per_shard`: the mesh axes along which it gave every device the same."""
    copies: Mapping[Any, tuple[str, ...]] | None = None
    """From `per_shard`: for each leaf's path, the axes along which devices have the same shard."""

    def sends(self, updates: Any = ()) -> jax.Array:
        """What was said, or else whether `updates` are finite."""
        return all_finite(updates) if self.healthy is None else jnp.asarray(self.healthy)


def context(extra_args: Mapping[str, Any]) -> Context:
    return extra_args.get(_KEY, Context())


def telling(extra_args: Mapping[str, Any], **news: Any) -> dict[str, Any]:
    """The extra arguments to pass on, with these fields of the context set."""
    return {**extra_args, _KEY: context(extra_args)._replace(**news)}
