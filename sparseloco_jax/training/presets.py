"""Settings from a preset's name or a TOML file."""

import tomllib
from pathlib import Path

from sparseloco_jax.data.text import text_blocks
from sparseloco_jax.errors import UserError
from sparseloco_jax.training.config import Config

DEFAULT = "quickstart"


def presets() -> dict[str, Path]:
    """The presets by name. A wheel holds them inside the package, and a clone beside it."""
    package = Path(__file__).parent.parent
    folder = package / "configs" if (package / "configs").is_dir() else package.parent / "configs"
    return {path.stem: path for path in sorted(folder.glob("*.toml"))}


def load_config(source: str = DEFAULT) -> Config:
    path = presets().get(source, Path(source).expanduser())
    if not path.is_file():
        raise UserError(f"{source} is no file and no preset. Presets: {', '.join(presets())}.")
    try:
        values = tomllib.loads("".join(text_blocks(path)))
    except tomllib.TOMLDecodeError as error:
        raise UserError(f"{path} is not valid TOML: {error}.") from error
    try:
        return Config.from_dict({"out": f"runs/{path.stem}", **values})
    except UserError as error:
        raise UserError(f"{path}: {error}") from error
