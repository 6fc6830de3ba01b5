"""Settings from a preset's name or a TOML file."""

import tomllib
from pathlib import Path
from typing import Any

from sparseloco_jax import named_code, settings
from sparseloco_jax.data.text import text_blocks
from sparseloco_jax.errors import UserError
from sparseloco_jax.training.config import Config

DEFAULT = "quickstart"


def presets() -> dict[str, Path]:
    """The presets by name. A wheel holds them inside the package, and a clone beside it."""
    package = Path(__file__).parent.parent
    folder = package / "configs" if (package / "configs").is_dir() else package.parent / "configs"
    return {path.stem: path for path in sorted(folder.glob("*.toml"))}


def _values(source: str, base: Path, seen: tuple[Path, ...] = ()) -> list[tuple[Path, Any]]:
    """A file's settings, after those of the files that it extends."""
    path = presets().get(source, base / Path(source).expanduser())
    if not path.is_file():
        raise UserError(f"{source} is no file and no preset. Presets: {', '.join(presets())}.")
    if path.resolve() in seen:
        raise UserError(f"{path} extends itself.")
    try:
        values = tomllib.loads("".join(text_blocks(path)))
    except RecursionError:
        raise UserError(f"{path} is not valid TOML: it is nested too deeply.") from None
    except ValueError as error:
        raise UserError(f"{path} is not valid TOML: {error}.") from error
    if not isinstance(parent := values.pop("extends", ""), str):
        raise UserError(f"{path}: extends must name one preset or file.")
    earlier = _values(parent, path.parent, (*seen, path.resolve())) if parent else []
    return [*earlier, (path, values)]


def load_config(source: str = DEFAULT, defaults: Config | None = None) -> Config:
    config = defaults or Config()
    before = [value for _, value in settings.flatten(config)]  # These may be from storage.
    for path, values in _values(source, Path()):
        try:
            config = settings.updated(config, {"out": f"runs/{path.stem}", **values})
        except UserError as error:
            raise UserError(f"{path}: {error}") from error
    named_code.allow(*(value for _, value in settings.flatten(config) if value not in before))
    return config
