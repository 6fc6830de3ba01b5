"""The names of a model's weights, and the patterns that choose some of them."""

import fnmatch
import re
from collections.abc import Iterable, Mapping, Sequence

from sparseloco_jax.errors import UserError

Layer = int | None
"""None for a leaf that is no stack of layers."""
_RANGE = re.compile(r"([0-9]{1,9})-([0-9]{1,9})")
_MOST_LISTED = 40


def _spelled(leaf: str, layer: object) -> str:
    """A layer is named by its place in the model, whichever stack holds it."""
    return leaf if layer is None else f"blocks.{layer}.{leaf.partition('.')[2]}"


def _fits(pattern: str, word: str) -> bool:
    if (ends := _RANGE.fullmatch(pattern)) and word.isdecimal():
        return int(ends[1]) <= int(word) <= int(ends[2])
    return fnmatch.fnmatchcase(word, pattern)


def matches(pattern: str, name: str) -> bool:
    """Whether the pattern's words, between dots, fit some of the name's in a row."""
    wanted, words = pattern.split("."), name.split(".")
    starts = range(len(words) - len(wanted) + 1)
    return any(all(map(_fits, wanted, words[start:])) for start in starts)


def listed(leaves: Mapping[str, Sequence[Layer]]) -> str:
    """For a message. Each name is a pattern that matches it."""
    names = [
        _spelled(leaf, f"{layers[0]}-{layers[-1]}" if layers[1:] else layers[0])
        for leaf, layers in leaves.items()
    ]
    rest = f", and {len(names) - _MOST_LISTED} more" if names[_MOST_LISTED:] else ""
    return ", ".join(names[:_MOST_LISTED]) + rest


def chosen(
    setting: str, patterns: Iterable[str], leaves: Mapping[str, Sequence[Layer]]
) -> set[tuple[str, Layer]]:
    """Layer 3 of the leaf blocks.query is named blocks.3.query. Every pattern must match."""
    found = set()
    for pattern in patterns:
        pairs = ((leaf, layer) for leaf, layers in leaves.items() for layer in layers)
        if not (own := {pair for pair in pairs if matches(pattern, _spelled(*pair))}):
            raise UserError(f"{setting} {pattern!r:.80} matches none of these: {listed(leaves)}.")
        found |= own
    return found
