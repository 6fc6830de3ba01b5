"""A run's settings from `[PRESET | FILE.toml] [--section.field VALUE ...]`."""

import argparse
import dataclasses
from pathlib import Path

import tyro

from sparseloco_jax import settings
from sparseloco_jax.training import origin
from sparseloco_jax.training.config import ClusterConfig, Config
from sparseloco_jax.training.presets import DEFAULT, load_config, presets
from sparseloco_jax.training.storage import folder

_TUNING = {
    "inner": {"learning_rate": origin.TUNING_RATE},
    "data": {"sequence_length": origin.TUNING_LENGTH},
}


def _for_branch(parent: Config, out: str) -> Config:
    """Those of the run that is branched from, but for its places."""
    places = {"out": out, "branch": None, "branch_round": None, "checkpoint": {"directory": None}}
    return dataclasses.replace(settings.updated(parent, places), cluster=ClusterConfig())


def split_source(argv: list[str]) -> tuple[Config, list[str]]:
    """The defaults for the flags in `argv`, and those flags.

    The defaults are the preset or file that `argv` starts with, over those of `--init` or
    `--branch`.
    """
    source, flags = (argv[0], argv[1:]) if argv and not argv[0].startswith("-") else (None, argv)
    base = load_config(source or DEFAULT)
    ahead = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    for name in ("out", "init", "branch"):
        ahead.add_argument(f"--{name}", nargs="?", default=getattr(base, name))
    given, _ = ahead.parse_known_args(flags)
    if given.branch not in (None, "None"):
        resumed = folder.started_run(given.out or base.out)
        parent = resumed or folder.read_config(Path(given.branch).expanduser())
        defaults = _for_branch(parent, base.out)
    elif given.init not in (None, "None"):
        defaults = settings.updated(Config() if source else base, _TUNING)
    else:
        return base, flags
    return load_config(source, defaults) if source else defaults, flags


def parse_config(argv: list[str], command: str) -> Config:
    base, flags = split_source(argv)
    return tyro.cli(
        Config,
        default=base,
        args=flags,
        prog=f"sparseloco {command} [PRESET | FILE.toml]",
        description=f"{Config.__doc__} Presets: {', '.join(presets())}.",
    )
