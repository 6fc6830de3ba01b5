"""What to train on."""

import dataclasses
from typing import Literal

from sparseloco_jax import settings
from sparseloco_jax.errors import UserError
from sparseloco_jax.settings import Varies, setting

DEFAULT_VALIDATION_FRACTION = 0.02
# A corpus is compared by its fingerprint, not by how it was named.
_NAMES = Varies.ON_RESUME


@dataclasses.dataclass(frozen=True)
class DataConfig:
    """The corpus, and the batches that are cut from it."""

    path: tuple[str, ...] = setting((), varies=_NAMES | Varies.BY_HOST)
    """Text, JSON Lines or Parquet files and folders, a folder from `prepare`, or .bin and .npy
    token files. Default: the source of Python's standard library."""
    tokenizer: str = setting("bytes", varies=_NAMES)
    """bytes, or a Hugging Face tokenizer by name or path. A prepared folder brings its own."""
    text_field: str = setting("text", varies=_NAMES)
    """The field of a JSON or Parquet record that holds its text."""
    token_dtype: Literal["auto", "uint8", "uint16", "uint32"] = setting("auto", varies=_NAMES)
    """The type of the tokens in .bin files. auto: uint16, or uint32 if the vocabulary needs it."""
    validation_fraction: float | None = setting(None, 0, 0.999999, above=True)
    """The share of tokens held out. Default: what `prepare` was given, or 0.02."""
    sequence_length: int = setting(64, 1)
    """Tokens in one training sequence."""
    batch_size: int = setting(8, 1)
    """Sequences per replica and step."""

    def __post_init__(self) -> None:
        settings.check(self, "data.")
        if not all((*self.path, self.tokenizer, self.text_field)):
            raise UserError("data.path, data.tokenizer and data.text_field must not be empty.")
