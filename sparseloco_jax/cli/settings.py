"""A run's settings from `[PRESET | FILE.toml] [--section.field VALUE ...]`."""

import tyro

from sparseloco_jax.training.config import Config
from sparseloco_jax.training.presets import DEFAULT, load_config, presets


def split_source(argv: list[str]) -> tuple[Config, list[str]]:
    """The preset or file that `argv` starts with, and the flags after it."""
    if argv and not argv[0].startswith("-"):
        return load_config(argv[0]), argv[1:]
    return load_config(DEFAULT), argv


def parse_config(argv: list[str], command: str) -> Config:
    base, flags = split_source(argv)
    return tyro.cli(
        Config,
        default=base,
        args=flags,
        prog=f"sparseloco {command} [PRESET | FILE.toml]",
        description=f"{Config.__doc__} Presets: {', '.join(presets())}.",
    )
