"""`sparseloco export`."""

import dataclasses
import logging
from pathlib import Path
from typing import Literal

import jax
import tyro

from sparseloco_jax.cli import stored_data
from sparseloco_jax.cli.saved import load_decoder
from sparseloco_jax.errors import UserError, printable, require
from sparseloco_jax.models.hugging_face.adapter import save_adapter
from sparseloco_jax.models.hugging_face.save import check_destination, save_pretrained
from sparseloco_jax.models.hugging_face.source import source_files
from sparseloco_jax.models.trainable import Adapter

_log = logging.getLogger(__name__)


def _export(
    run: str,
    /,
    out: Path,
    dtype: Literal["float32", "bfloat16"] = "float32",
    tokenizer: str | None = None,
    as_mistral: bool = False,
    round: int | None = None,
    adapter: bool = False,
) -> None:
    """Writes an anchor, with its tokenizer, as a folder that transformers loads.

    Args:
        run: A run's directory, or a swarm's URL or directory.
        out: The folder to write. It must be new or empty.
        dtype: The type of the stored weights.
        tokenizer: A tokenizer by name or path, for a model that holds none.
        as_mistral: Write a Llama as a Mistral with no sliding window, which is the same network.
            transformers then loads it even if its heads do not divide its width.
        round: A run's checkpoint, or a swarm's milestone or recent round. Default: the newest.
        adapter: Of a run with --lora.rank, write only the adapter, for peft, and merge nothing.
    """
    require("safetensors", "hf")
    check_destination(out)
    if adapter and as_mistral:
        raise UserError("An adapter does not change its model's family. Leave out --as-mistral.")
    # Host memory holds more, and the accelerators may be busy with the run itself.
    jax.config.update("jax_platforms", "cpu")
    beside = next(folder for folder in out.resolve().parents if folder.is_dir())
    saved = load_decoder(run, tokenizer, "export", round=round, scratch=beside, adapter=adapter)
    model, files = saved.model, saved.tokenizer.files()
    files |= source_files(saved.kept) if saved.kept else {}
    files |= stored_data.usage_file(run)
    if as_mistral:
        if model.family not in ("llama", "mistral"):
            raise UserError(f"--as-mistral is for a Llama, and this is a {model.family}.")
        model = dataclasses.replace(model, family="mistral")
    what = "the model" if saved.round is None else f"the anchor of round {saved.round}"
    if adapter and saved.run and isinstance(trained := saved.run.trainable, Adapter):
        lora = saved.run.lora
        save_adapter(out, model, lora, trained.layers, saved.params, dtype, files)
        base = printable(lora.base or "the model that was given to --init")
        what = f"the adapter of round {saved.round}, for {base},"
    else:
        save_pretrained(out, model, saved.params, dtype=dtype, other_files=files)
    if model.family == "qwen2" and b"Qwen2Tokenizer" not in files["tokenizer_config.json"]:
        _log.warning(
            "transformers' AutoTokenizer applies Qwen's own rules to any qwen2 model's tokenizer. "
            "Load this one with PreTrainedTokenizerFast.from_pretrained."
        )
    print(f"Wrote {what} to {out}")


def main(argv: list[str]) -> None:
    tyro.cli(_export, args=argv, prog="sparseloco export")
