"""Tells a checkpoint that is damaged from one that cannot be reached just now."""

import re
from collections.abc import Callable
from typing import TypeVar

from sparseloco_jax import hosts
from sparseloco_jax.errors import RunFailed

T = TypeVar("T")

_OF_DATA = FileNotFoundError, NotADirectoryError, IsADirectoryError, EOFError, RecursionError
_OF_PARSING = ValueError, LookupError, TypeError, AttributeError, AssertionError
# TensorStore and gcsfs report failed requests as ValueError too.
_OF_A_REQUEST = re.compile(
    r"PERMISSION_DENIED|UNAUTHENTICATED|UNAVAILABLE|DEADLINE_EXCEEDED|RESOURCE_EXHAUSTED|ABORTED"
    r"|CANCELLED|UNKNOWN:|(?i:curl|oauth|credential|retry|bad request|timed out|connection)"
    r"|(?i:http\w*|status|code)\W{1,3}(?!404|416)[45]\d\d"
)


class Altered(ValueError):
    """What was read is not what was written."""


def _is_damage(error: BaseException) -> bool:
    """Only on evidence: a good checkpoint that is taken for a bad one costs its rounds."""
    if isinstance(error, Altered):
        return True
    if isinstance(error, _OF_DATA):
        return error.__cause__ is None or _is_damage(error.__cause__)
    # Without paths, which may hold any word.
    if isinstance(error, OSError) or _OF_A_REQUEST.search(re.sub(r"\S*/\S*", "", str(error))):
        return False
    return _is_damage(error.__cause__) if error.__cause__ else isinstance(error, _OF_PARSING)


def first_line(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}".partition("\n")[0][:300]


def read_on_all_hosts(read: Callable[[], T], place: object) -> T:
    """All hosts raise alike: `Altered` if the data fails twice, and else `RunFailed`."""
    for _ in range(2):
        try:
            result, failure = read(), None
        except Exception as error:  # Orbax and TensorStore raise all kinds, plain Exception too.
            failure = _is_damage(error), first_line(error)
        if not (failures := sorted(filter(None, hosts.from_all(failure)))):
            return result
        damaged, reason = failures[0]
        if not damaged:
            raise RunFailed(f"{place} could not be read ({reason}). It is left as it is.")
    raise Altered(reason)
