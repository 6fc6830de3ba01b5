"""All messages between the hosts of one job. Every host makes the same calls, in one order."""

import contextlib
import json
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils

from sparseloco_jax.errors import UserError


def is_first() -> bool:
    """Whether this is the host that logs."""
    return jax.process_index() == 0


def from_all(value: Any) -> list[Any]:
    """Every host's value, which must be JSON data, in the order of the hosts."""
    text = np.frombuffer(json.dumps(value).encode(), np.uint8)
    if jax.process_count() == 1:
        return [json.loads(text.tobytes())]
    longest = int(multihost_utils.process_allgather(np.int32(len(text))).max())
    # Few distinct lengths, since each is compiled.
    padded = np.pad(text, (0, 8 ** -(-longest.bit_length() // 3) - len(text)), constant_values=32)
    return [json.loads(row.tobytes()) for row in multihost_utils.process_allgather(padded)]


def from_first(value: Any) -> Any:
    """The first host's value, on every host."""
    return from_all(value if is_first() else None)[0]


@contextlib.contextmanager
def together() -> Iterator[None]:
    """Makes a `UserError` on any host one on all, so that none is left waiting."""
    try:
        yield
    except UserError as error:
        from_all(str(error))
        raise
    for host, message in enumerate(from_all(None)):
        if message is not None:
            raise UserError(f"On host {host}: {message}")
