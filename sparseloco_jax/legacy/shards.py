"""The index of a folder that an earlier release prepared. The folder keeps its tokens."""

import hashlib
import json
from collections.abc import Mapping
from typing import Any


def index(content: dict[str, Any]) -> dict[str, Any]:
    """In version 3. It lists no input files, and version 1 no checksums of blocks."""
    if content.get("version") == 1:
        # Its tokenizer may since have gained the tokens that only its settings list.
        content = content | {"tokenizer_fingerprint": ""}
    return content | {"version": 3} if content.get("version") in (1, 2) else content


def inputs_digest(stamps: object, text_field: str, tokenizer: Mapping[str, bytes]) -> str:
    """By which version 1 knew a job, so that the same command goes on with it."""
    digest = hashlib.sha256(json.dumps([stamps, text_field]).encode())
    for name in ("tokenizer.json", "tokenizer_config.json"):
        digest.update(tokenizer[name])
    return digest.hexdigest()
