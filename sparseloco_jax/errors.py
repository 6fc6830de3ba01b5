"""The error that the command line reports as a user's mistake."""

import importlib
from types import ModuleType


class UserError(ValueError):
    """Bad input. The command line prints the message alone and exits with status 2."""


def printable(text: str, keep: str = "\n\t") -> str:
    """The text, with escapes for all that a terminal could take as a command, but for `keep`."""
    return "".join(c if c.isprintable() or c in keep else ascii(c)[1:-1] for c in text)


def require(module: str, extra: str) -> ModuleType:
    """Imports an optional dependency, or names the command that installs it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise UserError(
            f"This needs the package {error.name!r}. In a clone of sparseloco-jax, install it "
            f'with: pip install ".[{extra}]"'
        ) from error


class RunFailed(RuntimeError):
    """A run cannot go on. The command line prints the message alone and exits with status 1."""


class Diverged(RunFailed):
    """The loss has left the range in which training could recover."""
