"""What an export needs of the model that a run began as, beside its weights and its tokenizer.

A run or a swarm keeps these files with its tokenizer, since that model may be gone by then.
"""

import json
import re
from pathlib import Path

from sparseloco_jax.atomic import write_atomically
from sparseloco_jax.errors import UserError
from sparseloco_jax.hub import model_file, read_json

CONFIG = "source_config.json"
_CARD = "README.md"
_TERMS = re.compile(r"(licen[cs]e|notice|copying|use_policy)[\w.-]{0,22}", re.IGNORECASE | re.ASCII)
_USUAL_TERMS = ("LICENSE", "LICENSE.txt", "LICENSE.md", "NOTICE", "NOTICE.txt", "USE_POLICY.md")
# These tell of the source's own files, or are another spelling of what an export writes.
_OUTDATED = (
    *("_name_or_path", "auto_map", "dtype", "rope_parameters", "transformers_version"),
    *("transformers_weights", "mtp_num_hidden_layers", "mtp_use_dedicated_embeddings"),
)


def source_files(source: str | Path) -> dict[str, bytes]:
    """Of a Hugging Face model, or of a folder to which `keep_source_files` has written."""
    folder = Path(source).expanduser()
    names = _terms_in(folder) if folder.is_dir() else _USUAL_TERMS
    try:
        files = {name: path.read_bytes() for name in names if (path := model_file(source, name))}
        card = path.read_bytes() if (path := model_file(source, _CARD)) else b""
    except OSError as error:
        raise UserError(f"Cannot read {error.filename}: {error.strerror}.") from error
    # The rest of its card is about another model than the one that is exported.
    header = re.match(rb"(?s)\W*?---\n(.*?\n)---", card.replace(b"\r\n", b"\n"))
    if header and (terms := re.findall(rb"(?m)^license\w*:.*\n(?:[ -].*\n)*", header[1])):
        files[_CARD] = b"".join([b"---\n", *terms, b"---\n"])
    if theirs := read_json(model_file(source, "config.json") or model_file(source, CONFIG)):
        # Only the text model of one that also reads images is trained.
        theirs = text if isinstance(text := theirs.get("text_config"), dict) else theirs
        files[CONFIG] = json.dumps({k: v for k, v in theirs.items() if k not in _OUTDATED}).encode()
    return files


def keep_source_files(source: str | Path | None, folder: Path) -> None:
    """Writes them to `folder`, in place of those of any other source."""
    files = source_files(source) if source else {}
    for name in {*_terms_in(folder), _CARD, CONFIG} - files.keys():
        (folder / name).unlink(missing_ok=True)
    for name, content in files.items():
        write_atomically(folder / name, content)


def _terms_in(folder: Path) -> list[str]:
    return sorted(path.name for path in folder.iterdir() if _TERMS.fullmatch(path.name))


def reads_images(source: str | Path) -> bool:
    """Whether the text model is one part of a larger one."""
    return isinstance(read_json(model_file(source, "config.json")).get("text_config"), dict)
