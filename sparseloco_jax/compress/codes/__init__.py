"""The value codes: how the values that a payload keeps become a few bits each."""

from sparseloco_jax.compress.codes import floats, lloyd, published
from sparseloco_jax.compress.codes.interface import Code

CODES: dict[str, type[Code]] = {
    "float32": floats.Floats,
    "bfloat16": floats.Floats,
    "lloyd": lloyd.Lloyd,
    "published": published.Published,
}
"""By the name that `sl.quantize` takes. Stored payloads depend on what a name means."""


def schemes() -> tuple[str, ...]:
    """The names of the codes of 1 to 8 bits."""
    return tuple(name for name, code in CODES.items() if code is not floats.Floats)
