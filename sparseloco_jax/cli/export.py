"""`sparseloco export`."""

from pathlib import Path
from typing import Literal

import jax
import tyro

from sparseloco_jax.cli.saved import load_saved
from sparseloco_jax.errors import require
from sparseloco_jax.models.hugging_face.save import check_destination, save_pretrained


def _export(
    run: str,
    /,
    out: Path,
    dtype: Literal["float32", "bfloat16"] = "float32",
    tokenizer: str | None = None,
) -> None:
    """Writes the newest anchor, with its tokenizer, as a folder that transformers loads.

    Args:
        run: A run's directory, or a swarm's URL or directory.
        out: The folder to write. It must be new or empty.
        dtype: The type of the stored weights.
        tokenizer: A tokenizer by name or path, for a model that holds none, such as a swarm's.
    """
    require("safetensors", "hf")
    check_destination(out)
    # Host memory holds more, and the accelerators may be busy with the run itself.
    jax.config.update("jax_platforms", "cpu")
    saved = load_saved(run, tokenizer)
    save_pretrained(
        out,
        saved.model,
        saved.params,
        dtype=dtype,
        other_files=saved.tokenizer.files(),
    )
    what = "the model" if saved.round is None else f"the anchor of round {saved.round}"
    print(f"Wrote {what} to {out}")


def main(argv: list[str]) -> None:
    tyro.cli(_export, args=argv, prog="sparseloco export")
