"""What to train on."""

import dataclasses
from typing import Literal

from sparseloco_jax.errors import UserError

DEFAULT_VALIDATION_FRACTION = 0.02


@dataclasses.dataclass(frozen=True)
class DataConfig:
    """The corpus, and the batches that are cut from it."""

    path: tuple[str, ...] = ()
    """Text, JSON Lines or Parquet files and folders, a folder from `prepare`, or .bin and .npy
    token files. Default: the source of Python's standard library."""
    tokenizer: str = "bytes"
    """bytes, or a Hugging Face tokenizer by name or path. A prepared folder brings its own."""
    text_field: str = "text"
    """The field of a JSON or Parquet record that holds its text."""
    token_dtype: Literal["auto", "uint8", "uint16", "uint32"] = "auto"
    """The type of the tokens in .bin files. auto: uint16, or uint32 if the vocabulary needs it."""
    validation_fraction: float | None = None
    """The share of tokens held out. Default: what `prepare` was given, or 0.02."""
    sequence_length: int = 64
    """Tokens in one training sequence."""
    batch_size: int = 8
    """Sequences per replica and step."""

    def __post_init__(self) -> None:
        if isinstance(self.path, str) or not all(isinstance(p, str) and p for p in self.path):
            raise UserError(f"data.path must be a list of paths, not {self.path!r}.")
        for name in ("sequence_length", "batch_size"):
            if type(value := getattr(self, name)) is not int or value < 1:
                raise UserError(f"data.{name} must be a positive integer, not {value!r}.")
        for name in ("tokenizer", "text_field"):
            if not isinstance(value := getattr(self, name), str) or not value:
                raise UserError(f"data.{name} must be a name, not {value!r}.")
        if self.token_dtype not in ("auto", "uint8", "uint16", "uint32"):
            raise UserError(
                f"data.token_dtype must be auto, uint8, uint16 or uint32, not {self.token_dtype!r}."
            )
        fraction = self.validation_fraction
        if fraction is not None and not (isinstance(fraction, float) and 0 < fraction < 1):
            raise UserError(f"data.validation_fraction must be between 0 and 1, not {fraction!r}.")
