"""Frozen dataclasses as settings: checking them, and reading them from plain data."""

import dataclasses
import difflib
import math
from collections.abc import Iterator, Mapping
from types import UnionType
from typing import Any, Literal, TypeVar, get_args, get_origin

from sparseloco_jax.errors import UserError

T = TypeVar("T")


def ranged(default: T, low: float, high: float = math.inf, *, above: bool = False) -> T:
    """A field that lies from `low`, or strictly `above` it, to `high`."""
    return dataclasses.field(default=default, metadata={"range": (low, high, above)})


def _fits(value: Any, kind: Any) -> bool:
    if get_origin(kind) is Literal:
        return value in get_args(kind)
    if get_origin(kind) is tuple:
        return isinstance(value, tuple) and all(_fits(item, get_args(kind)[0]) for item in value)
    if isinstance(kind, UnionType):
        return any(_fits(value, option) for option in get_args(kind))
    if kind is float:
        return type(value) in (int, float) and math.isfinite(value)
    return type(value) is kind


def _wanted(kind: Any) -> str:
    if get_origin(kind) is Literal:
        return "one of " + ", ".join(get_args(kind))
    if get_origin(kind) is tuple:
        return f"a list, each item {_wanted(get_args(kind)[0])}"
    if isinstance(kind, UnionType):
        return _wanted(get_args(kind)[0])
    names = {int: "an integer", float: "a finite number", bool: "true or false", str: "text"}
    return names.get(kind, "a table of settings")


def check(settings: Any, prefix: str = "") -> None:
    """Raises `UserError` for the first field of the wrong type or out of its range."""
    for field in dataclasses.fields(settings):
        name, value = prefix + field.name, getattr(settings, field.name)
        if not _fits(value, field.type):
            raise UserError(f"{name} must be {_wanted(field.type)}, not {value!r}.")
        if value is not None and "range" in field.metadata:
            low, high, above = field.metadata["range"]
            if not low <= value <= high or (above and value == low):
                limit = "" if high == math.inf else f" and at most {high}"
                start = "above" if above else "at least"
                raise UserError(f"{name} must be {start} {low}{limit}, not {value}.")


def updated(settings: T, values: Mapping[str, Any], prefix: str = "") -> T:
    """`settings` with the nested `values` of a TOML or JSON document."""
    kinds = {field.name: field.type for field in dataclasses.fields(settings)}  # type: ignore[arg-type]
    changes = {}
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
                raise UserError(f"{prefix}{name} must be a table of settings, not {value!r}.")
            value = updated(section, value, f"{prefix}{name}.")
        elif get_origin(kinds[name]) is tuple:
            value = tuple(value) if isinstance(value, list | tuple) else (value,)
        elif type(value) is int and float in (kinds[name], *get_args(kinds[name])):
            value = float(value)
        changes[name] = value
    return dataclasses.replace(settings, **changes)  # type: ignore[type-var]


def flatten(settings: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Every setting's dotted name and value."""
    for field in dataclasses.fields(settings):
        if dataclasses.is_dataclass(value := getattr(settings, field.name)):
            yield from flatten(value, f"{prefix}{field.name}.")
        else:
            yield prefix + field.name, value
