"""The two ways to hold a swarm's state. A swarm keeps the one that it was founded with."""

import logging
import math
from pathlib import Path
from typing import Any

import jax

from sparseloco_jax.swarm.state.anchor import Anchor, MethodOf
from sparseloco_jax.swarm.state.sharded import ShardedAnchor, Unsuited
from sparseloco_jax.swarm.state.spread import Spread

SHARDED_FROM = 2**22
"""Weights. A smaller model is averaged in NumPy sooner than its programs are compiled."""
_log = logging.getLogger(__name__)


def for_founding(
    like: Any,
    method_of: MethodOf,
    config: dict[str, Any],
    sharded: bool | None,
    scratch: Path | None = None,
) -> Anchor | ShardedAnchor:
    """Unless told, sharded if the model is large and its chains allow it."""
    large = sum(math.prod(x.shape) for x in jax.tree.leaves(like)) >= SHARDED_FROM
    if sharded or (large and sharded is None):
        try:
            return ShardedAnchor(like, method_of, config, Spread.of(like), scratch)
        except Unsuited as error:
            if sharded:
                raise
            _log.warning("%s So each peer's first host will hold the whole anchor.", error)
    return Anchor(like, method_of, config)
