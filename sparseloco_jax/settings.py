"""Frozen dataclasses as settings: checking them, and reading them from plain data."""

import dataclasses
import difflib
import enum
import functools
import math
import reprlib
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from types import UnionType
from typing import Annotated, Any, Literal, TypeVar, Union, get_args, get_origin

from sparseloco_jax.errors import UserError

T = TypeVar("T")


class Varies(enum.Flag):
    """Where a setting may differ. One with none of these belongs to the run."""

    NEVER = 0
    ON_RESUME = enum.auto()
    BY_PEER = enum.auto()
    """It is neither written to a swarm's store nor read from it."""
    BY_HOST = enum.auto()
    ON_BRANCH = enum.auto()
    FROM_INIT = enum.auto()
    """It says how to compute a model, not which, so a pretrained model does not set it."""


def setting(
    default: T,
    low: float | None = None,
    high: float = math.inf,
    *,
    above: bool = False,
    varies: Varies = Varies.NEVER,
) -> T:
    """A field, with all that there is to know about it.

    Args:
      default: None leaves it unset, so that a stored run can give it.
      low: it lies from `low`, or strictly `above` it, to `high`. So does each number of a list.
      varies: where it may differ. That of a section holds for all of its fields.
    """
    facts = {"range": (low, high, above), "varies": varies}
    return dataclasses.field(default=default, metadata=facts)


def _kinds(settings: Any) -> dict[str, Any]:
    """The type of each setting. A field that is not compared is a note, and no setting."""
    kinds = {field.name: field.type for field in dataclasses.fields(settings) if field.compare}
    return {n: get_args(k)[0] if get_origin(k) is Annotated else k for n, k in kinds.items()}


def _fits(value: Any, kind: Any) -> bool:
    if get_origin(kind) is Literal:
        return value in get_args(kind)
    if get_origin(kind) is tuple:
        return isinstance(value, tuple) and all(_fits(item, get_args(kind)[0]) for item in value)
    if get_origin(kind) in (Union, UnionType):
        return any(_fits(value, option) for option in get_args(kind))
    if kind is float:
        return type(value) in (int, float) and math.isfinite(value)
    return isinstance(value, Path) if kind is Path else type(value) is kind


def _wanted(kind: Any) -> str:
    if get_origin(kind) is Literal:
        return "one of " + ", ".join(map(str, get_args(kind)))
    if get_origin(kind) is tuple:
        return f"a list, each item {_wanted(get_args(kind)[0])}"
    if get_origin(kind) in (Union, UnionType):
        return _wanted(get_args(kind)[0])
    names = {int: "an integer", float: "a finite number", bool: "true or false", str: "text"}
    return "a path" if kind is Path else names.get(kind, "a table of settings")


def check(settings: Any, prefix: str = "") -> None:
    """Raises `UserError` for the first field of the wrong type or out of its range."""
    kinds = _kinds(settings)
    for field in (field for field in dataclasses.fields(settings) if field.name in kinds):
        name, value, kind = prefix + field.name, getattr(settings, field.name), kinds[field.name]
        if not _fits(value, kind):
            raise UserError(f"{name} must be {_wanted(kind)}, not {reprlib.repr(value)}.")
        low, high, above = field.metadata.get("range", (None, None, None))
        for number in () if low is None else value if isinstance(value, tuple) else (value,):
            if number is not None and (not low <= number <= high or (above and number == low)):
                limit = "" if high == math.inf else f" and at most {high}"
                start = "above" if above else "at least"
                raise UserError(f"{name} must be {start} {low}{limit}, not {number}.")


def updated(settings: T, values: Mapping[str, Any], prefix: str = "") -> T:
    """`settings` with the nested `values` of a TOML or JSON document."""
    kinds, changes = _kinds(settings), {}
    for spelled, value in values.items():
        name = spelled.replace("-", "_")
        if name not in kinds:
            known = dict(flatten(settings))
            close = difflib.get_close_matches(name, [*kinds, *known], 1)
            close = close or [path for path in known if path.endswith(f".{name}")]
            hint = f"Did you mean {prefix}{close[0]}?" if close else f"Known: {', '.join(kinds)}."
            raise UserError(f"Unknown setting {prefix}{spelled}. {hint}")
        if name in changes:
            raise UserError(f"{prefix}{name} is set twice.")
        if dataclasses.is_dataclass(section := getattr(settings, name)):
            if not isinstance(value, Mapping):
                raise UserError(
                    f"{prefix}{name} must be a table of settings, not {reprlib.repr(value)}."
                )
            value = updated(section, value, f"{prefix}{name}.")
        elif get_origin(kinds[name]) is tuple:
            value = tuple(value) if isinstance(value, list | tuple) else (value,)
        elif type(value) is int and float in (kinds[name], *get_args(kinds[name])):
            value = float(str(value))  # Too large an integer becomes infinite, and is refused.
        changes[name] = value
    return dataclasses.replace(settings, **changes)  # type: ignore[type-var]


def flatten(
    settings: Any, prefix: str = "", *, without: Varies = Varies.NEVER
) -> Iterator[tuple[str, Any]]:
    """The dotted name and value of every setting, but for those that vary as `without` says."""
    for field in dataclasses.fields(settings):
        if not field.compare or field.metadata.get("varies", Varies.NEVER) & without:
            continue
        if dataclasses.is_dataclass(value := getattr(settings, field.name)):
            yield from flatten(value, f"{prefix}{field.name}.", without=without)
        else:
            yield prefix + field.name, value


def nested(flat: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    """Dotted names and their values, as `updated` takes them."""
    values: dict[str, Any] = {}
    for name, value in flat:
        *sections, last = name.split(".")
        functools.reduce(lambda table, key: table.setdefault(key, {}), sections, values)[last] = (
            value
        )
    return values
