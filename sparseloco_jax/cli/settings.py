"""A run's settings from `[PRESET | FILE.toml] [--section.field VALUE ...]`."""

import argparse
import dataclasses
import re
from pathlib import Path

import tyro

from sparseloco_jax import settings
from sparseloco_jax.training.config import ClusterConfig, Config, Source
from sparseloco_jax.training.presets import DEFAULT, load_config, presets
from sparseloco_jax.training.storage import folder

_TUNING = {"inner.learning_rate": 5e-5, "data.sequence_length": 1024}
"""The defaults of `--init`. A shorter context, or a stored run's own values, take their place."""
_ADAPTING = _TUNING | {"inner.learning_rate": 5e-4}
"""With --lora.rank. A step of two thin factors moves their product far less."""


def _for_branch(parent: Config, out: str) -> Config:
    """Those of the run that is branched from, but for its places."""
    places = {"out": out, "branch": None, "branch_round": None, "checkpoint": {"directory": None}}
    parent = settings.updated(parent, {"model": {"recompute": "auto"}})  # It was for its devices.
    return dataclasses.replace(settings.updated(parent, places), cluster=ClusterConfig())


def _flagged(flags: list[str]) -> dict[str, Source]:
    names = (word[2:].partition("=")[0].replace("-", "_") for word in flags if word[:2] == "--")
    given = {re.sub(r"(^|\.)no_", r"\1", name) for name in names}
    return {name: "flag" for name, _ in settings.flatten(Config()) if name in given}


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
    ahead.add_argument("--lora.rank", dest="rank", nargs="?", default=str(base.lora.rank))
    given, _ = ahead.parse_known_args(flags)
    sources: dict[str, Source] = {}
    if given.branch not in (None, "None"):
        resumed = folder.started_run(given.out or base.out)
        parent = resumed or folder.read_config(Path(given.branch).expanduser())
        base = _for_branch(parent, base.out)
        base = load_config(source, base) if source else base
    elif given.init not in (None, "None"):
        plain, adapts = dict(settings.flatten(base)), re.search("[1-9]", given.rank or "")
        tuning = _ADAPTING if adapts else _TUNING
        base = settings.updated(Config() if source else base, settings.nested(tuning.items()))
        base = load_config(source, base) if source else base
        # What a file sets is the same over any defaults.
        tuned = dict(settings.flatten(base))
        sources = {name: "tuning" for name in _TUNING if not source or tuned[name] != plain[name]}
    sources |= _flagged(flags)
    if source in presets() and "mesh.fsdp" in sources:  # That is a whole mesh, unless it says more.
        base = settings.updated(base, {"mesh": {"expert": 1}})
    return dataclasses.replace(base, sources=sources), flags


def parse_config(argv: list[str], command: str) -> Config:
    base, flags = split_source(argv)
    return tyro.cli(
        Config,
        default=base,
        args=flags,
        prog=f"sparseloco {command} [PRESET | FILE.toml]",
        description=f"{Config.__doc__} Presets: {', '.join(presets())}.",
    )
