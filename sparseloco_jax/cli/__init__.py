"""`sparseloco COMMAND`. Each command is the module of that name, with a `main(argv)`."""

import importlib
import importlib.metadata
import logging
import signal
import sys

from sparseloco_jax import named_code
from sparseloco_jax.errors import RunFailed, UserError, printable

COMMANDS = {
    "train": "train or resume a run",
    "plan": "estimate a run's memory, traffic and time",
    "prepare": "turn text into token shards",
    "eval": "measure a model's loss",
    "generate": "continue a text",
    "export": "write a model that transformers loads",
    "report": "compare runs on one HTML page",
    "swarm": "train with others through a bucket",
}
USAGE = "usage: sparseloco COMMAND [--help]\n\n" + "\n".join(
    f"  {name:<10}{summary}" for name, summary in COMMANDS.items()
)


class _Notices(logging.Handler):
    """Prints to whatever `sys.stderr` is now, which a progress bar replaces while it runs."""

    def emit(self, record: logging.LogRecord) -> None:
        label = "Warning: " if record.levelno >= logging.WARNING else ""
        print(label + printable(record.getMessage()), file=sys.stderr, flush=True)


def _run(command: str = "--help", *argv: str) -> None:
    if command in ("-h", "--help"):
        print(USAGE)
    elif command == "--version":
        print(importlib.metadata.version("sparseloco-jax"))
    elif command in COMMANDS:
        named_code.allow(*(word.rpartition("=")[2] for word in argv))
        importlib.import_module(f"{__name__}.{command}").main(list(argv))
    else:
        raise UserError(f"Unknown command {command!r}. Commands: {', '.join(COMMANDS)}.")


def main(argv: list[str] | None = None) -> None:
    log, notices = logging.getLogger("sparseloco_jax"), _Notices()
    log.addHandler(notices)
    log.setLevel(logging.INFO)
    log.propagate = False
    try:
        _run(*(sys.argv[1:] if argv is None else argv))
    except (UserError, RunFailed, OSError) as error:
        print(printable(f"Error: {error}"), file=sys.stderr)
        raise SystemExit(2 if isinstance(error, UserError) else 1) from None
    except KeyboardInterrupt:
        raise SystemExit(128 + signal.SIGINT) from None
    finally:
        log.removeHandler(notices)
        log.propagate = True
