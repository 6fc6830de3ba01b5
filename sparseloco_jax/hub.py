"""Files of a model, from a folder or from the Hugging Face hub."""

import json
import re
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any

from sparseloco_jax.errors import UserError, require


def model_file(source: str | Path, name: str) -> Path | None:
    """The file `name` of a folder or a hub model, or None if the model has no such file."""
    folder = Path(source).expanduser()
    if folder.is_dir():
        return folder / name if (folder / name).is_file() else None
    if folder.exists() or not re.fullmatch(r"(\w[\w.-]*/)?\w[\w.-]*", str(source)):
        raise UserError(f"{source} is not a folder, nor the name of a Hugging Face model.")
    try:
        hub = require("huggingface_hub", "hf")
    except UserError as error:
        raise UserError(
            f"{source} is not a folder here. Is it a model on the hub? {error}"
        ) from error
    try:
        return Path(hub.hf_hub_download(str(source), name))
    except Exception as error:  # The client passes on the errors of whichever HTTP library it uses.
        if _is_absent(hub, str(source), name, error):
            return None
        raise UserError(
            f"{source} is not a folder here, and the Hugging Face hub did not give its {name} "
            f"({type(error).__name__}). Check the name, the network and, if gated, HF_TOKEN."
        ) from error


def _is_absent(hub: ModuleType, model: str, name: str, error: Exception) -> bool:
    """Tells a file that the model lacks from a failure, which must not change the result."""
    if isinstance(error, hub.errors.RemoteEntryNotFoundError):
        return True
    cached = partial(hub.try_to_load_from_cache, model)
    known = any(isinstance(cached(file), str) for file in ("config.json", "tokenizer.json"))
    # A mirror answers a bare 404. Offline, the cache is all that there is.
    status = getattr(getattr(error.__cause__, "response", None), "status_code", None)
    return known and (status == 404 or hub.constants.HF_HUB_OFFLINE or cached(name) is not None)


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
