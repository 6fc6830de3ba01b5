"""Files of a model, from a folder or from the Hugging Face hub."""

import json
import re
from pathlib import Path
from typing import Any

from sparseloco_jax.errors import UserError, require


def model_file(source: str | Path, name: str) -> Path | None:
    """The file `name` of a folder or a hub model, or None if the model has no such file."""
    folder = Path(source).expanduser()
    if folder.is_dir():
        return folder / name if (folder / name).is_file() else None
    if folder.exists() or not re.fullmatch(r"(\w[\w.-]*/)?\w[\w.-]*", str(source)):
        raise UserError(f"{source} is not a folder, nor the name of a Hugging Face model.")
    hub, errors = require("huggingface_hub", "hf"), require("huggingface_hub.errors", "hf")
    try:
        return Path(hub.hf_hub_download(str(source), name))
    except errors.RemoteEntryNotFoundError:
        return None
    except Exception as error:  # The client passes on the errors of whichever HTTP library it uses.
        if hub.try_to_load_from_cache(str(source), name) is not None:
            return None  # Offline, and the cache remembers that the model has no such file.
        raise UserError(
            f"{source} is not a folder here, and the Hugging Face hub did not give its {name} "
            f"({type(error).__name__}). Check the name, the network and, if gated, HF_TOKEN."
        ) from error


def read_json(path: Path | None) -> dict[str, Any]:
    """The object in a JSON file, in any Unicode encoding. No file gives an empty object."""
    if path is None:
        return {}
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise UserError(f"Cannot read {path} as JSON: {error}") from error
    if not isinstance(content, dict):
        raise UserError(f"{path} must hold a JSON object.")
    return content
