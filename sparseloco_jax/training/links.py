"""The bytes that one exchange of the collective moves over a replica's link."""

from typing import Any, NamedTuple

import jax

from sparseloco_jax.compress import thinning
from sparseloco_jax.compress.payload import is_compressed, template
from sparseloco_jax.transforms.payloads import payload_bytes


class Traffic(NamedTuple):
    sent: int
    """What the replica makes: its payload, and its share of a thinned average."""
    received: int
    """In a ring it passes on as much, so the slower direction of its link sets the pace."""


def traffic(sent: Any, keep: int | None, replicas: int) -> Traffic:
    """Payloads are gathered. Dense arrays, or payloads with `keep`, are summed in shares."""
    payloads = jax.tree.leaves(sent, is_leaf=is_compressed)
    own = result = payload_bytes(payloads)
    if keep:
        result = payload_bytes([template(thinning.format_of(x.format, keep)) for x in payloads])
    elif any(map(is_compressed, payloads)):
        return Traffic(own, (replicas - 1) * own)
    share = result // replicas if keep else 0
    return Traffic(own + share, (own + result) * (replicas - 1) // replicas)
