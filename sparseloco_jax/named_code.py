"""Functions that a setting names as `package.module:function`.

Importing a module runs it, and settings also come from buckets and from other people's run folders.
So no name is imported unless this process was told, through `allow`, that its user gave it.
"""

import importlib
import os
import re
import sys
from collections.abc import Callable
from typing import Any

from sparseloco_jax.errors import UserError

_allowed: set[str] = set()


class NotGiven(UserError):
    """A name that came only from stored settings."""

    def __init__(self, name: str, setting: str) -> None:
        self.setting = setting
        super().__init__(
            f"The stored settings give {setting} as {name!r:.200}, and importing that would run "
            f"its code. If you trust it, give the same name with --{setting}."
        )


def is_name(text: object) -> bool:
    return isinstance(text, str) and bool(re.fullmatch(r"\w+(\.\w+)*:\w+", text))


def allow(*given: object) -> None:
    """Lets `load` import the names among these values, which the user typed or wrote."""
    _allowed.update(str(value) for value in given if is_name(value))


def load(name: str, setting: str) -> Callable[..., Any]:
    """The function, from an installed package or from the working directory."""
    if name not in _allowed:
        raise NotGiven(name, setting)
    module, function = name.split(":")
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())  # Last, so that no file there replaces an installed package.
    try:
        found = getattr(importlib.import_module(module), function, None)
    except ImportError as error:
        raise UserError(
            f"Cannot import {setting}, {name}: {error}. Install it, or work in the folder that "
            "holds it."
        ) from error
    if not callable(found):
        raise UserError(f"{setting} is {name}, but {module} has no function {function}.")
    return found
